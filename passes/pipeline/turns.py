"""Telling the solver when each step of a stage will run. Shardings do not change that order.

So it is read off a *skeleton*: the driver that the function would have if nothing were split.
"""

from collections import defaultdict
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.func import CallOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.pipeline_marks import Turn, mark_turn
from mesh_dialect.analysis.trips import trip_count
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.shard_op import unannotated
from mesh_dialect.ir.symbols import symbol_names, unused_name
from mesh_dialect.ir.transfer import TransferOp
from mesh_dialect.ir.types import shape_of
from mesh_dialect.passes.pipeline.loops import append_loop, builder_at, end_of
from mesh_dialect.passes.pipeline.outlining import private_function
from mesh_dialect.passes.pipeline.projection import Projection, step_of
from mesh_dialect.passes.pipeline.scheduling import tables_by_block
from mesh_dialect.passes.pipeline.stage_assignment import mark_call
from mesh_dialect.rules.local.scalars import INDEX, ScalarBuilder
from mesh_dialect.sharding.sharding import REPLICATED


class _Skeleton:
    def __init__(self, projection: Projection) -> None:
        self.block = Block()
        self.originals: dict[Block | Operation, Sequence[Operation]] = {}
        """The ops of the parts that each call, transfer and body of a loop stands for."""
        self._stages = projection.stages
        self._arrivals = {crossing.step + 1 for crossing in projection.crossings}
        self._location = projection.function.location
        self._values: dict[SSAValue, SSAValue] = {}
        blocks = [part.function.body.block for part in projection.parts]
        for block in blocks:
            self._add_arguments(block.args, self.block)
        self._add_steps(blocks, self.block)
        self.block.add_op(ReturnOp())

    def _add_arguments(self, arguments: Sequence[SSAValue], block: Block) -> None:
        for argument in arguments:
            self._values[argument] = block.insert_arg(argument.type, len(block.args))

    def _own(self, values: Sequence[SSAValue]) -> list[SSAValue]:
        return [self._values[unannotated(value)] for value in values]

    def _add_steps(self, blocks: Sequence[Block], target: Block) -> None:
        """`blocks` has one for each stage."""
        steps: dict[int, dict[Operation, int]] = defaultdict(dict)
        for stage, block in enumerate(blocks):
            for op in block.ops:
                if (step := step_of(op)) is not None:
                    steps[step][op] = stage
        build = builder_at(self._location, target)
        for step, ops in sorted(steps.items()):
            op, stage = next(iter(ops.items()))
            if not isinstance(op, CallOp):
                self._add_loop(build, list(ops))
            elif step in self._arrivals:
                self._add_transfer(build, steps[step - 1] | ops)
            elif step + 1 not in self._arrivals:
                call = build.add(CallOp(op.callee, self._own(op.operands), op.result_types))
                mark_call(call, self._stages.names[stage])
                self._values.update(zip(op.results, call.results, strict=True))
                self.originals[call] = [op]

    def _add_transfer(self, build: ScalarBuilder, ends: dict[Operation, int]) -> None:
        send, receive = ends
        source, target = (Placement(self._stages.names[n], REPLICATED) for n in ends.values())
        (value,) = self._own(send.operands)
        shape = tuple(size or 0 for size in shape_of(value))
        mesh = self._stages.meshes[target.mesh]
        transfer = build.add(TransferOp(value, shape, source, target, mesh))
        self._values[receive.results[0]] = transfer.result
        self.originals[transfer] = list(ends)

    def _add_loop(self, build: ScalarBuilder, loops: Sequence[Operation]) -> None:
        bodies = [loop.regions[0].block for loop in loops]
        body = Block(arg_types=[INDEX])
        for old in bodies:
            self._values[old.args[0]] = body.args[0]
            self._add_arguments(old.args[1:], body)
        self._add_steps(bodies, body)
        body.add_op(scf.YieldOp(*self._own([v for old in bodies for v in end_of(old).operands])))
        initial = [v for loop in loops if isinstance(loop, scf.ForOp) for v in loop.iter_args]
        new = append_loop(build, range(trip_count(loops[0]) or 0), self._own(initial), body)
        results = [result for loop in loops for result in loop.results]
        self._values.update(zip(results, new.results, strict=True))
        self.originals[body] = loops


def mark_turns(projection: Projection, schedule: str) -> None:
    """On the calls and loops of each part. The tasks must still stand beside the function."""
    root = projection.function
    skeleton = _Skeleton(projection)
    name = unused_name("skeleton", symbol_names(root.parent_op() or root))
    driver = private_function(name, skeleton.block, root.location)
    Rewriter.insert_op(driver, InsertPoint.before(root))
    for table in tables_by_block(driver, projection.stages, schedule):
        for number, phase in enumerate(table.phases()):
            for position, (op, start) in enumerate(phase.starts.items()):
                # A loop may have been built anew, but around the same body.
                key = op.body.block if isinstance(op, scf.ForOp) else op
                for original in skeleton.originals.get(key, ()):
                    mark_turn(original, Turn(number, start, position, phase.pace_of(op)))
    Rewriter.erase_op(driver)
