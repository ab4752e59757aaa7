"""Random programs in xDSL's stencil dialect: python tests/helpers/stencil_programs.py FIRST LAST [thin]

The judge is xDSL's own lowering of the program without annotations, compiled by LLVM.
"""

import ctypes
import itertools
import math
import random
import re
import sys
import tempfile
import warnings
from typing import NamedTuple

import numpy as np
from partitioning import staged
from support import peer_tool
from xdsl.dialects import arith, memref
from xdsl.dialects.builtin import DenseArrayBase, IndexType, MemRefType, StridedLayoutAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.transforms import get_all_passes

from mesh_dialect import MeshWarning, PartitionPass, print_module, read_module, simulate
from mesh_dialect.backends.llvm.llvm_tools import run_tool
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.dense import scalar_attr
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.support.importing import runnable
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.sharding.sharding import Sharding

LOWERING = "shape-inference", "stencil-storage-materialization", "convert-stencil-to-ll-mlir"


def xdsl_passes(text, names):
    ctx = make_context()
    module = read_module(text, ctx=ctx)
    for name in names:
        get_all_passes()[name]()().apply(ctx, module)
    return module


def _lowered(text, name, passes):
    module = xdsl_passes(re.sub(r"mesh\.mesh .*", "", text).replace("@main", f"@{name}"), passes)
    # xDSL's views start at the origin and may stick out, which LLVM 22 refuses. No code reads a size.
    for op in [op for op in module.walk() if isinstance(op, memref.SubviewOp)]:
        old = op.result.type
        ones = [1] * len(old.shape)
        op.static_sizes = DenseArrayBase.from_list(i64, ones)
        Rewriter.replace_value_with_new_type(
            op.result, MemRefType(old.element_type, ones, old.layout)
        )
    # A point that is not stored yields a value from nowhere.
    for op in [op for op in module.walk() if op.name == "builtin.unrealized_conversion_cast"]:
        Rewriter.replace_op(op, arith.ConstantOp(scalar_attr(0, op.results[0].type)))
    # Nor does LLVM 22 allocate with an offset.
    for op in [op for op in module.walk() if isinstance(op, memref.AllocOp)]:
        old = op.memref.type
        if isinstance(old.layout, StridedLayoutAttr):
            plain = memref.AllocOp([], [], MemRefType(old.element_type, old.shape))
            offset = arith.ConstantOp(scalar_attr(old.layout.get_offset(), IndexType()))
            strides = old.layout.get_strides()
            type_ = MemRefType(old.element_type, old.shape, StridedLayoutAttr(strides, None))
            layout = [offset.result], old.get_shape(), strides
            view = memref.ReinterpretCastOp.from_dynamic(plain.memref, *layout, type_)
            Rewriter.replace_op(op, [plain, offset, view])
    return "\n".join(print_module(module, generic=True).strip().splitlines()[1:-1])


def _library(text, folder):
    passes = (
        "expand-strided-metadata,lower-affine,convert-scf-to-cf,convert-math-to-funcs,"
        "convert-to-llvm,reconcile-unrealized-casts"
    )
    text += "\nfunc.func @nothing() { return }"
    code = run_tool([peer_tool("mlir-opt-22"), f"--pass-pipeline=builtin.module({passes})"], text)
    flags = ["-e=nothing", "--entry-point-result=void", "--dump-object-file"]
    run_tool([peer_tool("mlir-runner-22"), *flags, f"--object-filename={folder}/judge.o"], code)
    link = ["-shared", "-Wl,-z,notext", f"{folder}/judge.o", "-lm", "-o", f"{folder}/judge.so"]
    run_tool([peer_tool("cc"), *link])
    return ctypes.CDLL(f"{folder}/judge.so")


def _c_arguments(array):
    """A scalar, or the fields of a memref's descriptor."""
    if not array.ndim:
        return [np.ctypeslib.as_ctypes_type(array.dtype)(array.item())]
    strides = [stride // array.itemsize for stride in array.strides]
    return map(ctypes.c_int64, [array.ctypes.data] * 2 + [0, *array.shape, *strides])


def xdsl_results(cases, passes=LOWERING):
    """For each text without annotations and its inputs, what every argument holds in the end."""
    text = "\n".join(_lowered(text, f"f{i}", passes) for i, (text, _) in enumerate(cases))
    with tempfile.TemporaryDirectory() as folder:
        library = _library(text, folder)
    results = [[np.array(array) for array in inputs] for _, inputs in cases]
    for i, arrays in enumerate(results):
        library[f"f{i}"](*(field for array in arrays for field in _c_arguments(array)))
    return results


def our_results(module, inputs):
    """What every argument holds in the end, and the run."""
    module = runnable(module)
    run = simulate(module, "main", inputs)
    outputs = dict(zip(Program(module, "main").result_names, run.results, strict=True))
    return [outputs.get(f"arg{i}", given) for i, given in enumerate(inputs)], run


class Field(NamedTuple):
    name: str
    dimensions: tuple
    bounds: tuple


class StencilProgram:
    def __init__(self, seed, is_thin=False):
        """With thin tiles a halo may span several, and other collectives may be cheaper."""
        self.is_thin = is_thin
        self.rng = rng = random.Random(seed)
        self.rank = rank = rng.choice([1, 2, 2, 3])
        self.element = rng.choice(["i32", "i64", "f64"])
        least, most = (3, 8) if is_thin else [(30, 200), (50, 90), (28, 36)][rank - 1]
        self.sizes = [rng.randint(least, most) for _ in range(rank)]
        self.widths = [rng.randint(1, 2 if rank == 3 else 4 - rank // 2) for _ in range(rank)]
        self.mesh = [rng.randint(2, 5) if rank == 1 else rng.randint(2, 3)]
        self.mesh += [2] * rng.randint(0, rank - 1)
        self.split = [[] for _ in range(rank)]
        for axis, d in enumerate(rng.sample(range(rank), len(self.mesh))):
            self.split[d].append(axis)
        self.trips = rng.choice([None, None, 1, 2, 3, 4])
        self.counts_at_run_time = self.trips and rng.random() < 0.3
        self.passes = rng.choice(
            [
                (),
                (),
                ("shape-inference",),
                ("stencil-inlining",),
                ("shape-inference", "stencil-bufferize"),
            ]
        )
        """Those of xDSL that run ahead of ours."""
        everything = tuple(range(rank))
        bounds = tuple((-w, n + w) for w, n in zip(self.widths, self.sizes, strict=True))
        self.fields = [Field(f"%f{i}", everything, bounds) for i in range(rng.randint(2, 3))]
        own = tuple(sorted(rng.sample(everything, rng.randint(1, rank))))
        own = rng.choice([own, everything, everything])
        extra = rng.choice([0, 0, 1])
        wider = tuple((bounds[d][0] - extra, bounds[d][1]) for d in own)
        self.coefficient = Field("%k", own, wider)
        self.second_output = Field("%g", everything, bounds)
        self.arguments = [*self.fields, self.coefficient, self.second_output]
        self.names = (f"%v{n}" for n in itertools.count())
        self.lines = []
        self.halo_elements = 0
        """At most so many go to a device in each step."""
        self.text = self._function()
        if "scf.if" in self.text and self.passes == ("stencil-inlining",):
            self.passes = ()  # It forgets to move the accesses within a branch.

    def emit(self, text):
        self.lines.append(f"{(name := next(self.names))} = {text}")
        return name

    def field_type(self, field):
        return f"!stencil.field<{''.join(f'[{a},{b}]x' for a, b in field.bounds)}{self.element}>"

    def temp_type(self, rank=None):
        return f"!stencil.temp<{'?x' * (rank or self.rank)}{self.element}>"

    def load(self, field):
        type_ = self.temp_type(len(field.dimensions))
        return field._replace(
            name=self.emit(f"stencil.load {field.name} : {self.field_type(field)} -> {type_}")
        )

    def store(self, temp, field, box):
        lows, highs = map(list, zip(*box, strict=True))
        types = f"{self.temp_type()} to {self.field_type(field)}"
        self.lines.append(f"stencil.store {temp} to {field.name}(<{lows}, {highs}>) : {types}")

    def arithmetic(self, name, *operands):
        return self.emit(f"arith.{name}{self.element[0]} {', '.join(operands)} : {self.element}")

    def number(self, n):
        return self.emit(f"arith.constant {n}{'.0' * (self.element == 'f64')} : {self.element}")

    def _count_halo(self, field, offsets):
        """The box around a tile that the offsets reach, less the tile."""
        tile = []
        reach = []
        for i, d in enumerate(field.dimensions):
            parts = math.prod(self.mesh[axis] for axis in self.split[d])
            tile.append(-(-(field.bounds[i][1] - field.bounds[i][0]) // parts))
            moves = [0, *(offset[i] for offset in offsets)]
            drift = 0 if field.bounds[i] == self.fields[0].bounds[d] else parts
            reach.append(tile[-1] + (max(moves) - min(moves) + drift) * (parts > 1))
        halo = math.prod(reach) - math.prod(tile)
        self.halo_elements += halo * (1 if len(tile) == self.rank else len(offsets))

    def term(self, arguments, reach, reads):
        """`reads` gathers the offsets of each argument, since they share a halo."""
        rng = self.rng
        total = "%scalar"
        for name, field in arguments:
            is_star = rng.random() < 0.5
            offsets = reads.setdefault(name, [])
            for _ in range(rng.randint(1, 4 if name == "%x0" else 2)):
                along = rng.choice(field.dimensions)
                offset = {
                    d: rng.choice(reach[d]) * (d == along or not is_star) for d in field.dimensions
                }
                offsets.append([*offset.values()])
                written = ", ".join(str(offset.get(d, "_")) for d in range(self.rank))
                type_ = self.temp_type(len(field.dimensions))
                value = self.emit(f"stencil.access {name}[{written}] : {type_}")
                total = self.arithmetic("sub", value, self.arithmetic("add", total, total))
            self._count_halo(field, offsets)
        if rng.random() < 0.3:
            offset = [rng.randint(-1, 1) for _ in range(self.rank)]
            index = self.emit(f"stencil.index {rng.randrange(self.rank)} <{offset}>")
            number = self.emit(
                f"arith.index_cast {index} : index to {self.element.replace('f', 'i')}"
            )
            if self.element == "f64":
                number = self.emit(f"arith.sitofp {number} : i64 to f64")
            total = self.arithmetic("add", total, number)
        if self.element != "f64" and rng.random() < 0.25:
            # The divisor is odd, and so not zero, only at real points.
            odd = self.arithmetic(
                "or", self.arithmetic("and", total, self.number(6)), self.number(1)
            )
            total = self.arithmetic("divs", total, odd)
        return total

    def result(self, arguments, reach, may_skip):
        reads = {}
        total = self.term(arguments, reach, reads)
        if self.rng.random() < 0.75:
            return total, self.element
        compare = "cmpf olt" if self.element == "f64" else "cmpi slt"
        condition = self.emit(f"arith.{compare}, {total}, {self.number(3)} : {self.element}")
        skips = may_skip and self.rng.random() < 0.5
        type_ = f"!stencil.result<{self.element}>" if skips else self.element
        chosen = self.emit(f"scf.if {condition} -> ({type_}) {{")
        if skips:
            first = self.emit(f"stencil.store_result {total} : {type_}")
        else:
            first = self.term(arguments[:1], reach, reads) if arguments else total
        self.lines.append(f"scf.yield {first} : {type_} }} else {{")
        second = self.emit(f"stencil.store_result : {type_}") if skips else self.number(5)
        self.lines.append(f"scf.yield {second} : {type_} }}")
        return chosen, type_

    def apply(self, temps, reach, count=1, may_skip=False):
        """`reach` has the offsets to choose from along each dimension."""
        arguments = [(f"%x{i}", temp) for i, temp in enumerate(temps)]
        listed = [f"{x} = {t.name} : {self.temp_type(len(t.dimensions))}" for x, t in arguments]
        listed.append(f"%scalar = %s : {self.element}")
        names = [next(self.names) for _ in range(count)]
        types = ", ".join([self.temp_type()] * count)
        self.lines.append(
            f"{', '.join(names)} = stencil.apply({', '.join(listed)}) -> ({types}) {{"
        )
        values, types = zip(*(self.result(arguments, reach, may_skip) for _ in names), strict=True)
        self.lines.append(f"stencil.return {', '.join(values)} : {', '.join(types)} }}")
        return names

    def step(self, *fields):
        """Writes the last of `fields`."""
        rng = self.rng
        *sources, target = fields
        inner = [(0, n) for n in self.sizes]
        temps = [self.load(field) for field in sources + [self.coefficient] * rng.randint(0, 1)]
        widths = self.widths
        if rng.random() < 0.35:
            first = [rng.randint(0, w) for w in widths]
            widths = [w - own for w, own in zip(widths, first, strict=True)]
            # Once the first apply is inlined, each of two results may reach as far as both applies.
            for temp in temps * 2 if "stencil-inlining" in self.passes else ():
                ends = [[sign * self.widths[d] for d in temp.dimensions] for sign in (-1, 1)]
                self._count_halo(temp, ends * 2)
            (between,) = self.apply(temps, [range(-w, w + 1) for w in first])
            temps = [temps[0]._replace(name=between), *temps[: rng.randint(0, 1)]]
        reach = [range(-w, w + 1) for w in widths]
        kind = rng.choice(["one", "one", "two", "combined"])
        if kind == "combined":
            lower, upper = (self.apply(temps, reach)[0] for _ in range(2))
            d = rng.randrange(self.rank)
            type_ = self.temp_type()
            halves = f"lower = ({lower} : {type_}) upper = ({upper} : {type_})"
            results = [
                self.emit(
                    f"stencil.combine {d} at {rng.randint(1, self.sizes[d] - 1)} {halves} : {type_}"
                )
            ]
        else:
            results = self.apply(temps, reach, 1 + (kind == "two"), may_skip=not self.passes)
        for result, field in zip(results, (target, self.second_output), strict=False):
            self.store(result, field, inner)
        if rng.random() < 0.3:
            self.boundary(sources[0], target)

    def boundary(self, source, target):
        """One row outside the interior, from rows near it or from no field at all."""
        d = self.rng.randrange(self.rank)
        is_low = self.rng.random() < 0.5
        box = [(0, n) for n in self.sizes]
        box[d] = (-1, 0) if is_low else (self.sizes[d], self.sizes[d] + 1)
        reach = [[0]] * self.rank
        reach[d] = [0, 1, 2] if is_low else [0, -1, -2]
        # xDSL stores to each value only once.
        type_ = self.field_type(target)
        alias = self.emit(f"stencil.cast {target.name} : {type_} -> {type_}")
        (row,) = self.apply([self.load(source)] * self.rng.randint(0, 1), reach)
        self.store(row, target._replace(name=alias), box)

    def _function(self):
        if self.trips is None:
            self.step(*self.fields)
        else:
            self.lines += [f"%c{n} = arith.constant {n} : index" for n in {0, 1, self.trips}]
            carried = [field._replace(name=f"%t{i}") for i, field in enumerate(self.fields)]
            starts = ", ".join(
                f"{a.name} = {b.name}" for a, b in zip(carried, self.fields, strict=True)
            )
            types = ", ".join(map(self.field_type, carried))
            stop = "%n" if self.counts_at_run_time else f"%c{self.trips}"
            self.lines.append(
                f"%ends:{len(carried)} = scf.for %time = %c0 to {stop} step %c1 iter_args({starts}) -> ({types}) {{"
            )
            self.step(*carried)
            rotated = ", ".join(field.name for field in carried[1:] + carried[:1])
            self.lines.append(f"scf.yield {rotated} : {types} }}")
        arguments = ", ".join(f"{field.name}: {self.field_type(field)}" for field in self.arguments)
        return "\n".join(
            [
                f"mesh.mesh @m(shape = {'x'.join(map(str, self.mesh))})",
                f"func.func @main({arguments}, %s: {self.element}, %n: index) {{",
                *self.lines,
                "return }",
            ]
        )

    def inputs(self):
        rng = np.random.default_rng(self.sizes)
        dtype = {"i32": np.int32, "i64": np.int64, "f64": np.float64}[self.element]
        shapes = [[high - low for low, high in field.bounds] for field in self.arguments]
        arrays = [rng.integers(-20, 20, shape).astype(dtype) for shape in (*shapes, ())]
        return [*arrays, np.array(self.trips or 0, np.int64)]

    def annotated(self):
        module = xdsl_passes(self.text, self.passes)
        function = next(op for op in module.ops if isinstance(op, FuncOp))
        fields = list(zip(function.args, self.arguments, strict=False))
        # On so few points, the solver might find another split cheaper for the loop.
        for loop in (op for op in function.walk() if op.name == "scf.for"):
            fields += zip(loop.body.block.args[1:], self.fields, strict=True)
        for argument, field in fields:
            uses = [use for use in argument.uses if use.operation.name != "scf.yield"]
            sharding = Sharding(self.split[d] for d in field.dimensions)
            op = ShardOp(argument, Placement("m", sharding))
            Rewriter.insert_op(op, InsertPoint.at_start(argument.block))
            for use in uses:
                use.operation.operands[use.index] = op.result
        return module


def check_program(program, expected, in_stages=False):
    partitioned = program.annotated()
    if in_stages:
        partitioned = staged(print_module(partitioned))
    else:
        with warnings.catch_warnings(action="error", category=MeshWarning):
            PartitionPass().apply_in_place(make_context(), partitioned)
    results, run = our_results(partitioned, program.inputs())
    for number, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        assert np.array_equal(ours, theirs), f"argument {number} differs"
    if program.is_thin:
        return
    # To gather a coefficient with fewer dimensions once may cost less than its halos in each step.
    collectives = (op for op in partitioned.walk() if isinstance(op, CollectiveOp))
    kinds = {op.name for op in collectives if len(shape_of(op.input)) >= program.rank}
    assert kinds <= {"mesh.shift", "mesh.collective_permute", "mesh.all_slice"}, kinds
    most = program.halo_elements * (program.trips or 1) * results[0].itemsize
    assert run.bytes_sent <= most, f"{run.bytes_sent} bytes for halos of {most}"


def judged(seeds, is_thin=False):
    programs = [StencilProgram(seed, is_thin) for seed in seeds]
    expected = xdsl_results([(program.text, program.inputs()) for program in programs])
    return zip(seeds, programs, expected, strict=True)


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:3]))
    failures = 0
    for first in range(0, len(seeds), 25):
        for seed, program, expected in judged(seeds[first : first + 25], "thin" in sys.argv):
            try:
                check_program(program, expected, in_stages=seed % 25 == 0)
            except Exception as error:
                failures += 1
                print(seed, program.passes, type(error).__name__, str(error)[:200], flush=True)
        print(f"{failures} of {min(first + 25, len(seeds))} programs failed", flush=True)
