"""Compares the results of a partitioned function with those of its original."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property

import numpy as np

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.runtime.numbers import Arrays, doubled, float_info, generator, is_inexact
from mesh_dialect.runtime.poison import other_poison
from mesh_dialect.runtime.runnable import Program
from mesh_dialect.runtime.simulator import run_program
from mesh_dialect.runtime.tiling import devices_holding
from mesh_dialect.runtime.tolerance import differs, first_index, unequal
from mesh_dialect.sharding.mesh import format_shape

_PROBES = 4
_NOISE_MARGIN = 4
_COARSE = 0.1
"""Only floats of 8 bits or fewer have a tolerance above this."""


class Reference:
    """The results that are taken as right, and how far they can be trusted."""

    def __init__(
        self,
        program: Program,
        inputs: Arrays,
        seed: int = 0,
        name: str = "the original",
        on_op: Callable[[], None] | None = None,
    ) -> None:
        self._program, self._inputs, self._seed, self._name = program, inputs, seed, name
        self._on_op = on_op
        try:
            self.results = self._run(inputs)
        except MeshError as error:
            raise MeshError(
                f"{name} fails on these inputs: {error.message}", error.position
            ) from error

    def _run(self, inputs: Arrays) -> list[np.ndarray]:
        return run_program(self._program, inputs, self._seed, self._on_op).results

    @cached_property
    def _undefined(self) -> list[np.ndarray]:
        """The elements that depend on undefined data, such as that of a tensor.empty."""
        others = self.results
        with other_poison(), suppress(MeshError):
            others = self._run(self._inputs)
        return [unequal(other, own) for other, own in zip(others, self.results, strict=True)]

    @cached_property
    def _noise(self) -> list[np.ndarray]:
        """How far each element moves when the inputs change in their last bits."""
        rng = generator("nudges", self._seed)
        noise = [np.zeros(result.shape) for result in self.results]

        def perturbed(array: np.ndarray) -> np.ndarray:
            if not is_inexact(array.dtype):
                return array
            factors = 1 + float(float_info(array.dtype).eps) * rng.integers(-1, 2, array.shape)
            # Whole numbers are often compared or used as counts, where the last bit is no noise.
            wide = doubled(array)
            return np.where(wide == np.rint(wide), wide, wide * factors).astype(array.dtype)

        for _ in range(_PROBES):
            with suppress(MeshError):
                probed = self._run([perturbed(array) for array in self._inputs])
                for largest, own, other in zip(noise, self.results, probed, strict=True):
                    if other.shape == own.shape:
                        moved = np.abs(doubled(other) - doubled(own))
                        np.maximum(largest, np.nan_to_num(moved, posinf=0), out=largest)
        return [largest + np.median(largest) if largest.size else largest for largest in noise]

    def compare(self, program: Program, results: Arrays) -> list[str]:
        """Raises a MeshError at the first mismatch. Returns notes on what was left uncompared."""
        if len(results) != len(self.results):
            raise MeshError(
                f"@{program.name} gives {len(results)} results, {self._name} {len(self.results)}",
                program.function,
            )
        rerun = cache(lambda: Reference(program, self._inputs, self._seed, on_op=self._on_op))
        with np.errstate(all="ignore"):
            return [
                f"{program.result_names[number]}: {note}"
                for number, result in enumerate(results)
                for note in self._compare_one(program, number, result, rerun)
            ]

    def _compare_one(
        self, program: Program, number: int, actual: np.ndarray, rerun: Callable[[], "Reference"]
    ) -> list[str]:
        expected, notes = self.results[number], []
        subject = f"{program.result_names[number]} of @{program.name}"
        place = program.function.get_return_op()
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise MeshError(
                f"{subject} is [{format_shape(actual.shape)}] of {actual.dtype}, but in "
                f"{self._name} [{format_shape(expected.shape)}] of {expected.dtype}",
                place,
            )

        def share(mask: np.ndarray) -> str:
            return f"{mask.sum()} of {mask.size} elements"

        # From the original's types, so that wrongly narrowing one cannot widen the tolerance.
        tolerance = self._program.tolerances[number]
        wrong = differs(actual, expected, tolerance)
        if wrong.any() and (undefined := self._undefined[number]).any():
            notes.append(f"{share(undefined)} are undefined in {self._name}, and not compared")
            wrong = wrong & ~undefined
        if wrong.any() and is_inexact(expected.dtype):
            beyond = wrong & differs(
                actual, expected, tolerance, _NOISE_MARGIN * self._noise[number]
            )
            if not beyond.any():
                notes.append(
                    f"{share(wrong)} are outside the tolerance, but {self._name} itself moves as "
                    "much when its inputs change in their last bit"
                )
            wrong = beyond
        bound = f" beyond the tolerance of {tolerance:g}" if is_inexact(expected.dtype) else ""
        if not wrong.any() and tolerance > _COARSE:
            # NaN padding that is reduced as an integer may give a number within this tolerance.
            wrong = rerun()._undefined[number] & ~self._undefined[number]
            bound = " when the padding changes"
        if wrong.any():
            index = first_index(wrong)
            devices = devices_holding(program, number, actual.shape, index)
            where = f"device{'s' * (len(devices) > 1)} {', '.join(map(str, devices))}"
            raise MeshError(
                f"{subject} differs from {self._name} on {where} at index {list(index)}: "
                f"got {actual[index]!s}, expected {expected[index]!s} "
                f"({share(wrong)} differ{bound})",
                place,
            )
        if (
            is_inexact(expected.dtype)
            and (lost := ~np.isfinite(expected)).sum() * 2 >= lost.size > 0
        ):
            notes.append(f"{share(lost)} are NaN or infinite, which leaves little to compare")
        return notes


def check_without_original(
    program: Program, inputs: Arrays, results: Arrays, seed: int = 0
) -> list[str]:
    """Checks that `results` depend neither on padding nor on how partial arguments were cut."""
    with other_poison():
        name = "a run with other padding and other partial pieces"
        return Reference(program, inputs, seed + 1, name).compare(program, results)
