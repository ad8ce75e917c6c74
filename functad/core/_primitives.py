"""Tables of JAX's primitives by what they do, for every pass that needs to know.

The keys are primitives' names, since not every release of JAX has or exports each primitive.
"""

from jax.extend import core

from functad.core._jaxpr import uses, within


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names("""
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul name ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
    stop_gradient sub tan tanh tanpi xor zeta
""")
"""Each entry of the result comes from the same entry of the operands, which broadcast together."""


def draws_by_batch(eqn: core.JaxprEqn) -> bool:
    """Whether it uses "rbg" keys. Under `vmap`, all examples draw from the first key."""
    dtypes = (str(getattr(v.aval, "dtype", "")) for e in within(eqn) for v in e.invars)
    return uses(eqn, "rng_bit_generator") or any(name.endswith("rbg>") for name in dtypes)
