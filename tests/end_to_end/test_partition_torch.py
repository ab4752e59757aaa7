"""`partition_torch`, against PyTorch's own values."""

import warnings

import pytest
from partitioning import collectives_in
from support import peer_module

import mesh_dialect
from mesh_dialect import MeshError, MeshWarning

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}


def partitioned(model, *args, **options):
    with warnings.catch_warnings(action="error", category=MeshWarning):
        return mesh_dialect.partition_torch(model, *args, mesh={"x": 4}, **options)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def peers():
    """Not at import, so that a run that selects other tests needs no PyTorch."""
    global torch, transformers
    torch, transformers, _ = map(peer_module, ("torch", "transformers", "torch_mlir"))
    torch.manual_seed(0)


def test_tensor_parallel_llama_has_two_all_reduces_per_layer():
    config = transformers.LlamaConfig(**SMALL, num_hidden_layers=2, vocab_size=64)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(64, (4, 8))
    shardings = {"*o_proj*": [None, "x"], "*down_proj*": [None, "x"], "*_proj*": ["x"]}
    shardings["lm_head.weight"] = ["x"]
    ours = partitioned(model, ids, shardings=shardings)
    assert_close(ours(ids).logits, model(ids).logits)
    assert collectives_in(ours.module) == {"all_reduce": 4}
    assert "4 all_reduce" in ours.report()


@pytest.mark.parametrize("name", ["ViT", "ResNet"])
def test_data_parallel_vision_models_send_nothing(name):
    sizes = {
        "ViT": {**SMALL, "num_hidden_layers": 1, "image_size": 16, "patch_size": 8},
        "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    }
    config = getattr(transformers, f"{name}Config")(**sizes[name])
    model = getattr(transformers, f"{name}ForImageClassification")(config).eval()
    images = torch.randn(8, 3, 16, 16)
    ours = partitioned(model, pixel_values=images, shardings={"pixel_values": ["x"]})
    assert_close(ours(pixel_values=images).logits, model(images).logits)
    assert not collectives_in(ours.module)


def small_model():
    return torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.GELU(), torch.nn.Linear(12, 5))


def test_a_training_step_with_cross_entropy():
    model, x, labels = small_model(), torch.randn(16, 6), torch.randint(5, (16,))

    def step(params, x, labels):
        def loss(params):
            return torch.nn.CrossEntropyLoss()(torch.func.functional_call(model, params, x), labels)

        gradients, value = torch.func.grad_and_value(loss)(params)
        return {name: params[name] - 0.1 * gradients[name] for name in params}, value

    params = dict(model.named_parameters())
    ours = partitioned(step, params, x, labels, shardings={"x": ["x"], "labels": ["x"]})
    assert_close(ours(params, x, labels), step(params, x, labels))


def test_new_weights_new_shapes_and_running_sums_and_sorts():
    class Ranking(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = small_model()

        def forward(self, x):
            return self.inner(x).cumsum(1).topk(2)

    model, x = Ranking(), torch.randn(8, 6)
    ours = partitioned(model, x, shardings={"x": ["x"]})
    with torch.no_grad():
        model.inner[0].weight.mul_(2)
    for rows in (8, 5):
        assert_close(tuple(ours(x[:rows])), tuple(model(x[:rows])))


def test_changing_an_input_or_a_buffer_in_place_is_refused():
    for model in (lambda input: input.mul_(2) + 1, torch.nn.BatchNorm1d(6)):
        with pytest.raises(MeshError, match="in place"):
            partitioned(model, torch.randn(8, 6), shardings={"input": ["x"]})


@pytest.mark.parametrize("select", [lambda x: x[x > 0], lambda x: x[:, x[0] > 0]])
def test_reading_through_a_mask_is_refused_at_its_line(select):
    place = f"test_partition_torch.py:{select.__code__.co_firstlineno}:"
    with pytest.raises(MeshError, match=f"{place}.*depends on the data"):
        mesh_dialect.partition_torch(select, torch.ones(4, 6), mesh={"d": 2}, shardings={})


def test_a_change_of_one_layers_mode_partitions_again():
    model, x = torch.nn.Sequential(torch.nn.Dropout(1.0), torch.nn.Tanh()).eval(), torch.randn(8, 6)
    ours = partitioned(model, x, shardings={"input": ["x"]})
    assert_close(ours(x), x.tanh())
    model[0].train()
    assert_close(ours(x), torch.zeros(8, 6))


def test_a_pattern_that_matches_nothing_lists_the_names():
    with pytest.raises(
        MeshError, match=r"'fc\*' matches no argument; the names are input, 0.weight"
    ):
        partitioned(small_model(), torch.randn(8, 6), shardings={"fc*": ["x"]})


def test_devices_in_place_of_shardings():
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 8))
    x = torch.randn(512, 64)
    ours = mesh_dialect.partition_torch(model, x, devices=2, machine="cpu")
    assert_close(ours(x), model(x))
    assert ours.mesh == {"x": 2} and ours.shardings["input"] == ("x",)
    again = mesh_dialect.partition_torch(model, x, mesh=ours.mesh, shardings=ours.shardings)
    assert collectives_in(again.module) == collectives_in(ours.module)


def test_a_mesh_beside_devices_is_kept():
    model, x, mesh = torch.nn.Linear(6, 8), torch.randn(8, 6), {"a": 2, "b": 2}
    ours = mesh_dialect.partition_torch(model, x, devices=4, machine="cpu", mesh=mesh)
    assert_close(ours(x), model(x))
    assert ours.mesh == mesh
