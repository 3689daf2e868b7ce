"""Experts that a checkpoint leaves in floats run on fused_moe, beside any quantized layers."""

import copy

import models
import pytest
import stand_ins
import torch
import writers
from writers import EXPERTS

from cutegen import CheckpointError, nn
from cutegen.cli.options import Request
from cutegen.model import layers

MOE = {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def saved(name, path, stacked):
    model = models.make(name)
    model.save_pretrained(path, save_original_format=not stacked)
    module = "block_sparse_moe" if name == "mixtral" and not stacked else "mlp"
    return model, f"model.layers.0.{module}.experts"


@pytest.mark.parametrize(("split", "ranks"), [(None, 1), ("inner", 4), ("experts", 3)])
@pytest.mark.parametrize(
    ("name", "stacked"), [("qwen3_moe", True), ("mixtral", False), ("gpt_oss", True)]
)
def test_the_ranks_add_up_to_transformers_layer(name, stacked, split, ranks, tmp_path, monkeypatch):
    stand_ins.plain_ops(monkeypatch)
    model, experts = saved(name, tmp_path, stacked)
    theirs, checkpoint = model.get_submodule(EXPERTS).float(), nn.Checkpoint(tmp_path)
    x = torch.randn(9, model.config.hidden_size).bfloat16()
    gates, ids = torch.randn(9, len(theirs.down_proj)).softmax(-1).topk(2)
    shards = [
        checkpoint.experts(experts, split=split, rank=rank, world_size=ranks)
        for rank in range(ranks)
    ]
    ours, expected = (
        sum(each(x, gates, ids).float() for each in shards),
        theirs(x.float(), ids, gates),
    )
    assert (ours - expected).norm() < 0.01 * expected.norm()
    assert all("format=bfloat16" in repr(each) for each in shards)


def test_the_dtype_is_the_stored_one_unless_it_is_given(tmp_path):
    folder = writers.in_floats("qwen3_moe", **MOE)
    for stored, given, expected in [
        (torch.float16, None, torch.float16),
        (torch.float32, None, torch.bfloat16),
        (torch.bfloat16, torch.float16, torch.float16),
    ]:
        folder.tensors = {name: x.to(stored) for name, x in folder.tensors.items()}
        layer = nn.Checkpoint(folder.write(tmp_path)).experts(EXPERTS, dtype=given)
        assert torch.equal(layer.down_values, folder.tensors[f"{EXPERTS}.down_proj"].to(expected))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"1.w3.lora": torch.ones(1)}, r"stores .*1\.w3\.lora"),
        ({"1.w3.weight": torch.ones(8, 8)}, "differ in shape"),
        ({"1.w3.weight": torch.ones(8)}, r"has shape \[8\]"),
        ({"1.w3.weight": torch.ones(8, 8).to(writers.E4M3)}, "is quantized, unlike"),
        ({"1.w3.bias": torch.ones(3)}, r"bias has shape \[3\]"),
    ],
)
def test_what_would_be_lost_is_refused(tensors, message, tmp_path):
    stored = {f"{e}.{x}.weight": torch.ones(16, 16) for e in range(2) for x in ("w1", "w2", "w3")}
    folder = writers.Folder({}, {f"experts.{k}": x for k, x in (stored | tensors).items()})
    with pytest.raises(CheckpointError, match=message):
        nn.Checkpoint(folder.write(tmp_path)).experts("experts")


def test_a_model_mixes_quantized_and_plain_layers_on_its_listed_kernels(dry, tmp_path):
    folder = writers.in_floats("qwen3_moe", **MOE).put(writers.Q_PROJ, writers.awq())
    folder.config["quantization_config"] = writers.AWQ | {"modules_to_not_convert": ["mlp"]}
    model = nn.from_pretrained(folder.write(tmp_path), device="cpu")
    assert isinstance(model.get_submodule(EXPERTS), nn.Experts)
    for tokens in (1, 40, 600):
        model(torch.ones(1, tokens, dtype=torch.int64))
    assert {"marlin_gemm", "expert_gemm"} <= {spec.op for spec in dry}
    assert set(dry) <= set(Request(model=tmp_path).select())
    kept = nn.from_pretrained(tmp_path, device="cpu", skip=["*.experts"]).get_submodule(EXPERTS)
    assert torch.equal(kept.down_proj, folder.tensors[f"{EXPERTS}.down_proj"])


@pytest.mark.parametrize(
    ("name", "changes"), [("qwen3_moe", {"moe_intermediate_size": 40}), ("gpt_oss", {})]
)
def test_a_model_keeps_transformers_state_and_saves_as_usual(name, changes, tmp_path):
    original = models.make(name, **changes)
    original.save_pretrained(tmp_path / "first")
    model = nn.from_pretrained(tmp_path / "first", device="cpu")
    experts, state = model.get_submodule(EXPERTS), original.state_dict()
    assert isinstance(experts, nn.Experts)
    assert torch.equal(experts.gate_up_proj, state[f"{EXPERTS}.gate_up_proj"])
    torch.testing.assert_close(copy.deepcopy(model).state_dict(), state, rtol=0, atol=0)
    address, state = experts.up_values.data_ptr(), {key: -x for key, x in state.items()}
    model.load_state_dict(state)
    assert experts.up_values.data_ptr() == address
    model.save_pretrained(tmp_path / "second")
    again = type(original).from_pretrained(tmp_path / "second")
    torch.testing.assert_close(again.state_dict(), state, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="down_proj has shape"):
        model.load_state_dict(state | {f"{EXPERTS}.down_proj": torch.ones(1)})


def test_experts_with_an_activation_that_no_kernel_has_stay_with_transformers(tmp_path):
    writers.in_floats("qwen3_moe", hidden_act="mish", **MOE).write(tmp_path)
    assert not isinstance(
        nn.from_pretrained(tmp_path, device="cpu").get_submodule(EXPERTS), nn.Experts
    )


@pytest.mark.parametrize(
    ("settings", "listed"),
    [
        (None, True),
        (writers.FP8, False),
        (writers.FP8 | {"ignored_layers": ["lm_head", "model.layers.0.mlp.gate"]}, False),
        (writers.FP8 | {"ignored_layers": ["model.layers.0.mlp.shared_experts.up_proj"]}, False),
        (writers.FP8 | {"ignored_layers": ["model.layers.3.mlp.experts.0.gate_proj"]}, True),
        (writers.MODELOPT | {"exclude_modules": ["model.layers.61*"]}, True),
        (writers.GPTQ | {"dynamic": {"-:.*layers.0.*": {}}}, True),
        (writers.compressed(writers.group("re:.*self_attn.*")), True),
    ],
)
def test_a_bundle_has_plain_experts_if_the_config_may_leave_some(settings, listed, tmp_path):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 128}
    writers.write_json(tmp_path / "config.json", sizes | MOE | {"quantization_config": settings})
    request = Request(model=tmp_path)
    assert any(isinstance(x, layers.Experts) and x.plain for x in request.layers()) == listed
    assert request.survey.uncovered == []
