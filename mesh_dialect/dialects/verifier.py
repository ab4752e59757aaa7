"""xDSL's checks, with the failing op's position, and one it lacks: definition before use."""

from itertools import chain

from xdsl.dialects.builtin import UnregisteredOp
from xdsl.ir import Block, ErasedSSAValue, Operation, Region
from xdsl.traits import IsolatedFromAbove, IsTerminator, NoTerminator, SymbolTable
from xdsl.utils.exceptions import DiagnosticException

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.context import corrected_class
from mesh_dialect.dialects.forms import SELF_CONTAINED, Form, form_of
from mesh_dialect.dialects.shortcuts import operands_in, ops_of

# Whether such an op is valid depends on its form alone, and on the meshes that are declared.
_JUDGED_BY_FORM = (*SELF_CONTAINED, "tensor.", "linalg.generic", "mesh.all_", "mesh.reduce_scatter")


def verify_module(module: Operation) -> None:
    """Raises a `MeshError` at the first op that is not valid."""
    _Verifier().verify_op(module, ordered=False)


def describe(error: Exception) -> str:
    """One line for an exception that xDSL raised."""
    text = " ".join(str(error).split())
    if isinstance(error, DiagnosticException | ValueError | NotImplementedError) and text:
        return text
    return f"it is malformed ({type(error).__name__}{': ' if text else ''}{text})"


class _Verifier:
    def __init__(self) -> None:
        self._visible: set[int] = set()
        """The ids of values, which are quicker to hash than the values."""
        self._valid: set[Form] = set()

    def verify_op(self, op: Operation, ordered: bool) -> None:
        """`ordered` says that a value must be defined before its use, as in a function."""
        if not self._visible.issuperset(map(id, operands_in(op))):
            for index, operand in enumerate(op.operands):
                is_checked = ordered or isinstance(operand, ErasedSSAValue)
                if is_checked and id(operand) not in self._visible:
                    message = f"operand {index} of {op.name} is used before it is defined"
                    raise MeshError(message, op)
        form = form_of(op) if op.next_op and op.name.startswith(_JUDGED_BY_FORM) else None
        if form in self._valid:
            return
        if op.regions:
            if op.has_trait(IsolatedFromAbove) or isinstance(op, UnregisteredOp):
                ordered = op.name == "func.func"
            outer = self._valid
            self._valid = set() if op.has_trait(SymbolTable) else outer
            for region in op.regions:
                self._verify_region(op, region, ordered)
            self._valid = outer
        try:
            corrected_class(type(op)).verify_(op)
        except (MeshError, MemoryError):
            raise
        except Exception as error:  # xDSL's verifiers assert and index freely
            raise MeshError(f"invalid {op.name}: {describe(error)}", op) from error
        if form is not None:
            self._valid.add(form)

    def _verify_region(self, owner: Operation, region: Region, ordered: bool) -> None:
        blocks = {block: ops_of(block) for block in region.blocks}
        for block in blocks:
            _verify_ending(owner, block, alone=len(blocks) == 1)
        # Order is checked within a block. Any other block's values count as defined.
        results = [[id(result) for op in ops for result in op.results] for ops in blocks.values()]
        arguments = (id(argument) for block in blocks for argument in block.args)
        defined = [*chain.from_iterable(results), *arguments]
        self._visible.update(defined)
        for ops, own in zip(blocks.values(), results, strict=True):
            self._visible.difference_update(own)
            for op in ops:
                if op.successor_uses and op.next_op is not None:
                    raise MeshError(f"{op.name} branches, so it must end its block", op)
                self.verify_op(op, ordered)
                self._visible.update(map(id, op.results))
        self._visible.difference_update(defined)


def _verify_ending(owner: Operation, block: Block, alone: bool) -> None:
    last = block.last_op
    if last is not None and any(target.parent is not block.parent for target in last.successors):
        raise MeshError(f"{last.name} branches to a block of another region", last)
    if alone and owner.has_trait(NoTerminator):
        return
    if last is None:
        raise MeshError(f"a block of {owner.name} is empty, but needs a terminator", owner)
    if not last.has_trait(IsTerminator):
        raise MeshError(f"a block of {owner.name} ends with {last.name}, not a terminator", last)
