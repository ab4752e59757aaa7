"""A training step of one Llama beside PyTorch's own ways to run it in the same layout.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/torch_steps.py [LAYOUT...]

A step is the forward and backward pass and AdamW, in f32 on gloo. The two sides take turns, and
the table has their medians. CPU time is the mean over the ranks. Memory is the peak of the first
rank's tensors in a step: its weights and optimizer's state, and all that PyTorch's profiler sees
allocated on top of them.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

from mesh_dialect import partition_torch

COLUMNS = "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"
ROWS = "o_proj", "down_proj"
SHARDINGS = {
    "ddp": {"input_ids": ["d"], "labels": ["d"]},
    "fsdp": {"*": ["d"]},
    "tp": {f"*{name}*": [None, "d"] if name in ROWS else ["d"] for name in COLUMNS + ROWS},
}
PEERS = {"ddp": "DDP", "fsdp": "FSDP2", "tp": "DTensor"}


def new_model(options: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=4096,
        hidden_size=options.width,
        intermediate_size=3 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    return LlamaForCausalLM(config)


def peer_model(layout: str, model: Any, mesh: Any) -> Any:
    if layout == "ddp":
        return DistributedDataParallel(model)
    if layout == "fsdp":
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    styles = {name: RowwiseParallel if name in ROWS else ColwiseParallel for name in COLUMNS + ROWS}
    paths = (path for path, _ in model.named_modules() if path.endswith("_proj"))
    plan = {path: styles[path.rpartition(".")[2]]() for path in paths}
    return parallelize_module(model, mesh, plan)


class Trainer:
    def __init__(self, model: Any, ids: Any) -> None:
        self._model = model
        self._ids = ids
        self._optimizer = torch.optim.AdamW(model.parameters())
        self.losses: list[float] = []

    def step(self) -> None:
        loss = self._model(input_ids=self._ids, labels=self._ids).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.losses.append(loss.item())

    def peak_bytes(self) -> int:
        states = [each for state in self._optimizer.state.values() for each in state.values()]
        held = (*self._model.parameters(), *states)
        resting = sum((x.to_local() if isinstance(x, DTensor) else x).nbytes for x in held)
        if isinstance(self._model, DistributedDataParallel):  # It keeps buckets of all gradients.
            resting += sum(each.nbytes for each in self._model.parameters())
        with torch.profiler.profile(profile_memory=True) as profile:
            self.step()
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return resting + max(accumulate(event.nbytes() for event in events))


def mean_over_ranks(number: float) -> float:
    total = torch.tensor(number, dtype=torch.float64)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def timed(step: Callable[[], None]) -> tuple[float, float]:
    dist.barrier()
    wall = time.perf_counter()
    cpu = time.process_time()
    step()
    dist.barrier()
    return time.perf_counter() - wall, mean_over_ranks(time.process_time() - cpu)


def compare(layout: str, mesh: Any, options: argparse.Namespace) -> str:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(4096, (options.batch, options.length), generator=generator)
    own = ids if layout == "tp" else ids.chunk(mesh.size())[mesh.get_rank()]
    given = ids if layout == "tp" else DTensor.from_local(own, mesh, [Shard(0)])
    model = partition_torch(
        new_model(options), input_ids=given, labels=given, mesh=mesh, shardings=SHARDINGS[layout]
    )
    sides = Trainer(model, given), Trainer(peer_model(layout, new_model(options), mesh), own)
    turns = [[timed(side.step) for side in sides] for _ in range(2 + options.steps)][2:]
    ours, theirs = (mean_over_ranks(side.losses[-1]) for side in sides)
    assert abs(ours - theirs) < 1e-2 * theirs, f"the losses differ: {ours} and {theirs}"
    cells = [PEERS[layout]]
    for clock in range(2):
        ours, theirs = (statistics.median(turn[side][clock] for turn in turns) for side in range(2))
        cells.append(f"{ours * 1e3:.0f} / {theirs * 1e3:.0f} ms = {ours / theirs:.2f}")
    ours, theirs = (side.peak_bytes() / 2**20 for side in sides)
    cells.append(f"{ours:.0f} / {theirs:.0f} MiB = {ours / theirs:.2f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=list(PEERS), help=", ".join(PEERS))
    for name, default in {
        "width": 256,
        "layers": 4,
        "batch": 8,
        "length": 256,
        "steps": 25,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("d",))
    rows = [compare(layout, mesh, options) for layout in options.layouts]
    if mesh.get_rank() == 0:
        print("| Ours / peer | Step | CPU time | Memory |\n|---|---|---|---|", *rows, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
