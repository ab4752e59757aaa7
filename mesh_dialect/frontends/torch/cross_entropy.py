"""The gradient of a cross entropy, without autograd's tensor of zeros as large as the logits.

Autograd scatters each example's number `g` into zeros, and `log_softmax`'s gradient adds them up
again. The same values come from `exp(log_probabilities) * -g`, with `g` added at the label.
"""

from typing import Any

from mesh_dialect.frontends.torch.peers import aten, torch


def _is_one_per_row(scatter: Any, dim: int) -> bool:
    """Whether `scatter` holds one number in each row along `dim`, and zeros elsewhere."""
    if scatter.target is not aten.scatter.src:
        return False
    zeros, along, index, numbers = scatter.args
    shape = list(scatter.meta["val"].shape)
    shape[along] = 1
    shapes = (list(each.meta["val"].shape) for each in (index, numbers))
    is_along = along % len(shape) == dim % len(shape)
    return zeros.target is aten.new_zeros.default and is_along and all(s == shape for s in shapes)


def _replace(gradient: Any) -> None:
    scatter, log_probabilities, *_ = gradient.args
    _, dim, index, numbers = scatter.args
    graph = gradient.graph

    def call(function: Any, *args: Any, like: Any = gradient) -> Any:
        node = graph.call_function(function, args)
        node.meta = gradient.meta | {"val": like.meta["val"]}
        return node

    with graph.inserting_before(gradient):
        probabilities = call(aten.exp.default, log_probabilities)
        negated = call(aten.neg.default, numbers, like=numbers)
        product = call(aten.mul.Tensor, probabilities, negated)
        gradient.replace_all_uses_with(call(aten.scatter_add.default, product, dim, index, numbers))
    graph.erase_node(gradient)


def shorten_cross_entropy(graph: Any) -> None:
    """In a functional graph. Narrower floats stay, since PyTorch's kernel rounds them only once."""
    target = aten._log_softmax_backward_data.default
    for gradient in graph.graph.find_nodes(op="call_function", target=target):
        scatter, _, dim, _ = gradient.args
        result = gradient.meta["val"]
        is_wide = result.dtype in (torch.float32, torch.float64)
        if is_wide and result.dim() and _is_one_per_row(scatter, dim):
            _replace(gradient)
