"""Where a float value may stay partial without changing a number.

We may reorder a sum, and nothing else. Being linear on paper is not enough for that:

- Scaling each partial sum can overflow, or give 0 * inf, where scaling their total does not.
- Negating partial sums that cancel gives +0, where negating their total gives -0.
- Data that is only copied must not go through a float reduction, which may flush subnormals.
- A float of 8 bits or fewer may not hold a part of a sum, although it holds the total.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from xdsl.dialects.arith import FastMathFlagsAttr
from xdsl.dialects.utils import FastMathFlag
from xdsl.ir import Operation, SSAValue

from mesh_dialect.dialects.elements import is_float, is_tiny_float, real_part
from mesh_dialect.ir.shard_op import OPEN_SUMS
from mesh_dialect.ir.types import element_of, is_tensor
from mesh_dialect.rules.registry import rule_for
from mesh_dialect.rules.rule import ADDITIVE, ALL_KINDS, Linear, Rule
from mesh_dialect.runtime.constants import Evaluator
from mesh_dialect.sharding.reduction import Reduction
from mesh_dialect.solver.choices import Choice
from mesh_dialect.solver.graph import Graph, Node, NodeRole, Value

if TYPE_CHECKING:
    from numpy import ndarray

_ARITHMETIC = ALL_KINDS - {Reduction.SELECTION}
_ROUNDING = ADDITIVE | {Reduction.PRODUCT}
_SUM = Reduction.SUM
_INTERFACE = NodeRole.ARGUMENT, NodeRole.RESULT
_LEAST_NORMAL = 2.0**-126
"""Of f32 and bf16. Narrower types are widened for arithmetic, and so have nothing to flush."""


def _holds_floats(value: SSAValue) -> bool:
    return is_float(real_part(element_of(value)))


def _distinct(array: "ndarray") -> "ndarray":
    """Without the repeats of a broadcast."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def _shrinks(factors: Any, way: Linear, may_negate: bool) -> Any:
    """Of a number, or of each in an array."""
    sizes = abs(factors)
    shrinks = (sizes >= 1) & (sizes < float("inf")) if way.divides else sizes <= 1
    return shrinks & (factors.imag == 0) & (may_negate | (factors.real > 0))


def allows_reassociation(op: Operation) -> bool:
    flags = op.get_attr_or_prop("fastmath")
    return isinstance(flags, FastMathFlagsAttr) and FastMathFlag.REASSOC in flags.data


def _operands_of(value: Value) -> list[Value]:
    node = value.producer
    assert node is not None
    return [operand for port, operand in node.links if port < node.signature.operands]


def _results_from(value: Value) -> list[Value]:
    return [result for reader in value.readers for result in reader.node.results()]


def _grow(
    members: set[Value],
    candidates: list[Value],
    belongs: Callable[[Value], bool],
    affected: Callable[[Value], Iterable[Value]],
) -> None:
    """Until nothing more belongs, since a loop carries values around."""
    pending = candidates[::-1]
    refused = set[Value]()
    while pending:
        if belongs(value := pending.pop()):
            members.add(value)
            for other in affected(value) if refused else ():
                if other in refused:
                    refused.remove(other)
                    pending.append(other)
        else:
            refused.add(value)


def _survives(value: Value | None, copied: set[Value]) -> bool:
    """Whether a float reduction hands the elements on bit for bit."""
    if value is None or value.producer is not None:
        return value is not None and value not in copied
    return value.splat is not None and (value.splat == 0 or abs(value.splat) >= _LEAST_NORMAL)


def _takes_partial(node: Node, way: Linear, copied: set[Value]) -> bool:
    if way.kinds == ALL_KINDS:
        return all(_survives(node.ports[port], copied) for port in way.operands)
    for port in way.operands:
        if (value := node.ports[port]) and value.producer and value not in copied:
            return True
    return bool(node.signature.rule.reduced)


def _is_exposed(exposed: set[Value], value: Value) -> bool:
    for reader in value.readers:
        node = reader.node
        rule = node.signature.rule
        passes_on = False
        for way in rule.linear:
            if reader.port in way.operands and _SUM in way.kinds:
                if way.kinds == ADDITIVE and (rule.reduced or len(way.operands) > 1):
                    break  # It goes into a sum.
                passes_on = node.role not in _INTERFACE
        else:
            if not passes_on or not exposed.isdisjoint(node.results()):
                return True
    return False


def _is_copied(copied: set[Value], of_sums: bool, value: Value) -> bool:
    node = value.producer
    assert node is not None
    rule = node.signature.rule
    kinds = ADDITIVE if of_sums else _ARITHMETIC
    if node.fixed and node.fixed.shardings[0].partial:
        return node.fixed.shardings[0].kind not in kinds
    for port, pinned in rule.pinned:
        if port == value.port and pinned.partial:
            return pinned.kind not in kinds
    if node.role is NodeRole.ARGUMENT:
        return True
    if rule.reduced and not kinds.isdisjoint(rule.kinds):
        kept = rule.partly_updated
        return kept is not None and not _survives(node.ports[kept], copied)
    for way in rule.linear:
        if way.operands and not kinds.isdisjoint(way.kinds) and _takes_partial(node, way, copied):
            return False
    return True


def _rounds_no_parts(choice: Choice) -> bool:
    """Whether the op at most moves the parts of a sum or a product, and computes none."""
    signature = choice.signature
    results = choice.shardings[signature.operands :]
    if not any(each.partial and each.kind in _ROUNDING for each in results):
        return True
    passing = zip(signature.rule.linear, choice.shares[signature.factors :], strict=True)
    computes = any(axes and way.kinds != ALL_KINDS for way, axes in passing)
    return not computes and not any(choice.shares[factor] for factor in signature.rule.reduced)


def constrain_partial_floats(graph: Graph, constants: Evaluator) -> None:
    examples = {id(value.ssa.type): value.ssa for value in graph.values}
    types = {type_ for type_, example in examples.items() if _holds_floats(example)}
    floats = [value for value in graph.values if id(value.ssa.type) in types]
    exactness = _Exactness(floats, constants)
    for node in {value.producer: None for value in floats}:
        if node is None or node.fixed or node.role in (*_INTERFACE, NodeRole.FALLBACK):
            continue
        if node.role is NodeRole.ANNOTATION and OPEN_SUMS not in node.op.attributes:
            continue
        if node.signature.rule.linear or node.signature.rule.partly_updated is not None:
            node.constrain(partial(exactness.allows, node))
    tiny = {type_ for type_, example in examples.items() if is_tiny_float(element_of(example))}
    for node in {value.producer for value in floats if id(value.ssa.type) in tiny}:
        if node is not None and node.role is NodeRole.COMPUTE:
            node.constrain(_rounds_no_parts)


class _Exactness:
    def __init__(self, floats: list[Value], constants: Evaluator) -> None:
        self.constants = constants
        self._floats = floats
        self._copies: dict[bool, set[Value]] = {}

    @cached_property
    def _exposed(self) -> set[Value]:
        """The float tensors that are read by something other than a sum."""
        exposed: set[Value] = set()
        _grow(exposed, self._floats[::-1], partial(_is_exposed, exposed), _operands_of)
        return exposed

    def _copied(self, of_sums: bool) -> set[Value]:
        """Those in which some element is not the result of a sum, or of any reduction."""
        if (copied := self._copies.get(of_sums)) is None:
            copied = self._copies[of_sums] = set()
            _grow(copied, self._floats, partial(_is_copied, copied, of_sums), _results_from)
        return copied

    def allows(self, node: Node, choice: Choice) -> bool:
        rule = node.signature.rule
        kept = rule.partly_updated
        if kept is None and not choice.takes_partial:
            return True
        kind = choice.kind
        reduces = any(choice.shares[f] for f in rule.reduced)
        if reduces and kept is not None and not _survives(node.ports[kept], self._copied(False)):
            return False
        copied = self._copied(kind in ADDITIVE)
        return kind == Reduction.SELECTION or all(
            (
                _takes_partial(node, way, copied)
                or (way.kinds == ALL_KINDS and self._only_feeds_sums(node))
            )
            and (kind not in ADDITIVE or self._scales_exactly(node, way))
            for way, axes in zip(rule.linear, choice.shares[node.signature.factors :], strict=True)
            if axes
        )

    def _only_feeds_sums(self, node: Node) -> bool:
        return self._exposed.isdisjoint(node.results())

    def _scales_exactly(self, node: Node, way: Linear) -> bool:
        if way.kinds == ALL_KINDS:
            return True
        may_negate = self._only_feeds_sums(node)  # Then it amounts to a subtraction.
        op = node.op
        steps = [(op, node.signature.rule, way)]
        sources: dict[SSAValue, SSAValue] = {}
        # A body on scalars gets the operands' elements, and perhaps not those of an output.
        body = op.regions[0].first_block if op.regions else None
        if body is not None and not any(map(is_tensor, body.args)):
            sources = dict(zip(body.args, op.operands, strict=False))
            sums: set[SSAValue] = {
                body.args[port] for port in way.operands if port < len(body.args)
            }
            steps = list(self._linear_steps(op, sums)) or steps
        splats = {
            ssa: value.splat
            for ssa, value in zip(op.operands, node.ports, strict=False)
            if value and value.ssa is ssa and isinstance(value.splat, float)
        }
        return all(self._is_harmless(*step, sources, splats, may_negate) for step in steps)

    def _linear_steps(
        self, op: Operation, sums: set[SSAValue]
    ) -> Iterator[tuple[Operation, Rule, Linear]]:
        """The scalar ops of the body of `op` through which the partial `sums` pass."""
        for inner in op.regions[0].block.ops:
            seen = tuple(i for i, value in enumerate(inner.operands) if value in sums)
            if seen and inner.results and (rule := rule_for(inner, self.constants)):
                sums.update(inner.results)
                yield from ((inner, rule, way) for way in rule.linear if way.operands == seen)

    def _is_harmless(
        self,
        op: Operation,
        rule: Rule,
        way: Linear,
        sources: Mapping[SSAValue, SSAValue],
        splats: Mapping[SSAValue, float],
        may_negate: bool,
    ) -> bool:
        """Whether `op` scales by constants only, and by none that makes a number larger."""
        if allows_reassociation(op):
            return True
        for port, factor in enumerate(op.operands[: len(rule.operands)]):
            if port in way.operands or port in rule.unread or not _holds_floats(factor):
                continue
            if (source := sources.get(factor, factor)) in splats:  # Which spares loading NumPy.
                is_safe = _shrinks(splats[source], way, may_negate)
            elif (array := self.constants.of(source)) is not None:
                is_safe = _shrinks(_distinct(array).astype(complex), way, may_negate).all()
            else:
                is_safe = False
            if not is_safe:
                return False
        return may_negate or not way.negates
