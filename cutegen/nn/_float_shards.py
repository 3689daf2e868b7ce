"""Reading one rank's part of experts that are stored in floats, and stay in them."""

from collections.abc import Callable

import torch

from cutegen._errors import CheckpointError
from cutegen.nn._accounting import LayerTensors
from cutegen.nn._assembly import FloatMatrix
from cutegen.nn._stored import floats
from cutegen.nn._stored_transforms import StoredTransforms
from cutegen.nn._tensors import Tensors
from cutegen.ops._checks import TYPES_16_BIT


class StoredFloats:
    """One expert's matrix, or a stack of them. Making it accounts for all the layer's tensors."""

    def __init__(self, tensors: Tensors, transforms: StoredTransforms, name: str) -> None:
        layer = LayerTensors(tensors, name)
        self.where, self._tensors = layer.where, tensors
        if layer.is_quantized():
            raise CheckpointError(f"{self.where} is quantized, unlike the layer's first expert")
        transforms.refuse(name, ["Linear"])
        self._weight, self._bias = (layer.full_name(part) for part in ("weight", "bias"))
        outline = floats(self.where, tensors.outline(self._weight))
        if outline.ndim not in (2, 3) or not outline.numel():
            raise CheckpointError(
                f"{self.where} has shape {list(outline.shape)}; expected [N, K] or [E, N, K]"
            )
        self._is_transposed = outline.ndim == 3 and layer.is_inputs_first()
        *rows, self.k = (outline.mT if self._is_transposed else outline).shape
        self.n, self.experts = rows[-1], rows[0] if outline.ndim == 3 else None
        self.dtype = outline.dtype if outline.dtype in TYPES_16_BIT else torch.bfloat16
        self.has_bias = self._bias in tensors
        if self.has_bias:
            shape = list(floats(f"{self.where}'s bias", tensors.outline(self._bias)).shape)
            if shape != rows:
                raise CheckpointError(f"{self.where}'s bias has shape {shape}; expected {rows}")
        layer.count_as_read([self._weight, self._bias])
        layer.refuse_unread()

    def read(self, expert: int, rows: range, columns: range) -> FloatMatrix:
        """Return [1, rows, columns], as stored."""
        stack = [] if self.experts is None else [slice(expert, expert + 1)]
        n, k = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        if self._is_transposed:
            weight = self._tensors.read(self._weight, [*stack, k, n]).mT
        else:
            weight = self._tensors.read(self._weight, [*stack, n, k])
        bias = self._tensors.read(self._bias, [*stack, n]).view(1, -1) if self.has_bias else None
        return FloatMatrix(weight.view(1, len(rows), len(columns)), bias)


def gather_floats(
    source: Callable[[int], StoredFloats],
    experts: range,
    rows: range,
    columns: range,
    dtype: torch.dtype | None,
) -> FloatMatrix:
    """Read these rows and columns of some experts, in `dtype` or else in their own 16 bits."""
    first = source(experts.start)
    size, device = (len(experts), len(rows), len(columns)), first._tensors.device
    weight = torch.empty(size, dtype=dtype or first.dtype, device=device)
    bias = torch.zeros(size[:2], dtype=torch.float32, device=device) if first.has_bias else None
    for local, expert in enumerate(experts):
        stored = source(expert)
        if len({(x.n, x.k, x.has_bias, dtype or x.dtype) for x in (first, stored)}) > 1:
            raise CheckpointError(
                f"{stored.where} and the experts before it differ in shape, dtype or bias"
            )
        part = stored.read(expert, rows, columns)
        weight[local] = part.weight[0]
        if bias is not None and part.bias is not None and not columns.start:
            bias[local] = part.bias[0]  # The ranks' results are added, so only one has the bias.
    return FloatMatrix(weight, bias)
