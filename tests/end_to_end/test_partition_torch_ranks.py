"""`partition_torch` under `torchrun`, against eager PyTorch. `tests/helpers/torch_ranks.py` has the
cases. `ALL_MODELS=1` trains every model under every layout, and runs the example."""

import json
import os
import socket
import subprocess
import sys

import pytest
from support import ROOT, peer_module

pytestmark = pytest.mark.slow

CASES = {
    4: "save layouts",
    2: """load initialize given_dtensors other_gradients shared_gradient dropout
        mixed_precision checkpointed compiled decode without_a_rule changes_and_errors ops:1:6
        python_values averaged_copy writes_before_backward ranks_that_differ classes_out_of_range
        train:llama:scheduled train:gpt2:found train:resnet:fsdp train:mixtral:tp
        cross_entropies nothing_kept_is_overwritten""",
}
"""By the number of ranks. Two ranks load what four have saved."""
if os.environ.get("ALL_MODELS"):
    MORE = "train train:llama:scheduled ops:0:1 compiled:inductor:gpt2"
    CASES = {ranks: f"{own} {MORE}" for ranks, own in CASES.items()}


def launch(ranks, script, *arguments):
    """The arguments of `torchrun`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = "--master-addr", "127.0.0.1", "--master-port", port
    return [*map(str, ("--nproc-per-node", ranks, *place, ROOT / script, *arguments))]


def torchrun(*launches):
    peer_module("transformers")
    command = [sys.executable, ROOT / "tests/helpers/torch_launches.py", json.dumps(launches)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    print(run.stdout)
    assert run.returncode == 0, run.stderr[-2000:]
    return run.stdout


def test_the_cases_pass_on_four_ranks_and_then_on_two(tmp_path):
    script = "tests/helpers/torch_ranks.py"
    torchrun(*(launch(ranks, script, tmp_path, *own.split()) for ranks, own in CASES.items()))
    for ranks, cases in CASES.items():
        outcomes = json.loads((tmp_path / f"outcomes-{ranks}.json").read_text())
        assert outcomes.keys() >= {*cases.split()} - {"train"}
        assert {*outcomes.values()} == {"ok"}


@pytest.mark.skipif(not os.environ.get("ALL_MODELS"), reason="needs ALL_MODELS=1")
def test_the_example_fine_tunes_distilgpt2_and_generates():
    script = "examples/finetune_gpt2.py"
    assert len((ROOT / script).read_text().splitlines()) < 40
    assert "A mesh has axes, and a tensor has dimensions." in torchrun(launch(2, script))
