"""A step's schedule, cut into equal moments for drawing."""

from collections.abc import Callable, Iterator
from math import ceil
from typing import NamedTuple

from xdsl.ir import Operation

from mesh_dialect.cost.scheduler import Span, StepTime
from mesh_dialect.ir.collective_base import CollectiveOp
from mesh_dialect.ir.collectives import AllSliceOp
from mesh_dialect.units import format_seconds

_MOMENTS = 600


class Moment(NamedTuple):
    """The shares of it that go to each activity, and the op that takes the most."""

    compute: float
    exposed: float
    hidden: float
    text: str
    line: int | None


class _Piece(NamedTuple):
    """A span as it is drawn, in moments."""

    span: Span
    start: float
    end: float


def _pieces(step: StepTime) -> Iterator[_Piece]:
    """One trip of a loop is stretched over all of them. What fits into a moment stays whole."""
    stack = [(step, 0.0, _MOMENTS / step.seconds)]
    while stack:
        body, origin, scale = stack.pop()
        for span in body.spans:
            start = origin + span.start * scale
            length = span.seconds * scale
            if span.body is not None and length > 1:
                stack.append((span.body, start, length / span.body.seconds))
            elif length:
                yield _Piece(span, start, start + length)


def _shares(span: Span) -> tuple[float, float]:
    """Of its time: in kernels, and in collectives."""
    if (body := span.body) is not None:
        return body.compute_seconds / body.seconds, sum(body.traffic.values()) / body.seconds
    sends = isinstance(span.op, CollectiveOp) and not isinstance(span.op, AllSliceOp)
    return not sends, sends


def moments_of(step: StepTime, line_of: Callable[[Operation], int | None]) -> list[Moment]:
    if not 0 < step.seconds < float("inf"):
        return []
    computing = [0.0] * _MOMENTS
    sending = [0.0] * _MOMENTS
    longest: dict[int, tuple[float, Span]] = {}
    for span, start, end in _pieces(step):
        computes, sends = _shares(span)
        for moment in range(int(start), min(ceil(end), _MOMENTS)):
            part = min(end, moment + 1) - max(start, moment)
            computing[moment] += computes * part
            sending[moment] += sends * part
            if moment not in longest or part > longest[moment][0]:
                longest[moment] = part, span
    moments = []
    for moment, (compute, sent) in enumerate(zip(computing, sending, strict=True)):
        span = longest[moment][1] if moment in longest else None
        exposed = max(1 - compute, 0)
        hidden = min(max(sent - exposed, 0), compute)
        text = f"{span.op.name}, {format_seconds(span.seconds)}" if span else ""
        line = line_of(span.op) if span else None
        moments.append(Moment(round(compute, 3), round(exposed, 3), round(hidden, 3), text, line))
    return moments
