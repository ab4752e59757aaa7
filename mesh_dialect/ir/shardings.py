"""The attributes of a function between `mesh-insert-reshards` and `mesh-localize`.

    func.func @f(%x: tensor<8xf32>) -> tensor<8xf32> attributes {
        mesh.entry = {meshes = [@m]}, mesh.shardings = [#mesh.shard<@m, [[0]]>]} {
      %0 = math.exp %x {mesh.shardings = [#mesh.shard<@m, [[0]]>]} : tensor<8xf32>

`mesh.shardings` has an entry for each value that an op defines, and `unit` for a scalar.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, StringAttr, SymbolRefAttr, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.ir.attributes import Placement, ShardingAttr
from mesh_dialect.ir.interface import read_meshes, read_texts
from mesh_dialect.ir.shard_op import ReshardOp
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.types import shape_of

SHARDINGS = "mesh.shardings"
ENTRY = "mesh.entry"
REASON = "mesh.reason"
"""Why an op communicates by itself, as one with a halo does."""


class Entry(NamedTuple):
    """What `mesh.interface` will record of a function that the outside may call."""

    meshes: tuple[str, ...]
    fallbacks: tuple[str, ...]


def write_entry(function: FuncOp, entry: Entry) -> None:
    fields: dict[str, Attribute] = {"meshes": ArrayAttr(map(SymbolRefAttr, entry.meshes))}
    if entry.fallbacks:
        fields["fallbacks"] = ArrayAttr(map(StringAttr, entry.fallbacks))
    function.attributes[ENTRY] = DictionaryAttr(fields)


def read_entry(function: FuncOp) -> Entry | None:
    if (record := function.attributes.get(ENTRY)) is None:
        return None
    with errors_at(function, f"bad `{ENTRY}`: "):
        if not isinstance(record, DictionaryAttr) or SHARDINGS not in function.attributes:
            raise ValueError(f"expected a dictionary, beside `{SHARDINGS}`")
        return Entry(read_meshes(function, record), tuple(read_texts(record, "fallbacks")))


def defined_by(op: Operation) -> list[SSAValue]:
    """Its results, then its regions' arguments."""
    return [*op.results, *(a for r in op.regions for block in r.blocks for a in block.args)]


@lru_cache(maxsize=1024)
def _listed(placements: tuple[Placement | None, ...]) -> Attribute:
    return ArrayAttr(ShardingAttr.of(each) if each else UnitAttr() for each in placements)


def write_shardings(op: Operation, placements: Sequence[Placement | None]) -> None:
    """Scalars at the end are left out."""
    count = max((i + 1 for i, placement in enumerate(placements) if placement), default=0)
    op.attributes[SHARDINGS] = _listed(tuple(placements[:count]))


def placements_in(function: FuncOp) -> dict[SSAValue, Placement]:
    if len(function.body.blocks) != 1:
        raise MeshError(f"a function with `{SHARDINGS}` must have one block", function)
    found: dict[SSAValue, Placement] = {}
    checked: dict[tuple[int, int], Placement] = {}
    for op in function.walk():
        if isinstance(op, ReshardOp):
            found[op.result] = op.placement
        if not isinstance(listed := op.attributes.get(SHARDINGS), ArrayAttr):
            continue
        for value, entry in zip(defined_by(op), listed, strict=False):
            if isinstance(entry, ShardingAttr):
                if (key := (id(entry), id(value.type))) not in checked:
                    checked[key] = _checked(entry.placement, value, op)
                found[value] = checked[key]
    return found


def _checked(placement: Placement, value: SSAValue, op: Operation) -> Placement:
    name, sharding = placement
    with errors_at(op, f"bad `{SHARDINGS}`: "):
        sharding.check(find_mesh(op, name), shape_of(value), f"@{name}")
    return placement
