"""From the output of `convert-mesh-to-mpi` to an object file, with LLVM 22's tools."""

import re
from collections.abc import Mapping
from pathlib import Path

from xdsl.dialects import func, llvm
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, UnregisteredAttr
from xdsl.ir import Attribute, Operation

from mesh_dialect.backends.llvm import c_runtime
from mesh_dialect.backends.llvm.llvm_tools import (
    find_c_compiler,
    find_tool,
    refuse_leftovers,
    run_passes,
    run_tool,
)
from mesh_dialect.backends.llvm.rewrites import optimize
from mesh_dialect.backends.llvm.rewrites.loop_order import TILE_SIZES
from mesh_dialect.backends.llvm.rewrites.shared_results import separate_results_for_any_passes
from mesh_dialect.backends.llvm.vector_math import vector_libraries, with_vector_math
from mesh_dialect.backends.scratch import scratch_folder
from mesh_dialect.diagnostics import MeshError
from mesh_dialect.dialects.elements import is_unsigned
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.properties import ints_in, name_of
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.ir.types import element_of, is_tensor
from mesh_dialect.passes.mesh_to_mpi.abi import ADAPTER_PREFIX
from mesh_dialect.passes.mesh_to_mpi.messages import POLL

# One-shot bufferization, with copies as loops. Its pass would call `memrefCopy` for them.
_BUFFERIZE_AND_TILE = """
module attributes {{transform.with_named_sequence}} {{
  transform.named_sequence @__transform_main(%tensors: !transform.any_op {{transform.consumed}}) {{
    %buffers = transform.bufferization.one_shot_bufferize layout{{IdentityLayoutMap}} %tensors
        {{bufferize_function_boundaries = true, allow_return_allocs_from_loops = true,
          memcpy_op = "linalg.copy"}} : (!transform.any_op) -> !transform.any_op
    {tilings}
    transform.yield
  }}
}}"""
_TILE = """
    %nests{n} = transform.structured.match attributes {{{key} = {attribute}}} in %buffers
        : (!transform.any_op) -> !transform.any_op
    %tiled{n}:{count} = transform.structured.tile_using_for %nests{n} tile_sizes {sizes}
        : (!transform.any_op) -> ({types})"""
_TO_LLVM = (
    # Each buffer is freed after its last use.
    "buffer-deallocation-pipeline,func.func(optimize-allocation-liveness)",
    "convert-bufferization-to-memref",
    "convert-linalg-to-loops,memref-expand,expand-strided-metadata,lower-affine,convert-scf-to-cf",
    # With calls for the arithmetic that LLVM lacks. Not arith-expand: its maximumf does not
    # order -0 below +0.
    "convert-complex-to-standard,convert-math-to-funcs,convert-math-to-llvm",
    "convert-math-to-libm,convert-arith-to-llvm,convert-to-llvm,reconcile-unrealized-casts",
)
_ADVICE = {
    **dict.fromkeys(("stablehlo", "chlo"), "run it with --backend xla"),
    **dict.fromkeys(("mesh", "shard", "sdy"), "add --convert-mesh-to-mpi"),
}
_FOREIGN_ATTRIBUTES = {*_ADVICE, "dlti"}
_TAKE_UNSIGNED = {
    *("concat", "gather", "identity", "pad", "reshape", "reverse", "scatter", "select", "slice"),
    *("tile", "transpose", "yield", "rescale"),
    *("add", "sub", "equal", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor"),
}
"""The tosa ops that are told of a sign, or give the same bits without one."""
_NO_OP = "mesh.compile_only"


def is_mpi_function(name: str) -> bool:
    return bool(re.fullmatch(rf"({ADAPTER_PREFIX})?MPI_\w+", name))


def runtime_libraries() -> list[Path]:
    """What compiled code calls, besides MPI and the C library."""
    folder = find_tool("mlir-runner").resolve().parents[1] / "lib"
    names = "libmlir_c_runner_utils.so*", "libmlir_float16_utils.so*"
    return [path for name in names for path in sorted(folder.glob(name))[:1]]


def _depends_on_unsigned(op: Operation) -> bool:
    """tosa defines no arithmetic on such types, and MLIR would read them as signed."""
    if op.regions or name_of(op).removeprefix("tosa.") in _TAKE_UNSIGNED:
        return False
    return any(is_unsigned(element_of(value)) for value in op.operands if is_tensor(value))


def refuse_foreign_ops(module: ModuleOp) -> None:
    known = re.findall(r"\w+", run_tool([find_tool("mlir-opt"), "--show-dialects"]))
    for op in module.walk():
        if (dialect := name_of(op).partition(".")[0]) in _ADVICE or dialect not in known:
            advice = _ADVICE.get(dialect, "lower it to upstream dialects, such as linalg, first")
            raise MeshError(f"LLVM cannot compile {name_of(op)}; {advice}", op)
        if dialect == "tosa" and _depends_on_unsigned(op):
            advice = "cast them to a wider integer without `u` first"
            raise MeshError(f"LLVM cannot compile {name_of(op)} on unsigned integers; {advice}", op)


def _is_foreign(attribute: object) -> bool:
    if isinstance(attribute, ArrayAttr):
        return any(map(_is_foreign, attribute.data))
    if isinstance(attribute, DictionaryAttr):
        return any(map(_is_foreign, attribute.data.values()))
    name = getattr(attribute, "name", "")
    return isinstance(attribute, UnregisteredAttr) or name.partition(".")[0] in _FOREIGN_ATTRIBUTES


def _without_foreign(attributes: Mapping[str, Attribute]) -> dict[str, Attribute]:
    return {key: value for key, value in attributes.items() if not _is_foreign(value)}


def _drop_foreign_attributes(module: ModuleOp) -> None:
    """They mean nothing to native code, and LLVM's tools refuse a dialect that they lack."""
    for op in module.walk():
        # A module's may describe another processor.
        op.attributes = {} if isinstance(op, ModuleOp) else _without_foreign(op.attributes)
        for key in ("arg_attrs", "res_attrs"):
            if isinstance(listed := op.properties.get(key), ArrayAttr):
                kept = (DictionaryAttr(_without_foreign(each.data)) for each in listed)
                op.properties[key] = ArrayAttr(kept)


def _stub_library(module: ModuleOp, folder: Path) -> Path:
    """mlir-runner wants a definition of all that is called, although it will call none of it."""
    declared = (name for name, f in functions_of(module).items() if not f.body.blocks)
    names = [name for name in declared if is_mpi_function(name) or name in c_runtime.PRODUCTS]
    source = "".join(f"void {name}(void) {{}}\n" for name in names)
    flags = ["-shared", "-fPIC", "-nostdlib", "-o", folder / "stubs.so", "-xc", "-"]
    run_tool([find_c_compiler(), *flags], source, TMPDIR=folder)
    return folder / "stubs.so"


def _our_pipeline(module: ModuleOp, folder: Path) -> str:
    wanted = (op.attributes[TILE_SIZES] for op in module.walk() if TILE_SIZES in op.attributes)
    tilings = []
    for n, attribute in enumerate(dict.fromkeys(wanted)):
        sizes = list(ints_in(attribute) or ())
        count = 1 + sum(map(bool, sizes))
        types = ", ".join(["!transform.any_op"] * count)
        tilings.append(
            _TILE.format(
                n=n, key=TILE_SIZES, attribute=attribute, sizes=sizes, count=count, types=types
            )
        )
    script = folder / "transform.mlir"
    script.write_text(_BUFFERIZE_AND_TILE.format(tilings="".join(tilings)))
    preload = f'transform-preload-library{{transform-library-paths="{script}"}}'
    # No pass may come before bufferization: see `rewrites/__init__.py`.
    return ",".join((preload, "transform-interpreter", *_TO_LLVM))


def _lower(module: ModuleOp, pipeline: str | None, output: Path) -> None:
    if pipeline is None:
        optimize(module)
        pipeline = _our_pipeline(module, output.parent)
        text = with_vector_math(module)
    else:
        separate_results_for_any_passes(module)
        pipeline = re.sub(r"(?s)^builtin\.module\((.*)\)$", r"\1", pipeline.strip())
        text = print_module(module, debuginfo=True)
    run_passes(pipeline, text, "--emit-bytecode", "-o", output)


def compile_object(module: ModuleOp, pipeline: str | None = None, blas: str | None = None) -> bytes:
    """For this machine's processor.

    `pipeline` has passes for `mlir-opt`, in place of our rewrites and passes. `blas` is the prefix
    of the BLAS that will be linked in, such as `cblas_`.
    """
    refuse_foreign_ops(module)
    module = module.clone()
    _drop_foreign_attributes(module)
    # mlir-runner is the one tool of its package that emits objects. It must run something.
    module.body.block.add_op(no_op := func.FuncOp(_NO_OP, ((), ())))
    no_op.body.block.add_op(func.ReturnOp())
    if poll := functions_of(module).get(POLL):
        poll.attributes["llvm.linkage"] = llvm.LinkageAttr("weak")  # The products in C call it.
    with scratch_folder("mesh-opt-") as folder:
        lowered, output = folder / "program.mlirbc", folder / "program.o"
        _lower(module, pipeline, lowered)
        libraries = [_stub_library(module, folder), *runtime_libraries(), *vector_libraries()]
        flags = [f"-e={_NO_OP}", "--entry-point-result=void", "--O2"]
        # Merging stores takes quadratic time in a call's arguments: a minute for a ResNet's.
        flags += ["--combiner-store-merging=false"]
        flags += [f"--shared-libs={','.join(map(str, libraries))}"]
        flags += ["--dump-object-file", f"--object-filename={output}"]
        try:
            run_tool([find_tool("mlir-runner"), *flags, lowered])
        except MeshError:
            refuse_leftovers(lowered, is_users_pipeline=pipeline is not None)
            raise
        return c_runtime.joined_with(output, functions_of(module), blas).read_bytes()
