"""JAX's devices, for `mesh-measure`."""

import socket
import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from mesh_dialect.backends.xla.hardware import allocatable_bytes, in_physical_order, slice_of
from mesh_dialect.machine.machine import MatrixShape
from mesh_dialect.tools.measuring import Devices, Probe

_ALL = "groups", "group"
_CACHED_ROWS = 256, 256
_LAYER_FLOPS = 5 + 18 + 23
"""Of `_between_matmuls` for each element, as estimates count them."""


def _between_matmuls(x: Any) -> Any:
    """A layer's other work. XLA runs its reductions and broadcasts well below a CPU's peak."""
    centered = x - x.mean(-1, keepdims=True)
    normalized = centered * jax.lax.rsqrt((centered * centered).mean(-1, keepdims=True) + 1e-6)
    return jax.nn.softmax(jax.nn.gelu(normalized))


def _shift(x: Any) -> Any:
    size = jax.lax.axis_size("group")
    return jax.lax.ppermute(x, "group", [(own, (own + 1) % size) for own in range(size)])


_COLLECTIVES = {
    "all_reduce": partial(jax.lax.psum, axis_name="group"),
    "all_gather": partial(jax.lax.all_gather, axis_name="group", tiled=True),
    "reduce_scatter": partial(jax.lax.psum_scatter, axis_name="group", tiled=True),
    "all_to_all": lambda x: jax.lax.all_to_all(x, "group", 0, 0, tiled=True),
    "shift": _shift,
}


def _touched(operand: Any, result: Any) -> Any:
    """Makes a trip depend on the one before, so that XLA cannot take it out of the loop."""
    first = result.ravel()[:1].astype(operand.dtype).reshape((1,) * operand.ndim)
    return jax.lax.dynamic_update_slice(operand, jnp.tanh(first), (0,) * operand.ndim)


class JaxDevices(Devices):
    def __init__(self, count: int | None) -> None:
        self._devices = np.array(in_physical_order(jax.devices())[:count])
        first = self._devices[0]
        self.kind = "cpu" if first.platform == "cpu" else first.device_kind
        self.elements = ("f32",) if first.platform == "cpu" else ("bf16", "f32", "f32_highest")
        self.memory_bytes = allocatable_bytes(first)
        self.is_leader = jax.process_index() == 0
        host = np.uint32(zlib.crc32(socket.gethostname().encode()))
        hosts = np.ravel(multihost_utils.process_allgather(host)).tolist()
        # A slice of TPUs is one torus, whatever its hosts.
        self.hosts = [
            slice_of(each) if each.platform == "tpu" else hosts[each.process_index]
            for each in self._devices
        ]

    def _probe(
        self,
        function: Callable[..., Any],
        *types: Any,
        groups: np.ndarray | None = None,
        is_in_place: bool = False,
    ) -> Probe:
        """`function` gives a result for each of its first operands. `types` are of one device."""
        devices = self._devices[None] if groups is None else self._devices[groups]
        mesh = jax.sharding.Mesh(devices, _ALL)
        each = jax.P(_ALL)

        def mapped(local: Callable[..., Any], specs: Any) -> Any:
            return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=each, check_vma=False)

        def start() -> Any:
            numbers = (jnp.sin(jnp.arange(own.size)).reshape(own.shape) for own in types)
            operands = [x.astype(own.dtype) for x, own in zip(numbers, types, strict=True)]
            return operands, function(*operands)

        def trip(_: Any, state: Any) -> Any:
            operands, results = state
            rest = operands[len(results) :]
            if is_in_place:
                return operands, function(*results, *rest)
            operands = [*map(_touched, operands, results), *rest]
            return operands, function(*operands)

        def repeat(repeats: Any, state: Any) -> Any:
            return jax.lax.fori_loop(0, repeats, trip, state)

        state = jax.jit(mapped(start, ()))()
        repeated = jax.jit(mapped(repeat, (jax.P(), each)), donate_argnums=1)

        def call(repeats: int) -> float:
            nonlocal state
            begin = time.perf_counter()
            state = jax.block_until_ready(repeated(repeats, state))
            return time.perf_counter() - begin

        def seconds(repeats: int) -> float:
            # Without what a call itself takes.
            empty = call(0)
            full = call(repeats)
            own = max(full - empty, full / 4)
            if jax.process_count() == 1:
                return own
            return float(multihost_utils.broadcast_one_to_all(np.float32(own)))

        return seconds

    def _factors(self, element: str, shape: MatrixShape) -> list[Any]:
        dtype = jnp.bfloat16 if element == "bf16" else jnp.float32
        rows, columns, depth = shape
        return [jax.ShapeDtypeStruct(own, dtype) for own in ((rows, depth), (depth, columns))]

    def matmul(self, element: str, shape: MatrixShape) -> Probe:
        precision = "highest" if element == "f32_highest" else None
        factors = self._factors(element, shape)
        return self._probe(lambda a, b: [jnp.matmul(a, b, precision=precision)], *factors)

    def add(self, count: int) -> Probe:
        vector = jax.ShapeDtypeStruct((count,), jnp.float32)
        return self._probe(lambda a, b: [a + b], vector, vector, is_in_place=True)

    def arithmetic(self) -> tuple[int, Probe]:
        rows = jax.ShapeDtypeStruct(_CACHED_ROWS, jnp.float32)
        probe = self._probe(lambda x: [_between_matmuls(x)], rows, is_in_place=True)
        return _LAYER_FLOPS * rows.size, probe

    def collective(
        self, name: str, groups: np.ndarray, count: int, beside: MatrixShape | None = None
    ) -> Probe:
        run = _COLLECTIVES[name]
        size = count // groups.shape[1] if name == "all_gather" else count
        operand = jax.ShapeDtypeStruct((size,), jnp.float32)
        if beside is None:
            return self._probe(lambda x: [run(x)], operand, groups=groups)
        factors = self._factors(self.elements[0], beside)
        return self._probe(lambda x, a, b: [run(x), a @ b], operand, *factors, groups=groups)
