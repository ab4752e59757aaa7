"""Tiny programs of any form on 2 to 4 sub-meshes. `python small_staged_programs.py 2000` checks as many.

They nest loops and branches, share weights between stages, and pass values through unchanged.
`staged_programs.py` has larger ones, in the form of a training step.
"""

import random
import sys
import traceback
import warnings

import numpy as np

from mesh_dialect import MeshWarning, check, print_module, read_module
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.verifier import verify_module
from mesh_dialect.passes.registry import PASSES

T = "tensor<3x3xf32>"
SPLITS = "[[]]", "[[0]]", "[[], [0]]"
CALLEE = f"""func.func private @layer(%h: {T}, %w: {T}) -> {T} {{
  %0 = stablehlo.dot_general %h, %w, contracting_dims = [1] x [0] : ({T}, {T}) -> {T}
  %1 = math.tanh %0 : {T}
  return %1 : {T}
}}"""


class _Writer:
    """Each statement takes the values in scope, and returns the ones that it adds."""

    def __init__(self, pick):
        self.pick = pick
        self.stages = pick.choice([2, 2, 2, 3, 3, 4])
        self.lines = []
        self.weights = []
        self.counters = []
        self.branches = 0
        self.names = 0

    def chance(self, probability):
        return self.pick.random() < probability

    def name(self):
        self.names += 1
        return f"%v{self.names}"

    def op(self, text):
        name = self.name()
        self.lines.append(f"{name} = {text}")
        return name

    def recent(self, scope):
        return self.pick.choice(scope[-3:] if self.chance(0.6) else scope)

    def add(self, left, right):
        return self.op(f"arith.addf {left}, {right} : {T}")

    def dot(self, left, right, contracted=(1, 0)):
        dimensions = "[{}] x [{}]".format(*contracted)
        return self.op(
            f"stablehlo.dot_general {left}, {right}, contracting_dims = {dimensions} "
            f": ({T}, {T}) -> {T}"
        )

    def shard(self, value, stage, for_users=False):
        split = self.pick.choice(SPLITS)
        if for_users and self.chance(0.1):
            split = "[[]], partial = sum[0]"
        suffix = " annotate_for_users" * for_users
        return self.op(f"mesh.shard {value} to <@m{stage}, {split}>{suffix} : {T}")

    def number_in(self, value):
        return self.op(f"tensor.extract {value}[%c1, %c0] : {T}")

    def elementwise(self, scope):
        value = self.recent(scope)
        if self.chance(0.5):
            return [self.op(f"math.sin {value} : {T}")]
        return [self.add(value, self.recent(scope))]

    def layer(self, scope):
        operands = f"{self.recent(scope)}, {self.pick.choice(self.weights)}"
        return [self.op(f"func.call @layer({operands}) : ({T}, {T}) -> {T}")]

    def scalar(self, scope):
        if self.counters and self.chance(0.85):
            counter = self.counters[-1]
            for outer in self.counters[:-1] if self.chance(0.8) else ():
                counter = self.op(f"arith.addi {counter}, {outer} : index")
            count = self.op(f"arith.index_cast {counter} : index to i32")
            number = self.op(f"arith.sitofp {count} : i32 to f32")
        else:
            number = self.number_in(self.recent(scope))
        return [self.add(self.recent(scope), self.op(f"tensor.splat {number} : {T}"))]

    def annotation(self, scope):
        if self.branches:  # Annotations of several stages in a branch may be refused.
            return self.elementwise(scope)
        stage = self.pick.randrange(self.stages)
        if self.chance(0.7):
            return [self.shard(self.recent(scope), stage, for_users=True)]
        return [self.shard(*self.elementwise(scope), stage)]

    def gradients(self, scope):
        """A forward pass through some weights, of which one may come twice, and the way back."""
        weights = self.pick.sample(self.weights, 2)
        weights += [self.pick.choice(self.weights)] * self.chance(0.4)
        inputs = [self.scalar(scope)[0] if self.counters else self.recent(scope)]
        for weight in weights[:-1]:
            inputs.append(self.dot(inputs[-1], weight))
        back = self.op(f"math.sin {self.dot(inputs[-1], weights[-1])} : {T}")
        found = []
        for value, weight in zip(inputs[::-1], weights[::-1], strict=True):
            found.append(self.dot(value, back, (0, 0)))
            back = self.dot(back, weight, (1, 1))
        return found

    def _sum(self, carried, terms):
        total = self.pick.choice(terms)
        for _ in range(self.pick.choice([0, 1, 1, 2])):
            total = self.add(total, self.pick.choice(terms))
        if self.chance(0.15):
            total = self.op(f"arith.mulf {total}, %half : {T}")
        elif self.chance(0.15):
            total = self.op(f"stablehlo.transpose {total}, dims = [1, 0] : ({T}) -> {T}")
        return self.add(carried, total)

    def loop(self, scope):
        """A carried value is a sum, a state, or handed on: as it is, swapped, or from outside."""
        kinds = self.pick.choices(["sum", "state", "handed"], [6, 1, 2], k=self.pick.randint(1, 2))
        carried = [self.name() for _ in kinds]
        firsts = ["%zero" if self.chance(0.5) else self.recent(scope) for _ in kinds]
        start, step = ("%c1", "%c2") if self.chance(0.15) else ("%c0", "%c1")
        bound = self.op(f"arith.constant {self.pick.choice([0, 1, *[2, 3] * 5, 4])} : index")
        name, counter = self.name(), self.name()
        types = ", ".join([T] * len(kinds))
        initial = ", ".join(map("{} = {}".format, carried, firsts))
        self.lines.append(
            f"{name}:{len(kinds)} = scf.for {counter} = {start} to {bound} step {step} "
            f"iter_args({initial}) -> ({types}) {{"
        )
        self.counters.append(counter)
        read = [own for own, kind in zip(carried, kinds, strict=True) if kind != "sum"]
        made = self.block(scope + read, self.pick.randint(1, 2))
        yielded = []
        for own, kind in zip(carried, kinds, strict=True):
            if kind == "sum":
                yielded.append(self._sum(own, made))
            elif kind == "state":
                yielded.append(self.op(f"math.tanh {self.recent([own, *made])} : {T}"))
            else:
                yielded.append(self.pick.choice([own, *carried, self.recent(scope)]))
        self.counters.pop()
        self.lines.append(f"scf.yield {', '.join(yielded)} : {types}\n}}")
        return [f"{name}#{number}" for number in range(len(kinds))]

    def branch(self, scope):
        condition = "%flag"
        if self.chance(0.5):
            condition = self.op(
                f"arith.cmpf ogt, {self.number_in(self.recent(scope))}, %edge : f32"
            )
        name, count = self.name(), self.pick.randint(1, 3)
        types = ", ".join([T] * count)
        self.branches += 1
        for opening in (f"{name}:{count} = scf.if {condition} -> ({types}) {{", "} else {"):
            self.lines.append(opening)
            made = self.block(scope, 1) if self.chance(0.25) else []
            yielded = [self.recent(scope + made) for _ in range(count)]
            yielded = [self.elementwise([v])[0] if self.chance(0.4) else v for v in yielded]
            self.lines.append(f"scf.yield {', '.join(yielded)} : {types}")
        self.branches -= 1
        self.lines.append("}")
        return [f"{name}#{number}" for number in range(count)]

    def block(self, scope, statements):
        depth = len(self.counters) + self.branches
        odds = {
            self.elementwise: 1,
            self.layer: 2,
            self.scalar: 1,
            self.annotation: 2,
            self.gradients: 8 if self.counters else 1,
            self.loop: [12, 6, 1, 0][depth],
            self.branch: [2, 1, 1, 0][depth],
        }
        made = []
        for statement in self.pick.choices(list(odds), list(odds.values()), k=statements):
            made += statement(scope + made)
        return made

    def meshes(self):
        overlaps = self.chance(0.15)
        for stage in range(self.stages):
            devices = range(4) if overlaps else range(2 * stage, 2 * stage + 2)
            ids = self.pick.sample(devices, self.pick.choice([1, 1, 2]))
            listed = ", ".join(map(str, ids))
            yield f"mesh.mesh @m{stage}(shape = {len(ids)}) {{device_ids = array<i64: {listed}>}}"

    def program(self):
        arguments = ["%x", "%y", *(f"%w{stage}" for stage in range(self.stages))]
        self.weights = [self.shard(f"%w{s}", s, self.chance(0.1)) for s in range(self.stages)]
        scope = [*self.weights, "%y", self.shard("%x", 0) if self.chance(0.7) else "%x"]
        made = self.block(scope, self.pick.randint(1, 2))
        passed = self.pick.choices([*scope, *made, "%zero", "%w0"], k=self.pick.randint(0, 2))
        results = made[-2:] + passed
        self.pick.shuffle(results)
        if self.chance(0.3):
            results[-1] = self.shard(results[-1], self.pick.randrange(self.stages), for_users=True)
        types = ", ".join([T] * len(results))
        signature = ", ".join(f"{name}: {T}" for name in arguments)
        return "\n".join(
            [
                *self.meshes(),
                CALLEE,
                f"func.func @main({signature}, %flag: i1) -> ({types}) {{",
                *(f"%c{n} = arith.constant {n} : index" for n in range(3)),
                "%edge = arith.constant 0.123 : f32",
                f"%zero = arith.constant dense<0.0> : {T}",
                f"%half = arith.constant dense<0.5> : {T}",
                *self.lines,
                f"return {', '.join(results)} : {types}\n}}",
            ]
        )


def small_staged_program(pick):
    """`pick` is a `random.Random`."""
    return _Writer(pick).program()


def _steps(pick):
    """Passes with their options. Each after the first reads the text that the one before prints."""
    options = {"schedule": pick.choice(["1f1b", "gpipe", "interleaved"])}
    ways = [
        [("mesh-partition", options)],
        [("sharding-propagation", options), ("mesh-spmdization", options)],
        [
            ("mesh-assign-stages", options),
            ("mesh-insert-reshards", options),
            ("mesh-localize", {"schedule": "none"}),
            ("mesh-schedule-stages", options),
        ],
    ]
    return pick.choices(ways, [8, 1, 1])[0]


def check_small_staged_program(seed):
    pick = random.Random(seed)
    text = small_staged_program(pick)
    ctx = make_context()
    original = read_module(text, ctx=ctx)
    module = original.clone()
    with warnings.catch_warnings(action="error", category=MeshWarning):
        warnings.filterwarnings("ignore", ".*(runs in order|on one mesh, since)", MeshWarning)
        for number, (name, options) in enumerate(_steps(pick)):
            if number:
                module = read_module(print_module(module), ctx=ctx)
            PASSES[name]()(**options).apply_in_place(ctx, module)
            verify_module(module)
    check(original, module, "main", inputs_for(seed, original))


def inputs_for(seed, module):
    """Small weights, so that a loop with feedback does not blow up a reordered sum's rounding."""
    *tensors, _ = module.body.block.last_op.args
    numbers = np.random.default_rng(seed)
    return [*(numbers.uniform(-0.6, 0.6, (3, 3)).astype("f") for _ in tensors), seed % 2 == 0]


if __name__ == "__main__":
    failed = []
    seeds = range(*map(int, sys.argv[1:]))
    for seed in seeds:
        try:
            check_small_staged_program(seed)
        except Exception:
            failed.append(seed)
            print(f"seed {seed}:", traceback.format_exc(limit=-2), flush=True)
    print(f"{len(failed)} of {len(seeds)} programs failed: {failed}")
    sys.exit(bool(failed))
