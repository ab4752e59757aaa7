"""Messages that are posted in one place and waited for in another.

Each has a record in a linked list. A receive's list belongs to the tile that it fills. All sends of
a process are in one list, with its posted collectives, and each holds a reference to the
tile that it reads.
"""

from enum import IntEnum

from xdsl.dialects import arith
from xdsl.dialects.builtin import MemRefType, i32
from xdsl.ir import SSAValue

from mesh_dialect.passes.mesh_to_mpi import abi
from mesh_dialect.passes.mesh_to_mpi.heap import WORD_BYTES, Heap, Tiles
from mesh_dialect.passes.mesh_to_mpi.library import Library, load, variable
from mesh_dialect.passes.mesh_to_mpi.scf_builder import loop_while, when
from mesh_dialect.rules.local.scalars import Index
from mesh_dialect.rules.local.tensors import TensorBuilder

# A send's key says who waits for it. Keys from 1 up are those of a driver's transfers.
UNBOUNDED_KEY = 0
_NO_KEY = -1
_EVERY_KEY = -2
FIRST_COLLECTIVE_KEY = -3
"""They count down."""

WAIT = "mesh.wait."
POLL = "mesh_poll"


class _Field(IntEnum):
    NEXT = 0
    REQUEST = 1
    KEY = 2
    TILE = 3


class Messages:
    """A *list* is the address of the word that holds the address of its first record."""

    def __init__(self, build: TensorBuilder, library: Library) -> None:
        self._build, self._library = build, library
        self._heap = Heap(build, library)
        self._tiles = Tiles(build, library)

    def post(self, list_: SSAValue, function: str, *arguments: Index) -> SSAValue:
        """Calls a nonblocking `function`, whose last argument is its request."""
        heap = self._heap
        record = heap.allocate(len(_Field) * WORD_BYTES)
        heap.store(record, _Field.NEXT, heap.load(list_))
        heap.store(list_, 0, record)
        self._library.mpi(self._build, function, *arguments, heap.field(record, _Field.REQUEST))
        return record

    def _wait(self, record: SSAValue) -> None:
        request = self._heap.field(record, _Field.REQUEST)
        self._library.mpi(self._build, "Wait", request, abi.STATUS_IGNORE)

    def _has_more(self, list_: SSAValue) -> SSAValue:
        return self._build.compare("ne", self._heap.load(list_), 0)

    def _remove_first(self, list_: SSAValue) -> SSAValue:
        record = self._heap.load(list_)
        self._heap.store(list_, 0, self._heap.load(record, _Field.NEXT))
        self._heap.free(record)
        return list_

    def wait_for_all(self, list_: SSAValue) -> None:
        def finish_first(list_: SSAValue) -> SSAValue:
            self._wait(self._heap.load(list_))
            return self._remove_first(list_)

        def body(list_: SSAValue) -> None:
            loop_while(self._build, self._has_more, finish_first, list_)

        self._library.helper(self._build, ("mesh", "wait_for_all"), body, [list_], ())

    def _sends(self) -> SSAValue:
        return self._library.global_word(self._build, ("mesh", "sends"))

    def post_keyed(self, tile: SSAValue, key: Index, function: str, *arguments: Index) -> None:
        """Posts a send or a part of a collective. It holds on to `tile` until it is complete."""
        record = self.post(self._sends(), function, *arguments)
        self._heap.store(record, _Field.KEY, key)
        self._heap.store(record, _Field.TILE, tile)
        self._tiles.retain(tile)

    def finish_sends(self, key: Index = _EVERY_KEY) -> None:
        """Waits for the sends with `key`, and lets go of all others that have finished."""
        build = self._build
        name = "mesh", "finish_sends"
        self._library.helper(build, name, self._finish_sends, [build.index(key)], ())

    def wait_for_collective(self, key: int, target: SSAValue) -> None:
        """The call takes the buffer `target`, which keeps that alive even if nothing reads it."""
        assert isinstance(target.type, MemRefType)
        name = (f"{WAIT}{target.type.element_type}",)
        arguments = [self._build.index(key), target]
        self._library.helper(
            self._build, name, lambda key, _: self.finish_sends(key), arguments, ()
        )

    def poll_sends(self) -> None:
        """Lets MPI make progress, and waits for nothing."""
        self.finish_sends(_NO_KEY)

    def poll(self) -> None:
        """The same, as the function `POLL`, which gives 0 if nothing is under way any more."""

        def body() -> SSAValue:
            self.poll_sends()
            return self._heap.load(self._sends())

        self._library.helper(self._build, (POLL,), body)

    def _finish_sends(self, key: SSAValue) -> None:
        build, heap = self._build, self._heap
        is_done = variable(build, i32)
        waits_for_all = build.compare("eq", key, _EVERY_KEY)

        def visit_first(list_: SSAValue) -> SSAValue:
            record = heap.load(list_)
            has_key = build.compare("eq", heap.load(record, _Field.KEY), key)
            is_due = build.value(arith.OrIOp(has_key, waits_for_all))
            when(build, is_due, lambda: self._wait(record))
            request = heap.field(record, _Field.REQUEST)
            self._library.mpi(build, "Test", request, is_done, abi.STATUS_IGNORE)

            def remove() -> list[SSAValue]:
                self._tiles.drop(heap.load(record, _Field.TILE))
                return [self._remove_first(list_)]

            def skip() -> list[SSAValue]:
                return [heap.field(record, _Field.NEXT)]

            return when(build, build.compare("ne", load(build, is_done), 0), remove, skip)[0]

        loop_while(build, self._has_more, visit_first, self._sends())
