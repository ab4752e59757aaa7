"""Reading `arg0`, `arg1`, ... from a .npz file, and writing `result0`, ... to one."""

import io
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from tokenize import TokenError
from typing import Any

import numpy as np

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.runtime.guards import check_size
from mesh_dialect.runtime.numbers import widened

_LOCAL_HEADER = struct.Struct("<26xHH")
"""What stands before a member of a zip file: it ends with the lengths of two further fields."""
_SMALLEST_MAPPED = 2**20
_DAMAGED = (
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    TokenError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


def read_arguments(path: str, count: int, checksums: bool = True) -> list[np.ndarray]:
    """Large uncompressed arrays are mapped, so that a process holds only the parts that it uses.

    Their checksums take one pass over the file, which one process of a job can make for all.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            wanted = [f"arg{number}" for number in range(count)]
            takes = f"the function takes {count} argument{'s' * (count != 1)}"
            if missing := [name for name in wanted if name not in members]:
                listed = ", ".join(list(members)[:8]) or "nothing"
                raise ValueError(f"{missing[0]} is missing; {takes}, and the file holds {listed}")
            if extra := [n for n in members if re.fullmatch(r"arg\d+", n) and n not in wanted]:
                raise ValueError(f"it holds {extra[0]}, but {takes}")
            return [_read_member(path, archive, members[name], checksums) for name in wanted]
    except OSError as error:
        raise MeshError(f"cannot read the inputs {path}: {error.strerror or error}") from None
    except _DAMAGED as error:
        cause = error if zipfile.is_zipfile(path) else "it is not a .npz file"
        raise MeshError(f"cannot read the inputs {path}: {cause}") from None


def _read_member(
    path: str, archive: zipfile.ZipFile, info: zipfile.ZipInfo, checksum: bool
) -> np.ndarray:
    formats = np.lib.format
    with archive.open(info) as member:
        is_first_version = formats.read_magic(member) == (1, 0)
        read = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
        shape, is_fortran, dtype = read(member)
        if dtype.hasobject:
            raise ValueError(f"{info.filename} holds Python objects, not numbers")
        header_size = member.tell()
        if header_size + math.prod(shape) * dtype.itemsize != info.file_size:
            raise ValueError(f"the size of {info.filename} does not match its shape {list(shape)}")
        if info.compress_type != zipfile.ZIP_STORED or info.file_size < _SMALLEST_MAPPED:
            check_size(shape, dtype)
            member.seek(0)
            return formats.read_array(member)
        while checksum and member.read(_SMALLEST_MAPPED):
            pass  # zipfile compares the checksum when it reaches the end.
    with open(path, "rb") as file:
        file.seek(info.header_offset)
        fields = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
        offset = file.tell() + fields + header_size
    return np.asarray(np.memmap(path, dtype, "r", offset, shape, "F" if is_fortran else "C"))


def encode_results(results: Sequence[np.ndarray], names: Sequence[str]) -> bytes:
    """The format lacks bf16, i4 and the like, so those are written as f32 or as 8-bit integers."""
    file = io.BytesIO()
    named: dict[str, Any] = {
        name: widened(array) if array.dtype.isbuiltin == 2 else array
        for name, array in zip(names, results, strict=True)
    }
    np.savez(file, **named)
    return file.getvalue()
