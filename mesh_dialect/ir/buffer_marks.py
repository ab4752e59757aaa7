"""The marks on a function whose buffers we read as tensors, from which they are given back.

    func.func @f(%a: memref<8xf32>)

    func.func @f(%a: tensor<8xf32> {mesh.buffer = memref<8xf32>})
        -> (tensor<8xf32> {mesh.contents_of = 0})

A buffer that the function writes to has one more result, after its own: the last contents.
"""

from xdsl.dialects.builtin import IntegerAttr
from xdsl.dialects.func import FuncOp

BUFFER = "mesh.buffer"
"""On an argument or a result: the memref type that it had."""
CONTENTS_OF = "mesh.contents_of"
"""On a result: the number of the argument whose buffer holds it."""


def written_buffers(function: FuncOp) -> dict[int, int]:
    """For each result that was added, the argument that it is written to."""
    written = {}
    for number, entry in enumerate(function.res_attrs or ()):
        argument = entry.data.get(CONTENTS_OF)
        if isinstance(argument, IntegerAttr) and BUFFER not in entry.data:
            written[number] = argument.value.data
    return written


def output_names(function: FuncOp) -> list[str]:
    written = written_buffers(function)
    numbers = range(len(function.function_type.outputs))
    return [f"arg{written[n]}" if n in written else f"result{n}" for n in numbers]
