"""The kernels that a block becomes after fusion, and the work of each."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue

from mesh_dialect.analysis.calls import callee_of, callees_first, is_private
from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.flops import matrix_flops, vector_flops
from mesh_dialect.analysis.fusion import Fusion, Role
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.descriptions.movement import Gather, Scatter, Slice, Update
from mesh_dialect.ir.collectives import AllSliceOp
from mesh_dialect.ir.types import shape_of


@dataclass
class Kernel:
    matrix_flops: int = 0
    vector_flops: int = 0
    written: int = 0
    read: dict[SSAValue, int] = field(default_factory=dict)

    @property
    def bytes_moved(self) -> int:
        return self.written + sum(self.read.values())


class _Inlined(NamedTuple):
    vector_flops: int
    needed: list[int]
    """The bytes that it reads of each argument."""


class Kernels:
    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        self._callees: dict[FuncOp, _Inlined] = {}

    def of(self, block: Block) -> dict[Operation, Kernel]:
        """By the op that writes the kernel's results. Its callers time control flow themselves."""
        fusion, kept = self._fusion, _kept_arguments(block)
        kernels: dict[Operation, Kernel] = defaultdict(Kernel)
        # What it takes to compute a fused value again in each kernel that reads it.
        footprints: dict[SSAValue, int] = {}
        for op in block.ops:
            is_free, description = fusion.is_free(op), fusion.describe(op)
            results = sum(map(tensor_bytes, op.results))
            if not results:
                continue
            read = {
                value: min(footprints.get(value, tensor_bytes(value)), self._needed(op, index))
                for index, value in enumerate(op.operands)
            }
            if is_free:
                footprints.update(dict.fromkeys(op.results, min(results, sum(read.values()))))
            if (root := fusion.kernel_of(op)) is None:
                continue
            if root is op and fusion.only_points(op) and (is_free or op not in kernels):
                continue
            if is_free and not shape_of(op.results[0]) and fusion.only_points(root):
                continue  # An offset is no work.
            kernel = kernels[root]
            if isinstance(description, Update | Scatter):
                target = fusion.updated_operand(op)
                if target is not None and target not in kept:
                    read.pop(target)
                    results = max(map(tensor_bytes, read), default=results)
            for value, size in read.items():
                if not isinstance(value, OpResult) or fusion.kernel_of(value.op) is not root:
                    kernel.read[value] = min(kernel.read.get(value, 0) + size, tensor_bytes(value))
            kernel.matrix_flops += matrix_flops(op, description)
            kernel.vector_flops += self._vector_flops(op)
            kernel.written += 0 if is_free else results
        return kernels

    def _inlined(self, op: Operation) -> _Inlined | None:
        if (callee := callee_of(op)) is None or self._fusion.role(op) is not Role.INLINE:
            return None
        for function in callees_first(callee, self._callees):
            self._callees[function] = _Inlined(
                sum(map(self._vector_flops, function.body.ops)),
                [sum(self._needed(u.operation, u.index) for u in a.uses) for a in function.args],
            )
        return self._callees[callee]

    def _vector_flops(self, op: Operation) -> int:
        inlined = self._inlined(op)
        return inlined.vector_flops if inlined else vector_flops(op, self._fusion.describe(op))

    def _needed(self, op: Operation, index: int) -> int:
        """The bytes that `op` reads of an operand."""
        if inlined := self._inlined(op):
            return inlined.needed[index]
        picks = isinstance(self._fusion.describe(op), Slice | Gather) or isinstance(op, AllSliceOp)
        return tensor_bytes(op.results[0] if picks and not index else op.operands[index])


def _kept_arguments(block: Block) -> set[SSAValue]:
    """Those that the outside still holds, so that an update must copy them."""
    function = block.parent_op()
    if not isinstance(function, FuncOp) or is_private(function):
        return set()
    given_up = donated(function)
    return {argument for argument in block.args if argument.index not in given_up}
