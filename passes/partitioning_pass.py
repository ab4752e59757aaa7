"""What the passes of partitioning share: their options, and running the solver."""

from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp

from mesh_dialect.diagnostics import MeshError
from mesh_dialect.machine.machine import Machine
from mesh_dialect.passes.atomic import AtomicPass
from mesh_dialect.passes.optimize import optimize_collectives
from mesh_dialect.passes.support.border_forms import open_borders_to_chains
from mesh_dialect.passes.support.crops import mask_crops
from mesh_dialect.passes.support.degenerate import remove_degenerate_work
from mesh_dialect.passes.support.exposing import expose_constants
from mesh_dialect.passes.support.importing import is_annotated
from mesh_dialect.passes.support.inlining import inline_movements
from mesh_dialect.passes.support.unused_work import remove_unused_work
from mesh_dialect.solver.call_graph import CallGraph
from mesh_dialect.solver.options import Options
from mesh_dialect.solver.problem import Problem, build_problem
from mesh_dialect.solver.solution import Solution
from mesh_dialect.solver.solving import solve
from mesh_dialect.units import parse_bytes

SCHEDULES = "1f1b", "gpipe", "interleaved", "none"
_SCHEDULE_NAMES = "1f1b, gpipe, interleaved or none"
RECOMPUTATIONS = "none", "selective", "full"
SIMPLIFICATIONS = (
    remove_degenerate_work,
    remove_unused_work,
    inline_movements,
    expose_constants,
    mask_crops,
    open_borders_to_chains,
)
"""Each runs on the functions that the solver is about to read."""
MEMORY_LIMIT = "mesh.memory_limit"
"""On a function: the limit that the solver works to, where it is not the option's."""
SCHEDULE = "mesh.schedule"
"""On a function: the schedule that it gets unless the option names one."""


@dataclass(frozen=True)
class PartitioningPass(AtomicPass):
    """Each takes all options, so that one string serves a whole pass pipeline."""

    portable: bool = False
    """Use only the ops that upstream MLIR has."""
    bound_memory: bool = False
    """Keep the buffers of each resharding within the larger of its two tiles."""
    memory_limit: int | str | None = None
    """Per device, as bytes or like `16GB`. Send more to keep to it; warn if that is not enough."""
    fast_math: bool = False
    """Let partial float sums pass through any linear op, at the risk of NaN for infinity."""
    machine: str | Machine | None = None
    """A preset or a `.toml` file. Minimize the step time on it, within its memory."""
    exchange: bool = False
    """Let a resharding send boxes straight to the devices that lack them, by permutes."""
    schedule: str = "auto"
    """Of a pipeline: `1f1b`, `gpipe`, `interleaved` or `none`. `auto` is the function's or 1F1B."""
    recompute: str | None = None
    """The most to recompute for the sake of the memory limit: `none`, `selective` or `full`."""

    def __post_init__(self) -> None:
        if (limit := self._stated_limit()) is not None and (limit < 1 or limit is True):
            raise ValueError("memory-limit must be a positive number of bytes")
        if self.schedule not in ("auto", *SCHEDULES):
            raise ValueError(f"schedule must be {_SCHEDULE_NAMES}, got {self.schedule!r}")
        if self.recompute not in (None, *RECOMPUTATIONS):
            raise ValueError(f"recompute must be none, selective or full, got {self.recompute!r}")

    def _stated_limit(self) -> int | None:
        stated = self.memory_limit
        return parse_bytes(stated) if isinstance(stated, str) else stated

    @cached_property
    def target(self) -> Machine | None:
        is_loaded = self.machine is None or isinstance(self.machine, Machine)
        return self.machine if is_loaded else Machine.load(self.machine)  # pyright: ignore

    @property
    def limit(self) -> int | None:
        return self._stated_limit() or (self.target.usable_bytes if self.target else None)

    @property
    def for_solver(self) -> Options:
        return Options(
            self.portable,
            self.fast_math,
            self._stated_limit(),
            self.target,
            self.exchange,
            self.bound_memory,
            optimize_collectives,
        )

    def limit_for(self, function: FuncOp) -> int | None:
        """The one that is stated, and not the machine's."""
        left = function.attributes.get(MEMORY_LIMIT)
        return max(left.value.data, 1) if isinstance(left, IntegerAttr) else self._stated_limit()

    def schedule_for(self, function: FuncOp) -> str:
        own = function.attributes.get(SCHEDULE, StringAttr("1f1b"))
        if not isinstance(own, StringAttr) or own.data not in SCHEDULES:
            raise MeshError(f"`{SCHEDULE}` must be {_SCHEDULE_NAMES}, got {own}", function)
        return own.data if self.schedule == "auto" else self.schedule

    def applies_to(self, module: ModuleOp) -> bool:
        return is_annotated(module)

    def problems(self, module: ModuleOp) -> list[Problem]:
        """For each annotated function of `module` that the outside may call."""
        calls = CallGraph(module)
        for simplify in SIMPLIFICATIONS:
            if (reached := calls.reached_from(*calls.roots())) and simplify(reached):
                calls = CallGraph(module)
        options = self.for_solver
        return [
            build_problem(calls, root, options._replace(memory_limit=self.limit_for(root)))
            for root in calls.roots()
        ]

    def solve(self, module: ModuleOp) -> list[Solution]:
        return [solve(problem) for problem in self.problems(module)]
