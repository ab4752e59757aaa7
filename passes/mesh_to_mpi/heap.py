"""Memory that the emitted code manages itself, by addresses of type `index`.

MLIR frees a buffer where its last use stands in the text. That of a message must live until MPI
has finished with it, which is known only at run time.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial

from xdsl.dialects import bufferization, llvm, memref
from xdsl.dialects.builtin import (
    DenseArrayBase,
    MemRefType,
    UnitAttr,
    UnrealizedConversionCastOp,
    i8,
    i64,
)
from xdsl.ir import Attribute, SSAValue

from mesh_dialect.ir.types import element_of, shape_of, to_sentinels
from mesh_dialect.passes.mesh_to_mpi import abi, layouts
from mesh_dialect.passes.mesh_to_mpi.library import Library
from mesh_dialect.passes.mesh_to_mpi.scf_builder import when
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.rules.local.tensors import TensorBuilder
from mesh_dialect.sharding.tiles import ceil_div

WORD_BYTES = 8
_MALLOC_ALIGNMENT = 16
_MANUAL = "bufferization.manual_deallocation"


class Heap:
    """A record is a row of words, and 0 is no record's address."""

    def __init__(self, build: TensorBuilder, library: Library) -> None:
        self._build, self._library = build, library

    def field(self, record: Index, number: int) -> SSAValue:
        """Its address."""
        return self._build.index(self._build.plus(record, number * WORD_BYTES))

    def _pointer(self, address: Index) -> SSAValue:
        return self._build.value(llvm.IntToPtrOp(self._build.index_cast(address, i64)))

    def load(self, record: Index, number: int = 0) -> SSAValue:
        word = llvm.LoadOp(self._pointer(self.field(record, number)), i64)
        return self._build.index_cast(self._build.value(word))

    def store(self, record: Index, number: int, value: Index) -> None:
        word = self._build.index_cast(value, i64)
        self._build.add(llvm.StoreOp(word, self._pointer(self.field(record, number))))

    def view(self, address: Index, count: Index, element: Attribute) -> SSAValue:
        """A flat memref that owns nothing, from the descriptor that LLVM lowers it to."""
        build, pointer = self._build, self._pointer(address)
        per_dimension = llvm.LLVMArrayType(1, i64)
        types = [pointer.type, pointer.type, i64, per_dimension, per_dimension]
        descriptor = build.value(llvm.UndefOp(llvm.LLVMStructType.from_type_list(types)))
        fields = {
            (0,): pointer,
            (1,): pointer,
            (2,): build.scalar(0, i64),
            (3, 0): build.index_cast(count, i64),
            (4, 0): build.scalar(1, i64),
        }
        for place, value in fields.items():
            position = DenseArrayBase.from_list(i64, place)
            descriptor = build.value(llvm.InsertValueOp(position, descriptor, value))
        type_ = MemRefType(element, to_sentinels([None]))
        return build.value(UnrealizedConversionCastOp.get([descriptor], [type_]))

    def allocate(self, size: Index) -> SSAValue:
        """`size` is in bytes."""
        build = self._build

        def body(size: SSAValue) -> SSAValue:
            buffer = memref.AllocOp([size], [], MemRefType(i8, to_sentinels([None])))
            buffer.attributes[_MANUAL] = UnitAttr()
            return layouts.address_of(build, build.value(buffer))

        # Where the size is a constant, canonicalization makes a new op without the mark.
        return self._library.helper(build, ("mesh", "allocate"), body, [build.index(size)])[0]

    def free(self, address: SSAValue) -> None:
        deallocation = memref.DeallocOp.get(self.view(address, 0, i8))
        deallocation.attributes[_MANUAL] = UnitAttr()
        self._build.add(deallocation)

    def if_present(self, record: SSAValue, body: Callable[[], None]) -> None:
        when(self._build, self._build.compare("ne", record, 0), body)


class TileField(IntEnum):
    """The words of a tile's record. Its elements follow them, unless they are the caller's."""

    REFERENCES = 0
    DATA = 1
    RECEIVES = 2
    """The list of the messages that are yet to fill it."""
    RELAY = 3
    """The number of the relay that must follow those, or 0."""
    SIZES = 4
    """One word for each `?` of its type."""


class Tiles:
    """Tensors on the heap, each freed when its last reference is dropped."""

    def __init__(self, build: TensorBuilder, library: Library) -> None:
        self._build, self._library = build, library
        self._heap = Heap(build, library)

    def _record(self, type_: Attribute, sizes: Sequence[Index], data_bytes: Index) -> SSAValue:
        build, heap = self._build, self._heap

        def body(header_bytes: SSAValue, data_bytes: SSAValue) -> SSAValue:
            tile = heap.allocate(build.plus(header_bytes, data_bytes))
            heap.store(tile, TileField.REFERENCES, 1)
            heap.store(tile, TileField.DATA, build.plus(tile, header_bytes))
            heap.store(tile, TileField.RECEIVES, 0)
            heap.store(tile, TileField.RELAY, 0)
            return tile

        unknown = [sizes[d] for d, size in enumerate(shape_of(type_)) if size is None]
        header_bytes = (TileField.SIZES + len(unknown)) * WORD_BYTES
        header_bytes = ceil_div(header_bytes, _MALLOC_ALIGNMENT) * _MALLOC_ALIGNMENT
        arguments = build.index(header_bytes), build.index(data_bytes)
        (tile,) = self._library.helper(build, ("mesh", "new_tile"), body, arguments)
        for number, size in enumerate(unknown, TileField.SIZES):
            heap.store(tile, number, size)
        return tile

    def new(self, type_: Attribute, sizes: Sequence[Index]) -> SSAValue:
        width = abi.stride_in_bytes(element_of(type_))
        return self._record(type_, sizes, layouts.count_of(self._build, [*sizes, width]))

    def borrowing(self, argument: SSAValue) -> SSAValue:
        """Only a function's argument is sure to outlive the tile."""
        build = self._build
        tile = self._record(argument.type, build.sizes(argument), 0)
        buffer = layouts.buffer_of(build, layouts.flat_tensor(build, argument))
        self._heap.store(tile, TileField.DATA, layouts.address_of(build, buffer))
        return tile

    def copy_of(self, tensor: SSAValue) -> SSAValue:
        tile = self.new(tensor.type, self._build.sizes(tensor))
        layouts.copy_into(self._build, tensor, self.buffer(tile, tensor.type))
        return tile

    def sizes(self, tile: SSAValue, type_: Attribute) -> list[Index]:
        shape = shape_of(type_)
        return [
            self._heap.load(tile, TileField.SIZES + shape[:d].count(None)) if size is None else size
            for d, size in enumerate(shape)
        ]

    def data(self, tile: SSAValue) -> SSAValue:
        return self._heap.load(tile, TileField.DATA)

    def buffer(self, tile: SSAValue, type_: Attribute) -> SSAValue:
        count = layouts.count_of(self._build, self.sizes(tile, type_))
        return self._heap.view(self.data(tile), count, element_of(type_))

    def tensor(self, tile: SSAValue, type_: Attribute, *, writable: bool) -> SSAValue:
        build = self._build
        flat = bufferization.ToTensorOp(self.buffer(tile, type_), restrict=True, writable=writable)
        return build.cast(layouts.shaped(build, build.value(flat), self.sizes(tile, type_)), type_)

    def is_shared(self, tile: SSAValue) -> SSAValue:
        return self._build.compare("ugt", self._heap.load(tile, TileField.REFERENCES), 1)

    def _count(self, tile: SSAValue, change: int) -> None:
        references = self._heap.load(tile, TileField.REFERENCES)
        self._heap.store(tile, TileField.REFERENCES, self._build.plus(references, change))

    def retain(self, tile: SSAValue) -> None:
        """`tile` may be 0."""

        def body(tile: SSAValue) -> None:
            self._heap.if_present(tile, lambda: self._count(tile, 1))

        self._library.helper(self._build, ("mesh", "retain"), body, [tile], ())

    def drop(self, tile: SSAValue) -> None:
        """No message may still be on its way into `tile`."""

        def body(tile: SSAValue) -> None:
            free = partial(self._heap.free, tile)
            when(self._build, self.is_shared(tile), partial(self._count, tile, -1), free)

        self._library.helper(self._build, ("mesh", "drop"), body, [tile], ())

    def unshared(self, tile: SSAValue, type_: Attribute) -> SSAValue:
        """Takes a reference to `tile`, and gives the only one to it or to a copy."""

        def copy() -> list[SSAValue]:
            own = self.copy_of(self.tensor(tile, type_, writable=False))
            self.drop(tile)
            return [own]

        (result,) = when(self._build, self.is_shared(tile), copy, lambda: [tile])
        return result
