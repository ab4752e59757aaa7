"""Random per-device programs with many small collectives: python collective_programs.py SEEDS"""

import math
import random
import sys

from partitioning import after, tensor

from mesh_dialect import Machine, SchedulePass, check, read_module
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.machine.network import Level

MESH = 2, 3
SHAPES = [], [6], [6, 6], [6, 6], [6, 12], [2, 6, 6]


def slow_links(overlap):
    """A collective's latency is that of about ten small kernels."""
    rates = (("f32", 2e3),)
    return Machine("slow", 10**9, 2e3, rates, 1e6, (Level(1e3, 2),), 0.1, overlap=overlap)


class _Writer:
    def __init__(self, pick):
        self.pick = pick
        self.element = pick.choice(["i32", "f32"])
        self.count = 0
        self.functions = []
        self.kinds = pick.sample(
            ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "shift"], 2
        )

    def type(self, shape):
        return tensor(shape, self.element)

    def name(self):
        self.count += 1
        return f"%v{self.count}"

    def collective(self, value, shape):
        pick = self.pick
        kind = pick.choice(self.kinds) if shape else "all_reduce"
        axes = pick.choice([[0], [0], [1], [1, 0]])
        devices = math.prod(MESH[axis] for axis in axes)
        cut, joined = (pick.randrange(len(shape) or 1) for _ in range(2))
        new = list(shape)
        if kind in ("reduce_scatter", "all_to_all"):
            if shape[cut] % devices:
                return None
            new[cut] //= devices
        if kind in ("all_gather", "all_to_all"):
            new[joined] *= devices
        reduction = f"reduction = <{pick.choice(['sum', 'sum', 'max'])}>"
        fields = {
            "all_reduce": reduction,
            "all_gather": f"gather_axis = {joined}",
            "reduce_scatter": f"{reduction} scatter_axis = {cut}",
            "all_to_all": f"split_axis = {cut} concat_axis = {joined}",
            "shift": f"shift_axis = {axes[0]} offset = {pick.choice([1, 1, -1])} rotate",
        }
        types = f"{self.type(shape)} -> {self.type(new)}"
        line = f"mesh.{kind} {value} on @m mesh_axes = {axes} {fields[kind]} : {types}"
        return (line, new) if math.prod(new) < 2000 else None

    def kernel(self, value, shape, values):
        own = self.type(shape)
        other = self.pick.choice([name for name, like in values if like == shape])
        if shape == [6, 6] and self.pick.random() < 0.7:
            types = f"({own}, {own}) -> {own}"
            return f"stablehlo.dot_general {value}, {other}, contracting_dims = [1] x [0] : {types}"
        return f"stablehlo.{self.pick.choice(['add', 'maximum'])} {value}, {other} : {own}"

    def loop(self, value, shape, values, depth):
        carried, counter, own = self.name(), self.name(), self.type(shape)
        lines, inner = self.block([*values, (carried, shape)], 5, depth + 1)
        last = [name for name, like in inner if like == shape][-1]
        head = f"scf.for {counter} = %c0 to %c2 step %c1 iter_args({carried} = {value}) -> {own}"
        return f"{head} {{\n{lines}\nscf.yield {last} : {own}\n}}"

    def call(self, value, shape):
        own = self.type(shape)
        lines, inner = self.block([("%x", shape)], 5, 2)
        last = [name for name, like in inner if like == shape][-1]
        name = f"@f{len(self.functions)}"
        head = f"func.func private {name}(%x: {own}) -> {own}"
        self.functions.append(f"{head} {{\n{lines}\nreturn {last} : {own}\n}}")
        return f"func.call {name}({value}) : ({own}) -> {own}"

    def block(self, values, length, depth=0):
        values = list(values)
        lines = []
        for _ in range(length):
            value, shape = self.pick.choice(values[-8:])
            draw = self.pick.random()
            if draw < 0.5 and (made := self.collective(value, shape)):
                line, shape = made
            elif draw < 0.88 or depth > 1:
                line = self.kernel(value, shape, values)
            elif draw < 0.93:
                line = self.loop(value, shape, values, depth)
            elif draw < 0.98:
                line = self.call(value, shape)
            else:
                lines.append('cf.assert %true, "holds"')
                continue
            values.append((self.name(), shape))
            lines.append(f"{values[-1][0]} = {line}")
        return "\n".join(lines), values

    def program(self):
        arguments = [(self.name(), self.pick.choice(SHAPES)) for _ in range(6)]
        lines, values = self.block(arguments, self.pick.randint(6, 24))
        results = [each for each in values[6:] if lines.count(each[0]) == 1] or values[-1:]
        types = ", ".join(self.type(shape) for _, shape in results)
        signature = ", ".join(f"{name}: {self.type(shape)}" for name, shape in arguments)
        constants = "".join(f"%c{n} = arith.constant {n} : index\n" for n in range(3))
        return f"""mesh.mesh @m(shape = {MESH[0]}x{MESH[1]})
        {" ".join(self.functions)}
        func.func @main({signature}) -> ({types}) {{
          {constants} %true = arith.constant true
          {lines}
          return {", ".join(name for name, _ in results)} : {types}
        }}"""


def program(seed):
    return _Writer(random.Random(seed)).program()


def check_schedule(seed):
    """The values stay, the step gets no slower, and the limit holds. Gives both summaries."""
    pick = random.Random(seed)
    text = program(seed)
    machine = slow_links(pick.choice([0, 0.8, 1]))
    original = read_module(text)
    before = summarize(original, "main", machine)
    limit = int(before.peak_bytes * pick.choice([0.5, 1, 1.1, 10])) + 1
    scheduled = after(text, SchedulePass(machine=machine, memory_limit=limit))
    check(original, scheduled, "main")
    now = summarize(scheduled, "main", machine)
    assert now.step_seconds <= before.step_seconds * (1 + 1e-9)
    assert now.peak_bytes <= max(limit, before.peak_bytes)
    assert now.bytes_sent == before.bytes_sent
    return before, now


if __name__ == "__main__":
    failed = joined = faster = 0
    for seed in range(int(sys.argv[1])):
        try:
            before, now = check_schedule(seed)
            joined += now.collectives < before.collectives
            faster += now.step_seconds < before.step_seconds
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r:.300}", flush=True)
    print(f"{failed} failed; {faster} got faster, {joined} with fewer collectives")
    sys.exit(failed > 0)
