"""A machine as the text of its file."""

from collections.abc import Iterator

from mesh_dialect.machine.machine import Machine
from mesh_dialect.machine.network import Level


def _decimal(number: float) -> str:
    """To three digits, and without an exponent."""
    return f"{float(f'{number:.3g}'):.9f}".rstrip("0").rstrip(".")


def _rate(flops: float) -> str:
    unit, size = ("T", 1e12) if flops >= 1e12 else ("G", 1e9)
    return f'"{_decimal(flops / size)}{unit}FLOP/s"'


def _speed(bandwidth: float) -> str:
    return f'"{_decimal(bandwidth / 1e9)}GB/s"'


def _time(seconds: float) -> str:
    return f'"{_decimal(seconds * 1e6)}us"'


def _level(level: Level) -> Iterator[str]:
    yield "\n[[links]]"
    if level.devices:
        yield f"devices = {level.devices}"
    if level.torus:
        yield f"torus = {level.torus}\nwraps = {level.wraps}"
    yield f"bandwidth = {_speed(level.bandwidth)}"
    for name in ("latency", "startup", "bulk_startup", "bulk_latency"):
        if seconds := getattr(level, name):
            yield f"{name} = {_time(seconds)}"
    for name in ("small_share", "send_share", "switch_share"):
        if share := getattr(level, name):
            yield f"{name} = {_decimal(share)}"


def _lines(machine: Machine) -> Iterator[str]:
    yield f"memory = {machine.memory_bytes}"
    if machine.reserved_bytes:
        yield f"memory_reserved = {machine.reserved_bytes}"
    yield f"memory_bandwidth = {_speed(machine.memory_bandwidth)}"
    yield f"vector_flops = {_rate(machine.vector_flops)}"
    yield f"kernel_latency = {_time(machine.kernel_latency)}"
    if machine.dispatch:
        yield f"dispatch = {_time(machine.dispatch)}"
    shares = "overlap", "matrix_overlap", "matrix_efficiency", "fused_efficiency"
    for name in (*shares, "matrix_traffic"):
        yield f"{name} = {_decimal(getattr(machine, name))}"
    for name in ("matrix_tile", "matrix_tail", "matrix_prologue"):
        yield f"{name} = {getattr(machine, name)}"
    yield "\n[matrix_flops]"
    for name, _ in machine.matrix_flops:
        key = name if name.isidentifier() else f'"{name}"'
        yield f"{key} = {_rate(machine.peak_rate(name))}"
    for level in machine.links:
        yield from _level(level)


def machine_text(machine: Machine) -> str:
    return "\n".join(_lines(machine)) + "\n"
