"""Rewrites that pay only if their parts end up on several stages, which only the cut can tell.

A function is first placed with all of them. If any was needless, it is placed again without those.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Block, Operation

from mesh_dialect.passes.pipeline.layout import Node
from mesh_dialect.passes.pipeline.strands import has_many_elements


class Guess(NamedTuple):
    key: Hashable
    """The same when the function is placed again. Guesses with one key stand or fall together."""
    parts: Sequence[Node | Block]


def _nodes(guess: Guess) -> Iterator[Node]:
    """Without the ops on single numbers, whose stage is a matter of a few bytes."""
    for part in guess.parts:
        if isinstance(part, Operation | Block):
            ops = part.walk()
            yield from (
                op for op in ops if any(map(has_many_elements, (*op.operands, *op.results)))
            )
        else:
            yield part


def needless(guesses: Sequence[Guess], stage: Mapping[Node, int]) -> set[Hashable]:
    """The keys of those whose parts all went to one stage."""
    useful = set()
    for guess in guesses:
        if len({stage[node] for node in _nodes(guess) if node in stage}) > 1:
            useful.add(guess.key)
    return {guess.key for guess in guesses} - useful
