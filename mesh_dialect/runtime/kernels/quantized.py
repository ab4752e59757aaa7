"""tosa's `rescale`, `table` and `resize`."""

from functools import reduce

import numpy as np
from xdsl.ir import Operation

from mesh_dialect.descriptions.resampling import taps_of
from mesh_dialect.dialects.elements import bit_width, dtype_of
from mesh_dialect.dialects.properties import integer, ints
from mesh_dialect.dialects.tosa.parameters import rescaling_of
from mesh_dialect.ir.types import element_of
from mesh_dialect.runtime.kernels.registry import computes
from mesh_dialect.runtime.numbers import as_signed, as_unsigned


def _wide(array: np.ndarray, is_unsigned: bool = False) -> np.ndarray:
    return (as_unsigned if is_unsigned else as_signed)(array).astype(np.int64)


@computes("tosa.rescale")
def _rescale(op: Operation, value: np.ndarray, *given: np.ndarray) -> np.ndarray:
    scaling = rescaling_of(op)
    if given:
        multiplier = _wide(given[0])
        shift = _wide(given[1], is_unsigned=True)
        before = _wide(given[2], scaling.reads_unsigned).item()
        after = _wide(given[3], scaling.writes_unsigned).item()
    else:
        multiplier = np.array(ints(op, "multiplier"))
        shift = np.array(ints(op, "shift")) & 255
        before = integer(op, "input_zp")
        after = integer(op, "output_zp")
    centered = _wide(value, scaling.reads_unsigned) - before
    if bit_width(element_of(op.operands[0])) <= 32:
        centered = centered.astype(np.int32)
    amount = np.minimum(shift, 63)
    half = np.where(amount > 0, 1 << np.maximum(amount - 1, 0), 0)
    total = centered * multiplier + half
    if scaling.rounds_twice:
        total += np.where(shift > 31, np.where(centered < 0, -(2**30), 2**30), 0)
    scaled = np.where(shift > 63, 0, total >> amount)
    return np.clip((scaled + after).astype(np.int32), *scaling.bounds).reshape(value.shape)


@computes("tosa.table")
def _table(op: Operation, value: np.ndarray, table: np.ndarray) -> np.ndarray:
    if len(table) != (256 if value.itemsize == 1 else 513):
        raise ValueError(f"its table cannot have {len(table)} entries")
    if value.itemsize == 1:
        return table[_wide(value) + 128]
    # The upper 9 bits choose two entries, and the lower 7 a place between them.
    place, fraction = np.divmod(_wide(value) + 2**15, 128)
    entries = _wide(table)
    return entries[place] * (128 - fraction) + entries[place + 1] * fraction


@computes("tosa.resize")
def _resize(op: Operation, image: np.ndarray, *lists: np.ndarray) -> np.ndarray:
    taps = taps_of(op, lists, image.shape[1:3])
    image = image.astype(dtype_of(element_of(op.results[0])))
    for d in (2, 1):
        terms = []
        for rows, weights in taps[d]:
            term = image.take(rows, d)
            terms.append(term if weights is None else term * weights.reshape(-1, *[1] * (3 - d)))
        image = reduce(np.add, terms)
    return image
