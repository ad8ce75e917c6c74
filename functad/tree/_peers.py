"""What Equinox and Flax NNX mean by their objects, where a plain pytree does not say it.

Neither library is imported here. If a program has not imported one, it holds none of its objects.
"""

import dataclasses
import sys
import typing
from collections.abc import Collection
from types import ModuleType


def hyperparameter_fields(cls: type) -> frozenset[str]:
    """The fields that a layer of `equinox.nn` declares as `float`, such as a dropout rate.

    Equinox never traces or trains a Python float, so its layers branch on these freely, and do not
    mark them as static. Only the module that declares a field tells them from a user's own float.
    """
    layers = [base for base in cls.__mro__ if base.__module__.startswith("equinox.nn.")]
    return frozenset(
        field.name
        for layer in filter(dataclasses.is_dataclass, layers)
        for field in dataclasses.fields(layer)
        if float in (field.type, *typing.get_args(field.type))
    )


def nnx() -> ModuleType | None:
    """`flax.nnx`, if the program has imported it."""
    return sys.modules.get("flax.nnx")


def _is_nnx(cls: type, base: str) -> bool:
    return issubclass(cls, getattr(nnx(), base, ()))


def is_mutable(cls: type) -> bool:
    """Whether this is an NNX variable or module, which a function may change in place."""
    return _is_nnx(cls, "Variable") or _is_nnx(cls, "Pytree")


def trains(cls: type) -> bool | None:
    """Whether the floats inside this class are parameters, or `None` if it does not say.

    In an NNX module, only the contents of an `nnx.Param` are.
    """
    if _is_nnx(cls, "Param"):
        return True
    return False if _is_nnx(cls, "Pytree") else None


def assign(target: typing.Any, source: typing.Any, children: Collection[str]) -> None:
    """Give an NNX object the contents of another. `children` names a module's data attributes.

    This goes through NNX's own setters, which refuse an object from outside the current trace.
    """
    if _is_nnx(type(target), "Variable"):
        target.copy_from(source)
        return
    flax: typing.Any = nnx()
    for name in vars(target).keys() - vars(source).keys():
        flax.Pytree.__delattr__(target, name)
    for name, value in vars(source).items():
        if not name.startswith("_pytree__"):  # The setter maintains NNX's own records.
            mark = flax.data if name in children else flax.static
            flax.Pytree.__setattr__(target, name, mark(value))
