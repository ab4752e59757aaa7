"""Programs for the back ends that start ranks. A launch takes seconds, so each holds many cases."""

import os
import re
import subprocess
import sys

import numpy as np
from partitioning import after
from support import BIN, DATA, ROOT

from mesh_dialect import AnnotatePass, print_module, simulate
from mesh_dialect.backends.llvm.toolchain import runtime_libraries
from mesh_dialect.backends.mpi.installation import find_mpicc, find_mpiexec
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.passes.mesh_to_mpi.abi import ADAPTER
from mesh_dialect.runtime.inputs import random_inputs
from mesh_dialect.runtime.numbers import float_info, integer_info, is_inexact
from mesh_dialect.runtime.poison import other_poison
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.tiling import Tiles, join_results
from mesh_dialect.runtime.tolerance import differs, doubled
from mesh_dialect.tools import mesh_opt

PROGRAMS = DATA / "programs"

MOVES = [
    ("all_gather", "[1, 0] gather_axis = 1", "4x32"),
    ("all_gather", "[] gather_axis = 0", "4x8"),
    ("all_slice", "[1, 0] slice_axis = 1", "4x2"),
    ("all_to_all", "[1, 0] split_axis = 1 concat_axis = 0", "16x2"),
    ("all_to_all", "[0] split_axis = 0 concat_axis = 1", "2x16"),
    ("all_to_all", "[1] split_axis = 1 concat_axis = 1", "4x8"),
    ("broadcast", "[1, 0] root = [1, 0]", "4x8"),
    ("gather", "[0] gather_axis = 1 root = [1]", "4x16"),
    ("scatter", "[1] scatter_axis = 1 root = [1]", "4x4"),
    ("shift", "[0, 1] shift_axis = 1 offset = -3 rotate", "4x8"),
    ("shift", "[0] shift_axis = 0 offset = 1", "4x8"),
    ("collective_permute", "[0, 1] target_axes = [1, 0]", "4x8"),
    ("collective_permute", "[0, 1] pairs = [[0, 3], [3, 1]]", "4x8"),
]
ELEMENTS = ["f16", "bf16", "f32", "f64", "i1", "i8", "ui16", "i32", "ui64", "index"]
ELEMENTS += ["f8E4M3FN", "f8E5M2", "f8E4M3", "f8E3M4", "i4", "ui2", "complex<f32>", "complex<f64>"]
MESSAGES = """
    %me = mesh.process_multi_index on @m axes = [1] : index
    %one = arith.constant 1 : index
    %other = arith.subi %one, %me : index
    %sent = mesh.send %f32 on @m mesh_axes = [1] destination = [%other] : (tensor<4x8xf32>, index) -> tensor<4x8xf32>
    %got = mesh.recv %f32 on @m mesh_axes = [1] source = [%other] : (tensor<4x8xf32>, index) -> tensor<4x8xf32>
    %wide = mesh.all_reduce %bf16 on @line mesh_axes = [0] : tensor<4x8xbf16> -> tensor<4x8xf64>"""


def under_mpiexec(ranks, *command, mpiexec=None):
    variables = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_mpi_yield_when_idle": "1",  # Other tests share the cores.
    }
    return subprocess.run(
        [mpiexec or find_mpiexec(), "-n", str(ranks), *map(str, command)],
        capture_output=True,
        text=True,
        timeout=240,
        stdin=subprocess.DEVNULL,
        env=os.environ | variables,
    )


def c_program(folder, text, source, *flags):
    """Links `source` with the program `text`, by the standard ABI if this MPI has that."""
    adapter = not (BIN / "mpicc_abi").exists()
    (folder / "program.mlir").write_text(text)
    (folder / "main.c").write_text(source)
    passes = [f"--convert-mesh-to-mpi=adapter={int(adapter)}", "--emit-object"]
    assert mesh_opt.main([str(folder / "program.mlir"), *passes, "-o", str(folder / "f.o")]) == 0
    compiler = [find_mpicc(), ADAPTER] if adapter else [BIN / "mpicc_abi"]
    libraries = runtime_libraries()
    flags = ["-no-pie", f"-Wl,-rpath,{libraries[0].parent}", *flags]
    subprocess.run([*compiler, "main.c", "f.o", *libraries, *flags, "-lm"], cwd=folder, check=True)
    return folder / "a.out"


def argument(element):
    return "%" + element.replace("<", "_").rstrip(">")


def collectives_on(element):
    yield from MOVES if element in ("bf16", "i1", "i32", "complex<f64>") else ()
    kinds = ["sum", "max", "min", "product"] + ["average"] * (element != "i1")
    for kind in kinds + ["bitwise_and", "bitwise_or", "bitwise_xor"] * ("f" not in element):
        yield "all_reduce", f"[0, 1] reduction = <{kind}>", "4x8"
        yield "reduce_scatter", f"[1, 0] reduction = <{kind}> scatter_axis = 1", "4x2"
        yield "reduce", f"[0] reduction = <{kind}> root = [1]", "4x8"


def every_collective(elements=ELEMENTS):
    lines, results = [MESSAGES], {"%got": "tensor<4x8xf32>", "%wide": "tensor<4x8xf64>"}
    for element in elements:
        for name, fields, shape in collectives_on(element):
            source, target = f"tensor<4x8x{element}>", f"tensor<{shape}x{element}>"
            types = f"({source}) -> {target}" if "root" in fields else f"{source} -> {target}"
            types = source if name == "collective_permute" else types
            results[f"%r{len(lines)}"] = target
            lines.append(
                f"%r{len(lines)} = mesh.{name} {argument(element)} on @m mesh_axes = {fields} : {types}"
            )
    arguments = ", ".join(f"{argument(element)}: tensor<4x8x{element}>" for element in ELEMENTS)
    types, body = ", ".join(results.values()), "\n".join(lines)
    text = f"""
        mesh.mesh @m(shape = 2x2) {{device_ids = array<i64: 3, 1, 0, 2>}}
        mesh.mesh @line(shape = 4)
        func.func @f({arguments}) -> ({types}) {{
          {body}
          return {", ".join(results)} : {types}
        }}"""
    return read_module(text), ["recv", *lines]


def assert_agrees(backend, module, lines):
    """With the simulator, wherever that defines a result. `lines` has a name for each result."""
    program = Program(module, "f", per_device=True)
    inputs = random_inputs(program)
    for array in inputs:
        if array.shape[1:] != (4, 8):
            continue
        if is_inexact(array.dtype):
            array[range(4), 0, range(4)] = np.nan
            array[:, 1] = -0.0
            array[range(4), 1, range(4)] = 0.0
        elif array.dtype.kind == "u":
            array[range(4), 0, range(4)] = integer_info(array.dtype).max
    expected = simulate(module, "f", inputs, per_device=True).results
    if not (tiles := backend(module, "f", program.mesh, Tiles(program, inputs))):
        return
    with other_poison():
        others = simulate(module, "f", inputs, per_device=True).results
    actual = join_results(program, tiles)
    for line, ours, simulated, other in zip(lines, actual, expected, others, strict=True):
        assert (ours.dtype, ours.shape) == (simulated.dtype, simulated.shape), line
        defined = ~differs(simulated, other, 0)
        ours, simulated = ours[defined], simulated[defined]
        assert ours.size or not defined.size, line
        if not is_inexact(ours.dtype):
            np.testing.assert_array_equal(ours, simulated, line)
            continue
        rounds = any(f"<{kind}>" in line for kind in ("sum", "product", "average"))
        bound = 4 * float(float_info(ours.dtype).eps) * rounds
        ours, simulated = doubled(ours), doubled(simulated)
        np.testing.assert_allclose(ours, simulated, bound, bound, err_msg=line)
        if "complex" not in line:
            zeros = (ours == 0) & (simulated == 0) & (not rounds or "%f32" in line)
            assert (np.signbit(ours) == np.signbit(simulated))[zeros].all(), line
    print("all agree")


def all_programs(mesh, stablehlo=True):
    """The MLP, the uneven case, the training step and the heat equation, called by one @main."""
    texts = [(PROGRAMS / f"{name}.mlir").read_text() for name in ("mlp", "uneven", "training_step")]
    if not stablehlo:
        plan = AnnotatePass(str(ROOT / "examples/fully_sharded.toml"))
        module = after((ROOT / "examples/training_step.mlir").read_text(), plan)
        texts[-1] = re.sub(r"<@\w+", "<@m", print_module(functions_of(module)["step"]))
    texts.append((ROOT / "examples/heat.mlir").read_text().replace("@devices", "@m"))
    text = "".join(texts).replace("mesh.mesh @m(shape = 4)", "").replace("func @", "func private @")
    text = f"mesh.mesh @m{mesh}\n{text}"
    return with_main(text)


def with_main(text):
    """Adds a @main that calls each function whose name does not start with `_`."""
    arguments, results, calls = {}, {}, ""
    for name, function in functions_of(read_module(text)).items():
        if name.startswith("_"):
            continue
        signature = function.function_type
        given = {f"%{name}_in{n}": str(type_) for n, type_ in enumerate(signature.inputs)}
        taken = {f"%{name}_out{n}": str(type_) for n, type_ in enumerate(signature.outputs)}
        calls += f"{', '.join(taken)} = func.call @{name}({', '.join(given)}) : {signature}\n"
        arguments, results = arguments | given, results | taken
    types = ", ".join(results.values())
    return f"""{text}
        func.func @main({", ".join(map(": ".join, arguments.items()))}) -> ({types}) {{
          {calls} return {", ".join(results)} : {types}
        }}"""
