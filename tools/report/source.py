"""Where a module's ops and values stand in the text that it was read from."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from mesh_dialect.descriptions.control import is_loop, loop_of
from mesh_dialect.diagnostics import position_in
from mesh_dialect.dialects.text.locations import position_and_written

# xDSL keeps no name such as %0, and drops the suffix of %x_1, so names are read from the text.
_NAME = r"%[\w$.-]+"
_SKIPPED = r'"(?:[^"\\\n]|\\.)*"|//.*'
_RESULTS = re.compile(rf"(?:{_NAME}(?:\s*:\s*\d+)?\s*,?\s*)+=")
_RESULT = re.compile(rf"({_NAME})(?:\s*:\s*(\d+))?")
_ARGUMENT = re.compile(rf"{_SKIPPED}|({_NAME})\s*:")
_CARRY = re.compile(rf"{_SKIPPED}|({_NAME})\s*=")


class SourceText:
    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        self.lines = text.split("\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self.lines)]

    def line_of(self, op: Operation) -> int | None:
        position = position_in(op.location)
        return position.line if position and position.file == self.name else None

    def line_at(self, offset: int) -> int:
        return bisect_right(self._starts, offset)

    def origins(self, module: ModuleOp) -> dict[int, str]:
        """For each line with a `loc(...)`, the place in the user's own code that it names."""
        found = {}
        for op in module.walk():
            position, written = map(position_in, position_and_written(op.location))
            if position and written and written != position:
                found.setdefault(position.line, f"{written.file}:{written.line}")
        return found

    def lines_of_caused(self, function: FuncOp) -> dict[Operation, int]:
        """The lines of the collectives whose location holds their cause, and so no position."""
        found = {}
        line = self.line_of(function) or 0
        for op in function.walk():
            if own := self.line_of(op):
                line = max(line, own)
            elif op.name.startswith("mesh."):
                start = re.compile(rf'\s*{_NAME}\s*=\s*"?{op.name}\b')
                later = (n for n in range(line, len(self.lines)) if start.match(self.lines[n]))
                line = found[op] = next(later, line - 1) + 1
        return found

    def names(self, op: Operation, line: int | None) -> Iterator[tuple[SSAValue, str, int]]:
        """The results of `op`, and the arguments of a function or loop, with name and line."""
        if line is None:
            return
        position = position_in(op.location)
        column = position.column - 1 if position else self.lines[line - 1].find("%")
        offset = self._starts[line - 1] + column
        if op.results and (listed := _RESULTS.match(self.text, offset)):
            names = [
                f"{name}#{index}" if count else name
                for name, count in _RESULT.findall(listed[0])
                for index in range(int(count or 1))
            ]
            yield from ((v, name, line) for v, name in zip(op.results, names, strict=False))
            offset = listed.end()
        if (isinstance(op, FuncOp) or is_loop(op)) and op.regions[0].blocks:
            has_types = isinstance(op, FuncOp) or self.text[offset : offset + 2].lstrip()[:1] == '"'
            pattern = _ARGUMENT if has_types else _CARRY
            yield from self._arguments(op.regions[0].blocks[0], pattern, offset)
        if (loop := loop_of(op)) and loop.forwards:
            yield from self._labelled_arguments(op.regions[1].block)

    def _labelled_arguments(self, block: Block) -> Iterator[tuple[SSAValue, str, int]]:
        """They stand after the last `^label` ahead of the block's first op."""
        position = position_in(block.first_op.location) if block.first_op else None
        if position is not None and position.file == self.name:
            label = self.text.rfind("^", 0, self._starts[position.line - 1] + position.column)
            yield from self._arguments(block, _ARGUMENT, max(label, 0))

    def _arguments(
        self, block: Block, pattern: re.Pattern[str], offset: int
    ) -> Iterator[tuple[SSAValue, str, int]]:
        matches = (match for match in pattern.finditer(self.text, offset) if match[1])
        for value, match in zip(block.args, matches, strict=False):
            yield value, match[1], self.line_at(match.start())
