"""From a config to every kernel that its model needs."""

import codecs
import json

import models
import pytest
import torch
import weights
from checkout import ROOT
from hypothesis import given
from hypothesis import strategies as st

import cutegen
from cutegen import CheckpointError, nn
from cutegen.cli.options import Request
from cutegen.emitters import catalog
from cutegen.emitters.marlin.packing import Packing
from cutegen.model import layers
from cutegen.model.schemes import Scheme

QWEN, DEEPSEEK = (
    ROOT / f"examples/configs/{x}.json" for x in ("qwen3-30b-a3b-int4", "deepseek-v3-fp8")
)
TOKENS = (1, 2, 7, 16, 40, 100, 300, 1000, 3000, 20000)


def kernels(path, **options):
    return Request(model=path, **options).select()


def test_deepseek_on_eight_ranks():
    found = Request(model=DEEPSEEK, tp=8).layers()
    shapes = {(x.weight.n, x.weight.k) for x in found if isinstance(x, layers.Linear)}
    attention = {(1536, 7168), (576, 7168), (2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)}
    mlps = {(2304, 7168), (4608, 7168), (7168, 2304), (256, 7168), (512, 7168), (7168, 256)}
    assert shapes == attention | mlps
    (experts,) = (x for x in found if isinstance(x, layers.Experts))
    assert (experts.count, experts.down.n, experts.down.k, experts.blockwise) == (
        256,
        7168,
        256,
        True,
    )
    assert [(x.heads, x.dim, x.dim_v) for x in found if isinstance(x, layers.Attention)] == [
        (16, 192, 128)
    ]


@pytest.mark.parametrize("arch", ["sm86", "sm90", "sm120"])
def test_a_models_kernels_are_few_and_can_be_named(arch):
    for specs in (kernels(QWEN, arch=arch, kv_dtype="fp8"), kernels(DEEPSEEK, arch=arch, tp=8)):
        assert 10 < len(specs) < 80
        assert all(catalog.named(spec.name) == spec for spec in specs[::4])


@given(
    st.sampled_from(["int4g32", "int8g128zint", "fp8g64", "int4channel", "mxfp4", "nvfp4"]),
    st.integers(1, 8),
    st.integers(0, 7),
    st.sampled_from([8, 20, 32, 96, 128, 232]),
    st.booleans(),
)
def test_a_shards_packing_is_the_one_foreseen(name, ranks, rank, width, ordered):
    packing, columns = Packing.parse(name), range(rank % ranks * width, (rank % ranks + 1) * width)
    ordered &= name.startswith("int") and packing.group is not None
    whole = (weights.ordered if ordered else weights.exact)(name, 8, ranks * width, device="cpu")
    parts = cutegen.pack_weight(whole.shard(1, columns.start, columns.stop))._parts
    scheme = Scheme(packing.code, packing.group, bool(packing.zeros), ordered)
    foreseen = layers.Weight.of(scheme, range(8), columns, ranks * width)
    assert parts.header.packing in foreseen.packings()
    assert foreseen.reorders or parts.order is None


@pytest.mark.parametrize(("tp", "split"), [(1, "inner"), (4, "inner"), (2, "experts")])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "mixtral"])
def test_every_rank_takes_only_listed_kernels_at_any_batch_size(dry, tmp_path, name, tp, split):
    model = models.make(name)
    models.save_quantized(model, tmp_path, models.FORMATS[name])
    checkpoint, layer = nn.Checkpoint(tmp_path), "model.layers.0"
    experts = f"{layer}.{'block_sparse_moe' if name == 'mixtral' else 'mlp'}.experts"
    for rank in range(tp):
        own = {"rank": rank, "world_size": tp}
        mix = checkpoint.experts(experts, split=split, **own)
        linears = [
            checkpoint.linear(f"{layer}.self_attn.{x}_proj", split=side, **own)
            for x, side in (("q", "outputs"), ("o", "inputs"))
            if name != "gpt_oss"
        ]
        for tokens in TOKENS:
            routes = torch.zeros(tokens, 2), torch.zeros(tokens, 2).int()
            mix(torch.empty(tokens, 256).bfloat16(), *routes)
            for linear in linears:
                linear(torch.empty(tokens, linear.in_features).bfloat16())
    assert len(set(dry)) > 5
    assert set(dry) <= set(kernels(tmp_path, tp=tp, expert_parallel=split == "experts"))


@pytest.mark.parametrize("cache", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_attention_takes_only_listed_kernels(dry, tmp_path, name, cache):
    nn.register_attention()
    (model := models.make(name, attention="cutegen")).config.save_pretrained(tmp_path)
    for side in (None, "left"):
        model.generate(**models.batch("cpu", side), max_new_tokens=2, do_sample=False)
    dim, window = model.config.head_dim, (23, 0) if name == "gpt_oss" else None
    pool = torch.empty(2, 40, 64, 2, dim, dtype=cache)
    for tokens in TOKENS:
        q, table = torch.empty(1, tokens, 4, dim).bfloat16(), torch.zeros(1, 400).int()
        cutegen.append_kv(*q.split(2, 2), *pool, torch.zeros(1, tokens).int())
        cutegen.paged_attention(q, *pool, table, table[0, :1], window=window)
    assert {spec.op for spec in dry} == {"attention", "decode", "append_kv"}
    kv_dtype = None if cache == torch.bfloat16 else "fp8"
    assert set(dry) <= set(kernels(tmp_path, kv_dtype=kv_dtype, page_size=64))


@pytest.mark.parametrize(
    ("name", "changes", "biased"),
    [("phi", {}, True), ("opt", {"ffn_dim": 384, "attention_bias": False}, True),
     ("llama", {}, False)],
)  # fmt: skip
def test_only_a_key_can_rule_biases_out(dry, tmp_path, name, changes, biased):
    nn.replace_layers(model := models.make(name, **changes), "int4")
    model.config.save_pretrained(tmp_path)
    model(**models.batch("cpu"))
    listed = kernels(tmp_path, format="int4")
    assert set(dry) <= set(listed)
    assert [any("bias" in x.name for x in specs) for specs in (dry, listed)] == [biased] * 2


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def test_configs_as_people_have_them(tmp_path):
    config, path = json.loads(QWEN.read_text()), tmp_path / "config.json"
    outer = {key: config[key] for key in ("quantization_config", "torch_dtype")}
    text = json.dumps(config | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False)
    for content in [
        codecs.BOM_UTF8 + text.encode(),
        text.replace("\n", "\r\n").encode(),
        text.encode("utf-16"),
        json.dumps(outer | {"hidden_size": 8, "text_config": without(config, *outer)}).encode(),
        json.dumps({"text_config": config, "vision_config": {"hidden_size": 8}}).encode(),
        json.dumps(without(config, "torch_dtype", "model_type", "num_experts_per_tok")).encode(),
        json.dumps(config | {"sliding_window": None, "hidden_size": 2048.0}).encode(),
        json.dumps(config | {"sliding_window": 4096, "use_sliding_window": False}).encode(),
    ]:
        path.write_bytes(content)
        assert kernels(path) == kernels(tmp_path) == kernels(QWEN)
    path.write_text(json.dumps(without(config, "head_dim", "num_key_value_heads")))
    assert [(x.kv_heads, x.dim) for x in Request(model=path).layers()[:1]] == [(32, 64)]


GPTQ = models.QUANTIZATION["int4"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "hidden_size is null; it must be a whole number"),
        ({"hidden_size": "2048"}, 'hidden_size is "2048"'),
        ({"num_experts": True}, "num_experts is true"),
        ({"head_dim": 12.5}, r"head_dim is 12\.5"),
        ({"head_dim": float("nan")}, "head_dim is NaN"),
        ({"num_key_value_heads": 5}, "num_key_value_heads is 5"),
        ({"num_attention_heads": 33}, "num_attention_heads is 33; 2 ranks"),
        ({"hidden_act": 3}, "hidden_act is 3; it must be a string"),
        ({"layer_types": "full_attention"}, 'layer_types is "full_attention"; it must be a list'),
        ({"per_layer_config": {"last": {}}}, r"per_layer_config\.last is"),
        ({"torch_dtype": "int8"}, 'torch_dtype is "int8"'),
        ({"text_config": []}, r"text_config is \[\]; it must be an object"),
        ({"text_config": {"hidden_size": 8}}, r"text_config\.num_attention_heads is missing"),
        ({"quantization_config": {}}, r"quantization_config\.quant_method is missing"),
        (
            {"quantization_config": {"quant_method": "bitsandbytes"}},
            r"quantization_config\.quant_m",
        ),
        ({"quantization_config": GPTQ | {"bits": 3}}, r"quantization_config\.bits is 3"),
        ({"quantization_config": GPTQ | {"group_size": 48}}, r"quantization_config\.group_size is"),
        (
            {"quantization_config": GPTQ | {"dynamic": {"(": {}}}},
            r"quantization_config\.dynamic\.\(",
        ),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}},
            r"quantization_config\.weight_block_size is \[64, 64\]",
        ),
    ],
)
def test_a_bad_config_is_named_with_its_key(tmp_path, changes, message):
    (path := tmp_path / "my.json").write_text(json.dumps(json.loads(QWEN.read_text()) | changes))
    with pytest.raises(CheckpointError, match=f"^{path}: {message}"):
        kernels(path, tp=2)


@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": 1,}', b"\xff\xfe\x00", b"[" * 100_000])
def test_a_file_that_is_no_config_is_named(tmp_path, content):
    (path := tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=f"^{path} "):
        kernels(tmp_path)


def test_a_compiled_model_traces_whole_with_a_static_cache(dry):
    nn.register_attention()
    nn.replace_layers(model := models.make("gpt_oss", attention="cutegen"), "mxfp4")
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    options = {"max_new_tokens": 2, "do_sample": False, "cache_implementation": "static"}
    assert model.generate(**models.batch("cpu"), **options).shape == (3, 72)
    assert {spec.op for spec in dry} == {"attention", "marlin_gemm", "moe_align", "moe_sum"}
