"""Let JAX's tree functions see into structs while optax runs, so that masks may be structs.

Optax walks a mask with `jax.tree.map`, to which a plain dataclass is a single leaf, and a true one:
everything would be masked in, silently. A mask may be made at any time and kept anywhere, so the
only place where it is sure to pass is JAX's tree functions. Registering the user's class would
serve, but cannot be undone, and would change the meaning of the user's other code.

So while `init` or `update` runs, the public functions of `jax.tree` and `jax.tree_util` are
diverted (see `_divert.py`). Each first converts its arguments to true pytrees that line up with the
`Lens` of the parameters, and then does its usual work. Calls from other threads, and from inside
JAX or functad, pass straight through, so JAX's transforms and caches never meet the change.

Here a *mask* is any struct that describes the parameters and holds no float arrays: Booleans,
labels, or Muon's dimension numbers.
"""

import builtins
import contextlib
import contextvars
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import optax
from jax.tree_util import KeyPath, keystr

import functad.tree
from functad.optim._divert import Diversion, diverted
from functad.optim._lens import Kind, Lens, without_wrapper
from functad.optim._stand_ins import Container, Key, Untrained
from functad.optim._state import to_struct
from functad.tree import PyTree, Wrapped, describe, flatten, is_inexact, is_traced

_lens: contextvars.ContextVar[Lens | None] = contextvars.ContextVar("lens", default=None)


@contextlib.contextmanager
def seeing_structs(lens: Lens | None) -> Iterator[None]:
    """Inside the block, JAX's tree functions see structs as `lens` does. `None` suspends that."""
    diversions = [*_TREE_FUNCTIONS, _UNWRAP]
    if lens and lens.root and any("__call__" in vars(c) for c in lens.root.node.cls.__mro__):
        diversions.append(_CALLABLE)
    token = _lens.set(lens)
    try:
        with diverted(diversions):
            yield
    finally:
        _lens.reset(token)


def is_seeing_structs() -> bool:
    return _lens.get() is not None


def as_pytrees(lens: Lens, trees: Sequence[PyTree], stops_early: bool = False) -> list[PyTree]:
    """The structs as true pytrees that line up with each other.

    `stops_early` says that the caller has an `is_leaf`, and may take a container for a leaf.
    """
    if _are_ready(trees):
        return list(trees)  # As in nearly all of optax's calls.
    is_mask = [not _has_float_arrays(tree) for tree in trees]
    converted = [_convert(lens, x, mask) for x, mask in zip(trees, is_mask, strict=True)]
    return _line_up(lens, converted, is_mask, stops_early) if len(trees) > 1 else converted


def _refuse_missing_labels(lens: Lens, tree: PyTree) -> None:
    """Raise if a tree of labels has `None` for a trained leaf.

    `None` in a mask counts as False. Optax maps over the labels to make a mask for each, and a map
    skips `None`. So the leaf would be in no mask, and its raw gradient would be its update.
    """
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is None)
    if not any(isinstance(x, str | int | enum.Enum) for _, x in found):
        return
    for path, label in found:
        if label is None and lens.trains(path):
            raise ValueError(
                f"optax's labels{keystr(path)} is None, but the parameters are trained there. Give "
                "it a label. To leave it as it is, map that label to optax.set_to_zero()."
            )


def _are_ready(trees: Sequence[PyTree]) -> bool:
    """Whether these are already pytrees of arrays, all with one structure."""
    try:
        flat = [jax.tree.flatten(tree) for tree in trees]
    except ValueError:  # A dict has keys that JAX cannot sort.
        return False
    first = flat[0][1]
    if not first.num_leaves:  # A mask inside `fd.tree.wrap` has none, since its values are static.
        return False
    return all(structure == first and all(map(is_traced, leaves)) for leaves, structure in flat)


def _has_float_arrays(tree: PyTree) -> bool:
    return any(hasattr(x, "dtype") and is_inexact(x) for x in flatten(tree)[0])


def _convert(lens: Lens, x: PyTree, is_mask: bool) -> PyTree:
    """`x` with stand-ins for its plain structs. A mask also loses what describes no parameter."""
    x = without_wrapper(x)
    parts = Container.of(x)
    if parts is None:
        return x
    kind = lens.kinds.get(parts.signature)
    visible = parts.visible
    if visible is None and kind:
        visible = kind.example.visible
    elif visible is None and parts.is_record and not jax.tree_util.is_tree_node(type(x)):
        # Other dataclasses stay leaves, as Adafactor's record of each leaf's results must.
        if not is_mask or callable(x) or not _resembles_mask(lens, parts):
            return x
        # As a leaf it would count as True. As a pytree it will not match, and JAX will say so.
        visible = tuple(key for key in parts.entries if key not in parts.static_fields)

    entries = dict(parts.entries)
    for key, child in parts.entries.items():
        if visible is None or key in visible:
            if is_mask and kind:
                child = _unless_untrained(kind, key, child)
            entries[key] = _convert(lens, child, is_mask)
    if visible == parts.visible and _same(entries, parts.entries):
        return x  # Equinox's `tree_at` finds nodes by their identity.
    return parts.build(entries, visible)


def _resembles_mask(lens: Lens, record: Container) -> bool:
    """Whether a record of another class or form than the parameters' seems meant for their mask."""
    names = {keystr((key,), simple=True) for _, keys in lens.kinds for key in keys}
    shares_a_name = any(keystr((key,), simple=True) in names for key in record.entries)
    return shares_a_name or all(type(x) is bool for x in record.entries.values())


def _unless_untrained(kind: Kind, key: Key, child: PyTree) -> PyTree:
    """A mask's entry, unless nothing is trained there.

    Labels made as `Layer("a", "b")`, or by `fd.tree.map`, still hold the layer's name or its
    activation function. Optax would take those for labels.
    """
    if isinstance(child, Untrained):
        return child
    for static_key, static in kind.statics:
        if static_key == key and static.functad_value is child:
            return static
    # A list or a tuple that is as long as one in the parameters may have nothing to do with them.
    if key in kind.trained or kind.example.node.cls in (list, tuple):
        return child
    return kind.example.entries[key]


def _line_up(
    lens: Lens, trees: list[PyTree], is_mask: list[bool], stops_early: bool
) -> list[PyTree]:
    """Give the trees the same untrained places, and the same stand-in classes."""
    # A tree of arrays came from the lens, so its form wins. Among masks the last wins, since optax
    # passes the user's mask first.
    preference = sorted(reversed(range(len(trees))), key=is_mask.__getitem__)

    def walk(nodes: list[PyTree], path: KeyPath) -> list[PyTree]:
        for i in preference:
            if isinstance(nodes[i], Untrained):
                return [nodes[i]] * len(nodes)
        is_off = nodes[0] is None and not stops_early and any(x is not None for x in nodes)
        if is_off and is_mask[0]:
            return [False, *nodes[1:]]
        first = Container.of(nodes[0])
        if first is None:  # A leaf of the first tree stands for whatever the others have there.
            return nodes
        parts = [first]
        for node in nodes[1:]:
            other = Container.of(node)
            is_removed = isinstance(node, optax.MaskedNode) and first.signature in lens.kinds
            if is_removed and not stops_early:
                # An outer mask has removed this part, which an inner one describes leaf by leaf.
                spread = {key: node if first.shows(key) else x for key, x in first.entries.items()}
                other = dataclasses.replace(first, entries=spread)
            if other is None or other.signature != first.signature:
                if is_mask[0] and not stops_early and not isinstance(nodes[0], optax.MaskedNode):
                    raise ValueError(
                        f"optax's mask{keystr(path)} is {describe(nodes[0])}, but the parameters "
                        f"have {describe(node)} there. Build masks and labels as the parameters "
                        "are built; one value may stand for everything below it."
                    )
                return nodes  # Unless `is_leaf` stops here, JAX will report the mismatch.
            parts.append(other)

        model = parts[preference[0]]
        entries = [dict(model.entries) for _ in nodes]
        for key in filter(model.shows, model.entries):
            children = walk([part.entries[key] for part in parts], (*path, key))
            for own, child in zip(entries, children, strict=True):
                own[key] = child
        return [model.build(own, model.visible) for own in entries]

    return walk(trees, ())


def _same(a: dict[Key, PyTree], b: dict[Key, PyTree]) -> bool:
    return all(a[key] is b[key] for key in a)


def _lens_for(caller: str) -> Lens | None:
    """The lens that applies to a call from this module.

    JAX and functad rely on the exact meaning of the tree functions. Only the name of the calling
    module tells their calls from others.
    """
    lens = _lens.get()
    return None if lens is None or caller.partition(".")[0] in ("jax", "functad") else lens


def _tree_function(
    signature: inspect.Signature,
    original: Callable[..., Any],
    caller: str,
    /,
    *args: object,
    **kwargs: object,
) -> Any:
    lens = _lens_for(caller)
    if lens is None:
        return original(*args, **kwargs)
    bound = signature.bind(*args, **kwargs)
    given = bound.arguments
    names = [name for name in _TREE_ARGUMENTS if name in given]
    trees = [*(given[name] for name in names), *given.get("rest", ())]
    stops_early = given.get("is_leaf") is not None
    trees = as_pytrees(lens, trees, stops_early)
    # Optax maps `callable` over every mask, and for that it is right to skip `None`.
    if len(trees) == 1 and not stops_early and given.get("f", callable) is not callable:
        _refuse_missing_labels(lens, trees[0])
    given.update(zip(names, trees, strict=False))
    if "rest" in given:
        given["rest"] = tuple(trees[len(names) :])
    return original(*bound.args, **bound.kwargs)


def _callable(original: Callable[[object], bool], caller: str, x: object) -> bool:
    """Labels that are built as a model have its `__call__`. Optax would call them."""
    lens = _lens_for(caller)
    if lens and lens.root and isinstance(x, lens.root.node.cls) and not _has_float_arrays(x):
        return False
    return original(x)


def _unwrap(original: Callable[[Wrapped], PyTree], caller: str, wrapped: PyTree) -> PyTree:
    """In a user's own transformation, `fd.tree.unwrap` turns optax's pytree into the struct."""
    lens = _lens_for(caller)
    if lens is None or isinstance(wrapped, Wrapped):
        return original(wrapped)
    return to_struct(lens, wrapped)


def _tree_functions() -> Iterator[Diversion]:
    """A diversion for each public function of JAX's that takes a pytree apart."""
    for module in (jax.tree, jax.tree_util):
        for name, function in vars(module).items():
            if inspect.isfunction(function) and not name.startswith("_"):
                signature = inspect.signature(function)
                if not signature.parameters.keys().isdisjoint(_TREE_ARGUMENTS):
                    yield Diversion(module, name, functools.partial(_tree_function, signature))


_TREE_ARGUMENTS = ("tree", "prefix_tree", "full_tree", "pytree_to_transpose")
_TREE_FUNCTIONS = list(_tree_functions())
_CALLABLE = Diversion(builtins, "callable", _callable)
_UNWRAP = Diversion(functad.tree, "unwrap", _unwrap)
