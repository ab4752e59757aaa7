"""XLA's partitioner, with Shardy, on CPU devices. Nothing is run."""

import os
from collections.abc import Iterable
from typing import Any

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=16")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # It logs every full rematerialization.

import jax
import numpy as np
from jax.extend.backend import get_backend, get_compile_options
from pairs import Pair

from mesh_dialect import Axis
from peers.hlo import UNFUSED, Traffic, traffic_of


def compiled(text: str, devices: int, **debug_options: Any) -> Any:
    options = get_compile_options(1, devices)
    build = options.executable_build_options
    build.use_spmd_partitioning = build.use_shardy_partitioner = True
    for name, value in debug_options.items():
        setattr(build.debug_options, name, value)
    return get_backend().compile_and_load(text, jax.devices()[:devices], options)


def traffic(text: str, devices: int) -> Traffic:
    """Of a program in StableHLO with Shardy's annotations."""
    return traffic_of(compiled(text, devices, **UNFUSED).hlo_modules()[0].to_string(), devices)


def assigned_bytes(executable: Any) -> int:
    """Arguments, results and temporaries, less the results that take an argument's buffer."""
    used = executable.get_compiled_memory_stats()
    held = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
    return held - used.alias_size_in_bytes


def peak_bytes(text: str, devices: int) -> int:
    """The arguments, results and temporaries of the fused program."""
    used = compiled(text, devices, xla_backend_optimization_level=0).get_compiled_memory_stats()
    return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes


def _names(axes: Iterable[Axis]) -> tuple[str, ...]:
    return tuple(f"axis{axis.number}" for axis in axes)


def _spec(split: Iterable[Iterable[Axis]], **options: Any) -> Any:
    return jax.P(*(_names(axes) or None for axes in split), **options)


def _stacked_and_summed(pair: Pair, devices: np.ndarray) -> Any:
    """jit takes only even tiles and whole values, so it gets padded arrays and stacked terms."""
    mesh = jax.sharding.Mesh(devices, _names(map(Axis, range(devices.ndim))))
    source = jax.NamedSharding(mesh, _spec([pair.source.partial, *pair.source.split]))
    target = jax.NamedSharding(mesh, _spec(pair.target.split))
    padding = np.subtract(pair.padded_shape(pair.target), pair.shape)

    def reshard(stacked: Any) -> Any:
        if pair.is_even:
            return stacked.sum(0)
        value = jax.lax.with_sharding_constraint(stacked[:, *map(slice, pair.shape)], source)
        value = jax.lax.with_sharding_constraint(value.sum(0), target)
        return jax.numpy.pad(value, [(0, extra) for extra in padding])

    shape = pair.mesh.group_size(pair.source.partial), *pair.padded_shape(pair.source)
    jitted = jax.jit(reshard, in_shardings=source, out_shardings=target)
    return jitted.lower(jax.ShapeDtypeStruct(shape, np.float32))


def _unreduced(pair: Pair, devices: np.ndarray) -> Any:
    """Explicit axes can name partial sums directly."""
    explicit = (jax.sharding.AxisType.Explicit,) * devices.ndim
    mesh = jax.sharding.Mesh(devices, _names(map(Axis, range(devices.ndim))), explicit)
    source = _spec(pair.source.split, unreduced=set(_names(pair.source.partial)))
    argument = jax.ShapeDtypeStruct(
        pair.shape, np.float32, sharding=jax.NamedSharding(mesh, source)
    )
    with jax.set_mesh(mesh):
        return jax.jit(lambda x: jax.reshard(x, _spec(pair.target.split))).lower(argument)


def resharding_traffic(pair: Pair) -> Traffic:
    """The least over the ways in which JAX can ask for it."""
    devices = np.array(jax.devices()[: pair.mesh.size]).reshape(pair.mesh.static_shape)
    ways = [_stacked_and_summed, *[_unreduced] * bool(pair.source.partial and pair.is_even)]
    measured = [traffic(way(pair, devices).as_text(), devices.size) for way in ways]
    return Traffic(*map(min, zip(*measured, strict=True)))
