"""Stencils over `?` dimensions: PYTHONPATH=tests/helpers python tests/unit/rules/test_dynamic_stencils.py COUNT"""

import itertools
import random
import sys

import numpy as np
import pytest
from partitioning import after, checked, collectives_in, staged, tensor

from mesh_dialect import MeshWarning, PartitionPass, check, read_module
from mesh_dialect.analysis.trips import region_runs
from mesh_dialect.dialects.context import make_context


class Program:
    """Each size is a dimension's own plus a number."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.rank = rng.choice([1, 1, 2, 2, 3])
        self.is_unknown = [rng.random() < 0.7 for _ in range(self.rank)]
        self.is_unknown[rng.randrange(self.rank)] = True
        self.mesh = [rng.randint(2, 4) for _ in range(min(self.rank, rng.randint(1, 2)))]
        self.split = [[] for _ in range(self.rank)]
        for axis in range(len(self.mesh)):
            self.split[rng.randrange(self.rank)].append(axis)
        self.shape = []
        for axes, is_unknown in zip(self.split, self.is_unknown, strict=True):
            parts = int(np.prod([self.mesh[axis] for axis in axes]))
            thinnest = parts * -(-4 // parts)
            self.shape.append(
                thinnest + parts * rng.randint(0, 2) if is_unknown else rng.randint(9, 13)
            )
        self.lines = []
        self.names = (f"%v{n}" for n in itertools.count())
        self.whole = self.type([0] * self.rank)

    def emit(self, text):
        self.lines.append(f"{(name := next(self.names))} = {text}")
        return name

    def type(self, extra):
        sizes = zip(self.shape, extra, self.is_unknown, strict=True)
        return tensor(["?" if is_unknown else n + more for n, more, is_unknown in sizes], "i32")

    def size(self, d, extra):
        if not self.is_unknown[d]:
            return str(self.shape[d] + extra)
        number = self.emit(f"arith.constant {-extra} : index")
        return self.emit(f"arith.subi %n{d}, {number} : index")

    def window(self, starts, extra):
        sizes = [self.size(d, more) for d, more in enumerate(extra)]
        return f"[{', '.join(map(str, starts))}] [{', '.join(sizes)}] {[1] * self.rank}"

    def slice(self, value, type_, starts, extra):
        window = self.window(starts, extra)
        return self.emit(f"tensor.extract_slice {value}{window} : {type_} to {self.type(extra)}")

    def combine(self, terms, extra):
        type_ = self.type(extra)
        if self.rng.random() < 0.5:
            total = terms[0]
            for term in terms[1:]:
                total = self.emit(f"arith.addi {total}, {total} : {type_}")
                total = self.emit(f"arith.subi {total}, {term} : {type_}")
            return total
        unknown = (d for d in range(self.rank) if self.is_unknown[d])
        sizes = [self.emit(f"tensor.dim {terms[0]}, %c{d} : {type_}") for d in unknown]
        empty = self.emit(f"tensor.empty({', '.join(sizes)}) : {type_}")
        loops = ", ".join("ijk"[: self.rank])
        maps = ", ".join([f"affine_map<({loops}) -> ({loops})>"] * (len(terms) + 1))
        kinds = ", ".join(['"parallel"'] * self.rank)
        arguments = ", ".join(f"%s{i}: i32" for i in range(len(terms) + 1))
        body = "%t0 = arith.addi %s0, %s0 : i32\n"
        body += "".join(
            f"%t{i} = arith.subi %s{i}, %t{i - 1} : i32\n" for i in range(1, len(terms))
        )
        return self.emit(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
            f"ins({', '.join(terms)} : {', '.join([type_] * len(terms))}) outs({empty} : {type_}) "
            f"{{ ^bb0({arguments}):\n{body} linalg.yield %t{len(terms) - 1} : i32 }} -> {type_}"
        )

    def margins(self, most):
        while True:
            low, high = ([self.rng.randint(0, most) for _ in self.shape] for _ in range(2))
            if all(low[d] + high[d] for d in range(self.rank) if self.is_unknown[d]):
                return low, high

    def starts(self, widths):
        count = self.rng.randint(1, 3)
        return [[self.rng.randint(0, w) for w in widths] for _ in range(count)] + [widths]

    def interior(self, u, v):
        low, high = self.margins(2)
        extra = [-a - b for a, b in zip(low, high, strict=True)]
        sources = itertools.cycle(self.rng.choice([[u], [u, v]]))
        starts = self.starts([-more for more in extra])
        terms = [self.slice(next(sources), self.whole, at, extra) for at in starts]
        piece = self.combine(terms, extra)
        into = f"{self.rng.choice([u, v])}{self.window(low, extra)}"
        types = f"{self.type(extra)} into {self.whole}"
        return self.emit(f"tensor.insert_slice {piece} into {into} : {types}")

    def padded(self, u, v):
        low, high = self.margins(3)
        extra = [a + b for a, b in zip(low, high, strict=True)]
        indices = ", ".join(f"%i{d}: index" for d in range(self.rank))
        wide = self.emit(
            f"tensor.pad {u} low{low} high{high} {{ ^bb0({indices}): tensor.yield %seven : i32 }}"
            f" : {self.whole} to {self.type(extra)}"
        )
        none = [0] * self.rank
        terms = [self.slice(wide, self.type(extra), at, none) for at in self.starts(extra)]
        return self.combine(terms, none)

    def periodic(self, u, v):
        d = self.rng.choice([d for d in range(self.rank) if self.is_unknown[d]])
        terms = []
        for width in self.rng.sample([-3, -2, -1, 1, 2, 3], 2):
            border = str(width) if width > 0 else self.size(d, width)
            rest = self.size(d, -width) if width > 0 else str(-width)
            pieces = []
            for start, size in ((border, rest), ("0", border)):
                starts = ", ".join(start if i == d else "0" for i in range(self.rank))
                sizes = [size if i == d else self.size(i, 0) for i in range(self.rank)]
                type_ = tensor([n if n.isdigit() else "?" for n in sizes], "i32")
                window = f"[{starts}] [{', '.join(sizes)}] {[1] * self.rank}"
                cut = self.emit(f"tensor.extract_slice {u}{window} : {self.whole} to {type_}")
                pieces.append((cut, type_))
            names, types = (", ".join(own) for own in zip(*pieces, strict=True))
            terms.append(self.emit(f"tensor.concat dim({d}) {names} : ({types}) -> {self.whole}"))
        return self.combine(terms, [0] * self.rank)

    def boundary(self, u, v):
        d = self.rng.choice([d for d in range(self.rank) if self.is_unknown[d]])
        sizes = ["1" if i == d else self.size(i, 0) for i in range(self.rank)]
        type_ = tensor([n if n.isdigit() else "?" for n in sizes], "i32")

        def row(at):
            starts = ", ".join(at if i == d else "0" for i in range(self.rank))
            return f"[{starts}] [{', '.join(sizes)}] {[1] * self.rank}"

        edge, inner = self.rng.choice([("0", "1"), (self.size(d, -1), self.size(d, -2))])
        if self.rng.random() < 0.5:
            piece = self.emit(f"tensor.extract_slice {u}{row(inner)} : {self.whole} to {type_}")
        else:
            unknown = ", ".join(n for n in sizes if not n.isdigit())
            empty = self.emit(f"tensor.empty({unknown}) : {type_}")
            piece = self.emit(f"linalg.fill ins(%seven : i32) outs({empty} : {type_}) -> {type_}")
        return self.emit(
            f"tensor.insert_slice {piece} into {u}{row(edge)} : {type_} into {self.whole}"
        )

    def text(self):
        whole = self.whole
        self.lines += [f"%c{n} = arith.constant {n} : index" for n in range(3)]
        self.lines.append("%seven = arith.constant 7 : i32")
        u, v = (self.emit(f"mesh.shard {x} to <@m, {self.split}> : {whole}") for x in ("%x", "%y"))
        self.lines += [f"%n{d} = tensor.dim {u}, %c{d} : {whole}" for d in range(self.rank)]
        for d in range(self.rank):
            other = self.emit(f"tensor.dim {v}, %c{d} : {whole}")
            is_equal = self.emit(f"arith.cmpi eq, %n{d}, {other} : index")
            self.lines.append(f'cf.assert {is_equal}, "the sizes differ"')
        loops = self.rng.random() < 0.4
        if loops:
            self.lines.append(
                f"%end = scf.for %t = %c0 to %c2 step %c1 iter_args(%u = {u}) -> {whole} {{"
            )
            u = "%u"
        steps = [self.interior, self.interior, self.padded, self.periodic, self.boundary]
        for step in self.rng.choices(steps, k=self.rng.randint(1, 2)):
            u = step(u, v)
        if loops:
            self.lines.append(f"scf.yield {u} : {whole} }}")
            u = "%end"
        u = self.emit(f"mesh.shard {u} to <@m, {self.split}> annotate_for_users : {whole}")
        return "\n".join(
            [
                f"mesh.mesh @m(shape = {'x'.join(map(str, self.mesh))})",
                f"func.func @main(%x: {whole}, %y: {whole}) -> {whole} {{",
                *self.lines,
                f"return {u} : {whole} }}",
            ]
        )


def check_program(seed):
    program = Program(seed)
    text = program.text()
    inputs = list(np.random.default_rng(seed).integers(-99, 99, (2, *program.shape), np.int32))
    partitioned = staged(text) if seed % 4 == 0 else after(text, PartitionPass())
    assert not check(read_module(text), partitioned, "main", inputs).notes
    assert set(collectives_in(partitioned)) <= {"shift", "collective_permute"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_generated_programs_send_only_halos(seed):
    check_program(seed)


PROOFS = {
    "assertion": """%k = tensor.dim %y, %c0 : tensor<?xf32>
      %same = arith.cmpi eq, %n, %k : index
      cf.assert %same, "the sizes differ\"""",
    "none": "",
    "untaken branch": """%k = tensor.dim %y, %c0 : tensor<?xf32>
      %same = arith.cmpi eq, %n, %k : index
      scf.if %same { cf.assert %same, "the sizes differ" }""",
    "inequality": """%k = tensor.dim %y, %c0 : tensor<?xf32>
      %fits = arith.cmpi ule, %n, %k : index
      cf.assert %fits, "it is too short\"""",
}


def smoothing(width, proof="assertion"):
    return f"""
mesh.mesh @m(shape = 4)
func.func @main(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {{
  %x = mesh.shard %a to <@m, [[0]]> : tensor<?xf32>
  %y = mesh.shard %b to <@m, [[0]]> : tensor<?xf32>
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  {PROOFS[proof]}
  %m = affine.apply affine_map<()[n] -> (n - {2 * width})>()[%n]
  %left = tensor.extract_slice %x[0] [%m] [1] : tensor<?xf32> to tensor<?xf32>
  %right = tensor.extract_slice %x[{2 * width}] [%m] [1] : tensor<?xf32> to tensor<?xf32>
  %sum = arith.addf %left, %right : tensor<?xf32>
  %r = tensor.insert_slice %sum into %y[{width}] [%m] [1] : tensor<?xf32> into tensor<?xf32>
  return %r : tensor<?xf32>
}}"""


@pytest.mark.parametrize(
    ("width", "size", "rounds"), [(1, 4, 1), (1, 100_000, 1), (3, 12, 1), (3, 8, 2), (5, 12, 2)]
)
def test_a_halo_takes_a_round_for_each_tile_that_it_spans(width, size, rounds):
    inputs = list(np.random.default_rng(0).random((2, size), np.float32))
    assert checked(smoothing(width), inputs=inputs).bytes_sent == 2 * width * 4 * rounds


@pytest.mark.parametrize("proof", ["none", "untaken branch", "inequality"])
def test_sizes_that_may_differ_are_gathered_with_a_warning(proof):
    text = smoothing(1, proof)
    module = read_module(text)
    with pytest.warns(MeshWarning, match="costs communication"):
        PartitionPass().apply(make_context(), module)
    x = np.arange(8, dtype=np.float32)
    y = -np.arange(12, dtype=np.float32)
    (result,) = check(read_module(text), module, "main", [x, y]).results
    np.testing.assert_array_equal(result, [y[0], *(x[:-2] + x[2:]), *y[7:]])


@pytest.mark.parametrize("stages", [False, True])
def test_a_loop_swaps_tensors_that_one_op_needs_to_be_equal(stages):
    text = """!t = tensor<?xf32>
    mesh.mesh @m(shape = 2)
    func.func @main(%a: !t, %b: !t) -> !t {
      %x = mesh.shard %a to <@m, [[0]]> : !t
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %y = arith.addf %b, %x : !t
      %end:2 = scf.for %i = %c0 to %c2 step %c1 iter_args(%u = %x, %v = %y) -> (!t, !t) {
        %k = tensor.dim %u, %c0 : !t
        %l = arith.subi %k, %c2 : index
        %left = tensor.extract_slice %u[0] [%l] [1] : !t to !t
        %right = tensor.extract_slice %u[2] [%l] [1] : !t to !t
        %sum = arith.addf %left, %right : !t
        %r = tensor.insert_slice %sum into %v[1] [%l] [1] : !t into !t
        scf.yield %r, %u : !t, !t
      }
      return %end#0 : !t
    }"""
    partitioned = staged(text) if stages else after(text, PartitionPass())
    inputs = list(np.random.default_rng(0).random((2, 8), np.float32))
    assert check(read_module(text), partitioned, "main", inputs).bytes_sent == 2 * 2 * 4


def test_estimates_count_one_round_of_a_wide_halo():
    partitioned = after(smoothing(3), PartitionPass())
    loops = [op for op in partitioned.walk() if op.name == "scf.for"]
    assert [region_runs(loop) for loop in loops] == [[0], [0]]


def test_a_result_of_another_size_is_not_taken_for_a_tile():
    text = smoothing(1).replace("return %r", "return %sum")
    partitioned = after(text, PartitionPass(), tolerated=".")
    inputs = list(np.random.default_rng(0).random((2, 8), np.float32))
    assert check(read_module(text), partitioned, "main", inputs).results[0].shape == (6,)


def test_the_first_rows_of_a_longer_tensor_are_no_stencil():
    text = """mesh.mesh @m(shape = 2)
    func.func @main(%a: tensor<?x8xf32>, %cache: tensor<?x8xf32>) -> tensor<?x8xf32> {
      %x = mesh.shard %a to <@m, [[], [0]]> : tensor<?x8xf32>
      %c0 = arith.constant 0 : index
      %n = tensor.dim %x, %c0 : tensor<?x8xf32>
      %left = tensor.extract_slice %x[0, 0] [%n, 6] [1, 1] : tensor<?x8xf32> to tensor<?x6xf32>
      %right = tensor.extract_slice %x[0, 2] [%n, 6] [1, 1] : tensor<?x8xf32> to tensor<?x6xf32>
      %sum = arith.addf %left, %right : tensor<?x6xf32>
      %r = tensor.insert_slice %sum into %cache[0, 1] [%n, 6] [1, 1] : tensor<?x6xf32> into tensor<?x8xf32>
      return %r : tensor<?x8xf32>
    }"""
    inputs = [np.random.default_rng(n).random((n, 8), np.float32) for n in (3, 5)]
    partitioned = after(text, PartitionPass(), tolerated=".")
    assert not check(read_module(text), partitioned, "main", inputs).notes


def test_a_batch_of_unknown_size_keeps_its_size_through_a_time_loop():
    text = """mesh.mesh @m(shape = 3)
    func.func @main(%a: tensor<?x20xf32>) -> tensor<?x20xf32> {
      %x = mesh.shard %a to <@m, [[], [0]]> : tensor<?x20xf32>
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %n = tensor.dim %x, %c0 : tensor<?x20xf32>
      %end = scf.for %t = %c0 to %c2 step %c1 iter_args(%u = %x) -> tensor<?x20xf32> {
        %left = tensor.extract_slice %u[0, 0] [%n, 18] [1, 1] : tensor<?x20xf32> to tensor<?x18xf32>
        %right = tensor.extract_slice %u[0, 2] [%n, 18] [1, 1] : tensor<?x20xf32> to tensor<?x18xf32>
        %sum = arith.addf %left, %right : tensor<?x18xf32>
        %r = tensor.insert_slice %sum into %u[0, 1] [%n, 18] [1, 1] : tensor<?x18xf32> into tensor<?x20xf32>
        scf.yield %r : tensor<?x20xf32>
      }
      return %end : tensor<?x20xf32>
    }"""
    run = checked(text, inputs=[np.random.default_rng(0).random((5, 20), np.float32)])
    assert run.bytes_sent == 2 * 2 * 5 * 4


WINDOWS = {
    "tosa.conv2d": """%w = "tosa.const"() <{values = dense<WEIGHTS> : tensor<2x3x3x2xi8>}> : () -> tensor<2x3x3x2xi8>
      %bias = "tosa.const"() <{values = dense<[1, 2]> : tensor<2xi32>}> : () -> tensor<2xi32>
      %zero = "tosa.const"() <{values = dense<3> : tensor<1xi8>}> : () -> tensor<1xi8>
      %r = tosa.conv2d %x, %w, %bias, %zero, %zero {acc_type = i32, dilation = array<i64: 2, 1>,
        pad = array<i64: 3, 1, 1, 1>, stride = array<i64: 1, 1>}
        : (!in, tensor<2x3x3x2xi8>, tensor<2xi32>, tensor<1xi8>, tensor<1xi8>) -> !out""",
    "tosa.max_pool2d": """%r = tosa.max_pool2d %x {kernel = array<i64: 3, 2>, pad = array<i64: 1, 1, 0, 1>,
        stride = array<i64: 1, 1>} : (!in) -> !out""",
    "stablehlo.convolution": """%w = stablehlo.constant dense<WEIGHTS> : tensor<2x3x3x2xi8>
      %r = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[o, 0, 1, i]->[b, 0, 1, f],
        window = {pad = [[0, 2], [1, 1]]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
        : (!in, tensor<2x3x3x2xi8>) -> !out""",
}


@pytest.mark.parametrize("name", WINDOWS)
@pytest.mark.parametrize(("columns", "rows"), [("?", 6), ("21", 30)])
def test_a_window_that_keeps_the_size_gets_a_halo(name, columns, rows):
    rng = np.random.default_rng(0)
    body = WINDOWS[name].replace("WEIGHTS", str(rng.integers(-9, 9, (2, 3, 3, 2)).tolist()))
    text = f"""!in = tensor<1x?x{columns}x2xi8>
    !out = tensor<1x?x{columns}x2x{"i8" if "pool" in name else "i32"}>
    mesh.mesh @m(shape = 3x2)
    func.func @main(%a: !in) -> !out {{
      %x = mesh.shard %a to <@m, [[], [0], [1]]> : !in
      {body}
      return %r : !out
    }}"""
    image = rng.integers(-99, 99, (1, rows, 8 if columns == "?" else 21, 2), np.int8)
    partitioned = after(text, PartitionPass())
    assert set(collectives_in(partitioned)) == {"shift"}
    assert not check(read_module(text), partitioned, "main", [image]).notes


if __name__ == "__main__":
    failures = 0
    for seed in range(int(sys.argv[1])):
        try:
            check_program(seed)
        except Exception as error:
            failures += 1
            print(seed, type(error).__name__, str(error)[:200])
    print(failures, "failed")
