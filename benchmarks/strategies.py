"""The usual strategies at realistic widths, beside the textbook: python benchmarks/strategies.py

Only arguments and results are annotated. The models are lowered by JAX and never run.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
from common import collectives_in, partitioned
from models import STRATEGIES, Step, expert_layer, gpt_step
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from mesh_dialect.analysis.sizes import tensor_bytes
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.ir.collectives import AllGatherOp

WIDTH, LENGTH, VOCABULARY, DEVICES, MODEL_PARALLEL = 4096, 2048, 32768, 8, 4


def realistic_step(strategy: str, layers: int, scan: bool = False) -> Step:
    """Tensor parallelism is for batches that are small beside the weights, and FSDP for large."""
    batch = 4 if strategy in ("megatron_sp", "fsdp_tp") else 64
    sizes = {"length": LENGTH, "vocabulary": VOCABULARY, "model_parallel": MODEL_PARALLEL}
    return gpt_step(strategy, layers, WIDTH, batch, DEVICES, scan=scan, **sizes)


def textbook_bytes(strategy: str, step: Step, layers: int) -> float:
    """Every weight is gathered at most once, and every activation once for each direction."""
    model = MODEL_PARALLEL if strategy in ("megatron_sp", "fsdp_tp") else 1
    data = DEVICES // model

    def gradient(leaf: Any) -> float:
        devices = data if "model" in leaf.sharding.spec else data * model
        return 2 * (devices - 1) / DEVICES * 4 * math.prod(leaf.shape)

    activation = 4 * step.arguments[2].size * WIDTH / data
    blocks = 2 * layers + (strategy == "fsdp_tp")  # There the embedding is split too.
    loss = 8
    weights = sum(map(gradient, jax.tree.leaves(step.arguments[0])))
    return weights + blocks * 4 * (model - 1) / model * activation + loss


def rows() -> Iterator[tuple[str, ModuleOp, float]]:
    for scan in (False, True):
        for strategy in STRATEGIES:
            step = realistic_step(strategy, 4, scan)
            name = strategy + " with scan" * scan
            yield name, partitioned(step.text()), textbook_bytes(strategy, step, 4)
    batch, capacity = 64, 3 * LENGTH // DEVICES
    dispatched = 4 * batch * capacity * WIDTH
    experts = partitioned(expert_layer(WIDTH, batch, DEVICES, length=LENGTH).text())
    yield "expert parallel", experts, 2 * (DEVICES - 1) / DEVICES * dispatched


def most_gathered_bytes(module: ModuleOp) -> int:
    """The most bytes of all_gather results that are alive at once in @main."""
    main = next(op for op in module.ops if isinstance(op, FuncOp) and op.sym_name.data == "main")
    ops = list(main.body.block.ops)
    place = {inner: i for i, op in enumerate(ops) for inner in op.walk()}
    changes = [0] * (len(ops) + 1)
    for op in ops:
        if isinstance(op, AllGatherOp):
            changes[place[op]] += tensor_bytes(op.result)
            last = max(place[use.operation] for use in op.result.uses)
            changes[last + 1] -= tensor_bytes(op.result)
    return max(sum(changes[: i + 1]) for i, change in enumerate(changes) if change > 0)


def fsdp_under_a_limit(layers: int = 24) -> None:
    text = gpt_step("fsdp", layers, WIDTH, 64, DEVICES, length=LENGTH, vocabulary=WIDTH).text()
    layer = 4 * 12 * WIDTH**2
    free = partitioned(text)
    limit = summarize(free, "main").peak_bytes - (layers - 1) * layer
    for title, module in (
        ("no limit", free),
        (f"memory-limit={limit}", partitioned(text, memory_limit=limit)),
    ):
        summary, held = summarize(module, "main"), most_gathered_bytes(module) / layer
        print(
            f"{layers}-layer FSDP, {title}: {summary.bytes_sent} bytes sent, "
            f"peak {summary.peak_bytes}, gathered weights of {held:.1f} layers at once"
        )


def main() -> None:
    print(f"{'strategy':22} {'bytes':>12} {'textbook':>12} {'ratio':>6}  collectives in the text")
    for name, module, textbook in rows():
        sent = int(summarize(module, "main").bytes_sent)
        kinds = ", ".join(f"{n} {kind}" for kind, n in sorted(collectives_in(module).items()))
        print(f"{name:22} {sent:12} {textbook:12.0f} {sent / textbook:6.3f}  {kinds}", flush=True)
    fsdp_under_a_limit()


if __name__ == "__main__":
    main()
