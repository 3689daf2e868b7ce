"""The `fp8-layer` family: the `moe` family's layers with FP8 weights and activations."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cutegen
from benchmarks import baselines, gemm, moe
from benchmarks.case import OURS, Cases, Trial

TOLERANCE = 6e-2  # the reference does not quantize the tokens, or what the activation gives
_FP8 = torch.float8_e4m3fn
_FUSED_MOE = "model_executor.layers.fused_moe"
_CONFIG_FOLDER = "VLLM_TUNED_CONFIG_FOLDER"
_Pair = tuple[Tensor, Tensor]


class Layer(NamedTuple):
    weights: list[cutegen.QuantizedWeight]
    packed: cutegen.PackedExperts
    halves: list[_Pair]  # as vLLM takes them: the gate above up, and down


@lru_cache(maxsize=1)
def layer_of(model: moe.Model) -> Layer:
    def random(n: int, k: int) -> _Pair:
        codes, scales = gemm.Operands.random(1, model.experts * n, k)[2:]
        return codes.unflatten(0, (-1, n)), scales.unflatten(0, (model.experts, -1)) * k**-0.5

    first, second = random(2 * model.inner, model.hidden), random(model.hidden, model.inner)
    pairs = [*zip(first[0].chunk(2, 1), first[1].chunk(2, 1), strict=True), second]
    gate, up, down = weights = [cutegen.QuantizedWeight.from_fp8(*pair) for pair in pairs]
    packed = cutegen.pack_experts(gate, up, down, activation_dtype=_FP8)
    return Layer(weights, packed, [first, second])


@cache
def _lend_h200_configs() -> None:
    """Give an H100 the H200's tuned Triton configs for the shapes that it has none for.

    The two cards have the same chip, and without this vLLM would run untuned on those shapes.
    """
    card = torch.cuda.get_device_name().replace(" ", "_")
    if "H100" not in card or _CONFIG_FOLDER in os.environ:
        return
    shipped = Path(baselines.vllm_module(f"{_FUSED_MOE}.fused_moe").__file__).with_name("configs")
    folder = tempfile.mkdtemp(prefix="cutegen-bench-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for file in shipped.glob("*device_name=NVIDIA_H200,*"):
        name = file.name.replace("NVIDIA_H200", card)
        if not (shipped / name).exists():
            shutil.copyfile(file, Path(folder, name))
    os.environ[_CONFIG_FOLDER] = folder


def triton_layer() -> Any:
    """Return vLLM's Triton layer, its default on Hopper under tensor parallelism."""
    _lend_h200_configs()
    return baselines.vllm_module(f"{_FUSED_MOE}.fused_moe").fused_experts


def _triton(layer: Layer, x: Tensor, gates: Tensor, ids: Tensor) -> Callable[[], Tensor]:
    (gate_up, gate_up_scales), (down, down_scales) = layer.halves
    config = baselines.vllm_module(f"{_FUSED_MOE}.config").fp8_w8a8_moe_quant_config(
        w1_scale=gate_up_scales, w2_scale=down_scales, block_shape=[128, 128]
    )
    return partial(triton_layer(), x, gate_up, down, gates, ids, quant_config=config)


def trial(model: moe.Model, tokens: int, with_baselines: bool = True) -> Trial:
    layer, (x, gates, ids) = layer_of(model), moe.routed_tokens(model, tokens)
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(cutegen.fused_moe, x, layer.packed, gates, ids)
    }
    if with_baselines and baselines.on_hopper() and baselines.vllm_module("_custom_ops"):
        calls["triton"] = _triton(layer, x, gates, ids)
    reference = partial(moe.reference, x, layer.weights, gates, ids)
    return Trial(calls, reference, TOLERANCE, *moe.work(model, layer.packed, x, ids))


def cases() -> Cases:
    """Mixtral runs alone: vLLM has no tuned config for it with block scales, on any Hopper card."""
    return {
        f"fp8-layer/{name}-t{tokens}": partial(
            trial, model, tokens, with_baselines=name != "mixtral"
        )
        for name, model in moe.MODELS.items()
        for tokens in moe.TOKENS
    }
