"""Every key of a quantization_config is used, is harmless, or is refused by name."""

import pytest
import torch
import writers
from writers import AWQ, FP8, GPTQ, MODELOPT, compressed, group, one_layer, write_json

from cutegen import CheckpointError, nn

PACKED = compressed(group("Linear"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_right(folder, path):
    checkpoint = nn.Checkpoint(folder.write(path))
    for name, values in folder.values.items():
        torch.testing.assert_close(checkpoint.weight(name).dequantize(), values)


def transform(*locations):
    places = [{"targets": ["Linear"], "location": x, "inverse": False} for x in locations]
    return {"transform_config": {"config_groups": {"R": {"type": "hadamard", "apply": places}}}}


def mixed(**algorithms):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation .* Hadamard"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "format .* contradicts"),
        (GPTQ | {"method": "qqq"}, "method"),
        (GPTQ | {"w_bit": 8}, "w_bit"),
        (GPTQ | {"dynamic": {"+:a": {"rotation": "random"}}}, r"dynamic\.\+:a\.rotation"),
        (AWQ | {"backend": "llm-awq"}, "backend"),
        (AWQ | {"version": "gemv"}, "version"),
        (AWQ | {"desc_act": True}, "desc_act"),
        (FP8 | {"format": "float8_e5m2"}, "format"),
        (FP8 | {"scale_fmt": "ue4m3"}, "scale_fmt"),
        (FP8 | {"weight_scale_semantics": "log"}, "weight_scale_semantics"),
        (FP8 | {"quant_algo": "NVFP4"}, "quant_algo"),
        ({"quant_method": "mxfp4", "swizzled": False}, "swizzled"),
        (MODELOPT | {"pre_quant_scale": True}, "pre_quant_scale"),
        (MODELOPT | {"group_size": 32}, "group_size"),
        (MODELOPT | {"config_groups": {"a": {"weights": {"num_bits": 8}}}}, ".*num_bits"),
        (mixed(a="FP8", b="W4A16_AWQ"), r"quantized_layers\.b\.quant_algo"),
        (PACKED | transform("q_attn"), "transform_config.* inside attention"),
        (PACKED | transform("residual"), r"transform_config.*apply\.location"),
        (PACKED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (PACKED | {"moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config"),
        (PACKED | {"format": "marlin-24"}, "format"),
        (compressed(group("Linear", actorder="rows")), r".*weights\.actorder"),
        (compressed(group("Linear", dynamic=True)), r".*weights\.dynamic"),
        (compressed(group("Linear", type="float", symmetric=False)), r".*weights\.symmetric"),
        (compressed(group("Linear") | {"input_activations": {"shift": 1}}), ".*shift"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(settings, named, tmp_path):
    with pytest.raises(CheckpointError, match=rf"config\.json: quantization_config\.{named}"):
        nn.Checkpoint(one_layer(settings, writers.gptq()).write(tmp_path))


GPTQ_TOOLS = {
    "damp_percent": 0.01, "static_groups": False, "true_sequential": True, "lm_head": False,
    "model_file_base_name": "model", "exllama_config": {"version": 1}, "dataset": "c4",
    "meta": {"quantizer": ["a tool"]}, "pack_dtype": "int32", "adapter": None, "iters": 400,
}  # fmt: skip


@pytest.mark.parametrize(
    ("settings", "writer"),
    [
        (GPTQ | GPTQ_TOOLS, lambda: writers.gptq(8)),
        (AWQ | {"backend": "autoawq", "do_fuse": False, "sym": True}, writers.awq),
        (FP8 | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["lay"]}, writers.fp8),
        (MODELOPT | {"kv_cache_scheme": "FP8", "producer": {"a": 1}}, lambda: writers.nvfp4(True)),
        (PACKED | transform("weight_input", "weight_output"), lambda: writers.packed(8)),
        (PACKED | {"sparsity_config": {"format": "dense"}}, lambda: writers.packed(8)),
        (PACKED | {"transform_config": {}, "version": "0.12"}, lambda: writers.packed(8)),
        (compressed(group("Linear", actorder="weight")), lambda: writers.packed(8)),
    ],
)
def test_harmless_settings_load(settings, writer, tmp_path):
    assert_right(one_layer(settings, writer()), tmp_path)


def test_two_sources_fill_each_others_gaps_and_must_agree(tmp_path):
    folder = one_layer(GPTQ | {"sym": False, "damp_percent": 0.1}, writers.gptq(offset=0))
    own = {"bits": 4, "checkpoint_format": "gptq_v2", "damp_percent": 0.01}
    write_json(tmp_path / "quantize_config.json", own)
    assert_right(folder, tmp_path)
    for changes, message in [
        ({"group_size": 64}, r"disagree: .*group_size is 32, but .*quantize_config.json: group_s"),
        ({"rotation": "hadamard"}, r"quantize_config\.json: rotation"),
    ]:
        write_json(tmp_path / "quantize_config.json", own | changes)
        with pytest.raises(CheckpointError, match=message):
            nn.Checkpoint(tmp_path)


def test_a_nested_config_must_agree_with_the_outer_one(tmp_path):
    folder = one_layer(GPTQ, writers.gptq(8))
    folder.config["text_config"] = {"quantization_config": GPTQ | {"bits": 8}}
    with pytest.raises(CheckpointError, match=r"text_config\.quantization_config\.bits is 8, but"):
        nn.Checkpoint(folder.write(tmp_path))


def test_a_file_of_settings_may_name_another_method(tmp_path):
    folder = one_layer(None, writers.awq())
    write_json(tmp_path / "quantize_config.json", AWQ)
    assert_right(folder, tmp_path)


@pytest.mark.parametrize(
    ("name", "loser", "winner"),
    [
        ("a.down_proj", "re:.*_proj$", "a.down_proj"),
        ("a.down_proj", "Linear", "re:.*_proj$"),
        ("a.down_proj", "re:a.*", "re:.*down"),  # patterns go in alphabetical order
        ("a.down_proj", "re:down_proj", "Linear"),  # and match from the start of the name
        ("model.embed_tokens", "Linear", "Embedding"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_groups_match_as_compressed_tensors_matches_them(name, loser, winner, order, tmp_path):
    groups = [group(loser, group_size=64), group(winner, symmetric=False)][::order]
    assert_right(one_layer(compressed(*groups), writers.packed(), name), tmp_path)


def test_a_target_in_two_groups_belongs_to_the_later(tmp_path):
    settings = compressed(group("Linear", group_size=64), group("Linear"))
    assert_right(one_layer(settings, writers.packed(8)), tmp_path)


@pytest.mark.parametrize(
    ("settings", "writer", "key"),
    [
        (PACKED | {"ignore": ["re:lay"]}, lambda: writers.packed(8), "ignore"),
        (GPTQ | {"dynamic": {"-:lay": {}, "+:layer": {}}}, writers.gptq, "-:lay"),
    ],
)
def test_a_layer_that_is_excluded_but_quantized_is_refused(settings, writer, key, tmp_path):
    with pytest.raises(CheckpointError, match=f"layer is quantized, but .*{key}"):
        nn.Checkpoint(one_layer(settings, writer()).write(tmp_path)).weight("layer")


def test_the_first_dynamic_override_that_matches_decides(tmp_path):
    dynamic = {"ayer": {"bits": 8}, "+:lay": {"q_group_size": 32}, "+:layer": {"bits": 8}}
    assert_right(
        one_layer(GPTQ | {"group_size": 64, "dynamic": dynamic}, writers.gptq(8)), tmp_path
    )


@pytest.mark.parametrize("outer", [{}, FP8], ids=["alone", "over_fp8"])
def test_modelopt_gives_each_layer_its_own_algorithm(outer, tmp_path):
    folder = one_layer(
        outer | mixed(a="FP8", experts="NVFP4"), writers.fp8("weight_scale", ()), "a"
    )
    folder.put("experts.0.up_proj", writers.nvfp4(True))
    assert_right(folder.put("b", writers.fp8()) if outer else folder, tmp_path)


@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.uint8, torch.float32])
def test_fp4_experts_in_an_fp8_model(scale_dtype, tmp_path):
    folder = one_layer(FP8, writers.fp8(), "ffn.shared_experts.w1")
    folder.config["expert_dtype"] = "fp4"
    for projection in ("w1", "w2", "w3"):
        folder.put(f"ffn.experts.0.{projection}", writers.deepseek_fp4(scale_dtype))
    assert_right(folder, tmp_path)
    assert nn.Checkpoint(tmp_path).experts("ffn.experts").activation_dtype == writers.E4M3
    if scale_dtype == torch.float32:
        folder.tensors["ffn.experts.0.w1.scale"] *= 1.5
        with pytest.raises(CheckpointError, match="w1 has scales that are not powers of two"):
            nn.Checkpoint(folder.write(tmp_path)).experts("ffn.experts")


@pytest.mark.parametrize(
    "key", [{"weight_scale_semantics": "inverse"}, {"weight_scale_method": "block"}]
)
def test_gptqmodels_fp8_scales_divide(key, tmp_path):
    folder = one_layer(FP8 | key, writers.fp8())
    folder.tensors["layer.weight_scale_inv"].reciprocal_()
    assert_right(folder, tmp_path)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_ue8m0_reaches_the_layers_that_quantize_activations(scale_fmt, tmp_path):
    folder = writers.quantized("fp8_blocks")
    folder.config["quantization_config"]["scale_fmt"] = scale_fmt
    checkpoint = nn.Checkpoint(folder.write(tmp_path))
    model = nn.from_pretrained(tmp_path, device="cpu")
    layers = [checkpoint.linear(writers.Q_PROJ), checkpoint.experts(writers.EXPERTS)]
    layers += [model.get_submodule(name) for name in (writers.Q_PROJ, writers.EXPERTS)]
    assert [layer.power_of_two for layer in layers] == [scale_fmt == "ue8m0"] * 4
