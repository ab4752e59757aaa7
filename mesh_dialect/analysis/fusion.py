"""Which tensors a fusing compiler such as XLA never writes to memory.

A chain of elementwise ops and index maps runs inside the kernel that reads it. The answers hold for
global IR, where annotations are looked through, and for per-device IR.
"""

import re
from collections.abc import Callable, Container, Sequence
from enum import Enum
from math import prod

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.traits import IsTerminator, is_side_effect_free

from mesh_dialect.analysis.calls import callee_of, callees_first
from mesh_dialect.analysis.flops import is_expensive, matrix_flops
from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.analysis.trips import unchanged_carry
from mesh_dialect.descriptions.arithmetic import ArgMax, Contraction, LoopNest, Reduce, Window
from mesh_dialect.descriptions.base import Description
from mesh_dialect.descriptions.control import is_control_flow, is_loop, links_of
from mesh_dialect.descriptions.elementwise.description import Elementwise
from mesh_dialect.descriptions.movement import (
    Broadcast,
    Concat,
    Gather,
    Movement,
    Reshape,
    Scatter,
    Slice,
    Tile,
    Transpose,
    Update,
)
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.dialects.forms import SELF_CONTAINED, ByForm, form_of
from mesh_dialect.dialects.shortcuts import ops_of, users_of
from mesh_dialect.ir.collectives import (
    AllSliceOp,
    PureCollectiveOp,
)
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.types import is_tensor, known_product, shape_of

_VECTOR_ELEMENTS = 32
"""Joining rows from narrower pieces would keep the readers' loops from being vectorized."""
_LONGEST_TRACED = 64
_LONGEST_UNROLLED = 16
"""A reduction over at most so many elements counts as elementwise."""


class Role(Enum):
    VIEW = "its result is its operand's buffer"
    INLINE = "it computes each element where that is needed, from operands that may be fused"
    ROOT = "it writes its results, from operands that may be fused"
    OPAQUE = "its operands and results are all in memory"


def _updated(op: Operation, description: Description | None) -> SSAValue | None:
    match description.inner if isinstance(description, Window) else description:
        case Update(into=into):
            return op.operands[into]
        case Scatter() if len(op.results) == 1:
            return op.operands[0]
        case Contraction() | LoopNest() if len(op.results) == 1 and op.regions:
            return op.operands[-1]  # The destination of a structured op.
    return None


def updated_operand(op: Operation) -> SSAValue | None:
    """The operand in whose buffer `op` leaves its result, unless something reads it later."""
    return _updated(op, describe(op))


def forwarded(op: Operation) -> dict[SSAValue, SSAValue]:
    """The results that are an operand's buffer: a barrier's, and what a loop leaves unchanged."""
    links = links_of(op) or ()
    if not is_loop(op):
        return {} if op.regions or not links else dict(zip(op.results, op.operands, strict=True))
    ends = ((link.targets[-1], unchanged_carry(link.targets[0])) for link in links)
    return {result: start for result, start in ends if start and result.owner is op}


def _role(op: Operation, description: Description | None) -> Role:
    match description:
        case Reshape():
            return Role.VIEW
        case Update() | Scatter() | ArgMax():
            return Role.ROOT
        case Concat(dimension=dimension) if dimension == len(shape_of(op.results[0])) - 1 > 0:
            narrowest = min(shape_of(value)[-1] or 1 for value in op.operands)
            return Role.INLINE if narrowest >= _VECTOR_ELEMENTS else Role.ROOT
        case Elementwise() | Movement() | Broadcast() | Transpose() | Tile() | Gather():
            return Role.INLINE
        case Reduce(dimensions=dimensions):
            shape = shape_of(op.operands[0])
            is_short = known_product(shape[d] for d in dimensions) <= _LONGEST_UNROLLED
            return Role.INLINE if is_short else Role.ROOT
        case LoopNest(nest=nest, extents=extents) if not matrix_flops(op, description):
            loops = zip(extents, nest.iterators, strict=True)
            depth = prod(size or 1 for size, kind in loops if kind != "parallel")
            return Role.INLINE if depth <= _LONGEST_UNROLLED else Role.ROOT
        case None if isinstance(op, ShardOp):
            return Role.VIEW
        case None if isinstance(op, AllSliceOp) or _is_generated(op):
            return Role.INLINE
    return Role.OPAQUE


def _is_matrix(dot: Contraction, operand: int) -> bool:
    """Whether it reads as (batch, rows, columns). Only without a batch may it be transposed."""
    shared = set(sum(dot.operands[0], ())) & set(sum(dot.operands[1], ()))
    factors = sum(dot.operands[operand], ())
    kinds = "".join("s" if f in dot.summed else "b" if f in shared else "f" for f in factors)
    return re.fullmatch(("b*f*s*|s*f*", "b*s*f*|f*s*")[operand], kinds) is not None


def _is_generated(op: Operation) -> bool:
    """A constant, an iota or an empty tensor."""
    has_inputs = op.regions or any(map(is_tensor, op.operands))
    return bool(op.results) and not has_inputs and is_side_effect_free(op)


_SEVERAL: Operation | None = None
"""The kernel of a value that more than one computes."""


def collective_scratch(name: str, dimension: int, operand_bytes: int, result_bytes: int) -> int:
    """A library gathers and scatters along dimension 0 only, so other data is copied for it."""
    if name == "all_to_all" or (name == "reduce_scatter" and dimension):
        return operand_bytes
    # A gather is done with its operand by the time that it copies its result.
    return max(result_bytes - operand_bytes, 0) if name == "all_gather" and dimension else 0


class Fusion:
    """Examines each block once, when first asked. Make a new one after the IR changes."""

    def __init__(self) -> None:
        self.descriptions: dict[Operation, Description | None] = {}
        self._roles: dict[Operation, Role] = {}
        self._kernels: dict[Operation, Operation | None] = {}
        """For each fused op, the one that runs it."""
        self._by_form: ByForm[tuple[Description | None, Role]] = ByForm()
        self._blocks: set[Block] = set()
        self._inline: dict[FuncOp, bool] = {}
        self._pointing: set[FuncOp] = set()

    def role(self, op: Operation) -> Role:
        if (role := self._roles.get(op)) is None:
            form = form_of(op) if op.name.startswith(SELF_CONTAINED) and not op.regions else None
            if (known := self._by_form.get(form)) is None:
                description, callee = describe(op), callee_of(op)
                is_inline = callee is not None and self._is_inline(callee)
                known = description, Role.INLINE if is_inline else _role(op, description)
                if form is not None:
                    self._by_form.add(form, op, known)
            self.descriptions[op], role = known
            self._roles[op] = role
        return role

    def is_fused(self, value: SSAValue) -> bool:
        """Whether `value` needs no buffer of its own. An annotation answers as its operand does."""
        while type(value.owner) is ShardOp:
            value = value.owner.src
        return isinstance(value, OpResult) and self.is_free(value.op)

    def is_free(self, op: Operation) -> bool:
        """Whether `op` is a view or part of its readers' kernels, and so writes nothing."""
        if op in self._kernels:
            return True
        if op.parent is not None and op.parent not in self._blocks:
            self._examine(op.parent)
        return op in self._kernels or self.role(op) is Role.VIEW

    def only_points(self, op: Operation) -> bool:
        """Whether its result is adjacent elements of an operand, such as one layer of a stack."""
        if self.role(op) is Role.INLINE and (callee := callee_of(op)):
            return callee in self._pointing
        if not isinstance(piece := self.describe(op), Slice):
            return self.role(op) is Role.VIEW
        rows = zip(piece.ranges, shape_of(op.operands[0]), strict=True)
        is_whole = [taken.size in (-1, size) for taken, size in rows]
        return all(is_whole[1:]) and all(taken.stride == 1 for taken in piece.ranges)

    def kernel_of(self, op: Operation) -> Operation | None:
        """The op whose kernel runs `op`, which may be itself. None if several kernels do."""
        return self._kernels.get(op, op) if self.is_free(op) else op

    def describe(self, op: Operation) -> Description | None:
        self.role(op)
        return self.descriptions[op]

    def updated_operand(self, op: Operation) -> SSAValue | None:
        return _updated(op, self.describe(op))

    def can_overwrite(self, op: Operation, buffers: Container[SSAValue]) -> bool:
        """Whether `op` updates one of `buffers`, or reads each element just where it writes."""
        target = self.updated_operand(op)
        stack, seen = [target] if target else list(self._aligned_operands(op)), set()
        while stack and len(seen) < _LONGEST_TRACED:
            if (value := stack.pop()) in buffers:
                return True
            if value not in seen and isinstance(value, OpResult) and self.is_free(value.op):
                seen.add(value)
                stack += self._aligned_operands(value.op)
        return False

    def _aligned_operands(self, op: Operation) -> Sequence[SSAValue]:
        role, description = self.role(op), self.describe(op)
        is_map = role is Role.INLINE and isinstance(description, Elementwise | LoopNest | None)
        return op.operands if is_map or role is Role.VIEW else ()

    def rearranged_bytes(self, op: Operation, size_of: Callable[[SSAValue], int]) -> int:
        """The copies that `op` makes to have tensors in the form that its routine needs."""
        if isinstance(op, PureCollectiveOp):
            name, dimension = op.name.removeprefix("mesh."), op.cut_dimension or op.joined_dimension
            return collective_scratch(name, dimension or 0, size_of(op.input), size_of(op.result))
        match self.describe(op):
            case Contraction() as dot if not op.regions:
                return max(0 if _is_matrix(dot, i) else size_of(op.operands[i]) for i in (0, 1))
            case Window():
                return size_of(op.operands[0])
            case None if len(op.regions) == 2 and not is_control_flow(op) and op.operands:
                # A pool's gradient, which selects and scatters, has an index for each dimension.
                return size_of(op.operands[0]) * len(shape_of(op.operands[0]))
        return 0

    def _is_inline(self, entry: FuncOp) -> bool:
        """JAX wraps `where` and the like in functions, which XLA inlines before it fuses."""
        for function in callees_first(entry, self._inline):
            self._inline[function] = False  # Recursion ends here.
            blocks = function.body.blocks
            self._inline[function] = len(blocks) == 1 and all(
                op.has_trait(IsTerminator) or self.role(op) in (Role.VIEW, Role.INLINE)
                for op in blocks[0].ops
            )
            shaped = (op for op in function.walk() if any(map(shape_of, op.results)))
            if self._inline[function] and all(map(self.only_points, shaped)):
                self._pointing.add(function)
        return self._inline[entry]

    def _examine(self, block: Block) -> None:
        self._blocks.add(block)
        for op in reversed(ops_of(block)):
            if (role := self.role(op)) is not Role.INLINE and role is not Role.VIEW:
                continue
            kernels: dict[int, Operation | None] = {}
            for user in users_of(op):
                if user.parent is not block or not self._takes(user, op):
                    break
                root = self._kernels.get(user, user)
                if root is not None and self._races(op, root):
                    break
                kernels[id(root)] = root
            else:
                if len(kernels) == 1 and id(_SEVERAL) not in kernels:
                    (self._kernels[op],) = kernels.values()
                elif role is Role.VIEW or self._is_cheap_to_repeat(op):
                    self._kernels[op] = _SEVERAL

    def _races(self, op: Operation, root: Operation) -> bool:
        """Whether `op` reads other places of the tensor that `root` overwrites."""
        is_update = self.role(root) is Role.ROOT and isinstance(self.descriptions[op], Movement)
        return is_update and self.updated_operand(root) in op.operands

    def _takes(self, user: Operation, op: Operation) -> bool:
        """Whether `user` can compute the results of `op` as it goes."""
        if (role := self.role(user)) is Role.INLINE:
            return True
        if role is Role.VIEW:
            return user in self._kernels
        if self.updated_operand(user) in op.results:
            # A structured op starts from an empty or a filled tensor without reading one.
            return bool(user.regions) and not any(map(self._stored_bytes, op.operands))
        if role is Role.OPAQUE and callee_of(user):
            return self.only_points(op) and self.role(op) is Role.INLINE
        is_dot = isinstance(self.descriptions[user], Contraction)
        return role is not Role.OPAQUE or (is_dot and isinstance(self.descriptions[op], Transpose))

    def _is_cheap_to_repeat(self, op: Operation) -> bool:
        """XLA's rule: the op is no costly function, and reads no more than it would write."""
        if is_expensive(self.descriptions[op]) or callee_of(op):
            return False
        if isinstance(self.descriptions[op], Elementwise | LoopNest | Reduce):
            read = sum(map(self._stored_bytes, set(op.operands)))
            return read <= sum(map(tensor_bytes, op.results)) * 1.25
        return True

    def _stored_bytes(self, value: SSAValue) -> int:
        """Before any broadcast. Scalars count as nothing."""
        while isinstance(value, OpResult) and self.role(op := value.op) is not Role.OPAQUE:
            if not any(map(is_tensor, op.operands)):
                return 0
            if self.role(op) is not Role.VIEW and not isinstance(self.descriptions[op], Broadcast):
                break
            value = op.operands[0]
        return tensor_bytes(value) if shape_of(value) else 0
