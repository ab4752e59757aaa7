"""The programs of `native_steps.py`, with their inputs."""

from pathlib import Path
from typing import Any

import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"
Program = tuple[str, list[np.ndarray]]


def _uniform(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).random(shape, np.float32)


def _replaced(text: str, changes: dict[str, str]) -> str:
    for old, new in changes.items():
        assert old in text, old
        text = text.replace(old, new)
    return text


def heat(ranks: int, size: int, steps: int) -> Program:
    """`examples/heat.mlir`, on a larger grid."""
    changes = {
        "shape = 4": f"shape = {ranks}",
        "@heat": "@main",
        "64x48": f"{size}x{size}",
        "62x46": f"{size - 2}x{size - 2}",
        "[62, 46]": f"[{size - 2}, {size - 2}]",
        "constant 10 ": f"constant {steps} ",
    }
    return _replaced((EXAMPLES / "heat.mlir").read_text(), changes), [_uniform(0, size, size)]


def wave(ranks: int, size: int, steps: int) -> Program:
    """`examples/wave.mlir` in three dimensions and f32."""
    text = (EXAMPLES / "wave.mlir").read_text()
    for offsets in ("0, 0", "-1, 0", "1, 0", "-2, 0", "2, 0", "0, -1", "0, 1", "0, -2", "0, 2"):
        text = text.replace(f"[{offsets}] :", f"[{offsets}, 0] :")
    changes = {
        "shape = 2x2": f"shape = {ranks}",
        "@wave": "@main",
        "[[0], [1]]": "[[0]]",
        "[-2,63]x[-2,49]x": f"[-2,{size + 2}]x" * 3,
        "?x?x": "?x?x?x",
        "[0, 0], [61, 47]": f"[0, 0, 0], [{size}, {size}, {size}]",
        "constant 20 ": f"constant {steps} ",
        "60.0": "90.0",
    }
    for name, distance in (("near", 1), ("far", 2)):
        changes[f"%{name} = arith.addf %ns{distance}, %we{distance} : f64"] = f"""
            %{name}_flat = arith.addf %ns{distance}, %we{distance} : f64
            %{name}_up = stencil.access %u[0, 0, -{distance}] : !temp
            %{name}_down = stencil.access %u[0, 0, {distance}] : !temp
            %{name}_both = arith.addf %{name}_up, %{name}_down : f64
            %{name} = arith.addf %{name}_flat, %{name}_both : f64"""
    present = np.pad(_uniform(0, size, size, size), 2)
    speed = np.pad(0.5 + _uniform(1, size, size, size) / 2, 2)
    inputs = [present, present, np.zeros_like(present), speed]
    return _replaced(text, changes).replace("f64", "f32"), inputs


def mlp(ranks: int, tokens: int, width: int) -> Program:
    """`examples/mlp.mlir`, with a hidden layer of four times the width."""
    changes = {
        "shape = 4": f"shape = {ranks}",
        "@mlp": "@main",
        "<8x32x": "<TOKENSxWIDTHx",
        "<8x128x": "<TOKENSxHIDDENx",
        "<32x128x": "<WIDTHxHIDDENx",
        "<128x32x": "<HIDDENxWIDTHx",
        "TOKENS": str(tokens),
        "WIDTH": str(width),
        "HIDDEN": str(4 * width),
    }
    shapes = (tokens, width), (width, 4 * width), (4 * width, width)
    inputs = [_uniform(seed, *shape) - 0.5 for seed, shape in enumerate(shapes)]
    return _replaced((EXAMPLES / "mlp.mlir").read_text(), changes), inputs


def torch_model(name: str) -> tuple[Any, Any]:
    """GPT-2 (124M) or ResNet-50 with random weights, and its input."""
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "gpt2":
        config = transformers.GPT2Config(use_cache=False)
        return transformers.GPT2Model(config).eval(), torch.randint(config.vocab_size, (1, 512))
    return transformers.ResNetModel(transformers.ResNetConfig()).eval(), torch.randn(4, 3, 224, 224)


def exported(model: Any, example: Any, dialect: str) -> Program:
    """By torch-mlir, with the weights as arguments."""
    import torch
    from torch_mlir import fx

    weights = {key: value for key, value in model.state_dict().items() if value.is_floating_point()}

    class Stateless(torch.nn.Module):
        def forward(self, example: Any, *values: Any) -> Any:
            given = dict(zip(weights, values, strict=True))
            return torch.func.functional_call(model, given, (example,))[0]

    arguments = [example, *weights.values()]
    output_type = {"linalg": "linalg-on-tensors", "tosa": "tosa"}[dialect]
    module = fx.export_and_import(Stateless(), *arguments, output_type=output_type)
    return str(module), [argument.numpy() for argument in arguments]


def fully_sharded_step(layers: int, tokens: int, width: int) -> str:
    """The gradients of a chain of matrices. They and the tokens are split by rows in two."""
    lines = []

    def by_rows(result: str, value: str, type_: str) -> None:
        lines.append(f"{result} = mesh.shard {value} to <@m, [[0]]> : {type_}")

    def product(result: str, left: str, right: str, einsum: str, types: str) -> None:
        terms = [", ".join(term) for term in einsum.split()]
        maps = ", ".join(f"affine_map<(i, j, k) -> ({term})>" for term in terms)
        *operands, type_ = types.split()
        lines.append(f"{result}_zero = arith.constant dense<0.0> : {type_}")
        lines.append(
            f"{result}_whole = linalg.contract indexing_maps = [{maps}] "
            f"ins({left}, {right} : {', '.join(operands)}) outs({result}_zero : {type_}) -> {type_}"
        )
        by_rows(result, f"{result}_whole", type_)

    by_rows("%x0", "%tokens", "!x")
    for n in range(layers):
        by_rows(f"%w{n}", f"%weight{n}", "!w")
        product(f"%x{n + 1}", f"%x{n}", f"%w{n}", "ik kj ij", "!x !w !x")
    error = f"%x{layers}"
    for n in reversed(range(layers)):
        product(f"%gradient{n}", f"%x{n}", error, "ki kj ij", "!x !x !w")
        if n > 0:
            product(f"%error{n}", error, f"%w{n}", "ik jk ij", "!x !w !x")
            error = f"%error{n}"
    arguments = ", ".join(f"%weight{n}: !w" for n in range(layers))
    results = ", ".join(f"%gradient{n}" for n in range(layers))
    types = ", ".join(["!w"] * layers)
    body = "\n".join(lines)
    return f"""
        !x = tensor<{tokens}x{width}xf32>
        !w = tensor<{width}x{width}xf32>
        mesh.mesh @m(shape = 2)
        func.func @main(%tokens: !x, {arguments}) -> ({types}) {{
          {body}
          return {results} : {types}
        }}"""
