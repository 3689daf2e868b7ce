"""What sparse attention adds to `test_plugin_latent`: its routes, its indexer and its refusals."""

import random

import pytest
import torch
from latent_model import errors
from loaded_model import DEVICE

from cutegen.generator import plan
from cutegen.vllm import _latent_plans, _selection, _served
from cutegen.vllm._report import Declined

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}


@pytest.mark.parametrize("forced", [False, True])
def test_a_prefill_is_dense_only_if_the_top_k_holds_all_its_keys(forced, load_case):
    loaded, _ = load_case("glm_moe_dsa-fp8", attention_config={"sparse_mla_force_mqa": forced})
    loaded.allocate_caches(2)
    for counts in ([1, 127], [1, 129], [1, 129], [129, 1]):
        with loaded.step(counts):
            pass
    assert [x.prefill is not None for x in loaded.batches] == [False, not forced, False, False]


def test_the_indexer_chooses_the_references_keys(load_case):
    loaded, reference = load_case("glm_moe_dsa-fp8")
    prompt, chosen = torch.randint(256, (480,), generator=torch.manual_seed(0)), []
    indexer = reference.model.layers[0].self_attn.indexer
    with indexer.register_forward_hook(lambda *call: chosen.extend(call[2][0, 300:].long())):
        reference(prompt[None], use_cache=False)
    loaded.allocate_caches(1, layout="BLNHC")
    loaded.logits([prompt], [[300], [180]])
    slots = (loaded.table[0, :, None] * 64 + torch.arange(64)).flatten()
    ours = loaded.model.model.topk_indices_buffer[:180].cpu()
    shared = [torch.isin(x, slots[y]).sum() for x, y in zip(ours, chosen, strict=True)]
    assert min(shared) >= 240  # of 256; unrelated choices share about 140


def test_a_plain_fp8_cache_takes_the_layers_scale(load_case):
    loaded, reference = load_case("glm_moe_dsa-fp8", kv_cache_dtype="fp8")
    for layer in loaded.attention:
        layer._k_scale.fill_(0.03)
        layer._k_scale_float = 0.03
    assert errors(loaded, reference).quantile(0.9) < 0.11


def test_a_graph_for_drafts_sees_each_steps_counts_of_keys(load_case):
    loaded, _ = load_case("glm_moe_dsa-fp8", speculative_config=NGRAM)
    loaded.allocate_caches(2)
    with loaded.step([4, 4], padding=1):
        captured = loaded.batches[0].keys
    assert captured.ends.tolist()[:8] == [1, 2, 3, 4] * 2 and captured.most is None
    with loaded.step([1, 1]):
        assert captured.ends.tolist()[:2] == [5, 5]
    captured.lengths[:2] = torch.tensor([14, 24], device=DEVICE)
    for group in loaded.groups:
        group.update_draft_decode_metadata(dict.fromkeys(group.layer_names, loaded.batches[0]))
    assert captured.ends.tolist()[:8] == [11, 12, 13, 14, 21, 22, 23, 24]


def test_the_table_has_a_row_for_each_indexer(load_case):
    loaded, _ = load_case("glm_moe_dsa-fp8-packed_cache")
    assert {x.layer: x.detail for x in loaded.report if x.part == "attention"} == {
        "model.layers.0.self_attn": "sparse latent, packed FP8 cache",
        "model.layers.0.self_attn.indexer.k_cache": "indexer, FP8 keys",
        "model.layers.1.self_attn": "sparse latent, packed FP8 cache",
    }


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"attention_config": {"indexer_logits_dtype": "bfloat16"}}, "logits in bfloat16"),
        ({"kv_cache_dtype_skip_layers": ["1"]}, "different dtypes"),
        ({"hf_overrides": {"index_n_heads": 128}, "load_format": "dummy"}, "heads"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_layers_that_share_a_top_k_stay_with_vllm_together(options, reason, load_case, monkeypatch):
    if DEVICE == "cpu":  # vLLM's own back end makes these
        monkeypatch.setattr(torch, "Stream", lambda **_: None)
        monkeypatch.setattr(torch, "Event", lambda: None)
    loaded, _ = load_case("glm_moe_dsa-fp8", **options)
    (given,) = loaded.reasons("attention")
    assert reason in given and not loaded.served("attention") and loaded.served("moe")
    indexer = loaded.attention[0].indexer
    assert indexer.k_cache.get_attn_backend().get_name() == "DEEPSEEK_V32_INDEXER"


def test_other_drafts_and_blackwells_scales_are_declined(load_case, monkeypatch):
    config = load_case("glm_moe_dsa-fp8", speculative_config=NGRAM)[0].config
    config.speculative_config.method = "dflash"
    with pytest.raises(Declined, match="dflash drafts"):
        _selection._check_indexer(config)
    monkeypatch.setattr(_selection, "mqa_logits_use_mx_scales", lambda: True)
    with pytest.raises(Declined, match="scales"):
        _selection._check_indexer(config)


def test_no_batch_needs_a_kernel_that_was_not_listed(load_case):
    loaded, _ = load_case("deepseek_v32-fp8")
    model = loaded.config.model_config.hf_text_config
    served = _latent_plans.ServedSparse(loaded.attention[0], torch.bfloat16, "auto", model)
    limits = _served.Limits(tokens=8192, requests=256, length=16384)
    needs, rng = served.needs(limits), random.Random(0)
    for _ in range(100):
        requests = round(limits.requests ** rng.random())
        longest = round((limits.tokens - requests + 1) ** rng.random() ** 2)
        tokens = rng.randint(longest + requests - 1, min(longest * requests, limits.tokens))
        call = plan(served.absorb, requests, tokens, longest, rng.randint(1, limits.length))
        assert set(call.kernels) <= set(needs.kernels)
        assert call.workspace_bytes <= needs.unprofiled_bytes
