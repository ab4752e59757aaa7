"""`mesh-autoshard` beside the exact optimum on every mesh: autoshard_judge.py COUNT [FIRST]

The programs are those of judge.py without their annotations, on 4 and 6 devices. A program
counts if HiGHS closes it on all meshes, which with the three axes of 8 devices it does not.
"""

import re
import statistics
import sys

from integer_program import optimum
from judge import generate

from mesh_dialect import PartitionPass, read_module
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.passes.autoshard import autoshard
from mesh_dialect.passes.autoshard.copies import Program
from mesh_dialect.passes.autoshard.mesh_sizes import shapes_of_rank
from mesh_dialect.passes.autoshard.trials import OnMesh

_ANNOTATION = re.compile(r"(, )?sdy.sharding = #sdy.sharding<[^>]*>| *sdy.mesh .*")
_MACHINES = ("a100-80gb", "tpu-v5e", "cpu")


def ratio(seed: int) -> float | None:
    """Our estimated step time over that of the best of the judge's plans."""
    module = read_module(_ANNOTATION.sub("", generate(seed, 1)))
    function, devices = find_function(module, "main"), (4, 6)[seed % 2]
    options = PartitionPass(machine=_MACHINES[seed % 3], memory_limit=1 << 40)
    program, times = Program(function, devices, options, False), []
    for shape in (shape for rank in (2, 1) for shape in shapes_of_rank(devices, rank)):
        on_mesh = OnMesh(program, program.mesh_of(shape))
        if (best := optimum(on_mesh.problem)) is None:
            return None
        times.append(best.step.seconds)
    return autoshard(function, devices, options).annotated.figures.seconds / min(times)


def main() -> None:
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    ratios = []
    for seed in range(first, first + count):
        if (own := ratio(seed)) is not None:
            ratios.append(own)
            print(f"seed {seed}: {own:.4f}", flush=True)
    print(f"{len(ratios)} closed; mean {statistics.mean(ratios):.4f}, worst {max(ratios):.4f}")


if __name__ == "__main__":
    main()
