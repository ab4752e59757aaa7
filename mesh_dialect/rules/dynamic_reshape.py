"""`tensor.reshape`, whose sizes are a tensor."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects import tensor
from xdsl.ir import Operation, SSAValue

from mesh_dialect.descriptions.movement import Reshape
from mesh_dialect.ir.types import element_of, is_tensor, shape_of
from mesh_dialect.rules.local.local_op import LocalOp
from mesh_dialect.rules.registry import rule_of
from mesh_dialect.rules.rule import NoRule, Rule
from mesh_dialect.rules.shapes import reshape


@rule_of("tensor.reshape")
def dynamic_reshape(op: Operation) -> Rule | NoRule | None:
    """As any reshape. A leading `?` stays split if neither side has another."""
    if not is_tensor(op.operands[0]) or not is_tensor(op.results[0]):
        return None

    def localize(local: LocalOp) -> Sequence[SSAValue]:
        build, listed = local.build, local.operands[1]
        given = [
            build.index_cast(build.element(listed, [d])) if size is None else size
            for d, size in enumerate(shape_of(op.results[0]))
        ]
        sizes = [build.index_cast(size, element_of(listed)) for size in local.result_sizes(given)]
        own = tensor.FromElementsOp.create(operands=sizes, result_types=[listed.type])
        local.operands[1] = build.value(own)
        return local.clone()

    rule = reshape(op, Reshape(()))
    return replace(rule, localize=localize) if isinstance(rule, Rule) else rule
