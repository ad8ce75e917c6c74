"""What the other folders share: walking and comparing jaxprs, masking, and run-time errors."""

from functad.core import _compat as compat
from functad.core._batching import AxisData, batch_flat, batch_through, to_front
from functad.core._composite import Composite, compiled, expansion, has_expansion
from functad.core._derivatives import (
    Flags,
    Flat,
    Jvp,
    at_origin,
    custom_vjp_names,
    jvp_jaxpr,
    jvp_through,
    nonzero,
    or_zeros,
    pull_back,
    push_forward,
    refuse_custom_vjp,
    transpose_through,
)
from functad.core._descend import can_descend, descend
from functad.core._dtypes import cast, wide, widen
from functad.core._errors import check_p, fail_if, report_if
from functad.core._gate import gate
from functad.core._holes import fill, only, scatter
from functad.core._jaxpr import (
    Carrier,
    Traced,
    abstract,
    derivative,
    equations,
    evaluate,
    located,
    nbytes,
    rebind,
    source_line,
    trace,
    uses,
    within,
    without_dead_code,
)
from functad.core._linearity import has_linear_rule
from functad.core._loop import Loop, Schedule, bind_loop, loop_p
from functad.core._names import (
    argument_name,
    call_naming,
    function_name,
    resolve_argnums,
    warn,
    wraps,
)
from functad.core._platform import default_platform
from functad.core._primitives import ELEMENTWISE, draws_by_batch
from functad.core._program import ByValue, Program, is_custom, lift_literals, snapshot
from functad.core._repeat import mark_repeated
from functad.core._wait import wait_for
from functad.core._wide_sums import broadcast_wide, has_narrow, is_narrow, with_wide_sums

__all__ = [
    "ELEMENTWISE",
    "AxisData",
    "ByValue",
    "Carrier",
    "Composite",
    "Flags",
    "Flat",
    "Jvp",
    "Loop",
    "Program",
    "Schedule",
    "Traced",
    "abstract",
    "argument_name",
    "at_origin",
    "batch_flat",
    "batch_through",
    "bind_loop",
    "broadcast_wide",
    "call_naming",
    "can_descend",
    "cast",
    "check_p",
    "compat",
    "compiled",
    "custom_vjp_names",
    "default_platform",
    "derivative",
    "descend",
    "draws_by_batch",
    "equations",
    "evaluate",
    "expansion",
    "fail_if",
    "fill",
    "function_name",
    "gate",
    "has_expansion",
    "has_linear_rule",
    "has_narrow",
    "is_custom",
    "is_narrow",
    "jvp_jaxpr",
    "jvp_through",
    "lift_literals",
    "located",
    "loop_p",
    "mark_repeated",
    "nbytes",
    "nonzero",
    "only",
    "or_zeros",
    "pull_back",
    "push_forward",
    "rebind",
    "refuse_custom_vjp",
    "report_if",
    "resolve_argnums",
    "scatter",
    "snapshot",
    "source_line",
    "to_front",
    "trace",
    "transpose_through",
    "uses",
    "wait_for",
    "warn",
    "wide",
    "widen",
    "with_wide_sums",
    "within",
    "without_dead_code",
    "wraps",
]
