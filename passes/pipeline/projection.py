"""Each stage's part of a function, as an annotated function on one mesh that the solver can take.

It calls the stage's tasks inside the original loops, so that the solver knows what is repeated. A
value leaves or arrives through a call of a stub. Calls and loops are numbered across all stages.
"""

from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import (
    UNKNOWN_LOC,
    ArrayAttr,
    DictionaryAttr,
    IntegerAttr,
    LocationAttr,
    UnitAttr,
    i64,
)
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.analysis.donation import ALIASED, donated
from mesh_dialect.analysis.pipeline_marks import mark_given_up, mark_stage
from mesh_dialect.diagnostics import MeshError, position_in
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.spec_limits import read_spec_limits, write_spec_limits
from mesh_dialect.ir.symbols import unused_name
from mesh_dialect.ir.types import is_dynamic, is_tensor
from mesh_dialect.passes.pipeline.layout import block_of
from mesh_dialect.passes.pipeline.loops import append_loop, builder_at, carries_of, end_of
from mesh_dialect.passes.pipeline.outlining import annotated_like, task_of
from mesh_dialect.passes.pipeline.stage_assignment import StageAssignment
from mesh_dialect.rules.local.scalars import INDEX

STEP = "mesh.step"
NO_INLINE = "no_inline"


def step_of(op: Operation) -> int | None:
    number = op.attributes.get(STEP)
    return number.value.data if isinstance(number, IntegerAttr) else None


class Reader(NamedTuple):
    op: Operation
    location: LocationAttr
    """For a call, that of the op in its task."""


def _reader(op: Operation) -> Reader:
    return Reader(op, op.location)


@dataclass(eq=False)
class Crossing:
    """The call numbered `step` sends a value, and the next one receives it."""

    step: int
    value: SSAValue
    sender: int
    receiver: int
    reader: Reader
    """The first that needs it. If that is an annotation, it says how the value is to arrive."""
    stubs: tuple[str, str]


@dataclass(eq=False)
class Part:
    stage: int
    function: FuncOp
    tasks: list[FuncOp] = field(default_factory=list)
    arguments: list[int] = field(default_factory=list)
    """The positions of its first arguments among the original's. The others feed stubs."""
    results: list[int] = field(default_factory=list)


class Projection:
    def __init__(self, assignment: StageAssignment, taken_names: set[str]) -> None:
        self.assignment = assignment
        self.function = assignment.function
        self.stages = assignment.stages
        self.crossings: list[Crossing] = []
        self.steps: dict[CallOp, int] = {}
        """The number of each call of a task."""
        name = self.function.sym_name.data
        self.parts = [Part(stage, FuncOp(name, ((), ()))) for stage in range(len(self.stages))]
        self._taken = taken_names
        self._numbers = count()
        self._values: dict[tuple[SSAValue, int], SSAValue] = {}
        top = self.function.body.block
        self._blocks = {top: [part.function.body.block for part in self.parts]}
        self._add_arguments()
        self._add_steps(top)
        self._add_results()

    def _stub_name(self, end: str) -> str:
        name = f"{self.function.sym_name.data}_{end}_{len(self.crossings)}"
        name = unused_name(name, self._taken)
        self._taken.add(name)
        return name

    def _add_arguments(self) -> None:
        for argument in self.function.args:
            home = self.assignment.stage_of.get(argument)
            for part in self.parts if home is None else [self.parts[home]]:
                block = part.function.body.block
                own = block.insert_arg(argument.type, len(block.args))
                own.name_hint = argument.name_hint
                part.arguments.append(argument.index)
                self._values[argument, part.stage] = own
            # It says how the argument arrives, even if nothing reads it.
            for op in (use.operation for use in argument.uses):
                if isinstance(op, ShardOp) and not op.for_users:
                    self._on(self.assignment.stage_of[op.result], op.result, _reader(op))

    def _add_results(self) -> None:
        function = self.function
        end = end_of(function.body.block)
        returned: list[list[SSAValue]] = [[] for _ in self.parts]
        for position, value in enumerate(end.operands):
            stage = self.assignment.stage_of.get(value, 0)
            self.parts[stage].results.append(position)
            returned[stage].append(self._on(stage, value, _reader(end)))
        pairs = donated(function)
        for part, values in zip(self.parts, returned, strict=True):
            builder_at(end.location, part.function.body.block).add(ReturnOp(*values))
            part.function.location = function.location
            part.function.update_function_type()
            numbers = {position: n for n, position in enumerate(part.results)}
            attributes = [DictionaryAttr({})] * len(part.function.args)
            for i, position in enumerate(part.arguments):
                if (number := numbers.get(pairs.get(position, -1))) is not None:
                    attributes[i] = DictionaryAttr({ALIASED: IntegerAttr(number, i64)})
            part.function.arg_attrs = ArrayAttr(attributes)
            mark_stage(part.function, len(part.arguments))
            mark_given_up(
                part.function, [i for i, old in enumerate(part.arguments) if old in pairs]
            )
            self._hand_on_spec_limits(part)

    def _hand_on_spec_limits(self, part: Part) -> None:
        function = self.function
        limits = read_spec_limits(function)
        originals = dict(enumerate(part.arguments))
        for number, position in enumerate(part.results, len(part.function.args)):
            originals[number] = len(function.args) + position
        own = {number: limits[old] for number, old in originals.items() if old in limits}
        if own:
            write_spec_limits(part.function, own)

    def _call(self, block: Block, call: CallOp, location: LocationAttr) -> int:
        number = next(self._numbers)
        call.attributes.update({STEP: IntegerAttr(number, i64), NO_INLINE: UnitAttr()})
        builder_at(location, block).add(call)
        return number

    def _on(self, stage: int, value: SSAValue, reader: Reader) -> SSAValue:
        """It crosses in the block that defines it, so once for all trips of an inner loop."""
        if (value, stage) not in self._values:
            home = self.assignment.stage_of[value]
            if home != stage:
                own = self._cross(value, home, stage, reader)
            else:
                op = value.owner
                assert isinstance(op, ShardOp)
                annotation = annotated_like(op, self._on(stage, op.src, _reader(op)), op.for_users)
                self._blocks[block_of(value)][stage].add_op(annotation)
                own = annotation.result
            self._values[value, stage] = own
        return self._values[value, stage]

    def _cross(self, value: SSAValue, sender: int, receiver: int, reader: Reader) -> SSAValue:
        if not is_tensor(value) or is_dynamic([value]):
            move = f"from @{self.stages.names[sender]} to @{self.stages.names[receiver]}"
            cause = "only a tensor of static shape can"
            raise MeshError(f"a {value.type} must move {move} here, but {cause}", reader.op)
        blocks = self._blocks[block_of(value)]
        sent = self._on(sender, value, reader)
        stubs = self._stub_name("send"), self._stub_name("receive")
        step = self._call(blocks[sender], CallOp(stubs[0], [sent], []), reader.location)
        entry = self.parts[receiver].function.body.block
        source = entry.insert_arg(value.type, len(entry.args))
        call = CallOp(stubs[1], [source], [value.type])
        self._call(blocks[receiver], call, reader.location)
        self.crossings.append(Crossing(step, value, sender, receiver, reader, stubs))
        call.results[0].name_hint = value.name_hint
        return call.results[0]

    def _add_steps(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, CallOp):
                self._add_task(op, block)
            elif isinstance(op, scf.ForOp):
                self._add_loop(op, block)

    def _add_task(self, old: CallOp, block: Block) -> None:
        task = task_of(old)
        stage = self.assignment.stage_of[old]
        operands = []
        for value, argument in zip(old.operands, task.args, strict=True):
            location = argument.location if position_in(argument.location) else old.location
            operands.append(self._on(stage, value, Reader(old, location)))
            argument.location = UNKNOWN_LOC
        self.parts[stage].tasks.append(task)
        call = CallOp(old.callee, operands, old.result_types)
        self.steps[old] = self._call(self._blocks[block][stage], call, old.location)
        for value, own in zip(old.results, call.results, strict=True):
            own.name_hint = value.name_hint
            self._values[value, stage] = own

    def _add_loop(self, loop: scf.ForOp, block: Block) -> None:
        old = loop.body.block
        bodies = self._blocks[old] = [Block(arg_types=[INDEX]) for _ in self.parts]
        stage_of = self.assignment.stage_of
        carries = [
            [carry for carry in carries_of(loop) if stage_of[carry.argument] == stage]
            for stage in range(len(bodies))
        ]
        reader = _reader(loop)
        initial = [[self._on(s, c.initial, reader) for c in own] for s, own in enumerate(carries)]
        for stage, body in enumerate(bodies):
            self._values[old.args[0], stage] = body.args[0]
            for carry in carries[stage]:
                own = body.insert_arg(carry.argument.type, len(body.args))
                own.name_hint = carry.argument.name_hint
                self._values[carry.argument, stage] = own
        self._add_steps(old)
        yielded = [[self._on(s, c.yielded, reader) for c in own] for s, own in enumerate(carries)]
        number = IntegerAttr(next(self._numbers), i64)
        for stage, body in enumerate(bodies):
            builder_at(loop.location, body).add(scf.YieldOp(*yielded[stage]))
            build = builder_at(loop.location, self._blocks[block][stage])
            new = append_loop(build, range(self.assignment.trips[loop]), initial[stage], body)
            new.attributes[STEP] = number
            for carry, own in zip(carries[stage], new.results, strict=True):
                self._values[carry.result, stage] = own
