"""The solver's constants: the default bounds, its guesses, and how long it searches."""

WORK_SLACK = 1.25
"""Work other than matmuls and convolutions may grow to this many times plain propagation's."""
SMALL_WEIGHT = 2
"""A weight is small if the activations on both sides are over this many times as large."""
MEMORY_SLACK = 1.25
"""Without a limit, the peak may be this many times the leanest plan's."""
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
LIKENESS_DISTANCE = 6
"""How many ops away two ops' surroundings must agree for that."""

SWEEPS = 5
SIDE_INPUT_DEPTH = 8
"""How far back from a move an input, such as a mask, may be replicated along with it."""
MOST_COPIES_TO_ORDER = 3
"""Up to this many copies of a tensor, every order of making them is priced."""
MOST_OPS_TO_LIST, MOST_AXES_TO_LIST = 800, 3
"""Up to this many ops and mesh axes, an op is offered every choice that it has."""
NOTABLE_BYTES = 4096
"""If it stands at a tensor that costs at least this much to reshard."""
WIDEST_MOVE = 32
"""The ops to which such an offer spreads."""
CHOICE_BUDGET = 3_000
"""Those ops, over all offers of a sweep."""
PRICE_STEP = 4
"""By how much the price of work or memory rises while a plan breaks the bound on it."""
PRICE_ROUNDS = 8
LEAST_SPENDING = 64
"""A plan that sends next to nothing is priced as if it sent one in this many of its bytes."""
PRICED_SHARE_OF_PEAK, PRICED_SHARE_OF_LIMIT = 0.75, 0.95
"""Memory gets a price at the steps that hold more than both."""
DROP_ROUNDS = 4
"""How often a solution is measured again after copies were dropped from it."""
LONGEST_REGATHERED_CHAIN = 12
"""The ops, such as casts, that are repeated behind a gather."""
LEANEST_ROUNDS = 2
"""The last rounds of prices alone, to find the leanest plan."""
LEANEST_TOLERANCE = 1.03
"""They end at a plan within this factor of a lower bound."""
RESTART_BUDGET = 1_000
"""Ops in all the sweeps that start from an offer that was forced on the best plan."""
HOPELESS_RISE = 1
"""An offer is not forced if it adds so many times the plan's cost."""
TRADE_BUDGET = 200
"""Ops in all the sweeps that start from a tile that was made smaller at the peak."""
POLISH_BUDGET = 150_000
"""Tensors visited in evaluating whole plans, while taking back what the prices overdid."""
SOLUTIONS_KEPT = 4
"""Each holds a listing of the whole program."""
MOST_HIDDEN = 1.25
"""Overlap can make a solution faster than one whose summed cost is lower by up to this factor."""
START = "rival"
OVERLAP = 0
