"""Listing, bundling and explaining the kernels of models with a latent cache."""

import json
import shlex

import pytest
import torch

import cutegen
from cutegen import generator
from cutegen.archs import ARCHS
from cutegen.cli import recorded
from cutegen.cli.options import Request
from cutegen.model import layers

BF16, E4M3, I32 = torch.bfloat16, torch.float8_e4m3fn, torch.int32
DENSE = {"hidden_size": 512, "num_attention_heads": 64, "intermediate_size": 512}
V3 = DENSE | {
    "kv_lora_rank": 512, "q_lora_rank": 256, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}  # fmt: skip
INDEXER = {"index_topk": 512, "index_n_heads": 32, "index_head_dim": 128}
V4 = DENSE | INDEXER | {
    "head_dim": 512, "num_key_value_heads": 1, "q_lora_rank": 256, "o_lora_rank": 128,
    "o_groups": 8, "sliding_window": 128, "compress_ratios": [0, 4, 128],
}  # fmt: skip
TOKENS = (1, 2, 3, 5, 8, 40, 3000)


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_listed(folder, forward, ops, **options):
    for arch in ARCHS:
        planned = set(generator.plan_range(forward, TOKENS, arch=arch).kernels)
        assert {kernel.split("_sm")[0] for kernel in planned} == ops
        assert planned <= {x.name for x in Request(arch=arch, model=folder, **options).select()}


@pytest.mark.parametrize(
    ("config", "options", "dim", "cache"),
    [
        (V3, {"tp": 8}, 576, meta(9, 64, 576)),
        (V3, {"tp": 4, "cache_format": "deepseek_v32"}, 576, meta(9, 64, 656, dtype=torch.uint8)),
        (V3 | {"kv_lora_rank": 256}, {"kv_dtype": "fp8"}, 320, meta(9, 16, 320, dtype=E4M3)),
        (V4, {"tp": 8, "cache_format": "deepseek_v4"}, 512, meta(9, 64, 584, dtype=torch.uint8)),
        (V4, {"tp": 2, "cache_format": "deepseek_v41"}, 512, meta(9, 32, 528, dtype=torch.uint8)),
    ],
)  # fmt: skip
def test_latent_attention_takes_only_listed_kernels(tmp_path, config, options, dim, cache):
    packed = {"cache_format": options.get("cache_format")}
    shared = packed | {"scale": 0.1, "v_dim": 256 if dim == 320 else 512}

    def forward(tokens):
        q, slots = meta(tokens, 64 // options.get("tp", 1), dim), meta(tokens, dtype=I32)
        cutegen.append_latent(meta(tokens, dim), None, cache, slots, **packed)
        cutegen.gather_latent(cache, slots, **packed)
        cutegen.latent_attention(q[None], cache, meta(1, 99, dtype=I32), slots[:1], **shared)
        cutegen.sparse_attention(q, cache, meta(tokens, 512, dtype=I32), **shared)

    ops = {"append_latent", "gather_latent", "latent_attention"}
    assert_listed(saved(tmp_path, config), forward, ops, **options)


def test_every_rank_takes_the_whole_indexer(tmp_path):
    cache = meta(9, 64, 132, dtype=torch.uint8)

    def forward(tokens):
        ends, table = meta(tokens, dtype=I32), meta(tokens, 99, dtype=I32)
        cutegen.append_index_keys(meta(tokens, 128), cache, ends)
        q, scales = cutegen.quantize_fp8(meta(tokens, 32, 128), power_of_two=True)
        inputs = q, scales[..., 0], cache, ends, 512
        cutegen.index_topk(*inputs, page_table=table)
        cutegen.index_topk(*inputs, page_table=table[:1], cu_seqlens_q=meta(2, dtype=I32))

    ops = {"append_index_keys", "quantize_fp8", "index_logits", "topk_indices"}
    assert_listed(saved(tmp_path, V3 | INDEXER), forward, ops, tp=8)


def test_deepseek_v4_on_four_ranks(tmp_path):
    survey = Request(model=saved(tmp_path, V4), tp=4, format="int4").survey
    assert survey.uncovered == ["key compressors"]
    others = [(x.kind, x.heads) for x in survey.layers if hasattr(x, "heads")]
    assert others == [("latent", 16), ("indexer", 32)]
    shapes = {(x.weight.n, x.weight.k) for x in survey.layers if isinstance(x, layers.Linear)}
    assert {(16 * 512, 256), (32 * 128, 256), (128, 8 * 512), (512, 2 * 128)} <= shapes


def test_a_latent_cache_in_int8_is_named(tmp_path):
    uncovered = Request(model=saved(tmp_path, V3), kv_dtype="int8").survey.uncovered
    assert uncovered == ["latent attention on a cache in int8"]


def test_a_bundles_command_keeps_the_cache_format(tmp_path):
    request = Request(model=saved(tmp_path, V4), tp=8, cache_format="deepseek_v4")
    again = recorded.request_of(shlex.split(recorded.command(request, tmp_path)), "sm90")
    assert again.select() == request.select()


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (V3, "fp8_ds_mla", "it must be one of deepseek_v32, "),
        (V3, "deepseek_v4", "keys of 512 columns; the model has bf16 keys of 576"),
        (V3, "deepseek_v32 --dtype fp16", "the model has fp16 keys"),
        (V3, "deepseek_v32 --kv-dtype fp8", "excludes --kv-dtype"),
        (DENSE, "deepseek_v32", "the model has no latent cache"),
    ],
)
def test_a_cache_format_that_does_not_fit_is_refused(cli, tmp_path, config, options, message):
    code, text = cli("list", "--model", saved(tmp_path, config), "--cache-format", *options.split())
    assert code == 1
    assert message in text


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("latent --heads 16 --q-len 4", 0, ["tokens=4", "with half of the columns"]),
        ("latent --latent-dim 320 --fp8 --arch sm120", 0, ["x320", "_sm120_"]),
        ("sparse -m 3 --q-len 2 --cache-format deepseek_v4", 0, ["requests=6 tokens=1", "on v4"]),
        ("indexer --heads 24", 0, ["1.33", "Chosen: index_logits_sm90"]),
        ("latent --latent-dim 192", 1, ["--latent-dim is 192"]),
        ("sparse --cache-format deepseek_v4 --latent-dim 576", 1, ["only --latent-dim 512"]),
        ("sparse --cache-format deepseek_v4 --fp8", 1, ["excludes --fp8"]),
        ("indexer --heads 65", 1, ["--heads of at most 64"]),
    ],
)
def test_explain(cli, line, code, words):
    status, text = cli("explain", *line.split())
    assert (status or 0) == code
    assert [word for word in words if word not in text] == []
