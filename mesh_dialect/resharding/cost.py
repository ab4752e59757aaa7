"""The cost model: bytes that one device sends, and the time that takes."""

from collections.abc import Iterable
from fractions import Fraction

from mesh_dialect.sharding.mesh import Mesh


def bytes_sent(collective: str, operand_bytes: int, group_size: int) -> Fraction:
    """What a device sends in `collective` (a mesh op's name, without the dialect).

    A rooted collective is charged what its busiest device sends or receives.
    """
    others = group_size - 1
    match collective:
        case "all_slice" | "recv":
            return Fraction(0)
        case "all_gather" | "gather":
            return Fraction(others * operand_bytes)
        case "reduce_scatter" | "all_to_all" | "scatter":
            return Fraction(others * operand_bytes, group_size)
        case "all_reduce":
            return Fraction(2 * others * operand_bytes, group_size)
        case "collective_permute" | "shift" | "send" | "broadcast" | "reduce":
            return Fraction(operand_bytes if others else 0)
    raise ValueError(f"unknown collective {collective!r}")


def seconds_taken(mesh: Mesh, axes: Iterable[int], sent: Fraction) -> float | None:
    """The slowest of the axes sets the pace. None if the mesh gives no bandwidths."""
    if mesh.bandwidths is None:
        return None
    used = [number for number in axes if mesh.shape[number] != 1]
    if not used or not sent:
        return 0.0
    latency = max(mesh.latencies[number] for number in used) if mesh.latencies else 0.0
    return latency + float(sent) / min(mesh.bandwidths[number] for number in used)
