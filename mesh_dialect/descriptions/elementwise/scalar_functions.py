"""The scalar functions that elementwise ops, reductions and windows apply.

Rules, valid inputs, NumPy kernels and StableHLO forms are all derived from this table. A function
has StableHLO's name and meaning where StableHLO or CHLO has it, and is then written as that op.
One without a `numpy` name has a kernel of its own name in `runtime/kernels/scalars.py`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mesh_dialect.sharding.reduction import Reduction


class Domain(NamedTuple):
    """The least and the greatest integer. For floats, any domain means positive."""

    low: int
    high: int | None


POSITIVE, NOT_NEGATIVE = Domain(1, None), Domain(0, None)


@dataclass(frozen=True, eq=False)
class ScalarFunction:
    name: str
    numpy: str | None = None
    """The NumPy function that computes it."""
    in_double: bool = False
    """Whether the kernel computes in 64 bits, so that the result is rounded once."""

    combiner: Reduction | None = None
    """What it reduces to, if it is associative and commutative."""
    skips_nan: bool = False
    """Whether a number wins over NaN, which is not so in a collective."""
    additive: tuple[tuple[int, ...], ...] = ()
    """The groups of operands in which it is additive while the others stay fixed."""
    scales: bool = False
    """Whether the other operands multiply or divide such a group."""
    divides: bool = False
    negates: bool = False
    moves: tuple[int, ...] = ()
    """The operands of which one becomes the result, bit for bit."""
    nonzero: int | None = None
    """The operand in which a zero is undefined behaviour, even in padding."""

    domains: tuple[Domain | None, ...] = ()
    """For each operand, where random inputs should lie for the result to mean something."""
    inherits_domain: tuple[int, ...] = ()
    """The operands that should lie in whatever domain is asked of the result."""


def _each(names: str, **facts: Any) -> list[ScalarFunction]:
    """Functions that share `facts`. `cosine=cos` names NumPy's function, and `tanh=` is alike."""
    parts = (entry.partition("=") for entry in names.split())
    return [ScalarFunction(n, (numpy or n) if sign else None, **facts) for n, sign, numpy in parts]


_OF_POSITIVE, _BY_POSITIVE = (POSITIVE,), (None, POSITIVE)
_FIRST, _BOTH = (0,), (0, 1)

# fmt: off
_TABLE = [
    # Combiners.
    *_each("add=", combiner=Reduction.SUM, additive=(_BOTH,), inherits_domain=_BOTH),
    *_each("multiply=", combiner=Reduction.PRODUCT, additive=((0,), (1,)), scales=True,
           inherits_domain=_BOTH),
    *_each("maximum", combiner=Reduction.MAX, inherits_domain=_BOTH),
    *_each("minimum", combiner=Reduction.MIN, inherits_domain=_BOTH),
    *_each("maximum_number", combiner=Reduction.MAX, skips_nan=True, inherits_domain=_BOTH),
    *_each("minimum_number", combiner=Reduction.MIN, skips_nan=True, inherits_domain=_BOTH),
    *_each("and=bitwise_and", combiner=Reduction.BITWISE_AND),
    *_each("or=bitwise_or", combiner=Reduction.BITWISE_OR),
    *_each("xor=bitwise_xor", combiner=Reduction.BITWISE_XOR),

    # Arithmetic. `divide` and `remainder` define a zero divisor; the `checked` ones do not.
    *_each("subtract=", additive=(_BOTH,)),
    *_each("negate=negative", additive=(_FIRST,), negates=True),
    *_each("divide", additive=(_FIRST,), scales=True, divides=True, domains=_BY_POSITIVE,
           inherits_domain=_FIRST),
    *_each("remainder", domains=_BY_POSITIVE),
    *_each("checked_divide checked_remainder floor_divide ceil_divide", nonzero=1,
           domains=_BY_POSITIVE),
    *_each("power float_power", domains=(POSITIVE, NOT_NEGATIVE)),
    *_each("integer_power", nonzero=0, domains=(POSITIVE, NOT_NEGATIVE)),
    *_each("abs= sign square= copysign= fma next_after=nextafter"),
    *_each("add_with_carry multiply_to_halves mulhi multiply_and_shift quantized_negate"),
    *_each("complex conj= real= imag= angle="),

    # Real functions.
    *_each("sqrt=", domains=_OF_POSITIVE, inherits_domain=_FIRST),
    *_each("rsqrt reciprocal= log= log2= log10= log_plus_one=log1p", in_double=True,
           domains=_OF_POSITIVE),
    *_each("exponential=exp exp2= exponential_minus_one=expm1 logistic cbrt", in_double=True),
    *_each("sine=sin cosine=cos tan= asin=arcsin acos=arccos atan=arctan atan2 sine_and_cosine",
           in_double=True),
    *_each("sinh= cosh= tanh= asinh=arcsinh acosh=arccosh atanh=arctanh", in_double=True),
    *_each("erf erfc erf_inv lgamma digamma polygamma zeta bessel_i1e", in_double=True),
    *_each("ceil= floor= trunc= round_nearest_even=rint round_nearest_afz", in_double=True),

    # Bits.
    *_each("not=invert popcnt count_leading_zeros count_trailing_zeros"),
    *_each("shift_left shift_right_logical shift_right_arithmetic shift_right_rounded",
           domains=(None, Domain(0, 7))),

    # Tests and choices. A comparison's parameters are directions such as "LT", of which one must
    # hold, and optionally whether the outcome is negated.
    *_each("compare compare_total_order"),
    *_each("is_finite=isfinite is_nan=isnan is_inf=isinf is_neg_inf is_pos_inf is_normal"),
    *_each("identity=asarray", moves=_FIRST, inherits_domain=_FIRST),
    *_each("select=where", moves=(1, 2), inherits_domain=(1, 2)),
    *_each("clamp clip clip_from_above"),

    # Conversions. `cast` rounds floats and wraps integers, even to i1.
    *_each("cast=asarray convert", additive=(_FIRST,), inherits_domain=_FIRST),
    *_each("truncate_to_integer round_to_integer", inherits_domain=_FIRST),
    *_each("bitcast reduce_precision round_directed"),
]
# fmt: on

FUNCTIONS = {function.name: function for function in _TABLE}
