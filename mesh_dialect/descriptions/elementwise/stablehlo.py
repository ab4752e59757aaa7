"""StableHLO and CHLO, whose ops have the names of the functions that they apply."""

from xdsl.ir import Operation

from mesh_dialect.descriptions.elementwise.description import Elementwise, applying, function_on
from mesh_dialect.descriptions.elementwise.scalar_functions import FUNCTIONS
from mesh_dialect.descriptions.registry import decodes
from mesh_dialect.dialects.properties import data_of, integer
from mesh_dialect.dialects.stablehlo.ops import OPS
from mesh_dialect.ir.types import element_of

CUSTOM_CALLS = {
    **{f"mhlo.{name}": FUNCTIONS[name] for name in ("erf", "tan")},
    **{
        f"{platform}_{name}_ffi": FUNCTIONS[name]
        for platform in ("cpu", "cu", "hip")
        for name in ("digamma", "lgamma")
    },
}
"""The targets of `stablehlo.custom_call` that apply a function to their one operand."""

IDENTITY_CALLS = ("LayoutConstraint", "MoveToDevice", "MoveToHost", "annotate_device_placement")
"""Those that only say in which memory or layout it should lie."""


def is_callback(op: Operation) -> bool:
    """Whether it calls a Python function of the process that lowered it."""
    return (data_of(op, "call_target_name") or "").endswith("_callback")


@decodes(*(name for name in OPS if name.partition(".")[2] in FUNCTIONS))
def _by_name(op: Operation) -> Elementwise:
    return applying(op, function_on(element_of(op.results[0]), op.name.partition(".")[2]).name)


@decodes("stablehlo.compare")
def _compare(op: Operation) -> Elementwise:
    name = "compare_total_order" if data_of(op, "compare_type") == "TOTALORDER" else "compare"
    return applying(op, name, (data_of(op, "comparison_direction"),))


@decodes("stablehlo.convert")
def _convert(op: Operation) -> Elementwise:
    source, target = element_of(op.operands[0]), element_of(op.results[0])
    return applying(op, "identity") if source == target else applying(op, "convert", target)


@decodes("stablehlo.reduce_precision")
def _reduce_precision(op: Operation) -> Elementwise:
    bits = integer(op, "exponent_bits"), integer(op, "mantissa_bits")
    return applying(op, "reduce_precision", *bits)
