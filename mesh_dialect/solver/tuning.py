"""The solver's constants: the default bounds, its guesses, and how long it searches."""

WORK_SLACK = 1.25
"""Work other than matmuls and convolutions may grow to this many times plain propagation's."""
SMALL_WEIGHT = 2
"""A weight is small if the activations on both sides are over this many times as large."""
MEMORY_SLACK = 1.25
"""Without a limit, the peak may be this many times the leanest solution's."""
MEMORY_ALLOWANCE = 1 << 30
"""Or this many bytes above it, if that is more."""
NOTABLE_WORK = 1 << 25
"""Repeating fewer operations than this on each device is not worth a warning."""
MULTIPLY_ADDS_PER_OPERATION = 32
"""For that warning: what a matrix unit does in the time of one elementwise operation."""

UNKNOWN_ELEMENT_BYTES = 4
DEEPEST_CONSTANT = 24
"""The longest chain of ops from constants that is computed anew in each sharding."""

FEWEST_OPS_TO_FOLD = 2_000
"""From this many ops on, those that are alike share one choice."""
LIKENESS_DISTANCE = 3
"""How many ops away two ops' surroundings must agree for that."""

SWEEPS = 5
MOST_OPS_TO_LIST = 800
MOST_AXES_TO_LIST = 3
"""Up to this many ops and mesh axes, an op is offered every choice that it has."""
MOST_OPS_FOR_TWO_STARTS = 400
"""Up to this many, the search for a machine also starts from the solution without one."""
NOTABLE_BYTES = 4096
"""If it stands at a tensor that costs at least this much to reshard."""
WIDEST_MOVE = 32
"""The ops to which such an offer spreads."""
CHOICE_BUDGET = 1_500
"""Those ops, over all offers of a sweep."""
MOST_OPS_FOR_MESSAGES = 150
"""Up to this many, all choices of all ops are weighed at once."""
MESSAGE_ROUNDS = 8
"""Each is a pass forwards and one backwards, and ends in a proposal."""
PRICE_STEP = 4
"""By how much the price of work or memory rises while a solution breaks the bound on it."""
PRICE_ROUNDS = 8
FAR_ABOVE_LIMIT = 1.5
"""With so many times the limit, solutions that only compare meshes skip the first price."""
LEAST_SPENDING = 64
"""Prices are a share of the cost, which counts as at least the peak bytes divided by this."""
PRICED_SHARE_OF_PEAK = 0.75
PRICED_SHARE_OF_LIMIT = 0.95
"""Memory gets a price at the steps that hold more than both."""
DROP_ROUNDS = 4
"""How often a solution is measured again after copies were dropped from it."""
LONGEST_REGATHERED_CHAIN = 12
"""The ops, such as casts, that are repeated behind a gather."""
LEANEST_ROUNDS = 2
"""The last rounds of prices alone, to find the leanest solution."""
LEANEST_TOLERANCE = 1.03
"""They end at a solution within this factor of a lower bound."""
RESTART_BUDGET = 2_000
"""Ops in all the sweeps that start from an offer that was forced on the best solution."""
OVERLAP_BUDGET = 1_000
"""Ops in all the solutions that are scheduled only because they may overlap better."""
PAIRS_OF_AN_OFFER = 2
"""Two ops may move a reshard at no cost, to where it breaks no fused chain."""
HOPELESS_RISE = 1
"""An offer is forced only if the cost that it adds is at most so many times the present cost."""
POLISH_BUDGET = 20_000
"""Ops in all the solutions that are finished while changes that the prices forced are undone."""
ROUGH_POLISH_BUDGET = 3_000
"""The same where solutions only serve to compare meshes."""
ROUGH_LEAST_GAIN = 0.0002
"""There, a move is taken only if it may save this share of the cost."""
ROUGH_ENOUGH = 0.9
"""And it is not cut again if it saves this share of what the guesses promised."""
LARGE_GAIN = 0.05
"""In a small program, the changes that save this share of the cost are undone first."""
LEAST_GAIN = 0.001
"""In a large one, a smaller share is not worth finishing a solution for."""
NEAR_MISS = 0.25
"""A solution that is above the memory limit by less than this share may be repaired."""
MISSES_TO_REPAIR = 4
REPAIRS_OF_A_MISS = 3
SOLUTIONS_KEPT = 4
"""Each holds a listing of the whole program."""
MOST_HIDDEN = 1.25
"""Overlap can make a solution faster than one whose summed cost is lower by up to this factor."""
