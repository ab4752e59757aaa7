"""Every rewrite of `mesh-optimize-collectives` leaves each device with the same values."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import after, tensor
from support import ROOT
from xdsl.dialects.func import FuncOp

from mesh_dialect import LowerSlicesPass, OptimizeCollectivesPass, check, read_module, simulate

PIPELINES = [
    [OptimizeCollectivesPass()],
    [LowerSlicesPass()],
    [LowerSlicesPass(), OptimizeCollectivesPass()],
]


@pytest.mark.parametrize("passes", PIPELINES)
@pytest.mark.parametrize("name", ["slices", "merging"])
def test_the_lit_cases(name, passes):
    text = (ROOT / f"tests/lit/optimize/{name}.mlir").read_text()
    original, rewritten = read_module(text), after(text, *passes)
    for function in original.ops:
        if isinstance(function, FuncOp):
            assert not check(original, rewritten, function.sym_name.data).notes


def chain_of_collectives(rng, mesh):
    shape, lines, values = [36, 12], [], ["%a", "%b"]
    for step in range(rng.randint(2, 5)):
        axes = rng.choice([[0], [1], [0], [1], [0, 1], [1, 0], [2], [2, 1]])
        count, d, old = (
            math.prod(mesh[axis] for axis in axes),
            rng.choice([0, 0, 1]),
            tensor(shape, "i32"),
        )
        name = rng.choice(
            ["all_gather", "all_reduce", *["all_slice", "reduce_scatter"] * (shape[d] % count == 0)]
        )
        fields = f"reduction = <{rng.choice(['sum', 'sum', 'max'])}> " * ("reduce" in name)
        if name != "all_reduce":
            fields += f"{name.partition('_')[2]}_axis = {d}"
            shape[d] = shape[d] * count if name == "all_gather" else shape[d] // count
        new = tensor(shape, "i32")
        for i, value in enumerate(values):
            values[i] = f"%v{step}_{i}"
            lines.append(
                f"{values[i]} = mesh.{name} {value} on @m mesh_axes = {axes} {fields} : {old} -> {new}"
            )
        if len(values) == 2 and rng.random() < 0.4:
            lines.append(
                f"%joined = arith.{rng.choice(['addi', 'maxsi', 'muli'])} {', '.join(values)} : {new}"
            )
            values = ["%joined"]
    types = ", ".join([tensor(shape, "i32")] * len(values))
    return f"""mesh.mesh @m(shape = {"x".join(map(str, mesh))})
    func.func @main(%a: tensor<36x12xi32>, %b: tensor<36x12xi32>) -> ({types}) {{
      {" ".join(lines)}
      return {", ".join(values)} : {types}
    }}"""


@pytest.mark.slow
@settings(max_examples=150)
@given(st.integers(0, 2**32), st.sampled_from(PIPELINES))
def test_random_chains_send_no_more(seed, passes):
    text = chain_of_collectives(random.Random(seed), (2, 3, 1))
    before = simulate(read_module(text), "main", per_device=True)
    assert check(read_module(text), after(text, *passes), "main").bytes_sent <= before.bytes_sent
