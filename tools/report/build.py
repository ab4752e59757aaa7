"""From a file to its report: read it, partition it if need be, and count."""

import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mesh_dialect.analysis.calls import defined_functions, entry_functions
from mesh_dialect.analysis.summary import Costs, Transfer
from mesh_dialect.diagnostics import MeshError, MeshWarning, position_of
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.ir.cause import Cause, read_cause
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.interface import GlobalTensor, is_partitioned, read_interface
from mesh_dialect.ir.symbols import meshes_of, modules_in
from mesh_dialect.ir.types import element_of, shape_of
from mesh_dialect.passes.partition import PartitionPass
from mesh_dialect.passes.propagation import value_shardings
from mesh_dialect.passes.support.importing import import_annotations, is_annotated
from mesh_dialect.tools.files import read_source
from mesh_dialect.tools.progress import Progress
from mesh_dialect.tools.report.links import set_links
from mesh_dialect.tools.report.model import Collective, Function, MemoryPoint, Note, Report, Value
from mesh_dialect.tools.report.source import SourceText


@dataclass(frozen=True)
class Options:
    partition: PartitionPass
    entry: str | None = None
    bandwidths: tuple[float, ...] = ()
    latencies: tuple[float, ...] = ()
    with_values: bool = False
    allow_unregistered: bool = False


def _functions(module: ModuleOp) -> list[FuncOp]:
    return list(defined_functions(module).values())


def _entries(module: ModuleOp, wanted: str | None) -> list[FuncOp]:
    functions = _functions(module)
    public = entry_functions(module)
    if wanted is None:
        return public or functions
    if named := [f for f in functions if f.sym_name.data == wanted.removeprefix("@")]:
        return named
    known = ", ".join(f"@{f.sym_name.data}" for f in (public or functions)[:10])
    raise MeshError(f"there is no function @{wanted.removeprefix('@')}; try {known}", module)


def _group(op: CollectiveOp) -> str:
    mesh, size = op.find_mesh(), op.group_size()
    if mesh.axis_names:
        axes = ", ".join(mesh.axis_names[number] for number in op.axes)
    else:
        axes = f"{'axis' if len(op.axes) == 1 else 'axes'} {', '.join(map(str, op.axes))}"
    return f"{op.kind or ''} over {axes} of @{op.mesh_name} ({size or '?'} devices)".lstrip()


def _line_in(place: str) -> int | None:
    match = re.match(r"line ([0-9]{1,12})\b", place)
    return int(match[1]) if match else None


class _Describer:
    """Ties the ops of the partitioned module to the lines of the file."""

    def __init__(self, source: SourceText, module: ModuleOp) -> None:
        """`module` is as it was read."""
        self.source, self.costs = source, Costs()
        self._origins = source.origins(module)
        given = [function for function in _functions(module) if is_partitioned(function)]
        self._given_names = {function.sym_name.data for function in given}
        self._caused_lines: dict[FuncOp, dict[Operation, int]] = {}

    def _came_partitioned(self, function: Operation | None) -> bool:
        return isinstance(function, FuncOp) and function.sym_name.data in self._given_names

    def _line(self, op: Operation, cause: Cause | None = None) -> tuple[int | None, str]:
        """The op's line in the file, and where it came from before."""
        cause = cause or read_cause(op)
        function = op.parent_op()
        while function is not None and not isinstance(function, FuncOp):
            function = function.parent_op()
        if cause and isinstance(function, FuncOp) and self._came_partitioned(function):
            if function not in self._caused_lines:
                self._caused_lines[function] = self.source.lines_of_caused(function)
            origin = (
                f"{cause.place} of the annotated file" if _line_in(cause.place) else cause.place
            )
            return self._caused_lines[function].get(op), origin
        line = _line_in(cause.place) if cause else self.source.line_of(op)
        return line, self._origins.get(line or 0, "")

    def _collectives(self, transfers: Mapping[Transfer, int]) -> Iterator[Collective]:
        for cause, run in groupby(transfers, lambda transfer: read_cause(transfer.op)):
            for steps in _reshardings(list(run)):
                for number, transfer in enumerate(steps, 1):
                    op, runs = transfer.op, transfers[transfer]
                    line, origin = self._line(op, cause)
                    yield Collective(
                        transfer.kind,
                        _group(op),
                        op.mesh_name,
                        op.axes,
                        runs,
                        transfer.bytes_sent * runs,
                        None if transfer.seconds is None else transfer.seconds * runs,
                        f"{op.input.type} -> {op.result.type}",
                        line,
                        origin,
                        cause,
                        f"step {number} of {len(steps)}" if cause and len(steps) > 1 else "",
                    )

    def _fallbacks(self, function: FuncOp) -> list[Note]:
        notes = []
        for reached in self.costs.reached(function):
            interface = read_interface(reached)
            for message in interface.fallbacks if interface else ():
                line = None if self._came_partitioned(reached) else _line_in(message)
                notes.append(Note(line, message.partition(": ")[2] if line else message))
        return list(dict.fromkeys(notes))

    def function(self, function: FuncOp) -> Function:
        transfers, interface = self.costs.transfers(function), read_interface(function)
        collectives = sorted(self._collectives(transfers), key=lambda c: -c.bytes_sent)
        sending = {transfer.op for transfer in transfers}
        caveats = (Note(self._line(c.op)[0], c.message) for c in self.costs.caveats(function))
        return Function(
            function.sym_name.data,
            position_of(function),
            interface.meshes if interface else tuple(dict.fromkeys(c.mesh for c in collectives)),
            self.costs.summary(function),
            collectives,
            self._fallbacks(function),
            list(dict.fromkeys(caveats)),
            [
                MemoryPoint(held, op.name, self._line(op)[0], op in sending)
                for op, held in self.costs.liveness.live_bytes(function).items()
            ],
        )


def _reshardings(transfers: list[Transfer]) -> Iterator[list[Transfer]]:
    """Cuts neighbours of one cause into chains, where each step works on the last one's result."""
    chain: list[Transfer] = []
    for transfer in transfers:
        if chain and not _follows(transfer.op.input, chain[-1].op):
            yield chain
            chain = []
        chain.append(transfer)
    yield chain


def _follows(value: SSAValue, earlier: Operation) -> bool:
    """Only slices, pads and reshapes stand between two steps, each with the tensor first."""
    op = value.owner
    while isinstance(op, Operation) and op is not earlier:
        if not op.operands or not op.name.startswith(("tensor.", "mesh.all_slice")):
            return False
        op = op.operands[0].owner
    return op is earlier


def _recorded_tensors(function: FuncOp) -> dict[SSAValue, GlobalTensor]:
    """What a partitioned function still knows of its values: its arguments and its results."""
    interface, returned = read_interface(function), function.get_return_op()
    if interface is None:
        return {}
    values = (*function.args, *(returned.operands if returned else ()))
    tensors = zip(values, interface.arguments + interface.results, strict=False)
    return {value: tensor for value, tensor in tensors if tensor}


def _values(
    ctx: Context, source: SourceText, module: ModuleOp
) -> tuple[list[Value], list[tuple[str, int]]]:
    with warnings.catch_warnings(action="ignore", category=MeshWarning):
        placements = value_shardings(ctx, module)
    tensors = {v: GlobalTensor(shape_of(v), placement) for v, placement in placements.items()}
    values, unplaced = [], []
    for function in _functions(module):
        tensors |= _recorded_tensors(function)
        caused = source.lines_of_caused(function)
        for op in function.walk():
            for value, name, line in source.names(op, source.line_of(op) or caused.get(op)):
                if value in tensors:
                    shape, placement = tensors[value]
                    element = str(element_of(value))
                    values.append(
                        Value(function.sym_name.data, name, line, shape, element, placement)
                    )
                else:
                    unplaced.append((name, line))
    return values, unplaced


def _program_in(file: ModuleOp) -> ModuleOp:
    modules = [module for module in modules_in(file) if _functions(module)]
    if not modules:
        raise MeshError("the file defines no function to report on", file)
    if len(modules) > 1:
        raise MeshError("a report is about one module, but this is a second", modules[1])
    return modules[0]


def _partition(ctx: Context, module: ModuleOp, partition: PartitionPass) -> None:
    import_annotations(ctx, module)
    if not is_annotated(module):
        return  # Per-device code is reported as it stands, so it must not be optimized.
    with warnings.catch_warnings(record=True) as caught:
        partition.rewrite(ctx, module)
    # The report lists the fallbacks itself.
    interfaces = filter(None, map(read_interface, _functions(module)))
    listed = {text.partition(": ")[2] for each in interfaces for text in each.fallbacks}
    for warning in (each.message for each in caught):
        if isinstance(warning, MeshWarning) and warning.message not in listed:
            warnings.warn(warning, stacklevel=1)


def build_report(path: str | None, options: Options, progress: Progress) -> Report:
    source, ctx = SourceText(*read_source(path)), make_context(options.allow_unregistered)
    with progress.stage("reading"):
        module = _program_in(read_module(source.text, source.name, ctx))
    came_partitioned = any(map(is_partitioned, _functions(module)))
    describer, values, unplaced = _Describer(source, module), [], []
    if options.with_values:
        with progress.stage("placing values"):
            values, unplaced = _values(ctx, source, module)
    with progress.stage("partitioning"):
        _partition(ctx, module, options.partition)
    with progress.stage("counting"):
        set_links(module, options.bandwidths, options.latencies)
        entries = {f: describer.function(f) for f in _entries(module, options.entry)}
        helpers = [] if options.entry else [f for f in _functions(module) if f not in entries]
        return Report(
            source.name,
            source.lines,
            meshes_of(module),
            list(entries.values()),
            {function.sym_name.data: describer.costs.summary(function) for function in helpers},
            values,
            unplaced,
            came_partitioned,
        )
