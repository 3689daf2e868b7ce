"""Models with latent attention, from vLLM's loaders, against transformers in fp32."""

import random

import pytest
import torch
from engine_cases import LATENT_CASES
from latent_model import errors

from cutegen.generator import plan
from cutegen.vllm import _latent, _latent_plans, _served


@pytest.mark.parametrize("name", LATENT_CASES)
def test_a_model_matches_its_reference_on_the_listed_kernels(name, load_case, launched):
    case, (loaded, reference) = LATENT_CASES[name], load_case(name)
    assert {part: len(loaded.served(part)) for part in case.served} == case.served, loaded.report
    found = errors(loaded, reference)
    # FP8 changes a few of an indexer's choices. Ignoring them all gives 0.25 and 0.37.
    assert found.quantile(0.9) < 0.1 and found.quantile(0.99) < 0.2
    assert launched <= loaded.preloaded


def test_a_context_in_several_chunks_gives_the_same_result(load_case, monkeypatch):
    loaded, reference = load_case("deepseek_v3-fp8", block_size=48)
    whole = errors(loaded, reference)
    sizing = "determine_chunked_prefill_workspace_size"
    monkeypatch.setattr(_latent.CutegenLatentBuilder, sizing, staticmethod(lambda config: 96))
    chunked = errors(loaded, reference, layout="BLNHC")
    assert [len(batch.context_slots) for batch in loaded.batches] == [0, 3, 5, 0, 0, 0]
    assert [batch.longest_absorbed for batch in loaded.batches] == [3, 9, 1, 1, 4, 70]
    assert chunked.mean() < 1.1 * whole.mean() and chunked.max() < 1.5 * whole.max()


def test_an_fp8_cache_takes_the_layers_scale(load_case):
    loaded, reference = load_case("deepseek_v3-fp8-fp8_cache")
    for layer in loaded.attention:
        layer._k_scale.fill_(0.03)
    assert errors(loaded, reference).max() < 0.125
    codes = layer.kv_cache[loaded.table[2, 0], :, :512].view(torch.float8_e4m3fn)
    assert codes.float().std().item() == pytest.approx(1 / 0.03, rel=0.1)


def test_batch_invariance_keeps_every_query_in_the_absorbed_form(load_case, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    loaded, _ = load_case("deepseek_v3-fp8")
    loaded.allocate_caches(2)
    with loaded.step([1, 300]):
        assert loaded.batches[0].num_decode_tokens == 301
    assert not any(name.startswith("attention") for name in loaded.preloaded)


def test_the_absorbed_weight_and_the_router_stay_with_vllm(load_case):
    loaded, _ = load_case("deepseek_v3-fp8")
    assert {x.layer.rpartition(".")[2]: x.detail for x in loaded.report if not x.served} == {
        "kv_b_proj": "latent attention reads its weight directly",
        "gate": "it is not quantized",
    }
    assert {x.detail for x in loaded.report if x.part == "attention"} == {"latent, bfloat16 cache"}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"attention_backend": "TRITON_MLA"}, "ask for the back end TRITON_MLA"),
        ({"attention_config": {"mla_prefill_backend": "FLASH_ATTN"}}, "back end FLASH_ATTN"),
        ({"attention_config": {"use_prefill_query_quantization": True}}, "prefill in FP8"),
        ({"hf_overrides": {"kv_lora_rank": 384}, "load_format": "dummy"}, "head_size"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cutegen_cannot_honor_stays_with_vllm(options, reason, load_case):
    loaded, _ = load_case("deepseek_v3-fp8", **options)
    (given,) = loaded.reasons("attention")
    assert reason in given and not loaded.served("attention") and loaded.served("moe")
    for layer in loaded.attention:
        assert "CUTEGEN" not in layer.attn_backend.get_name() + layer.prefill_backend.get_name()


@pytest.mark.parametrize("heads", [4, 16, 128])
def test_no_batch_needs_a_kernel_that_was_not_listed(heads, load_case):
    layer = load_case("deepseek_v3-fp8")[0].attention[0]
    layer.num_heads = heads
    served = _latent_plans.ServedLatent(layer, torch.bfloat16, "auto")
    limits = _served.Limits(tokens=8192, requests=256, length=32768)
    needs, rng = served.needs(limits), random.Random(0)
    for _ in range(100):
        requests = round(limits.requests ** rng.random())
        longest = round((limits.tokens - requests + 1) ** rng.random())
        tokens = rng.randint(longest + requests - 1, min(longest * requests, limits.tokens))
        call = plan(served.absorb, requests, tokens, longest, limits.length)
        if longest > 128:
            call = plan(served.expand, requests, tokens, round(65536 ** rng.random()) - 1)
        assert set(call.kernels) <= set(needs.kernels)
        assert call.workspace_bytes <= needs.unprofiled_bytes
