"""How tensors lie in memory, and whether kernels can take them so."""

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
    """Whether each row or head is contiguous and a multiple of 16 bytes from the first."""
    strides = row_strides(tensor, tensor.dim() - 1)
    aligned = all(stride * tensor.element_size() % ALIGNMENT == 0 for stride in strides)
    return aligned and tensor.stride(-1) == 1


def in_place(tensor: Tensor) -> bool:
    """Whether a kernel can take it as it lies."""
    return in_vectors(tensor) and tensor.data_ptr() % ALIGNMENT == 0


def usable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it if its rows or heads do not start on 16 bytes."""
    if in_place(tensor):
        return tensor
    *rows, dim = tensor.shape
    padded = (*rows, round_up(dim, ALIGNMENT // tensor.element_size()))
    return torch.empty(padded, dtype=tensor.dtype, device=tensor.device)[..., :dim].copy_(tensor)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def in_whole_vectors(matrix: Tensor) -> bool:
    """Whether a 16-bit matrix's rows can be moved 16 bytes at a time."""
    columns, (row_stride, stride) = matrix.shape[1], matrix.stride()
    return stride == 1 and columns % 8 == row_stride % 8 == matrix.data_ptr() % ALIGNMENT == 0


def extent_bytes(tensor: Tensor | None) -> int:
    """From the first element to the end of the last."""
    if tensor is None or not tensor.numel():
        return 0
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.element_size()


def tma_strides(matrix: Tensor) -> tuple[int, int] | None:
    """A matrix's strides as TMA takes them, or None if it cannot."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    if rows == 1:
        row_stride = columns
    fits = column_stride == 1 and row_stride >= columns
    return (row_stride, 1) if fits and row_stride * matrix.element_size() % ALIGNMENT == 0 else None
