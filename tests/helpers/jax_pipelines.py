"""A tiny GPT's training step over microbatches, with a tied embedding, and plans that stage it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mesh_dialect import AnnotatePass, print_module, read_module
from mesh_dialect.dialects.context import make_context

VOCABULARY, WIDTH, HEADS, TOKENS, ROWS = 22, 8, 2, 5, 4


def _normalized(h, scale):
    return h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-5) * scale


def _block(h, layer):
    x = _normalized(h, layer["scale"])
    q, k, v = (
        (x @ layer[name]).reshape(*h.shape[:2], HEADS, -1) for name in ("query", "key", "value")
    )
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.float32(q.shape[-1] ** 0.5)
    is_past = jnp.arange(h.shape[1])[:, None] >= jnp.arange(h.shape[1])
    weights = jax.nn.softmax(jnp.where(is_past, scores, -1e9))
    h = h + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(h.shape) @ layer["out"]
    return h + jnp.tanh(h @ layer["up"]) @ layer["down"]


def _loss(params, tokens, remat):
    h = params["embedding"][tokens[:, :-1]] + params["positions"]
    block = jax.checkpoint(_block) if remat else _block
    for layer in params["layers"]:
        if layer["scale"].ndim == 1:
            h = block(h, layer)
        else:
            h, _ = jax.lax.scan(lambda h, one: (block(h, one), None), h, layer)
    logits = _normalized(h, params["final"]) @ params["embedding"].T
    wanted = jax.nn.one_hot(tokens[:, 1:], logits.shape[-1])
    return -jnp.mean(jnp.sum(jax.nn.log_softmax(logits) * wanted, -1))


def gpt_step(params, batch, remat=False):
    """The new parameters, and the loss of each microbatch."""

    def accumulate(total, tokens):
        loss, gradients = jax.value_and_grad(partial(_loss, remat=remat))(params, tokens)
        return jax.tree.map(lambda t, g: t + g / len(batch), total, gradients), loss

    total, losses = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, params), batch)
    return jax.tree.map(lambda p, g: p - 0.5 * g, params, total), losses


def gpt_arguments(layers, microbatches, stacked=(), width=WIDTH, rows=ROWS):
    """With `stacked=(n,)`, each of the `layers` is n layers that a scan runs."""
    random = np.random.default_rng(0)

    def weight(*shape):
        return (random.standard_normal(shape) / width**0.5).astype(np.float32)

    def layer():
        shapes = dict.fromkeys(("query", "key", "value", "out"), (width, width))
        shapes |= {"up": (width, 2 * width), "down": (2 * width, width), "scale": (width,)}
        return {name: weight(*stacked, *shape) for name, shape in shapes.items()}

    params = {
        "embedding": weight(VOCABULARY, width),
        "positions": weight(TOKENS, width),
        "layers": [layer() for _ in range(layers)],
        "final": weight(width),
    }
    return params, random.integers(
        VOCABULARY, size=(microbatches, rows, TOKENS + 1), dtype=np.int32
    )


def gpt_plan(stages, data=2, model=2, stacked=()):
    """As TOML, for `stages * data * model` devices."""
    lead = "[], " * len(stacked)
    return f"""
[mesh]
shape = [{stages}, {data}, {model}]
axis_names = ["stage", "data", "model"]
stage_axis = "stage"

[[argument]]
name = "*layers*#*"
mesh = "stage*"

[[argument]]
name = "*final*"
mesh = "stage{stages - 1}"

[[argument]]
name = "*"
mesh = "stage0"

[[argument]]
name = "batch"
sharding = [[], "data"]

[[argument]]
name = ["*query*", "*key*", "*value*", "*'up'*"]
sharding = [{lead}[], "model"]

[[argument]]
name = ["*'out'*", "*down*"]
sharding = [{lead}"model"]

[[argument]]
name = "*"
sharding = []

[[tie]]
argument = "params*"
result = "result[[]0]*"
"""


def annotated_text(function, arguments, plan, folder):
    """`function` as JAX lowers it, with the annotations of the TOML text `plan`."""
    (path := folder / "plan.toml").write_text(plan)
    module = read_module(jax.jit(function).lower(*arguments).as_text(debug_info=True))
    AnnotatePass(str(path)).apply(make_context(), module)
    return print_module(module)
