"""What the other folders share: walking and comparing jaxprs, masking, and run-time errors."""

from functad.core import _compat as compat
from functad.core._derivatives import pull_back
from functad.core._descend import can_descend, descend
from functad.core._dtypes import cast, wide, widen
from functad.core._errors import fail_if
from functad.core._gate import gate
from functad.core._holes import fill, only
from functad.core._jaxpr import (
    Traced,
    abstract,
    derivative,
    equations,
    evaluate,
    rebind,
    source_line,
    trace,
    uses,
    within,
)
from functad.core._linearity import has_linear_rule
from functad.core._names import argument_name, call_naming, function_name, resolve_argnums, warn
from functad.core._primitives import ELEMENTWISE
from functad.core._program import Program, is_custom, lift_literals, snapshot
from functad.core._repeat import mark_repeated
from functad.core._wide_sums import broadcast_wide, has_narrow, is_narrow, with_wide_sums

__all__ = [
    "ELEMENTWISE",
    "Program",
    "Traced",
    "abstract",
    "argument_name",
    "broadcast_wide",
    "call_naming",
    "can_descend",
    "cast",
    "compat",
    "derivative",
    "descend",
    "equations",
    "evaluate",
    "fail_if",
    "fill",
    "function_name",
    "gate",
    "has_linear_rule",
    "has_narrow",
    "is_custom",
    "is_narrow",
    "lift_literals",
    "mark_repeated",
    "only",
    "pull_back",
    "rebind",
    "resolve_argnums",
    "snapshot",
    "source_line",
    "trace",
    "uses",
    "warn",
    "wide",
    "widen",
    "with_wide_sums",
    "within",
]
