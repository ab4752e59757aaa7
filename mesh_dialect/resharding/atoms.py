"""Cutting mesh axes into atoms: the parts that a plan moves as units."""

from collections.abc import Iterable
from itertools import pairwise

from mesh_dialect.sharding.mesh import Axes, Axis, Mesh


def prime_factors(number: int) -> list[int]:
    factors = []
    prime = 2
    while prime * prime <= number:
        if number % prime:
            prime += 1
        else:
            factors.append(prime)
            number //= prime
    return [*factors, number] if number > 1 else factors


def is_chain(points: Iterable[int]) -> bool:
    """Whether each cut point divides the next, so that all cuts can be made at once."""
    return all(later % earlier == 0 for earlier, later in pairwise(sorted(points)))


def cut_points(mesh: Mesh, number: int, used: Iterable[Axis]) -> list[int]:
    points = {1, mesh.shape[number] or 1}
    for axis in used:
        if axis.number == number and axis.size:
            points |= {axis.before, axis.before * axis.size}
    return sorted(points)


def coarsest_atoms(mesh: Mesh, used: Axes) -> Axes:
    """The fewest atoms of which every axis in `used` is made, in the mesh's order."""
    atoms: list[Axis] = []
    for number, size in enumerate(mesh.shape):
        if size is None:
            atoms.append(Axis(number))
        for start, end in pairwise(cut_points(mesh, number, used)):
            atoms.append(mesh.part(number, start, end // start))
    return tuple(atoms)


def prime_atoms(mesh: Mesh, atoms: Axes, largest_first: bool = False) -> Axes:
    primes: list[Axis] = []
    for atom in atoms:
        before = atom.before
        for prime in sorted(prime_factors(mesh.axis_size(atom) or 1), reverse=largest_first):
            primes.append(mesh.part(atom.number, before, prime))
            before *= prime
    return tuple(primes)


def atoms_in(axes: Iterable[Axis], atoms: Axes) -> tuple[int, ...]:
    """`axes` as indices into `atoms`."""
    return tuple(i for axis in axes for i, atom in enumerate(atoms) if atom.clashes_with(axis))
