"""mesh-opt: reads MLIR, runs passes over it, and prints it."""

import argparse
import gc
import re
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mesh_dialect.diagnostics import MeshError, MeshWarning
from mesh_dialect.dialects.context import make_context
from mesh_dialect.dialects.printer import ExactPrinter
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.dialects.resources import forget_blobs
from mesh_dialect.dialects.verifier import describe, verify_module
from mesh_dialect.ir.interface import INTERFACE
from mesh_dialect.passes.atomic import AtomicPass
from mesh_dialect.passes.registry import PASSES
from mesh_dialect.tools.cli import guarded_main, report
from mesh_dialect.tools.expectations import mismatches
from mesh_dialect.tools.files import read_source, write_output
from mesh_dialect.tools.opt_flags import SPLIT_MARKER, parse_arguments
from mesh_dialect.tools.pass_pipeline import available_passes

_SPLIT_LINE = re.compile(rf"^[ \t]*+{SPLIT_MARKER}(?!-)", re.MULTILINE)

_PARTITIONING = ("mesh-partition", "mesh-spmdization", "sharding-propagation")


class _Driver:
    def __init__(self, arguments: argparse.Namespace, passes: Sequence[ModulePass]) -> None:
        self.arguments = arguments
        self.passes = passes
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start

    def _print(self, module: ModuleOp) -> str:
        flags = self.arguments
        printer_class = ExactPrinter
        if flags.print_as_mlir_opt:
            from mesh_dialect.dialects.mlir_printer import MLIRPrinter

            printer_class = partial(MLIRPrinter, has_aliases=not flags.mlir_print_local_scope)
        most_elements = flags.mlir_elide_elementsattrs_if_larger
        printer = printer_class(
            flags.mlir_print_op_generic, flags.mlir_print_debuginfo, most_elements
        )
        with self._timed("print"):
            return printer.text_of(module)

    def _dump(self, when: str, pass_: ModulePass, module: ModuleOp) -> None:
        flags = vars(self.arguments)
        if flags[f"mlir_print_ir_{when}_all"] or pass_.name in flags[f"mlir_print_ir_{when}"]:
            title = f"// IR {when} {pass_.name}"
            if self.arguments.print_as_mlir_opt:
                subject = f"{when.title()} {type(pass_).__name__} ({pass_.name})"
                title = f"// -----// IR Dump {subject} //----- //"
            print(f"{title}\n{self._print(module)}", file=sys.stderr)

    @contextmanager
    def _counted(self, pass_: ModulePass, module: ModuleOp) -> Iterator[None]:
        if not self.arguments.mlir_pass_statistics:
            yield
            return
        before = Counter(op.name for op in module.walk())
        yield
        after = Counter(op.name for op in module.walk())
        print(f"{pass_.name}: {before.total()} -> {after.total()} ops", file=sys.stderr)
        for name in sorted(name for name in before | after if before[name] != after[name]):
            print(f"  {name}: {before[name]} -> {after[name]}", file=sys.stderr)

    def _apply(self, pass_: ModulePass, ctx: Context, module: ModuleOp) -> None:
        if pass_.name in _PARTITIONING and sys.stderr.isatty():
            _say_if_unannotated(pass_, module)
        self._dump("before", pass_, module)
        try:
            with self._counted(pass_, module), self._timed(pass_.name):
                (pass_.apply_in_place if isinstance(pass_, AtomicPass) else pass_.apply)(
                    ctx, module
                )
        except (MeshError, MemoryError):
            raise
        except Exception as error:
            if pass_.name in PASSES or sys.flags.dev_mode:
                raise
            raise MeshError(f"{pass_.name} failed: {describe(error)}", module) from error
        try:
            if self.arguments.verify_each:
                with self._timed("verify"):
                    verify_module(module)
        except MeshError as error:
            raise MeshError(f"after {pass_.name}: {error.message}", error.position) from error
        self._dump("after", pass_, module)

    def transform(self, text: str, name: str, first_line: int) -> bytes:
        forget_blobs()
        with self._timed("read"):
            ctx = make_context(self.arguments.allow_unregistered_dialect)
            module = read_module(text, name, ctx, first_line=first_line)
        if not self.arguments.split_input_file:
            gc.freeze()  # All that is there lives to the end, so no collection need scan it.
        form = None
        if self.arguments.print_as_mlir_opt and not self.arguments.emit_object:
            from mesh_dialect.passes.stand_in.mlir_form import MLIRForm

            form = MLIRForm(module, self.passes)
        for pass_ in self.passes:
            self._apply(pass_, ctx, module)
        if form:
            form.rewrite(ctx, module)
        if not self.arguments.emit_object:
            return self._print(module).encode()
        from mesh_dialect.backends.llvm.toolchain import compile_object

        with self._timed("compile"):
            return compile_object(module, blas="cblas_" if self.arguments.blas else None)

    def process(self, text: str, name: str, first_line: int) -> tuple[bytes, list[MeshError]]:
        """The output for one piece of the input, and its errors."""
        if not self.arguments.verify_diagnostics:
            try:
                return self.transform(text, name, first_line), []
            except MeshError as error:
                return b"", [error]
        output, errors = b"", []
        with warnings.catch_warnings(record=True) as caught:
            try:
                output = self.transform(text, name, first_line)
            except MeshError as error:
                errors.append(error)
        warned = [each.message for each in caught if isinstance(each.message, MeshWarning)]
        return output, mismatches([*warned, *errors], text, name, first_line)

    def run(self) -> int:
        name, text = read_source(self.arguments.file)
        outputs, failed, first_line = [], False, 1
        for piece in _pieces(text) if self.arguments.split_input_file else [text]:
            output, errors = self.process(piece, name, first_line)
            for error in errors:
                report(error)
                failed = True
            outputs.append(output)
            first_line += piece.count("\n")
        if not failed:
            write_output(self.arguments.output_file, f"{SPLIT_MARKER}\n".encode().join(outputs))
        if self.arguments.mlir_timing:
            for stage, seconds in [*self.seconds.items(), ("total", sum(self.seconds.values()))]:
                print(f"{seconds:9.4f} s  {stage}", file=sys.stderr)
        return int(failed)


def _say_if_unannotated(pass_: ModulePass, module: ModuleOp) -> None:
    from mesh_dialect.passes.support.importing import is_annotated

    if not is_annotated(module) and not any(INTERFACE in op.attributes for op in module.walk()):
        advice = "add mesh.shard ops, or put --mesh-annotate=plan=FILE.toml first"
        print(f"note: nothing is annotated, so {pass_.name} has no work; {advice}", file=sys.stderr)


def _pieces(text: str) -> list[str]:
    starts = [0, *(marker.start() for marker in _SPLIT_LINE.finditer(text))]
    return [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _run(argv: Sequence[str]) -> int:
    arguments, passes = parse_arguments(argv)
    if arguments.version:
        from importlib.metadata import version

        print(f"mesh-opt {version('mesh-opt')} (xDSL {version('xdsl')})")
    elif arguments.mpi_adapter:
        from mesh_dialect.passes.mesh_to_mpi.abi import ADAPTER

        print(ADAPTER)
    elif arguments.list_passes:
        print("\n".join(sorted(available_passes())))
    else:
        return _Driver(arguments, passes).run()
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return guarded_main(lambda: _run(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    sys.exit(main())
