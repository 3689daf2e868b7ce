"""A dense MLP of vLLM on `fused_mlp`."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import LinearMethodBase

import cutegen
from cutegen.generator import plan
from cutegen.vllm import _formats, _served
from cutegen.vllm._format import INPUT_SCALE, Format, Tensors
from cutegen.vllm._fused_norm import operands
from cutegen.vllm._linear import by_global_scale
from cutegen.vllm._report import Declined

# Each computes down_proj(act_fn(gate_up_proj(x))), unless it has an expert_gate.
CLASSES = _served.model_classes(
    "llama.LlamaMLP",
    "mistral.MistralMLP",
    "qwen3.Qwen3MLP",
    "qwen3_moe.Qwen3MoeMLP",
    "deepseek_v2.DeepseekV2MLP",
) + _served.transformers_classes("MLP")


def weights_of(mlp: Any) -> tuple[Format, Tensors, Tensors]:
    """Return the format of a plain SwiGLU MLP, and the tensors of its two linear layers."""
    if _served.class_of(mlp) not in CLASSES or getattr(mlp, "expert_gate", None) is not None:
        raise Declined(f"cutegen lacks this form of {type(mlp).__name__}")
    layers = mlp.gate_up_proj, mlp.down_proj
    if type(getattr(mlp.act_fn, "act", mlp.act_fn)) is not SiluAndMul or any(
        x.bias is not None for x in layers
    ):
        raise Declined("the MLP has biases, or another activation than SiLU")
    if any(_formats.holder(x) is not x for x in layers):
        raise Declined("vLLM applies transforms around the MLP's GEMMs")
    format, other = map(_formats.of, layers)
    if not format.stores_like(other):
        raise Declined("the MLP's linear layers have different formats")
    gate_up, down = map(_served.parameters, layers)
    format.require_known({*gate_up, *down})
    return format, gate_up, down


def convert(mlp: Any) -> "FusedMlp":
    """Make an MLP run as one op. If that raises, the MLP is as it was."""
    format, gate_up, down = weights_of(mlp)
    if format.amax_limit is not None:
        raise Declined("fused_mlp cannot bound its activations' scales")
    gate, up = _gate_and_up(mlp.gate_up_proj, format, gate_up)
    packed = cutegen.pack_experts(
        gate,
        up,
        _formats.of(mlp.down_proj).read(down),
        **format.packing_options(gate_up, down),
    )
    fused = FusedMlp(mlp.down_proj, format, packed, gate_up.get(INPUT_SCALE))
    plan(fused.call_with, 1)  # raises what a real call would
    retire(mlp)
    mlp.forward = fused
    return fused


def _gate_and_up(layer: Any, format: Format, tensors: Tensors) -> list[cutegen.QuantizedWeight]:
    weights = [format.read(each) for each in by_global_scale(layer, format, tensors)]
    if len(weights) == 2:
        return weights
    half = weights[0].shape[0] // 2
    return [weights[0].shard(0, start, start + half) for start in (0, half)]


def retire(mlp: Any) -> None:
    """Free the linear layers of an MLP whose weights have been packed elsewhere."""
    for layer in (mlp.gate_up_proj, mlp.down_proj):
        _served.release(layer, _served.parameters(layer))
        _served.replace_method(layer, layer, _Retired())


class _Retired(_served.LoadsOnce, LinearMethodBase):  # type: ignore[misc]
    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        raise cutegen.UnsupportedError(
            f"{layer.prefix} is part of a fused layer and cannot run alone; leave fusion out of "
            "CUTEGEN_VLLM"
        )


class FusedMlp:
    """Takes the place of an MLP's `forward`. Its input may be quantized already."""

    detail = "the MLP's activation"

    def __init__(
        self, down: Any, format: Format, packed: cutegen.PackedExperts, static_scale: Tensor | None
    ) -> None:
        self.packed, self.weights_detail = packed, format.label
        self.dtype, self.hidden = down.params_dtype, down.output_size
        self.reduces = down.reduce_results and down.tp_size > 1
        self.options: dict[str, Any] = {"power_of_two": format.power_of_two}
        self.options["activation_dtype"] = format.activation_dtype
        self.input_options = format.input_options(static_scale)
        outline = _served.outline(packed.state_dict().values())
        self.signature = repr(packed), outline, self.dtype, *self.options.values()

    def __call__(self, x: Any) -> Tensor:
        values, options = operands(x)
        rows = values.reshape(-1, self.hidden)
        y = cutegen.fused_mlp(rows, self.packed, **self.options, **options).view(values.shape)
        return tensor_model_parallel_all_reduce(y) if self.reduces else y

    def call_with(self, tokens: int) -> None:
        x: torch.Tensor = _served.meta(tokens, self.hidden, dtype=self.dtype)
        cutegen.fused_mlp(x, self.packed, **self.options)

    def needs(self, limits: _served.Limits) -> _served.Needs:
        return _served.over_token_counts(self.call_with, limits.tokens)
