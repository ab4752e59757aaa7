"""The work of mesh-run: choosing functions, partitioning, running, checking and reporting."""

import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.calls import defined_functions, entry_functions, find_function
from mesh_dialect.backends import Backend
from mesh_dialect.backends.choice import ENGINES, backend_named
from mesh_dialect.backends.mpi.cluster import is_follower, one_voice
from mesh_dialect.backends.stopwatch import Stopwatch
from mesh_dialect.diagnostics import MeshError, position_of, warn
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.dialects.verifier import verify_module
from mesh_dialect.ir.interface import is_partitioned
from mesh_dialect.ir.types import element_of, tensor_type
from mesh_dialect.machine.machine import Machine
from mesh_dialect.passes.annotate import AnnotatePass
from mesh_dialect.passes.shard_to_mesh import ShardToMeshPass
from mesh_dialect.passes.support.importing import runnable
from mesh_dialect.passes.support.unreached import erase_unreached
from mesh_dialect.progress import Progress
from mesh_dialect.runtime.check import Reference, check_without_original
from mesh_dialect.runtime.inputs import prepared_inputs
from mesh_dialect.runtime.mesh_shapes import match_mesh_shape
from mesh_dialect.runtime.npz import encode_results, read_arguments
from mesh_dialect.runtime.numbers import is_complex, is_float, is_inexact, widened
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.simulator import Run, require_global_signature, run_program
from mesh_dialect.runtime.tiling import Tiles, join_results
from mesh_dialect.tools.cli import partition_pass, report
from mesh_dialect.tools.files import read_source, write_output
from mesh_dialect.units import format_seconds

_MOST_LISTED_RESULTS = 8


def _entries(module: ModuleOp, options: Namespace) -> list[str]:
    if options.entry is not None:
        return [find_function(module, options.entry.removeprefix("@")).sym_name.data]
    functions = entry_functions(module) or defined_functions(module).values()
    names = [function.sym_name.data for function in functions]
    if not names:
        raise MeshError("the module has no function to run", module)
    if len(names) == 1 or (options.check and not options.inputs and not options.output):
        return names
    if "main" in names:
        return ["main"]
    listed = ", ".join(f"@{name}" for name in names[:20]) + ", ..." * (len(names) > 20)
    raise MeshError(f"choose a function with --entry: {listed}", module)


def _needed_by(entry: str, module: ModuleOp) -> ModuleOp:
    """A copy without the functions that `entry` does not reach: those may be refused."""
    copy = module.clone()
    erase_unreached(copy, lambda op: isinstance(op, FuncOp) and op.sym_name.data != entry)
    find_function(copy, entry).sym_visibility = None
    return copy


class _Job(NamedTuple):
    program: Program
    original: Program | None
    """None if the file's own function is what runs."""
    inputs: list[np.ndarray]


class _Runner:
    def __init__(self, options: Namespace) -> None:
        self.options = options
        self.is_leader = not (options.backend in ENGINES and is_follower())
        self.progress = Progress(self.is_leader)
        is_estimated = options.repeat and options.machine
        self.machine = Machine.load(options.machine) if is_estimated else None
        name, text = read_source(options.file)
        self.ctx = make_context(options.allow_unregistered_dialect)
        with self.progress.showing("reading"):
            self.module = read_module(text, name, self.ctx)
        if options.plan:
            AnnotatePass(options.plan).rewrite(self.ctx, self.module)
        self.entries = _entries(self.module, options)

    def _partitioned(self, module: ModuleOp) -> ModuleOp:
        with self.progress.showing("partitioning"):
            copy = module.clone()
            partition_pass(self.options).partition(self.ctx, copy)
            verify_module(copy)
        return copy

    def prepare(self, entry: str) -> _Job:
        options, source = self.options, _needed_by(entry, self.module)
        ShardToMeshPass().apply(self.ctx, source)
        written = Program(runnable(source), entry)
        module = self._partitioned(source) if _is_whole(written) else written.module
        if _is_whole(written) and not is_partitioned(find_function(module, entry)):
            module = runnable(module)  # Nothing is annotated, so nothing was imported.
        mesh_shapes: dict[str, tuple[int, ...]] = {}
        for mesh, shape in options.mesh_shape:
            mesh_shapes |= match_mesh_shape(module, {mesh: shape} if mesh else shape)
        program = Program(module, entry, mesh_shapes, options.per_device, written)
        require_global_signature(program)
        original = written.like(program) if _is_whole(written) and not options.per_device else None
        if options.backend == "sim" or (options.check and not original):
            program.check_memory()
        if options.check and original:
            original.check_memory()
        given = None
        if options.inputs:
            count = len(program.arguments) - len(program.defaults)
            given = read_arguments(options.inputs, count, checksums=self.is_leader)
        return _Job(program, original, prepared_inputs(program, given, options.seed, original))

    def run(self, job: _Job) -> None:
        program = job.program
        options = self.options
        stopwatch = Stopwatch(options.repeat or 0)
        run = None
        with self.progress.showing(f"running @{program.name}"):
            if options.backend == "sim":
                run = stopwatch.run(
                    lambda: run_program(program, job.inputs, options.seed, self.progress.on_op)
                )
                results = run.results
            else:
                tiles = Tiles(program, job.inputs, options.seed)
                backend = self._backend()
                module = program.bound_module()
                per_device = backend(module, program.name, program.mesh, tiles, stopwatch)
                if not per_device:
                    return  # Another rank of the cluster's job reports.
                results = join_results(program, per_device)
        lines = [_headline(program, run, options.backend), *_result_lines(program, results)]
        if run and options.replica_groups:
            lines += _group_lines(run)
        if options.repeat:
            lines.append(self._time_line(program, stopwatch.seconds))
        if options.check:
            with self.progress.showing(f"checking @{program.name}"):
                verdict, notes = self._check(job, results)
            for note in notes:
                warn(note, program.function)
            lines.append(f"  {verdict}")
        if options.output:
            write_output(options.output, encode_results(results, program.result_names))
        print("\n".join(lines), file=sys.stderr if options.output == "-" else sys.stdout)

    def _backend(self) -> Backend:
        options = self.options
        if options.backend == "llvm":
            return backend_named(
                "llvm", pipeline=options.llvm_pipeline, blas=options.blas, blocking=options.blocking
            )
        return backend_named(options.backend, blocking=options.blocking)

    def _time_line(self, program: Program, seconds: list[float]) -> str:
        median = format_seconds(float(np.median(seconds)))
        line = f"  a call takes {median}, the median of {len(seconds)}"
        if self.machine is None:
            return line
        from mesh_dialect.analysis.timing import estimate_step

        step = estimate_step(find_function(program.bound_module(), program.name), self.machine)
        return f"{line}; the estimate for {self.machine.name} is {format_seconds(step.seconds)}"

    def _check(self, job: _Job, results: Sequence[np.ndarray]) -> tuple[str, list[str]]:
        (program, original, inputs), seed, on_op = job, self.options.seed, self.progress.on_op
        if original:
            notes = Reference(original, inputs, seed, on_op=on_op).compare(program, results)
            if not program.interface:
                return "check passed, but nothing is sharded: both runs were on one device", notes
            pairs = zip(original.tolerances, results, strict=True)
            used = sorted({tolerance for tolerance, result in pairs if is_inexact(result.dtype)})
            bound = "within " + " or ".join(f"{t:g}" for t in used) if used else "exactly"
            return (
                f"check passed: the results match the original {bound}, and replicas agree",
                notes,
            )
        checked, notes = ["no assertion, index or division fails"], []
        if self.options.backend != "sim":
            notes = Reference(program, inputs, seed, "the simulator", on_op).compare(
                program, results
            )
            checked.append("the simulator gives the same")
        if not program.per_device:
            notes = check_without_original(program, inputs, results, seed)
            checked += ["replicas agree", "no result depends on padding or on the partial pieces"]
        return f"check passed, without an original to compare with: {'; '.join(checked)}", notes


def _is_whole(program: Program) -> bool:
    return not program.interface and not program.is_hand_written


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _headline(program: Program, run: Run | None, backend: str) -> str:
    ids = list(program.mesh.devices)
    if len(ids) > 2 and ids == list(range(ids[0], ids[-1] + 1)):
        devices = f"devices {ids[0]}..{ids[-1]}"
    else:
        devices = f"device{'s' * (len(ids) > 1)} {', '.join(map(str, ids))}"
    if run is None:
        return f"@{program.name} ran on {devices} with {backend.upper()}"
    return (
        f"@{program.name} ran on {devices}: {_counted(run.collectives, 'collective')}, "
        f"{_counted(math.ceil(run.bytes_sent), 'byte')} sent per device"
    )


def _result_lines(program: Program, results: Sequence[np.ndarray]) -> Iterator[str]:
    for number, array in enumerate(results[:_MOST_LISTED_RESULTS]):
        type_ = tensor_type(array.shape, element_of(program.result_types[number]))
        line = f"  {program.result_names[number]}: {type_}"
        if array.size == 1 and is_complex(array.dtype):
            line += f" = {array.item():.4g}"
        elif array.size:
            line += ", magnitudes" * is_complex(array.dtype)
            array = np.abs(array) if is_complex(array.dtype) else widened(array)
            with np.errstate(all="ignore"):
                ends = (array.min(), array.max())
            low, high = (f"{float(end):.4g}" if is_float(array.dtype) else int(end) for end in ends)
            line += f" = {low}" if array.size == 1 else f" from {low} to {high}"
        yield line
    if len(results) > _MOST_LISTED_RESULTS:
        yield f"  and {len(results) - _MOST_LISTED_RESULTS} more"


def _group_lines(run: Run) -> Iterator[str]:
    for op, local, devices in run.replica_groups:
        place = f" for line {position.line}" if (position := position_of(op)) else ""
        yield f"  {op.name}{place}: positions {local}, devices {devices}"


def run(options: Namespace) -> int:
    """The exit status. A function that fails does not keep the others from being checked."""
    together = one_voice if options.backend in ENGINES else nullcontext
    with together():
        runner = _Runner(options)
    status = 0
    for entry in runner.entries:
        try:
            with together():
                job = runner.prepare(entry)
            runner.run(job)
        except MeshError as error:
            sys.stdout.flush()
            report(error)
            status = 1
    return status
