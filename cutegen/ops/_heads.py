"""How kernels address [batch, seq, heads, dim] and [tokens, heads, dim]."""

import torch
from torch import Tensor

from cutegen._numbers import round_up
from cutegen.ops._checks import ALIGNMENT


def row_strides(tensor: Tensor, rows_rank: int) -> tuple[int, ...]:
    """Those of [sequence, token, head], from the first `rows_rank` dimensions, or else 0."""
    pairs = zip(tensor.shape[:rows_rank], tensor.stride(), strict=False)
    return (0, 0, 0, *(stride if size > 1 else 0 for size, stride in pairs))[-3:]


def word_strides(tensor: Tensor) -> tuple[int, ...]:
    """A 64-bit index counts as two words, of which kernels read the low one."""
    words = 2 if tensor.dtype == torch.int64 else 1
    return tuple(words * stride for stride in tensor.stride())


def broadcast_strides(tensor: Tensor | None, rank: int) -> tuple[int, ...]:
    pairs = () if tensor is None else zip(tensor.shape, word_strides(tensor), strict=True)
    return (*[0] * rank, *(stride * (size > 1) for size, stride in pairs))[-rank:]


def in_vectors(tensor: Tensor) -> bool:
    """Whether each head is contiguous and a multiple of 16 bytes from the first."""
    strides = row_strides(tensor, tensor.dim() - 1)
    aligned = all(stride * tensor.element_size() % ALIGNMENT == 0 for stride in strides)
    return aligned and tensor.stride(-1) == 1


def in_place(tensor: Tensor) -> bool:
    """Whether a kernel can take it as it lies."""
    return in_vectors(tensor) and tensor.data_ptr() % ALIGNMENT == 0


def usable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it if its heads do not start on 16 bytes."""
    if in_place(tensor):
        return tensor
    *rows, dim = tensor.shape
    padded = (*rows, round_up(dim, ALIGNMENT // tensor.element_size()))
    return torch.empty(padded, dtype=tensor.dtype, device=tensor.device)[..., :dim].copy_(tensor)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()
