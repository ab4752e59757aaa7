"""The message as protobuf bytes. Its few kinds of field need no protobuf runtime."""

from collections.abc import Iterator
from typing import Any

from mesh_dialect.sharding.op_sharding.proto import KIND_METADATA, OpShardingProto, kind_in_metadata
from mesh_dialect.sharding.reduction import Reduction

_VARINT = 0
_FIXED64 = 1
_BYTES = 2
_FIXED32 = 5
_TUPLE_SHARDINGS = 5
_METADATA = 7
_NAMED_SHARDING = 14
_OP_TYPE = 1
_OP_NAME = 2
_SCALARS = {
    1: "type",
    6: "replicate_on_last_tile_dim",
    11: "is_shard_group",
    12: "shard_group_id",
    13: "shard_group_type",
}
_FLAGS = (6, 11)
_LISTS = {
    3: "tile_assignment_dimensions",
    4: "tile_assignment_devices",
    8: "last_tile_dims",
    9: "iota_reshape_dims",
    10: "iota_transpose_perm",
}


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*encoded, number))


def _delimited(field: int, payload: bytes) -> bytes:
    return _varint(field << 3 | _BYTES) + _varint(len(payload)) + payload


def to_bytes(proto: OpShardingProto) -> bytes:
    parts = []
    for field in sorted((*_SCALARS, *_LISTS, _TUPLE_SHARDINGS, _METADATA)):
        if field == _TUPLE_SHARDINGS:
            parts += (_delimited(field, to_bytes(leaf)) for leaf in proto.tuple_shardings)
        elif field == _METADATA:
            if proto.unreduced_kind is not Reduction.SUM:
                name = _delimited(_OP_NAME, proto.unreduced_kind.name.encode())
                parts.append(_delimited(field, _delimited(_OP_TYPE, KIND_METADATA.encode()) + name))
        elif field in _SCALARS:
            if value := getattr(proto, _SCALARS[field]):
                parts.append(_varint(field << 3 | _VARINT) + _varint(value))
        elif values := getattr(proto, _LISTS[field]):
            parts.append(_delimited(field, b"".join(map(_varint, values))))
    return b"".join(parts)


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    """The int64 at `start`, and the offset after it."""
    number = 0
    for count, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return (number + 2**63) % 2**64 - 2**63, start + count + 1
    if len(data) >= start + 10:
        raise ValueError("the bytes hold a number longer than ten bytes")
    raise ValueError("the bytes end inside a number")


def _read_packed(data: bytes) -> Iterator[int]:
    offset = 0
    while offset < len(data):
        number, offset = _read_varint(data, offset)
        yield number


def _read_fields(data: bytes) -> Iterator[tuple[int, int | bytes | None]]:
    """Each field's number and value. A fixed-width value, which no field of ours has, is None."""
    offset = 0
    while offset < len(data):
        tag, offset = _read_varint(data, offset)
        field = tag >> 3
        wire_type = tag & 7
        if not 0 < field < 2**29:
            raise ValueError(f"the bytes hold the invalid field number {field}")
        if wire_type == _VARINT:
            value, offset = _read_varint(data, offset)
            yield field, value
            continue
        if wire_type == _BYTES:
            length, offset = _read_varint(data, offset)
        elif wire_type in (_FIXED32, _FIXED64):
            length = 4 if wire_type == _FIXED32 else 8
        else:
            raise ValueError(f"field {field} has the invalid wire type {wire_type}")
        if not 0 <= length <= len(data) - offset:
            raise ValueError(f"field {field} has {length} bytes, but {len(data) - offset} are left")
        yield field, data[offset : offset + length] if wire_type == _BYTES else None
        offset += length


def _read_metadata(data: bytes) -> tuple[str, str]:
    texts = {n: v.decode(errors="replace") for n, v in _read_fields(data) if isinstance(v, bytes)}
    return texts.get(_OP_TYPE, ""), texts.get(_OP_NAME, "")


def from_bytes(data: bytes, *, is_leaf: bool = False) -> OpShardingProto:
    """Skips `tile_shape`, most `metadata` and unknown fields: they do not bear on the layout."""
    fields: dict[str, Any] = {name: [] for name in (*_LISTS.values(), "tuple_shardings")}
    metadata = []
    for field, value in _read_fields(data):
        if field == _NAMED_SHARDING:
            raise ValueError("the sharding is in the named_sharding form, which is not supported")
        if field == _TUPLE_SHARDINGS and is_leaf:
            raise ValueError("a tuple sharding lists its leaves flat; it cannot hold a tuple")
        if field == _TUPLE_SHARDINGS and isinstance(value, bytes):
            fields["tuple_shardings"].append(from_bytes(value, is_leaf=True))
        elif field == _METADATA and isinstance(value, bytes):
            metadata.append(_read_metadata(value))
        elif field in _SCALARS and isinstance(value, int):
            fields[_SCALARS[field]] = bool(value) if field in _FLAGS else value
        elif field in _LISTS and value is not None:
            fields[_LISTS[field]] += [value] if isinstance(value, int) else _read_packed(value)
        elif field in (*_SCALARS, *_LISTS, _TUPLE_SHARDINGS):
            raise ValueError(f"field {field} has the wrong wire type")
    return OpShardingProto(**fields, unreduced_kind=kind_in_metadata(metadata))
