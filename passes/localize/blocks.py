"""Giving arguments and results the halos or offsets that their attributes ask for."""

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.dialects.builtin import FunctionType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.diagnostics import errors_at
from mesh_dialect.ir.interface import GlobalTensor, Interface, blocks_in
from mesh_dialect.ir.symbols import find_mesh_op
from mesh_dialect.rules.local.blocks import block_type, from_blocks, to_blocks
from mesh_dialect.rules.local.devices import DeviceBuilder


@contextmanager
def _building(
    function: FuncOp, tensor: GlobalTensor, place: InsertPoint
) -> Iterator[DeviceBuilder]:
    build = DeviceBuilder(Block(), find_mesh_op(function, tensor.placement.mesh))
    build.location = function.location
    yield build
    Rewriter.inline_block(build.block, place)


def adapt_to_blocks(function: FuncOp, interface: Interface) -> None:
    body = function.body.block
    tensors = (*interface.arguments, *interface.results)
    with errors_at(function):
        unusual = blocks_in(function, tensors)
    end = body.last_op
    assert end is not None
    given: dict[object, SSAValue] = {}
    for number, blocks in unusual.items():
        tensor = tensors[number]
        assert tensor is not None
        sharding = tensor.placement.sharding
        layout = tensor, tuple(blocks.items())
        if number >= len(body.args):
            tile = end.operands[number - len(body.args)]
            with _building(function, tensor, InsertPoint.before(end)) as build:
                value = given.get((tile, layout)) or to_blocks(build, tile, sharding, blocks)
            end.operands[number - len(body.args)] = value
            continue
        old = body.args[number]
        new = body.insert_arg(block_type(old.type, blocks), number)
        with _building(function, tensor, InsertPoint.at_start(body)) as build:
            tile = from_blocks(build, new, sharding, blocks)
        old.replace_all_uses_with(tile)
        body.erase_arg(old)
        new.name_hint = old.name_hint
        new.location = old.location
        given[tile, layout] = new
    if unusual:
        function.function_type = FunctionType.from_lists(body.arg_types, end.operand_types)
