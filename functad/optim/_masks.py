"""Let optax's masks and labels be structs, or functions of the parameter struct.

Optax keeps a mask in a closure and walks it with `jax.tree`, to which a plain dataclass is one
true leaf: everything would be masked in, silently. It offers no hook, so `translate` makes a copy
of the transformation in which those closure variables hold pytrees. The original is not changed.
"""

import copy
import types
from collections.abc import Callable
from typing import Any

import jax
import optax

from functad.tree import Treedef, node_of

_MASKS = frozenset({"mask", "freeze_mask", "weight_decay_mask", "trust_ratio_mask"})
_LABELS = "param_labels"


def translate(tx: Any, params: Any, treedef: Treedef, build: Callable[[list], Any]) -> Any:
    """`tx` with each mask replaced by `build` of its entries for the leaves of `treedef`."""
    above: set[int] = set()

    def entries(name: str, spec: Any) -> Any:
        if spec is None or (isinstance(spec, types.FunctionType) and _from_optax(spec)):
            return visit(spec)
        if callable(spec) and (node_of(spec) is None or isinstance(spec, jax.tree_util.Partial)):
            spec = spec(params)
        found = treedef.flatten_up_to(spec, f"optax's {name}", lambda x: node_of(x) is None)
        return build(found if name == _LABELS else [bool(x) for x in found])

    def named(name: Any, x: Any) -> Any:
        return entries(name, x) if name in _MASKS or name == _LABELS else visit(x)

    def function(f: types.FunctionType) -> Any:
        cells = list(f.__closure__ or ())
        for i, name in enumerate(f.__code__.co_freevars):
            try:
                old = cells[i].cell_contents
            except ValueError:  # Not assigned yet.
                continue
            if name == "other_hps" and _from_optax(f):  # The arguments under inject_hyperparams.
                new = {key: named(key, value) for key, value in old.items()}
            else:
                new = named(name, old) if _from_optax(f) else visit(old)
            if new is not old:
                cells[i] = types.CellType(new)
        if _same(cells, f.__closure__ or ()):
            return f
        new = types.FunctionType(f.__code__, f.__globals__, None, f.__defaults__, tuple(cells))
        new.__kwdefaults__ = f.__kwdefaults__
        return new

    def parts(x: Any) -> Any:
        if isinstance(x, types.FunctionType):
            return function(x)
        if isinstance(x, types.MethodType):
            owner = visit(x.__self__)
            return x if owner is x.__self__ else types.MethodType(x.__func__, owner)
        if isinstance(x, optax.MultiSteps):
            new = copy.copy(x)
            vars(new).update(visit(vars(x)))
            return new
        if type(x) in (tuple, list, dict) or isinstance(x, optax.GradientTransformation):
            node: Any = node_of(x)
            children, aux = node.split(x)
            new = [visit(child) for child in children]
            return x if _same(new, children) else node.build(aux, new)
        return x

    def visit(x: Any) -> Any:
        if id(x) in above:
            return x
        above.add(id(x))
        new = parts(x)
        above.remove(id(x))
        return new

    return visit(tx)


def _from_optax(f: types.FunctionType) -> bool:
    return f.__globals__.get("__name__", "").startswith("optax.")


def _same(xs: Any, ys: Any) -> bool:
    return all(x is y for x, y in zip(xs, ys, strict=True))
