"""From the output of `convert-mesh-to-mpi` to an object file, with LLVM 22's tools."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, UnregisteredAttr
from xdsl.ir import Attribute

from mesh_dialect.backends.scratch import scratch_folder
from mesh_dialect.diagnostics import MeshError, Position
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.properties import name_of
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.passes.mesh_to_mpi.abi import ADAPTER_PREFIX

PIPELINE = (
    # To linalg on tensors.
    "func.func(tosa-to-scf,tosa-to-linalg-named,tosa-to-linalg,tosa-to-tensor)",
    "func.func(tosa-to-arith{include-apply-rescale},convert-elementwise-to-linalg)",
    # To buffers, each freed after its last use.
    "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops "
    "function-boundary-type-conversion=identity-layout-map}",
    "buffer-deallocation-pipeline,func.func(optimize-allocation-liveness)",
    "convert-bufferization-to-memref",
    # To loops.
    "convert-linalg-to-loops,memref-expand,expand-strided-metadata,lower-affine,convert-scf-to-cf",
    # To LLVM, with calls for the arithmetic that it lacks. Not arith-expand: its maximumf
    # does not order -0 below +0.
    "convert-complex-to-standard,convert-math-to-funcs,convert-math-to-llvm",
    "convert-math-to-libm,convert-arith-to-llvm,convert-to-llvm,reconcile-unrealized-casts",
)
_ADVICE = {
    **dict.fromkeys(("stablehlo", "chlo"), "run it with --backend xla"),
    **dict.fromkeys(("mesh", "shard", "sdy"), "add --convert-mesh-to-mpi"),
}
_FOREIGN_ATTRIBUTES = {*_ADVICE, "dlti"}
_NO_OP = "mesh.compile_only"
_PLACE = r'"?(?P<file>[^"\n]+)"?:(?P<line>\d+):(?P<column>\d+)'
_ERROR = re.compile(rf"^{_PLACE}: error: (?P<cause>.*)", re.MULTILINE)
_LEFTOVER = re.compile(rf"(?:  |= )(?P<op>(?!llvm\.|builtin\.)\w+\.\w+ .*?) loc\([^\"]*{_PLACE}")


def find_tool(name: str) -> Path:
    for found in filter(None, map(shutil.which, (f"{name}-22", name))):
        if found.endswith("-22") or "LLVM version 22." in run_tool([found, "--version"]):
            return Path(found)
    raise MeshError(f"native code needs {name} of LLVM 22: apt install mlir-22-tools")


def is_mpi_function(name: str) -> bool:
    return bool(re.fullmatch(rf"({ADAPTER_PREFIX})?MPI_\w+", name))


def find_c_compiler() -> str:
    if (compiler := shutil.which("cc")) is None:
        raise MeshError("native code needs a C compiler, cc: apt install gcc")
    return compiler


def runtime_libraries() -> list[Path]:
    """What compiled code calls, besides MPI and the C library."""
    folder = find_tool("mlir-runner").resolve().parents[1] / "lib"
    names = "libmlir_c_runner_utils.so*", "libmlir_float16_utils.so*"
    return [path for name in names for path in sorted(folder.glob(name))[:1]]


def run_tool(command: Sequence[str | Path], text: str = "", **variables: str | Path) -> str:
    environment = {**os.environ, **variables}
    done = subprocess.run(
        command, input=text, capture_output=True, text=True, errors="replace", env=environment
    )
    if done.returncode == 0:
        return done.stdout
    lines = done.stderr.splitlines() or [f"status {done.returncode}"]
    cause = next((line for line in lines if "error" in line), lines[0])
    position = None
    if error := _ERROR.search(done.stderr):
        cause, position = error["cause"], _position(error)
    raise MeshError(f"{Path(command[0]).name} cannot compile this: {cause}", position)


def _position(found: re.Match[str]) -> Position:
    return Position(found["file"], int(found["line"]), int(found["column"]))


def _refuse_leftovers(lowered: Path) -> None:
    """MLIR's conversions skip what they cannot convert, and mlir-runner does not say where."""
    flags = ["--mlir-print-debuginfo", "--mlir-print-local-scope"]
    if left := _LEFTOVER.search(run_tool([find_tool("mlir-opt"), *flags, lowered])):
        raise MeshError(f"LLVM cannot compile this: {left['op']}", _position(left))


def refuse_foreign_ops(module: ModuleOp) -> None:
    known = re.findall(r"\w+", run_tool([find_tool("mlir-opt"), "--show-dialects"]))
    for op in module.walk():
        if (dialect := name_of(op).partition(".")[0]) in _ADVICE or dialect not in known:
            advice = _ADVICE.get(dialect, "lower it to upstream dialects, such as linalg, first")
            raise MeshError(f"LLVM cannot compile {name_of(op)}; {advice}", op)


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
    source = "".join(f"void {name}(void) {{}}\n" for name in filter(is_mpi_function, declared))
    flags = ["-shared", "-fPIC", "-nostdlib", "-o", folder / "stubs.so", "-xc", "-"]
    run_tool([find_c_compiler(), *flags], source, TMPDIR=folder)
    return folder / "stubs.so"


def compile_object(module: ModuleOp) -> bytes:
    """For this machine's processor."""
    refuse_foreign_ops(module)
    module = module.clone()
    _drop_foreign_attributes(module)
    # mlir-runner is the one tool of its package that emits objects. It must run something.
    module.body.block.add_op(no_op := func.FuncOp(_NO_OP, ((), ())))
    no_op.body.block.add_op(func.ReturnOp())
    passes = f"--pass-pipeline=builtin.module({','.join(PIPELINE)})"
    with scratch_folder("mesh-opt-") as folder:
        lowered, output = folder / "program.mlirbc", folder / "program.o"
        text = print_module(module, debuginfo=True)
        run_tool([find_tool("mlir-opt"), passes, "--emit-bytecode", "-o", lowered], text)
        libraries = ",".join(map(str, [_stub_library(module, folder), *runtime_libraries()]))
        flags = [f"-e={_NO_OP}", "--entry-point-result=void", f"--shared-libs={libraries}", "--O2"]
        flags += ["--dump-object-file", f"--object-filename={output}"]
        try:
            run_tool([find_tool("mlir-runner"), *flags, lowered])
        except MeshError:
            _refuse_leftovers(lowered)
            raise
        return output.read_bytes()
