"""The StableHLO and chlo ops: a row each, with MLIR's generic property names."""

from collections.abc import Sequence

from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseIntOrFPElementsAttr,
    DictionaryAttr,
    FloatAttr,
    StringAttr,
    SymbolRefAttr,
    UnitAttr,
)
from xdsl.ir import Attribute, Dialect, Operation, Region, SSAValue
from xdsl.traits import IsTerminator, Pure, RecursiveMemoryEffect

from mesh_dialect.dialects.stablehlo import attributes as attrs
from mesh_dialect.dialects.stablehlo import ragged, syntax
from mesh_dialect.dialects.stablehlo import special_syntax as special
from mesh_dialect.dialects.stablehlo import verify_expanded as expanded
from mesh_dialect.dialects.stablehlo import verify_shapes as shapes
from mesh_dialect.dialects.stablehlo import verify_structure as structure
from mesh_dialect.dialects.stablehlo.op_table import ANY, INT, INTS, SOME, Kinds, TableOp, define
from mesh_dialect.dialects.stablehlo.syntax import NUMBER, NUMBERS, SAME, Keywords, enum_value

# The elements that each elementwise op takes: i1 (b), integers (i), floats (f), complex (c).
UNARY = {
    **dict.fromkeys(("ceil", "floor", "round_nearest_afz", "round_nearest_even"), "f"),
    **dict.fromkeys(("cbrt", "cosine", "exponential", "exponential_minus_one", "log"), "fc"),
    **dict.fromkeys(("log_plus_one", "logistic", "rsqrt", "sine", "sqrt", "tan", "tanh"), "fc"),
    **dict.fromkeys(("exp2", "log2"), "fc"),
    **dict.fromkeys(("count_leading_zeros", "popcnt"), "i"),
    **dict.fromkeys(("negate", "sign"), "ifc"),
    "not": "bi",
}
BINARY = {
    **dict.fromkeys(("add", "maximum", "minimum", "multiply"), "bifc"),
    **dict.fromkeys(("divide", "power", "remainder", "subtract"), "ifc"),
    **dict.fromkeys(("and", "or", "xor"), "bi"),
    **dict.fromkeys(("shift_left", "shift_right_arithmetic", "shift_right_logical"), "i"),
    "atan2": "fc",
}
CHLO_UNARY = {
    **dict.fromkeys(("acos", "acosh", "asin", "asinh", "atan", "atanh", "conj"), "fc"),
    **dict.fromkeys(("cosh", "sinh", "tan"), "fc"),
    **dict.fromkeys(("bessel_i1e", "digamma", "erf", "erf_inv", "erfc", "lgamma"), "f"),
    "square": "ifc",
}
CHLO_BINARY = {"mulhi": "i", "next_after": "f", "polygamma": "f", "zeta": "f"}

_DENSE = DenseIntOrFPElementsAttr
_SAME = Keywords(SAME)
_FUNCTION = Keywords()
_ARROW = Keywords(syntax.ArrowTypes())
_ACCURACY: Kinds = {"result_accuracy": attrs.ResultAccuracyAttr}
_PRECISION: Kinds = {"precision_config": ArrayAttr}
_WINDOW: Kinds = {"window_strides": INTS, "padding": _DENSE}
_GROUPS: Kinds = {"replica_groups": (_DENSE, attrs.GroupAxesAttr)}
_CHANNEL: Kinds = {"channel_handle": attrs.ChannelHandleAttr}
_GLOBAL_IDS: Kinds = {**_CHANNEL, "use_global_device_ids": UnitAttr}
_CONTROL = (RecursiveMemoryEffect(),)

# fmt: off
_ELEMENTWISE = [
    *(define(f"stablehlo.{name}", 1, _SAME, shapes.elementwise(kinds), None, _ACCURACY)
      for name, kinds in UNARY.items()),
    *(define(f"stablehlo.{name}", 2, _SAME, shapes.elementwise(kinds))
      for name, kinds in BINARY.items()),
    define("stablehlo.fma", 3, _SAME, shapes.elementwise("f")),
    define("stablehlo.abs", 1, _SAME, shapes.to_real("ifc")),
    define("stablehlo.real", 1, _SAME, shapes.to_real("fc")),
    define("stablehlo.imag", 1, _SAME, shapes.to_real("fc")),
    define("stablehlo.complex", 2, Keywords(syntax.ComplexTypes()), shapes.complex_),
    define("stablehlo.is_finite", 1, _FUNCTION, shapes.predicate),
    define("stablehlo.convert", 1, _SAME, shapes.convert),
    define("stablehlo.uniform_quantize", 1, _SAME, shapes.quantize),
    define("stablehlo.uniform_dequantize", 1, _SAME, shapes.quantize),
    define("stablehlo.bitcast_convert", 1, _FUNCTION, shapes.bitcast_convert),
    define("stablehlo.clamp", 3, _SAME, shapes.clamp),
    define("stablehlo.select", 3, Keywords(syntax.SelectTypes()), shapes.select),
    define("stablehlo.compare", 2, special.Compare(), shapes.compare,
           {"comparison_direction": attrs.ComparisonDirectionAttr},
           {"compare_type": attrs.ComparisonTypeAttr}),
    define("stablehlo.reduce_precision", 1, special.ReducePrecision(), shapes.reduce_precision,
           {"exponent_bits": INT, "mantissa_bits": INT}),
    define("stablehlo.map", SOME, None, structure.map_, {"dimensions": INTS}, regions=1),
]

_MOVEMENT = [
    define("stablehlo.constant", 0, special.Constant(), shapes.constant, {"value": Attribute}),
    define("stablehlo.iota", 0, Keywords(SAME, dim=("iota_dimension", NUMBER)), shapes.iota,
           {"iota_dimension": INT}),
    define("stablehlo.broadcast", 1, Keywords(sizes=("broadcast_sizes", NUMBERS)),
           shapes.broadcast, {"broadcast_sizes": INTS}),
    define("stablehlo.broadcast_in_dim", 1, Keywords(dims=("broadcast_dimensions", NUMBERS)),
           shapes.broadcast_in_dim, {"broadcast_dimensions": INTS}),
    define("stablehlo.reshape", 1, _FUNCTION, shapes.reshape),
    define("stablehlo.transpose", 1, Keywords(dims=("permutation", NUMBERS)), shapes.transpose,
           {"permutation": INTS}),
    define("stablehlo.reverse", 1, Keywords(SAME, dims=("dimensions", NUMBERS)), shapes.reverse,
           {"dimensions": INTS}),
    define("stablehlo.slice", 1, special.Slice(), shapes.slice_,
           dict.fromkeys(special.Slice.NAMES, INTS)),
    define("stablehlo.concatenate", SOME, Keywords(dim=("dimension", NUMBER)), shapes.concatenate,
           {"dimension": INT}),
    define("stablehlo.pad", 2,
           Keywords(low=("edge_padding_low", NUMBERS), high=("edge_padding_high", NUMBERS),
                    interior=("interior_padding", NUMBERS)),
           shapes.pad,
           {"edge_padding_low": INTS, "edge_padding_high": INTS, "interior_padding": INTS}),
    define("stablehlo.dynamic_slice", SOME, Keywords(sizes=("slice_sizes", NUMBERS)),
           shapes.dynamic_slice, {"slice_sizes": INTS}),
    define("stablehlo.dynamic_update_slice", ANY[2:], _FUNCTION, shapes.dynamic_update_slice),
    define("stablehlo.gather", 2, None, structure.gather,
           {"dimension_numbers": attrs.GatherAttr, "slice_sizes": INTS},
           {"indices_are_sorted": INT}),
    define("stablehlo.scatter", ANY[3:], None, structure.scatter,
           {"scatter_dimension_numbers": attrs.ScatterAttr},
           {"indices_are_sorted": INT, "unique_indices": INT}, results=SOME, regions=1),
    define("stablehlo.sort", SOME, None, structure.sort, None, {"dimension": INT, "is_stable": INT},
           results=SOME, regions=1),
    define("stablehlo.get_dimension_size", 1, Keywords(dim=("dimension", NUMBER)),
           shapes.get_dimension_size, {"dimension": INT}),
]

_DYNAMIC = [
    define("stablehlo.dynamic_broadcast_in_dim", 2,
           Keywords(dims=("broadcast_dimensions", NUMBERS)),
           expanded.broadcast_in_dim, {"broadcast_dimensions": INTS},
           {"known_expanding_dimensions": INTS, "known_nonexpanding_dimensions": INTS}),
    define("stablehlo.dynamic_gather", 3, None, None, {"dimension_numbers": attrs.GatherAttr},
           {"indices_are_sorted": INT}),
    define("stablehlo.dynamic_iota", 1, Keywords(dim=("iota_dimension", NUMBER)), expanded.iota,
           {"iota_dimension": INT}),
    define("stablehlo.dynamic_pad", 5, _FUNCTION, expanded.lists_after(2)),
    define("stablehlo.dynamic_reshape", 2, _FUNCTION, expanded.lists_after(1)),
    define("stablehlo.real_dynamic_slice", 4, _FUNCTION, expanded.lists_after(1)),
]

_CONTRACTIONS = [
    *(define(f"stablehlo.batch_norm_{name}", operands, None, expanded.batch_norm,
             {"epsilon": FloatAttr, "feature_index": INT}, results=results)
      for name, operands, results in (("grad", 5, 3), ("inference", 5, 1), ("training", 3, 3))),
    define("stablehlo.dot", 2, Keywords(precision=("precision_config", syntax.PRECISIONS)),
           structure.dot, None, _PRECISION),
    define("stablehlo.dot_general", 2, special.DotGeneral(), structure.dot_general,
           {"dot_dimension_numbers": attrs.DotAttr},
           {**_PRECISION, "algorithm": attrs.DotAlgorithmAttr}),
    define("stablehlo.convolution", 2, special.Convolution(), structure.convolution,
           {"dimension_numbers": attrs.ConvAttr, "batch_group_count": INT,
            "feature_group_count": INT},
           {**_PRECISION, **_WINDOW, "lhs_dilation": INTS, "rhs_dilation": INTS,
            "window_reversal": INTS}),
    define("stablehlo.reduce", SOME, special.Reduce(), structure.reduce, {"dimensions": INTS},
           results=SOME, regions=1),
    define("stablehlo.reduce_window", SOME, None, structure.reduce_window,
           {"window_dimensions": INTS},
           {**_WINDOW, "base_dilations": INTS, "window_dilations": INTS}, results=SOME, regions=1),
    define("stablehlo.select_and_scatter", 3, None, structure.select_and_scatter, None,
           {**_WINDOW, "window_dimensions": INTS}, regions=2),
    define("stablehlo.fft", 1,
           Keywords(type=("fft_type", enum_value(attrs.FftTypeAttr)),
                    length=("fft_length", NUMBERS)),
           shapes.fft, {"fft_type": attrs.FftTypeAttr, "fft_length": INTS}),
    define("stablehlo.cholesky", 1, Keywords(SAME, lower=("lower", syntax.FLAG)), shapes.cholesky,
           None, {"lower": INT}),
    define("stablehlo.triangular_solve", 2, None, shapes.triangular_solve,
           {"left_side": INT, "lower": INT, "unit_diagonal": INT,
            "transpose_a": attrs.TransposeAttr}),
]

_CONTROL_AND_CALLS = [
    define("stablehlo.return", ANY, syntax.Return(), results=0, traits=(IsTerminator(), Pure()),
           tensors_only=False),
    define("stablehlo.while", ANY, special.While(), structure.while_, results=ANY, regions=2,
           traits=_CONTROL, tensors_only=False),
    define("stablehlo.case", 1, None, structure.branches, results=ANY, regions=SOME,
           traits=_CONTROL, tensors_only=False),
    define("stablehlo.if", 1, None, structure.branches, results=ANY, regions=2, traits=_CONTROL,
           tensors_only=False),
    define("stablehlo.optimization_barrier", ANY, special.OptimizationBarrier(),
           shapes.pass_through, results=ANY, tensors_only=False),
    define("stablehlo.composite", ANY, special.Composite(), None,
           {"name": StringAttr, "decomposition": SymbolRefAttr},
           {"composite_attributes": DictionaryAttr, "version": INT},
           results=ANY, traits=(), tensors_only=False),
    define("stablehlo.custom_call", ANY, special.CustomCall(), None,
           {"call_target_name": StringAttr},
           {"api_version": INT, "has_side_effect": INT,
            "backend_config": (StringAttr, DictionaryAttr),
            **dict.fromkeys(("called_computations", "operand_layouts", "result_layouts",
                             "output_operand_aliases", "result_tilings"), ArrayAttr)},
           results=ANY, traits=(), tensors_only=False),
    define("stablehlo.tuple", ANY, Keywords(syntax.TupleTypes()), shapes.tuple_,
           tensors_only=False),
    define("stablehlo.get_tuple_element", 1, special.GetTupleElement(), shapes.get_tuple_element,
           {"index": INT}, tensors_only=False),
    define("stablehlo.create_token", 0, _SAME, tensors_only=False),
    define("stablehlo.after_all", ANY, _SAME, tensors_only=False),
    define("stablehlo.rng", 3,
           Keywords(distribution=("rng_distribution", enum_value(attrs.RngDistributionAttr))),
           None, {"rng_distribution": attrs.RngDistributionAttr}, traits=()),
    define("stablehlo.rng_bit_generator", 1,
           Keywords(algorithm=("rng_algorithm", enum_value(attrs.RngAlgorithmAttr))),
           shapes.rng_bit_generator, {"rng_algorithm": attrs.RngAlgorithmAttr}, results=2),
]

COLLECTIVES = [
    define("stablehlo.all_gather", SOME, None, structure.collective,
           {**_GROUPS, "all_gather_dim": INT}, _GLOBAL_IDS, results=SOME, traits=()),
    define("stablehlo.all_reduce", SOME, None, structure.collective, _GROUPS, _GLOBAL_IDS,
           results=SOME, regions=1, traits=()),
    define("stablehlo.reduce_scatter", 1, None, structure.collective,
           {**_GROUPS, "scatter_dimension": INT}, _GLOBAL_IDS, regions=1, traits=()),
    define("stablehlo.all_to_all", SOME, None, structure.collective,
           {**_GROUPS, "split_dimension": INT, "concat_dimension": INT, "split_count": INT},
           _CHANNEL, results=SOME, traits=()),
    define("stablehlo.collective_broadcast", 1, None, structure.collective, _GROUPS, _CHANNEL,
           traits=()),
    define("stablehlo.collective_permute", 1, None, structure.collective_permute,
           {"source_target_pairs": _DENSE}, _CHANNEL, traits=()),
    define("stablehlo.partition_id", 0, _SAME, shapes.scalar_integer),
    define("stablehlo.replica_id", 0, _SAME, shapes.scalar_integer),
]

_CHLO = [
    *(define(f"chlo.{name}", 1, _ARROW, shapes.elementwise(kinds))
      for name, kinds in CHLO_UNARY.items()),
    *(define(f"chlo.{name}", 2, _ARROW, shapes.elementwise(kinds))
      for name, kinds in CHLO_BINARY.items()),
    *(define(f"chlo.{name}", 1, _ARROW, shapes.predicate)
      for name in ("is_inf", "is_neg_inf", "is_pos_inf")),
    define("chlo.ragged_dot", 3, None, ragged.check_ragged_dot,
           {"ragged_dot_dimension_numbers": ragged.RaggedDotAttr}, _PRECISION),
    define("chlo.top_k", 1, special.TopK(), shapes.top_k, {"k": INT}, {"is_stable": INT},
           results=2),
]
# fmt: on

_STABLEHLO = [*_ELEMENTWISE, *_MOVEMENT, *_DYNAMIC, *_CONTRACTIONS, *_CONTROL_AND_CALLS]
_STABLEHLO += COLLECTIVES

StableHLO = Dialect("stablehlo", list(_STABLEHLO), attrs.ATTRIBUTES)
Chlo = Dialect("chlo", list(_CHLO), [*ragged.ATTRIBUTES])

OPS: dict[str, type[TableOp]] = {op.name: op for op in (*_STABLEHLO, *_CHLO)}


def make_op(
    name: str,
    operands: Sequence[SSAValue],
    result_types: Sequence[Attribute],
    regions: Sequence[Region] = (),
    **properties: Attribute,
) -> Operation:
    """`make_op("stablehlo.transpose", [x], [type_], permutation=int_array([1, 0]))`"""
    return OPS[name].create(
        operands=operands, result_types=result_types, properties=properties, regions=regions
    )
