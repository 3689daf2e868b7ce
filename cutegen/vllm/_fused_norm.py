"""An RMSNorm of vLLM on `rms_norm`, which also quantizes for the layer that follows it."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.layernorm import RMSNorm

import cutegen
from cutegen.vllm import _served
from cutegen.vllm._report import Declined

# It differs from RMSNorm only where its input is sharded, and a decoder layer's is not.
_GATHERING_NORM = _served.model_classes("transformers.fusers.rms_norm.TPAwareRMSNorm")


def require_plain(norm: Any, dtype: torch.dtype) -> None:
    is_known = type(norm) is RMSNorm or _served.class_of(norm) in _GATHERING_NORM
    if not is_known or not norm.has_weight or norm.variance_size_override:
        raise Declined(f"cutegen lacks this form of {type(norm).__name__}")
    if norm.weight.dtype != dtype:
        raise Declined(f"a norm's weight is {norm.weight.dtype}, and the model {dtype}")


class FusedNorm:
    """`consumer` is what takes the result. Its `input_options` say how it wants that quantized."""

    def __init__(self, norm: Any, consumer: Any, dtype: torch.dtype) -> None:
        require_plain(norm, dtype)
        self.norm, self.options = norm, getattr(consumer, "input_options", {})
        static_scale = self.options.get("static_scale")
        kinds = [x for x in self.options.values() if x is not static_scale]
        self.signature = _served.outline([norm.weight, static_scale]), *kinds

    def __call__(self, x: Tensor, residual: Tensor | None = None, **routing: Any) -> list[Any]:
        """Return the result, the new residual, and with a router its weights and ids."""
        weight, eps = self.norm.weight.data, self.norm.variance_epsilon
        found = cutegen.rms_norm(x, weight, eps=eps, residual=residual, **self.options, **routing)
        y, *others = found if isinstance(found, tuple) else (found,)
        if self.options:
            y, others = QuantizedActivation(y, others[0], x.dtype, x.shape, None), others[1:]
        return [y, x, *others] if residual is None else [y, *others]

    def input_with(self, tokens: int) -> Tensor:
        return _served.meta(tokens, len(self.norm.weight), dtype=self.norm.weight.dtype)


def operands(x: Any) -> tuple[Tensor, dict[str, Any]]:
    """Return an input's values, and the options that describe them to an MoE layer or MLP."""
    if isinstance(x, QuantizedActivation):
        return x.data, {"x_scale": x.scale, "out_dtype": x.orig_dtype}
    return x, {}
