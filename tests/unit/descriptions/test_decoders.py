"""Rules and kernels share the decoders, so the simulator cannot notice a wrong one."""

import re

import pytest
from jax_programs import program
from support import DATA, ROOT

from mesh_dialect import read_module
from mesh_dialect.descriptions.arithmetic import Contraction, LoopNest, Window
from mesh_dialect.descriptions.registry import all_decoders, decoder_of, describe

# Of the programs that test_stablehlo_kernels.py runs on XLA, those that matter here.
ON_XLA = "movement dynamic reductions windows gathers scatters dots convolutions"


def ops_in(texts):
    return [op for text in texts for op in read_module(text).walk()]


@pytest.mark.slow
def test_an_outside_judge_runs_every_decoded_op():
    """test_runtime_elementwise.py does this for elementwise ops, and test_named_ops.py holds
    linalg's named ops, which share one decoder, against the generic ops that MLIR makes of them."""
    files = [*(DATA / "kernels").glob("*.mlir"), DATA / "rare_stablehlo.mlir"]
    ops = ops_in([*(path.read_text() for path in files), *(program(n)[0] for n in ON_XLA.split())])
    decoded = {name for name, f in all_decoders().items() if ".elementwise." not in f.__module__}
    unjudged = decoded - {op.name for op in ops}
    assert {name for name in unjudged if not name.startswith("linalg.")} == set()
    linalg = [describe(op) for op in ops if op.name.startswith("linalg.")]
    assert {type(d) for d in linalg if d} == {Contraction, LoopNest, Window}
    assert {type(d.inner) for d in linalg if isinstance(d, Window)} == {Contraction, LoopNest}


def test_filecheck_sees_a_rule_from_every_decoder():
    texts = [path.read_text() for path in (ROOT / "tests/lit/rules").glob("*.mlir")]
    checked = {decoder_of(name) for name in re.findall(r"// ([\w.]+): ", "".join(texts))}
    seen = {decoder.__code__ for decoder in checked if decoder}
    unseen = {name for name, decoder in all_decoders().items() if decoder.__code__ not in seen}
    assert {name for name in unseen if not name.startswith("complex.")} == set()  # No tensors.
