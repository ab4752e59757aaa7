"""Random programs for the rewrites of native code: python tests/helpers/native_cases.py FIRST LAST

They run on small whole numbers, so the simulator must give exactly the same.
"""

import itertools
import random
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from partitioning import tensor
from rank_programs import with_main
from support import ROOT

from mesh_dialect import read_module, simulate
from mesh_dialect.backends.llvm import engine, run_on_llvm
from mesh_dialect.backends.mpi import run_on_mpi
from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.tiling import Tiles, join_results

PLAIN_PIPELINE = re.findall(r"```text\n([^`]*)```", (ROOT / "docs/native.md").read_text())[-1]
"""The manual's, which needs none of our rewrites."""


def native(module, inputs, **options):
    with tempfile.TemporaryDirectory() as folder:
        engine.build(module, "main", Path(folder), **options)
        return engine.load(Program(module, "main"), Path(folder))(inputs)


def assert_exact(functions, backend=None, **options):
    """Compiles all at once. With a `backend`, they are per-device code for two ranks."""
    module = read_module(with_main("\n".join(["mesh.mesh @m(shape = 2)", *functions])))
    program = Program(module, "main", per_device=bool(backend))
    rng = np.random.default_rng(0)
    inputs = [
        rng.integers(-3, 4, (2,) * bool(backend) + shape_of(a)).astype(dtype_of(element_of(a)))
        for a in program.arguments
    ]
    if backend:
        tiles = backend(module, "main", program.mesh, Tiles(program, inputs), **options)
        actual = join_results(program, tiles)
    else:
        actual = native(module, inputs, **options)
    expected = simulate(module, "main", inputs, per_device=bool(backend)).results
    names = [name for name, f in functions_of(module).items() for _ in f.function_type.outputs.data]
    for name, ours, theirs in zip(names, actual, expected, strict=False):
        np.testing.assert_array_equal(ours, theirs, name, strict=True)


class _Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.lines = []
        self.types = {}
        self._numbers = itertools.count()

    def emit(self, text, type_):
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {text}")
        self.types[name] = type_
        return name

    def slice(self, value, starts, sizes, element):
        type_ = tensor(sizes, element)
        lists = f"{list(starts)} {list(sizes)} {[1] * len(sizes)}"
        return self.emit(
            f"tensor.extract_slice {value}{lists} : {self.types[value]} to {type_}", type_
        )

    def generic(self, loops, operands, body):
        """`operands` are pairs of a value and its indices, the output last. The body calls their
        elements %e0, %e1 and so on, and yields %y."""
        values = [value for value, _ in operands]
        types = [self.types[value] for value in values]
        maps = [f"affine_map<({', '.join(loops)}) -> ({', '.join(i)})>" for _, i in operands]
        kinds = ['"parallel"' if loop in operands[-1][1] else '"reduction"' for loop in loops]
        elements = [type_[:-1].replace("<", "x").split("x")[-1] for type_ in types]
        arguments = ", ".join(f"%e{n}: {element}" for n, element in enumerate(elements))
        return self.emit(
            f"""linalg.generic {{indexing_maps = [{", ".join(maps)}], iterator_types = [{", ".join(kinds)}]}}
              ins({", ".join(values[:-1])} : {", ".join(types[:-1])}) outs({values[-1]} : {types[-1]}) {{
            ^bb0({arguments}):
              {body}
              linalg.yield %y : {elements[-1]} }} -> {types[-1]}""",
            types[-1],
        )

    def function(self, name, arguments, results):
        given = ", ".join(f"{argument}: {self.types[argument]}" for argument in arguments)
        types = ", ".join(self.types[result] for result in results)
        body = "\n".join(self.lines)
        return f"func.func private @{name}({given}) -> ({types}) {{\n{body}\nreturn {', '.join(results)} : {types} }}"


# The operands' element, the result's, and how the first becomes the second.
TYPES = [
    *[("f32", "f32", None)] * 3,
    ("f64", "f64", None),
    ("bf16", "f32", "extf"),
    ("f16", "f16", None),
    ("i8", "i32", "extsi"),
    ("i8", "i8", None),
    ("i64", "i64", None),
]


def contraction(seed):
    """An einsum in any layout, maybe with a window, a zero point, slices and `?` sizes."""
    w = _Writer(seed)
    rng = w.rng
    source, element, cast = rng.choice(TYPES)
    sizes = {loop: rng.choice([1, 2, 3, 7, 9, 17]) for loop in "bmMnNkK" if rng.random() < 0.8}
    sizes[rng.choice("mnk")] = rng.choice([20, 33, 600, 1100])
    while np.prod(list(sizes.values())) > 4e6:
        sizes[rng.choice(list(sizes))] = 2
    left, right, result = ([i for i in own if i in sizes] for own in ("bmMkK", "bnNkK", "bmMnN"))
    if {"M", "K"} <= set(left) and rng.random() < 0.5:
        stride, gap = rng.choice([1, 1, 2]), rng.choice([1, 1, 3])
        window = f"M * {stride} + K * {gap}"
        left = [*(i for i in left if i not in "MK"), window]
        sizes[window] = (sizes["M"] - 1) * stride + (sizes["K"] - 1) * gap + 1
    operands = []
    for name, indices in (("%a", left), ("%b", right), ("%c", result)):
        if rng.random() < 0.6:
            rng.shuffle(indices)
        own = element if name == "%c" else source
        shape = [sizes[index] for index in indices]
        margin = rng.choice([0, 0, 1]) if shape else 0
        w.types[name] = tensor([size + margin for size in shape], own)
        value = w.slice(name, [margin] * len(shape), shape, own) if margin else name
        if name == "%c" and rng.random() < 0.5:
            zero = "0" if "i" in own else "0.0"
            value = w.emit(f"arith.constant dense<{zero}> : {w.types[value]}", w.types[value])
        elif name != "%c" and rng.random() < 0.2 and shape:
            type_ = tensor(["?"] * len(shape), own)
            value = w.emit(f"tensor.cast {value} : {w.types[value]} to {type_}", type_)
        operands.append((value, indices))
    kind = "i" if "i" in element else "f"
    lines = [f"%w{n} = arith.{cast} %e{n} : {source} to {element}" for n in (0, 1) if cast]
    x, z = ("%w0", "%w1") if cast else ("%e0", "%e1")
    if rng.random() < 0.2:
        lines.append(f"%two = arith.constant {'2' if kind == 'i' else '2.0'} : {element}")
        lines.append(f"%less = arith.sub{kind} {x}, %two : {element}")
        x = "%less"
    lines.append(f"%p = arith.mul{kind} {x}, {z} : {element}")
    lines.append(f"%y = arith.add{kind} %e2, %p : {element}")
    loops = rng.sample([loop for loop in sizes if len(loop) == 1], len({*"bmMnNkK"} & {*sizes}))
    product = w.generic(loops, operands, "\n".join(lines))
    return w.function(f"contraction{seed}", ["%a", "%b", "%c"], [product])


class _TimeLoop(_Writer):
    """Grids that take turns, with ghost rows from anywhere."""

    def __init__(self, seed, communicates):
        super().__init__(seed)
        self.communicates = communicates
        self.shape = self.rng.choice([[9], [6, 6], [5, 70], [4, 5, 6], [7, 70, 70], [37, 700]])
        self.loops = list("ijk"[: len(self.shape)])
        self.type = tensor(self.shape, "i32")
        self.grids = []

    def some(self):
        return self.rng.choice(self.grids)

    def rows(self, value, shape, d, start, count):
        starts = [start * (i == d) for i in range(len(shape))]
        return self.slice(value, starts, [*shape[:d], count, *shape[d + 1 :]], "i32")

    def sent(self, value):
        if not self.communicates or self.rng.random() < 0.1:
            return value
        type_ = self.types[value]
        fields = "mesh_axes = [0] shift_axis = 0 offset = 1 rotate"
        return self.emit(f"mesh.shift {value} on @m {fields} : {type_} -> {type_}", type_)

    def collective(self):
        """With work before its first reader."""
        value, d = self.some(), self.rng.randrange(len(self.shape))
        double = tensor([size * (1 + (i == d)) for i, size in enumerate(self.shape)], "i32")
        narrow = tensor(self.shape, "i16")  # MPI does not sum these.
        steps = self.rng.choice([
            [("mesh.all_reduce {} on @m mesh_axes = [0] : {} -> {}", self.type)],
            [
                (f"mesh.all_gather {{}} on @m mesh_axes = [0] gather_axis = {d} : {{}} -> {{}}", double),
                (f"mesh.all_to_all {{}} on @m mesh_axes = [0] split_axis = {d} concat_axis = {d} : {{}} -> {{}}", double),
                (f"mesh.reduce_scatter {{}} on @m mesh_axes = [0] scatter_axis = {d} : {{}} -> {{}}", self.type),
            ],
            [
                ("mesh.all_reduce {} on @m mesh_axes = [0] : {} -> {}", narrow),
                ("arith.extsi {} : {} to {}", self.type),
            ],
        ])  # fmt: skip
        for text, type_ in steps:
            value = self.emit(text.format(value, self.types[value], type_), type_)
            self.grids.append(self.rng.choice([self.source, self.arithmetic])())
        return value

    def neighbours(self):
        """Shifted copies of a grid."""
        rng, value, shape = self.rng, self.some(), list(self.shape)
        for d in rng.sample(range(len(shape)), rng.randint(1, len(shape))):
            if rng.random() < (0.2 if self.communicates else 0.5):
                lows, highs = (
                    [rng.randint(0, 2) * (i == d) for i in range(len(shape))] for _ in "lh"
                )
                shape[d] += lows[d] + highs[d]
                indices = ", ".join(f"%{loop}: index" for loop in self.loops)
                text = f"""tensor.pad {value} low{lows} high{highs} {{ ^bb0({indices}):
                    tensor.yield {rng.choice(["%zero", "%zero", "%three", "%time"])} : i32
                    }} : {self.types[value]} to {tensor(shape, "i32")}"""
            else:
                source = self.some() if shape == self.shape else value
                pieces = [self.rows(source, shape, d, rng.randrange(shape[d]), 1) for _ in "lh"]
                pieces = [self.sent(piece) for piece in pieces]
                pieces.insert(rng.choice([0, 1, 1, 1, 2]), value)
                shape[d] += 2
                types = ", ".join(self.types[piece] for piece in pieces)
                text = f"tensor.concat dim({d}) {', '.join(pieces)} : ({types}) -> {tensor(shape, 'i32')}"
            value = self.emit(text, tensor(shape, "i32"))
        room = [outer - inner for outer, inner in zip(shape, self.shape, strict=True)]
        return [
            self.slice(value, [rng.randint(0, n) for n in room], self.shape, "i32") for _ in "ab"
        ]

    def combined(self, operands, shape):
        type_ = tensor(shape, "i32")
        output = self.emit(f"tensor.empty() : {type_}", type_)
        last = f"%e{len(operands) - 1}"
        if shape == self.shape and self.rng.random() < 0.3:
            output = self.some()
            last = self.rng.choice([last, f"%e{len(operands)}"])
        body = f"""%place = linalg.index {self.rng.randrange(len(shape))} : index
            %number = arith.index_cast %place : index to i32
            %p = arith.muli %e0, %three : i32
            %q = arith.addi %p, %number : i32
            %r = arith.subi %q, %e1 : i32
            %y = arith.xori %r, {last} : i32"""
        loops = self.rng.sample(self.loops, len(shape)) if self.rng.random() < 0.2 else self.loops
        return self.generic(loops, [*operands, (output, self.loops)], body)

    def stencil(self):
        values = [*self.neighbours(), self.some()]
        return self.combined([(value, self.loops) for value in values], self.shape)

    def interior(self):
        inner = [size - 1 for size in self.shape]
        ones = [1] * len(inner)
        starts = [ones, [self.rng.randint(0, 1) for _ in inner], ones]
        values = [self.slice(self.some(), start, inner, "i32") for start in starts]
        piece = self.combined([(value, self.loops) for value in values], inner)
        text = f"{piece} into {self.some()}{ones} {inner} {ones} : {self.types[piece]} into {self.type}"
        return self.emit(f"tensor.insert_slice {text}", self.type)

    def masked(self):
        """As partitioning writes an update of the interior."""
        d = self.rng.randrange(len(self.shape))
        operands = [(value, self.loops) for value in (*self.neighbours(), self.some(), self.some())]
        body = f"""%place = linalg.index {d} : index
            %offset = arith.constant {self.rng.randint(-2, 1)} : index
            %count = arith.constant {self.shape[d] - self.rng.randint(0, 3)} : index
            %from_start = arith.addi %place, %offset : index
            %inside = arith.cmpi ult, %from_start, %count : index
            %row = linalg.index 0 : index
            %is_late = arith.cmpi ne, %row, %t : index
            %mask = arith.andi %is_late, %inside : i1
            %new = arith.subi %e0, %e1 : i32
            %y = arith.select %mask, %new, %e{self.rng.randint(1, 3)} : i32"""
        return self.generic(self.loops, operands, body)

    def source(self):
        place = ", ".join(["%one"] * len(self.shape))
        return self.emit(
            f"tensor.insert %time into {self.grids[-1]}[{place}] : {self.type}", self.type
        )

    def arithmetic(self):
        return self.emit(f"arith.addi {self.some()}, {self.grids[-1]} : {self.type}", self.type)

    def shifted(self):
        return self.neighbours()[0]

    def transposed(self):
        order = (
            [*self.loops[:-2], *self.loops[:-3:-1]]
            if len(set(self.shape[-2:])) == 1
            else self.loops
        )
        return self.combined([(self.some(), order), (self.some(), self.loops)], self.shape)

    def normalized(self):
        kept = self.rng.sample(range(len(self.shape)), self.rng.randrange(len(self.shape)))
        type_ = tensor([self.shape[d] for d in kept], "i32")
        indices = [self.loops[d] for d in kept]
        start = self.emit(f"tensor.splat %three : {type_}", type_)
        body = f"%y = arith.{self.rng.choice(['addi', 'maxsi'])} %e0, %e1 : i32"
        total = self.generic(self.loops, [(self.grids[-1], self.loops), (start, indices)], body)
        return self.combined([(self.some(), self.loops), (total, indices)], self.shape)


def time_loop(seed, communicates=False):
    w = _TimeLoop(seed, communicates)
    rng, count = w.rng, w.rng.randint(1, 3)
    arguments = [f"%start{n}" for n in range(count)]
    carried = [f"%u{n}" for n in range(count)]
    w.types = dict.fromkeys(arguments + carried, w.type)
    w.grids = carried + arguments[: rng.randint(0, 1)]
    probe = w.rows("%start0", w.shape, 0, 0, 1)
    row = w.types["%probe"] = w.types[probe]
    starts = ", ".join(f"{u} = {start}" for u, start in zip(carried, arguments, strict=True))
    starts += f", %probe = {probe}, %earlier = {probe}, %done = %first"
    names = [*carried, "%probe", "%earlier", "%done"]
    listed = [w.type] * count + [row, row, "index"]
    types = ", ".join(listed)
    header = f"scf.for %t = %first to %trips step %one iter_args({starts}) -> ({types}) {{"
    if seed % 4 == 3:
        header = f"""scf.while ({starts}) : ({types}) -> ({types}) {{
            %goes_on = arith.cmpi ult, %done, %trips : index
            scf.condition(%goes_on) {", ".join(names)} : {types}
          }} do {{ ^bb0({", ".join(map(": ".join, zip(names, listed, strict=True)))}):
            %t = arith.addi %done, %first : index"""
    w.lines.append(f"""%zero = arith.constant 0 : i32
        %three = arith.constant 3 : i32
        %first = arith.constant 0 : index
        %one = arith.constant 1 : index
        %trips = arith.constant {rng.choice([0, 1, 4, 5, 7])} : index
        %ends:{count + 3} = {header}
          %time = arith.index_cast %t : index to i32
          %later = arith.addi %t, %one : index""")
    kinds = [w.stencil] * 4 + [w.interior] * 3 + [w.masked, w.source] * 2
    kinds += [w.arithmetic, w.shifted, w.transposed, w.normalized]
    kinds += [w.collective] * 4 * communicates
    for _ in range(rng.randint(1, 4)):
        w.grids.append(rng.choice(kinds)())
    yielded = [*(w.some() if rng.random() < 0.4 else u for u in carried[1:]), w.grids[-1]]
    probe = w.rows(w.some(), w.shape, 0, 1, 1) if rng.random() < 0.5 else "%probe"
    w.lines.append(f"scf.yield {', '.join(yielded)}, {probe}, %probe, %later : {types} }}")
    results = [f"%ends#{n}" for n in range(count + 2)]
    w.types |= dict(zip(results, listed, strict=False))
    return w.function(f"time_loop{seed}", arguments, results)


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:3]))
    for first in range(0, len(seeds), 20):
        batch = seeds[first : first + 20]
        assert_exact(map(time_loop, batch))
        for backend in (run_on_llvm, run_on_mpi):
            assert_exact([time_loop(seed, communicates=True) for seed in batch], backend)
        assert_exact(map(contraction, batch), blas=[None, "none"][first // 20 % 2])
        print(f"seeds up to {batch[-1]} pass", flush=True)
