"""The mark on an argument or result whose sharding the caller must write as a `PartitionSpec`.

    %keys: tensor<8x2xui32> {mesh.spec_limits = {dimensions = 1, mesh = array<i64: 2, 4>}}

Such a sharding has whole axes only, cuts evenly, and is not partial.
"""

from typing import Any, NamedTuple, cast

from xdsl.dialects.builtin import ArrayAttr, DenseArrayBase, DictionaryAttr, IntegerAttr, i64
from xdsl.dialects.func import FuncOp

from mesh_dialect.diagnostics import MeshError

SPEC_LIMITS = "mesh.spec_limits"


class SpecLimits(NamedTuple):
    dimensions: int
    """How many leading dimensions may be split. The others hold the words of a random key."""
    mesh: tuple[int, ...] = ()
    """The shape that the caller gives to the devices, if it has one of its own."""


def _entries(function: FuncOp) -> list[DictionaryAttr]:
    empty = DictionaryAttr({})
    arguments = function.arg_attrs or [empty] * len(function.function_type.inputs)
    results = function.res_attrs or [empty] * len(function.function_type.outputs)
    return [*arguments, *results]


def read_spec_limits(function: FuncOp) -> dict[int, SpecLimits]:
    """The numbers count the arguments, and then the results."""
    limits = {}
    for number, entry in enumerate(_entries(function)):
        match entry.data.get(SPEC_LIMITS):
            case None:
                pass
            case DictionaryAttr(
                data={"dimensions": IntegerAttr() as count, "mesh": DenseArrayBase() as shape}
            ):
                sizes = cast(Any, shape).get_values()
                limits[number] = SpecLimits(count.value.data, tuple(map(int, sizes)))
            case _:
                raise MeshError(f"`{SPEC_LIMITS}` needs `dimensions` and `mesh`", function)
    return limits


def write_spec_limits(function: FuncOp, limits: dict[int, SpecLimits]) -> None:
    """In place of those that `function` has."""
    entries = []
    for number, old in enumerate(_entries(function)):
        entry = {key: value for key, value in old.data.items() if key != SPEC_LIMITS}
        if own := limits.get(number):
            shape = DenseArrayBase.from_list(i64, own.mesh)
            fields = {"dimensions": IntegerAttr(own.dimensions, i64), "mesh": shape}
            entry[SPEC_LIMITS] = DictionaryAttr(fields)
        entries.append(DictionaryAttr(entry))
    count = len(function.function_type.inputs)
    for side, own in (("arg_attrs", entries[:count]), ("res_attrs", entries[count:])):
        function.properties.pop(side, None)
        if any(entry.data for entry in own):
            function.properties[side] = ArrayAttr(own)
