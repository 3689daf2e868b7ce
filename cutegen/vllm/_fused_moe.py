"""A whole MoE layer of vLLM on cutegen: the router, the routed experts and the shared expert."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod
from vllm.utils.torch_utils import LayerNameType, direct_register_custom_op

import cutegen
from cutegen.generator import plan
from cutegen.vllm import _formats, _fused_mlp, _moe, _private, _served
from cutegen.vllm._format import INPUT_SCALE, Tensors
from cutegen.vllm._fused_norm import FusedNorm, operands
from cutegen.vllm._report import Declined
from cutegen.vllm._served import meta


def convert(runner: Any) -> "FusedMoE":
    """Make an MoE layer run on cutegen from its router on. If that raises, it is as it was."""
    _check_runner(runner)
    layer, shared = runner.routed_experts, _private.shared_expert(runner)
    router = _router(runner, shared_experts=int(shared is not None))
    config, columns = runner.moe_config, runner.moe_config.hidden_dim
    if router.weight is None:
        columns = layer.global_num_experts
    plan(cutegen.moe_route, meta(1, columns, dtype=config.in_dtype), router)

    method = _moe.convert(layer, shared and _as_experts(layer, shared))
    if shared is not None:
        _fused_mlp.retire(shared)
    runner.forward = fused = FusedMoE(runner, method, router)
    return fused


def _check_runner(runner: Any) -> None:
    config = runner.moe_config
    if config.dp_size > 1 or config.pcp_size > 1 or config.is_sequence_parallel:
        raise Declined("vLLM moves the tokens between ranks after the router")
    if config.hidden_dim != config.hidden_dim_unpadded:
        raise Declined("vLLM pads the experts' input")
    extras = "routed_input_transform", "routed_output_transform", "shared_expert_gate"
    for name in (x for x in extras if getattr(runner, x) is not None):
        raise Declined(f"cutegen lacks the layer's {name}")
    is_guarded = runner.routed_scale_mode is RoutedScaleMode.OUTPUT_FP16_GUARD
    if is_guarded and config.in_dtype == torch.float16:
        raise Declined("in fp16, vLLM rescales this model's residual")


def _router(runner: Any, shared_experts: int) -> cutegen.Router:
    rule, gate = runner.router, runner.gate
    if type(rule) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        raise Declined(f"cutegen lacks {type(rule).__name__}")
    if _private.routes_by_token_id(rule) or bool(getattr(rule, "num_fused_shared_experts", 0)):
        raise Declined("the router also goes by token ids, or adds experts of its own")
    if gate is not None:
        is_plain = type(gate.quant_method) is UnquantizedLinearMethod and not gate.skip_bias_add
        if type(gate) not in (GateLinear, ReplicatedLinear) or not is_plain:
            raise Declined("the router's GEMM is quantized, or is of the model's own kind")
    groups, top_groups = getattr(rule, "num_expert_group", 1), getattr(rule, "topk_group", 1)
    if groups > 1 and groups >= rule.global_num_experts:
        raise Declined("vLLM does not apply groups of one expert")

    def in_fp32(bias: Tensor | None) -> Tensor | None:
        return None if bias is None else bias.data.float()

    return cutegen.Router(
        None if gate is None else gate.weight.data,
        rule.top_k,
        scoring=rule.scoring_func,
        renormalize=bool(rule.renormalize),
        bias=None if gate is None else in_fp32(gate.bias),
        selection_bias=in_fp32(getattr(rule, "e_score_correction_bias", None)),
        groups=groups,
        top_groups=top_groups,
        scale=getattr(rule, "routed_scaling_factor", 1.0) * runner.routed_scaling_factor,
        shared_experts=shared_experts,
    )


def _as_experts(layer: Any, shared: Any) -> list[Tensors]:
    """Return the shared expert's gate/up and down tensors, if they are like a routed expert's."""
    format = _formats.of(layer)
    try:
        own_format, *projections = _fused_mlp.weights_of(shared)
    except Declined as reason:
        raise Declined(f"the shared expert stays apart: {reason}") from None
    is_alike = (
        format.stores_like(own_format)
        and INPUT_SCALE not in format.names  # all experts would share the largest
        and layer.activation.value == "silu"
        and not (layer.moe_config.swiglu_limit or layer.apply_router_weight_on_input)
        and layer.expert_map is None
    )
    found: list[Tensors] = []
    for prefix, own in zip(_moe.PREFIXES, projections, strict=True):
        routed = _moe.tensors_of(layer, format, prefix)
        own = {name: x for name, x in own.items() if name in format.names}
        is_alike = is_alike and own.keys() == routed.keys()
        is_alike = is_alike and all(_is_one_of(own[name], x) for name, x in routed.items())
        found.append(own)
    if not is_alike:
        raise Declined(
            "the shared expert differs from the routed ones in size, format or placement"
        )
    return found


def _is_one_of(tensor: Tensor, stack: Tensor) -> bool:
    has_shape = tensor.shape == stack.shape[1:] or tensor.numel() == stack[0].numel() == 1
    return has_shape and tensor.dtype == stack.dtype


class FusedMoE:
    """Takes the place of the `forward` of vLLM's MoE runner.

    The work is inside two torch ops, because the mask of padding tokens changes with each step.
    """

    norm: FusedNorm | None = None  # set where the decoder layer hands over its norm

    def __init__(self, runner: Any, method: _moe.CutegenMoE, router: cutegen.Router) -> None:
        self.runner, self.method, self.router = runner, method, router
        self.input_options, self.weights_detail = method.input_options, method.detail
        shared = " and the shared expert" if router.shared_experts else ""
        self.detail = f"router{' with its GEMM' if router.weight is not None else ''}{shared}"
        counts = router.top_k, router.shared_experts, router.groups
        self.signature = method.signature, _served.outline([router.weight]), counts

    def __call__(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,  # only routers that `_router` declines read them
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if shared_experts_input is not None and self.router.shared_experts:
            raise cutegen.UnsupportedError(
                "the model gives its shared expert another input than the routed ones; leave "
                "fusion out of CUTEGEN_VLLM"
            )
        routed_by = router_logits if self.router.weight is None else hidden_states
        y = torch.ops.vllm.cutegen_moe(hidden_states, routed_by, _private.moe_name(self.runner))
        return _private.reduce_moe_output(self.runner, y)

    def after_norm(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the layer's result for `norm(x + residual)`, and the new residual."""
        y, residual = torch.ops.vllm.cutegen_norm_moe(x, residual, _private.moe_name(self.runner))
        return _private.reduce_moe_output(self.runner, y), residual

    def run(self, x: Tensor, routed_by: Tensor, is_padding: Tensor | None) -> Tensor:
        return self._experts(x, *cutegen.moe_route(routed_by, self.router, is_padding=is_padding))

    def run_norm(
        self, norm: FusedNorm, x: Tensor, residual: Tensor, is_padding: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        y, residual, *routing = norm(x, residual, router=self.router, is_padding=is_padding)
        return self._experts(y, *routing), residual

    def _experts(self, x: Any, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        (values, options), (expert_map, on_input) = operands(x), self.method.routing
        return cutegen.fused_moe(
            values,
            self.method.experts,
            topk_weights,
            topk_ids,
            expert_map=expert_map,
            router_weight_on_input=on_input,
            **self.method.options,
            **options,
        )

    def call_with(self, tokens: int) -> None:
        config, experts = self.runner.moe_config, self.runner.router.global_num_experts
        x = meta(tokens, config.hidden_dim, dtype=config.in_dtype)
        if self.router.weight is not None:
            self.run(x, x, None)
        for dtype in (config.in_dtype, torch.float32) if self.router.weight is None else ():
            self.run(x, meta(tokens, experts, dtype=dtype), None)

    def needs(self, limits: _served.Limits) -> _served.Needs:
        return _served.over_token_counts(self.call_with, limits.tokens)


def _moe_op(x: Tensor, routed_by: Tensor, layer_name: LayerNameType) -> Tensor:
    fused: FusedMoE = _private.moe_runner(layer_name).forward
    return fused.run(x, routed_by, get_moe_padding_mask(len(x)))


def _norm_moe_op(x: Tensor, residual: Tensor, layer_name: LayerNameType) -> tuple[Tensor, Tensor]:
    fused: FusedMoE = _private.moe_runner(layer_name).forward
    assert fused.norm is not None
    return fused.run_norm(fused.norm, x, residual, get_moe_padding_mask(len(x)))


direct_register_custom_op("cutegen_moe", _moe_op, fake_impl=lambda x, *_: x.new_empty(x.shape))
direct_register_custom_op(
    "cutegen_norm_moe",
    _norm_moe_op,
    fake_impl=lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
)
