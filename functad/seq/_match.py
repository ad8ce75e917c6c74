"""`fd.match`: branch on an enum, a bool, a class or `None`, whether it is known or traced.

On a known value it calls one case. On a traced value it traces every case that could occur, runs
each only where it is taken (see `_slots.py`), and selects among their results.
"""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functad.core import broadcast_wide
from functad.seq import _forms, _pairs
from functad.seq._casts import promotable
from functad.seq._forms import AnyList
from functad.seq._map import map_lists
from functad.seq._purity import refuse_writes, trace_pure
from functad.seq._ragged import is_ragged
from functad.seq._rearrange import filter as seq_filter
from functad.seq._rearrange import flatten as seq_flatten
from functad.seq._trees import Tree
from functad.seq._values import Code, Tagged, Text, lift
from functad.tree import PyTree, Treedef, describe, flatten, is_tracer, show, unwrap

Cases = Mapping[Any, Callable[[Any], PyTree]]


class _Branch(NamedTuple):
    taken: ArrayLike
    run: Callable[[], PyTree]


def match(value: PyTree, cases: Cases) -> PyTree:
    """Call the function of the first case that fits `value`, with `value` as its argument.

    A case is an enum member, `True` or `False`, `None`, a class (its subclasses fit too), or `...`
    for the rest. On a packed value every possible case must be covered. Each is then traced, and
    all must return the same structure; an untaken one reaches no value and no gradient.

    >>> halve = lambda x: fd.match(x, {None: lambda _: 0.0, float: lambda x: x / 2})
    >>> halve(3.0), fd.unpack(fd.seq.map(halve, fd.pack([3.0, None])))
    (1.5, [1.5, 0.0])
    """
    for case in cases:
        if not (case is None or case is ... or isinstance(case, enum.Enum | bool | type)):
            raise TypeError(
                f"fd.match has the case {describe(case)}. A case is an enum member, a bool, a "
                "class, None or `...`."
            )
    branches = _branches(value, cases)
    if len(branches) == 1:
        return branches[0].run()
    results = [_where_taken(branch) for branch in branches]
    return select([branch.taken for branch in branches[:-1]], results, "The cases of fd.match")


def _where_taken(branch: _Branch) -> PyTree:
    what = "A case of fd.match"

    @_pairs.carried_over()
    def result() -> PyTree:
        return lift(branch.run(), "The result of a case of fd.match")

    traced = trace_pure(what, result)
    refuse_writes(what, traced)
    return _forms.when(branch.taken, traced)


def _branches(value: PyTree, cases: Cases) -> list[_Branch]:
    """Branches of which exactly one is taken."""
    if isinstance(value, Tagged):
        return [
            _Branch((value.tag == i) & branch.taken, branch.run)
            for i, payload in enumerate(value.cases)
            for branch in _branches(payload, cases)
        ]
    if isinstance(value, Tree):
        return [
            _Branch(taken, functools.partial(cases[_pick(root, cases)], tree))
            for taken, root, tree in value._alternatives()
        ]
    if isinstance(value, Code):
        options = list(value.cls)
    elif _is_bool(value) and is_tracer(value):
        options = [True, False]
    else:
        case = _pick(bool(value) if _is_bool(value) else value, cases)
        return [_Branch(True, functools.partial(cases[case], value))]
    groups: dict[object, list[object]] = {}
    for option in options:
        groups.setdefault(_pick(option, cases), []).append(option)
    branches = []
    for case, group in groups.items():
        taken = jnp.any(jnp.stack([value == option for option in group]))
        # A case of its own knows its member, so its function may use that as a Python value.
        argument = group[0] if len(group) == 1 else value
        branches.append(_Branch(taken, functools.partial(cases[case], argument)))
    return branches


def _is_bool(x: PyTree) -> bool:
    return getattr(x, "dtype", None) == jnp.bool_ and x.shape == ()


def _classes(value: PyTree) -> tuple[type, ...]:
    """The classes that a value stands for, packed or not."""
    if isinstance(value, Text):
        return (str,)
    if is_ragged(value):
        kind = _forms.lists_of(unwrap(value)).kind
        return type(value), *((kind, jax.Array) if kind is np.ndarray else (kind,))
    if _forms.is_array(value) or isinstance(value, np.generic):
        number = float if jnp.issubdtype(value.dtype, jnp.floating) else int
        return type(value), np.ndarray, jax.Array, *(() if value.ndim else (number,))
    return (type(value),)


def _pick(value: PyTree, cases: Cases) -> object:
    """The first case that fits."""
    classes = _classes(value)
    if is_tracer(value) and float in classes and float in cases and {int, bool} & set(cases):
        raise TypeError(
            "fd.match cannot tell a float from an int or a bool here, since packed numbers share "
            "one column. Hold each kind in a dataclass of its own, and match on those."
        )
    for case in cases:
        if case is value or (isinstance(case, type) and any(issubclass(c, case) for c in classes)):
            return case
    if int in classes and float in cases and int not in cases:  # As annotations read `float`.
        return float
    if ... in cases:
        return ...
    missing = value if value is None or isinstance(value, enum.Enum | bool) else classes[-1]
    raise ValueError(
        f"fd.match has no case for {_name(missing)}, only for {', '.join(map(_name, cases))}. "
        "Add that case, or `...` for the rest."
    )


def _name(case: object) -> str:
    return "..." if case is ... else getattr(case, "__name__", None) or str(case)


def select(conditions: Sequence[ArrayLike], options: Sequence[PyTree], who: str) -> PyTree:
    """The first option whose scalar condition is true, or else the last, which has none.

    The options are structs of arrays and lists. Errors say that `who` returned them.
    """
    first, treedef = flatten(options[0], _is_list)
    rows = [first, *(_aligned(option, options[0], treedef, who) for option in options[1:])]

    def one_leaf(path: jax.tree_util.KeyPath, leaves: Sequence[PyTree]) -> PyTree:
        if all(x is leaves[0] for x in leaves):
            return leaves[0]
        if all(map(_is_list, leaves)):
            choose = functools.partial(_select_lists, who=who)
        else:
            leaves = _same_type(leaves, show("result", path), who)
            choose = jnp.where
        result = leaves[-1]
        for condition, leaf in reversed(list(zip(conditions, leaves, strict=False))):
            result = leaf if leaf is result else choose(condition, leaf, result)
        return result

    return treedef.unflatten(map(one_leaf, treedef.paths, zip(*rows, strict=True)))


def _is_list(x: object) -> bool:
    return is_ragged(x) or (type(x) is list and not x)


def _differ(who: str, found: str) -> TypeError:
    return TypeError(f"{who} must return the same structure, but {found}.")


def _aligned(option: PyTree, first: PyTree, treedef: Treedef, who: str) -> list[PyTree]:
    """The leaves of an option in the order of the `first`. Their dicts may differ in order."""
    leaves, own = flatten(option, _is_list)
    if own == treedef:
        return leaves
    if set(own.paths) == set(treedef.paths) and _statics(own) == _statics(treedef):
        try:
            return treedef.flatten_up_to(option, "result", lambda _: False)
        except ValueError:  # Other classes of container, with the same keys.
            pass
    raise _differ(who, f"one gives {first!r} and another {option!r}")


def _statics(treedef: Treedef) -> dict[jax.tree_util.KeyPath, object]:
    return {path: value for path, value, _ in treedef.statics()}


def _same_type(leaves: Sequence[PyTree], path: str, who: str) -> list[jax.Array]:
    """The arrays in one shape, with dtypes that promote exactly. A scalar may stand for any."""
    largest = max(leaves, key=lambda x: -1 if _is_list(x) else x.ndim)
    for x in leaves:
        if _is_list(x) or x.shape not in ((), largest.shape):
            raise _differ(who, f"{path} is {describe(largest)} in one and {describe(x)} in another")
    return [broadcast_wide(x, largest.shape) for x in promotable(leaves, path)]


def _select_lists(condition: ArrayLike, xs: AnyList, ys: AnyList, who: str) -> AnyList:
    def when_true(_: PyTree) -> ArrayLike:
        return condition

    def when_false(_: PyTree) -> jax.Array:
        return jnp.logical_not(condition)

    if not is_ragged(ys):
        return seq_filter(when_true, xs)
    if not is_ragged(xs):
        return seq_filter(when_false, ys)
    a, b = (_forms.lists_of(_forms.form_of(each, "fd.match")) for each in (xs, ys))
    if a.offsets is b.offsets:  # Their lengths are equal, so choose element by element.
        return map_lists(lambda x, y: select([condition], [x, y], who), xs, ys)
    return seq_flatten([seq_filter(when_true, xs), seq_filter(when_false, ys)])
