import collections
import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from tests.tree.structs import STRUCTS, Child, Colour, Plain


@pytest.mark.parametrize("name", STRUCTS)
def test_every_kind_of_struct_is_traced_and_differentiated(name):
    struct, w = STRUCTS[name]
    assert fd.tree.leaves(struct) == [1.5]
    assert w(fd.jit(lambda s: s)(struct)) == 1.5
    for grad in (fd.grad(lambda s: w(s) ** 2), fd.jit(fd.grad(lambda s: w(s) ** 2))):
        found = grad(struct)
        assert type(found) is type(struct) and fd.tree.leaves(found) == [3.0]
        assert getattr(found, "rate", 0.5) == 0.5


@pytest.mark.parametrize("register", [lambda cls: cls, jax.tree_util.register_dataclass])
def test_post_init_runs_once(register):
    @register
    @dataclasses.dataclass
    class Doubling:
        w: float

        def __post_init__(self):
            self.w = 2 * self.w

    value, gradient = fd.jit(fd.value_and_grad(lambda p: p.w**2))(Doubling(1.5))
    assert (value, gradient.w) == (9, 6)


def test_user_classes_stay_unregistered():
    fd.jit(lambda p: p)(Plain(1.0))
    assert not jax.tree_util.is_tree_node(Plain)


def test_dicts_keep_their_order_and_match_by_key():
    assert list(fd.jit(lambda d: d)({"z": 1.0, Colour.RED: 2.0, 3: 3.0})) == ["z", Colour.RED, 3]
    assert fd.tree.map(lambda a, b: a - b, {"z": 1.0, "a": 5.0}, {"a": 2.0, "z": 4.0}) == {
        "z": -3.0,
        "a": 3.0,
    }


def test_map_names_a_mismatch():
    with pytest.raises(ValueError, match=r"rest\[0\]\.w is a list of length 1.*2 entries"):
        fd.tree.map(jnp.add, Plain([1.0, 2.0]), Plain([1.0]))


def test_paths_print_as_in_jax():
    named = fd.tree.map_with_path(lambda p, _: jax.tree_util.keystr(p), Plain([{"k": Child(1.0)}]))
    assert named.w[0]["k"] == Child(".w[0]['k'].w")


def test_wrapped_struct_goes_through_jax():
    step = lambda c, x: (fd.tree.wrap(Child(fd.tree.unwrap(c).w + x)), None)
    out, _ = jax.lax.scan(step, jax.device_put(fd.tree.wrap(Child(0.0))), jnp.arange(4.0))
    assert fd.tree.unwrap(out) == Child(6.0)
    ((path, _),) = jax.tree.leaves_with_path(out)
    assert jax.tree_util.keystr(path) == ".w"


def test_cycle_is_named():
    struct = Plain([1.0])
    struct.w.append(Plain(struct))
    for transform in (fd.jit, fd.grad):
        with pytest.raises(ValueError, match=r"model\.w\[1\]\.w refers back to model.*index"):
            transform(lambda model: 0.0)(struct)


class Ordinary:
    def __init__(self, w):
        self.parts = {"w": w}

    def __call__(self):
        return self.parts["w"]


@pytest.mark.parametrize(
    "hidden",
    [
        Ordinary(jnp.ones(2)),
        Ordinary(Ordinary(np.ones(2))),
        Ordinary(np.ones(2)).__call__,
        collections.deque([1.0]),
        functools.partial(jnp.add, np.ones(2)),
    ],
)
@pytest.mark.parametrize("transform", [fd.jit, fd.grad])
def test_ordinary_class_with_arrays_is_refused(hidden, transform):
    with pytest.raises(TypeError, match=r"model\[1\]\.w is a \w+, which holds arrays.*dataclass"):
        transform(lambda model: model[0])([1.0, Plain(hidden)])


def test_torch_tensor_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=r"p\.w is a Tensor"):
        fd.jit(lambda p: 0.0)(Plain(torch.ones(2)))


def test_a_call_keeps_no_array_alive():
    gc.disable()
    try:
        array = np.ones(3)
        alive = weakref.ref(array)
        fd.tree.leaves(Plain(array))
        del array
        assert alive() is None
    finally:
        gc.enable()
