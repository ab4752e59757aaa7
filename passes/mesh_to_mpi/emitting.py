"""Builders whose ops go beside an existing op, and take its location."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.rules.local.tensors import TensorBuilder


@contextmanager
def _emitting(op: Operation, place: InsertPoint) -> Iterator[TensorBuilder]:
    build = TensorBuilder(Block())
    build.location = op.location
    yield build
    Rewriter.inline_block(build.block, place)


def emitting_before(op: Operation) -> AbstractContextManager[TensorBuilder]:
    return _emitting(op, InsertPoint.before(op))


def emitting_after(op: Operation) -> AbstractContextManager[TensorBuilder]:
    return _emitting(op, InsertPoint.after(op))
