"""Random graphs of movements and pointwise ops, which the stages must fuse alike.

CHAIN_SEEDS=2000 takes that many.
"""

import os
import random

import pytest
from partitioning import after, checked, staged, tensor

from mesh_dialect import PartitionPass, check, print_module, read_module

SHARDINGS = [
    "[[0]]",
    "[[], [1]]",
    "[[0], [1]]",
    "[[1, 0]]",
    "[[0, 1]]",
    "[[], [0]], partial = sum[1]",
]


class Graph:
    def __init__(self, rng, shape):
        self.rng, self.lines, self.shapes = rng, [], {"%a": shape, "%b": shape}

    def type(self, value):
        return tensor(self.shapes[value], "i32")

    def add(self, text, shape):
        self.shapes[name := f"%v{len(self.lines)}"] = tuple(shape)
        self.lines.append(f"{name} = {text.replace('RESULT', self.type(name))}")
        return name

    def pick(self):
        return self.rng.choice(list(self.shapes)[-4:])

    def place(self, whole, part):
        """Offsets and strides at which `part` fits."""
        steps = [
            2 if 2 * n <= size + 1 and self.rng.random() < 0.5 else 1
            for size, n in zip(whole, part, strict=True)
        ]
        room = (size - (n - 1) * step for size, n, step in zip(whole, part, steps, strict=True))
        return f"{[*map(self.rng.randrange, room)]} {list(part)} {steps}"

    def fitted(self, value, shape):
        """Padded where it is too small, and sliced where it is too large."""
        lacking = [max(new - old, 0) for old, new in zip(self.shapes[value], shape, strict=True)]
        if any(lacking):
            value = self.pad(value, lacking)
        if self.shapes[value] == tuple(shape):
            return value
        place = self.place(self.shapes[value], shape)
        return self.add(
            f"tensor.extract_slice {value}{place} : {self.type(value)} to RESULT", shape
        )

    def near(self, value):
        return [max(n - self.rng.choice((0, 0, 1, 2, 3, n // 2)), 1) for n in self.shapes[value]]

    def pad(self, value, rows=None):
        rows = rows or [self.rng.randint(0, 3) for _ in range(2)]
        low = [self.rng.randint(0, n) for n in rows]
        high = [n - before for n, before in zip(rows, low, strict=True)]
        return self.add(
            f"tensor.pad {value} low{low} high{high} {{ ^bb0(%i: index, %j: index): "
            f"tensor.yield %seven : i32 }} : {self.type(value)} to RESULT",
            map(sum, zip(self.shapes[value], rows, strict=True)),
        )

    def reverse(self, value):
        dimensions = self.rng.choice(([0], [1], [0, 1]))
        return self.add(
            f"stablehlo.reverse {value}, dims = {dimensions} : RESULT", self.shapes[value]
        )

    def concat(self, value):
        d, shape = self.rng.randrange(2), list(self.shapes[value])
        shape[d] = self.rng.randint(1, 5)
        pieces = self.rng.sample([value, self.fitted(self.pick(), shape)], 2)
        shape[d] += self.shapes[value][d]
        types = ", ".join(map(self.type, pieces))
        return self.add(f"tensor.concat dim({d}) {', '.join(pieces)} : ({types}) -> RESULT", shape)

    def combine(self, value):
        shape, op = self.near(value), self.rng.choice(("addi", "subi", "muli"))
        other = self.rng.choice((value, value, self.pick(), None))
        second = (
            self.fitted(other, shape)
            if other
            else self.add("arith.constant dense<3> : RESULT", shape)
        )
        return self.add(f"arith.{op} {self.fitted(value, shape)}, {second} : RESULT", shape)

    def offset_maps(self, value):
        shape = self.near(value)
        rooms = [old - new for old, new in zip(self.shapes[value], shape, strict=True)]
        offsets = [[self.rng.randint(min(room, 1), room) for room in rooms], rooms, (0, 0)]
        maps = ", ".join(f"affine_map<(i, j) -> (i + {i}, j + {j})>" for i, j in offsets)
        empty, type_ = self.add("tensor.empty() : RESULT", shape), self.type(value)
        del self.shapes[empty]
        return self.add(
            f'linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel", "parallel"]}}'
            f" ins({value}, {value} : {type_}, {type_}) outs({empty} : RESULT) {{"
            " ^bb0(%p: i32, %q: i32, %o: i32): %r = arith.subi %p, %q : i32"
            " linalg.yield %r : i32 } -> RESULT",
            shape,
        )

    def scaled_maps(self, value):
        steps = [self.rng.choice((1, 2, 3, -1, -2)) for _ in range(2)]
        sizes = list(zip(self.shapes[value], steps, strict=True))
        shape = [-(-n // abs(step)) for n, step in sizes]
        i, j = (
            f"{step} * {d} + {(n - 1) * (step < 0)}"
            for d, (n, step) in zip("ij", sizes, strict=True)
        )
        empty = self.add("tensor.empty() : RESULT", shape)
        del self.shapes[empty]
        return self.add(
            f"linalg.generic {{indexing_maps = [affine_map<(i, j) -> ({i}, {j})>,"
            ' affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}'
            f" ins({value} : {self.type(value)}) outs({empty} : RESULT) {{"
            " ^bb0(%p: i32, %o: i32): linalg.yield %p : i32 } -> RESULT",
            shape,
        )

    def update(self, value):
        into = self.rng.choice(("%a", self.pick()))
        fits = all(a <= b for a, b in zip(self.shapes[value], self.shapes[into], strict=True))
        piece = value if fits else self.fitted(value, self.near(into))
        place = self.place(self.shapes[into], self.shapes[piece])
        types = f"{self.type(piece)} into RESULT"
        return self.add(
            f"tensor.insert_slice {piece} into {into}{place} : {types}", self.shapes[into]
        )

    def window(self, value):
        taps = [min(self.rng.randint(1, 3), n) for n in self.shapes[value]]
        shape = [n - size + 1 for n, size in zip(self.shapes[value], taps, strict=True)]
        kernel, start = (self.add("arith.constant dense<2> : RESULT", s) for s in (taps, shape))
        ins = f"{value}, {kernel} : {self.type(value)}, {self.type(kernel)}"
        return self.add(f"linalg.conv_2d ins({ins}) outs({start} : RESULT) -> RESULT", shape)


def program(seed):
    rng = random.Random(seed)
    graph, value = Graph(rng, (rng.randint(5, 24), rng.randint(5, 24))), "%a"
    steps = ["pad", "reverse", "concat", "offset_maps", "scaled_maps", "update", "window"]
    steps += ["combine"] * 3
    for step in rng.choices(steps, k=rng.randint(2, 6)):
        value = getattr(graph, step)(value if rng.random() < 0.8 else graph.pick())
    extra, type_, body = graph.pick(), graph.type("%a"), "\n  ".join(graph.lines)
    own = rng.choice(SHARDINGS)
    types = f"{graph.type(value)}, {graph.type(extra)}"
    return f"""
mesh.mesh @m(shape = {rng.choice(("2x2", "3x2", "4x1", "2x3", "5x1"))})
func.func @main(%x: {type_}, %y: {type_}) -> ({types}) {{
  %seven = arith.constant 7 : i32
  %a = mesh.shard %x to <@m, {own}> : {type_}
  %b = mesh.shard %y to <@m, {rng.choice(SHARDINGS)}> : {type_}
  {body}
  %result = mesh.shard {value} to <@m, {own}> annotate_for_users : {graph.type(value)}
  return %result, {extra} : {types}
}}"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAIN_SEEDS", "40"))))
def test_a_graph_keeps_its_values_at_once_and_in_stages(seed):
    text, portable = program(seed), seed % 5 == 0
    sent = checked(text, portable=portable).bytes_sent
    assert check(read_module(text), staged(text, portable=portable), "main").bytes_sent == sent


def test_the_output_does_not_grow_with_the_devices():
    def lines(devices):
        whole, inner = tensor([8 * devices + 3]), tensor([8 * devices + 1])
        text = f"""
mesh.mesh @m(shape = {devices})
func.func @main(%x: {whole}) -> {whole} {{
  %u = mesh.shard %x to <@m, [[0]]> : {whole}
  %0 = tensor.extract_slice %u[0] [{8 * devices + 1}] [1] : {whole} to {inner}
  %1 = tensor.extract_slice %u[2] [{8 * devices + 1}] [1] : {whole} to {inner}
  %2 = arith.addf %0, %1 : {inner}
  %3 = tensor.insert_slice %2 into %u[1] [{8 * devices + 1}] [1] : {inner} into {whole}
  %4 = mesh.shard %3 to <@m, [[0]]> : {whole}
  return %4 : {whole}
}}"""
        printed = print_module(after(text, PartitionPass()))
        assert "dense<[" not in printed
        return printed.count("\n")

    assert lines(16) == lines(4096)


def test_a_stencil_in_tosa_takes_a_scale_that_broadcasts():
    whole, inner = tensor([32, 3]), tensor([30, 3])
    cuts = "\n".join(
        f"%{i} = tosa.slice %u {{start = array<i64: {i}, 0>, size = array<i64: 30, 3>}}"
        f" : ({whole}) -> {inner}"
        for i in (0, 2)
    )
    run = checked(f"""
mesh.mesh @m(shape = 4)
func.func @main(%x: {whole}, %scale: tensor<1x1xf32>) -> {whole} {{
  %u = mesh.shard %x to <@m, [[0]]> : {whole}
  {cuts}
  %sum = tosa.add %0, %2 : ({inner}, {inner}) -> {inner}
  %mean = tosa.mul %sum, %scale {{shift = 0 : i8}} : ({inner}, tensor<1x1xf32>) -> {inner}
  %new = tensor.insert_slice %mean into %u[1, 0] [30, 3] [1, 1] : {inner} into {whole}
  %y = mesh.shard %new to <@m, [[0]]> : {whole}
  return %y : {whole}
}}""")
    assert run.bytes_sent == 2 * 3 * 4


@pytest.mark.parametrize(
    ("mesh", "split", "type_", "op", "collectives"),
    [
        ("2x2", "[[0], [1]]", "?x4", "stablehlo.reverse %0, dims = [0, 1] : TYPE", 1),
        (
            "?x2",
            "[[0], [1]]",
            "4x40",
            "chlo.top_k(%0, k = 1) : TYPE -> (RESULT, tensor<4x1xi32>)",
            2,
        ),
    ],
)
def test_unknown_sizes_split_beside_an_exchange(mesh, split, type_, op, collectives):
    type_, is_top_k = f"tensor<{type_}xf32>", "top_k" in op
    result = "tensor<4x1xf32>" if is_top_k else type_
    text = f"""
mesh.mesh @m(shape = {mesh})
func.func @main(%x: {type_}) -> {result} {{
  %0 = mesh.shard %x to <@m, {split}> : {type_}
  %1{", %2" * is_top_k} = {op.replace("TYPE", type_).replace("RESULT", result)}
  return %1 : {result}
}}"""
    assert 1 <= checked(text, mesh_shape=(2, 2) if is_top_k else None).collectives <= collectives
