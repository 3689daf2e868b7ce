"""MoE layers: packing their experts, and the method that runs them in vLLM's modular kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQMoEMethod
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm.model_executor.models.transformers.moe import TransformersRoutedExperts

import cutegen
from cutegen import PackedExperts, QuantizedWeight
from cutegen.generator import plan
from cutegen.vllm import _formats, _private, _served
from cutegen.vllm._experts import CutegenBatchedExperts, CutegenExperts
from cutegen.vllm._format import INPUT_SCALE, Format, Tensors
from cutegen.vllm._report import Declined
from cutegen.vllm._served import meta

# These differ from each other only in how they load their weights.
_PLAIN_LAYERS = (RoutedExperts, GptOssRoutedExperts, TransformersRoutedExperts)
PREFIXES = ("w13_", "w2_")  # the gate/up weight's parameters, and the down weight's
_ACTIVATIONS = {
    "silu": "silu",
    "silu_no_mul": "silu",
    "gelu": "gelu",
    "gelu_no_mul": "gelu",
    "gelu_tanh": "gelu_tanh",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2": "relu2",
    "situ": "situ",
    "swiglustep": "swiglustep7",
    "relu2_no_mul": "relu2",
    "swigluoai": "swigluoai",
    "swigluoai_uninterleave": "swigluoai",
}
# With a limit these become clamped SwiGLUs, whose names in cutegen end in that limit.
_CLAMPED = {"silu": "swiglu", "swigluoai_uninterleave": "swiglu", "swiglustep": "swiglustep"}
_GPT_OSS_SWIGLU = (7.0, 1.702, 1.0)  # the limit, alpha and beta that cutegen's "swigluoai" has
_SITU_CAPS = (4.0, 25.0)  # the soft caps of gate and up that cutegen's "situ" has
_OWN_LAYOUTS = ("deepep_v2", "moonep", "mori_epv1", "mori_epv2")


def convert(layer: Any, shared: Sequence[Tensors] | None = None) -> "CutegenMoE":
    """Make an MoE layer's experts run on cutegen. If that raises, the layer is as it was.

    `shared` has the gate/up and down tensors of one more expert, to pack after the layer's own.
    """
    format = _formats.of(layer)
    _check_layer(layer)
    options = {"activation": _activation(layer), "power_of_two": format.power_of_two}
    options["amax_limit"] = format.amax_limit
    options["activation_dtype"] = format.activation_dtype if format.gemm == "marlin" else None
    gate_up, down = (tensors_of(layer, format, prefix) for prefix in PREFIXES)
    if shared is not None:
        gate_up, down = map(_with_expert, (gate_up, down), shared)
    method = CutegenMoE(layer, format, _pack(layer, format, gate_up, down), options)
    # A static scale applies to weighted inputs, which only the layer's own quantizer has.
    if not (layer.apply_router_weight_on_input and INPUT_SCALE in format.names):
        method.input_options = format.input_options(gate_up.get(INPUT_SCALE))
    plan(method.call_with, 1)  # raises what a real call would

    method.build_kernel(layer)
    _served.release(layer, [x for x in _served.parameters(layer) if x.startswith(PREFIXES)])
    _private.replace_moe_method(layer, method)
    return method


def _check_layer(layer: Any) -> None:
    config = layer.moe_config
    parallel = config.moe_parallel_config
    if type(layer) not in _PLAIN_LAYERS:
        raise Declined(f"the model has experts of its own kind, {type(layer).__name__}")
    if parallel.enable_eplb:
        raise Declined("expert load balancing would have to move its packed weights")
    if config.use_deferred_moe_finalize or config.require_partial_expert_execution:
        raise Declined("the model reads the experts' results before they are summed")
    if parallel.use_passthrough_all2all or any(
        getattr(parallel, f"use_{name}_kernels") for name in _OWN_LAYOUTS
    ):
        raise Declined(f"cutegen lacks the layout of {parallel.all2all_backend}")


def _activation(layer: Any) -> str:
    name, config = layer.activation.value, layer.moe_config
    constants = config.swiglu_limit, config.swiglu_alpha, config.swiglu_beta
    caps = config.activation_situ_beta, config.activation_situ_linear_beta
    if name not in _ACTIVATIONS:
        raise Declined(f"cutegen lacks the activation {name}")
    if name == "situ" and caps != _SITU_CAPS:
        raise Declined(f"cutegen lacks situ with the soft caps {caps}")

    def constants_are(*usual: float | None) -> bool:
        return all(x in (None, y) for x, y in zip(constants, usual, strict=True))

    limit = config.swiglu_limit
    if name in _CLAMPED and limit and constants_are(limit, 1.0, 0.0):
        return f"{_CLAMPED[name]}{float(limit)!r}".removesuffix(".0")
    if name == "swigluoai_uninterleave":
        is_known = constants == _GPT_OSS_SWIGLU
    else:
        is_known = constants_are(*_GPT_OSS_SWIGLU if name == "swigluoai" else (None, 1.0, 0.0))
    if not is_known:
        raise Declined(f"cutegen lacks {name} with the limit, alpha and beta {constants}")
    return _ACTIVATIONS[name]


def tensors_of(layer: Any, format: Format, prefix: str) -> Tensors:
    tensors = _served.parameters(layer, prefix)
    format.require_known(set(tensors))
    has_bias = "bias" in tensors
    if type(layer.quant_method) is AutoGPTQMoEMethod:
        has_bias = f"{prefix}bias" in _private.loaded_expert_biases(layer)
    kept = (*format.names, "bias") if has_bias else format.names
    return {name: tensor for name, tensor in tensors.items() if name in kept}


def _with_expert(stacks: Tensors, expert: Tensors) -> Tensors:
    return {k: torch.cat([x, expert[k].reshape(1, *x.shape[1:])]) for k, x in stacks.items()}


def _pack(layer: Any, format: Format, gate_up: Tensors, down: Tensors) -> PackedExperts:
    gate, quantizing = None, format.packing_options(gate_up, down)
    gate_up = {name: tensor for name, tensor in gate_up.items() if name != INPUT_SCALE}
    gate_bias, up_bias = None, gate_up.get("bias")
    if layer.activation.value == "swigluoai":  # gate and up channels alternate, as in gpt-oss
        gate, up = _deinterleaved(format, gate_up)
        if up_bias is not None:
            gate_bias, up_bias = up_bias[:, 0::2], up_bias[:, 1::2]
    elif layer.activation.is_gated:
        gate_tensors, up_tensors = (_half(format, gate_up, index) for index in range(2))
        gate, up = format.read(gate_tensors), format.read(up_tensors)
        gate_bias, up_bias = gate_tensors.get("bias"), up_tensors.get("bias")
    else:
        up = format.read(gate_up)
    return cutegen.pack_experts(
        gate,
        up,
        format.read(down),
        gate_bias=gate_bias,
        up_bias=up_bias,
        down_bias=down.get("bias"),
        **quantizing,
    )


def _half(format: Format, gate_up: Tensors, index: int) -> Tensors:
    return {
        name: tensor.chunk(2, 1 if name == "bias" else format.channel_dim)[index]
        for name, tensor in gate_up.items()
    }


def _deinterleaved(format: Format, gate_up: Tensors) -> list[Any]:
    if format.global_scale is not None:
        scales = gate_up[format.global_scale]
        if not torch.equal(scales[:, 0], scales[:, 1]):
            raise Declined("its interleaved gate and up weights have different global scales")
        gate_up = {**gate_up, format.global_scale: scales[:, 0]}
    if format.gemm == "scaled" and gate_up["weight_scale"].dim() == 2:  # gate's scale, then up's
        per_row = gate_up["weight_scale"].repeat(1, gate_up["weight"].shape[1] // 2)
        gate_up = {**gate_up, "weight_scale": per_row}
    both = format.read(gate_up)
    if format.gemm == "plain":
        return [both[:, 0::2], both[:, 1::2]]
    return [
        QuantizedWeight(
            both.format,
            both.codes[:, first::2],
            both.scales[:, first::2],
            None if both.zeros is None else both.zeros[:, first::2],
            both.group_size,
            global_scale=both.global_scale,
        )
        for first in range(2)
    ]


class CutegenMoE(_served.LoadsOnce, FusedMoEMethodBase):  # type: ignore[misc]
    """Takes the place of an MoE layer's quantization method, once its weights are loaded."""

    def __init__(
        self, layer: Any, format: Format, experts: PackedExperts, options: dict[str, Any]
    ) -> None:
        super().__init__(layer.moe_config)
        self.experts, self.options = experts, options
        self.input_options: dict[str, Any] = {}  # how `rms_norm` may quantize the input
        self.is_batched = self.moe.activation_format == FusedMoEActivationFormat.BatchedExperts
        self.detail = format.label + (", batched layout" if self.is_batched else "")
        # Tokens travel between ranks in 16 bits, and the op quantizes them if it needs to.
        self.moe_quant_config = FusedMoEQuantConfig.make()
        # vLLM's kernel takes the count of local experts from a weight's shape.
        self.no_weight = meta(layer.local_num_experts, 0, 0, dtype=torch.uint8)
        self.routing = layer.expert_map, layer.apply_router_weight_on_input
        self.signature = (
            (repr(experts), _served.outline([*experts.state_dict().values(), layer.expert_map])),
            (self.moe.in_dtype, self.moe.experts_per_token, layer.apply_router_weight_on_input),
            tuple(options.items()),
        )

    def build_kernel(self, layer: Any) -> None:
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config,
            self.moe,
            CutegenBatchedExperts if self.is_batched else CutegenExperts,
            _private.expert_routing_tables(layer),
            experts_kwargs={"experts": self.experts, "options": self.options},
        )

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return self.moe_quant_config

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Any:
        return self.moe_kernel.apply(
            x,
            self.no_weight,
            self.no_weight,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def call_with(self, tokens: int) -> None:
        top_k, (expert_map, on_input) = self.moe.experts_per_token, self.routing
        if self.is_batched:
            top_k, expert_map, on_input = 1, None, False
        cutegen.fused_moe(
            meta(tokens, self.moe.hidden_dim, dtype=self.moe.in_dtype),
            self.experts,
            meta(tokens, top_k, dtype=torch.float32),
            meta(tokens, top_k, dtype=torch.int32),
            expert_map=expert_map,
            router_weight_on_input=on_input,
            **self.options,
        )

    def needs(self, limits: _served.Limits) -> _served.Needs:
        """A rank's experts can be sent the tokens of every rank."""
        dispatch = self.moe_kernel.prepare_finalize
        if self.is_batched:
            capacity = dispatch.max_num_tokens_per_rank() * dispatch.num_dispatchers()
            return _served.over_token_counts(self.call_with, len(self.no_weight) * capacity)
        ranks = self.moe.dp_size * self.moe.pcp_size
        tokens = (limits.tokens + self.moe.sp_size - 1) * ranks  # sequence parallelism pads a batch
        return _served.over_token_counts(self.call_with, tokens)
