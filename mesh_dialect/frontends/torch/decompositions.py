"""Writes ATen's many ops as the few that have decoders, while the model is traced.

A function that returns `NotImplemented` leaves its op as it is.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

from mesh_dialect.frontends.torch.peers import aten, decomp, torch
from mesh_dialect.runtime.aten_tiles import OPS

_OF_PYTORCH = """binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits
    glu glu_backward huber_loss huber_loss_backward linalg_vector_norm log_sigmoid_backward
    log_sigmoid_forward logsumexp mse_loss mse_loss_backward native_batch_norm_backward
    native_group_norm_backward nll_loss2d_forward nll_loss_forward pixel_shuffle
    pixel_unshuffle smooth_l1_loss smooth_l1_loss_backward _weight_norm_interface"""
_TABLE = dict(decomp.get_decompositions([getattr(aten, name) for name in _OF_PYTORCH.split()]))
_MEAN = 1
"""Among the `reduction`s of a loss."""


def _replaces(*ops: Any) -> Callable[[Callable[..., Any]], Any]:
    def register(function: Callable[..., Any]) -> Any:
        _TABLE.update(dict.fromkeys(ops, function))
        return function

    return register


def _padded(x: Any, dim: int, low: int, high: int) -> Any:
    return aten.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - dim % x.dim()) + [low, high])


def _widened(x: Any) -> Any:
    """In the type in which PyTorch's kernels sum it."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@_replaces(aten.select.int)
def _select(x: Any, dim: int, index: int) -> Any:
    return x.narrow(dim, range(x.shape[dim])[index], 1).squeeze(dim)


@_replaces(aten.select_scatter.default)
def _select_scatter(x: Any, piece: Any, dim: int, index: int) -> Any:
    row = index % x.shape[dim]
    return aten.slice_scatter(x, piece.unsqueeze(dim), dim, row, row + 1)


@_replaces(aten.select_backward.default)
def _select_backward(grad: Any, sizes: Sequence[int], dim: int, index: int) -> Any:
    row = index % sizes[dim]
    return _padded(grad.unsqueeze(dim), dim, row, sizes[dim] - row - 1)


@_replaces(aten.slice_backward.default)
def _slice_backward(grad: Any, sizes: Sequence[int], dim: int, *bounds: int) -> Any:
    rows = range(sizes[dim])[slice(*bounds)]
    if rows.step > 1 or not rows:
        return aten.slice_scatter(grad.new_zeros(sizes), grad, dim, *bounds)
    return _padded(grad, dim, rows.start, sizes[dim] - rows.stop)


@_replaces(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def _split_with_sizes(x: Any, sizes: Sequence[int], dim: int = 0) -> Any:
    if sum(sizes) != x.shape[dim]:
        return NotImplemented
    starts = accumulate(sizes, initial=0)
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@_replaces(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(x: Any, size: int, dim: int = 0) -> Any:
    starts = range(0, x.shape[dim], size) if x.shape[dim] else [0]
    return [aten.slice(x, dim, start, start + size) for start in starts]


@_replaces(aten.unbind.int)
def _unbind(x: Any, dim: int = 0) -> Any:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@_replaces(aten.cat.default)
def _cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    """PyTorch promotes types, and lets an empty vector join anything."""
    dtype = tensors[0].dtype
    for each in tensors:
        dtype = torch.promote_types(dtype, each.dtype)
    pieces = [each for each in tensors if each.shape != (0,) and each.shape[dim]] or tensors
    if len(pieces) == len(tensors) and all(each.dtype == dtype for each in pieces):
        return NotImplemented
    return torch.cat([each.to(dtype) for each in pieces], dim)


@_replaces(aten.stack.default)
def _stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    return torch.cat([each.unsqueeze(dim) for each in tensors], dim)


@_replaces(aten.repeat.default)
def _repeat(x: Any, repeats: Sequence[int]) -> Any:
    added = len(repeats) - x.dim()
    return x[(None,) * added].repeat(repeats) if added > 0 else NotImplemented


@_replaces(aten.roll.default)
def _roll(x: Any, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if not dims or not x.numel():
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = torch.cat([aten.slice(x, dim, cut), x.narrow(dim, 0, cut)], dim)
    return x


@_replaces(aten.constant_pad_nd.default)
def _pad_with_any_number(x: Any, pad: Sequence[int], value: Any = 0) -> Any:
    if isinstance(value, complex) or value % 1 == 0 or not x.is_floating_point():
        return NotImplemented
    is_inside = aten.constant_pad_nd(torch.ones_like(x, dtype=torch.bool), pad)
    return torch.where(is_inside, aten.constant_pad_nd(x, pad), value)


def _margins(x: Any, pad: Sequence[int]) -> list[tuple[int, int, int]]:
    return list(zip(reversed(range(x.dim())), pad[::2], pad[1::2], strict=False))


@_replaces(*(getattr(aten, f"reflection_pad{n}d").default for n in (1, 2, 3)))
def _reflection_pad(x: Any, pad: Sequence[int]) -> Any:
    if min(pad) < 0:
        return NotImplemented
    for dim, low, high in _margins(x, pad):
        before = x.narrow(dim, 1, low).flip(dim)
        behind = x.narrow(dim, x.shape[dim] - 1 - high, high).flip(dim)
        x = torch.cat([before, x, behind], dim)
    return x


@_replaces(*(getattr(aten, f"reflection_pad{n}d_backward").default for n in (1, 2, 3)))
def _reflection_pad_backward(grad: Any, x: Any, pad: Sequence[int]) -> Any:
    if min(pad) < 0:
        return NotImplemented
    for dim, low, high in _margins(x, pad):
        size = x.shape[dim]
        before, grad, behind = grad.split([low, size, high], dim)
        grad = grad + _padded(before.flip(dim), dim, 1, size - 1 - low)
        grad = grad + _padded(behind.flip(dim), dim, size - 1 - high, 1)
    return grad


def _blocks(small: Sequence[int], large: Sequence[int], scales: Sequence[Any]) -> list[int] | None:
    """The shape of a larger image as blocks, if it repeats each pixel of the smaller equally."""
    shape = [*small[:2]]
    for old, new, scale in zip(small[2:], large, [*scales, None, None, None], strict=False):
        if new % old or scale not in (None, new // old):
            return None
        shape += old, new // old
    return shape


@_replaces(*(getattr(aten, f"upsample_nearest{n}d").default for n in (1, 2, 3)))
def _upsample_nearest(x: Any, sizes: Sequence[int], *scales: Any) -> Any:
    if (blocks := _blocks(x.shape, sizes, scales)) is None:
        return NotImplemented
    spread = x[(slice(None), slice(None), *(slice(None), None) * len(sizes))].expand(blocks)
    return spread.clone(memory_format=torch.contiguous_format).view(*x.shape[:2], *sizes)


@_replaces(*(getattr(aten, f"upsample_nearest{n}d_backward").default for n in (1, 2, 3)))
def _upsample_nearest_backward(
    grad: Any, sizes: Sequence[int], shape: Sequence[int], *scales: Any
) -> Any:
    blocks = _blocks(shape, sizes, scales)
    return grad.reshape(blocks).sum([*range(3, len(blocks), 2)]) if blocks else NotImplemented


@_replaces(aten._conj.default)
def _conjugate(x: Any) -> Any:
    """PyTorch only sets a flag, which a collective would not send."""
    if isinstance(x, complex):
        return torch.scalar_tensor(x.conjugate(), dtype=torch.complex128)
    return torch.complex(*(torch.view_as_real(x).select(-1, i) * (-1) ** i for i in range(2)))


@_replaces(aten.scatter.value)
def _scatter_number(x: Any, dim: int, index: Any, value: Any) -> Any:
    return x.scatter(dim, index, x.new_full(index.shape, value))


@_replaces(aten.index_put.default)
def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    """With one tensor of indices: a mask selects, and other indices get an update each."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        return NotImplemented
    ((dim, index),) = given
    if index.dtype in (torch.bool, torch.uint8):
        if accumulate or values.numel() != 1:
            return NotImplemented
        mask = index.bool()[(..., *(None,) * (x.dim() - dim - index.dim()))]
        return torch.where(mask, values.reshape(()), x)
    shape = (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    if values.shape == shape or values.dim() > len(shape):
        return NotImplemented
    return aten.index_put(x, indices, values.expand(shape), accumulate)


@_replaces(aten.index_fill.int_Scalar)
def _index_fill(x: Any, dim: int, index: Any, value: Any) -> Any:
    if not x.dim():
        return NotImplemented
    return aten.index_put(x, [*[None] * (dim % x.dim()), index], x.new_full((), value))


@_replaces(aten.sum.default, aten.sum.dim_IntList)
def _sum_in_its_own_type(x: Any, *along: Any, dtype: Any = None) -> Any:
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    return NotImplemented if dtype == x.dtype else aten.sum(x.to(dtype), *along, dtype=dtype)


def _count(x: Any, dim: Sequence[int] | None) -> int:
    return prod(x.shape[d] for d in dim) if dim and x.dim() else x.numel()


@_replaces(aten.mean.default, aten.mean.dim)
def _mean(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = x.to(dtype or x.dtype)
    if not (x.is_floating_point() or x.is_complex()):
        return NotImplemented
    return (aten.sum(_widened(x), dim, keepdim) / _count(x, dim)).to(x.dtype)


@_replaces(aten.var_mean.correction)
def _var_mean(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    wide = _widened(x)
    mean = aten.mean(wide, dim, True)
    deviations = wide - mean
    count = max(_count(x, dim) - (1 if correction is None else correction), 0)
    variance = aten.sum(deviations * deviations, dim, keepdim) / count
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


@_replaces(aten.var.correction)
def _var(x: Any, *args: Any, **kwargs: Any) -> Any:
    return _var_mean(x, *args, **kwargs)[0] if x.is_floating_point() else NotImplemented


@_replaces(aten.std.correction)
def _std(x: Any, *args: Any, **kwargs: Any) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    return _var(_widened(x), *args, **kwargs).sqrt().to(x.dtype)


_TABLE[aten.max.default] = torch.amax
_TABLE[aten.min.default] = torch.amin


@_replaces(aten.native_batch_norm.default)
def _batch_norm(
    x: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """The statistics are sums over the whole batch, as on one device."""
    normalize = aten._native_batch_norm_legit_no_training
    if not training:
        return normalize(x, weight, bias, running_mean, running_var, momentum, eps)
    dims = [0, *range(2, x.dim())]
    variance, mean = _var_mean(_widened(x), dims, correction=0)
    count = _count(x, dims)
    if running_mean is not None:
        unbiased = variance * (count / (count - 1))
        for running, new in ((running_mean, mean), (running_var, unbiased)):
            running.copy_(running * (1 - momentum) + new * momentum)
    affine = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
    return normalize(x, *affine, mean, variance, momentum, eps)[0], mean, (variance + eps).rsqrt()


@_replaces(aten.native_group_norm.default)
def _group_norm(x: Any, weight: Any, bias: Any, *sizes_and_eps: Any) -> Any:
    batch, channels, pixels, groups, eps = sizes_and_eps
    grouped = _widened(x).reshape(batch, groups, channels // groups, pixels)
    variance, mean = _var_mean(grouped, [2, 3], correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    result = ((grouped - mean) * rstd).view(batch, channels, pixels)
    if weight is not None:
        result = result * weight[:, None]
    if bias is not None:
        result = result + bias[:, None]
    return result.view(x.shape).to(x.dtype), mean.view(batch, groups), rstd.view(batch, groups)


@_replaces(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    grad: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total_weight: Any
) -> Any:
    """PyTorch's own decomposition goes over all classes several times."""
    dim = min(x.dim() - 1, 1)
    shape = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
    is_counted = target != ignored
    classes = torch.where(is_counted, target, 0).long()
    if reduction == _MEAN:
        grad = grad / total_weight
    if weight is not None:
        grad = grad * weight[classes]
    grad = torch.where(is_counted, -grad, 0)
    return x.new_zeros(x.shape).scatter(dim, classes.reshape(shape), grad.reshape(shape))


@_replaces(aten.embedding_dense_backward.default)
def _embedding_backward(grad: Any, indices: Any, rows: int, padding: int, by_count: bool) -> Any:
    return NotImplemented if by_count else OPS.embedding_backward(grad, indices, rows, padding, 0)


@_replaces(aten.convolution_backward.default)
def _convolution_backward(grad: Any, *arguments: Any) -> Any:
    *shared, (of_input, of_weight, of_bias) = arguments
    if not of_bias and of_input != of_weight:
        return NotImplemented
    return (
        aten.convolution_backward(grad, *shared, [True, False, False])[0] if of_input else None,
        aten.convolution_backward(grad, *shared, [False, True, False])[1] if of_weight else None,
        grad.sum([0, *range(2, grad.dim())]) if of_bias else None,
    )


@_replaces(aten._grouped_mm.default)
def _grouped_mm(
    left: Any, right: Any, offs: Any = None, bias: Any = None, dtype: Any = None
) -> Any:
    if left.dim() != 2 or offs is None or bias is not None or dtype not in (None, left.dtype):
        return NotImplemented
    return OPS.grouped_mm(left, right, offs, len(offs), 0, 0)


def _grouped_mm_backward(left: Any, right: Any, offs: Any, grad: Any) -> Any:
    return _grouped_mm(grad, right.mT, offs), _grouped_mm(left.mT, grad, offs)


def _coin_flips(like: Any, probability: float) -> Any:
    """A mask that is the same however it is split, and of which a device makes only its tile.

    Each index of each dimension draws an odd key, and an element's number is the product of its
    keys modulo 2**32: a multiplicative hash, whose high bits are uniform.
    """
    if probability >= 1:
        return torch.ones_like(like, dtype=torch.bool)
    sizes = [*like.shape] or [1]
    keys = torch.randint(-(2**31), 2**31, [sum(sizes)], dtype=torch.int32, device=like.device)
    numbers, *others = (keys | 1).split(sizes)
    for own in others:
        numbers = numbers.unsqueeze(-1) * own
    return (numbers < int(probability * 2**32) - 2**31).view(like.shape)


@_replaces(aten.bernoulli_.float)
def _bernoulli(x: Any, p: float = 0.5, *, generator: Any = None) -> Any:
    """Dropout on a CPU."""
    return x.copy_(_coin_flips(x, p)) if generator is None else NotImplemented


@_replaces(aten.native_dropout.default)
def _dropout(x: Any, p: float, train: bool | None) -> Any:
    p = 0 if train is False else p
    mask = _coin_flips(x, 1 - p)
    return aten.native_dropout_backward(x, mask, 0.0 if p == 1 else 1 / (1 - p)), mask


def decompositions() -> dict[Any, Callable[..., Any]]:
    """When it is traced, `transformers` spells a grouped product in f32 with ops of its own."""
    theirs = {
        "grouped_mm_fallback": _grouped_mm,
        "grouped_mm_fallback_backward": _grouped_mm_backward,
    }
    defined = (name for name in theirs if hasattr(torch.ops.transformers, name))
    return _TABLE | {
        getattr(torch.ops.transformers, name).default: theirs[name] for name in defined
    }
