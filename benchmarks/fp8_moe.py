"""The `fp8-layer` family: the `moe` family's layers with FP8 weights and activations."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

import cutegen
from benchmarks import gemm, moe, peers
from benchmarks.case import OURS, Cases, Trial
from cutegen._numbers import ceil_div

TOLERANCE = 6e-2  # the reference does not quantise the tokens, or what the activation gives
_FP8 = torch.float8_e4m3fn
_Pair = tuple[Tensor, Tensor]


class Layer(NamedTuple):
    weights: list[cutegen.QuantizedWeight]
    packed: cutegen.PackedExperts
    halves: list[_Pair]  # as DeepGEMM takes them: the gate above up, and down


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


class _PeerLayer:
    """DeepGEMM's contiguous GEMMs between vLLM's kernels, with torch to convert the indices."""

    def __init__(self, halves: list[_Pair], x: Tensor, gates: Tensor, ids: Tensor) -> None:
        self.halves, self.x, self.gates, self.ids = halves, x, gates, ids
        self.experts, rows = len(halves[0][0]), ids.numel()
        self.slots = min(rows, ceil_div(rows + 127 * self.experts, 128)) * 128
        self.numbers = torch.arange(self.slots, dtype=torch.int32, device="cuda")

    def run(self, scatter: bool) -> Tensor:
        """vLLM's permutation also copies the padding. With `scatter`, torch leaves it out."""
        (tokens, top_k), x = self.ids.shape, self.x
        sorted_ids, blocks, used = map(self.ids.new_empty, (self.slots, self.slots // 128, 1))
        torch.ops._moe_C.moe_align_block_size(
            self.ids, self.experts, 128, sorted_ids, blocks, used, None
        )
        indices = blocks[:, None].expand(-1, 128).flatten()
        places = self.ids.new_empty(tokens * top_k + 1).scatter_(0, sorted_ids, self.numbers)
        places = places[:-1].view(tokens, top_k)

        q, scale = self._rows(tokens + 1, x.shape[1], column_major=False)  # padding reads the last
        torch.ops._C.per_token_group_fp8_quant(
            x, q[:-1], scale[:-1], 128, 1e-10, -448.0, 448.0, False, False, False
        )
        rows = self._rows(self.slots, x.shape[1], column_major=scatter)
        if scatter:
            rows[0].view(torch.complex128)[places] = q.view(torch.complex128)[:-1, None]
            rows[1][places] = scale[:-1, None]
        else:
            sources = sorted_ids // top_k
            for source, target in zip((q, scale), rows, strict=True):
                torch.ops._moe_C.shuffle_rows(source, sources, target)

        both = self._multiply(rows, self.halves[0], indices)
        inner = self._rows(self.slots, both.shape[1] // 2, column_major=True)
        torch.ops._C.silu_and_mul_per_block_quant(inner[0], both, inner[1], 128, None, True)
        parts, out = self._multiply(inner, self.halves[1], indices), torch.empty_like(x)
        torch.ops._moe_C.moe_unpermute(parts, self.gates, places, None, top_k, out)
        return out

    def _rows(self, count: int, columns: int, column_major: bool) -> _Pair:
        blocks, empty = columns // 128, self.gates.new_empty
        scale = empty(blocks, count).T if column_major else empty(count, blocks)
        return empty(count, columns, dtype=_FP8), scale

    def _multiply(self, rows: _Pair, weights: _Pair, indices: Tensor) -> Tensor:
        out = self.x.new_empty(self.slots, weights[0].shape[1])
        peers.deepgemm().set_pdl(True)
        peers.deepgemm().m_grouped_fp8_gemm_nt_contiguous(rows, weights, out, indices)
        return out


def trial(model: moe.Model, tokens: int) -> Trial:
    layer, (x, gates, ids) = layer_of(model), moe.routed_tokens(model, tokens)
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(cutegen.fused_moe, x, layer.packed, gates, ids)
    }
    if peers.deepgemm() and all(map(peers.vllm_library, moe.LIBRARIES)):
        run = _PeerLayer(layer.halves, x, gates, ids).run
        calls["deepgemm"], calls["deepgemm-scatter"] = partial(run, False), partial(run, True)
    reference = partial(moe.reference, x, layer.weights, gates, ids)
    return Trial(calls, reference, TOLERANCE, *moe.work(model, layer.packed, x, ids))


def cases() -> Cases:
    return {
        f"fp8-layer/{name}-t{tokens}": partial(trial, model, tokens)
        for name, model in moe.MODELS.items()
        for tokens in moe.TOKENS
    }
