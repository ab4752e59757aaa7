"""Random programs on several meshes. `python staged_programs.py 1000` checks that many seeds."""

import random
import sys
import warnings

from partitioning import after, staged

from mesh_dialect import MeshWarning, PartitionPass, check, read_module

ROWS, WIDTH = 5, 6
ROW, WEIGHT = f"tensor<{ROWS}x{WIDTH}xf32>", f"tensor<{WIDTH}x{WIDTH}xf32>"
SPLITS = {
    1: ["[[]]", "[[0]]", "[[], [0]]"],
    2: ["[[]]", "[[0]]", "[[1], [0]]", "[[], [1]]", "[[0, 1]]"],
}


def dot(left, right, contracted, types):
    dimensions = "[{}] x [{}]".format(*contracted)
    signature = "({}, {}) -> {}".format(*types)
    return f"stablehlo.dot_general {left}, {right}, contracting_dims = {dimensions} : {signature}"


def training(stages, trips, devices=1, tied=False, split="[[], [0]]", runs=1):
    """Sums of gradients, with `runs` layers on each stage. `tied` applies the first weight again."""
    row, weight = "tensor<4x6xf32>", "tensor<6x6xf32>"
    batch, homes = f"tensor<{trips}x4x6xf32>", list(range(stages * runs))
    uses, types = homes + [0] * tied, ", ".join([weight] * len(homes))
    lines = [
        f"mesh.mesh @m{s}(shape = {devices}) "
        f"{{device_ids = array<i64: {str([*range(s * devices, (s + 1) * devices)])[1:-1]}>}}"
        for s in range(stages)
    ]
    lines += [
        f"func.func @main(%batch: {batch}, {', '.join(f'%p{s}: {weight}' for s in homes)})"
        f" -> ({types}) {{",
        f"%xs = mesh.shard %batch to <@m0, {split}> : {batch}",
        *(f"%w{s} = mesh.shard %p{s} to <@m{s % stages}, [[]]> : {weight}" for s in homes),
        f"%zero = arith.constant dense<0.0> : {weight}",
        *(
            f"%c{name} = arith.constant {n} : index"
            for name, n in (("0", 0), ("1", 1), ("m", trips))
        ),
        f"%r:{len(homes)} = scf.for %i = %c0 to %cm step %c1 "
        f"iter_args({', '.join(f'%s{s} = %zero' for s in homes)}) -> ({types}) {{",
        f"%h0 = tensor.extract_slice %xs[%i, 0, 0] [1, 4, 6] [1, 1, 1] : {batch} to {row}",
    ]
    for n, s in enumerate(uses):
        lines.append(f"%z{n} = {dot(f'%h{n}', f'%w{s}', (1, 0), (row, weight, row))}")
        lines.append(f"%h{n + 1} = math.tanh %z{n} : {row}")
    d, sums = f"%h{len(uses)}", [f"%s{s}" for s in homes]
    for n, s in reversed(list(enumerate(uses))):
        lines.append(f"%e{n} = arith.mulf {d}, %z{n} : {row}")
        lines.append(f"%g{n} = {dot(f'%h{n}', f'%e{n}', (0, 0), (row, row, weight))}")
        lines.append(f"%d{n} = {dot(f'%e{n}', f'%w{s}', (1, 1), (row, weight, row))}")
        lines.append(f"%t{n} = arith.addf {sums[s]}, %g{n} : {weight}")
        d, sums[s] = f"%d{n}", f"%t{n}"
    lines.append(f"scf.yield {', '.join(sums)} : {types}\n}}")
    results = [f"%r#{s}" for s in homes]
    for s in homes if runs > 1 else ():  # Between two stages, a gradient could be on either.
        lines.append(f"%o{s} = mesh.shard %r#{s} to <@m{s % stages}, [[]]> : {weight}")
        results[s] = f"%o{s}"
    return "\n".join([*lines, f"return {', '.join(results)} : {types}\n}}"])


class _Writer:
    """Layers forward and perhaps backward, with shared weights, skips, calls and carried state."""

    def __init__(self, pick):
        self.pick, self.lines, self.count, self.functions = pick, [], 0, []
        self.ranks, self.meshes = [], []
        overlaps, start = pick.random() < 0.25, 0
        for number in range(pick.randint(2, 4)):
            shape = pick.choice([(1,), (2,), (2,), (3,), (2, 2)])
            size = shape[0] * (shape[1:] or (1,))[0]
            ids = pick.sample(range(6) if overlaps else range(start, start + size), size)
            start += size
            self.ranks.append(len(shape))
            self.meshes.append(
                f"mesh.mesh @m{number}(shape = {'x'.join(map(str, shape))}) "
                f"{{device_ids = array<i64: {', '.join(map(str, ids))}>}}"
            )

    def chance(self, probability):
        return self.pick.random() < probability

    def op(self, text):
        self.count += 1
        self.lines.append(f"  %v{self.count} = {text}")
        return f"%v{self.count}"

    def shard(self, value, type_, stage, for_users=False, partial=False):
        split = self.pick.choice(SPLITS[self.ranks[stage]])
        split = "[[]], partial = sum[0]" if partial else split
        suffix = " annotate_for_users" * for_users
        return self.op(f"mesh.shard {value} to <@m{stage}, {split}>{suffix} : {type_}")

    def add(self, left, right, type_=ROW):
        return self.op(f"arith.addf {left}, {right} : {type_}")

    def layer(self, h, weight):
        if not self.chance(0.3):
            return self.op(
                f"math.tanh {self.op(dot(h, weight, (1, 0), (ROW, WEIGHT, ROW)))} : {ROW}"
            )
        name = f"@layer{len(self.functions)}"
        self.functions.append(
            f"func.func private {name}(%h: {ROW}, %w: {WEIGHT}) -> {ROW} {{\n"
            f"  %0 = {dot('%h', '%w', (1, 0), (ROW, WEIGHT, ROW))}\n"
            f"  %1 = math.tanh %0 : {ROW}\n  return %1 : {ROW}\n}}"
        )
        return self.op(f"func.call {name}({h}, {weight}) : ({ROW}, {WEIGHT}) -> {ROW}")

    def decorated(self, h, earlier, stage):
        if self.chance(0.2):
            h = self.add(h, self.pick.choice(earlier))
        if self.chance(0.15):
            stage = self.pick.choice([stage, self.pick.randrange(len(self.meshes))])
            h = self.shard(h, ROW, stage, for_users=self.chance(0.6), partial=self.chance(0.15))
        if self.chance(0.15):
            number = self.op(f"tensor.extract {self.pick.choice(earlier)}[%c0, %c1] : {ROW}")
            h = self.add(h, self.op(f"tensor.splat {number} : {ROW}"))
        if self.chance(0.1):
            h = self.op(f"arith.mulf {h}, %half : {ROW}")
        return h

    def microbatch(self, x, weights, uses, has_backward):
        """The output, and the gradient of each weight."""
        inputs = [x]
        for number in uses:
            h = self.layer(inputs[-1], weights[number][0])
            inputs.append(self.decorated(h, inputs, weights[number][1]))
        gradients, d = {}, inputs[-1]
        for number, h in reversed(list(zip(uses, inputs, strict=False)) if has_backward else []):
            own = self.op(dot(h, d, (0, 0), (ROW, ROW, WEIGHT)))
            gradients[number] = (
                self.add(gradients[number], own, WEIGHT) if number in gradients else own
            )
            d = self.op(dot(d, weights[number][0], (1, 1), (ROW, WEIGHT, ROW)))
            d = self.op(f"math.tanh {d} : {ROW}")
        return inputs[-1], gradients

    def loop(self, trips, carries, body):
        """`carries` has the first value and the type of each."""
        self.count += 1
        name, types = f"%v{self.count}", ", ".join(type_ for _, type_ in carries)
        names = [f"{name}_{i}" for i in range(len(carries))]
        firsts = ", ".join(
            f"{own} = {first}" for own, (first, _) in zip(names, carries, strict=True)
        )
        bound = self.op(f"arith.constant {trips} : index")
        self.lines.append(
            f"  {name}:{len(carries)} = scf.for {name}_i = %c0 to {bound} step %c1 "
            f"iter_args({firsts}) -> ({types}) {{"
        )
        self.lines.append(f"  scf.yield {', '.join(body(f'{name}_i', names))} : {types}\n  }}")
        return [f"{name}#{i}" for i in range(len(carries))]

    def step(self, weights, uses, trips, batch):
        """The new weights, and other results with their types."""
        has_backward, stack = self.chance(0.7), f"tensor<{max(trips, 1)}x{ROWS}x{WIDTH}xf32>"
        feeds_back, has_state = self.chance(0.15), self.chance(0.3)
        window = f"[{{}}, 0, 0] [1, {ROWS}, {WIDTH}] [1, 1, 1]"
        zeros = [self.op(f"arith.constant dense<0.0> : {type_}") for type_ in (stack, ROW, WEIGHT)]
        carries = [(zeros[0], stack), (zeros[1], ROW), ("%scale", "f32")]
        carries += [(zeros[2], WEIGHT)] * len(weights)

        def body(i, carried):
            outputs, state, total, *sums = carried
            x = self.op(f"tensor.extract_slice {batch}{window.format(i)} : {stack} to {ROW}")
            x = self.add(x, state) if feeds_back or has_state else x
            y, gradients = self.microbatch(x, weights, uses, has_backward)
            outputs = self.op(
                f"tensor.insert_slice {y} into {outputs}{window.format(i)} : {ROW} into {stack}"
            )
            total = self.add(total, self.op(f"tensor.extract {y}[%c1, %c0] : {ROW}"), "f32")
            state = y if feeds_back else self.op(f"math.cos {state} : {ROW}")
            sums = [
                self.add(s, gradients[n], WEIGHT) if n in gradients else s
                for n, s in enumerate(sums)
            ]
            return [outputs, state, total, *sums]

        if self.chance(0.15) and trips:
            results = body("%c0", [first for first, _ in carries])
        else:
            results = self.loop(trips, carries, body)
        steps = (self.op(f"arith.mulf {total}, %rate : {WEIGHT}") for total in results[3:])
        new = [
            self.op(f"arith.subf {w}, {s} : {WEIGHT}")
            for (w, _), s in zip(weights, steps, strict=True)
        ]
        return new, list(zip(results[:3], (stack, ROW, "f32"), strict=True))

    def program(self):
        pick, stages = self.pick, len(self.meshes)
        homes = [s for s in range(stages) for _ in range(pick.randint(1, 2))]
        homes = homes + homes[:2] if self.chance(0.15) else homes
        weights = [
            (
                f"%w{n}"
                if self.chance(0.05)
                else self.shard(f"%w{n}", WEIGHT, s, self.chance(0.2)),
                s,
            )
            for n, s in enumerate(homes)
        ]
        uses = list(range(len(homes)))
        if self.chance(0.3):
            uses.insert(pick.randint(1, len(uses)), pick.randrange(len(homes)))
        trips = pick.choice([0, 1, 2, 2, 3, 4, 5, 7])
        stack = f"tensor<{max(trips, 1)}x{ROWS}x{WIDTH}xf32>"
        batch = self.op(f"mesh.shard %batch to <@m0, [[], {pick.choice(['[0]', '[]'])}]> : {stack}")
        if self.chance(0.15):

            def body(_, carried):
                return self.step(list(zip(carried, homes, strict=True)), uses, trips, batch)[0]

            new, others = self.loop(2, [(w, WEIGHT) for w, _ in weights], body), []
        else:
            new, others = self.step(weights, uses, trips, batch)
        results = [(w, WEIGHT) for w in new] + others
        if self.chance(0.3):
            results[0] = self.shard(new[0], WEIGHT, pick.randrange(stages), True), WEIGHT
        arguments = ", ".join(f"%w{n}: {WEIGHT}" for n in range(len(homes)))
        values, types = (", ".join(column) for column in zip(*results, strict=True))
        return "\n".join(
            [
                *self.meshes,
                *self.functions,
                f"func.func @main(%batch: {stack}, %scale: f32, {arguments}) -> ({types}) {{",
                "  %c0 = arith.constant 0 : index\n  %c1 = arith.constant 1 : index",
                f"  %half = arith.constant dense<0.5> : {ROW}",
                f"  %rate = arith.constant dense<0.01> : {WEIGHT}",
                *self.lines,
                f"  return {values} : {types}\n}}",
            ]
        )


def random_staged_program(pick):
    return _Writer(pick).program()


def check_staged_program(pick):
    """`pick` is a `random.Random`."""
    text = random_staged_program(pick)
    options = {"schedule": pick.choice(["1f1b", "gpipe", "interleaved"])}
    if pick.random() < 0.15:
        options["memory_limit"] = pick.choice([600, 2000])
    with warnings.catch_warnings(action="ignore", category=MeshWarning):
        tolerated = "(memory limit|runs in order)"
        if pick.random() < 0.2:
            partitioned = staged(text, tolerated, **options)
        else:
            partitioned = after(text, PartitionPass(**options), tolerated=tolerated)
    check(read_module(text), partitioned, "main")


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, end=" ", flush=True)
        check_staged_program(random.Random(seed))
