"""Every stored tensor is used, is harmless, or is refused by name, and none may be missing."""

import itertools

import pytest
import torch
import writers
from test_quantization_settings import assert_right
from writers import EXPERTS, FP8, GPTQ, LAYER, Q_PROJ, SIZE, compressed, group, one_layer

from cutegen import CheckpointError, nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def load(folder, path, **options):
    return nn.from_pretrained(folder.write(path), device="cpu", **options)


@pytest.mark.parametrize("part", ["weight_scale", "weight_scale_inv", "scale", "qscale_weight"])
@pytest.mark.parametrize("as_exponents", [False, True])
def test_fp8_scales_by_each_name_and_as_exponent_bytes(part, as_exponents, tmp_path):
    folder = one_layer(FP8 | {"scale_fmt": "ue8m0"}, writers.fp8(part))
    if as_exponents:
        folder.tensors[f"layer.{part}"] = (folder.tensors[f"layer.{part}"].log2() + 127).byte()
    assert_right(folder, tmp_path)


@pytest.mark.parametrize("zeros", [None, 5])
def test_real_zero_points_count_although_sym_is_true(zeros, tmp_path):
    assert_right(one_layer(GPTQ, writers.gptq(zeros)), tmp_path)


@pytest.mark.parametrize("word", [0, -1, 0x77777777, 0x88888888 - 2**32, 0x12345678])
def test_zero_points_that_only_fill_their_place_do_not(word, tmp_path):
    folder = one_layer(GPTQ, writers.gptq(8))
    folder.tensors["layer.qzeros"].fill_(word)
    assert_right(folder, tmp_path)


def test_one_expert_may_have_real_zero_points_under_sym(tmp_path):
    folder = writers.quantized("gptq_v2").put(f"{EXPERTS}.1.up_proj", writers.gptq(offset=0))
    symmetric = nn.Checkpoint(folder.write(tmp_path)).experts(EXPERTS)
    folder.config["quantization_config"]["sym"] = False
    expected = nn.Checkpoint(folder.write(tmp_path)).experts(EXPERTS)
    torch.testing.assert_close(symmetric.state_dict(), expected.state_dict())
    assert "zint" in str(symmetric._weight("up_")._parts.header.packing)


@pytest.mark.parametrize(
    ("format", "part", "tensor"),
    [
        ("modelopt", "pre_quant_scale", torch.rand(SIZE)),
        ("modelopt", "weight_global_scale", torch.rand(1)),
        ("fp8_blocks", "weight_scale", torch.rand(1, 1)),
        ("fp8_blocks", "input_scale", torch.rand(SIZE)),
        ("fp8_channels", "weight_zero_point", torch.ones(SIZE, 1)),
        ("awq", "g_idx", torch.zeros(SIZE).int()),
        ("gptq", "lora_A.weight", torch.rand(4, SIZE)),
        ("gptq", "bias", torch.rand(SIZE).to(writers.E4M3)),
        ("gptq", "bias", torch.rand(2 * SIZE)),
    ],
)
def test_a_layers_unused_or_unusable_tensor_is_named(format, part, tensor, tmp_path):
    settings, writer = writers.FORMATS[format]
    folder = one_layer(settings, writer())
    folder.tensors[f"layer.{part}"] = tensor
    with pytest.raises(CheckpointError, match=f"layer.*{part}"):
        nn.Checkpoint(folder.write(tmp_path)).linear("layer")


def test_zero_points_in_a_symmetric_group_must_be_centred(tmp_path):
    folder = one_layer(compressed(group("Linear")), writers.packed(8))
    folder.tensors["layer.weight_zero_point"] = torch.zeros(SIZE, 4, dtype=torch.int8)
    assert_right(folder, tmp_path)
    folder.tensors["layer.weight_zero_point"][0] = 1
    with pytest.raises(CheckpointError, match="weight_zero_point is off center"):
        nn.Checkpoint(folder.write(tmp_path)).weight("layer")


@pytest.mark.parametrize("name", [f"{Q_PROJ}.weight", "model.norm.weight", "lm_head.weight"])
@pytest.mark.parametrize("dtype", [writers.E4M3, torch.int8])
@pytest.mark.parametrize("format", [None, "int8"])
def test_codes_without_scales_never_become_values(name, dtype, format, tmp_path):
    folder = writers.in_floats("llama")
    folder.tensors[name] = folder.tensors[name].to(dtype)
    with pytest.raises(CheckpointError, match=name.removesuffix(".weight")):
        load(folder, tmp_path, format=format)


def test_harmless_tensors_change_nothing(tmp_path):
    folder = writers.quantized("fp8_blocks")
    expected = load(folder, tmp_path).state_dict()
    folder.config["num_nextn_predict_layers"] = 1
    attention = f"{LAYER}.self_attn"
    for name in (
        f"{Q_PROJ}.input_scale", f"{EXPERTS}.0.up_proj.activation_scale", f"{attention}.v_scale",
        f"{attention}.k_proj.k_scale", f"{attention}.rotary_emb.inv_freq", "mtp.fc.weight",
        "model.visual.blocks.0.attn.qkv.weight", "model.layers.1.eh_proj.weight",
    ):  # fmt: skip
        folder.tensors[name] = torch.rand(1)
    for name in (f"{Q_PROJ}.pre_quant_scale", f"{LAYER}.mlp.act.scales"):
        folder.tensors[name] = torch.ones(SIZE)
    torch.testing.assert_close(load(folder, tmp_path).state_dict(), expected)


@pytest.mark.parametrize(
    "name",
    [
        f"{LAYER}.mlp.act_fn.scales",
        f"{LAYER}.self_attn.k_proj.bias",
        f"{LAYER}.self_attn.q_norm.weight",
        "model.layers.1.input_layernorm.weight",
    ],
)
def test_a_tensor_with_no_place_in_the_model_is_named(name, tmp_path):
    folder = writers.in_floats("llama")
    folder.tensors[name] = torch.rand(SIZE)
    with pytest.raises(CheckpointError, match=f"stores {name}, which"):
        load(folder, tmp_path)


def test_a_quantized_layer_has_a_bias_just_if_the_models_does(tmp_path):
    for attention_bias, bias, message in [
        (True, None, "no bias for"),
        (False, torch.rand(SIZE), "a bias for"),
        (False, torch.zeros(SIZE), None),
    ]:
        folder = writers.in_floats("llama", attention_bias=attention_bias).drop(Q_PROJ)
        folder.put(Q_PROJ, writers.gptq(8)).config["quantization_config"] = GPTQ
        folder.tensors |= {} if bias is None else {f"{Q_PROJ}.bias": bias}
        if message is None:
            assert not load(folder, tmp_path).get_submodule(Q_PROJ).bias.any()
            continue
        with pytest.raises(CheckpointError, match=f"{message} {Q_PROJ}"):
            load(folder, tmp_path)


def test_a_stored_output_layer_wins_over_a_tied_config(tmp_path):
    folder = writers.in_floats("llama", tie_word_embeddings=True)
    model = load(folder, tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    folder.tensors["lm_head.weight"] = torch.randn(SIZE, SIZE).bfloat16()
    model = load(folder, tmp_path)
    model.tie_weights()
    torch.testing.assert_close(model.state_dict(), folder.tensors)


def test_a_quantized_embedding_and_output_layer_keep_their_own_values(tmp_path):
    folder = writers.in_floats("llama", tie_word_embeddings=True)
    folder.put("model.embed_tokens", writers.packed()).put("lm_head", writers.packed(8))
    groups = group("Linear"), group("Embedding", symmetric=False)
    folder.config["quantization_config"] = compressed(*groups)
    model = load(folder, tmp_path)
    assert torch.equal(
        model.model.embed_tokens.weight, folder.values["model.embed_tokens"].bfloat16()
    )
    head = nn.Checkpoint(tmp_path).linear("lm_head")
    torch.testing.assert_close(model.lm_head.state_dict(), head.state_dict())


def test_a_routers_bias_keeps_the_precision_that_transformers_keeps(tmp_path):
    sizes = {"n_routed_experts": 2, "moe_intermediate_size": SIZE, "first_k_dense_replace": 0}
    folder = writers.in_floats("glm4_moe", num_experts_per_tok=1, **sizes)
    name = f"{LAYER}.mlp.gate.e_score_correction_bias"
    folder.tensors[name] = torch.tensor([7.001, 7.002])
    folder.drop(EXPERTS).config["quantization_config"] = FP8
    for expert, projection in itertools.product(range(2), ("gate", "up", "down")):
        folder.put(f"{EXPERTS}.{expert}.{projection}_proj", writers.fp8())
    ours = load(folder, tmp_path)
    assert torch.equal(ours.get_buffer(name), folder.tensors[name])


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        (["1."], rf"no {EXPERTS}\.1\.gate_proj"),
        (["0.gate_proj"], rf"no {EXPERTS}\.0\.gate_proj"),
        (["2."], "experts is 3; the folder stores 2 experts"),
        (["0.gate_proj", "1.gate_proj", "2.gate_proj"], "hidden_act .* needs gates"),
    ],
)
def test_missing_experts_are_refused(dropped, message, tmp_path):
    folder = writers.quantized("awq")
    for prefix in dropped:
        folder.drop(f"{EXPERTS}.{prefix}")
    with pytest.raises(CheckpointError, match=message):
        nn.Checkpoint(folder.write(tmp_path)).experts(EXPERTS)
    with pytest.raises(CheckpointError, match=EXPERTS):
        nn.from_pretrained(tmp_path, device="cpu")


def test_every_rank_sees_a_tensor_that_is_no_experts_projection(tmp_path):
    folder = writers.quantized("awq")
    folder.tensors[f"{EXPERTS}.2.act.scales"] = torch.rand(SIZE)
    with pytest.raises(CheckpointError, match=r"2\.act\.scales"):
        nn.Checkpoint(folder.write(tmp_path)).experts(EXPERTS, split="experts", world_size=3)


def test_a_routers_bias_beside_the_experts_needs_a_router_to_take_it(tmp_path):
    folder = writers.quantized("awq")
    folder.tensors[f"{EXPERTS}.e_score_correction_bias"] = torch.rand(3)
    assert nn.Checkpoint(folder.write(tmp_path)).experts(EXPERTS).num_experts == 3
    with pytest.raises(CheckpointError, match="e_score_correction_bias"):
        load(folder, tmp_path)


def test_another_models_stacks_are_not_taken_for_gpt_oss(tmp_path):
    folder = writers.quantized("gpt_oss")
    folder.config["model_type"] = "other"
    with pytest.raises(CheckpointError, match='model_type is "other"'):
        nn.Checkpoint(folder.write(tmp_path)).experts(EXPERTS, activation="silu")


def test_files_that_are_missing_or_disagree_are_named(tmp_path):
    folder = one_layer(GPTQ, writers.gptq(8))
    first, second = (f"model-0000{x}-of-00002.safetensors" for x in (1, 2))
    index = "model.safetensors.index.json"
    places = {"layer.g_idx": first, "layer.qweight": second, "layer.qzeros": first}

    def whole(path):
        writers.write_tensors(path / "model.safetensors", folder.tensors)

    def listing(more):
        return lambda path: writers.write_json(path / index, {"weight_map": places | more})

    cases = [
        (False, lambda path: (path / first).unlink(), "lacks shard 1 of 2"),
        (False, whole, "twice"),
        (True, whole, "twice"),
        (True, listing({}), r"index lacks layer\.scales"),
        (True, listing({"layer.scales": first}), r"index puts layer\.scales in"),
        (True, lambda path: (path / "adapter_config.json").touch(), "adapter"),
    ]
    for number, (indexed, spoil, message) in enumerate(cases):
        spoil(path := folder.write(tmp_path / str(number), shards=2, index=indexed))
        with pytest.raises(CheckpointError, match=message):
            nn.Checkpoint(path).weight("layer")


def test_a_config_may_name_its_file_of_weights(tmp_path):
    folder = one_layer(GPTQ, writers.gptq(8))
    writers.write_tensors(tmp_path / "tuned.safetensors", folder.tensors)
    folder.config["transformers_weights"] = "tuned.safetensors"
    folder.tensors = one_layer(GPTQ, writers.gptq(8)).tensors
    assert_right(folder, tmp_path)


def test_zero_points_show_a_wrong_number_of_bits(tmp_path):
    parts, values = writers.gptq(8)
    per_channel = {"qweight": parts["qweight"], **{x: parts[x][:1] for x in ("scales", "qzeros")}}
    folder = one_layer(GPTQ | {"bits": 8, "group_size": -1}, (per_channel, values))
    folder.tensors["layer.qzeros"].zero_()
    with pytest.raises(CheckpointError, match=r"qzeros has shape \[1, 16\]; .* for 8 bits"):
        nn.Checkpoint(folder.write(tmp_path)).weight("layer")
    folder.tensors["layer.qweight"] = torch.tensor(0, dtype=torch.int32)
    with pytest.raises(CheckpointError, match=r"qweight has shape \[\]"):
        nn.Checkpoint(folder.write(tmp_path)).weight("layer")
