"""How far `mesh-autoshard` looks. Budgets count ops, so that results are deterministic."""

from typing import NamedTuple


class Rounds(NamedTuple):
    """Of annotating tensors inside, until partitioning finds the solution again."""

    counts: tuple[int | None, ...]
    """How many more each round annotates. None is all that differ."""
    tolerance: float
    """They end once the step takes at most so many times what was found."""


MOST_AXES = 3
WORTH_AN_AXIS = 0.003
"""The share of the step time that a further mesh axis must save, since it is more to read."""
GAIN_TO_GO_ON = 1.1
"""A large program gets a third axis only if the second made it so many times faster."""
GROWTH_PER_AXIS = 3
"""How many times longer the solver takes with each further axis."""
SETUP_OPS = 100
"""What a mesh costs the solver apart from the program's ops."""
SMALL_BUDGET = 9_000
"""All meshes of a rank are solved if their ops, grown by the axes, are no more than this."""
SEARCH_BUDGET = 30_000
"""Otherwise the search ends after so many, once it has a solution that fits."""
MOST_OPS_TO_START_AFRESH = 100
"""Up to so many ops, each of those is also solved without a solution from another mesh."""
WAITING_FOR_REPLICAS = 0.03
"""Of the compute time. If the best mesh waits for longer, replicas of the arguments are tried."""
FAR_BEHIND = 1.05
"""More replicas, or more microbatches, are not tried after so many times the best step."""
AXIS_MAPS = 2
"""The ways in which a solution's axes are tried on another mesh."""
ROLES = 3
"""The dimensions on which the last axis of the best mesh is tried afresh."""
MESHES_TO_TRADE_ON = 2
"""On the best ones, axes may trade those dimensions."""
WORTH_A_TRADE = 0.02
"""The share of the summed cost that trades must save, for the mesh to be solved again."""
MOST_OPS_TO_POLISH = 400
"""In a program of up to so many ops, the best meshes get the solver's whole search."""
POLISHED_MESHES = 2
SAME_TIME = 1.001
"""A step that takes up to this many times another counts as the same."""
CHEAP_ROUNDS = Rounds((1, 4, 16, None), SAME_TIME)
COSTLY_ROUNDS = Rounds((16, None), 1.007)
COSTLY_EFFORT = 6_000
"""From so many ops on, grown by the axes, a round is costly."""
MOST_DEVICES_TO_ADVISE = 1 << 16
STILL_SHRINKING = 0.95
"""Where nothing fits, the devices are doubled while that takes the memory below this share."""
WORTH_A_REWRITE = 0.003
"""The share of the step time that microbatches, or recomputation, must save."""
NOTABLE_ACTIVATIONS = 0.25
"""Of all memory. With fewer activations than this, shrinking them would not change the sharding."""
NOTABLE_SAVING = 0.1
"""The share of the activations that more recomputation must save, to be tried."""
NOTABLE_WAITING = 0.01
"""Of the compute time. With less, more memory could not buy a faster sharding."""
MOST_MICROBATCHES = 4096
COUNTS_OF_A_RECIPE = 4
"""Of microbatches, for each kind of recomputation."""
