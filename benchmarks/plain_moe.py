"""The `bf16-layer` and `w8a8-layer` families: expert layers whose weights have no groups."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cutegen
from benchmarks import baselines, fp8_moe, moe
from benchmarks.case import OURS, Cases, Trial

MODEL = "qwen3-30b"
_W8A8_TOKENS = (1, 128, 8192)
_W8A8_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


class _Plain(NamedTuple):
    """A 16-bit weight with the methods through which `moe.reference` reads a quantized one."""

    values: Tensor

    def shard(self, dim: int, start: int, stop: int) -> "_Plain":
        return _Plain(self.values.narrow(dim, start, stop - start))

    def dequantize(self) -> Tensor:
        return self.values


class Layer(NamedTuple):
    weights: list[Any]
    packed: cutegen.PackedExperts
    halves: list[Tensor]  # in bf16, as vLLM takes them: the gate above up, and down


@lru_cache(maxsize=1)
def layer_of(model: moe.Model, format: str | None) -> Layer:
    halves = [
        torch.randn(model.experts, n, k, dtype=torch.bfloat16, device="cuda").mul_(k**-0.5)
        for n, k in ((2 * model.inner, model.hidden), (model.hidden, model.inner))
    ]
    gate, up, down = plain = [*halves[0].chunk(2, 1), halves[1]]
    if format is None:
        return Layer(list(map(_Plain, plain)), cutegen.pack_experts(gate, up, down), halves)
    codes = [cutegen.quantize_weight(x, format, group_size=None) for x in plain]
    packed = cutegen.pack_experts(*codes, activation_dtype=_W8A8_DTYPES[format])
    return Layer(codes, packed, halves)


def trial(model: moe.Model, tokens: int, format: str | None = None) -> Trial:
    """Only the bf16 layer has a baseline: vLLM has no tuned config for these W8A8 layers."""
    layer, (x, gates, ids) = layer_of(model, format), moe.routed_tokens(model, tokens)
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(cutegen.fused_moe, x, layer.packed, gates, ids)
    }
    if format is None and baselines.on_hopper() and baselines.vllm_module("_custom_ops"):
        calls["triton"] = partial(fp8_moe.triton_layer(), x, *layer.halves, gates, ids)
    reference = partial(moe.reference, x, layer.weights, gates, ids)
    tolerance = moe.TOLERANCE if format is None else fp8_moe.TOLERANCE
    return Trial(calls, reference, tolerance, *moe.work(model, layer.packed, x, ids))


def cases() -> Cases:
    model = moe.MODELS[MODEL]
    found: Cases = {f"bf16-layer/{MODEL}-t{t}": partial(trial, model, t) for t in moe.TOKENS}
    for format in _W8A8_DTYPES:
        for tokens in _W8A8_TOKENS:
            found[f"w8a8-layer/{MODEL}-{format}-t{tokens}"] = partial(trial, model, tokens, format)
    return found
