import dataclasses
import enum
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


def test_a_mask_of_another_structure_is_refused():
    with pytest.raises(ValueError, match="optax's mask is a dict"):
        fd.optimizer(decayed({"w": True})).init(model())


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
