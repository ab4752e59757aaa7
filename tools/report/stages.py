"""The stages of a driver, as a table of figures and as a schedule for drawing."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects.func import CallOp
from xdsl.ir import Operation

from mesh_dialect.analysis.pipeline_timing import Bar
from mesh_dialect.analysis.summary import StageSummary
from mesh_dialect.units import format_bytes, format_flops, format_seconds

_NARROWEST = 1 / 1500
"""Of the step. Narrower bars are drawn together with their neighbours."""
_MOST_DEVICES = 8


class DrawnBar(NamedTuple):
    """In shares of the step."""

    start: float
    width: float
    busy: float
    """The share of its own width in which the stage works."""
    kind: str
    """`first` or `second` of a stage's tasks for a microbatch, `other`, `transfer` or `several`."""
    text: str
    line: int | None


def _devices(ids: Sequence[int]) -> str:
    if len(ids) > 2 and ids[-1] - ids[0] == len(ids) - 1:
        return f"{ids[0]}..{ids[-1]}"
    return ",".join(map(str, ids[:_MOST_DEVICES])) + ",…" * (len(ids) > _MOST_DEVICES)


def _columns(own: StageSummary) -> Iterator[tuple[str, str]]:
    summary = own.summary
    yield "Stage", own.stage.name
    yield "Devices", _devices(own.stage.devices)
    yield "Bytes sent", format_bytes(summary.bytes_sent)
    yield "Peak memory", format_bytes(summary.peak_bytes)
    yield "Activations", format_bytes(own.activation_bytes)
    yield "FLOPs", format_flops(summary.dot_flops + summary.convolution_flops)
    if summary.step:
        yield "Compute", format_seconds(summary.step.compute_seconds)
        yield "Exposed", format_seconds(summary.step.exposed_seconds)
    if own.idle_share is not None:
        yield "Idle" if summary.step else "Idle, by FLOPs", f"{own.idle_share:.0%}"


def stage_table(stages: Sequence[StageSummary]) -> list[list[str]]:
    """The headings, then a row for each stage. Empty without stages."""
    rows = [dict(_columns(own)) for own in stages]
    return [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []


def _grouped(bars: Sequence[Bar], narrowest: float) -> Iterator[list[Bar]]:
    group: list[Bar] = []
    for bar in bars:
        if group and bar.start + bar.seconds - group[0].start > narrowest:
            yield group
            group = []
        group.append(bar)
    yield from [group] if group else ()


def drawn_bars(own: StageSummary, line_of: Callable[[Operation], int | None]) -> list[DrawnBar]:
    repeated = [task.sym_name.data for task, runs in own.stage.tasks.items() if runs > 1]
    kinds = {name: ("first", "second")[number % 2] for number, name in enumerate(repeated)}
    drawn = []
    runs = Counter[str]()
    is_counted = True
    for group in _grouped(own.bars, own.duration * _NARROWEST):
        runs.update(b.op.callee.string_value() for b in group if isinstance(b.op, CallOp))
        op = group[0].op
        start = group[0].start
        length = group[-1].start + group[-1].seconds - start
        busy = sum(bar.busy_seconds for bar in group) / (length or 1)
        if op is None or len(group) > 1:
            op = None
            kind = "several"
            text = f"several tasks, busy for {busy:.0%}"
            is_counted &= all(bar.op for bar in group)
        elif isinstance(op, CallOp):
            name = op.callee.string_value()
            kind = kinds.get(name, "other")
            text = f"@{name}" + f", run {runs[name]}" * (name in kinds and is_counted)
        else:
            kind = "transfer"
            text = op.name
        text += f", {format_seconds(length)}" if own.summary.step else ""
        left = round(start / own.duration, 5)
        width = round(length / own.duration, 5)
        drawn.append(DrawnBar(left, width, round(busy, 3), kind, text, op and line_of(op)))
    return drawn
