"""`mesh-annotate`: shardings from a plan, so that nobody edits an exported file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseArrayBase,
    DictionaryAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    i32,
    i64,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect.analysis.donation import ALIASED, donated
from mesh_dialect.diagnostics import MeshError, errors_at
from mesh_dialect.dialects.properties import constant_attr
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.interface import DEFAULT_VALUE, is_partitioned
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import meshes_of, symbol_names
from mesh_dialect.ir.types import as_tensor_type, is_tensor, shape_of
from mesh_dialect.passes.annotate.from_python import reads_annotated
from mesh_dialect.passes.annotate.layer_dealing import NUMBER, deal, layer_number, runs_of
from mesh_dialect.passes.annotate.naming import entry_function, matches, selected, value_names
from mesh_dialect.passes.annotate.plan_file import SIDES, Entry, PlanFile, plan_from, read_plan
from mesh_dialect.passes.annotate.runs import Run
from mesh_dialect.passes.atomic import AtomicPass
from mesh_dialect.sharding.sharding import REPLICATED


def _lift_constants(function: FuncOp, patterns: Sequence[str]) -> list[list[str]]:
    """The constants of these names become arguments, so that a device can be given just its tile.

    Returns their names. Each keeps its value as an attribute, for runs that do not supply it.
    """
    block = function.body.block
    lifted = []
    attributes = list(function.arg_attrs or [DictionaryAttr({})] * len(block.args))
    for op in [op for op in block.ops if len(op.results) == 1 and is_tensor(op.results[0])]:
        if isinstance(op, ShardOp) or (value := constant_attr(op.results[0])) is None:
            continue
        found = getattr(op.location, "desc", None), getattr(value, "resource_handle", None)
        names = [name.data for name in found if isinstance(name, StringAttr)]
        names += filter(None, [op.results[0].name_hint])
        if any(matches(pattern, names) for pattern in patterns):
            Rewriter.replace_op(op, [], [block.insert_arg(op.results[0].type, len(block.args))])
            attributes.append(DictionaryAttr({DEFAULT_VALUE: value}))
            lifted.append(names)
    if lifted:
        function.arg_attrs = ArrayAttr(attributes)
        function.update_function_type()
    return lifted


class _Choice(NamedTuple):
    placement: Placement
    is_open: bool
    """The plan gives only the mesh, and leaves the sharding to the solver."""
    runs: tuple[Run, ...] = ()
    """Of a stack of layers. `placement` names the first one's mesh."""

    def annotation(self, value: SSAValue, for_users: bool) -> ShardOp:
        op = ShardOp(value, self.placement, for_users)
        if self.is_open and (rank := len(shape_of(as_tensor_type(value.type)))):
            op.attributes["open_dims"] = DenseArrayBase.from_list(i64, list(range(rank)))
        return op


def _matched(
    entry: Entry, side: str, values: Sequence[SSAValue], names: list[list[str]]
) -> dict[int, str | None]:
    """The values that `entry` speaks of, each with the mesh that it names for it."""
    numbered = [pattern for pattern in entry.patterns if entry.meshes and NUMBER in pattern]
    plain = [*entry.positions, *(pattern for pattern in entry.patterns if pattern not in numbered)]
    matched = dict.fromkeys(selected(plain, side, values, names), next(iter(entry.meshes), None))
    layers: dict[int, int] = {}
    for pattern in numbered:
        candidates = selected([pattern.replace(NUMBER, "*", 1)], side, values, names)
        found = {i: n for i in candidates if (n := layer_number(pattern, names[i])) is not None}
        if not found:
            raise ValueError(
                f"the pattern {pattern!r} matches no {side} with a number at `{NUMBER}`"
            )
        layers = found | layers
    dealt = deal(list({*layers.values()}), entry.meshes, entry.layers) if layers else {}
    return matched | {i: dealt[number] for i, number in layers.items()}


def _runs_in(stack: SSAValue, entry: Entry, plan: PlanFile, subject: str) -> tuple[Run, ...]:
    shape = shape_of(as_tensor_type(stack.type))
    if not shape or not all(shape):
        raise ValueError(f"{subject} is {stack.type}, but a stack needs known sizes, and layers")
    meshes = (plan.sub_meshes.get(name, plan.mesh) for name in entry.meshes)
    if len({(mesh.shape, mesh.axis_names) for mesh in meshes}) > 1:
        raise ValueError("the meshes that share a stack must have the same shape and axis names")
    return runs_of(shape[0] or 0, entry.meshes, entry.layers)


def _choose(
    plan: PlanFile, side: str, values: Sequence[SSAValue], names: list[list[str]]
) -> dict[int, _Choice]:
    """The first entry that gives a value a mesh decides that, and likewise for its sharding."""
    meshes: dict[int, str] = {}
    entries: dict[int, Entry] = {}
    runs: dict[int, tuple[Run, ...]] = {}
    for entry in plan.entries[side]:
        with errors_at(entry.place):
            for i, mesh in _matched(entry, side, values, names).items():
                if entry.is_stacked and i not in meshes:
                    runs[i] = _runs_in(values[i], entry, plan, f"{side} {i} ({names[i][0]})")
                    meshes[i] = runs[i][0].mesh
                if mesh is not None:
                    meshes.setdefault(i, mesh)
                if entry.written:
                    entries.setdefault(i, entry)
    chosen = {i: _Choice(Placement(name, REPLICATED), True) for i, name in meshes.items()}
    for i, entry in entries.items():
        with errors_at(entry.place, f"{side} {i} ({names[i][0]}): "):
            if plan.sub_meshes and i not in meshes:
                raise ValueError("it has a sharding, but no entry gives it a `mesh`")
            mesh = plan.sub_meshes.get(name := meshes.get(i, plan.mesh_name), plan.mesh)
            sharding = entry.sharding_on(mesh)
            sharding.check(mesh, shape_of(as_tensor_type(values[i].type)))
            chosen[i] = _Choice(Placement(name, sharding), False)
    return {i: own._replace(runs=runs.get(i, ())) for i, own in sorted(chosen.items())}


def _declare_meshes(module: ModuleOp, plan: PlanFile) -> None:
    entries = [entry for own in plan.entries.values() for entry in own]
    is_named = any(plan.mesh_name in entry.meshes or not plan.sub_meshes for entry in entries)
    meshes = {plan.mesh_name: plan.mesh} if is_named else {}
    start = InsertPoint.at_start(module.body.block)
    taken = symbol_names(module)
    for name, mesh in {**meshes, **plan.sub_meshes}.items():
        if name not in taken:
            Rewriter.insert_op(MeshOp(name, mesh), start)
        elif meshes_of(module).get(name) != mesh:
            message = f"the module has another @{name}; give the mesh another `name`"
            raise MeshError(message, plan.place)


def _donate(function: FuncOp, arguments: list[int], results: list[int]) -> None:
    """Each argument gives its buffer, and so its sharding, to its result."""
    if len(arguments) != len(results):
        raise ValueError(f"the tie has {len(arguments)} arguments, but {len(results)} results")
    attributes = list(function.arg_attrs or [DictionaryAttr({})] * len(function.args))
    pairs = {i: j for i, j in donated(function).items() if ALIASED in attributes[i].data}
    for i, j in zip(arguments, results, strict=True):
        types = function.args[i].type, function.function_type.outputs.data[j]
        if types[0] != types[1]:
            raise ValueError(f"argument {i} is {types[0]}, but result {j} is {types[1]}")
        if other := next((p for p in pairs.items() if (p[0] == i) != (p[1] == j)), None):
            raise ValueError(f"argument {other[0]} is already tied to result {other[1]}")
        pairs[i] = j
        attributes[i] = DictionaryAttr({**attributes[i].data, ALIASED: IntegerAttr(j, i32)})
    function.arg_attrs = ArrayAttr(attributes)


def annotate(module: ModuleOp, plan: PlanFile) -> None:
    function = entry_function(module, plan.function, plan.place)
    if is_partitioned(function):
        name = function.sym_name.data
        raise MeshError(f"@{name} is already partitioned; apply the plan to the original", function)
    block = function.body.blocks[0]
    terminator = block.last_op
    if len(function.body.blocks) != 1 or terminator is None:
        raise MeshError("cannot annotate a function that has several blocks", function)
    _declare_meshes(module, plan)
    with errors_at(plan.place):
        argument_names, result_names = (value_names(function, s, plan.names[s]) for s in SIDES)
    patterns = [
        pattern.replace(NUMBER, "*", 1) if entry.meshes else pattern
        for entry in plan.entries["argument"]
        for pattern in entry.patterns
    ]
    unmatched = [p for p in patterns if not any(matches(p, own) for own in argument_names)]
    argument_names += _lift_constants(function, unmatched)
    first = block.first_op or terminator
    results = list(terminator.operands)
    for tie in plan.ties:
        with errors_at(tie.place):
            arguments = selected(tie.arguments, "argument", block.args, argument_names)
            _donate(function, arguments, selected(tie.results, "result", results, result_names))
    stacks: dict[SSAValue, tuple[Run, ...]] = {}
    for i, choice in _choose(plan, "argument", block.args, argument_names).items():
        block.insert_op_before(op := choice.annotation(block.args[i], False), first)
        op.location = function.location
        stacks[op.result] = choice.runs
        block.args[i].replace_uses_with_if(
            op.result, lambda use, op=op: reads_annotated(use.operation, op)
        )
    for i, choice in _choose(plan, "result", results, result_names).items():
        block.insert_op_before(op := choice.annotation(terminator.operands[i], True), terminator)
        op.location = terminator.location
        terminator.operands[i] = op.result
        stacks[op.result] = choice.runs
    if stacks := {value: runs for value, runs in stacks.items() if len(runs) > 1}:
        from mesh_dialect.passes.pipeline.unstacking import unstack

        unstack(function, stacks)


def refuse_to_replace_applied_plan(path: str, module: ModuleOp) -> None:
    """A plan that we write leaves out what is annotated, so it would lose this one's entries."""
    if not os.path.isfile(path):
        return
    try:
        plan = read_plan(path)
    except MeshError:
        return
    meshes = {plan.mesh_name: plan.mesh, **plan.sub_meshes}
    declared = meshes_of(module)
    if any(declared.get(name) == mesh for name, mesh in meshes.items()):
        cause = "the program is annotated from this plan, whose entries would be lost"
        raise MeshError(f"cannot replace {path}: {cause}; write to another file", plan.place)


@dataclass(frozen=True)
class AnnotatePass(AtomicPass):
    """Adds meshes, and the shardings of one function's arguments and results, from a TOML plan."""

    name = "mesh-annotate"

    plan: str | os.PathLike | dict
    """The plan's path. In Python it may also be the plan itself, as a dict."""

    def rewrite(self, ctx: Context, module: ModuleOp) -> None:
        plan = self.plan
        annotate(module, plan_from(plan) if isinstance(plan, dict) else read_plan(os.fspath(plan)))
