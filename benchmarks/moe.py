"""The `moe` family: a whole int4 layer after its router, and what else Marlin has to show."""

import importlib
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cutegen
from benchmarks import baselines
from benchmarks.case import OURS, Cases, Trial
from cutegen._numbers import ceil_div

TOKENS = (1, 16, 128, 1024, 8192)
TOLERANCE = 1.2e-2  # weights, activations and each expert's result are all rounded to bf16
LIBRARIES = ("_C_stable_libtorch", "_moe_C_stable_libtorch")  # vLLM's
_VLLM_UINT4B8 = 1125899907892224  # vLLM's number for symmetric int4
_BF16 = torch.bfloat16


class Model(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


MODELS = {
    "mixtral": Model(8, 2, 4096, 14336),
    "qwen3-30b": Model(128, 8, 2048, 768),
    "deepseek-tp8": Model(256, 8, 7168, 256),
}


def random_weight(format: str, *shape: int) -> cutegen.QuantizedWeight:
    codes = torch.randint(16, shape, dtype=torch.uint8, device="cuda")
    group = {"int4": 128, "int4g32": 32, "mxfp4": 32, "nvfp4": 16}[format]
    scales = torch.empty(*shape[:-1], shape[-1] // group, device="cuda").uniform_(1, 2)
    if format.startswith("int4"):
        return cutegen.QuantizedWeight("int4", codes, (scales * 0.002).to(_BF16), group_size=group)
    if format == "mxfp4":
        return cutegen.QuantizedWeight(format, codes, (2 * scales + 117).to(torch.uint8))
    whole = torch.full(shape[:-2], 0.004, device="cuda")
    return cutegen.QuantizedWeight(
        format, codes, scales.to(torch.float8_e4m3fn), global_scale=whole
    )


@lru_cache(maxsize=1)
def layer_of(
    model: Model, format: str
) -> tuple[list[cutegen.QuantizedWeight], cutegen.PackedExperts]:
    shapes = [(model.inner, model.hidden)] * 2 + [(model.hidden, model.inner)]
    gate, up, down = weights = [random_weight(format, model.experts, *shape) for shape in shapes]
    return weights, cutegen.pack_experts(gate, up, down)


def reference(
    x: Tensor, weights: list[cutegen.QuantizedWeight], gates: Tensor, ids: Tensor
) -> Tensor:
    result = torch.zeros_like(x, dtype=torch.float64)
    for expert in ids.unique().tolist():
        gate, up, down = (w.shard(0, expert, expert + 1).dequantize()[0].double() for w in weights)
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        rows = x[tokens].double()
        inner = torch.nn.functional.silu(rows @ gate.T) * (rows @ up.T)
        result.index_add_(0, tokens, inner @ down.T * gates[tokens, slots, None])
    return result


def random_marlin_weight(experts: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    words = torch.randint(
        -(2**31), 2**31 - 1, (experts, k // 16, 2 * n), dtype=torch.int32, device="cuda"
    )
    return words, torch.empty(experts, k // 128, n, dtype=_BF16, device="cuda").uniform_(
        0.002, 0.004
    )


def random_humming_layer(experts: int | None, n: int, k: int) -> Any:
    config = {"dtype": "uint4", "group_size": 128}
    layer = importlib.import_module("humming.layer").HummingLayer(
        shape_n=n, shape_k=k, num_experts=experts, torch_dtype=_BF16, weight_config=config
    ).cuda()  # fmt: skip
    layer.weight.random_(-(2**31), 2**31 - 1)
    layer.weight_scale.uniform_(0.002, 0.004)
    layer.transform()
    return layer


# A layer's experts are far larger than L2, so all trials of a case share them.
_marlin_weight, _humming_layer = cache(random_marlin_weight), cache(random_humming_layer)


class _BaselineLayer:
    """vLLM's sort, activation and sum around a baseline's GEMM, on random weights of its own."""

    def __init__(self, model: Model, x: Tensor, gates: Tensor, ids: Tensor) -> None:
        self.model, self.x, self.gates, self.ids, self.rows = model, x, gates, ids, ids.numel()
        self.shapes = (2 * model.inner, model.hidden), (model.hidden, model.inner)
        self.fan_outs = model.top_k, 1

    def marlin(self) -> Callable[[], Tensor]:
        experts, locks = self.model.experts, self.ids.new_zeros(1024)
        weights = [_marlin_weight(experts, *shape) for shape in self.shapes]
        block = next((size for size in (8, 16, 32, 48) if self.rows < 0.9 * size * experts), 64)

        def multiply(half: int, rows: Tensor, routing: list[Tensor]) -> Any:
            (words, scales), (n, k) = weights[half], self.shapes[half]
            return torch.ops._moe_C.moe_wna16_marlin_gemm(
                rows, None, words, None, scales, None, None, None, None, None, locks, *routing,
                self.gates, block, self.fan_outs[half], half == 1, _VLLM_UINT4B8, len(rows), n, k,
                True, False, True, False, -1, -1, -1,
            )  # fmt: skip

        return partial(self._run, multiply, [block, block])

    def humming(self) -> Callable[[], Tensor]:
        """Return Humming's layer, which is spared applying the router's weights."""
        layers = [_humming_layer(self.model.experts, *shape) for shape in self.shapes]
        tune = baselines.module("humming.tune").get_heuristics_config
        tunings = [tune(x.humming_config, shape_m=self.rows, gemm_type="indexed") for x in layers]

        def multiply(half: int, rows: Tensor, routing: list[Tensor]) -> Any:
            tables = dict(
                zip(("sorted_ids", "expert_ids", "num_tokens_padded"), routing, strict=True)
            )
            return layers[half](
                rows, **tables, top_k=self.fan_outs[half], valid_shape_m=self.rows,
                compute_config={"gemm_type": "indexed"}, tuning_config=tunings[half],
            )  # fmt: skip

        return partial(self._run, multiply, [tuning["block_shape"][0] for tuning in tunings])

    def _run(
        self, multiply: Callable[[int, Tensor, list[Tensor]], Tensor], blocks: list[int]
    ) -> Tensor:
        routings = {block: self._sorted(block) for block in set(blocks)}
        inner, out = self.x.new_empty(self.rows, self.model.inner), torch.empty_like(self.x)
        torch.ops._C.silu_and_mul(inner, multiply(0, self.x, routings[blocks[0]]))
        parts = multiply(1, inner, routings[blocks[1]])
        torch.ops._moe_C.moe_sum(parts.view(len(out), self.model.top_k, -1), out)
        return out

    def _sorted(self, block: int) -> list[Tensor]:
        slots = min(self.rows * block, self.rows + self.model.experts * (block - 1))
        routing = [self.ids.new_empty(size) for size in (slots, ceil_div(slots, block), 1)]
        torch.ops._moe_C.moe_align_block_size(self.ids, self.model.experts, block, *routing, None)
        return routing


def routed_tokens(model: Model, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    gates, ids = torch.randn(tokens, model.experts, device="cuda").softmax(-1).topk(model.top_k)
    return torch.randn(tokens, model.hidden, dtype=_BF16, device="cuda"), gates, ids.int()


def work(
    model: Model, packed: cutegen.PackedExperts, x: Tensor, ids: Tensor
) -> tuple[float, float]:
    """A layer's operations, and the bytes that it must move."""
    moved = len(ids.unique()) * packed.nbytes / model.experts + 2 * x.nbytes
    return 2 * ids.numel() * 3 * model.hidden * model.inner, moved


def trial(model: Model, tokens: int, format: str = "int4", with_baselines: bool = True) -> Trial:
    (weights, packed), (x, gates, ids) = layer_of(model, format), routed_tokens(model, tokens)
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(cutegen.fused_moe, x, packed, gates, ids)
    }
    if with_baselines and format == "int4" and all(map(baselines.vllm_library, LIBRARIES)):
        layer = _BaselineLayer(model, x, gates, ids)
        calls["marlin"] = layer.marlin()
        if baselines.on_hopper() and baselines.module("humming.layer"):
            calls["humming"] = layer.humming()
    expected = partial(reference, x, weights, gates, ids)
    return Trial(
        calls, expected, TOLERANCE, *work(model, packed, x, ids), frozenset(calls) - {OURS}
    )


def dense_trial(
    m: int, n: int, k: int | None = None, activations: torch.dtype | None = None
) -> Trial:
    k = k or n
    weight, x = random_weight("int4", n, k), torch.randn(m, k, dtype=_BF16, device="cuda")
    packed = cutegen.pack_weight(weight)
    return Trial(
        {OURS: partial(cutegen.marlin_gemm, x, packed, activation_dtype=activations)},
        lambda: x.double() @ weight.dequantize().double().T,
        TOLERANCE if activations is None else 4e-2,  # the reference does not quantize x
        2 * m * n * k,
        packed.nbytes + 2 * m * (n + k),
    )


def cases() -> Cases:
    """Only the `moe` cases have baselines."""
    found: Cases = {}
    for family, format in (("moe", "int4"), ("moe-mxfp4", "mxfp4"), ("moe-nvfp4", "nvfp4")):
        for name, model in MODELS.items():
            found |= {f"{family}/{name}-t{t}": partial(trial, model, t, format) for t in TOKENS}
    for suffix, kind in (("", None), ("-int8", torch.int8), ("-fp8", torch.float8_e4m3fn)):
        for m in (1, 16, 128, 4096):
            found[f"dense-int4{suffix}/m{m}-n8192-k8192"] = partial(
                dense_trial, m, 8192, 8192, kind
            )
    return found
