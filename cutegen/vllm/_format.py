"""The description of how one of vLLM's quantization methods stores a weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from vllm.platforms import current_platform

from cutegen.vllm._report import Declined

Tensors = Mapping[str, Tensor]
INPUT_SCALE = "input_scale"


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

    def stores_like(self, other: "Format") -> bool:
        """Whether both give the same meaning to tensors of the same names and shapes."""
        return replace(self, read=other.read, unused=other.unused) == other

    def input_options(self, static_scale: Tensor | None = None) -> dict[str, Any]:
        """Return the options with which `rms_norm` quantizes this GEMM's input, if it can."""
        if self.gemm == "blockwise":
            scales: dict[str, Any] = {"block_scales": True, "power_of_two": self.power_of_two}
        elif self.gemm == "scaled" and self.amax_limit is None:
            scales = {"static_scale": None if static_scale is None else static_scale.float().max()}
        else:
            return {}
        return {"out_dtype": self.activation_dtype, **scales}

    def packing_options(self, gate_up: Tensors, down: Tensors) -> dict[str, Any]:
        """Return the keywords of `pack_experts` that say how W8A8 weights quantize their inputs."""
        if self.gemm != "scaled":
            return {"activation_dtype": self.activation_dtype if self.gemm == "blockwise" else None}
        scales: Any = "token"
        if INPUT_SCALE in self.names:  # As in vLLM, all experts share the largest.
            scales = gate_up[INPUT_SCALE].max(), down[INPUT_SCALE].max()
        return {"activation_dtype": self.activation_dtype, "activation_scales": scales}

    def require_known(self, names: set[str]) -> None:
        if unknown := sorted(names - {*self.names, *self.unused, "bias"}):
            raise Declined(f"cutegen would ignore its tensor {unknown[0]}")


def require_no_block_scaled_mma() -> None:
    if current_platform.has_device_capability(100):
        raise Declined("this GPU has tensor cores for the format, which only vLLM's kernels use")
