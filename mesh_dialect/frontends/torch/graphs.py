"""Helpers for FX graphs."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

from mesh_dialect.frontends.torch.peers import fakes, pytree, torch


def fingerprint(value: Any) -> Hashable:
    """Equal for two tensors of the same bits, and for two graphs of the same ops and constants."""
    if isinstance(value, torch.fx.GraphModule):
        nodes = value.graph.nodes
        constants = [getattr(value, node.target) for node in nodes if node.op == "get_attr"]
        # The code leaves types to the inputs, and to PyTorch's default.
        results = pytree.tree_leaves([node.meta.get("val") for node in nodes])
        types = tuple((each.dtype, str(each.shape)) for each in filter(torch.is_tensor, results))
        return value.code, types, tuple(map(fingerprint, constants))
    if not torch.is_tensor(value) or fakes.is_fake(value) or value.is_meta:
        return repr(value)
    elements = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
    return value.dtype, value.shape, hashlib.sha256(elements.view(torch.uint8).numpy()).digest()


def copy_constants(graph: Any) -> None:
    """The exporter marks those that an op writes to as changed, which autograd would object to."""
    for node in graph.graph.find_nodes(op="get_attr"):
        if torch.is_tensor(constant := getattr(graph, node.target)):
            delattr(graph, node.target)
            graph.register_buffer(node.target, constant.detach().clone())


def functional(graph: Any, examples: Sequence[Any]) -> Any:
    """The same graph without ops that work in place."""
    program = torch.export.export(graph, tuple(examples))
    return program.run_decompositions({}).module(check_guards=False)
