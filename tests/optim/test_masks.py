"""Masks of every form reach optax, and JAX's tree functions are unchanged for everyone else."""

import builtins
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax.tree_util import tree_map

import functad as fd
from tests.optim.test_optimizer import first_update, firsts, ones

SUBCLASSES = []


@dataclasses.dataclass
class Layer:
    w: object
    b: object
    name: str = "layer"
    sizes: tuple = (2, 3)

    def __call__(self, x):
        return x @ self.w + self.b

    def __init_subclass__(cls):
        SUBCLASSES.append(cls)


def layer():
    return Layer(jnp.ones((2, 3)), jnp.ones(3), "mine")


def doubled(mask):
    return optax.masked(optax.scale(2), mask)


def labelled(labels):
    return optax.partition({True: optax.scale(2), False: optax.identity()}, labels)


def own(update):
    return optax.stateless(lambda updates, params: update(updates))


def with_imported_map(mask):
    return own(lambda g: tree_map(lambda m, x: 2 * x if m else x, mask, g))


def with_mask_last(mask):
    return own(lambda g: jax.tree.map(lambda x, m: 2 * x if m else x, g, mask))


def nested(mask):
    return optax.chain(optax.identity(), fd.optimizer(doubled(mask)))


@dataclasses.dataclass
class OfRank:
    rank: int

    def __call__(self, p):
        return jax.tree.map(lambda x: x.ndim == self.rank, p)


FUNCTIONS = {
    "fields": lambda p: Layer(p.w.ndim > 1, p.b.ndim > 1),
    "static leaves": lambda p: Layer(p.name == "mine" and p.sizes[0] + 1 == 3, False),
    "isinstance": lambda p: type(p)(isinstance(p, Layer), False),
    "dataclasses.replace": lambda p: dataclasses.replace(p, w=True, b=False),
    "fd.tree.replace": lambda p: fd.tree.replace(
        fd.tree.map(lambda _: False, p), lambda q: q.w, True
    ),
    "fd.tree.map": lambda p: fd.tree.map(lambda _, m: m, p, Layer(True, False)),
    "paths": lambda p: jax.tree.map_with_path(lambda path, _: path[-1].name == "w", p),
    "callable dataclass": OfRank(2),
}


@pytest.mark.parametrize("frozen", [None, lambda p: p.b])
@pytest.mark.parametrize("make", [doubled, labelled])
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled
def test_a_mask_function_sees_the_struct(name, make, frozen):
    updates = first_update(make(FUNCTIONS[name]), layer(), frozen)
    assert firsts(updates) == ([2] if frozen else [2, 1])


@pytest.mark.parametrize("frozen", [None, lambda p: p["z"].b])
@pytest.mark.parametrize("make", [doubled, labelled, with_imported_map, with_mask_last, nested])
def test_a_struct_is_a_mask_wherever_it_is_used(make, frozen):
    params = {"z": layer(), "a": layer()}
    mask = {"a": Layer(False, True), "z": Layer(True, False)}
    assert firsts(first_update(make(mask), params, frozen)) == [2, *[1][: not frozen], 1, 2]


def test_none_is_false_in_a_mask_but_is_no_label():
    params = {"z": layer(), "a": layer()}
    assert firsts(first_update(doubled({"z": Layer(True, None), "a": None}), params)) == [
        2,
        1,
        1,
        1,
    ]
    tx = optax.partition({"a": optax.scale(2)}, Layer("a", None))
    with pytest.raises(ValueError, match=r"labels\.b is None"):
        first_update(tx, layer())


def test_labels_that_can_be_called_are_not():
    assert firsts(first_update(labelled(Layer(True, False)), layer())) == [2, 1]


def test_equinox_labels_may_keep_the_activation_function():
    mlp = eqx.nn.MLP(1, 1, 1, 1, key=jax.random.key(0))
    for model in (mlp, [mlp, jax.nn.relu]):
        labels = fd.tree.map(lambda x: x.ndim > 1, model)
        assert firsts(first_update(labelled(labels), model)) == [2, 1, 2, 1]


def test_a_mask_may_be_made_with_equinox():
    def mask(p):
        return eqx.tree_at(lambda q: q.w, jax.tree.map(lambda _: False, p), True)

    assert firsts(first_update(doubled(mask), layer())) == [2, 1]


def test_labels_may_be_made_with_flax():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax may lag behind JAX.
    from flax import traverse_util

    def labels(p):
        return traverse_util.path_aware_map(lambda path, _: path[-1] == "w", p)

    params = {"dense": {"w": jnp.ones(1), "b": jnp.ones(1), "name": "a"}}
    assert firsts(first_update(labelled(labels), params)) == [2, 1]
    updates = first_update(labelled(OfRank(2)), nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    assert firsts([updates.kernel, updates.bias]) == [2, 1]


def test_a_mask_of_leaves_may_lie_under_a_prefix():
    inner = optax.masked(optax.trace(0.5, nesterov=True), [Layer(True, False)] * 2)
    tx = optax.partition({"a": inner, "b": optax.scale(3)}, ["a", "b"])
    assert firsts(first_update(tx, [layer(), layer()])) == [1.5, 1, 3, 3]


def test_wrapped_parameters_take_masks():
    assert firsts(first_update(doubled(Layer(True, False)), fd.tree.wrap(layer()))) == [2, 1]
    labels = fd.tree.wrap(Layer(False, True))
    assert firsts(first_update(labelled(labels), fd.tree.wrap(layer()))) == [1, 2]
    mask = lambda p: Layer(fd.tree.unwrap(p).w.ndim > 1, False)
    assert firsts(first_update(doubled(mask), fd.tree.wrap(layer()))) == [2, 1]


def test_an_own_transformation_may_close_over_structs_and_unwrap():
    anchor = Layer(jnp.full((2, 3), 5.0), jnp.full(3, 7.0))
    tx = own(lambda g: jax.tree.map(jnp.add, anchor, g))
    assert firsts(first_update(tx, layer(), lambda p: p.w)) == [8]

    def scaled(g):
        struct = fd.tree.unwrap(g)
        assert type(struct) is Layer
        return fd.tree.map(lambda x: x * struct.w.sum(), g)

    assert firsts(first_update(own(scaled), layer())) == [6, 6]


def test_results_have_the_users_types_and_the_class_is_not_registered():
    tx = fd.optimizer(optax.adam(0.1))
    updates, state = tx.update(ones(layer()), tx.init(layer()), layer())
    assert type(updates) is type(state[0].mu) is Layer
    assert (state[0].mu.name, state[0].mu.sizes) == (None, (None, None))
    assert not jax.tree_util.is_tree_node(Layer) and not SUBCLASSES


def snapshot():
    functions = [jax.tree.map, tree_map, jax.tree.leaves, fd.tree.unwrap]
    return builtins.callable, [(f, f.__code__, f.__kwdefaults__) for f in functions]


def test_everything_is_put_back_after_an_error():
    before = snapshot()
    with pytest.raises(ZeroDivisionError):
        first_update(own(lambda g: 1 / 0), layer())
    assert snapshot() == before and len(jax.tree.leaves(layer())) == 1


def test_the_loss_and_other_threads_see_jax_as_it_is():
    seen = []

    def look(*_):
        seen.append((len(jax.tree.leaves(Layer(1, 2))), callable(Layer(1, 2))))

    def update(updates, state, params, *, value_fn):
        look()
        value_fn(params)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(look).result()
        return updates, state

    tx = optax.GradientTransformationExtraArgs(lambda _: (), update)
    first_update(tx, layer(), value_fn=look)
    assert seen == [(2, False), (1, True), (1, True)]


def test_a_thread_that_finishes_first_does_not_end_anothers_diversion():
    inside = threading.Event()
    finished = threading.Event()

    def wait(updates):
        inside.set()
        assert finished.wait(60)
        return updates

    before = snapshot()
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(
            first_update, optax.chain(own(wait), doubled(Layer(True, False))), layer()
        )
        assert inside.wait(60)
        try:
            assert firsts(first_update(doubled(Layer(False, True)), layer())) == [1, 2]
        finally:
            finished.set()
        assert firsts(slow.result()) == [2, 1]
    assert snapshot() == before
