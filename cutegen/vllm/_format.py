"""The description of how one of vLLM's quantization methods stores a weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from vllm.platforms import current_platform

from cutegen.vllm._report import Declined

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Format:
    """How a quantization method stores a weight. Names leave out the experts' "w13_" and "w2_"."""

    label: str
    read: Callable[[Tensors], Any]  # gives a QuantizedWeight, or the tensor of plain experts
    names: tuple[str, ...]  # the parameters in use; for W8A8, the codes and their scales come first
    unused: tuple[str, ...] = ()  # parameters that vLLM's own kernels for this GPU ignore too
    channel_dim: int = 1  # the dimension of the output channels in the experts' parameters
    global_scale: str | None = None  # a parameter with one value for each fused projection
    gemm: Literal["marlin", "blockwise", "scaled", "plain"] = "marlin"
    power_of_two: bool = False  # the activations' scales are powers of two
    activation_dtype: torch.dtype | None = None  # the dtype that the input is quantized to
    amax_limit: float | None = None  # the most that a dynamic scale of the input covers

    def require_known(self, names: set[str]) -> None:
        if unknown := sorted(names - {*self.names, *self.unused, "bias"}):
            raise Declined(f"cutegen would ignore its tensor {unknown[0]}")


def require_no_block_scaled_mma() -> None:
    if current_platform.has_device_capability(100):
        raise Declined("this GPU has tensor cores for the format, which only vLLM's kernels use")
