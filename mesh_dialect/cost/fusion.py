"""Which tensors a fusing compiler such as XLA never writes to memory.

A chain of elementwise ops and index maps runs inside the kernel that reads it.
"""

from collections import defaultdict
from collections.abc import Container

from mesh_dialect.cost.listing import INDEX, Buffer, Item, Listing, Repeat, Role, Work

_LONGEST_TRACED = 64
_READS_LITTLE = 1.25
"""An op reads little if that is at most so many times what it would write."""


def fuse(listing: Listing, drops_unused: bool = False) -> Listing:
    """Gives each item its kernel, and the listing what it captures. Its bodies come first."""
    users: dict[Buffer, list[Item]] = defaultdict(list)
    captured: set[Buffer] = set()
    used = []
    for item in reversed(listing.items):
        readers = []
        for result in item.results:
            readers += users.get(result, ())
        if drops_unused and not readers and item.work.is_pure:
            continue
        used.append(item)
        role = item.work.role
        if (role is Role.INLINE or role is Role.VIEW) and captured.isdisjoint(item.results):
            _fuse_into(item, readers)
        for buffer in item.operands:
            users[buffer].append(item)
        for buffer in item.captured:
            users[buffer].append(item)
            captured.add(buffer)
    listing.items = used[::-1]
    outer = (buffer for buffer in users if buffer.listing is not listing and buffer is not INDEX)
    listing.captured = dict.fromkeys(outer)
    return listing


def _fuse_into(item: Item, readers: list[Item]) -> None:
    kernels = set()
    for reader in readers:
        if not _can_compute(reader, item) or _races(item, reader.kernel):
            return
        kernels.add(reader.kernel)
    if len(kernels) == 1 and None not in kernels:
        item.kernel = kernels.pop()
    elif item.work.role is Role.VIEW or _is_cheap_to_repeat(item):
        item.kernel = None
    else:
        return
    item.is_fused = item.is_free = True


def _races(item: Item, root: Item | None) -> bool:
    """Whether `item` reads other places of the tensor that `root` overwrites."""
    if root is None or not root.work.is_movement or root.work.role is not Role.ROOT:
        return False
    return root.updated in item.operands


def _can_compute(reader: Item, item: Item) -> bool:
    """Whether `reader` can compute the results of `item` as it goes."""
    work = reader.work
    if work.role is Role.INLINE:
        return True
    if work.role is Role.VIEW:
        return reader.is_fused
    if reader.updated in item.results:
        # A structured op starts from an empty or a filled tensor without reading one.
        return not work.writes_piece and not any(map(_stored_bytes, item.operands))
    if work.role is Role.OPAQUE and reader.callee is not None:
        return item.work.is_pointer and item.work.role is Role.INLINE
    return work.role is not Role.OPAQUE or (work.is_dot and item.work.is_transpose)


def _is_cheap_to_repeat(item: Item) -> bool:
    """XLA's rule: the op is no costly function, and reads no more than it would write."""
    if item.work.repeat is not Repeat.IF_IT_READS_LITTLE:
        return item.work.repeat is Repeat.ALWAYS
    read = sum(map(_stored_bytes, set(item.operands)))
    return read <= sum(result.size for result in item.results) * _READS_LITTLE


def _stored_bytes(buffer: Buffer) -> int:
    """Before any broadcast. Scalars count as nothing."""
    while (item := buffer.producer) is not None and item.work.role is not Role.OPAQUE:
        if item.work.is_generated:
            return 0
        if item.work.role is not Role.VIEW and not item.work.is_broadcast:
            break
        buffer = item.operands[0]
    return 0 if buffer.is_scalar else buffer.size


def can_overwrite(item: Item, buffers: Container[Buffer]) -> bool:
    """Whether `item` updates one of `buffers`, or reads each element just where it writes."""
    if item.updated is not None:
        stack = [item.updated]
    else:
        stack = list(item.operands) if item.work.is_aligned else []
    seen = set()
    while stack and len(seen) < _LONGEST_TRACED:
        buffer = stack.pop()
        if buffer in buffers:
            return True
        producer = buffer.producer
        if buffer not in seen and producer is not None and producer.is_free:
            seen.add(buffer)
            stack += producer.operands if producer.work.is_aligned else ()
    return False


def work_of_call(call: Work, callee: Listing) -> Work:
    """JAX wraps `where` and the like in functions, which XLA inlines before it fuses."""
    items = callee.items[:-1]
    if any(item.work.role not in (Role.VIEW, Role.INLINE) for item in items):
        return call
    reads = dict.fromkeys(callee.arguments, 0)
    for item in callee.items:
        for operand, size in zip(item.operands, item.work.reads, strict=True):
            if operand in reads:
                reads[operand] += size
    shaped = (item for item in items if not all(result.is_scalar for result in item.results))
    return call._replace(
        role=Role.INLINE,
        reads=tuple(reads.values()),
        vector_flops=sum(item.work.vector_flops for item in items),
        repeat=Repeat.NEVER,
        is_pointer=all(item.work.is_pointer for item in shaped),
        is_aligned=True,
    )
