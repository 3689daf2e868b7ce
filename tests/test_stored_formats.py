"""Layouts of experts and of integers, other spellings of settings, and calibrated scales."""

import json

import pytest
import torch
import writers
from test_quantization_settings import assert_right
from writers import AWQ, E4M3, EXPERTS, FP8, GPTQ, MODELOPT, SIZE, compressed, group, one_layer

import cutegen
from cutegen import CheckpointError, QuantizedWeight, nn
from cutegen.cli.options import Request
from cutegen.model import architecture, layers
from cutegen.model.config import Config

PROJECTIONS = "gate_proj", "up_proj", "down_proj"
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}
TOKENS = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def expert_values(folder, path, name="experts", **options):
    matrices = nn.Checkpoint(folder.write(path), **options)._expert_matrices(name)
    return [matrix.weight.dequantize() for matrix in matrices[:3]]


@pytest.mark.parametrize(
    ("settings", "writer"),
    [
        (GPTQ | {"quant_method": "gptq_marlin"}, lambda: writers.gptq(8)),
        (AWQ | {"quant_method": "awq_marlin", "version": "GEMM"}, writers.awq),
        (MODELOPT | {"quant_method": "modelopt_fp4"}, lambda: writers.nvfp4(True)),
        (compressed(group("Linear"), quant_method="compressed_tensors"), lambda: writers.packed(8)),
        (FP8 | {"quant_method": "deepseek_v4_fp8"}, writers.fp8),
        (AUTO_ROUND | {"packing_format": "auto_round"}, lambda: writers.gptq(offset=0)),
        (AUTO_ROUND | {"packing_format": "auto_round:gptqmodel"}, lambda: writers.gptq(offset=0)),
        (
            AUTO_ROUND
            | {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"},
            writers.gptq,
        ),
    ],
)
def test_other_spellings_of_a_format(settings, writer, tmp_path):
    assert_right(one_layer(settings, writer()), tmp_path)


def test_auto_round_takes_a_layers_name_ahead_of_a_pattern(tmp_path):
    extra = {".*ye.*": {"bits": 8}, "layer": {"group_size": 32}, "o_pr.*": {"group_size": 32}}
    settings = AUTO_ROUND | {"group_size": 64, "extra_config": extra}
    assert_right(one_layer(settings, writers.gptq()).put("a.o_proj", writers.gptq()), tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"packing_format": "auto_round:fake"}, "packing_format"),
        ({"bits": 3}, "bits"),
        ({"data_type": "fp"}, "data_type"),
        ({"rotation_config": {"block_size": 32}}, "rotation_config"),
        ({"extra_config": {"a": {"super_bits": 6}}}, r"extra_config\.a\.super_bits"),
        ({"extra_config": {"layer": {"bits": 16}}}, "extra_config .* keeps it in floats"),
    ],
)
def test_auto_round_names_what_it_cannot_honour(changes, named, tmp_path):
    one_layer(AUTO_ROUND | changes, writers.gptq()).write(tmp_path)
    with pytest.raises(CheckpointError, match=f"quantization_config.{named}"):
        nn.Checkpoint(tmp_path).weight("layer")


def test_block_scales_as_exponent_bytes_need_no_key(tmp_path):
    folder = one_layer(FP8, writers.fp8())
    folder.tensors["layer.weight_scale_inv"] = (
        folder.tensors["layer.weight_scale_inv"].log2() + 127
    ).byte()
    assert_right(folder, tmp_path)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_integers_with_a_byte_for_each_code(bits, symmetric, tmp_path):
    top = 1 << (bits - 1)
    codes, scales = torch.randint(-top, top, (8, 70), dtype=torch.int8), torch.rand(8, 3)
    zeros = torch.randint(-top, top, (8, 3), dtype=torch.int8) * (not symmetric)
    groups = torch.arange(70) // 32
    values = (codes.float() - zeros[:, groups]) * scales[:, groups]
    parts = {"weight": codes, "weight_scale": scales, "weight_zero_point": zeros}
    settings = compressed(
        group("Linear", num_bits=bits, symmetric=symmetric), format="int-quantized"
    )
    assert_right(folder := one_layer(settings, (parts, values)), tmp_path)
    if bits == 4:
        codes[0, 0] = 8
        with pytest.raises(CheckpointError, match=r"layer\.weight holds 8"):
            nn.Checkpoint(folder.write(tmp_path)).weight("layer")


@pytest.mark.parametrize(
    ("inputs", "weights", "dtype"),
    [
        (TOKENS, {}, torch.int8),
        (TOKENS | {"type": "float"}, {}, E4M3),
        (TOKENS | {"symmetric": False}, {}, None),
        (TOKENS | {"strategy": "group", "group_size": 32}, {}, None),
        (TOKENS | {"num_bits": 4}, {}, None),
        (TOKENS, {"actorder": "group"}, None),
    ],
)
def test_w4a8_layers_take_the_kernels_that_their_config_lists(
    inputs, weights, dtype, dry, tmp_path
):
    writer = lambda: writers.packed(ordered=bool(weights))  # noqa: E731
    folder = writers.quantized("packed")
    for name in list(folder.values):
        folder.drop(f"{name}.").put(name, writer())
    own = group("Linear", symmetric=False, **weights) | {"input_activations": inputs}
    folder.config["quantization_config"] = compressed(own)
    checkpoint = nn.Checkpoint(folder.write(tmp_path))
    linear, experts = checkpoint.linear(writers.Q_PROJ), checkpoint.experts(EXPERTS)
    loaded = nn.from_pretrained(tmp_path, device="cpu").get_submodule(EXPERTS)
    assert [x.activation_dtype for x in (linear, experts, loaded)] == [dtype] * 3
    for tokens in (1, 40, 3000):
        linear(x := torch.zeros(tokens, SIZE).bfloat16())
        experts(x, torch.zeros(tokens, 2), torch.zeros(tokens, 2).int())
    assert set(dry) <= set(Request(model=tmp_path).select())


def test_experts_with_their_number_last(tmp_path):
    folder = writers.Folder({"quantization_config": MODELOPT})
    names = [[f"experts.{x}.{expert}" for expert in range(3)] for x in PROJECTIONS]
    for name in (name for each in names for name in each):
        folder.put(name, writers.nvfp4(True))
    expected = [torch.stack([folder.values[name] for name in each]) for each in names]
    torch.testing.assert_close(expert_values(folder, tmp_path), expected)
    assert nn.Checkpoint(tmp_path).is_quantized("experts")
    folder.put("experts.0.up_proj", writers.nvfp4(True))
    with pytest.raises(CheckpointError, match=r"stores experts\.0\.up_proj"):
        expert_values(folder, tmp_path)


def fp8_stacks(hidden, inner, inputs_first, rows=128, columns=128, suffix="scale_inv"):
    """Return the tensors of two FP8 experts, and the values of their gate, up and down weights."""
    tensors, values = {}, []
    for name, n, k in (("gate_up_proj", 2 * inner, hidden), ("down_proj", hidden, inner)):
        codes = torch.randn(2, n, k).to(E4M3)
        scales = torch.rand(2, -(-n // rows), -(-k // columns))
        wide = scales.repeat_interleave(rows, 1).repeat_interleave(columns, 2)
        values.append(codes.float() * wide[:, :n, :k])
        for key, tensor in ((name, codes), (f"{name}_{suffix}", scales)):
            tensors[f"experts.{key}"] = tensor.mT if inputs_first else tensor
    return tensors, [*values[0].chunk(2, 1), values[1]]


@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize(("hidden", "inner"), [(256, 128), (128, 128), (128, 256), (256, 192)])
def test_stacks_show_which_way_they_lie_even_if_one_is_square(
    hidden, inner, inputs_first, tmp_path
):
    tensors, expected = fp8_stacks(hidden, inner, inputs_first)
    folder = writers.Folder({"quantization_config": FP8}, tensors)
    torch.testing.assert_close(expert_values(folder, tmp_path), expected)
    assert ("fp8-block" in repr(nn.Checkpoint(tmp_path).experts("experts"))) == (inner != 192)


@pytest.mark.parametrize(("split", "dims"), [("inner", (1, 1, 2)), ("experts", (0, 0, 0))])
@pytest.mark.parametrize("inputs_first", [False, True])
def test_a_ranks_part_of_stacks(split, dims, inputs_first, tmp_path):
    tensors, _ = fp8_stacks(128, 256, inputs_first)
    writers.Folder({"quantization_config": FP8}, tensors).write(tmp_path)
    oriented = {name: x.mT if inputs_first else x for name, x in tensors.items()}
    both, down = (
        QuantizedWeight.from_fp8(oriented[f"experts.{x}"], oriented[f"experts.{x}_scale_inv"])
        for x in ("gate_up_proj", "down_proj")
    )
    whole = both.shard(1, 0, 256), both.shard(1, 256, 512), down
    halves = [
        x.shard(dim, x.shape[dim] // 2, x.shape[dim]) for x, dim in zip(whole, dims, strict=True)
    ]
    expected = nn.Experts(cutegen.pack_experts(*halves, activation_dtype=E4M3)).state_dict()
    shard = nn.Checkpoint(tmp_path).experts("experts", split=split, rank=1, world_size=2)
    torch.testing.assert_close({key: shard.state_dict()[key] for key in expected}, expected)


def test_fbgemms_stacks_have_their_two_scales_turned_differently(tmp_path):
    tensors, expected = fp8_stacks(SIZE, SIZE, True, rows=1, suffix="scale")
    tensors["experts.down_proj_scale"] = tensors["experts.down_proj_scale"].mT
    settings = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    folder = writers.Folder({"quantization_config": settings}, tensors)
    torch.testing.assert_close(expert_values(folder, tmp_path), expected)


@pytest.mark.parametrize("inputs_first", [False, True])
def test_stacks_in_floats_are_quantized_on_request(inputs_first, tmp_path):
    _, (gate, up, down) = fp8_stacks(256, 128, False)
    stacks = {"experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}
    folder = writers.Folder({}, {k: x.mT if inputs_first else x for k, x in stacks.items()})
    expected = [cutegen.quantize_weight(x, "int8").dequantize() for x in (gate, up, down)]
    torch.testing.assert_close(expert_values(folder, tmp_path, format="int8"), expected)


@pytest.mark.parametrize("layout", ["numbered", "stacked", "inputs_first"])
def test_experts_in_floats_beside_quantized_layers(layout, tmp_path):
    folder = writers.quantized("modelopt").drop(EXPERTS)
    gate, up, down = torch.randn(3, writers.EXPERT_COUNT, SIZE, SIZE).bfloat16()
    stacks = {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}
    if layout == "numbered":
        for name, stack in zip(PROJECTIONS, (gate, up, down), strict=True):
            folder.tensors |= {f"{EXPERTS}.{e}.{name}.weight": x for e, x in enumerate(stack)}
    else:
        for name, stack in stacks.items():
            folder.tensors[f"{EXPERTS}.{name}"] = stack if layout == "stacked" else stack.mT
    model = nn.from_pretrained(folder.write(tmp_path), device="cpu")
    for layer in (model.get_submodule(EXPERTS), nn.Checkpoint(tmp_path).experts(EXPERTS)):
        torch.testing.assert_close([layer.up_values, layer.down_values], list(stacks.values()))
    assert isinstance(model.get_submodule(writers.Q_PROJ), nn.MarlinLinear)
    extra = f"{EXPERTS}.1.up_proj.bias" if layout == "numbered" else f"{EXPERTS}.down_proj_bias"
    folder.tensors[extra] = torch.rand(SIZE)
    with pytest.raises(CheckpointError, match=extra):
        nn.from_pretrained(folder.write(tmp_path), device="cpu")


def with_scales(path, scales, **settings):
    folder = one_layer(compressed(group("Linear"), **settings), writers.packed(8), "attn.k_proj")
    folder.tensors |= {f"attn.{name}": torch.tensor(x) for name, x in scales.items()}
    return nn.Checkpoint(folder.write(path))


@pytest.mark.parametrize(
    ("stored", "k", "v"),
    [
        ({"k_scale": 0.5, "v_scale": [2.0], "k_zero_point": 0}, [0.5], [2.0]),
        ({"k_scale": [[[0.5]], [[4.0]]], "v_scale": [[[1.0]], [[2.0]]]}, [0.5, 4.0], [1.0, 2.0]),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 2.0}, [0.5], [2.0]),
        ({"kv_scale": 0.25}, [0.25], [0.25]),
    ],
)
def test_kv_scales_are_keywords_that_the_ops_take(stored, k, v, dry, tmp_path):
    scales = with_scales(tmp_path, stored).kv_scales("attn")
    assert {name: x.tolist() for name, x in scales.items()} == {"k_scale": k, "v_scale": v}
    new, caches = torch.zeros(2, 1, 2, 64).bfloat16(), torch.zeros(2, 1, 16, 2, 64).to(E4M3)
    cutegen.append_kv(*new, *caches, torch.zeros(1).int(), **scales)
    cutegen.paged_attention(
        new[:1], *caches, torch.zeros(1, 1).int(), torch.ones(1).int(), **scales
    )
    assert {spec.op for spec in dry} == {"append_kv", "decode"}


_BOTH = {"k_scale": 0.5, "v_scale": 2.0}
_R3 = [{"targets": ["attn"], "location": x} for x in ("q_attn", "k_cache")]


@pytest.mark.parametrize(
    ("stored", "settings", "message"),
    [
        ({"k_scale": 0.5}, {}, r"no tensor attn\.v_scale"),
        (_BOTH | {"kv_scale": 1.0}, {}, "twice"),
        (_BOTH | {"v_scale": 0.0}, {}, "v_scale is .* positive"),
        (_BOTH | {"k_proj.k_bias": 0.1}, {}, "k_bias is not zero"),
        (_BOTH, {"kv_cache_scheme": {"num_bits": 8, "type": "int"}}, "kv_cache_scheme"),
        (_BOTH, {"kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo"),
        (
            _BOTH,
            {"transform_config": {"config_groups": {"R3": {"type": "hadamard", "apply": _R3}}}},
            "rotated keys",
        ),
    ],
)
def test_kv_scales_that_would_mislead_are_refused(stored, settings, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        with_scales(tmp_path, stored, **settings).kv_scales("attn")


def test_input_scales_always_multiply(tmp_path):
    for part, expected in (("input_scale", 4.0), ("input_global_scale", 0.25)):
        checkpoint = with_scales(tmp_path, {f"k_proj.{part}": 4.0})
        assert checkpoint.input_scale("attn.k_proj").tolist() == [expected]
    assert checkpoint.kv_scales("attn") == {}
    with pytest.raises(CheckpointError, match="no tensor under other"):
        checkpoint.input_scale("other")
    with pytest.raises(CheckpointError, match="input_zero_point is not zero"):
        with_scales(
            tmp_path, {"k_proj.input_scale": 1.0, "k_proj.input_zero_point": 3}
        ).input_scale("attn.k_proj")


def surveyed(path, tp=1, **config):
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "quantization_config": GPTQ}
    (path / "config.json").write_text(json.dumps(sizes | config))
    return architecture.survey(Config.read(path), architecture.Deployment(tp=tp))


def test_block_configs_size_each_layer(tmp_path):
    blocks = [
        {"attention": {"n_heads_in_group": 8}, "ffn": {"ffn_mult": 2.625, "sparsify": None}},
        {"attention": {"n_heads_in_group": None, "no_op": True}, "ffn": {"ffn_mult": 0.5}},
        {"attention": {"n_heads_in_group": 4}, "ffn": {"replace_with_linear": True}},
        {"attention": {"no_op": True}, "ffn": {"intermediate_size": 640}},
    ]
    found = surveyed(tmp_path, 2, block_configs=blocks, intermediate_size=None)
    assert found.uncovered == []
    assert {x.kv_heads for x in found.layers if isinstance(x, layers.Attention)} == {1, 2}
    weights = [x.weight for x in found.layers if isinstance(x, layers.Linear)]
    assert {x.k for x in weights if x.n == 1024} == {1792 // 2, 512 // 2, 640 // 2, 1024 // 2, 1024}
    blocks[0]["attention"]["window_length"] = 64
    unknown = "the unknown setting block_configs.attention.window_length"
    assert surveyed(tmp_path, block_configs=blocks).uncovered == [unknown]
    blocks[2]["attention"]["n_heads_in_group"] = 3
    with pytest.raises(CheckpointError, match=r"block_configs\[2\]\.attention\.n_heads_in_group"):
        surveyed(tmp_path, block_configs=blocks)


def test_fp4_experts_and_attention_residuals_are_known(tmp_path):
    moe = {"n_routed_experts": 4, "moe_intermediate_size": 256, "quantization_config": FP8}
    found = surveyed(tmp_path, expert_dtype="fp4", attn_res_block_size=12, **moe)
    assert found.uncovered == ["attention residuals"]
    experts = {x.up.scheme.code: x for x in found.layers if isinstance(x, layers.Experts)}
    assert experts["mxfp4"].activation_dtype is not None
    assert {x.weight.scheme.code for x in found.layers if isinstance(x, layers.Linear)} == {"fp8"}
