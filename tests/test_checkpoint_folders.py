"""Loading layers from a folder, by its config."""

import json

import models
import pytest
import stand_ins
import torch
from safetensors.torch import save_file
from test_checkpoints import NAMES
from test_checkpoints import Checkpoint as Sample

import cutegen
from cutegen import CheckpointError, nn


def gptq(**options):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False} | options


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


GROUPS, FP8 = {"strategy": "group", "group_size": 32}, {"type": "float", "num_bits": 8}
CONFIGS = {
    "awq_int4": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
    "compressed_int4_act_order": compressed(**GROUPS, actorder="group"),
    "compressed_int4_ragged_per_channel": compressed(strategy="channel", symmetric=False),
    "compressed_int4_symmetric": compressed(**GROUPS),
    "compressed_int4_zero_points": compressed(**GROUPS, symmetric=False),
    "compressed_int8_per_tensor": compressed(num_bits=8, strategy="tensor"),
    "compressed_int8_zero_points": compressed(**GROUPS, num_bits=8, symmetric=False),
    "fp8_per_channel": compressed(**FP8, strategy="channel"),
    "fp8_per_group": compressed(**FP8, **GROUPS),
    "fp8_per_tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8_ragged_blocks": models.QUANTIZATION["fp8-block"],
    "gptq_int4_act_order": gptq(desc_act=True),
    "gptq_int4_per_channel": gptq(group_size=-1, desc_act=True),
    "gptq_int4_symmetric": gptq(sym=True),
    "gptq_int4_zero_point_0": gptq(),
    "gptq_int8": gptq(dynamic={"-:other": {}, r"+:la.er": {"bits": 8}}),
    "gptq_v2_int4": gptq(checkpoint_format="gptq_v2"),
    "mxfp4_flat": compressed(**GROUPS, type="float"),
    "mxfp4_gpt_oss": {"quant_method": "mxfp4"},
    "mxfp8_compressed": compressed(**FP8, **GROUPS, scale_dtype="torch.uint8"),
    "nvfp4_compressed": compressed(type="float", strategy="tensor_group", group_size=16),
    "nvfp4_modelopt": {"quant_algo": "NVFP4"},
}
RENAMED = {
    "fp8_ragged": {"scale": ".weight_scale_inv"},
    "fp8": {"scale": ".weight_scale"},
    "mxfp4_flat": {"blocks": ".weight_packed", "scales": ".weight_scale"},
    "mxfp4": {"blocks": "_blocks", "scales": "_scales"},
    "mxfp8": {"codes": ".weight", "scales": ".weight_scale"},
    "nvfp4_compressed": {
        "packed": ".weight_packed",
        "block_scales": ".weight_scale",
        "global_scale": ".weight_global_scale",
    },
    "nvfp4": {
        "packed": ".weight",
        "block_scales": ".weight_scale",
        "global_scale": ".weight_scale_2",
    },
    "": {},
}


def write(folder, name, file="config.json"):
    sample, names = Sample(name), next(x for start, x in RENAMED.items() if name.startswith(start))
    tensors = {"layer" + names.get(key, f".{key}"): x for key, x in sample.tensors.items()}
    if name == "nvfp4_compressed":
        tensors["layer.weight_global_scale"].reciprocal_()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    inside = {"quantization_config": CONFIGS[name]}
    (folder / file).write_text(json.dumps(inside if file == "config.json" else CONFIGS[name]))
    return sample


@pytest.mark.parametrize("name", NAMES)
def test_each_tools_tensors_are_found_by_its_config(name, tmp_path):
    write(tmp_path, name).confirm(nn.Checkpoint(tmp_path).weight("layer"))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("gptq_v2_int4", "quantize_config.json"),
        ("awq_int4", "quant_config.json"),
        ("nvfp4_modelopt", "hf_quant_config.json"),
    ],
)
def test_settings_in_a_file_of_their_own(name, file, tmp_path):
    write(tmp_path, name, file).confirm(nn.Checkpoint(tmp_path).weight("layer"))


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "mixtral"])
@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_the_ranks_parts_make_the_whole(name, world_size, tmp_path, monkeypatch):
    stand_ins.plain_ops(monkeypatch)
    models.save_quantized(models.make(name), tmp_path, models.FORMATS[name])
    checkpoint, x = nn.Checkpoint(tmp_path, format="int4"), torch.randn(9, 256).half()
    routes = torch.randn(9, 8).softmax(-1).topk(2)

    def parts(load, layer, split):
        ranks = [{"split": split, "rank": x, "world_size": world_size} for x in range(world_size)]
        return [load(f"model.layers.0.{layer}", **rank) for rank in ({}, *ranks)]

    whole, *ranks = parts(checkpoint.linear, "self_attn.q_proj", "outputs")
    results = [(torch.cat([rank(x) for rank in ranks], 1), whole(x))]
    whole, *ranks = parts(checkpoint.linear, "self_attn.q_proj", "inputs")
    pieces = zip(ranks, x.chunk(world_size, 1), strict=True)
    results.append((sum(rank(piece) for rank, piece in pieces), whole(x)))
    for split in ("inner", "experts"):
        block = "block_sparse_moe" if name == "mixtral" else "mlp"
        whole, *ranks = parts(checkpoint.experts, f"{block}.experts", split)
        results.append((sum(rank(x, *routes) for rank in ranks), whole(x, *routes)))
    for result, expected in results:
        assert (result - expected).norm() < 2e-3 * expected.norm()


def test_one_layer_needs_only_its_own_files(tmp_path):
    models.save_quantized(models.make("qwen3_moe"), tmp_path, "fp8-block")
    index = json.loads((path := tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"]["model.norm.weight"] = "absent.safetensors"
    path.write_text(json.dumps(index))
    checkpoint = nn.Checkpoint(tmp_path)
    assert isinstance(checkpoint.linear("model.layers.0.self_attn.o_proj"), nn.BlockwiseLinear)
    with pytest.raises(CheckpointError, match=r"cannot read .*absent\.safetensors"):
        checkpoint.tensor("model.norm.weight")
    path.write_text(json.dumps({"weight_map": {"x": "../other.safetensors"}}))
    with pytest.raises(CheckpointError, match=r"weight_map\.x is .* in that folder"):
        nn.Checkpoint(tmp_path)


def test_what_cannot_be_loaded_is_named(tmp_path):
    models.save_quantized(models.make("llama"), tmp_path, "int4")
    checkpoint, up = nn.Checkpoint(tmp_path), "model.layers.0.mlp.up_proj"
    for call, message in [
        (lambda: checkpoint.linear("up_proj"), r"no tensor up_proj\.weight"),
        (lambda: checkpoint.linear("model.embed_tokens"), "stored in floats; give a format"),
        (lambda: checkpoint.experts("model.layers.0.mlp"), "has no experts"),
        (lambda: checkpoint.linear(up, world_size=2), "split is None"),
        (lambda: checkpoint.linear(up, split="inputs", rank=2, world_size=2), "rank is 2"),
        (lambda: checkpoint.linear(up, split="outputs", world_size=5), "must divide"),
        (lambda: nn.Checkpoint(tmp_path / "nowhere"), "cannot read"),
        (lambda: nn.Checkpoint(tmp_path, format="int3"), "format is 'int3'"),
    ]:
        with pytest.raises(cutegen.CutegenError, match=message):
            call()
    for config, message in [
        ({}, "no quantization_config says how"),
        ({"quantization_config": gptq(sym=True)}, f"{up}: scales has shape"),
        ({"quantization_config": gptq(group_size=128)}, rf"no tensor {up}\.qzeros"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(CheckpointError, match=message):
            nn.Checkpoint(tmp_path).linear(up)
    for path in tmp_path.glob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"cannot read .*model-\d\.safetensors"):
        nn.Checkpoint(tmp_path).tensor("model.norm.weight")


def test_a_missing_gpu_is_said_to_be_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(cutegen.UnsupportedError, match="device is cuda, but torch sees no GPU"):
        nn.from_pretrained(tmp_path)
    with pytest.raises(cutegen.UnsupportedError, match="device is 0, but torch sees no GPU"):
        nn.Checkpoint(tmp_path, device=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "auto"}, "device is 'auto'"), ({"device": "cpu", "dtype": "auto"}, "dtype is")],
)
def test_options_are_checked_before_the_folder_is_sought(options, message, tmp_path):
    with pytest.raises(cutegen.ArgumentError, match=message):
        nn.from_pretrained(tmp_path / "nowhere", **options)


def test_an_expert_map_cannot_contradict_the_split(tmp_path):
    models.save_quantized(models.make("qwen3_moe"), tmp_path, "int4")
    checkpoint, name = nn.Checkpoint(tmp_path), "model.layers.0.mlp.experts"
    rank = {"split": "experts", "rank": 1, "world_size": 2}
    own = checkpoint.experts(name, **rank).expert_map
    for given in (own, None):
        assert torch.equal(checkpoint.experts(name, **rank, expert_map=given).expert_map, own)
    with pytest.raises(cutegen.ArgumentError, match=r"expert_map is .* gives this rank"):
        checkpoint.experts(name, **rank, expert_map=own.flip(0))
