"""Steps without any sharding, whose dimensions have names, and the textbook's ways to split them.

A strategy maps names of dimensions to mesh axes, as the logical axes of MaxText and T5X do.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from models import Step, jax, jnp, make_mesh

Rules = Mapping[str, str]
"""For the name of a dimension, its mesh axes: `x`, `y`, or both as `xy`."""
Pin = Callable[[Any, str], Any]
"""Constrains an activation, given the names of its dimensions."""


class Array(NamedTuple):
    dimensions: str
    dtype: Any = jnp.float32
    is_moment: bool = False
    """The optimizer's, which ZeRO-1 splits where the weights are whole."""


@dataclass(frozen=True)
class Model:
    """A step that takes its state and its inputs, and returns the new state and one result."""

    sizes: Mapping[str, int]
    state: Any
    inputs: Any
    step: Callable[[Any, Any, Pin], Any]
    strategies: Mapping[str, Rules]

    def plain(self) -> Step:
        return self._step(lambda _: None)

    def split(self, rules: Rules, shape: tuple[int, ...]) -> Step:
        mesh = make_mesh(**dict(zip("xy", shape, strict=False)))

        def sharding(array: Array) -> Any:
            free, spec = list(mesh.axis_names), []
            for name in array.dimensions.split():
                wanted = rules.get("moment " * array.is_moment + name, rules.get(name, ""))
                axes = self._dividing(name, [axis for axis in wanted if axis in free], mesh.shape)
                free = [axis for axis in free if axis not in axes]
                spec.append(axes)
            return jax.NamedSharding(mesh, jax.P(*spec))

        return self._step(sharding)

    def tile_size(self, dimension: str, rules: Rules, shape: tuple[int, ...]) -> int:
        """Of a dimension that has the first claim on its axes."""
        degrees = dict(zip("xy", shape, strict=False))
        axes = self._dividing(dimension, rules.get(dimension, ""), degrees)
        return self.sizes[dimension] // math.prod(degrees[axis] for axis in axes)

    def _dividing(
        self, dimension: str, axes: Sequence[str], degrees: Mapping[str, int]
    ) -> tuple[str, ...]:
        """As many of the first axes as split it evenly."""
        while self.sizes[dimension] % math.prod(degrees[axis] for axis in axes):
            axes = axes[:-1]
        return tuple(axes)

    def layouts(self, devices: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Each strategy on each mesh of one or two axes, as it needs."""
        for name, rules in self.strategies.items():
            grids = [(devices // y, y) for y in range(2, devices) if devices % y == 0]
            for shape in grids if "y" in "".join(rules.values()) else [(devices,)]:
                yield name, shape

    def _step(self, sharding: Callable[[Array], Any]) -> Step:
        def described(array: Array) -> Any:
            shape = [self.sizes[name] for name in array.dimensions.split()]
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=sharding(array))

        def pin(x: Any, dimensions: str) -> Any:
            wanted = sharding(Array(dimensions))
            return jax.lax.with_sharding_constraint(x, wanted) if wanted else x

        def step(state: Any, inputs: Any) -> Any:
            return self.step(state, inputs, pin)

        arrays = self.state, self.inputs
        arguments = jax.tree.map(described, arrays, is_leaf=lambda x: isinstance(x, Array))
        results = jax.tree.map(lambda leaf: leaf.sharding, arguments[0]), None
        jitted = jax.jit(step, out_shardings=results, donate_argnums=0, keep_unused=True)
        return Step(jitted, arguments, positive=("second",))


def _training(
    sizes: Mapping[str, int],
    weights: dict[str, str],
    inputs: Any,
    loss_of: Callable[[Any, Any, Pin], Any],
    strategies: Mapping[str, Rules],
) -> Model:
    """With Adam, without its correction of the first steps."""

    def step(state: Any, inputs: Any, pin: Pin) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(state["weights"], inputs, pin)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state["first"], gradients)
        second = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, state["second"], gradients)
        new = jax.tree.map(
            lambda w, m, v: w - 1e-3 * m * jax.lax.rsqrt(v + 1e-8), state["weights"], first, second
        )
        return {"weights": new, "first": first, "second": second}, loss

    state = {
        part: {name: Array(own, is_moment=part != "weights") for name, own in weights.items()}
        for part in ("weights", "first", "second")
    }
    return Model(sizes, state, inputs, step, strategies)


def _normalized(x: Any, scale: Any) -> Any:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(
        x.dtype
    ) * scale


def _gated(x: Any, layer: Any) -> Any:
    return (jax.nn.silu(x @ layer["gate"]) * (x @ layer["up"])) @ layer["down"]


def _experts(x: Any, layer: Any, pin: Pin) -> Any:
    """Each token goes to its two best experts, as far as they have room."""
    batch, length, _ = x.shape
    count = layer["router"].shape[1]
    gates, chosen = jax.lax.top_k(jax.nn.softmax(x @ layer["router"]), 2)
    choices = jax.nn.one_hot(chosen, count, dtype=jnp.int32)
    queued = jnp.cumsum(choices.reshape(batch, -1, count), 1).reshape(choices.shape)
    slots = jax.nn.one_hot(queued * choices - 1, 2 * length // count, dtype=x.dtype)
    sent = pin(jnp.einsum("btd,btec->ebcd", x, slots.sum(2)), "experts batch slots residual")
    gate, up = (jnp.einsum("ebcd,edh->ebch", sent, layer[name]) for name in ("gate", "up"))
    answers = jnp.einsum("ebch,ehd->ebcd", jax.nn.silu(gate) * up, layer["down"])
    return jnp.einsum("btec,ebcd->btd", (gates[..., None, None] * slots).sum(2), answers)


_LAYER = {
    "norm_1": "layers residual",
    "norm_2": "layers residual",
    "q": "layers width groups heads head",
    "k": "layers width groups head",
    "v": "layers width groups head",
    "out": "layers groups heads head width",
    "gate": "layers width hidden",
    "up": "layers width hidden",
    "down": "layers hidden width",
}
_ENDS = {"embedding": "vocabulary width", "norm": "residual", "logits": "width vocabulary"}
_TENSOR = dict.fromkeys(("groups", "heads", "hidden", "vocabulary"), "y")
_FULLY_SHARDED = {"batch": "x", "width": "x"}
_TRAINING: dict[str, Rules] = {
    "data": {"batch": "x"},
    "ZeRO-1": {"batch": "x", "moment width": "x"},
    "FSDP": _FULLY_SHARDED,
    "hybrid FSDP": {"batch": "xy", "width": "y"},
    "ZeRO-1, tensor": {"batch": "x", "moment width": "x", "length": "y", **_TENSOR},
    "FSDP, tensor": {**_FULLY_SHARDED, "length": "y", **_TENSOR},
}
_CONTEXT: dict[str, Rules] = {"FSDP, context": {"batch": "x", "length": "y", "width": "xy"}}
"""The solver chooses whether attention gathers the keys or trades the sequence for heads."""
_EXPERT: dict[str, Rules] = {
    "FSDP, expert": {"batch": "xy", "experts": "y", "width": "xy"},
    "expert, FSDP": {"batch": "xy", "experts": "x", "width": "xy"},
}


def _sizes(width: int, heads: int, groups: int, **others: int) -> dict[str, int]:
    derived = {"heads": heads // groups, "head": width // heads, "residual": width}
    return {"width": width, "groups": groups, **derived, **others}


def transformer(
    dtype: Any = jnp.bfloat16, experts: int = 0, checkpoint: Any = jax.checkpoint, **given: int
) -> Model:
    """A training step of a Llama, with scanned layers. `checkpoint` wraps each."""
    sizes, layer = _sizes(**given), dict(_LAYER)
    length, strategies = sizes["length"], _TRAINING | _CONTEXT | (_EXPERT if experts else {})
    sizes |= {"experts": experts, "slots": 2 * length // max(experts, 1)}
    if experts:
        layer |= {n: layer[n].replace("layers", "layers experts") for n in ("gate", "up", "down")}
        layer["router"] = "layers residual experts"

    def loss_of(weights: Any, inputs: Any, pin: Pin) -> Any:
        def block(x: Any, layer: Any) -> tuple[Any, None]:
            layer = jax.tree.map(lambda weight: weight.astype(dtype), layer)
            y = _normalized(x, layer["norm_1"])
            q = jnp.einsum("btd,dghe->btghe", y, layer["q"])
            k, v = (jnp.einsum("btd,dge->btge", y, layer[name]) for name in "kv")
            scores = jnp.einsum("bqghe,bkge->bghqk", q, k) * sizes["head"] ** -0.5
            shares = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e4))
            mixed = jnp.einsum("bghqk,bkge->bqghe", shares, v)
            x += jnp.einsum("btghe,ghed->btd", mixed, layer["out"])
            y = _normalized(pin(x, "batch length residual"), layer["norm_2"])
            x += _experts(y, layer, pin) if experts else _gated(y, layer)
            return pin(x, "batch length residual"), None

        x = pin(weights["embedding"].astype(dtype)[inputs["tokens"]], "batch length residual")
        x, _ = jax.lax.scan(checkpoint(block), x, {name: weights[name] for name in layer})
        logits = _normalized(x, weights["norm"].astype(dtype)) @ weights["logits"].astype(dtype)
        wanted = jax.nn.one_hot(inputs["targets"], sizes["vocabulary"], dtype=dtype)
        return -(jax.nn.log_softmax(logits) * wanted).sum(-1).astype(jnp.float32).mean()

    inputs = dict.fromkeys(("tokens", "targets"), Array("batch length", jnp.int32))
    return _training(sizes, layer | _ENDS, inputs, loss_of, strategies)


def decoding(dtype: Any = jnp.bfloat16, **given: int) -> Model:
    """One greedy token of a Llama, whose state is its cache of keys and values."""
    sizes = _sizes(**given)

    def step(cache: Any, inputs: Any, pin: Pin) -> Any:
        weights, position = inputs["weights"], inputs["position"]

        def block(x: Any, both: Any) -> tuple[Any, Any]:
            layer, held = both
            y = _normalized(x, layer["norm_1"])
            q = jnp.einsum("bd,dghe->bghe", y, layer["q"])
            new = {name: jnp.einsum("bd,dge->bge", y, layer[name])[:, None] for name in "kv"}
            held = {
                n: jax.lax.dynamic_update_slice_in_dim(held[n], new[n], position, 1) for n in new
            }
            scores = jnp.einsum("bghe,btge->bght", q, held["k"]) * sizes["head"] ** -0.5
            shares = jax.nn.softmax(
                jnp.where(jnp.arange(sizes["length"]) <= position, scores, -1e4)
            )
            mixed = jnp.einsum("bght,btge->bghe", shares, held["v"])
            x += jnp.einsum("bghe,ghed->bd", mixed, layer["out"])
            return x + _gated(_normalized(x, layer["norm_2"]), layer), held

        layers = {name: weights[name] for name in _LAYER}
        x, cache = jax.lax.scan(block, weights["embedding"][inputs["tokens"]], (layers, cache))
        return cache, (_normalized(x, weights["norm"]) @ weights["logits"]).argmax(1)

    cache = dict.fromkeys("kv", Array("layers batch length groups head", dtype))
    inputs = {
        "weights": {name: Array(own, dtype) for name, own in (_LAYER | _ENDS).items()},
        "tokens": Array("batch", jnp.int32),
        "position": Array("", jnp.int32),
    }
    everywhere = {"groups": "y", "heads": "x", "hidden": "xy", "vocabulary": "xy"}
    strategies = {
        "data": {"batch": "x"},
        "data, tensor": {"batch": "x", **_TENSOR},
        "tensor, cache by batch": {"batch": "x", **everywhere},
        "2-D tensor": {"batch": "x", "width": "x", **_TENSOR},
    }
    return Model(sizes, cache, inputs, step, strategies)


def unet(batch: int, size: int, channels: int, levels: int, dtype: Any = jnp.bfloat16) -> Model:
    """A training step on square images. Each level halves them, and doubles the channels."""
    sizes = {"batch": batch, "rows": size, "columns": size, "colours": 3, "tap": 3}
    weights = {"first": "tap tap colours in0", "last": "tap tap in0 colours"}
    for level in range(levels + 1):
        sizes |= dict.fromkeys((f"in{level}", f"out{level}"), channels << level)
    for level in range(levels):
        weights[f"down{level}"] = f"tap tap in{level} out{level + 1}"
        weights[f"inner{level}"] = f"tap tap in{level + 1} out{level + 1}"
        weights[f"up{level}"] = f"tap tap in{level + 1} out{level}"

    def loss_of(weights: Any, images: Any, pin: Pin) -> Any:
        def convolved(x: Any, name: str, stride: int = 1) -> Any:
            kernel, layouts = weights[name].astype(dtype), ("NHWC", "HWIO", "NHWC")
            return jax.lax.conv_general_dilated(
                x, kernel, (stride,) * 2, "SAME", None, None, layouts
            )

        x, skipped = jax.nn.relu(convolved(images, "first")), []
        for level in range(levels):
            skipped.append(x)
            x = jax.nn.relu(convolved(x, f"down{level}", 2))
            x = jax.nn.relu(convolved(x, f"inner{level}"))
        for level in reversed(range(levels)):
            x = jax.nn.relu(convolved(x.repeat(2, 1).repeat(2, 2), f"up{level}")) + skipped.pop()
        return ((convolved(x, "last") - images).astype(jnp.float32) ** 2).mean()

    strategies = {
        "data": {"batch": "x"},
        "rows": {"rows": "x"},
        "data, rows": {"batch": "x", "rows": "y"},
        "rows, data": {"batch": "y", "rows": "x"},
        "blocks": {"rows": "x", "columns": "y"},
    }
    return _training(
        sizes, weights, Array("batch rows columns colours", dtype), loss_of, strategies
    )


def stencil(size: int, steps: int) -> Model:
    """Heat that spreads through a cube, from a source."""

    def step(grid: Any, source: Any, pin: Pin) -> Any:
        def spread(_: Any, u: Any) -> Any:
            padded, inner = jnp.pad(u, 1), [slice(1, -1)] * 3
            sides = (slice(0, -2), slice(2, None))
            near = (padded[*inner[:d], side, *inner[d + 1 :]] for d in range(3) for side in sides)
            return 0.4 * u + 0.1 * sum(near) + source

        grid = jax.lax.fori_loop(0, steps, spread, grid)
        return grid, grid.max()

    grid = Array("planes rows columns")
    strategies = {"slabs": {"planes": "x"}, "pencils": {"planes": "x", "rows": "y"}}
    return Model(dict.fromkeys(grid.dimensions.split(), size), grid, grid, step, strategies)
