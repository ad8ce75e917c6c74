"""A compiled program is used again exactly when all that is static is as it was."""

import argparse
import dataclasses
import functools
import logging
import pathlib
import types
import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functad as fd
from tests.tree.structs import Child


class Settings:
    def __init__(self, gain=2):
        self.gain = gain

    def __call__(self):
        return self.gain


class Slotted:
    __slots__ = ("gain",)
    __init__ = Settings.__init__


class EqualByName(Settings):
    def __eq__(self, other):
        return isinstance(other, EqualByName)

    def __hash__(self):
        return 0


class Module(eqx.Module):
    rate: object = eqx.field(static=True)


def on_class(gain):
    return type("Sub", (type("Base", (), {"gain": gain}),), {})


def class_variable(gain):
    return dataclasses.make_dataclass("Struct", [("gain", typing.ClassVar[int], gain)])()


def cyclic(gain):
    settings = Settings(gain)
    settings.me = [settings]
    return settings


# How to hold a value, how to read it, and how to change it in place.
HOLDERS = {
    "attribute": (Settings, lambda s: s.gain, lambda s, v: setattr(s, "gain", v)),
    "slot": (Slotted, lambda s: s.gain, lambda s, v: setattr(s, "gain", v)),
    "own equality": (EqualByName, lambda s: s.gain, lambda s, v: setattr(s, "gain", v)),
    "callable": (Settings, lambda s: s(), lambda s, v: setattr(s, "gain", v)),
    "cycle": (cyclic, lambda s: s.me[0].gain, lambda s, v: setattr(s, "gain", v)),
    "class": (on_class, lambda s: s.gain, lambda s, v: setattr(s.__base__, "gain", v)),
    "class attribute": (
        lambda v: on_class(v)(),
        lambda s: s.gain,
        lambda s, v: setattr(type(s).__base__, "gain", v),
    ),
    "method": (lambda v: Settings(v).__call__, lambda s: s(), lambda s, v: s.__self__.__init__(v)),
    "partial": (
        lambda v: functools.partial(dict, gain=v),
        lambda s: s()["gain"],
        lambda s, v: s.keywords.update(gain=v),
    ),
    "list": (lambda v: Settings([v]), lambda s: s.gain[0], lambda s, v: s.gain.__setitem__(0, v)),
    "dict": (lambda v: Settings({1: v}), lambda s: s.gain[1], lambda s, v: s.gain.update({1: v})),
    "namespace": (
        lambda v: Settings(argparse.Namespace(v=v)),
        lambda s: s.gain.v,
        lambda s, v: setattr(s.gain, "v", v),
    ),
}
PLACES = {
    "argument": (lambda s: s, lambda p: p),
    "static field": (lambda s: Child(1.0, rate=(s,)), lambda p: p.rate[0]),
    "equinox field": (Module, lambda p: p.rate),
    "dict key": (lambda s: {s: 1.0}, lambda p: next(iter(p))),
}
# Each pair is equal by `==`, or at least of one type.
CHANGES = [(2, 5), (1, True), (0.0, -0.0), (1, 1.0), ("a", "b"), ((1,), (True,)), (None, 0)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("outer", HOLDERS)
def test_a_change_anywhere_compiles_again_and_nothing_else_does(outer, seed):
    rng = np.random.default_rng([seed, list(HOLDERS).index(outer)])
    # From Python 3.14, a partial in a class is a method.
    inner = [name for name in HOLDERS if name != "partial" or "class" not in outer]
    chain = [HOLDERS[name] for name in (outer, *rng.choice(inner, seed % 2))]
    place, take = list(PLACES.values())[seed]
    old, new = CHANGES[rng.integers(len(CHANGES))]
    held = innermost = chain[-1][0](old)
    for make, _, _ in reversed(chain[:-1]):
        held = make(held)
    traces = []

    @fd.jit
    def read(struct):
        traces.append(1)
        return repr(functools.reduce(lambda x, link: link[1](x), chain, take(struct)))

    for value in (old, old, new, new, old):
        chain[-1][2](innermost, value)
        assert read(place(held)) == repr(value)
    assert len(traces) == 2


@pytest.mark.parametrize("pair", CHANGES)
@pytest.mark.parametrize(
    ("hold", "take"),
    [
        *list(PLACES.values())[1:],
        (EqualByName, lambda s: s.gain),
        (lambda v: frozenset([v]), min),
        (lambda v: Module([v]), lambda m: m.rate[0]),
    ],
)
def test_static_values_that_are_only_equal_are_told_apart(hold, take, pair):
    first, second = (fd.tree.flatten(hold(value))[1] for value in pair)
    assert first != second and first == fd.tree.flatten(hold(pair[0]))[1]
    assert repr(take(second.unflatten([1.0]))) == repr(pair[1])


def test_a_class_variable_of_a_struct_is_seen():
    struct, f = class_variable(2), fd.jit(lambda s: s.gain)
    assert f(struct) == 2
    type(struct).gain = 5
    assert f(struct) == 5


def test_an_equal_object_is_traced_and_not_an_earlier_one_that_has_changed():
    f, first = fd.jit(lambda s, x: s.gain * x), EqualByName(2)
    f(first, jnp.ones(1))
    first.gain = 5
    assert f(EqualByName(2), jnp.ones(2)).tolist() == [2, 2]


def test_a_training_step_sees_a_changed_attribute():
    tx, settings = fd.optimizer(optax.sgd(1.0)), Settings(2)
    step, w = fd.train_step(lambda w, s: s.gain * w, tx), jnp.zeros(())
    assert step(w, tx.init(w), settings)[0] == -2
    settings.gain = 5
    assert step(w, tx.init(w), settings)[0] == -5


class Lazy:
    def __init__(self):
        self.log = []
        self.table = None
        self.path = pathlib.Path("a", "b")
        self.logger = logging.getLogger("functad.test")

    @functools.cached_property
    def size(self):
        return 3

    def scale(self):
        self.log.append("traced")
        if self.table is None:
            self.table = np.arange(self.size)
        return self.table.sum()


def test_caches_and_logs_do_not_compile_again():
    f, lazy = fd.jit(lambda lazy, x: lazy.scale() * x), Lazy()
    for _ in range(3):
        assert f(lazy, 2.0) == 6
        lazy.logger.debug(str(lazy.path))
    assert lazy.log == ["traced"]


def test_an_attribute_that_the_function_overwrites_is_read_afresh():
    def f(settings, x):
        settings.gain += 1
        return settings.gain * x

    settings = Settings(2)
    assert [fd.jit(f)(settings, 1.0) for _ in range(3)] == [3, 4, 5]


def test_the_warning_names_the_attribute():
    f, settings = fd.jit(lambda s: 1.0), Settings(Settings())
    with pytest.warns(fd.RecompileWarning, match=r"because s\.gain\.gain keeps .* 6, 7\)"):
        for settings.gain.gain in range(8):
            f.eval_shape(settings)


class Trainer:
    def __init__(self):
        self.config = types.SimpleNamespace(gain=2)
        self.inner = Settings(1)
        self.weights = jnp.ones(())
        self.steps = self.traces = 0

    @property
    def gain(self):
        return self.config.gain * self.inner()

    def __call__(self, x):
        self.traces += 1
        return sum(self.gain * self.weights * x for _ in range(1))


@pytest.mark.parametrize(
    "compiled",
    [
        fd.jit,
        lambda trainer: fd.jit(trainer.__call__),
        lambda trainer: fd.jit(fd.grad(trainer)),
        lambda trainer: fd.jit(functools.partial(trainer.__call__)),
    ],
)
def test_a_compiled_method_sees_the_attributes_that_it_reads(compiled):
    trainer = Trainer()
    f = compiled(trainer)
    for trainer.steps in range(3):
        trainer.inner.unread = trainer.steps
        assert f(1.0) == 2
    assert trainer.traces == 1
    trainer.config.gain = 3
    assert f(1.0) == 3
    trainer.inner = Settings(2)
    assert f(1.0) == 6
    trainer.inner.gain = 3
    trainer.weights = -trainer.weights
    assert f(1.0) == -9


def test_a_compiled_partial_sees_its_arguments():
    settings = Settings(2)
    f = fd.jit(functools.partial(lambda s, x: s.gain * x, settings))
    assert f(1.0) == 2
    settings.gain = 5
    assert f(1.0) == 5


def test_a_rebuilt_linen_module_in_a_static_field_is_the_same():
    import flax.linen as nn

    first, second = (fd.tree.flatten(Child(1.0, rate=nn.Dense(3)))[1] for _ in range(2))
    assert first == second


def test_a_branch_on_a_traced_float_names_its_path():
    tx = fd.optimizer(optax.sgd(1.0))

    def loss(w, options):
        return w if options["rate"].w > 0 else -w

    args = jnp.ones(()), {"rate": Child(1.0)}
    for call in (
        lambda: fd.jit(loss)(*args),
        lambda: fd.jit(loss, donate_argnums=0)(args[0], options=args[1]),
        lambda: fd.checkpoint(loss)(*args),
        lambda: fd.train_step(loss, tx)(args[0], tx.init(args[0]), args[1]),
    ):
        with pytest.raises(jax.errors.TracerBoolConversionError, match=r"options\['rate'\]\.w"):
            call()
