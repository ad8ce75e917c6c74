import dataclasses
import enum
import warnings
from collections import OrderedDict
from types import SimpleNamespace

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functad as fd


class Kind(enum.Enum):
    A = 1
    B = 2


@dataclasses.dataclass
class Model:
    w: jax.Array
    b: jax.Array
    kind: Kind = Kind.A
    n: object = None
    rate: float = fd.static_field(default=0.5)


def model():
    return Model(jnp.arange(6.0).reshape(2, 3), jnp.ones(3), n=jnp.int32(2))


def loss(p):
    return jnp.sum(jnp.sin(p.w) * p.b**2)


def run(tx, params, grad, apply):
    @fd.jit
    def step(params, state):
        updates, state = tx.update(grad(params), state, params)
        return apply(params, updates), state

    return step(*step(params, tx.init(params)))


def decayed(mask):
    return optax.adamw(0.1, weight_decay=0.5, mask=mask)


def split(labels):
    return optax.partition({True: optax.adam(0.1), False: optax.sgd(0.3, 0.9)}, labels)


TAKES_MASK = {
    "adamw": decayed,
    "partition": split,
    "nested": lambda m: optax.chain(optax.clip(0.5), optax.apply_if_finite(decayed(m), 2)),
    "inject": lambda m: optax.inject_hyperparams(optax.adamw, static_args="mask")(
        0.1, weight_decay=0.5, mask=m
    ),
    "multisteps": lambda m: optax.MultiSteps(decayed(m), 2),
}
MASKS = {"struct": Model(True, False), "function": lambda p: fd.tree.map(lambda x: x.ndim > 1, p)}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("name", TAKES_MASK)
def test_masks_and_labels_act_as_in_bare_optax(name, mask):
    make, start = TAKES_MASK[name], model()
    got, _ = run(fd.optimizer(make(MASKS[mask])), start, fd.grad(loss), fd.apply_updates)
    plain = jax.grad(lambda d: loss(SimpleNamespace(**d)))
    bare = make({"w": True, "b": False})
    want, _ = run(bare, {"w": start.w, "b": start.b}, plain, optax.apply_updates)
    chex.assert_trees_all_close({"w": got.w, "b": got.b}, want, rtol=1e-6)
    assert (got.kind, got.n, got.rate) == (Kind.A, 2, 0.5)


def test_a_freeze_mask_may_be_a_struct():
    tx = fd.optimizer(optax.selective_transform(optax.sgd(1.0), freeze_mask=Model(True, False)))
    got, _ = run(tx, model(), fd.grad(loss), fd.apply_updates)
    assert np.array_equal(got.w, model().w) and not np.array_equal(got.b, model().b)


@pytest.mark.parametrize(
    "wrong", [{"w": True}, SimpleNamespace(w=True, b=False), SimpleNamespace(weight=False)]
)
def test_a_mask_of_another_structure_is_refused(wrong):
    with pytest.raises(ValueError, match=r"optax's mask is a .*, but the parameters have a Model"):
        fd.optimizer(decayed(wrong)).init(model())


def test_the_state_of_a_float_pytree_is_that_of_bare_optax():
    params, tx = {"b": jnp.ones(2), "a": [jnp.ones(3)]}, split({"a": [True], "b": False})
    chex.assert_trees_all_equal(fd.optimizer(tx).init(params), tx.init(params))


def test_the_stored_keys_of_the_state_never_change():
    stored = fd.tree.to_dict(fd.optimizer(optax.adam(0.1)).init(model()))
    assert list(stored) == ["[0].count", "[0].mu.w", "[0].mu.b", "[0].nu.w", "[0].nu.b"]


@pytest.mark.parametrize("with_params", [True, False])
def test_a_none_gradient_leaves_the_leaf_and_its_state(with_params):
    tx = fd.optimizer(decayed(None) if with_params else optax.adam(0.1))
    params, state = run(tx, model(), fd.grad(loss), fd.apply_updates)
    grads = fd.grad(loss, frozen=lambda p: p.b)(params)
    updates, after = tx.update(grads, state, params if with_params else None)
    assert updates.b is None and fd.apply_updates(params, updates).b is params.b
    assert after[0].mu.b is state[0].mu.b and not np.array_equal(after[0].mu.w, state[0].mu.w)


def test_extra_keywords_reach_optax():
    tx, params = fd.optimizer(optax.polyak_sgd()), model()
    grads = fd.tree.map(jnp.ones_like, fd.grad(loss)(params))
    updates, _ = tx.update(grads, tx.init(params), params, value=4.5)
    np.testing.assert_allclose(updates.b, -0.5, rtol=1e-6)


def test_a_line_search_gets_the_struct():
    search = optax.scale_by_backtracking_linesearch(10)
    tx, params = fd.optimizer(optax.chain(optax.sgd(1.0), search)), model()
    square = lambda p: 8 * jnp.sum(p.w**2) * p.rate
    value, g = fd.value_and_grad(square)(params)
    updates, _ = tx.update(g, tx.init(params), params, value=value, grad=g, value_fn=square)
    assert square(fd.apply_updates(params, updates)) < value


def test_python_floats_warn_once_with_their_paths():
    tx, params = fd.optimizer(optax.sgd(0.1)), {"w": jnp.ones(2), "dropout": 0.1}
    with pytest.warns(UserWarning, match=r"params\['dropout'\]\. .*static_field.*frozen="):
        tx.init(params)
    tx.init(params)


def test_an_equinox_module_trains_under_plain_jax_jit():
    params, tx = eqx.nn.Linear(2, 1, key=jax.random.key(0)), fd.optimizer(optax.sgd(1.0, 0.9))
    grads = fd.grad(lambda m: m(jnp.ones(2))[0])(params)
    updates, _ = jax.jit(tx.update)(grads, tx.init(params))
    np.testing.assert_allclose(fd.apply_updates(params, updates).bias, params.bias - 1)


def test_bad_input_is_named():
    tx, params = fd.optimizer(optax.adam(0.1)), model()
    with pytest.raises(TypeError, match="no init and update"):
        fd.optimizer(optax.adam)
    with pytest.raises(ValueError, match="not this optimiser's"):
        tx.update(fd.grad(loss)(params), params)
    with pytest.raises(ValueError, match=r"params\.b is float32\[3\], but its update"):
        fd.apply_updates(params, Model(None, jnp.ones((2, 3))))


def ones(params, **options):
    """A gradient of ones."""
    return fd.grad(lambda p: sum(jnp.sum(x) for x in floats(p)), **options)(params)


def floats(struct):
    return [x for x in fd.tree.leaves(struct) if jnp.issubdtype(x.dtype, jnp.floating)]


def firsts(struct):
    return [float(x.ravel()[0]) for x in floats(struct)]


def first_update(bare, params, frozen=None, **keywords):
    tx = fd.optimizer(bare)
    return tx.update(ones(params, frozen=frozen), tx.init(params), params, **keywords)[0]


def test_a_gradient_of_another_shape_is_refused():
    for wrong in (jnp.ones(1), jnp.ones((4, 3))):
        tx = fd.optimizer(optax.adam(0.1))
        with pytest.raises(ValueError, match=r"params\.b is float32\[3\], but its gradient"):
            tx.update(Model(None, wrong), tx.init(model()), model())


def test_a_chain_too_deep_for_optax_is_refused():
    chain = jnp.ones(1)
    for _ in range(5000):
        chain = [chain]
    with pytest.raises((ValueError, RecursionError), match=r"deep|depth"):
        fd.optimizer(optax.sgd(0.1)).init(chain)


@pytest.mark.parametrize("form", [dict, SimpleNamespace, OrderedDict])
@pytest.mark.parametrize("inner", [optax.sgd(0.1, 0.5), optax.contrib.schedule_free_sgd(0.1)])
@pytest.mark.parametrize("orders", ["wb bw wb", "wb wb bw", "bw wb bw"])
@pytest.mark.sampled
def test_flat_state_stays_with_its_leaf_when_a_dict_is_reordered(form, inner, orders):
    values = {"w": jnp.full(2, 3.0), "b": jnp.full(2, -1.0)}
    at_init, *later = [form(**{k: values[k] for k in order}) for order in orders.split()]
    flat = optax.flatten(inner)
    state, bare_state = fd.optimizer(flat).init(at_init), flat.init(values)
    for params in later:
        updates, state = fd.optimizer(flat).update(params, state, params)
        want, bare_state = flat.update(values, bare_state, values)
        chex.assert_trees_all_close(dict(getattr(updates, "__dict__", 0) or updates), want)


def test_dict_keys_that_jax_cannot_sort_may_be_masked():
    params = {Kind.B: jnp.ones(1), Kind.A: jnp.ones(1)}
    tx = optax.masked(optax.scale(2), {Kind.A: True, Kind.B: False})
    assert firsts(first_update(tx, params)) == [1, 2]


def test_flat_state_with_a_frozen_leaf_is_refused_unless_that_is_masked_out():
    flat = optax.flatten(optax.sgd(2.0, 0.5))
    with pytest.raises(ValueError, match=r"cannot skip those that are frozen.*optax\.masked"):
        first_update(flat, model(), lambda p: p.b)
    assert firsts(first_update(optax.masked(flat, Model(True, False)), model(), lambda p: p.b)) == [
        -2
    ]


def test_lookahead_updates_both_copies_and_no_frozen_leaf():
    tx = fd.optimizer(optax.lookahead(optax.masked(optax.sgd(1.0), Model(True, False)), 2, 0.25))
    params = optax.LookaheadParams.init_synced(model())
    state = tx.init(params)
    seen = []
    for _ in range(2):
        updates, state = tx.update(ones(params.fast, frozen=lambda p: p.b), state, params)
        params = fd.apply_updates(params, updates)
        seen.append(firsts(params))
    assert seen == [[-1, 1, 0, 1], [-0.5, 1, -0.5, 1]]


def test_opaque_sam_gives_its_gradient_function_the_struct():
    sam = optax.contrib.sam(optax.sgd(1.0), optax.sgd(0.5), opaque_mode=True)
    gradient = fd.grad(lambda p: jnp.sum(p.b**2) * p.rate * p.n, frozen=lambda p: p.w)
    updates = first_update(sam, model(), lambda p: p.w, grad_fn=lambda p, _: gradient(p))
    assert updates.w is None and firsts(updates) == [-3]


def test_a_monitor_reports_structs():
    tx = fd.optimizer(optax.monitor({"seen": lambda g: g}))
    state = tx.init(model())
    for _ in range(2):
        _, state = tx.update(ones(model(), frozen=lambda p: p.w), state, model())
    seen = state.measurements["seen"]
    assert type(seen) is Model and seen.w is None and firsts(seen) == [1]


OFFERED = {
    "plain": (optax.GradientTransformation(lambda _: (), lambda g, s, p=None: (g, s)), 1),
    "sam in a chain": (optax.chain(optax.contrib.sam(optax.sgd(1.0), optax.sgd(2.0))), 2),
    "multisteps": (optax.MultiSteps(optax.polyak_sgd(), 1), -0.5),
    "its transformation": (optax.MultiSteps(optax.polyak_sgd(), 1).gradient_transformation(), -0.5),
}


@pytest.mark.parametrize("name", OFFERED)
def test_the_keywords_of_a_line_search_are_used_or_ignored(name):
    bare, want = OFFERED[name]
    offered = {"value": jnp.float32(4.5), "grad": ones(model()), "value_fn": loss}
    assert firsts(first_update(bare, model(), **offered)) == [want, want]


def test_a_misspelt_keyword_is_refused_where_optax_refuses_it():
    with pytest.raises(TypeError, match="grad_fun"):
        first_update(OFFERED["sam in a chain"][0], model(), value=1.0, grad_fun=loss)


def test_the_keywords_of_a_line_search_may_hold_rows():
    def update(updates, state, params=None, *, value, grad, **_):
        return jax.tree.map(lambda u, g: u + value * g, updates, grad), state

    tx = fd.optimizer(optax.GradientTransformationExtraArgs(lambda _: (), update))
    grads = Model(fd.Rows([1], jnp.ones((1, 3)), (2, 3)), None)
    updates, _ = tx.update(grads, (), model(), value=2.0, grad=grads, value_fn=loss)
    assert updates.b is None and updates.w.todense().tolist() == [[0, 0, 0], [3, 3, 3]]


def test_tables_in_a_tuple_keep_their_own_state():
    tx = fd.optimizer(optax.chain(optax.trace(0.5), optax.trace(0.25)))
    params = (jnp.ones((4, 1)), jnp.ones((4, 1)))
    grads = tuple(fd.Rows([i], jnp.ones((1, 1)), (4, 1)) for i in (1, 2))
    _, state = tx.update(grads, tx.init(params), params)
    assert [int(x.argmax()) for x in jax.tree.leaves(state)] == [1, 2, 1, 2]


def own_rms(eps):
    def update(grads, squares, params=None):
        squares = jax.tree.map(lambda s, g: s + g * g, squares, grads)
        return jax.tree.map(lambda g, s: g * jax.lax.rsqrt(s + eps), grads, squares), squares

    return optax.GradientTransformation(optax.tree.zeros_like, update)


UNDERFLOWS = {
    "adam": optax.adam(0.1),
    "large eps": optax.adam(0.1, eps=1e-3),
    "injected": optax.inject_hyperparams(optax.adamw)(0.1),
    "wrapped": optax.MultiSteps(optax.masked(optax.rmsprop(0.1), Model(True, False)), 2),
    "adamax": optax.adamax(0.1),
    "flat": optax.flatten(optax.adagrad(0.1)),
    "own": own_rms(1e-8),
}
SAFE = {
    "momentum": optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9),
    "lion": optax.MultiSteps(optax.lion(0.1), 2),
    "clipped": optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1, 0.9)),
    "adam for the rest": optax.masked(optax.adam(0.1), Model(False, True)),
}


def half(dtype):
    return Model(jnp.ones((2, 3), dtype), jnp.ones(3))


@pytest.mark.parametrize("name", UNDERFLOWS)
def test_dividing_by_float16_state_warns(name):
    params = fd.tree.map(lambda x: x.astype("float16"), half("float16"))
    with pytest.warns(UserWarning, match=r"float16.*underflow.*float32") as caught:
        fd.optimizer(UNDERFLOWS[name]).init(params)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("bare", "dtype"), [*((tx, "float16") for tx in SAFE.values()), (optax.adam(0.1), "bfloat16")]
)
def test_other_narrow_state_does_not_warn(bare, dtype):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fd.optimizer(bare).init(half(dtype))
    assert not caught


def test_schedule_free_parameters_are_evaluated_leaf_by_leaf():
    bare, params = optax.contrib.schedule_free_sgd(0.1), Model(jnp.ones(2), jnp.ones(3))
    evaluate = optax.contrib.schedule_free_eval_params
    params, state = run(fd.optimizer(bare), params, ones, fd.apply_updates)
    got = fd.tree.map(lambda y, z: evaluate(state._replace(z=z), y), params, state.z)
    plain, plain_state = run(bare, [jnp.ones(2), jnp.ones(3)], ones, optax.apply_updates)
    chex.assert_trees_all_close([got.w, got.b], evaluate(plain_state, plain))


def test_labels_with_none_for_a_trained_leaf_are_refused():
    with pytest.raises(ValueError, match="None"):
        fd.optimizer(split(Model(True, None))).init(model())
