"""A transformer's training step in the layout of a published run, as an annotated module.

The layout is pinned as Megatron and FSDP define it. Each weight is stored flat for each
tensor-parallel rank, as FSDP does, so that any number of devices divides it.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import BlockArgument
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect import Mesh, read_module
from mesh_dialect.analysis.calls import defined_functions
from mesh_dialect.dialects.context import make_context
from mesh_dialect.ir.attributes import ShardingAttr
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import meshes_of
from mesh_dialect.passes.sdy_to_mesh import SdyToMeshPass

_BATCH = "fsdp"
"""Within one data-parallel replica."""
_SCORES = (_BATCH, "tp", None, "cp")
_KEPT_FOR_BACKWARD = {
    "full": (),
    "all but weight matmuls": ("matmul",),
    "attention only": ("matmul", "pointwise"),
    "none": ("matmul", "pointwise", "attention"),
}
_LAYER = ("qkv", "out", "up", "down")
_IN_RANGE = {"allow_negative_indices": False}

Spec = tuple[Any, ...]
Weights = dict[str, Any]
Keep = Callable[[str, Any], Any]
"""Is shown each tensor that the backward pass could keep, with its kind."""


def _normalize(x: Any) -> Any:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


# A kept tensor takes the place of the recomputed one, which is left with only its derivative.
_recalled = jax.custom_jvp(lambda computed, kept: kept)
_recalled.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def _gelu(x: Any) -> Any:
    return x * jax.lax.logistic(1.702 * x)


def _swiglu(x: Any) -> Any:
    gate, hidden = jnp.split(x, 2, -1)
    return gate * jax.lax.logistic(gate) * hidden


def _rows(stacks: Any, number: Any) -> Any:
    zero = number * 0  # One op, where each literal would become its own.

    def row(stack: Any) -> Any:
        corner, shape = [number] + [zero] * (stack.ndim - 1), (1, *stack.shape[1:])
        return jax.lax.squeeze(jax.lax.dynamic_slice(stack, corner, shape, **_IN_RANGE), [0])

    return jax.tree.map(row, stacks)


def _with_rows(stacks: Any, rows: Any, number: Any) -> Any:
    zero = number * 0

    def with_row(stack: Any, row: Any) -> Any:
        corner, piece = [number] + [zero] * row.ndim, row.reshape(1, *row.shape)
        return jax.lax.dynamic_update_slice(stack, piece, corner, **_IN_RANGE)

    return jax.tree.map(with_row, stacks, rows)


def _repeat(body: Callable[..., Any], trips: int, *carried: Any) -> Any:
    """A scan would lower to a function for each stack, which takes longer to partition."""
    start = 0, *carried
    return jax.lax.while_loop(lambda c: c[0] < trips, lambda c: (c[0] + 1, *body(*c)), start)[1:]


@cache
def _on_stage(stage: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """JAX has one mesh, so a function's name tells `_move_to_stages` where it belongs."""

    def named(*arguments: Any) -> Any:
        return jax.jit(function)(*arguments)

    named.__name__ = f"stage{stage}"
    return jax.jit(named)


class _Transformer:
    def __init__(self, model: dict[str, Any], run: dict[str, Any]) -> None:
        self.sizes = {axis: run.get(axis) or 1 for axis in ("dp", "fsdp", "cp", "tp")}
        self.model, self.stages = model, run.get("pp") or 1
        axes = {axis: size for axis, size in self.sizes.items() if size > 1} or {"dp": 1}
        self.mesh = AbstractMesh(tuple(axes.values()), tuple(axes), (AxisType.Auto,) * len(axes))
        self.dtype = jnp.float16 if run.get("dtype") == "fp16" else jnp.bfloat16
        self.sequence = ("cp", "tp") if run.get("sequence_parallel") else "cp"
        self.kept = _KEPT_FOR_BACKWARD[run.get("recompute") or "none"]
        heads, groups, ffn, vocabulary = (
            math.ceil(model[name] / self.sizes["tp"])
            for name in ("heads", "kv_heads", "ffn", "vocab")
        )
        width, head, queries = model["hidden"], model["head_dim"], math.ceil(heads / groups)
        self.shapes = {
            "qkv": (width, groups, queries + 2, head),
            "out": (groups, queries, head, width),
            "up": (width, ffn * (2 if model["gated_mlp"] else 1)),
            "down": (ffn, width),
            **dict.fromkeys(("embedding", "head"), (vocabulary, width)),
        }
        """Of one tensor-parallel rank's part."""

    def sharding(self, *spec: Any) -> Any:
        """Without the axes of size 1, which the mesh leaves out."""
        entries = ([a for a in jax.tree.leaves(entry) if self.sizes[a] > 1] for entry in spec)
        return NamedSharding(self.mesh, P(*(tuple(axes) or None for axes in entries)))

    def on_each_replica(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Each has its own weights and gradients, along a leading dimension."""
        axis = "dp" if self.sizes["dp"] > 1 else None
        return jax.jit(jax.vmap(function, spmd_axis_name=axis), inline=True)

    def between_layers(self, x: Any) -> Any:
        return self.pin(x, "dp", _BATCH, self.sequence)

    def pin(self, x: Any, *spec: Any) -> Any:
        return jax.lax.with_sharding_constraint(x, self.sharding(*spec))

    def reshard(self, x: Any, forward: Sequence[Spec], backward: Sequence[Spec]) -> Any:
        """Pins `x` and its gradient to each in turn. A plain pin would give both the same."""

        def through(specs: Sequence[Spec], x: Any) -> Any:
            return reduce(lambda x, spec: self.pin(x, *spec), specs, x)

        moved = jax.custom_vjp(partial(through, forward))
        moved.defvjp(lambda x: (moved(x), None), lambda _, dx: (through(backward, dx),))
        return moved(x)

    def gather(self, x: Any, split: Spec, whole: Spec) -> Any:
        return self.reshard(x, [split, whole] if split != whole else [whole], [split])

    def layers_of(self, stage: int) -> int:
        """An embedding and a head that are larger than a layer each take the place of one."""
        layer = sum(math.prod(self.shapes[name]) for name in _LAYER)
        ends = int(
            math.prod(self.shapes["head"]) > layer and self.model["layers"] > 2 * self.stages
        )
        places = len(range(stage, self.model["layers"] + 2 * ends, self.stages))
        return places - ends * ((stage == 0) + (stage == self.stages - 1))

    def flat_size(self, name: str) -> int:
        parts = self.sizes["fsdp"] * self.sizes["dp"]
        return math.ceil(math.prod(self.shapes[name]) / parts) * parts

    def optimizer_state(self, stage: int) -> Weights:
        """Split over all replicas, as in ZeRO-1. A layer's weights lie in one row."""

        def flat(names: Sequence[str], *layers: int) -> Any:
            fsdp = self.sizes["fsdp"]
            shape = *layers, self.sizes["tp"], fsdp, sum(map(self.flat_size, names)) // fsdp
            sharding = self.sharding(*[None] * len(layers), "tp", "fsdp", "dp")
            return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)

        ends = ["embedding"] * (stage == 0) + ["head"] * (stage == self.stages - 1)
        return {"layers": flat(_LAYER, self.layers_of(stage)), **{n: flat([n]) for n in ends}}

    def gathered(self, stored: Any, name: str) -> Any:
        shape = self.shapes[name]
        if self.sizes["fsdp"] > 1:
            stored = self.gather(stored, ("tp", "fsdp"), ("tp", None))
        flat = stored.reshape(len(stored), -1)[:, : math.prod(shape)]
        return self.reshard(flat.reshape(-1, *shape), [("tp",)], [])

    def columns(self, x: Any, weight: Any, keep: Keep) -> Any:
        normalized = keep("pointwise", _normalize(x))
        whole = self.gather(normalized, (_BATCH, self.sequence), (_BATCH, "cp"))
        product = jnp.tensordot(whole, weight, (2, 1))
        return keep("matmul", self.pin(product, _BATCH, "cp", "tp"))

    def rows(self, x: Any, weight: Any) -> Any:
        product = jnp.tensordot(self.pin(x, _BATCH, "cp", "tp"), weight, weight.ndim - 1)
        split, whole = (_BATCH, self.sequence), (_BATCH, "cp")
        return self.reshard(product, [split], [split, whole] if split != whole else [whole])

    def attend(self, qkv: Any) -> Any:
        """The dots of a fused causal attention kernel, which StableHLO has no op for.

        Such a kernel skips the masked half of the keys, and does its softmax in on-chip memory.
        """
        q, *others = jnp.split(qkv, [qkv.shape[4] - 2, qkv.shape[4] - 1], 4)
        if self.sizes["cp"] > 1:
            others = (self.gather(x, (_BATCH, "cp", "tp"), (_BATCH, None, "tp")) for x in others)
        k, v = (x[:, : x.shape[1] // 2, :, :, 0] for x in others)
        scores = self.pin(jnp.einsum("bqtghd,bktgd->btgqhk", q, k), *_SCORES)
        return self.pin(jnp.einsum("btgqhk,bktgd->bqtghd", scores, v), _BATCH, "cp", "tp")

    def layer(self, stored: Weights, x: Any, keep: Keep) -> Any:
        weights = {name: self.gathered(flat, name) for name, flat in stored.items()}
        x = self.pin(x, _BATCH, self.sequence)
        attended = keep("attention", self.attend(self.columns(x, weights["qkv"], keep)))
        x = keep("matmul", x + self.rows(attended, weights["out"]))
        hidden = self.columns(x, weights["up"], keep)
        hidden = _swiglu(hidden) if self.model["gated_mlp"] else _gelu(hidden)
        return self.pin(
            x + self.rows(keep("pointwise", hidden), weights["down"]), _BATCH, self.sequence
        )

    def forward(self, layers: Weights, x: Any) -> tuple[Any, list[Any]]:
        @self.on_each_replica
        def keeping(stored: Weights, x: Any) -> tuple[Any, list[Any]]:
            kept = [x]

            def keep(kind: str, value: Any) -> Any:
                kept.extend([value] * (kind in self.kept))
                return value

            return self.layer(stored, x, keep), kept

        def one_layer(number: Any, x: Any, stacks: list[Any]) -> tuple[Any, list[Any]]:
            # The runs' own code keeps tensors without a copy, so no collective may hide behind one.
            y, kept = jax.lax.optimization_barrier(keeping(_rows(layers, number), x))
            return y, _with_rows(stacks, kept, number)

        count = len(layers["qkv"])
        kept = jax.eval_shape(lambda: keeping(_rows(layers, 0), x)[1])
        stacks = [jnp.zeros((count, *each.shape), each.dtype) for each in kept]
        x, stacks = _repeat(one_layer, count, self.between_layers(x), stacks)
        return self.between_layers(x), stacks

    def backward(self, layers: Weights, stacks: list[Any], sums: Weights, dy: Any) -> Any:
        """Adds each layer's gradients to `sums` in place. `jax.grad` would hold a second copy."""

        @self.on_each_replica
        def gradients_of(stored: Weights, kept: list[Any], dy: Any) -> tuple[Weights, Any]:
            x, *others = kept

            def keep(kind: str, value: Any) -> Any:
                return _recalled(value, others.pop(0)) if kind in self.kept else value

            return jax.vjp(lambda stored, x: self.layer(stored, x, keep), stored, x)[1](dy)

        def one_layer(done: Any, sums: Weights, dy: Any) -> tuple[Weights, Any]:
            number = count - 1 - done
            gradients, dx = gradients_of(*_rows((layers, stacks), number), dy)
            added = jax.tree.map(jnp.add, _rows(sums, number), gradients)
            return _with_rows(sums, added, number), dx

        count = len(layers["qkv"])
        sums, dx = _repeat(one_layer, count, sums, self.between_layers(dy))
        return sums, self.between_layers(dx)

    def embed(self, flat: Any, tokens: Any) -> Any:
        table = self.gathered(flat, "embedding").reshape(-1, self.model["hidden"])
        return self.pin(table[tokens], _BATCH, self.sequence)

    def embedding_gradient(self, flat: Any, tokens: Any, total: Any, dy: Any) -> Any:
        return total + jax.vjp(lambda flat: self.embed(flat, tokens), flat)[1](dy)[0]

    def loss_gradients(self, flat: Any, labels: Any, total: Any, x: Any) -> tuple[Any, Any]:
        def loss(flat: Any, x: Any) -> Any:
            head = self.gathered(flat, "head").reshape(-1, self.model["hidden"])
            whole = self.gather(_normalize(x), (_BATCH, self.sequence), (_BATCH, "cp"))
            logits = self.pin(whole @ head.T, _BATCH, "cp", "tp").astype(jnp.float32)
            return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, len(head))).sum()

        gradient, dx = jax.grad(loss, (0, 1))(flat, x)
        return total + gradient, dx

    def working_copy(self, master: Weights) -> Weights:
        def narrow(weight: Any) -> Any:
            layers, outer = [None] * (weight.ndim - 3), weight.shape[:-3]
            whole = self.pin(weight.astype(self.dtype), *layers, "tp", "fsdp", "dp")
            whole = jnp.expand_dims(self.pin(whole, *layers, "tp", "fsdp"), len(outer))
            copies = jnp.broadcast_to(whole, (*outer, self.sizes["dp"], *weight.shape[-3:]))
            return self.pin(copies, *layers, "dp", "tp", "fsdp")

        weights = jax.tree.map(narrow, master)
        ends = accumulate(self.flat_size(name) // self.sizes["fsdp"] for name in _LAYER[:-1])
        layers = jnp.split(weights["layers"], list(ends), -1)
        return weights | {"layers": dict(zip(_LAYER, layers, strict=True))}

    def adam(self, state: tuple[Weights, ...], gradients: Weights) -> tuple[Weights, ...]:
        def own_part(gradient: Any) -> Any:
            layers = [None] * (gradient.ndim - 4)
            gradient = self.pin(gradient, *layers, "dp", "tp", "fsdp")
            total = jax.lax.reduce_sum(gradient, [len(layers)])
            return self.pin(total, *layers, "tp", "fsdp", "dp").astype(jnp.float32)

        layers = jnp.concatenate([gradients["layers"][name] for name in _LAYER], -1)
        master, first, second = state
        gradients = jax.tree.map(own_part, gradients | {"layers": layers})
        first = jax.tree.map(lambda m, g: 0.9 * m + g, first, gradients)
        second = jax.tree.map(lambda v, g: 0.99 * v + g * g, second, gradients)
        master = jax.tree.map(
            lambda w, m, v: w - 1e-3 * m * jax.lax.rsqrt(v + 1e-16), master, first, second
        )
        return master, first, second

    def step(self, states: list[tuple[Weights, ...]], tokens: Any, labels: Any) -> list[Any]:
        """Adam on f32 weights, with gradients accumulated over the microbatches."""
        last, ends = self.stages - 1, (self.embed, self.embedding_gradient, self.loss_gradients)
        embed, embedding_gradient, loss_gradients = map(self.on_each_replica, ends)
        weights = [_on_stage(n, self.working_copy)(state[0]) for n, state in enumerate(states)]

        def one_microbatch(sums: list[Weights], microbatch: Any) -> tuple[list[Weights], None]:
            (tokens, labels), kept = microbatch, []
            x = _on_stage(0, embed)(weights[0]["embedding"], tokens)
            for n, own in enumerate(weights):
                x, activations = _on_stage(n, self.forward)(own["layers"], x)
                kept.append(activations)
            sums[last]["head"], dx = _on_stage(last, loss_gradients)(
                weights[last]["head"], labels, sums[last]["head"], x
            )
            for n in reversed(range(self.stages)):
                sums[n]["layers"], dx = _on_stage(n, self.backward)(
                    weights[n]["layers"], kept[n], sums[n]["layers"], dx
                )
            sums[0]["embedding"] = _on_stage(0, embedding_gradient)(
                weights[0]["embedding"], tokens, sums[0]["embedding"], dx
            )
            return sums, None

        sums, _ = jax.lax.scan(
            one_microbatch, jax.tree.map(jnp.zeros_like, weights), (tokens, labels)
        )
        return [_on_stage(n, self.adam)(state, sums[n]) for n, state in enumerate(states)]


def _move_to_stages(module: ModuleOp, stage_of_argument: Sequence[int]) -> None:
    """Gives each stage the next devices, and its own copies of the functions that it calls."""
    (mesh,), functions = meshes_of(module).values(), defined_functions(module)
    main, block = functions["main"], module.body.block
    for op in list(block.ops):
        op.detach()
    for stage in range(max(stage_of_argument) + 1):
        devices = range(stage * mesh.size, (stage + 1) * mesh.size)
        block.add_op(MeshOp(f"mesh{stage}", Mesh(mesh.shape, devices, mesh.axis_names)))

    def place(op: ShardOp, stage: int) -> None:
        op.shard = ShardingAttr.of(op.placement._replace(mesh=f"mesh{stage}"))

    @cache
    def copy_for(name: str, stage: int | None) -> SymbolRefAttr:
        stage = int(named[1]) if (named := re.match(r"stage(\d+)", name)) else stage
        block.add_op(copy := functions[name].clone())
        copy.sym_name = StringAttr(f"{name}_on_{stage}")
        visit(copy, stage)
        return SymbolRefAttr(copy.sym_name)

    def visit(function: FuncOp, stage: int | None) -> None:
        for op in function.walk():
            if isinstance(op, CallOp):
                op.callee = copy_for(op.callee.string_value(), stage)
            elif isinstance(op, ShardOp) and stage is not None:
                place(op, stage)
            elif isinstance(op, ShardOp) and isinstance(op.src, BlockArgument):
                place(op, stage_of_argument[op.src.index])
            elif isinstance(op, ShardOp):  # Result i is the new value of argument i.
                (use,) = (use for use in op.result.uses if isinstance(use.operation, ReturnOp))
                place(op, stage_of_argument[use.index])

    block.add_op(main)
    visit(main, None)


def _bind_users(module: ModuleOp) -> None:
    """A JAX constraint leaves its users free to reshard, which the run's code does not do."""
    for op in list(module.walk()):
        if isinstance(op, ShardOp) and not op.for_users:
            uses = [use for use in op.result.uses if not isinstance(use.operation, ShardOp)]
            if uses:
                Rewriter.insert_op(
                    bound := ShardOp(op.result, op.placement, True), InsertPoint.after(op)
                )
                op.result.replace_uses_with_if(bound.result, uses.__contains__)


def training_step(model: dict[str, Any], run: dict[str, Any]) -> ModuleOp:
    transformer = _Transformer(model, run)
    dp, fsdp = transformer.sizes["dp"], transformer.sizes["fsdp"]
    each = math.ceil(run["global_batch"] / (dp * fsdp))
    microbatch = min(run.get("microbatch") or each, each)
    shape = math.ceil(each / microbatch), dp, microbatch * fsdp, run["seq_len"]
    tokens = jax.ShapeDtypeStruct(
        shape, jnp.int32, sharding=transformer.sharding(None, "dp", _BATCH, "cp")
    )
    states = [(transformer.optimizer_state(n),) * 3 for n in range(transformer.stages)]
    shardings = jax.tree.map(lambda leaf: leaf.sharding, states)
    step = jax.jit(transformer.step, out_shardings=shardings, donate_argnums=0)
    text = step.trace(states, tokens, tokens).lower(lowering_platforms=("cpu",)).as_text()
    module = read_module(text, ctx=(ctx := make_context()))
    SdyToMeshPass().rewrite(ctx, module)
    if len(states) > 1:
        stages = [n for n, state in enumerate(states) for _ in jax.tree.leaves(state)]
        _move_to_stages(module, [*stages, 0, len(states) - 1])
    _bind_users(module)
    return module
