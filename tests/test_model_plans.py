"""A model's listed kernels include all that the ops' plans give for its layers, on every target."""

import models
import pytest
import torch

import cutegen
from cutegen import generator, nn
from cutegen.archs import ARCHS
from cutegen.cli.options import Request

TOKENS = (*range(1, 18), 40, 64, 100, 200, 300, 1000, 3000, 20000)
PAGE_SIZE = 16


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def listed(folder, arch, **options):
    return {spec.name for spec in Request(arch=arch, model=folder, **options).select()}


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "mixtral"])
def test_linear_and_expert_layers(tmp_path, name):
    models.save_quantized(models.make(name), tmp_path, models.FORMATS[name])
    checkpoint, layer = nn.Checkpoint(tmp_path), "model.layers.0"
    moe = "block_sparse_moe" if name == "mixtral" else "mlp"
    experts = checkpoint.experts(f"{layer}.{moe}.experts").to("meta")
    projections = "" if name == "gpt_oss" else "qko"  # gpt-oss quantizes only its experts
    linears = [checkpoint.linear(f"{layer}.self_attn.{x}_proj").to("meta") for x in projections]

    def forward(tokens):
        gates, ids = meta(tokens, 2, dtype=torch.float32), meta(tokens, 2, dtype=torch.int32)
        experts(meta(tokens, 256), gates, ids)
        for linear in linears:
            linear(meta(tokens, linear.in_features))

    for arch in ARCHS:
        planned = set(generator.plan_range(forward, TOKENS, arch=arch).kernels)
        assert len(planned) > 4
        assert planned - listed(tmp_path, arch) == set()


@pytest.mark.parametrize("cache", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_attention_layers(tmp_path, cache):
    (config := models.make("llama").config).save_pretrained(tmp_path)
    heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    caches = [meta(40, PAGE_SIZE, kv_heads, dim, dtype=cache) for _ in "kv"]
    table, lengths = meta(1, 1250, dtype=torch.int32), meta(1, dtype=torch.int32)

    def forward(tokens):
        q, kv = meta(1, tokens, heads, dim), meta(1, tokens, kv_heads, dim)
        cutegen.attention(q, kv, kv, causal=True)
        cutegen.append_kv(kv, kv, *caches, meta(1, tokens, dtype=torch.int32))
        cutegen.paged_attention(q, *caches, table, lengths)

    kv_dtype = None if cache == torch.bfloat16 else "fp8"
    for arch in ARCHS:
        planned = set(generator.plan_range(forward, TOKENS, arch=arch).kernels)
        assert {kernel.split("_sm")[0] for kernel in planned} == {
            "attention",
            "append_kv",
            "decode",
        }
        assert planned - listed(tmp_path, arch, kv_dtype=kv_dtype, page_size=PAGE_SIZE) == set()
