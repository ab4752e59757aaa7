"""The code for a stack with a row for each microbatch, and what that code costs."""

from functools import lru_cache
from typing import NamedTuple

from xdsl.dialects import tensor
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Attribute, Block, SSAValue

from mesh_dialect.analysis.listings import Lister
from mesh_dialect.cost.listing import Listing
from mesh_dialect.ir.types import element_of, is_tensor, tensor_type
from mesh_dialect.rules.local.scalars import INDEX
from mesh_dialect.rules.local.tensors import TensorBuilder, static_shape


def empty_stack(build: TensorBuilder, like: SSAValue, microbatches: int) -> SSAValue:
    return build.empty([microbatches, *static_shape(like)], element_of(like))


def store_row(build: TensorBuilder, value: SSAValue, stack: SSAValue, trip: SSAValue) -> SSAValue:
    if is_tensor(value):
        row = build.reshape(value, [1, *static_shape(value)])
    else:
        type_ = tensor_type((1,), value.type)
        row = build.value(tensor.FromElementsOp.create(operands=[value], result_types=[type_]))
    return build.insert(row, stack, {0: trip})


def load_row(build: TensorBuilder, like: SSAValue, stack: SSAValue, trip: SSAValue) -> SSAValue:
    if not is_tensor(like):
        return build.element(stack, [trip])
    return build.reshape(build.slice(stack, {0: (trip, 1)}), static_shape(like))


class StackFragments(NamedTuple):
    stack_type: Attribute
    allocate: Listing
    store: Listing
    """It takes a row and the stack."""
    load: Listing


@lru_cache(maxsize=256)
def stack_fragments(row_type: Attribute, microbatches: int) -> StackFragments:
    def fragment(build: TensorBuilder, result: SSAValue, inputs: list[SSAValue]) -> Listing:
        build.add(ReturnOp(result))
        return Lister().fragment(build.block, inputs)

    row, trip = Block(arg_types=[row_type, INDEX]).args
    allocating, storing, loading = (TensorBuilder(Block()) for _ in range(3))
    stack = empty_stack(allocating, row, microbatches)
    return StackFragments(
        stack.type,
        fragment(allocating, stack, []),
        fragment(storing, store_row(storing, row, stack, trip), [row, stack]),
        fragment(loading, load_row(loading, row, stack, trip), [stack]),
    )
