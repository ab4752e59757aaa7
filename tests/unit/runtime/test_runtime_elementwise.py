"""Every elementwise op on edge values, as a kernel and as StableHLO, against MLIR's runner or XLA.

Rules, kernels and StableHLO forms share the decoders, so only these judges can find a wrong one.
"""
# ruff: noqa: SIM905 (tables of op names)

import re
from fractions import Fraction
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from mlir_runner import run_on_mlir
from support import peer_module

from mesh_dialect import simulate
from mesh_dialect.descriptions.elementwise.scalar_functions import FUNCTIONS
from mesh_dialect.descriptions.registry import all_decoders, describe
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.dialects.stablehlo import ops
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.ir.types import element_of
from mesh_dialect.passes.mesh_to_stablehlo import MeshToStableHLOPass
from mesh_dialect.runtime.kernels.scalars import implementation
from mesh_dialect.runtime.numbers import float_info, integer_info, is_complex, is_float, is_inexact

N = 144
FLOATS = [0.0, -0.0, 0.5, -0.5, 1.0, 1.5, 2.5, -2.5, 0.3, 77.7, np.inf, np.nan]


def edge_values(dtype):
    if is_complex(dtype):
        return (np.array([*FLOATS[2:9], -3, 2, -1, 4, 0.1]) + 0.25j * (np.arange(12) - 4.5)).astype(
            dtype
        )
    if is_float(dtype):
        return np.array(FLOATS).astype(dtype)
    if dtype.kind == "b":
        return np.arange(12) % 2 == 1
    low, high = int(integer_info(dtype).min), int(integer_info(dtype).max)
    return np.array([0, 1, -1, 2, -2, 3, 7, -7, 100, -100, low + 1, high]).astype(dtype)


def nonzero(array):
    return np.where(array == 0, np.ones_like(array), array)


def shift(array):
    return array & 7


def small(array):
    return np.abs(np.nan_to_num(array, posinf=3))


def ordinary(array):
    return np.nan_to_num(array, posinf=3)


def tensor(element):
    return f"tensor<{N}x{element}>"


class Case(NamedTuple):
    """`text` takes %a0, %a1... and gives %r0, %r1... `filters` keep the last operands valid."""

    text: str
    operands: list
    results: list
    filters: tuple = ()
    judged_as: str | None = None
    """The same computation, for a judge that is too old or too new for `text`."""

    def function(self, name, text):
        arguments = ", ".join(f"%a{n}: {tensor(e)}" for n, e in enumerate(self.operands))
        types, names = ", ".join(map(tensor, self.results)), named("%r", self.results)
        return f"func.func @{name}({arguments}) -> ({types}) {{\n{text}\nreturn {names} : {types}}}"

    def inputs(self, function):
        columns = [edge_values(dtype_of(element_of(argument))) for argument in function.args]
        # Every pair of values meets in the last two operands.
        arrays = [np.tile(column, 12) for column in columns]
        if len(arrays) > 1:
            arrays[-2] = np.repeat(columns[-2], 12)
        for number, keep in enumerate(self.filters, len(arrays) - len(self.filters)):
            arrays[number] = keep(arrays[number]).astype(arrays[number].dtype)
        return arrays


def named(prefix, entries):
    return ", ".join(f"{prefix}{n}" for n in range(len(entries)))


def case(op, operands, result, *filters, prefix="", suffix=""):
    types, out, names = list(map(tensor, operands)), tensor(result), named("%a", operands)
    if "hlo." in op:
        op, names = f'"{op}"', f"({names})"
    if op.startswith(("tosa.", '"')):
        signature = f"({', '.join(types)}) -> {out}"
    elif op in ("arith.select", "math.fpowi"):
        signature = ", ".join(types[:2])
    elif prefix or result == operands[0] or op.startswith("math."):
        signature = types[0]
    else:
        signature = f"{types[0]} to {out}"
    return Case(f"%r0 = {op} {prefix} {names} {suffix} : {signature}", operands, [result], filters)


def integer_cases():
    for t in ("i1", "i8", "i32", "i64"):
        for op in "addi subi muli andi ori xori maxsi maxui minsi minui".split():
            yield case(f"arith.{op}", [t, t], t)
        for predicate in "eq ne slt sle sgt sge ult ule ugt uge".split():
            yield case("arith.cmpi", [t, t], "i1", prefix=f"{predicate},")
        yield case("arith.select", ["i1", t, t], t)
    for t in ("i8", "i16", "i64"):
        for op in "divsi divui remsi remui ceildivsi ceildivui floordivsi".split():
            yield case(f"arith.{op}", [t, t], t, nonzero)
        for op in ("shli", "shrsi", "shrui"):
            yield case(f"arith.{op}", [t, t], t, shift)
        for op in ("absi", "ctlz", "cttz", "ctpop"):
            yield case(f"math.{op}", [t], t)
    yield case("math.ipowi", ["i32", "i32"], "i32", nonzero, lambda n: n % 9 - 3)
    for t in ("i4", "i2"):
        for op in ("addi", "muli", "maxsi", "maxui", "minui"):
            yield case(f"arith.{op}", [t, t], t)
        for op in ("ctlz", "cttz", "ctpop"):
            yield case(f"math.{op}", [t], t)
        yield case("arith.cmpi", [t, t], "i1", prefix="ult,")
    for t in ("i1", "i8", "i64"):
        carries = f"%r0, %r1 = arith.addui_extended %a0, %a1 : {tensor(t)}, {tensor('i1')}"
        yield Case(carries, [t, t], [t, "i1"])
        for op in ("mulsi", "mului"):
            yield Case(f"%r0, %r1 = arith.{op}_extended %a0, %a1 : {tensor(t)}", [t, t], [t, t])


def cast_cases():
    for narrow, wide in (("i1", "i32"), ("i8", "i64"), ("i16", "i32"), ("i4", "i32")):
        yield case("arith.extsi", [narrow], wide)
        yield case("arith.extui", [narrow], wide)
        yield case("arith.trunci", [wide], narrow)
    for op in ("arith.index_cast", "arith.index_castui"):
        yield case(op, ["i8"], "index")
        yield case(op, ["index"], "i16")
    for integer, real in product(("i1", "i8", "i64"), ("f16", "f32", "f64")):
        yield case("arith.sitofp", [integer], real)
        yield case("arith.uitofp", [integer], real)
        if integer != "i1":
            yield case("arith.fptosi", [real], integer, ordinary)
            yield case("arith.fptoui", [real], integer, small)
    for narrow, wide in (("f16", "f32"), ("bf16", "f32"), ("f32", "f64")):
        yield case("arith.extf", [narrow], wide)
        yield case("arith.truncf", [wide], narrow)
    yield case("arith.bitcast", ["f32"], "i32")


def float_cases():
    for t in ("f16", "bf16", "f32", "f64"):
        for op in "addf subf mulf divf maximumf minimumf maxnumf minnumf".split():
            yield case(f"arith.{op}", [t, t], t)
        yield case("arith.negf", [t], t)
    yield case("arith.remf", ["f32", "f32"], "f32")
    for predicate in "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true".split():
        yield case("arith.cmpf", ["f32", "f32"], "i1", prefix=f"{predicate},")


def fold_cases():
    """Each combiner as a reduction, along rows of which some lack NaN and the integer extremes."""
    on_integers = "addi muli andi ori xori maxsi maxui minsi minui".split()
    on_floats = product(("maximumf", "minimumf", "maxnumf", "minnumf"), ["f32"])
    for op, t in (*product(on_integers, ("i1", "i8")), ("maxui", "i4"), *on_floats):
        rows, column = f"tensor<48x3x{t}>", f"tensor<48x{t}>"
        text = f"""%r1 = tensor.expand_shape %a1 [[0, 1]] output_shape [48, 3]
                : {tensor(t)} into {rows}
            %r2 = tensor.extract_slice %a0[0] [48] [3] : {tensor(t)} to {column}
            %r3 = linalg.reduce {{arith.{op}}} ins(%r1 : {rows}) outs(%r2 : {column})
                dimensions = [1]
            %r0 = tensor.insert_slice %r3 into %a0[0] [48] [1] : {column} into {tensor(t)}"""
        yield Case(text, [t, t], [t])


def math_cases():
    unary = (
        "absf acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor "
        "log log10 log1p log2 round roundeven rsqrt sin sinh sqrt tan tanh trunc"
    )
    for t in ("f32", "f64"):
        for op in unary.split():
            yield case(f"math.{op}", [t], t)
        for op in ("atan2", "copysign", "powf"):
            yield case(f"math.{op}", [t, t], t)
        yield case("math.fma", [t, t, t], t)
        yield case("math.fpowi", [t, "i32"], t, lambda n: n % 7 - 3)
        for op in ("isfinite", "isnan"):
            yield case(f"math.{op}", [t], "i1")
        # MLIR cannot lower these two. No edge value is subnormal.
        for op, relation in (("isinf", "oeq"), ("isnormal", "one")):
            spelled_out = f"""%twice = arith.addf %a0, %a0 : {tensor(t)}
                %same = arith.cmpf {relation}, %twice, %a0 : {tensor(t)}
                %zero = arith.constant dense<0.0> : {tensor(t)}
                %nonzero = arith.cmpf one, %a0, %zero : {tensor(t)}
                %r0 = arith.andi %same, %nonzero : {tensor("i1")}"""
            yield case(f"math.{op}", [t], "i1")._replace(judged_as=spelled_out)
        yield Case(f"%r0, %r1 = math.sincos %a0 : {tensor(t)}", [t], [t, t], (ordinary,))
        clamp = f"%r0 = math.clampf %a0 to [%a1, %a2] : {tensor(t)}"
        # MLIR 22 expands this op with its bounds swapped.
        spelled_out = f"""%below = arith.minimumf %a0, %a2 : {tensor(t)}
            %r0 = arith.maximumf %below, %a1 : {tensor(t)}"""
        yield Case(clamp, [t, t, t], [t], (lambda x: -small(x), small), spelled_out)


def complex_cases():
    """The ops take scalars, so they run in a linalg body, on numbers made of two floats."""
    t, z = tensor("f32"), "complex<f32>"
    unary = "conj cos exp expm1 log log1p neg rsqrt sign sin sqrt tan tanh".split()
    bodies = [f"%z = complex.{op} %x : {z}" for op in unary]
    bodies += [f"%z = complex.{op} %x, %y : {z}" for op in "add atan2 div mul pow sub".split()]
    for op in ("abs", "angle"):
        bodies.append(f"%v = complex.{op} %x : {z}\n%z = complex.create %v, %a : {z}")
    for op in ("eq", "neq"):
        bodies.append(f"%v = complex.{op} %x, %y : {z}\n%z = arith.select %v, %x, %c : {z}")
    # MLIR cannot lower a bitcast. Swapping the halves of the bits swaps the parts.
    swap = f"""%v = complex.bitcast %x : {z} to i64
        %k = arith.constant 32 : i64
        %low = arith.shrui %v, %k : i64
        %high = arith.shli %v, %k : i64
        %w = arith.ori %low, %high : i64
        %z = complex.bitcast %w : i64 to {z}"""
    maps = ", ".join(["affine_map<(i) -> (i)>"] * 4)
    for body in (*bodies, swap):
        text = f"""
            %r0, %r1 = linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel"]}}
                ins(%a0, %a1 : {t}, {t}) outs(%a0, %a1 : {t}, {t}) {{
            ^body(%a: f32, %b: f32, %o0: f32, %o1: f32):
              %c = complex.constant [0.25 : f32, 2.0 : f32] : {z}
              %x = complex.create %a, %b : {z}
              %y = complex.create %b, %b : {z}
              {body}
              %re = complex.re %z : {z}
              %im = complex.im %z : {z}
              linalg.yield %re, %im : f32, f32
            }} -> ({t}, {t})"""
        filters = (lambda x: np.clip(ordinary(x), -3, 3) + 0.125,) * 2
        judged_as = text.replace(swap, f"%z = complex.create %b, %a : {z}")
        yield Case(text, ["f32"] * 2, ["f32"] * 2, filters, judged_as)


def tosa_cases():
    for op in "abs ceil cos erf exp floor identity log reciprocal rsqrt sigmoid sin tanh".split():
        yield case(f"tosa.{op}", ["f32"], "f32")
    for t in ("f32", "i32"):
        for op in ("add", "sub", "maximum", "minimum"):
            yield case(f"tosa.{op}", [t, t], t)
        for op in ("equal", "greater", "greater_equal"):
            yield case(f"tosa.{op}", [t, t], "i1")
        yield case("tosa.select", ["i1", t, t], t)
    for op in ("maximum", "minimum"):
        yield case(f"tosa.{op}", ["f32", "f32"], "f32", suffix="{nan_mode = IGNORE}")
    yield case("tosa.pow", ["f32", "f32"], "f32")
    for op in ("and", "or", "xor"):
        yield case(f"tosa.bitwise_{op}", ["i16", "i16"], "i16")
        yield case(f"tosa.logical_{op}", ["i1", "i1"], "i1")
    for op, t in (("abs", "i32"), ("bitwise_not", "i8"), ("logical_not", "i1"), ("clz", "i32")):
        yield case(f"tosa.{op}", [t], t)
    yield (divides := case("tosa.intdiv", ["i32", "i32"], "i32", nonzero))
    yield divides._replace(text=divides.text.replace("intdiv", "int_div"), judged_as=divides.text)
    for t, result, shifted in (
        ("f32", "f32", 0),
        ("i32", "i32", 0),
        ("i8", "i32", 0),
        ("i32", "i32", 3),
    ):
        text = f"""%n = "tosa.const"() <{{values = dense<{shifted}> : tensor<1xi8>}}> : () -> tensor<1xi8>
            %r0 = tosa.mul %a0, %a1, %n : ({tensor(t)}, {tensor(t)}, tensor<1xi8>) -> {tensor(result)}"""
        yield Case(text, [t, t], [result], (lambda x: x % 1001 - 99,) * 2 if shifted else ())
    for t, point in (("f32", 0.0), ("i8", 5)):
        one = f"tensor<1x{t}>"
        text = f"""%n = "tosa.const"() <{{values = dense<{point}> : {one}}}> : () -> {one}
            %r0 = tosa.negate %a0, %n, %n : ({tensor(t)}, {one}, {one}) -> {tensor(t)}"""
        yield Case(text, [t], [t])
    for op in ("logical_left_shift", "logical_right_shift"):
        yield case(f"tosa.{op}", ["i8", "i8"], "i8", shift)
    for rounds in ("true", "false"):
        suffix = f"{{round = {rounds}}}"
        yield case("tosa.arithmetic_right_shift", ["i32", "i32"], "i32", shift, suffix=suffix)
    yield case("tosa.clamp", ["i8"], "i8", suffix="{min_val = -3 : i8, max_val = 5 : i8}")
    for mode in ("PROPAGATE", "IGNORE"):
        suffix = f"{{min_val = -1.0 : f32, max_val = 2.0 : f32, nan_mode = {mode}}}"
        yield case("tosa.clamp", ["f32"], "f32", suffix=suffix)
    for source, target in product(("i1", "i8", "i32", "f16", "f32"), repeat=2):
        if source != target:
            scaled = [lambda x: ordinary(x) * 5] if source[0] + target[0] == "fi" else []
            yield case("tosa.cast", [source], target, *scaled)


def stablehlo_cases(t, kind):
    """Every op that takes elements `t`, which are of that kind in the dialect's tables."""
    real, is_integer = t.removeprefix("complex<").rstrip(">"), kind == "i"
    for dialect, count, table in (
        ("stablehlo", 1, ops.UNARY),
        ("stablehlo", 2, ops.BINARY),
        ("chlo", 1, ops.CHLO_UNARY),
        ("chlo", 2, ops.CHLO_BINARY),
    ):
        for name in (name for name, kinds in table.items() if kind in kinds):
            plain = case(f"{dialect}.{name}", [t] * count, t)
            if name in ("exp2", "log2") or (kind == "c" and name in ("remainder", "cbrt")):
                continue
            if (name in ("negate", "sign") and t[0] == "u") or (name == "square" and is_integer):
                continue
            if name in ("mulhi", "popcnt") and t.endswith("i4"):  # XLA works on the whole byte.
                continue
            if name == "digamma":  # At 0, versions of XLA disagree.
                plain = plain._replace(filters=(nonzero,))
            if name == "lgamma":  # XLA's is not 0 at 1.
                plain = plain._replace(filters=(lambda x: x * 7,))
            if name == "power" and is_integer:  # XLA reads only six bits of the exponent.
                plain = plain._replace(filters=(lambda n: np.clip(n.astype(int), 0, 63),))
            if name in ("zeta", "polygamma"):
                plain = plain._replace(
                    filters=(lambda n: small(n) % 4 // 1 + 2, lambda x: small(x) + 1)
                )
            yield plain
    yield case("stablehlo.select", ["i1", t, t], t)
    yield case("stablehlo.clamp", [t, t, t], t)
    for direction, order in product(("EQ", "NE", "LT", "LE", "GT", "GE"), ("NOTYPE", "TOTALORDER")):
        if (order == "NOTYPE" or kind == "f") and (kind != "c" or direction in ("EQ", "NE")):
            how = f"""<{{comparison_direction = #stablehlo<comparison_direction {direction}>,
                compare_type = #stablehlo<comparison_type {order}>}}>"""
            yield case("stablehlo.compare", [t, t], "i1", suffix=how)
    for target in ("i1", "i4", "ui8", "i32", "bf16", "f64", "complex<f32>"):
        yield case("stablehlo.convert", [t], target)
    if kind in "fc":
        yield from (case(f"stablehlo.{name}", [t], real) for name in ("abs", "real", "imag"))
    if kind == "f":
        yield case("stablehlo.complex", [t, t], f"complex<{t}>")
        for name in ("stablehlo.is_finite", "chlo.is_inf", "chlo.is_neg_inf", "chlo.is_pos_inf"):
            yield case(name, [t], "i1")
        for exponent, mantissa in ((3, 2), (5, 10), (1, 1), (4, 0)):
            bits = f"<{{exponent_bits = {exponent} : i32, mantissa_bits = {mantissa} : i32}}>"
            keep = np.asarray if mantissa else ordinary  # Without a mantissa, XLA keeps NaN.
            yield case("stablehlo.reduce_precision", [t], t, keep, suffix=bits)


def newest_stablehlo_cases():
    for name, count in (("exp2", 1), ("log2", 1), ("fma", 3)):
        older = case(f"math.{name}", ["f32"] * count, "f32")
        yield case(f"stablehlo.{name}", ["f32"] * count, "f32")._replace(judged_as=older.text)


ON_MLIR = [
    integer_cases,
    cast_cases,
    float_cases,
    math_cases,
    complex_cases,
    tosa_cases,
    fold_cases,
]
ON_XLA = {"i1": "b", "i4": "i", "ui4": "i", "i32": "i", "ui8": "i", "f32": "f", "complex<f32>": "c"}


def compiled(cases):
    """The module that has a function for each case, and those functions with their inputs."""
    module = read_module("\n".join(c.function(f"f{n}", c.text) for n, c in enumerate(cases)))
    functions = functions_of(module).values()
    return module, [(f, c.inputs(f)) for f, c in zip(functions, cases, strict=True)]


@cache
def judged_by_mlir(family):
    cases = list(family())
    text = "\n".join(c.function(f"f{n}", c.judged_as or c.text) for n, c in enumerate(cases))
    return cases, run_on_mlir(text, compiled(cases)[1])


def simulated(cases):
    module, calls = compiled(cases)
    return [simulate(module, function.sym_name.data, inputs).results for function, inputs in calls]


def run_on_xla(cases, lowered):
    """As one program, since compiling takes the time."""
    arguments, lines, results = [], [], []
    for n, c in enumerate(cases):
        arguments += [f"%a{n}_{i}: {tensor(e)}" for i, e in enumerate(c.operands)]
        results += [(f"%r{n}_{i}", tensor(e)) for i, e in enumerate(c.results)]
        lines.append(re.sub(r"%([ar](?=\d)|n\b)", rf"%\g<1>{n}_", c.text))
    names, types = map(", ".join, zip(*results, strict=True))
    body = "\n".join([*lines, f"return {names} : {types}"])
    text = f"func.func @main({', '.join(arguments)}) -> ({types}) {{\n{body}}}"
    if lowered:
        MeshToStableHLOPass().apply(make_context(), module := read_module(text))
        text = print_module(module)
    inputs = [array for _, arrays in compiled(cases)[1] for array in arrays]
    outputs = iter(peer_module("jax_support").run_reference(text, inputs))
    return [[next(outputs) for _ in c.results] for c in cases]


def assert_agree(cases, all_actual, all_expected, last_places):
    failures = []
    for c, *results in zip(cases, all_actual, all_expected, strict=True):
        for actual, expected in zip(*results, strict=True):
            assert actual.dtype == expected.dtype, c.text
            same = actual == expected
            if is_inexact(actual.dtype):
                is_exact = "arith." in c.text and "complex" not in c.text
                tolerance = (not is_exact) * last_places * float(float_info(actual.dtype).eps)
                wide = [array.astype(complex) for array in (actual, expected)]
                # A small part of a complex number has the error of the larger.
                floor = tolerance if "linalg" in c.text else 1e-37 * last_places
                same = np.isclose(*wide, tolerance, floor, equal_nan=True)
            if is_float(actual.dtype) and not re.search("numf|IGNORE|expm1|log1p|complex", c.text):
                same &= (expected != 0) | (np.signbit(actual) == np.signbit(expected))
            if not same.all():
                at = np.flatnonzero(~same)[:4]
                failures.append(f"{c.text}: at {at}, {actual[at]} and not {expected[at]}")
    assert not failures, "\n".join(failures)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*ON_MLIR, newest_stablehlo_cases])
def test_kernels_agree_with_mlir(family):
    cases, expected = judged_by_mlir(family)
    assert_agree(cases, simulated(cases), expected, 64 if family is complex_cases else 8)


@pytest.mark.slow
@pytest.mark.parametrize("family", ON_MLIR)
def test_stablehlo_forms_agree_with_mlir(family):
    pairs = zip(*judged_by_mlir(family), strict=True)
    cases, expected = zip(*(pair for pair in pairs if "_extended" not in pair[0].text), strict=True)
    assert_agree(cases, run_on_xla(cases, lowered=True), expected, 64)


@pytest.mark.slow
@pytest.mark.parametrize("element", ON_XLA)
def test_kernels_agree_with_xla(element):
    cases = list(stablehlo_cases(element, ON_XLA[element]))
    assert_agree(cases, simulated(cases), run_on_xla(cases, lowered=False), 64)


@pytest.mark.slow
def test_a_judge_reaches_every_elementwise_decoder_and_every_function():
    cases = [c for family in (*ON_MLIR, newest_stablehlo_cases) for c in family()]
    cases += [c for entry in ON_XLA.items() for c in stablehlo_cases(*entry)]
    reached = list(compiled(cases)[0].walk())
    decoded = {name for name, f in all_decoders().items() if ".elementwise." in f.__module__}
    assert len(decoded) > 200 and decoded - {op.name for op in reached} == set()
    applied = {describe(op).function.name for op in reached if op.name in decoded}
    assert FUNCTIONS.keys() - applied == {"round_directed"}
    assert all(map(implementation, FUNCTIONS.values()))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_fma_rounds_once(dtype):
    """Each product is a tie between two floats, which only the tiny addend breaks."""
    half = np.finfo(dtype).nmant // 2 + 1
    x = np.array([1 + 2.0**-half, np.finfo(dtype).max, -0.0], dtype)
    y = np.array([1 + 2.0 ** (half - np.finfo(dtype).nmant - 1), 2, 1], dtype)
    z = np.array([np.finfo(dtype).tiny, -np.finfo(dtype).max, -0.0], dtype)
    t = f"tensor<3xf{8 * x.itemsize}>"
    module = read_module(f"""
        func.func @f(%x: {t}, %y: {t}, %z: {t}) -> {t} {{
          %r = stablehlo.fma %x, %y, %z : {t}
          return %r : {t}
        }}""")
    (result,) = simulate(module, "f", [x, y, z]).results
    above = Fraction(float(x[0])) * Fraction(float(y[0])) + Fraction(float(np.finfo(dtype).eps)) / 2
    assert result.tolist() == [above, x[1], 0] and result[0] > x[0] * y[0] and np.signbit(result[2])
