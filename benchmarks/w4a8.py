"""The `w4a8-layer` family: MXFP4 and int4 experts on FP8 activations, beside Humming."""

import importlib
import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import cutegen
from benchmarks import baselines, moe
from benchmarks.case import OURS, Cases, Trial
from benchmarks.moe import Model

MODELS = {
    "deepseek-v4-tp4": (Model(256, 6, 4096, 512), "mxfp4"),  # DeepSeek-V4-Flash
    "deepseek-v4-ep8": (Model(32, 6, 4096, 2048), "mxfp4"),  # one rank's experts, with every token
    "kimi-k2-tp8": (Model(384, 8, 7168, 256), "int4"),
    "kimi-k2-tp8-g32": (Model(384, 8, 7168, 256), "int4g32"),  # the groups of Kimi's checkpoints
}
_TOLERANCE = 6e-2  # the reference quantizes neither GEMM's activations
_WEIGHT_CONFIGS = {
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "int4": {"dtype": "uint4", "group_size": 128},
    "int4g32": {"dtype": "uint4", "group_size": 32},
}
_INPUT_GROUPS = {"humming": 0, "humming-g128": 128}  # a scale for each token, or each 128 columns


@lru_cache(maxsize=2 * len(_INPUT_GROUPS))
def _humming_layer(experts: int, n: int, k: int, format: str, input_group: int) -> Any:
    with torch.device("cuda"):
        layer = importlib.import_module("humming.layer").HummingLayer(
            shape_n=n,
            shape_k=k,
            num_experts=experts,
            torch_dtype=torch.bfloat16,
            weight_config=dict(_WEIGHT_CONFIGS[format]),
            input_config={"dtype": "float8e4m3", "group_size": input_group},
        )
    layer.weight.random_(-(2**31), 2**31 - 1)
    if format == "mxfp4":
        layer.weight_scale.view(torch.uint8).random_(119, 121)
    else:
        layer.weight_scale.uniform_(0.002, 0.004)
    layer.transform()
    return layer


def _humming(
    model: Model, format: str, input_group: int, x: Tensor, gates: Tensor, ids: Tensor
) -> Callable[[], Tensor]:
    """Return the launches of vLLM's Humming layer, which fuses the activation with a quantizer."""
    fused = partial(str.format, "model_executor.layers.fused_moe.{}")
    align = baselines.vllm_module(fused("moe_align_block_size")).moe_align_block_size
    add_up = baselines.vllm_module(fused("moe_fused_mul_sum")).moe_fused_mul_sum
    silu = baselines.vllm_module(
        "model_executor.layers.quantization.utils.humming.activation"
    ).get_humming_activation(baselines.vllm_module(fused("activation")).MoEActivation.SILU)
    quantize = importlib.import_module("humming.forward").may_process_input
    tune = importlib.import_module("humming.tune").get_heuristics_config
    shapes, rows = ((2 * model.inner, model.hidden), (model.hidden, model.inner)), ids.numel()
    layers = [_humming_layer(model.experts, *shape, format, input_group) for shape in shapes]
    tunings = [tune(layer.humming_config, shape_m=rows, gemm_type="indexed") for layer in layers]
    blocks = [tuning["block_shape"][0] for tuning in tunings]

    def run() -> Tensor:
        routings, values = {size: align(ids, size, model.experts) for size in set(blocks)}, x
        for half, (layer, top_k) in enumerate(zip(layers, (model.top_k, 1), strict=True)):
            codes, *scales = quantize(layer.humming_config, inputs=values, **(silu if half else {}))
            sorted_ids, expert_ids, padded = routings[blocks[half]]
            values = layer(
                codes, input_scale=scales[0 if input_group else 1], sorted_ids=sorted_ids,
                expert_ids=expert_ids, num_tokens_padded=padded, top_k=top_k, valid_shape_m=rows,
                compute_config='{"gemm_type": "indexed"}', tuning_config=json.dumps(tunings[half]),
            )  # fmt: skip
        out = torch.empty_like(x)
        add_up(inputs=values.view(*ids.shape, -1), topk_weights=gates, outputs=out)
        return out

    return run


def trial(model: Model, format: str, tokens: int) -> Trial:
    weights, packed = moe.layer_of(model, format)
    x, gates, ids = moe.routed_tokens(model, tokens)
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(
            cutegen.fused_moe, x, packed, gates, ids, activation_dtype=torch.float8_e4m3fn
        )
    }
    if baselines.on_hopper() and baselines.installed_release() == baselines.NEWER_VLLM:
        for name, group in _INPUT_GROUPS.items():
            calls[name] = _humming(model, format, group, x, gates, ids)
    expected = partial(moe.reference, x, weights, gates, ids)
    work = moe.work(model, packed, x, ids)
    return Trial(calls, expected, _TOLERANCE, *work, frozenset(calls) - {OURS})


def cases() -> Cases:
    return {
        f"w4a8-layer/{name}-t{tokens}": partial(trial, model, format, tokens)
        for name, (model, format) in MODELS.items()
        for tokens in moe.TOKENS
    }
