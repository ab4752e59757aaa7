"""Runs functions with MLIR's own lowerings and JIT, as the judge of our kernels."""

import re
import subprocess
from pathlib import Path

import numpy as np
from support import BIN, peer_module, peer_tool

from mesh_dialect.dialects.elements import dtype_of
from mesh_dialect.ir.types import element_of, shape_of

PIPELINE = (
    "builtin.module(func.func(tosa-to-scf,tosa-to-linalg-named,tosa-to-linalg,tosa-to-arith,tosa-to-tensor,"
    "tosa-to-arith{include-apply-rescale},convert-elementwise-to-linalg,"
    "empty-tensor-to-alloc-tensor),"
    "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops},"
    "convert-bufferization-to-memref,convert-linalg-to-loops,"
    "expand-strided-metadata,lower-affine,convert-scf-to-cf,"
    "convert-complex-to-standard,"
    "convert-math-to-funcs,convert-math-to-llvm,convert-math-to-libm,convert-arith-to-llvm,"
    "convert-to-llvm,reconcile-unrealized-casts)"
)


def _tensor(shape, element):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def _constant(name, array, type_):
    own = _tensor(array.shape, element_of(type_))
    is_bool = array.dtype == bool
    data = str(array.tolist()).lower() if is_bool else f'"0x{array.tobytes().hex()}"'
    yield f"{name}_own = arith.constant dense<{data}> : {own}"
    yield f"{name} = tensor.cast {name}_own : {own} to {type_}"


def _print_bits(name, type_):
    shape = ["?" if size is None else size for size in shape_of(type_)]
    element = str(element_of(type_))
    if element[0] in "fb":
        bits = f"i{element.lstrip('bf')}"
        yield f"{name}_b = arith.bitcast {name} : {type_} to {_tensor(shape, bits)}"
        name, element = f"{name}_b", bits
    if element != "i64":
        cast = "index_cast" if element == "index" else "extui"
        types = f"{_tensor(shape, element)} to {_tensor(shape, 'i64')}"
        yield f"{name}_w = arith.{cast} {name} : {types}"
        name = f"{name}_w"
    yield f"{name}_u = tensor.cast {name} : {_tensor(shape, 'i64')} to tensor<*xi64>"
    yield f"func.call @printMemrefI64({name}_u) : (tensor<*xi64>) -> ()"


def _driver(calls):
    yield "func.func private @printMemrefI64(tensor<*xi64>)"
    yield "func.func @judge() {"
    for call, (function, inputs) in enumerate(calls):
        signature = function.function_type
        arguments = [f"%a{call}_{number}" for number in range(len(inputs))]
        results = [f"%r{call}_{number}" for number in range(len(signature.outputs))]
        for name, array, type_ in zip(arguments, inputs, signature.inputs, strict=True):
            yield from _constant(name, array, type_)
        callee = f"@{function.sym_name.data}({', '.join(arguments)})"
        yield f"{', '.join(results)} = func.call {callee} : {signature}"
        for name, type_ in zip(results, signature.outputs, strict=True):
            yield from _print_bits(name, type_)
    yield "return }"


def _output_of(command, text):
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:3000]
    return result.stdout


def _runner(*other_libraries):
    runner = peer_tool("mlir-runner-22")
    libraries = Path(runner).resolve().parents[1] / "lib"
    paths = [next(libraries.glob(f"libmlir_{name}_utils.so*")) for name in ("runner", "c_runner")]
    shared = ",".join(map(str, [*paths, *other_libraries]))
    return [runner, "-e=judge", "-entry-point-result=void", f"-shared-libs={shared}"]


def _numbers(printed):
    """Of one call of `printMemrefI64`."""
    header, data = printed.split("data =")
    shape = re.findall(r"\d+", re.search(r"sizes = \[(.*?)\]", header)[1])
    return np.array(list(map(int, re.findall(r"-?\d+", data))), np.int64).reshape(
        [*map(int, shape)]
    )


def _flattened(message):
    """LLVM 22 takes the first size of a buffer for the number of its elements."""
    call, buffer, others, type_, sizes, element = message.groups()
    shape = [*map(int, sizes.split("x"))]
    name = f"%flat{message.start()}"
    flat = f"memref<{np.prod(shape)}x{element}>"
    collapse = f"memref.collapse_shape {buffer} [{[*range(len(shape))]}] : {type_} into {flat}"
    return f"{name} = {collapse}\n{call}{name}{others}{flat}"


def run_on_mlir_ranks(text, ranks, folder):
    """What `@judge` prints on each rank, by upstream's own lowering of `shard` to MPICH."""
    peer_module("mpi4py")
    module = (
        f'module attributes {{dlti.map = #dlti.map<"MPI:Implementation" = "MPICH">}} {{{text}}}'
    )
    optimizer = peer_tool("mlir-opt-22")
    messages = _output_of([optimizer, "--convert-shard-to-mpi", "--canonicalize"], module)
    flat = re.sub(
        r"(mpi\.(?:send|recv)\()(%\w+)(.*?)(memref<([\dx]+)x(\w+)>)", _flattened, messages
    )
    output = _output_of([optimizer, f"--pass-pipeline={PIPELINE}"], flat)
    lowered = folder / "lowered.mlir"
    # The lowering leaves these behind, and the runner knows neither dialect.
    lowered.write_text(re.sub(r"attributes \{dlti.*?>\}|shard\.grid .*", "", output))
    launcher = [peer_tool(BIN / "mpiexec"), "-n", str(ranks), "-outfile-pattern", folder / "%r"]
    _output_of([*launcher, *_runner(BIN.parent / "lib/libmpi.so.12"), lowered], "")
    return [_numbers((folder / str(rank)).read_text()) for rank in range(ranks)]


def run_on_mlir(text, calls):
    """The exact results of each (function, inputs) in `calls`; `text` defines the functions."""
    optimizer = peer_tool("mlir-opt-22")
    driver = "\n".join(_driver(calls))
    opening = re.search(r"^module.*\{$", text, re.MULTILINE)
    split = opening.end() if opening else 0
    lowered = _output_of(
        [optimizer, f"--pass-pipeline={PIPELINE}"], f"{text[:split]}\n{driver}\n{text[split:]}"
    )
    printed = iter(_output_of(_runner(), lowered).split("Unranked Memref")[1:])

    def read(type_):
        dtype = dtype_of(element_of(type_))
        return _numbers(next(printed)).astype(f"u{dtype.itemsize}").view(dtype)

    return [[read(type_) for type_ in function.function_type.outputs] for function, _ in calls]
