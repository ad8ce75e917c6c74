"""`match`: branch on an enum, a class or `None`, whether it is known or traced."""

import enum
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.seq import _forms
from functad.seq._map import map as seq_map
from functad.seq._ragged import is_ragged
from functad.seq._rearrange import filter as seq_filter
from functad.seq._rearrange import flatten as seq_flatten
from functad.seq._values import Code, Tagged, Text, lift
from functad.tree import describe, flatten, is_tracer, show, unwrap

Cases = Mapping[Any, Callable[[Any], Any]]


def match(value: Any, cases: Cases) -> Any:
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
        return branches[0][1]()
    results = [(live, _forms.when(live, lambda run=run: lift(run()))) for live, run in branches]
    result = results[-1][1]
    for live, other in reversed(results[:-1]):
        result = select(live, other, result, "The cases of fd.match")
    return result


def _branches(value: Any, cases: Cases) -> list[tuple[Any, Callable[[], Any]]]:
    """Exclusive conditions, each with the code to run."""
    if isinstance(value, Tagged):
        return [
            ((value.tag == i) & live, run)
            for i, payload in enumerate(value.cases)
            for live, run in _branches(payload, cases)
        ]
    if isinstance(value, Code):
        options = list(value.cls)
    elif _is_bool(value) and is_tracer(value):
        options = [True, False]
    else:
        case = _pick(bool(value) if _is_bool(value) else value, cases)
        return [(True, lambda: cases[case](value))]
    groups: dict[Any, list[Any]] = {}
    for option in options:
        groups.setdefault(_pick(option, cases), []).append(option)
    # A case of its own knows its member, so the function may use it as a Python value.
    return [
        (
            jnp.any(jnp.stack([value == option for option in group])),
            lambda case=case, group=group: cases[case](group[0] if len(group) == 1 else value),
        )
        for case, group in groups.items()
    ]


def _is_bool(x: Any) -> bool:
    return getattr(x, "dtype", None) == jnp.bool_ and x.shape == ()


def _classes(value: Any) -> tuple[type, ...]:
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


def _pick(value: Any, cases: Cases) -> Any:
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
    name = lambda x: getattr(x, "__name__", None) or ("..." if x is ... else str(x))
    missing = name(value if value is None or isinstance(value, enum.Enum | bool) else classes[-1])
    raise ValueError(
        f"fd.match has no case for {missing}, only for {', '.join(map(name, cases))}. "
        "Add that case, or `...` for the rest."
    )


def select(pred: Any, a: Any, b: Any, who: str) -> Any:
    """`a` if the scalar `pred`, else `b`: for structs, with lists in them."""
    is_list = lambda x: is_ragged(x) or (type(x) is list and not x)
    (xs, treedef), (ys, other) = flatten(a, is_list), flatten(b, is_list)
    differ = lambda found: TypeError(f"{who} must return the same structure, but {found}.")
    if treedef != other:
        try:
            ys = treedef.flatten_up_to(b, "result", lambda _: False)
        except ValueError as error:
            raise differ(str(error).split(". Give")[0]) from None
        if set(treedef.paths) != set(other.paths) or _statics(treedef) != _statics(other):
            raise differ(f"one gives {a!r} and another {b!r}")

    def one(i: int, x: Any, y: Any) -> Any:
        if x is y:
            return x
        if is_list(x) and is_list(y):
            return _select_lists(pred, x, y, who)
        if is_list(x) or is_list(y) or (x.shape != y.shape and x.ndim and y.ndim):
            path = show("result", treedef.paths[i])
            raise differ(f"{path} is {describe(x)} in one and {describe(y)} in another")
        return jnp.where(pred, x, y)

    return treedef.unflatten([one(i, x, y) for i, (x, y) in enumerate(zip(xs, ys, strict=True))])


def _statics(treedef: Any) -> dict:
    return {path: value for path, value, _ in treedef.statics()}


def _select_lists(pred: Any, xs: Any, ys: Any, who: str) -> Any:
    if not is_ragged(ys):
        return seq_filter(lambda _: pred, xs)
    if not is_ragged(xs):
        return seq_filter(lambda _: ~pred, ys)
    a, b = (_forms.form_of(x, "fd.match") for x in (xs, ys))
    if _forms.lists_of(a).offsets is _forms.lists_of(b).offsets:
        return seq_map(lambda x, y: select(pred, x, y, who), xs, ys)
    return seq_flatten([seq_filter(lambda _: pred, xs), seq_filter(lambda _: ~pred, ys)])
