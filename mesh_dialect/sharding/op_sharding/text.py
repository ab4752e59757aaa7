"""The message as HLO text, such as `{devices=[2,1,2]<=[4] last_tile_dim_replicate}`."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

from mesh_dialect.sharding.op_sharding.proto import (
    KIND_METADATA,
    SUBGROUP_TYPES,
    OpShardingProto,
    ShardingType,
    kind_in_metadata,
)
from mesh_dialect.sharding.reduction import Reduction

_T = TypeVar("_T")

_KEYWORDS = {
    kind.name.lower(): kind
    for kind in ShardingType
    if kind not in (ShardingType.TUPLE, ShardingType.OTHER)
}
_SHARD_GROUPS = ("shard_as", "shard_like")
_TOKEN = re.compile(
    r'\s+|/\*.*?(?:\*/|\Z)|(?P<token>"(?:[^"\\]|\\.)*+"?|-?\w+|<=|.)', re.DOTALL | re.ASCII
)


def _joined(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def _tiling(proto: OpShardingProto) -> str:
    text = f"devices=[{_joined(proto.tile_assignment_dimensions)}]"
    if proto.tile_count == 1:  # XLA refuses a list of one device.
        text += "<=[1]"
    elif proto.iota_reshape_dims:
        text += f"<=[{_joined(proto.iota_reshape_dims)}]"
        if len(proto.iota_reshape_dims) > 1:
            text += f"T({_joined(proto.iota_transpose_perm)})"
    else:
        text += _joined(proto.tile_assignment_devices)
    if proto.replicate_on_last_tile_dim:
        text += " last_tile_dim_replicate"
    if proto.last_tile_dims:
        text += f" last_tile_dims={{{', '.join(k.name.lower() for k in proto.last_tile_dims)}}}"
    return text


def to_text(proto: OpShardingProto) -> str:
    if proto.type is ShardingType.TUPLE:
        text = ", ".join(map(to_text, proto.tuple_shardings))
    elif proto.type is ShardingType.OTHER:
        text = _tiling(proto)
    elif proto.type is ShardingType.MAXIMAL:
        text = f"maximal device={proto.tile_assignment_devices[0]}"
    else:
        text = proto.type.name.lower()
    if proto.is_shard_group:
        text += f" {_SHARD_GROUPS[proto.shard_group_type]} {proto.shard_group_id}"
    if proto.unreduced_kind is not Reduction.SUM:
        text += f' metadata={{op_type="{KIND_METADATA}" op_name="{proto.unreduced_kind.name}"}}'
    return f"{{{text}}}"


class _Parser:
    def __init__(self, text: str) -> None:
        tokens = [(m["token"], m.start()) for m in _TOKEN.finditer(text) if m["token"]]
        self._tokens = iter([*tokens, ("", len(text))])
        self.token, self._offset = next(self._tokens)

    def fail(self, expected: str) -> NoReturn:
        found = repr(self.token[:30]) if self.token else "the end of the text"
        raise ValueError(f"expected {expected} at column {self._offset + 1}, found {found}")

    def take(self) -> str:
        token = self.token
        self.token, self._offset = next(self._tokens, (self.token, self._offset))
        return token

    def accept(self, token: str) -> bool:
        return self.token == token and bool(self.take())

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.accept(token):
                self.fail(repr(token))

    def integer(self) -> int:
        if not re.fullmatch(r"-?[0-9]{1,19}", self.token):
            self.fail("an integer of 64 bits")
        return int(self.take())

    def separated(self, element: Callable[[], _T], closing: str | None = None) -> list[_T]:
        elements = [element()]
        while self.accept(","):
            elements.append(element())
        if closing:
            self.expect(closing)
        return elements

    def sharding(self) -> OpShardingProto:
        self.expect("{")
        if self.accept("}"):
            return OpShardingProto(ShardingType.TUPLE)
        if self.token != "{":
            return self.clauses()
        return OpShardingProto(
            ShardingType.TUPLE, tuple_shardings=tuple(self.separated(self.leaf, "}"))
        )

    def leaf(self) -> OpShardingProto:
        self.expect("{")
        if self.token == "{":
            self.fail("a leaf (a tuple sharding lists its leaves flat)")
        return self.clauses()

    def clauses(self) -> OpShardingProto:
        fields: dict[str, Any] = {}
        while not self.accept("}"):
            start = self._offset
            for name, value in self.clause().items():
                if name in fields:
                    raise ValueError(f"the clause at column {start + 1} sets {name} a second time")
                fields[name] = value
        if "type" not in fields:
            raise ValueError(f"the sharding needs devices=[...] or one of {', '.join(_KEYWORDS)}")
        return OpShardingProto(**fields)

    def clause(self) -> dict[str, Any]:
        if self.token in _KEYWORDS:
            return {"type": _KEYWORDS[self.take()]}
        if self.token in _SHARD_GROUPS:
            kind = _SHARD_GROUPS.index(self.take())
            return {
                "is_shard_group": True,
                "shard_group_type": kind,
                "shard_group_id": self.integer(),
            }
        if self.accept("devices"):
            self.expect("=", "[")
            sizes = self.separated(self.integer, "]")
            return {
                "type": ShardingType.OTHER,
                "tile_assignment_dimensions": sizes,
                **self.devices(),
            }
        if self.accept("device"):
            self.expect("=")
            return {"tile_assignment_devices": [self.integer()]}
        if self.accept("last_tile_dim_replicate"):
            return {"replicate_on_last_tile_dim": True}
        if self.accept("last_tile_dims"):
            self.expect("=", "{")
            return {"last_tile_dims": self.separated(self.subgroup_type, "}")}
        if self.accept("metadata"):
            kind = kind_in_metadata(self.metadata())
            return {} if kind is Reduction.SUM else {"unreduced_kind": kind}
        self.fail("a sharding clause or '}'")

    def devices(self) -> dict[str, Any]:
        if not self.accept("<="):
            return {"tile_assignment_devices": self.separated(self.integer)}
        self.expect("[")
        shape = self.separated(self.integer, "]")
        permutation = [0]
        if len(shape) > 1 or self.token == "T":
            self.expect("T", "(")
            permutation = self.separated(self.integer, ")")
        return {"iota_reshape_dims": shape, "iota_transpose_perm": permutation}

    def subgroup_type(self) -> ShardingType:
        if _KEYWORDS.get(self.token) not in SUBGROUP_TYPES:
            self.fail("manual, unreduced or replicated")
        return _KEYWORDS[self.take()]

    def metadata(self) -> Iterator[tuple[str, str]]:
        """The `op_type` and `op_name` in each pair of braces."""
        self.expect("=", "{")
        nested: list[dict[str, str]] = [{}]
        while nested:
            if not self.token:
                self.fail("'}'")
            token = self.take()
            if token == "{":
                nested.append({})
            elif token == "}":
                entry = nested.pop()
                yield entry.get("op_type", ""), entry.get("op_name", "")
            elif self.accept("="):
                nested[-1][token] = self.token.strip('"')


def from_text(text: str) -> OpShardingProto:
    parser = _Parser(text)
    proto = parser.sharding()
    if parser.token:
        parser.fail("the end of the text")
    return proto
