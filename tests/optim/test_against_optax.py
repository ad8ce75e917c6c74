"""`fd.optimizer` on a struct of plain dataclasses does what bare optax does on a true pytree."""

import contextlib
import dataclasses
import functools
import inspect
import random
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import functad as fd


@dataclasses.dataclass
class Layer:
    w: object
    b: object
    name: str = "layer"


@dataclasses.dataclass(frozen=True, slots=True)
class Net:
    first: object
    rest: object
    depth: int = 2


class TrueLayer(NamedTuple):
    w: object
    b: object


class TrueNet(NamedTuple):
    first: object
    rest: object


def struct(first, z, a):
    """`first` is a pair, or one value for both of its leaves. The dict is not sorted."""
    return Net(Layer(*first) if type(first) is tuple else first, {"z": z, "a": a})


def pytree(first, z, a):
    return TrueNet(TrueLayer(*first) if type(first) is tuple else first, {"z": z, "a": a})


def arrays(p):
    return [p.first.w, p.first.b, p.rest["z"], p.rest["a"]]


def build(form, values):
    return form(tuple(values[:2]), *values[2:])


RNG = np.random.default_rng(0)
START = [RNG.normal(size=shape).astype("f4") for shape in [(2, 3), (3,), (3,), (2, 3)]]


def loss(p):
    return sum(jnp.sum((i + 1) * (x - 0.5) ** 2) for i, x in enumerate(arrays(p)))


def trajectory(tx, form, *, per_example=False, keywords=(), frozen=None, steps=3, jit=False):
    """The parameters and the state after a few steps, with `fd.optimizer` if `form` is `struct`."""
    ours = form is struct
    tx = fd.optimizer(tx) if ours else tx
    params = build(form, START)
    apply = fd.apply_updates if ours else optax.apply_updates

    def fill(p):
        """The bare optimiser is given no frozen leaf, as Equinox's users would do it."""
        return build(form, [START[i] if i == frozen else x for i, x in enumerate(arrays(p))])

    def value_fn(p):
        return loss(p if ours else fill(p))

    def without_frozen(p):
        return build(form, [None if i == frozen else x for i, x in enumerate(arrays(p))])

    def step(params, state):
        grads = [2 * (i + 1) * (x - 0.5) for i, x in enumerate(arrays(fill(params)))]
        grads = without_frozen(
            build(form, [jnp.stack([g, 3 * g]) for g in grads] if per_example else grads)
        )
        offered = {"value": value_fn(params), "grad": grads, "value_fn": value_fn}
        extra = {name: (offered | {"obj_fn": value_fn})[name] for name in keywords}
        # Ours is offered what a training step offers. Bare optax gets only what it needs.
        updates, state = tx.update(grads, state, params, **(offered | extra if ours else extra))
        return apply(params, updates), state

    params = params if ours else without_frozen(params)
    state = tx.init(jax.tree.map(jnp.asarray, params) if not ours else params)
    step = fd.jit(step) if jit and ours else step
    # Single operations are compiled once for all tests, while each `cond` would compile anew.
    with contextlib.nullcontext() if jit and ours else jax.disable_jit():
        for _ in range(steps):
            params, state = step(params, state)
    return arrays(params if ours else fill(params)), state


def check(make, **options):
    """`make(form)` gives the optimiser, with its masks in that form."""
    want, want_state = trajectory(make(pytree), pytree, **options)
    got, got_state = trajectory(make(struct), struct, **options)
    assert np.isfinite(np.concatenate([np.ravel(x) for x in want])).all()
    chex.assert_trees_all_close(got, want, rtol=1e-4, atol=1e-6)
    return fd.tree.to_dict(got_state), fd.tree.to_dict(want_state)


def transformations():
    """Every public function of optax that makes one. If it has no return type, it is assumed to."""
    for module in (optax, contrib):
        for name, f in vars(module).items():
            is_function = inspect.isfunction(f) or isinstance(f, functools.partial)
            if is_function and not name.startswith("_") and name not in NOT_TRANSFORMATIONS:
                returns = inspect.signature(f).return_annotation
                if returns is inspect.Signature.empty or "Transformation" in str(returns):
                    yield name, f


NOT_TRANSFORMATIONS = {
    *["bias_correction", "matrix_inverse_pth_root", "schedule_free_eval_params"],
    *["update_infinity_moment", "update_moment", "update_moment_per_elem_norm"],
    "sigmoid_binary_cross_entropy",
}


def mask(form):
    return form((True, False), False, True)


def dimensions(form):
    numbers = type(contrib.MuonDimensionNumbers())
    return form((numbers(1, 0), None), None, numbers(0, 1))


def double(updates, params=None):
    return jax.tree.map(lambda x: 2 * x, updates)


INNER = optax.sgd(0.1, momentum=0.5)
ARGUMENTS = {  # By the argument's name. A required argument that is missing here fails the test.
    **dict.fromkeys(["learning_rate", "step_size", "eta", "gamma", "slow_step_size"], 0.1),
    **dict.fromkeys(["clipping", "max_delta", "threshold", "max_norm", "decay"], 0.5),
    **dict.fromkeys(["l2_norm_clip", "noise_multiplier"], 0.5),
    **dict.fromkeys(["max_consecutive_errors", "sync_period"], 2),
    **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps"], 4),
    **dict.fromkeys(["inner", "optimizer", "base_optimizer", "adv_optimizer", "tx"], INNER),
    "should_transform_fn": lambda step: step % 2 == 0,
    "step_size_fn": optax.linear_schedule(0.1, 0.2, 3),
    "measure_name": "doubled",
    "measure": double,
    "measures": {"doubled": double, "norm": optax.measure_with_ema(optax.tree.norm, 0.5)},
    "f": double,
    "seed": 0,
}
SPECIAL = {
    "chain": lambda form: optax.chain(optax.clip(1), optax.masked(INNER, mask(form))),
    "named_chain": lambda form: optax.named_chain(("w", optax.freeze(mask(form))), ("a", INNER)),
    "inject_hyperparams": lambda form: optax.inject_hyperparams(
        lambda rate: optax.adamw(rate, weight_decay=1.0, mask=mask(form))
    )(0.1),
    "partition": lambda form: optax.partition({1: INNER, 2: optax.adam(0.1)}, form(1, 2, 1)),
    "muon": lambda form: contrib.muon(
        0.1, muon_weight_dimension_numbers=dimensions(form), weight_decay=0.5
    ),
    "scale_by_muon": lambda form: optax.masked(
        contrib.scale_by_muon(weight_dimension_numbers=lambda p: jax.tree.map(plain_matrix, p)),
        mask(form),
    ),
    "lbfgs": lambda _: optax.lbfgs(memory_size=2),
    "scale_by_lbfgs": lambda _: optax.scale_by_lbfgs(memory_size=2),
    "MultiSteps": lambda form: optax.MultiSteps(optax.masked(INNER, mask(form)), 2),
}
ALIASES = {"multi_transform", "inject_stateful_hyperparams"}
ELSEWHERE = {"lookahead"}  # It takes parameters of another form, so test_optimizer.py has it.
SEARCH = ("value", "grad", "value_fn")
OPTIONS = {
    **dict.fromkeys(["dpsgd", "differentially_private_aggregate"], (("per_example", True),)),
    **dict.fromkeys(["sophia", "hutchinson_estimator_diag_hessian"], (("keywords", ["obj_fn"]),)),
    **dict.fromkeys(
        ["polyak_sgd", "scale_by_polyak", "momo", "momo_adam", "reduce_on_plateau"],
        (("keywords", ["value"]),),
    ),
    **dict.fromkeys(
        ["lbfgs", "scale_by_zoom_linesearch", "scale_by_backtracking_linesearch"],
        (("keywords", SEARCH),),
    ),
}
EVERY = dict(transformations()) | {"MultiSteps": optax.MultiSteps}


def plain_matrix(_):
    return contrib.MuonDimensionNumbers()


def with_defaults(f, form):
    """Call `f` with each required argument, and with a mask wherever it takes one."""
    arguments = {}
    for name, parameter in inspect.signature(f).parameters.items():
        if name.endswith("mask"):
            arguments[name] = mask(form)
        elif name in ("weight_decay", "key"):
            arguments[name] = {"weight_decay": 0.5, "key": 0}[name]
        elif parameter.default is parameter.empty or name == "learning_rate":
            arguments[name] = ARGUMENTS[name]
    return f(**arguments)


def test_the_list_of_transformations_is_whole():
    assert len(EVERY) > 120 and {"adam", "nadam", "monitor", "dog", "sam"} <= EVERY.keys()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", sorted(EVERY.keys() - ALIASES - ELSEWHERE))
def test_every_transformation_equals_bare_optax(name):
    make = SPECIAL.get(name, functools.partial(with_defaults, EVERY[name]))
    got, want = check(make, **dict(OPTIONS.get(name, ())))
    assert got.keys() == want.keys()
    if name != "flatten":  # Its vector is in the order of the user's dict, and JAX's is sorted.
        chex.assert_trees_all_close(got, want, rtol=1e-4, atol=1e-6)


def random_mask(rng, form, values):
    """A struct, a prefix of one, or a function that makes either."""
    first = rng.choice([rng.choice(values), (rng.choice(values), rng.choice(values))])
    entries = first, rng.choice(values), rng.choice(values)
    tree_map = fd.tree.map if form is struct else jax.tree.map
    by_rank = lambda p: tree_map(lambda x: values[x.ndim - 1], p)
    return rng.choice([form(*entries), lambda _: form(*entries), by_rank])


def random_chain(rng, form, depth, masked=False):
    """Bare optax cannot put a mask of leaves under a prefix, so masks do not nest here."""
    if depth == 0:
        return rng.choice(
            [
                optax.adam(0.1),
                optax.noisy_sgd(0.05, eta=1.0, key=0),
                optax.lamb(0.1, weight_decay=0.5),
                optax.adafactor(0.1, min_dim_size_to_factor=2),
                optax.chain(optax.add_decayed_weights(0.5), optax.clip_by_global_norm(1), INNER),
            ]
        )

    def inner(masked=masked):
        return random_chain(rng, form, depth - 1, masked)

    def injected():
        seed = rng.random()
        factory = lambda rate: optax.chain(
            random_chain(random.Random(seed), form, depth - 1, masked), optax.scale(rate)
        )
        return optax.inject_hyperparams(factory)(0.5)

    wrappers = [
        lambda: optax.chain(inner(), optax.scale(-1), inner()),
        lambda: optax.MultiSteps(inner(), 2),
        lambda: optax.apply_if_finite(inner(), 2),
        injected,
    ]
    masks = [
        lambda: optax.masked(inner(True), random_mask(rng, form, [False, True])),
        lambda: optax.partition(
            {"w": inner(True), "z": inner(True)}, random_mask(rng, form, ["w", "z"])
        ),
    ]
    return rng.choice(wrappers if masked else wrappers + 3 * masks)()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(6)
def test_a_random_chain_with_masks_and_a_frozen_leaf_equals_bare_optax(seed):
    frozen = random.Random(seed).choice([None, 0, 1, 2, 3])
    check(lambda form: random_chain(random.Random(seed), form, 2), frozen=frozen, steps=4, jit=True)


def test_a_line_search_with_a_frozen_leaf_equals_bare_optax():
    check(lambda _: optax.lbfgs(memory_size=2), frozen=0, keywords=SEARCH)


def test_the_check_objects_to_a_missed_mask():
    with pytest.raises(AssertionError):
        check(lambda form: optax.masked(INNER, True if form is struct else mask(form)))
