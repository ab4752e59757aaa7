"""The solver beside the exact optimum of its own problem: python benchmarks/judge.py COUNT [FIRST]

Each seed gives a small model of random layers with random annotations. The seeds go through 1-D
and 2-D meshes, both objectives, and no memory limit or a tight one. Every fifth is a training step
that looks up rows of tables.
"""

import operator
import random
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from math import inf
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import models  # It sets up JAX's devices.
from integer_program import optimum

from mesh_dialect import PartitionPass, read_module
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.support.importing import import_annotations
from mesh_dialect.solver.costs import BYTE
from mesh_dialect.solver.problem import Problem
from mesh_dialect.solver.solving import solve

Weight = Callable[..., jax.Array]
"""Gives a new weight of some shape."""
SETTINGS = list(product((1, 2), (None, "a100-80gb"), (False, True)))
"""The rank of the mesh, the machine, and whether memory is limited."""


def dense(x: jax.Array, weight: Weight, width: int) -> jax.Array:
    return jnp.tanh(x @ weight(x.shape[2], width))


def residual_mlp(x: jax.Array, weight: Weight, width: int) -> jax.Array:
    return x + jnp.maximum(x @ weight(x.shape[2], width), 0) @ weight(width, x.shape[2])


def gate(x: jax.Array, weight: Weight, width: int) -> jax.Array:
    return (x @ weight(x.shape[2], width)) * (x @ weight(x.shape[2], width))


def attention(x: jax.Array, weight: Weight, width: int) -> jax.Array:
    scores = jnp.einsum("bsd,btd->bst", x @ weight(x.shape[2], x.shape[2]), x)
    return jnp.einsum("bst,btd->bsd", jnp.exp(scores), x)


def centre(x: jax.Array, weight: Weight, width: int) -> jax.Array:
    return x - x.sum(width % 3, keepdims=True)


def token_mixing(x: jax.Array, weight: Weight, width: int) -> jax.Array:
    return jnp.einsum("bsd,st->btd", x, weight(x.shape[1], x.shape[1]))


def convolution(x: jax.Array, weight: Weight, width: int) -> jax.Array:
    kernel, layout = weight(3, x.shape[2], width), ("NWC", "WIO", "NWC")
    return jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=layout)


def experts(x: jax.Array, weight: Weight, width: int) -> jax.Array:
    return jnp.einsum("bsd,sdf->bsf", x, weight(x.shape[1], x.shape[2], width))


def transposed(x: jax.Array, weight: Weight, width: int) -> jax.Array:
    return jnp.sin(x).transpose(1, 0, 2)


LAYERS = (
    dense,
    residual_mlp,
    gate,
    attention,
    centre,
    token_mixing,
    convolution,
    experts,
    transposed,
)


def _recommender(rng: random.Random, mesh: Any) -> str:
    """A training step that looks up rows of split tables, and feeds their sums to an MLP."""
    axes = tuple(axis for axis, size in mesh.shape.items() if size > 1)
    batch = rng.choice((256, 2048, 8192))
    width = rng.choice((64, 128))
    bag = rng.choice((1, 1, 8))
    rows = [rng.choice((4096, 65536, 1 << 20)) for _ in range(rng.randint(1, 3))]
    last = axes[-1]
    of_tables = rng.choice([(last,), (axes,), (axes[::-1],), (None, last), (last, *axes[:-1])])
    of_batch = rng.choice((axes[0], axes))
    look_up = rng.choice((partial(jnp.take, axis=0), operator.getitem))
    is_adaptive = rng.random() < 0.5

    def array(shape: tuple[int, ...], *spec: Any, of: str = "f4") -> Any:
        return jax.ShapeDtypeStruct(shape, of, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    def loss(parameters: Any, ids: list[jax.Array], x: jax.Array) -> jax.Array:
        tables, (first, second) = parameters
        sums = [look_up(table, own).sum(1) for table, own in zip(tables, ids, strict=True)]
        hidden = jnp.maximum(jnp.concatenate([x, *sums], 1) @ first, 0)
        return ((hidden @ second) ** 2).mean()

    def updated(weight: jax.Array, gradient: jax.Array) -> jax.Array:
        scale = jax.lax.rsqrt(gradient * gradient + 1) if is_adaptive else 1
        return weight - 0.1 * gradient * scale

    def step(parameters: Any, *batch: Any) -> Any:
        return jax.tree.map(updated, parameters, jax.grad(loss)(parameters, *batch))

    tables = [array((count, width), *of_tables) for count in rows]
    parameters = tables, [array((width * (len(rows) + 1), 256)), array((256, 1))]
    ids = [array((batch, bag), of_batch, of="i4") for _ in rows]
    jitted = jax.jit(step, out_shardings=jax.tree.map(lambda own: own.sharding, parameters))
    return jitted.lower(parameters, ids, array((batch, width), of_batch)).as_text()


def generate(seed: int, rank: int) -> str:
    rng = random.Random(seed)
    mesh = models.make_mesh(data=8) if rank == 1 else models.make_mesh(data=2, model=4)
    return _recommender(rng, mesh) if seed % 5 == 4 else _layered(rng, mesh)


def _layered(rng: random.Random, mesh: Any) -> str:
    has_gradient = rng.random() < 0.4
    layers = [
        (rng.choice(LAYERS), rng.choice((256, 1024, 2048)))
        for _ in range(rng.randint(1, 2) if has_gradient else rng.randint(2, 4))
    ]
    shapes = [(rng.choice((8, 32)), rng.choice((64, 256)), rng.choice((256, 1024)))]

    def forward(x: jax.Array, weight: Weight) -> jax.Array:
        for layer, width in layers:
            x = layer(x, weight, width)
        return x

    def record(*shape: int) -> jax.Array:
        shapes.append(shape)
        return jnp.zeros(shape)

    def model(x: jax.Array, *weights: jax.Array) -> jax.Array:
        unused = iter(weights)
        return forward(x, lambda *_: next(unused))

    def sharding(shape: tuple[int, ...], chance: float) -> Any:
        spec: list[tuple[str, ...]] = [()] * len(shape)
        for axis in (axis for axis, size in mesh.shape.items() if size > 1):
            if rng.random() < chance:
                spec[rng.choice([d for d, size in enumerate(shape) if size > 3])] += (axis,)
        return jax.NamedSharding(mesh, jax.P(*spec))

    jax.eval_shape(lambda x: forward(x, record), jax.ShapeDtypeStruct(shapes[0], "f4"))
    shardings = [sharding(shapes[0], 0.9)]
    shardings += [sharding(shape, 0.6) if rng.random() < 0.7 else None for shape in shapes[1:]]
    arguments = [
        jax.ShapeDtypeStruct(s, "f4", sharding=own)
        for s, own in zip(shapes, shardings, strict=True)
    ]
    function, result = model, jax.eval_shape(model, *arguments).shape
    results = sharding(result, 0.7)
    if has_gradient:
        results = tuple(shardings)
        function = jax.grad(lambda *xs: (model(*xs) ** 2).sum(), tuple(range(len(shapes))))
    return jax.jit(function, out_shardings=results).lower(*arguments).as_text()


def _problem(text: str, **options: Any) -> Problem:
    module = read_module(text, ctx=(ctx := make_context()))
    import_annotations(ctx, module)
    (problem,) = PartitionPass(**options).problems(module)
    return problem


def problem_of(seed: int) -> tuple[Problem, float]:
    """With its memory limit."""
    rank, machine, is_limited = SETTINGS[seed % len(SETTINGS)]
    text = generate(seed, rank)
    problem = _problem(text, machine=machine, memory_limit=1 << 60)
    if not is_limited:
        return problem, inf
    peak = solve(problem).peak_bytes
    lean = solve(replace(problem, memory_limit=1)).peak_bytes
    limit = int(lean + (peak - lean) * random.Random(seed).uniform(-0.1, 0.8))
    return replace(problem, memory_limit=limit), limit


class Verdict(NamedTuple):
    ratio: float
    """Our cost over that of the judge's solution, as the solver ranks. Each gets one more byte."""
    fits: bool


def judge(seed: int) -> Verdict | None:
    """None if the judge finds no plan, or cannot prove that its plan is the best."""
    problem, limit = problem_of(seed)
    if (best := optimum(problem, limit)) is None:
        return None
    ours = solve(problem).rank
    return Verdict((ours.cost + BYTE) / (best.rank.cost + BYTE), not ours.excess_bytes)


def main() -> None:
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    verdicts = {seed: v for seed in range(first, first + count) if (v := judge(seed))}
    print(f"{'mesh':5} {'objective':9} {'limit':5} {'closed':>6} {'mean':>7} {'worst':>7} missed")
    for i, setting in [*enumerate(SETTINGS), (None, None)]:
        own = [v for seed, v in verdicts.items() if i in (None, seed % len(SETTINGS))]
        # Our plans may cut an axis into parts, which the judge's do not.
        ratios = [max(verdict.ratio, 1) for verdict in own if verdict.fits] or [1]
        names = ("all", "", "")
        if setting:
            names = f"{setting[0]}-D", "time" if setting[1] else "bytes", "yes" * setting[2]
        figures = f"{statistics.mean(ratios):7.4f} {max(ratios):7.4f}"
        missed = sum(not verdict.fits for verdict in own)
        print(f"{names[0]:5} {names[1]:9} {names[2]:5} {len(own):6} {figures} {missed:6}")


if __name__ == "__main__":
    main()
