import dataclasses
import enum
import inspect

import jax
import jax.numpy as jnp
import pytest

import functad as fd
from tests.tree.structs import Child, Colour, Plain


def test_static_leaves_come_back_the_same():
    out = fd.jit(lambda p: p)(Plain([Colour.BLUE, "a", 3, jnp.sin, None]))
    assert out.w[0] is Colour.BLUE and out.w[1:] == ["a", 3, jnp.sin, None]


def test_statics_are_told_apart_by_type_and_floats_are_traced():
    One, traces = enum.IntEnum("One", "A"), []
    f = fd.jit(lambda x, k: traces.append(k) or k)
    for k in (1, True, One.A, 1):
        assert f(float(len(traces)), k=k) is k
    assert len(traces) == 3
    identity = fd.jit(lambda d: d)
    assert [type(next(iter(identity({k: 1.0})))) for k in (1, True)] == [int, bool]


def test_wrapping_again_does_not_compile_again():
    traces = []
    f = lambda x: traces.append(x) or x
    assert fd.jit(f)(1.0) + fd.jit(f)(2.0) == 3 and len(traces) == 1


def test_results_are_fresh_structs():
    f = fd.jit(lambda x: Plain([x]))
    f(1.0).w.append(5)
    assert f(1.0) == Plain([1.0])


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda i: Child(1.0, i), r"p\.n"),
        (lambda i: Child(jax.ShapeDtypeStruct((i,), "f4")), r"p\.w"),
        (lambda i: Child([1.0] * i), r"p\.w"),
    ],
)
def test_recompile_warning_comes_once_and_names_the_path(make, path):
    f = fd.jit(lambda x, p: x)
    for i in range(7):
        f.lower(1.0, make(i))
    with pytest.warns(fd.RecompileWarning, match=f"because {path} keeps changing") as caught:
        f.lower(1.0, make(7))
    assert caught[0].filename == __file__
    f.lower(1.0, make(8))


@pytest.mark.parametrize(
    ("struct", "path"), [(Plain({1, 2}), r"p\.w"), (Child(1.0, rate=[1]), r"p\.rate")]
)
def test_unhashable_static_is_named(struct, path):
    with pytest.raises(TypeError, match=f"{path} is static.*unhashable.*tuple"):
        fd.jit(lambda p: 0.0)(struct)


def test_donation_with_tied_arrays():
    a, b = jnp.ones(3), jnp.ones(3)
    f = fd.jit(lambda p, x: Plain([w + x for w in p.w]), donate_argnums=0)
    out = f(Plain([a, a, b]), b)
    assert a.is_deleted() and not b.is_deleted()
    assert [w.tolist() for w in out.w] == [[2, 2, 2]] * 3


def test_lower_and_compile():
    lowered = fd.jit(lambda p: Plain(jnp.sin(p.w))).lower(Child(jax.ShapeDtypeStruct((), "f4")))
    assert "sine" in lowered.as_text()
    assert lowered.compile()(Child(jnp.float32(0))) == Plain(0)
    with pytest.raises(TypeError, match="compiled for"):
        lowered.compile()(Child(jnp.float32(0), 4))


def test_methods_and_signatures():
    @dataclasses.dataclass
    class Model:
        w: float

        @fd.jit
        def apply(self, x: float):
            return self.w * x

    assert Model(2.0).apply(3.0) == 6
    assert list(inspect.signature(fd.grad(Model.apply)).parameters) == ["self", "x"]
