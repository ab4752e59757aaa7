"""Joining the solved parts of a function again, in the order of their steps."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.func import CallOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from mesh_dialect.analysis.pipeline_marks import TURN
from mesh_dialect.analysis.trips import trip_count
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.cause import Cause, place_of
from mesh_dialect.ir.shard_op import ReshardOp, ShardingOp, ShardOp
from mesh_dialect.ir.shardings import (
    Entry,
    defined_by,
    placements_in,
    read_entry,
    write_entry,
    write_shardings,
)
from mesh_dialect.ir.tasks import STAGE, STAGES
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.pipeline.loops import append_loop, builder_at, end_of
from mesh_dialect.passes.pipeline.projection import (
    NO_INLINE,
    STEP,
    Crossing,
    Part,
    Projection,
    step_of,
)
from mesh_dialect.passes.pipeline.stage_assignment import mark_call
from mesh_dialect.rules.local.scalars import INDEX


class _Merger:
    def __init__(self, projection: Projection, parts: Sequence[Part]) -> None:
        self.root = projection.function
        self.parts = parts
        self.crossings = {crossing.step: crossing for crossing in projection.crossings}
        self.entries = [entry for part in parts if (entry := read_entry(part.function))]
        """None are there after `sharding-propagation`, which leaves annotations."""
        self.placements: dict[SSAValue, Placement] = {}
        for part in parts if self.entries else ():
            self.placements.update(placements_in(part.function))
        self._sent: dict[int, SSAValue] = {}
        self._arrivals: set[object] = set()
        self._stand_ins: set[SSAValue] = {
            argument for part in parts for argument in part.function.args[len(part.arguments) :]
        }
        """The arguments that are there only for the solver."""

    def merge(self) -> None:
        root = self.root
        old = self.root.body.block
        block = Block(arg_types=old.arg_types)
        results = {}
        for new, argument in zip(block.args, old.args, strict=True):
            new.name_hint = argument.name_hint
            new.location = argument.location
        for part in self.parts:
            for position, argument in zip(part.arguments, part.function.args, strict=False):
                self._rename(argument, block.args[position])
        self._merge_blocks([part.function.body.block for part in self.parts], block)
        for part in self.parts:
            end = end_of(part.function.body.block)
            results.update(zip(part.results, end.operands, strict=True))
            end.operands = []
        builder_at(end_of(old).location, block).add(ReturnOp(*map(results.get, sorted(results))))  # pyright: ignore[reportArgumentType]
        root.body.detach_block(old)
        root.body.add_block(block)
        del root.attributes[STAGES], root.attributes[STAGE]
        if self.entries:
            self._write_shardings(root)
            meshes = (name for entry in self.entries for name in entry.meshes)
            notes = (note for entry in self.entries for note in entry.fallbacks)
            write_entry(root, Entry(tuple(meshes), tuple(notes)))

    def _rename(self, old: SSAValue, new: SSAValue) -> None:
        old.replace_all_uses_with(new)
        if old in self.placements:
            self.placements[new] = self.placements[old]

    def _write_shardings(self, op: Operation) -> None:
        write_shardings(op, [self.placements.get(value) for value in defined_by(op)])

    def _merge_blocks(self, blocks: Sequence[Block], target: Block) -> None:
        """Annotations and reshards go along with the step that follows them."""
        steps: dict[int, list[tuple[int, list[Operation]]]] = {}
        trailing: list[Operation] = []
        for part, block in enumerate(blocks):
            ops: list[Operation] = []
            for op in block.ops:
                if (step := step_of(op)) is not None:
                    steps.setdefault(step, []).append((part, [*ops, op]))
                    ops = []
                elif isinstance(op, ShardingOp) and op.src in self._stand_ins:
                    self._stand_ins.add(op.result)
                elif isinstance(op, ShardingOp):
                    ops.append(op)
            trailing += ops
        for step, own in sorted(steps.items()):
            for _, ops in own:
                _move(ops[:-1], target)
            part, (*_, op) = own[0]
            if isinstance(op, CallOp):
                self._add_call(step, op, part, target)
            else:
                self._add_loop([ops[-1] for _, ops in own], target)
        _move(trailing, target)

    def _add_call(self, step: int, call: CallOp, part: int, target: Block) -> None:
        if step in self.crossings:
            value = call.operands[0]
            call.operands = []
            # The transfer itself can deliver any sharding.
            while isinstance(op := value.owner, ReshardOp) and value.first_use is None:
                if op in self._arrivals:
                    break
                value = op.src
                Rewriter.erase_op(op)
            self._sent[step] = value
        elif crossing := self.crossings.get(step - 1):
            self._receive(crossing, call, target)
        else:
            del call.attributes[STEP], call.attributes[NO_INLINE], call.attributes[TURN]
            if self.entries:
                mark_call(call, self.entries[part].meshes[0])
            _move([call], target)

    def _receive(self, crossing: Crossing, call: CallOp, target: Block) -> None:
        value = self._sent[crossing.step]
        received = call.results[0]
        if self.entries:
            ends = (self.placements[value], self.placements[received])
            place = place_of(call)
            reader = "the annotation" if isinstance(crossing.reader.op, ShardOp) else "the op"
            cause = Cause(
                place, shape_of(value), *ends, f"{reader} at {place} is on @{ends[1].mesh}"
            )
            value = builder_at(cause.location(), target).value(ReshardOp(value, ends[1]))
            value.name_hint = received.name_hint
            self.placements[value] = ends[1]
            self._arrivals.add(value.owner)
        received.replace_all_uses_with(value)

    def _add_loop(self, loops: list[Operation], target: Block) -> None:
        bodies = [loop.regions[0].block for loop in loops]
        body = Block(arg_types=[INDEX])
        for old in bodies:
            self._rename(old.args[0], body.args[0])
            for argument in old.args[1:]:
                self._rename(argument, new := body.insert_arg(argument.type, len(body.args)))
                new.name_hint = argument.name_hint
        self._merge_blocks(bodies, body)
        yielded = [value for old in bodies for value in end_of(old).operands]
        builder_at(loops[0].location, body).add(scf.YieldOp(*yielded))
        initial = [v for loop in loops if isinstance(loop, scf.ForOp) for v in loop.iter_args]
        trips = range(trip_count(loops[0]) or 0)
        merged = append_loop(builder_at(loops[0].location, target), trips, initial, body)
        results = (result for loop in loops for result in loop.results)
        for old, new in zip(results, merged.results, strict=True):
            self._rename(old, new)
        for op in (*loops, *map(end_of, bodies)):
            op.operands = []
        if self.entries:
            self._write_shardings(merged)


def _move(ops: Sequence[Operation], target: Block) -> None:
    for op in ops:
        op.detach()
        target.add_op(op)


def merge_parts(projection: Projection, parts: Sequence[Part]) -> None:
    """The function gets a new body, in which a value crosses by an annotation or a reshard."""
    _Merger(projection, parts).merge()
