"""How far a function looks along one grid axis, read from its jaxpr.

The function is traced on a grid whose sizes are primes that occur nowhere else in it, so an array
axis is a grid axis exactly if it has that size. Each value then gets a `Reach`. A fault is carried
along like any other fact, and matters only if it comes to a result.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from functad.core import abstract, compat, evaluate, is_custom, rebind, source_line
from functad.kernels import stencil_p
from functad.tree import is_inexact


@dataclasses.dataclass(frozen=True)
class Reach:
    cells: int = 0  # A lower bound if `opaque`.
    periodic: frozenset[bool] = frozenset()  # Which kinds of boundary were met.
    opaque: str | None = None  # An operation that we cannot see through.
    fault: str | None = None  # Why no halo would do, and the fix.


def join(*values: Any) -> Reach:
    known = [x for x in values if isinstance(x, Reach)]
    return Reach(
        max((x.cells for x in known), default=0),
        frozenset().union(*(x.periodic for x in known)),
        next((x.opaque for x in known if x.opaque), None),
        next((x.fault for x in known if x.fault), None),
    )


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each cell of the result comes from the same cell of the operands, if the grid axis survives.
_LOCAL = _words("""
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2 logistic lt
    max min mul name ne neg nextafter not one_minus_square or polygamma population_count pow real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor zeta bitcast_convert_type broadcast_in_dim transpose squeeze slice dynamic_slice
    concatenate split stack unstack tile device_put optimization_barrier
    sharding_constraint reshard
""")
_REDUCTIONS = _words("""
    reduce reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax
    argmin dot_general top_k
""")
_RUNNING = _words("cumsum cumprod cummax cummin cumlogsumexp sort")
_CALLS = _words("""
    jit pjit closed_call core_call eval_jaxpr checkpoint remat remat2 custom_jvp_call
    custom_vjp_call custom_vmap_call
""")

_GLOBAL = (
    "{} runs over the whole axis, which makes every cell depend on all the others. Return the "
    'per-cell values, and get sums from reduce="sum" or "mean"; pass such a statistic back in '
    "through params"
)
POSITION = (
    "{} depends on a cell's position, which a tile does not know. Make coordinates, masks and "
    "noise beforehand, and pass them as volumes"
)


class Walker:
    """Follows the grid axis that has `size` cells. `usual` are the sizes that hide nothing."""

    def __init__(self, size: int, usual: set[int], backward: bool = False) -> None:
        self.size, self.usual, self.backward = size, usual, backward
        self.rules: dict[int, Reach] = {}

    def walk(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Reach]:
        return [join(x) for x in evaluate(jaxpr, inputs, self.rule)]

    def dims(self, var: Any) -> list[int]:
        return [d for d, n in enumerate(getattr(var.aval, "shape", ())) if n == self.size]

    def rule(self, eqn: core.JaxprEqn, inputs: list[Any]) -> list[Reach]:
        name = eqn.primitive.name
        inputs = [
            Reach(fault=POSITION.format("A constant array"))
            if not isinstance(x, Reach) and self.dims(var)
            else join(x)
            for x, var in zip(inputs, eqn.invars, strict=True)
        ]
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(eqn, inputs)
        if name in _CALLS:
            inner = next(iter(core.jaxprs_in_params(eqn.params)))
            outs = self.walk(inner, inputs)
            if not self.backward or not has_own_rule(eqn):
                return outs
            if id(eqn) not in self.rules:
                self.rules[id(eqn)] = self._derivative(eqn, inner)
            more = self.rules[id(eqn)]
            return [dataclasses.replace(join(x, more), cells=x.cells + more.cells) for x in outs]
        before, own = join(*inputs), self._own(eqn)
        if before.opaque and own.fault == POSITION.format(_where(eqn)) and eqn.invars:
            own = Reach()  # The axis comes back from a padded or flattened form.
        after = dataclasses.replace(join(before, own), cells=before.cells + own.cells)
        return [after] * len(eqn.outvars)

    def _derivative(self, eqn: core.JaxprEqn, inner: Any) -> Reach:
        """What a custom rule adds to the function that it stands for."""
        plain, start = Walker(self.size, self.usual), lambda xs: [Reach()] * len(xs)
        moving = [n for n, v in enumerate(eqn.invars) if self.dims(v) and is_inexact(v.aval)]
        floats = [n for n, v in enumerate(eqn.outvars) if is_inexact(v.aval)]
        primal = join(*plain.walk(inner, start(eqn.invars)))
        if not moving or primal.opaque:
            return Reach()

        def pull(args: list, cotangents: list) -> Any:
            def fun(some: dict[int, Any]) -> list[Any]:
                outs = rebind(eqn, [some.get(n, x) for n, x in enumerate(args)])
                return [outs[n] for n in floats]

            return jax.vjp(fun, {n: args[n] for n in moving})[1](cotangents)

        seeds = [abstract(eqn.outvars[n].aval) for n in floats]
        try:
            jaxpr = jax.make_jaxpr(pull)([abstract(v.aval) for v in eqn.invars], seeds)
        except (TypeError, ValueError, NotImplementedError):
            return Reach()  # It has no derivative; if one is needed, JAX will say so.
        rule = join(*plain.walk(jaxpr, start(jaxpr.in_avals)))
        if rule.fault:
            return Reach(fault=f"in the derivative rule of {_where(eqn)}, {rule.fault}")
        # A rule that computes its function again seems to look twice as far as it does.
        return Reach() if primal.cells else rule

    def _own(self, eqn: core.JaxprEqn) -> Reach:
        """What one plain equation adds."""
        name, params = eqn.primitive.name, eqn.params
        ins, outs = [self.dims(v) for v in eqn.invars], [self.dims(v) for v in eqn.outvars]
        opaque = Reach(opaque=_where(eqn))
        if any(n not in self.usual for v in eqn.outvars for n in getattr(v.aval, "shape", ())):
            return opaque
        if not any(ins):
            made = name == "broadcast_in_dim" or name.startswith("empty")
            if not any(outs) or made or (name == "iota" and params["dimension"] not in outs[0]):
                return Reach()
            return Reach(fault=POSITION.format(_where(eqn)))
        along = params.get("axis", params.get("dimension"))
        if (
            (name in _REDUCTIONS and not all(outs))
            or (name in _RUNNING and along in ins[0])
            or any(len(dims) > 1 for dims in outs)
        ):
            return Reach(fault=_GLOBAL.format(_where(eqn)))
        if not all(outs):
            return opaque
        if name in _LOCAL | _REDUCTIONS | _RUNNING:
            return Reach()
        rule = _RULES.get(name)
        return (
            rule and rule(eqn, [dims[0] if dims else None for dims in ins], outs[0][0])
        ) or opaque

    def _cond(self, eqn: core.JaxprEqn, inputs: list[Reach]) -> list[Reach]:
        branches = [self.walk(branch, inputs[1:]) for branch in eqn.params["branches"]]
        return [join(inputs[0], *outs) for outs in zip(*branches, strict=True)]

    def _scan(self, eqn: core.JaxprEqn, inputs: list[Reach]) -> list[Reach]:
        length, (first, count) = eqn.params["length"], compat.scan_counts(eqn)
        if length == self.size:
            kind = Reach(fault=_GLOBAL.format(_where(eqn))) if count else Reach(opaque=_where(eqn))
            return [join(kind, *inputs)] * len(eqn.outvars)
        consts, carry, xs = inputs[:first], inputs[first : first + count], inputs[first + count :]
        stacked, growth = [Reach()] * (len(eqn.outvars) - count), 0
        exact = min(length, 64 + count)
        for _ in range(exact):
            outs = self.walk(eqn.params["jaxpr"], consts + carry + xs)
            stacked = list(map(join, stacked, outs[count:]))
            if outs[:count] == carry:
                return carry + stacked
            growth = max(0, *(new.cells - old.cells for new, old in zip(outs, carry, strict=False)))
            carry = outs[:count]
        # No later step can add more than the most that the last one added.
        more = growth * (length - exact)
        return [dataclasses.replace(x, cells=x.cells + more) for x in carry + stacked]

    def _while(self, eqn: core.JaxprEqn, inputs: list[Reach]) -> list[Reach]:
        first, second = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        consts, carry = inputs[first : first + second], inputs[first + second :]
        settled = False
        for _ in range(len(carry) + 2):
            new = list(map(join, carry, self.walk(eqn.params["body_jaxpr"], consts + carry)))
            settled, carry = new == carry, new
        (test,) = self.walk(eqn.params["cond_jaxpr"], inputs[:first] + carry)
        if test.fault or not settled or join(test, *carry).opaque:
            test = Reach(
                fault=f"{_where(eqn)} stops at a step that is found at run time (until=), so "
                "tiles could stop at different steps, or need any halo. Run a fixed number of steps"
            )
        return [join(test, x) for x in carry]


def has_own_rule(eqn: core.JaxprEqn) -> bool:
    """Whether the derivative may be other than the function's. That of a stencil or loop is not."""
    return is_custom(eqn) and not any(
        e.primitive in (stencil_p,) or e.params.get("name") == "functad_loop"
        for e in eqn.params["call_jaxpr"].eqns
    )


def _where(eqn: core.JaxprEqn) -> str:
    return f"{eqn.primitive.name} at {source_line(eqn)}"


# A rule gets the place of the grid axis in each operand and in the result, or gives up with None.
Dims = list[int | None]


def _window(cells: int, periodic: bool = False) -> Reach:
    return Reach(cells, frozenset([periodic] if cells else []))


def _stencil(eqn: core.JaxprEqn, dims: Dims, out: int) -> Reach | None:
    cell, axis = eqn.params["cell"], out - len(eqn.params.get("mapped", ()))
    if axis < 0:  # An axis of `vmap`.
        return Reach()
    if set(dims[: cell.num_shared]) <= {None} and axis < cell.ndim:
        return _window(cell.radius[axis], cell.boundary == "wrap")
    return None


def _conv(eqn: core.JaxprEqn, dims: Dims, out: int) -> Reach | None:
    params, spec = eqn.params, eqn.params["dimension_numbers"].lhs_spec
    if dims[1] is not None or dims[0] == spec[1]:
        return None
    if dims[0] == spec[0]:
        return Reach()
    d = spec.index(dims[0]) - 2
    plain = params["window_strides"][d] == params["lhs_dilation"][d] == 1
    return _window(max(params["padding"][d])) if plain else None


def _pool(eqn: core.JaxprEqn, dims: Dims, out: int) -> Reach | None:
    plain = eqn.params["window_strides"][out] == eqn.params["base_dilation"][out] == 1
    return _window(max(eqn.params["padding"][out])) if plain else None


def _reshape(eqn: core.JaxprEqn, dims: Dims, out: int) -> Reach | None:
    count = lambda var, d: math.prod(var.aval.shape[:d])
    same = count(eqn.invars[0], dims[0]) == count(eqn.outvars[0], out)
    return Reach() if same and eqn.params["dimensions"] is None else None


def _gather(eqn: core.JaxprEqn, dims: Dims, out: int) -> Reach | None:
    if dims[0] is None or dims[0] in eqn.params["dimension_numbers"].operand_batching_dims:
        return Reach()  # A table looked up by each cell, or a pick among each cell's channels.
    whole = eqn.params["slice_sizes"][dims[0]] == eqn.invars[0].aval.shape[dims[0]]  # type: ignore
    return (
        Reach()
        if whole and dims[0] not in eqn.params["dimension_numbers"].start_index_map
        else None
    )


def _scatter(eqn: core.JaxprEqn, dims: Dims, out: int) -> Reach | None:
    indexed = out in eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
    return None if indexed or dims[2] is None else Reach()


_RULES: dict[str, Callable[[core.JaxprEqn, Dims, int], Reach | None]] = {
    stencil_p.name: _stencil,
    "conv_general_dilated": _conv,
    "dynamic_update_slice": lambda eqn, dims, out: None if dims[1] is None else Reach(),
    "reshape": _reshape,
    "gather": _gather,
    "pad": lambda eqn, _, out: None if any(eqn.params["padding_config"][out]) else Reach(),
    "rev": lambda eqn, _, out: None if out in eqn.params["dimensions"] else Reach(),
    **{f"reduce_window_{op}": _pool for op in ("sum", "max", "min")},
    **{f"scatter{op}": _scatter for op in ("", "-add", "-mul", "-min", "-max")},
}
