"""Random programs in which some types hide a size: PYTHONPATH=tests/helpers python tests/unit/rules/test_unknown_sizes.py COUNT

A rule that takes `?` for a number gives a wrong value here.
"""

import random
import sys
import warnings

import pytest
from random_programs import generate
from xdsl.dialects import tensor
from xdsl.rewriter import InsertPoint, Rewriter

from mesh_dialect import (
    MeshError,
    MeshWarning,
    PartitionPass,
    check,
    print_module,
    read_module,
    simulate,
)
from mesh_dialect.dialects.context import make_context
from mesh_dialect.ir.types import shape_of, with_shape

MUST_DIVIDE = "a dynamic dimension must divide evenly"


def with_hidden_size(module, rng, cast_back):
    """A copy in which one result has a `?`. Its users see that, or the old type behind a cast."""
    module = module.clone()
    results = [r for op in module.walk() for r in op.results if op.operands and any(shape_of(r))]
    old = rng.choice(results)
    shape = list(shape_of(old))
    shape[rng.randrange(len(shape))] = None
    type_ = old.type
    new = Rewriter.replace_value_with_new_type(old, with_shape(type_, tuple(shape)))
    if cast_back:
        cast = tensor.CastOp(new, type_)
        new.replace_uses_with_if(cast.results[0], lambda use: use.operation is not cast)
        Rewriter.insert_op(cast, InsertPoint.after(new.owner))
    return read_module(print_module(module, generic=True))


def check_program(seed):
    """Whether the program ran. A split `?` that its devices do not divide must assert."""
    text, inputs = generate(seed)
    original, rng = read_module(text), random.Random(seed)
    for attempt in range(10):
        try:
            changed = with_hidden_size(original, rng, cast_back=attempt % 3 == 2)
            simulate(changed, "main", inputs)
        except MeshError:  # The op does not allow a `?` there.
            continue
        original = changed
    partitioned = original.clone()
    with warnings.catch_warnings(action="ignore", category=MeshWarning):
        PartitionPass().apply(make_context(), partitioned)
    try:
        check(original, read_module(print_module(partitioned)), "main", inputs, seed)
    except MeshError as error:
        if MUST_DIVIDE not in error.message:
            raise
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(20), 36, 105, 141, 156, 517, 612, 705])
def test_hidden_sizes_keep_the_values(seed):
    """The later seeds hide a size at a while loop, a dynamic_slice or a broadcast."""
    assert check_program(seed)


if __name__ == "__main__":
    seeds, failed, ran = range(*map(int, sys.argv[1:])), 0, 0
    for seed in seeds:
        try:
            ran += check_program(seed)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    print(f"{ran} agreed, {len(seeds) - ran - failed} asserted, {failed} failed")
    sys.exit(failed > 0)
