"""The record that a partitioned function keeps of its global signature.

It is made of builtin attributes only, so that tools without our dialect keep it too:

    mesh.interface = {version = 1, meshes = [@m], arguments = ["10x14 <@m, [[0]]>", ""], ...}

An entry is a global shape and a sharding. The empty one stands for a value that is no tensor.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    IntegerAttr,
    StringAttr,
    SymbolRefAttr,
    TensorType,
    i64,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute

from mesh_dialect.diagnostics import errors_at
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.blocks import Blocks, blocks_of, side_by_side
from mesh_dialect.ir.symbols import find_mesh
from mesh_dialect.ir.types import as_tensor_type, shape_of
from mesh_dialect.sharding.mesh import Shape, format_shape
from mesh_dialect.sharding.tiles import local_shape

INTERFACE = "mesh.interface"
VERSION = 1
DEFAULT_VALUE = "mesh.value"
"""On an argument that was a constant: the whole tensor, which callers need not supply."""


class GlobalTensor(NamedTuple):
    shape: Shape
    placement: Placement

    def __str__(self) -> str:
        return f"{format_shape(self.shape)} {self.placement}".lstrip()

    @staticmethod
    def parse(text: str) -> GlobalTensor:
        """The inverse of `str`. Raises a ValueError."""
        match = re.fullmatch(r"(?:((?:[0-9]+|\?)(?:x(?:[0-9]+|\?))*) )?(<.*>)", text)
        if match is None:
            raise ValueError(f"expected a shape and a sharding, got {text!r}")
        sizes = match[1].split("x") if match[1] else []
        shape = tuple(None if size == "?" else int(size) for size in sizes)
        return GlobalTensor(shape, Placement.parse(match[2]))


@dataclass(frozen=True)
class Interface:
    meshes: tuple[str, ...]
    """All are over the devices of the first, unless the function is a driver."""
    arguments: tuple[GlobalTensor | None, ...]
    """None stands for a value that is no tensor; every device has all of it."""
    results: tuple[GlobalTensor | None, ...]
    fallbacks: tuple[str, ...] = ()
    """The warnings of waste."""
    blocks: Mapping[int, Mapping[int, Blocks]] = field(default_factory=dict, compare=False)
    """By dimension, for the values with halos or offsets. Results count on from the arguments."""


def write_interface(function: FuncOp, interface: Interface) -> None:
    def strings(entries: Sequence[object]) -> Attribute:
        return ArrayAttr(StringAttr("" if entry is None else str(entry)) for entry in entries)

    fields = {
        "version": IntegerAttr(VERSION, i64),
        "meshes": ArrayAttr(map(SymbolRefAttr, interface.meshes)),
        "arguments": strings(interface.arguments),
        "results": strings(interface.results),
    }
    if interface.fallbacks:
        fields["fallbacks"] = strings(interface.fallbacks)
    function.attributes[INTERFACE] = DictionaryAttr(fields)


def is_partitioned(function: FuncOp) -> bool:
    return INTERFACE in function.attributes


def read_interface(function: FuncOp) -> Interface | None:
    """None if `function` was not partitioned by us. A damaged record is a MeshError."""
    record = function.attributes.get(INTERFACE)
    if record is None:
        return None
    with errors_at(function, f"bad `{INTERFACE}`: "):
        if not isinstance(record, DictionaryAttr):
            raise ValueError("expected a dictionary")
        version = record.data.get("version")
        if not isinstance(version, IntegerAttr) or version.value.data != VERSION:
            raise ValueError(f"this release reads version {VERSION}, got {version}")
        signature = function.function_type
        meshes = read_meshes(function, record)
        arguments = _tensors(function, read_texts(record, "arguments"), len(signature.inputs))
        results = _tensors(function, read_texts(record, "results"), len(signature.outputs))
        blocks = blocks_in(function, arguments + results)
        types = (*signature.inputs, *signature.outputs)
        for i, (tensor, type_) in enumerate(zip(arguments + results, types, strict=True)):
            if tensor is not None:
                _check_tile(function, tensor, blocks.get(i, {}), type_)
        return Interface(meshes, arguments, results, tuple(read_texts(record, "fallbacks")), blocks)


def read_meshes(function: FuncOp, record: DictionaryAttr) -> tuple[str, ...]:
    if not (meshes := tuple(read_texts(record, "meshes"))):
        raise ValueError("`meshes` is empty")
    for name in meshes:
        find_mesh(function, name)
    return meshes


def read_texts(record: DictionaryAttr, key: str) -> list[str]:
    entries = record.data.get(key, ArrayAttr([]))
    if not isinstance(entries, ArrayAttr):
        raise ValueError(f"`{key}` must be a list")
    names = [e.root_reference if isinstance(e, SymbolRefAttr) else e for e in entries]
    if not all(isinstance(name, StringAttr) for name in names):
        raise ValueError(f"`{key}` must hold names")
    return [name.data for name in names]


def _tensors(function: FuncOp, texts: list[str], count: int) -> tuple[GlobalTensor | None, ...]:
    if len(texts) != count:
        raise ValueError(f"it lists {len(texts)} values where the function has {count}")
    tensors = tuple(GlobalTensor.parse(text) if text else None for text in texts)
    for shape, (name, sharding) in filter(None, tensors):
        sharding.check(find_mesh(function, name), shape, f"@{name}")
    return tensors


def blocks_in(
    function: FuncOp, tensors: Sequence[GlobalTensor | None]
) -> dict[int, dict[int, Blocks]]:
    """For `Interface.blocks`, from the function's arguments and results. Raises a ValueError."""
    written = dict(enumerate(function.arg_attrs or ()))
    written.update(enumerate(function.res_attrs or (), len(function.function_type.inputs)))
    found = {}
    for i, tensor in enumerate(tensors):
        if tensor is not None and i in written and written[i].data:
            name, sharding = tensor.placement
            found[i] = blocks_of(written[i].data, find_mesh(function, name), sharding, tensor.shape)
    return {i: blocks for i, blocks in found.items() if blocks}


def _check_tile(
    function: FuncOp, tensor: GlobalTensor, blocks: Mapping[int, Blocks], type_: Attribute
) -> None:
    name, sharding = tensor.placement
    tile = local_shape(find_mesh(function, name), sharding, side_by_side(tensor.shape, blocks))
    contents = as_tensor_type(type_)
    if not isinstance(contents, TensorType) or shape_of(contents) != tile:
        raise ValueError(f"{tensor} has tiles of [{format_shape(tile)}], not {type_}")
