"""What the tests of `partition_torch` run on ranks. Starting those is slow, so one launch runs many.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 tests/helpers/torch_ranks.py FOLDER CASE...

A case is a function below, with its arguments: `train:llama:fsdp`. `train` alone stands for every
model under every layout. Each case's outcome goes to FOLDER/outcomes-N.json, for N ranks.
"""

import copy
import json
import math
import re
import sys
import time
import traceback
import warnings
from contextlib import nullcontext
from datetime import timedelta
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import aten_cases
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from mesh_dialect import MeshError, MeshWarning, partition_torch
from mesh_dialect.frontends.torch import module as front_end

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
TEXT = {**SIZES, "num_hidden_layers": 1, "vocab_size": 61, "num_key_value_heads": 2}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
GPT2 = {"n_embd": 32, "n_head": 4, "n_layer": 1, "vocab_size": 61, "n_positions": 32}
IMAGES = {"num_labels": 3, "image_size": 16}
MODELS = {
    "llama": ("LlamaForCausalLM", TEXT),
    "gpt2": ("GPT2LMHeadModel", GPT2 | NO_DROPOUT),
    "vit": (
        "ViTForImageClassification",
        SIZES | IMAGES | {"num_hidden_layers": 1, "patch_size": 8},
    ),
    "resnet": (
        "ResNetForImageClassification",
        IMAGES
        | {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"}
        | {"downsample_in_first_stage": True},
    ),
    "mixtral": ("MixtralForCausalLM", TEXT | {"num_local_experts": 4}),
}
# For the weights that match, the dimension that tensor parallelism splits.
TENSOR_PARALLEL = {
    "llama": {"*o_proj*": 1, "*down_proj*": 1, "*_proj*": 0, "lm_head*": 0, "*embed_tokens*": 0},
    "gpt2": {"*c_attn.weight": 1, "*c_fc.weight": 1, "*c_proj.weight": 0, "*wte*": 0},
    "vit": {"*o_proj.weight": 1, "*fc2.weight": 1, "*_proj.weight": 0, "*fc1.weight": 0},
    "resnet": {"*layer.0.convolution.weight": 0, "*layer.1.convolution.weight": 1},
    "mixtral": {"*experts*": 0, "*o_proj*": 1, "*_proj.weight": 0},
}
LAYOUTS = "fsdp", "tp", "both", "found"


def line(name="d"):
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=(name,))


def grid():
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def model_named(name, **changes):
    torch.manual_seed(0)
    kind = getattr(transformers, MODELS[name][0])
    return kind(kind.config_class(**MODELS[name][1] | changes)).train()


def batch_for(name, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if name in ("vit", "resnet"):
        images = torch.randn(8, 3, 16, 16, generator=generator)
        return {"pixel_values": images, "labels": torch.randint(3, (8,), generator=generator)}
    ids = torch.randint(61, (4, 8), generator=generator)
    return {"input_ids": ids, "labels": ids}


def options_for(name, layout):
    if layout == "found":
        return {"mesh": line(), "machine": "cpu"}
    if layout == "scheduled":  # It bundles collectives and moves them for overlap.
        return options_for(name, "both") | {"machine": "h100-80gb"}
    if layout == "fsdp":
        return {"mesh": line(), "shardings": {"*": ["d"]}}
    split = TENSOR_PARALLEL[name]
    if layout == "tp":
        return {"mesh": line(), "shardings": {p: [None] * d + ["d"] for p, d in split.items()}}
    both = {pattern: ["dp", "tp"] if d else [("tp", "dp")] for pattern, d in split.items()}
    return {"mesh": grid(), "shardings": both | {"*": ["dp"]}}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-5)


def losses_of(model, name, optimizer=None, steps=range(5)):
    optimizer = optimizer or adamw(model)
    losses = []
    for step in steps:
        loss = model(**batch_for(name, step)).loss
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append((loss.item(), whole(norm).item()))
    return torch.tensor(losses)


def assert_same_state(ours, eager, **tolerances):
    state = {name: whole(each) for name, each in ours.state_dict().items()}
    assert_close(state, dict(eager.state_dict()), **{"rtol": 1e-3, "atol": 1e-4} | tolerances)


def assert_same_gradients(ours, eager, **tolerances):
    for (name, own), theirs in zip(ours.named_parameters(), eager.parameters(), strict=True):
        assert (own.grad is None) == (theirs.grad is None), name
        if own.grad is not None:
            assert own.grad.placements == own.placements, name
            assert_close(whole(own.grad), theirs.grad, **{"rtol": 1e-4, "atol": 1e-5} | tolerances)


def assert_replicas_agree(tensor):
    first = tensor.detach().clone()
    dist.broadcast(first, 0)
    assert torch.equal(tensor, first)


def count_plans():
    """A list that gets an entry whenever a program is planned from now on."""
    plans = []
    plan_step = getattr(front_end.plan_step, "original", front_end.plan_step)
    front_end.plan_step = lambda *given: plans.append(1) or plan_step(*given)
    front_end.plan_step.original = plan_step
    return plans


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), *middle or [nn.Tanh()], nn.Linear(10, 5))


def train(name, layout):
    eager = model_named(name)
    plans = count_plans()
    ours = partition_torch(eager, **batch_for(name), **options_for(name, layout))
    assert isinstance(ours, type(eager))
    assert all(isinstance(each, DTensor) for each in ours.parameters())
    assert [*dict(ours.named_parameters())] == [*dict(eager.named_parameters())]
    assert_close(losses_of(ours, name), losses_of(eager, name), rtol=2e-4, atol=1e-5)
    assert_same_state(ours, eager)
    assert len(plans) == 1
    if name == "llama" and layout in ("fsdp", "scheduled"):
        assert re.search(r"model\.layers\.0\.mlp\.\w+\s+\(modeling_llama\.py:\d+\)", ours.report())


def ops(share=0, shares=1):
    """Each case, with each of its tensors split along another dimension in each share."""
    mesh = grid() if dist.get_world_size() > 2 else line("tp")
    failed = []
    for number, (name, (function, *arguments)) in enumerate(aten_cases.cases().items()):
        if number % int(shares) != int(share) % int(shares):
            continue
        split = {
            f"args.{i}": [[] for _ in each.shape] for i, each in enumerate(arguments) if each.dim()
        }
        for spec in split.values():
            for k, axis in enumerate(mesh.mesh_dim_names):
                spec[(number + int(share) - k) % len(spec)].append(axis)
        ours = partition_torch(
            lambda *args, f=function: f(*args), *arguments, mesh=mesh, shardings=split
        )
        try:
            found = aten_cases.with_gradients(
                lambda *x, f=ours: map(whole, aten_cases.tensors_in(f(*x)))
            )
            wanted = aten_cases.with_gradients(function)
            for _ in range(2):  # A call must leave nothing behind for the next.
                assert_close(found(*arguments), wanted(*arguments), rtol=1e-4, atol=1e-4)
        except AssertionError as error:
            failed.append(f"{name}: {error}")
    assert not failed, "\n".join(failed)


def save():
    model = partition_torch(model_named("gpt2"), **batch_for("gpt2"), **options_for("gpt2", "both"))
    assert model.lm_head.weight is model.transformer.wte.weight
    losses_of(model, "gpt2", optimizer := adamw(model), range(2))
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=FOLDER / "checkpoint")


def load():
    """Into a model that never had weights, and into the plain one."""
    eager = model_named("gpt2")
    losses_of(eager, "gpt2", eager_optimizer := adamw(eager), range(2))
    plain = model_named("gpt2")
    dcp.load({"model": plain.state_dict()}, checkpoint_id=FOLDER / "checkpoint", no_dist=True)
    assert_same_state(plain, eager)
    with torch.device("meta"):
        empty = model_named("gpt2")
    model = partition_torch(empty, **batch_for("gpt2"), **options_for("gpt2", "tp"))
    with pytest.raises(MeshError, match="to_empty"):
        model(**batch_for("gpt2"))
    model.to_empty(device="cpu")
    weights, state = get_state_dict(model, optimizer := adamw(model))
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=FOLDER / "checkpoint")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    ours = losses_of(model, "gpt2", optimizer, range(2, 4))
    assert_close(ours, losses_of(eager, "gpt2", eager_optimizer, range(2, 4)), rtol=2e-4, atol=1e-5)


def initialize():
    with torch.device("meta"):
        empty = model_named("llama")
    model = partition_torch(empty, **batch_for("llama"), **options_for("llama", "tp"))
    model.to_empty(device="cpu")
    torch.manual_seed(dist.get_rank())
    model.init_weights()
    model.model.norm.weight.detach().to_local().normal_(1, 0.01)
    loss = model(**batch_for("llama")).loss
    assert abs(loss.item() - math.log(61)) < 0.2
    assert_replicas_agree(model.model.norm.weight.to_local())


def layouts():
    """Uneven shards are DTensor's own, also where two axes cut one dimension."""
    eager = mlp()
    x = torch.randn(7, 6)
    mesh = grid()
    shardings = {
        "0.weight": [("dp", "tp")],
        "0.bias": [("tp", "dp")],
        "2.*": ["tp"],
        "input": ["dp"],
    }
    ours = partition_torch(eager, x, mesh=mesh, shardings=shardings)
    assert ours.placements["2.weight"] == (Replicate(), Shard(0))
    for own, theirs in zip(ours.parameters(), eager.parameters(), strict=True):
        assert torch.equal(
            own.to_local(), distribute_tensor(theirs, mesh, own.placements).to_local()
        )
    for given in (x, distribute_tensor(x, mesh["dp"], [Shard(0)])):  # Gradients accumulate.
        result = ours(given)
        assert isinstance(result, DTensor) == isinstance(given, DTensor)
        assert_close(whole(result), eager(x))
        whole(result).square().sum().backward()
        eager(x).square().sum().backward()
    assert_same_gradients(ours, eager)


def given_dtensors():
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    eager = mlp()
    eager(x).sum().backward()
    mesh = line("tp")
    split = parallelize_module(mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for model, options in ((split, {}), (fully_shard(mlp(), mesh=mesh), {"mesh": mesh})):
        ours = partition_torch(model, x, **options)
        assert ours.placements == {n: each.placements for n, each in model.named_parameters()}
        ours(x).sum().backward()
        assert_same_gradients(ours, eager)


def other_gradients():
    """A backward pass may start from other results than the loss, and skip some weights."""

    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = mlp(nn.BatchNorm1d(10))
            self.head = nn.Linear(5, 3)

        def forward(self, x):
            hidden = self.trunk(x)
            return hidden.square().mean(), self.head(hidden)

    eager = Heads()
    x = torch.randn(8, 6)
    ours = partition_torch(eager, x, mesh=line(), shardings={"*": ["d"]})
    for combine in (lambda a, b: a.div_(2), lambda a, b: a + whole(b).sum(), lambda a, b: a):
        for model in (ours, eager):
            model.zero_grad()
            combine(*model(x)).backward()
        assert_same_gradients(ours, eager)
    assert_same_state(ours, eager)
    assert_close(whole(ours.eval()(x)[1]), eager.eval()(x)[1])


def shared_gradient():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Parameter(torch.ones(4))
            self.b = nn.Parameter(torch.ones(4))

        def forward(self, x):
            return (self.a + self.b) * x

    ours = partition_torch(Sum(), torch.ones(4), mesh=line(), shardings={"*": ["d"]})
    ours(torch.ones(4)).sum().backward()
    ours.a.grad.mul_(2)
    assert_close(whole(ours.b.grad), torch.ones(4))


def dropout():
    """The mask follows the first rank's seed, whatever the layout, and a checkpoint redraws it."""

    class Dropping(nn.Module):
        def forward(self, x, again=False):
            def drop(x):
                return nn.functional.dropout(x, 0.25) * x + torch.randn(64) * 0

            return (
                torch.utils.checkpoint.checkpoint(drop, x, use_reentrant=False)
                if again
                else drop(x)
            )

    x = torch.ones(96, 64, requires_grad=True)
    results = []
    for spec, again in (([], False), (["d"], False), ([None, "d"], True)):
        ours = partition_torch(Dropping(), x, again, mesh=line(), shardings={"x": spec})
        torch.manual_seed(dist.get_rank())
        results.append(result := ours(x, again))
        assert_replicas_agree(result)
        assert_close(torch.autograd.grad(result.sum(), x)[0], 2 * result)
        assert not torch.equal(result, ours(x, again))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
    assert abs(result.mean().item() - 1) < 0.04 and len(result.unique(dim=0)) == 96

    name = "gpt2"
    model = model_named(name, resid_pdrop=0.1, attn_pdrop=0.1)
    ours = partition_torch(model, **batch_for(name), **options_for(name, "tp"))
    losses = losses_of(ours, name, steps=[0] * 5)[:, 0]
    assert losses[-1] < losses[0]
    assert_replicas_agree(ours.transformer.ln_f.weight.to_local())


def mixed_precision():
    batch = batch_for("llama")
    eager = model_named("llama")
    with torch.autocast("cpu", torch.bfloat16):
        ours = partition_torch(eager, **batch, **options_for("llama", "both"))
        losses = [model(**batch).loss for model in (ours, eager)]
    torch.autograd.backward(losses)
    assert_close(*losses, rtol=1e-2, atol=0)
    assert_same_gradients(ours, eager, rtol=0.05, atol=5e-3)

    ours = partition_torch(
        eager, **batch, **options_for("llama", "fsdp"), param_dtype=torch.bfloat16
    )
    result = ours(**batch)
    result.loss.backward()
    assert result.logits.dtype == torch.bfloat16
    assert_same_gradients(ours, eager, rtol=0.05, atol=5e-3)


def checkpointed():
    """With a padding mask, and a second backward pass."""
    eager = model_named("llama", use_cache=False)
    eager.gradient_checkpointing_enable({"use_reentrant": False})
    batch = batch_for("llama")
    batch["attention_mask"] = (torch.arange(8) < torch.tensor([[8], [5], [7], [3]])).long()
    ours = partition_torch(eager, **batch, **options_for("llama", "fsdp"))
    for model in (ours, eager):
        loss = model(**batch).loss
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(ours, eager)


def compiled(backend="aot_eager", name=None):
    graphs = []

    def counting(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    if name:
        eager = model_named(name, resid_pdrop=1e-9)
        batch = batch_for(name)
        options = options_for(name, "both")
    else:
        eager = mlp(nn.Dropout(1e-9))
        batch = {"input": torch.randn(8, 6)}
        options = options_for(name, "fsdp")
    ours = partition_torch(eager, **batch, **options)
    fast = torch.compile(ours, backend=counting)
    for model in (fast, fast, eager, eager):
        result = model(**batch)
        (result.loss if name else result.sum()).backward()
    assert_same_gradients(ours, eager)
    assert len(graphs) == 2 and all("_c10d_functional" in graph for graph in graphs)


def decode():
    eager = model_named("llama").eval()
    ids = batch_for("llama")["input_ids"][:2, :5]
    ours = partition_torch(eager, ids, **options_for("llama", "tp"))
    plans = count_plans()
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": "static"}
    options |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    wanted = eager.generate(ids, **options)
    for _ in range(2):
        found = ours.generate(ids, **options)
        assert_close(found.logits, wanted.logits)
        assert len(plans) == 2  # One for the prompt, and one for all tokens.
    assert isinstance(found.past_key_values.layers[0].keys, DTensor)
    options |= {"cache_implementation": None, "max_new_tokens": 2}
    assert_close(ours.generate(ids, **options).logits, wanted.logits[:2])


def without_a_rule():
    def function(x):
        return torch.cond(x.sum() > 0, torch.cos, torch.sin, [x.unfold(0, 2, 1).sum(-1)])

    x = torch.arange(12.0).view(6, 2)
    with pytest.warns(MeshWarning, match=r"torch_ranks.py:\d+:1: warning: aten.unfold has no"):
        ours = partition_torch(function, x, mesh=line(), shardings={"x": ["d"]})
    assert_close(ours(x), x.unfold(0, 2, 1).sum(-1).cos())


def changes_and_errors():
    eager = mlp(nn.LeakyReLU())
    x = torch.randn(8, 6)
    before = copy.deepcopy(eager)
    ours = partition_torch(
        eager, x, mesh=line(), shardings={"0.weight": ["d"], "2.weight": [None, "d"]}
    )
    assert_same_state(eager, before, rtol=0, atol=0)
    assert "1 all_reduce" in ours.report()
    for model in (ours, eager):
        model[1].negative_slope = 0.5
        model[0].register_forward_hook(lambda layer, inputs, y: y + 1)
    assert_close(ours(x), eager(x))
    with pytest.raises(MeshError, match="different programs"):
        ours(x[: 2 + dist.get_rank()])
    eager.forward = lambda input: eager[0](input)
    with pytest.raises(MeshError, match="closure"):
        partition_torch(eager, x, mesh=line())


SCALE = 1.0
loss = None


def python_values():
    """A program is made anew for each value that the model reads, and for no other."""
    shift = 0.0

    class Scaled(nn.Module):
        power = 1

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.arange(4.0))
            self.terms = {"decay": [1.0]}
            self.config = SimpleNamespace(inner=SimpleNamespace(factor=1.0))
            self.annealed = np.float64(1)

        @property
        def outside(self):
            return (SCALE + shift) ** self.power

        def forward(self, array):
            factor = self.terms["decay"][0] * self.config.inner.factor * self.annealed
            result = SimpleNamespace(loss=self.weight * torch.tensor(array) * factor * self.outside)
            return result.loss

    eager = Scaled()
    array = np.ones(4, np.float32)
    ours = partition_torch(eager, array, mesh=line(), shardings={"*": ["d"]})
    plans = count_plans()

    def anneal(model):
        for _ in range(2):  # The second number may get the address of the old one.
            model.annealed = model.annealed / 2

    def enclose(_):
        nonlocal shift
        shift = 0.5

    changes = [
        lambda model: model.terms["decay"].__setitem__(0, 2.0),
        lambda model: setattr(model.config.inner, "factor", 3.0),
        anneal,
        enclose,
        lambda _: globals().update(SCALE=4.0),
        lambda _: setattr(Scaled, "power", 2),
        lambda _: array.fill(5),
    ]
    for change in changes:
        change(ours)
        change(eager)
        assert_close(ours(array), eager(array))
        globals().update(loss=len(plans))
        assert_close(ours(array), eager(array))
    assert len(plans) == len(changes)


def averaged_copy():
    eager = mlp()
    x = torch.randn(4, 6)
    ours = partition_torch(eager, x, mesh=line(), shardings={"*": ["d"]})
    average = copy.deepcopy(ours)
    nn.init.zeros_(ours[2].weight)
    with torch.inference_mode():
        assert_close(ours(x), eager[2].bias.expand(4, 5))
    for model in (average, eager):
        model(x).sum().backward()
    assert_same_gradients(average, eager)
    assert ours[0].weight.grad is None


def writes_before_backward():
    """They are errors, as in eager mode, since the gradient would be that of the new values."""

    def function(x):
        y = x.exp()
        return (x * y).sum(), y

    x = distribute_tensor(torch.ones(4), line(), [Shard(0)]).requires_grad_()
    ours = partition_torch(function, x, mesh=line())
    for written, root in ((0, 0), (1, 0), (0, 1)):
        results = ours(x)
        with torch.no_grad():
            (x, results[1])[written].mul_(2)
        with pytest.raises((RuntimeError, MeshError), match=r"inplace operation|has changed"):
            whole(results[root]).sum().backward()


def ranks_that_differ():
    own = torch.full((4, 6), float(dist.get_rank()))
    ours = partition_torch(mlp(), own, mesh=line(), shardings={"*": ["d"]})
    for _ in range(2):
        with pytest.raises(MeshError, match="from_local"):
            ours(own)
    with pytest.raises(MeshError, match="register it as a buffer"):
        partition_torch(lambda x: x @ own, torch.ones(2, 4), mesh=line())


def classes_out_of_range():
    functions = (
        lambda x, table: nn.functional.one_hot(x, num_classes=5),
        lambda x, table: nn.functional.embedding(x, table),
        lambda x, table: table.index_select(0, x),
        lambda x, table: table.gather(0, x.expand(2, 3)),
    )
    x = torch.tensor([0, 4, 2])
    table = torch.randn(5, 3)
    for function in functions:
        ours = partition_torch(function, x, table, mesh=line(), shardings={"table": ["d"]})
        assert_close(ours(x, table), function(x, table))
        for wrong in (x + 1, x - 1):
            with pytest.raises((IndexError, RuntimeError), match="out of"):
                ours(wrong, table)


def cross_entropies():
    class Classifier(nn.Module):
        def __init__(self, options):
            super().__init__()
            self.head = nn.Conv1d(3, 5, 1)
            self.register_buffer("mask", torch.tensor([0, 0, 0, 0, -math.inf])[:, None])
            self.loss = nn.CrossEntropyLoss(ignore_index=1, **options)

        def forward(self, x, labels):
            logits = self.head(x) + (0 if self.loss.label_smoothing else self.mask)
            return self.loss(logits.flatten(1) if labels.dim() == 1 else logits, labels).square()

    weighted = {"weight": torch.rand(5), "reduction": "none"}
    for options, pixels in (weighted, ()), ({}, (2,)), ({"label_smoothing": 0.1}, ()):
        eager = Classifier(options)
        x = torch.randn(7, 3, *pixels or (1,))
        labels = torch.randint(4, (7, *pixels))
        ours = partition_torch(copy.deepcopy(eager), x, labels, mesh=line(), shardings={"x": ["d"]})
        eager(x, labels).sum().backward()
        loss = whole(ours(x, labels)).sum()
        loss.backward(retain_graph=True)  # It must leave the saved tensors for the next.
        ours.zero_grad()
        with torch.profiler.profile() as profile:
            loss.backward()
        assert_same_gradients(ours, eager)
        is_long = any("log_softmax_backward" in each.name for each in profile.events())
        assert pixels or is_long == ("label_smoothing" in options)


def nothing_kept_is_overwritten():
    """Neither what a view shares its memory with, nor what a hook has packed."""
    pairs = torch.view_as_complex
    reals = torch.view_as_real
    functions = (
        lambda w, x: reals(pairs(w).exp() * 2j) * x,
        lambda w, x: reals(pairs((w * x).tanh()) * 3j) * x,
        lambda w, x: (x.view(torch.int32) + 2**23).view(torch.float32) * w,
        lambda w, x: (w * x).log_softmax(1).exp(),
    )
    packed = []

    def pack(tensor):
        packed.append((tensor.detach(), tensor.detach().clone()))
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    for function, context in product(functions, (nullcontext(), hooks)):
        w = torch.randn(4, 2, requires_grad=True)
        x = torch.randn(4, 2)
        packed[:] = [(each.detach(), each.detach().clone()) for each in (w, x)]
        (expected,) = torch.autograd.grad(function(w, x).square().sum(), w)
        ours = partition_torch(function, w, x, mesh=line(), shardings={"x": ["d"]})
        with context:
            result = ours(w, x)
        assert_close(torch.autograd.grad(result.square().sum(), w)[0], expected)
        for now, before in packed:
            assert_close(now, before, rtol=0, atol=0)


def _outcome(case):
    name, *arguments = case.split(":")
    start = time.process_time()
    try:
        torch.manual_seed(0)
        globals()[name](*arguments)
        outcome = "ok"
    except (Exception, pytest.fail.Exception):
        outcome = traceback.format_exc()
    outcomes = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome)
    outcome = next((each for each in outcomes if each != "ok"), "ok")
    if dist.get_rank() == 0:
        print(f"{case} ({time.process_time() - start:.1f} CPU s): {outcome[-1500:]}", flush=True)
    return outcome


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    every = [f"train:{name}:{layout}" for name in MODELS for layout in LAYOUTS]
    cases = [each for case in sys.argv[2:] for each in (every if case == "train" else [case])]
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    outcomes = {case: _outcome(case) for case in cases}
    if dist.get_rank() == 0:
        (FOLDER / f"outcomes-{dist.get_world_size()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
    assert set(outcomes.values()) == {"ok"}
