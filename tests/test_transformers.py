"""The glue to transformers, with plain torch in place of the kernels."""

import copy
import json

import models
import pytest
import stand_ins
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter

import cutegen
from cutegen.nn import _hf_attention

NAMES = ["llama", "qwen3_moe", "gpt_oss"]


@pytest.fixture(autouse=True)
def plain_ops(monkeypatch):
    stand_ins.plain_ops(monkeypatch)
    cutegen.nn.register_attention()


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("name", NAMES)
def test_attention(name, side):
    models.check_attention(name, "cpu", side)


@pytest.mark.parametrize("name", NAMES)
def test_replaced_layers(name):
    models.check_replaced(name, "cpu", models.FORMATS[name])


@pytest.mark.parametrize("name", models.CONFIGS)
def test_a_quantized_checkpoint(name, tmp_path):
    models.check_checkpoint(name, "cpu", tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_in_floats_is_quantized_as_a_loaded_model_is(name, tmp_path):
    (model := models.make(name)).save_pretrained(tmp_path)
    cutegen.nn.replace_layers(model, "int8", group_size=32, zero_point=True)
    options = {"format": "int8", "group_size": 32, "zero_point": True}
    loaded = cutegen.nn.from_pretrained(tmp_path, device="cpu", **options)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


SPARSE = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
OTHERS = {
    "minimax_m2": {"num_local_experts": 8, **SPARSE},  # its checkpoints have older names
    "phimoe": {"num_local_experts": 8, **SPARSE},  # its router is renamed only by its weight
    "hunyuan_v1_moe": {"num_experts": 8, **SPARSE},  # its router holds a linear layer
    "falcon_h1": {  # the model fills its layers' buffers, and its config has an infinity
        "mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 16, "ssm_multipliers": [0.5] * 5,
    },
}  # fmt: skip


@pytest.mark.parametrize("name", OTHERS)
def test_other_decoders_load_as_transformers_loads_them(name, tmp_path):
    models.make(name, **OTHERS[name]).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="cutegen"
    )
    cutegen.nn.replace_layers(model, "int8")
    loaded = cutegen.nn.from_pretrained(tmp_path, device="cpu", format="int8")
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        ours, theirs = (dict(tensors(x)) for x in (loaded, model))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_dtype=False)
    assert torch.equal(*(x(**models.batch("cpu")).logits for x in (loaded, model)))


def test_tied_weights_may_be_stored_under_either_name(tmp_path):
    (model := models.make("llama")).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    loaded = cutegen.nn.from_pretrained(tmp_path, device="cpu")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_tensor_that_transformers_would_rearrange_is_refused(tmp_path, monkeypatch):
    models.make("llama").save_pretrained(tmp_path)
    turn = WeightConverter("q_proj.weight", "q_proj.weight", [Transpose(0, 1)])
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda _: [turn])
    with pytest.raises(cutegen.CheckpointError, match=r"rearranges .*q_proj.*replace_layers"):
        cutegen.nn.from_pretrained(tmp_path, device="cpu")


def test_a_window_holds_for_a_model_that_does_not_pass_it_on(monkeypatch):
    attend = _hf_attention._attend
    monkeypatch.setattr(
        _hf_attention, "_attend", lambda *x, **y: attend(*x, **y | {"sliding_window": None})
    )
    models.check_attention("gpt_oss", "cpu", None)


def test_unpadded_batches_take_no_mask(monkeypatch):
    seen, attention = [], _hf_attention.attention
    monkeypatch.setattr(
        _hf_attention, "attention", lambda *x, **y: seen.append(y) or attention(*x, **y)
    )
    models.make("gpt_oss", attention="cutegen")(**models.batch("cpu", None))
    assert [(x["mask"], x.get("window")) for x in seen] == [(None, (23, 0)), (None, None)]


def test_packed_sequences_do_not_see_each_other():
    model, tokens = models.make("llama", attention="cutegen"), models.batch("cpu")["input_ids"][:1]
    positions = torch.cat([torch.arange(30), torch.arange(40)])[None]
    packed = model(tokens, position_ids=positions, use_cache=False).logits[:, 30:]
    torch.testing.assert_close(packed, model(tokens[:, 30:]).logits, atol=0.05, rtol=0)


@pytest.mark.parametrize("name", ["bloom", "xglm", "deepseek_v4"])
def test_a_model_with_attention_of_its_own_is_refused(name, tmp_path):
    """It would take cutegen's mask for one of its own, and attend to the wrong tokens."""
    model, message = models.make(name, attention="cutegen"), f"{name} has attention of its own"
    for call in (model, torch.compile(model, backend="eager")):
        with pytest.raises(cutegen.UnsupportedError, match=message):
            call(**models.batch("cpu", None))
    model.config.save_pretrained(tmp_path)
    save_file({}, tmp_path / "model.safetensors")
    with pytest.raises(cutegen.UnsupportedError, match=message):
        cutegen.nn.from_pretrained(tmp_path, device="cpu")


def test_a_model_without_attention_is_not_refused():
    batch = models.batch("cpu", None, length=24)
    ours, eager = (models.make("mamba", attention=name) for name in ("cutegen", "eager"))
    _hf_attention.check_attention("mamba")
    assert torch.equal(ours(**batch).logits, eager(**batch).logits)


def test_dropout_is_refused():
    model = models.make("llama", attention="cutegen", attention_dropout=0.1).train()
    with pytest.raises(cutegen.ArgumentError, match=r"dropout is 0\.1.*eval"):
        model(**models.batch("cpu"))


def test_an_unknown_activation_leaves_the_model_as_it_was():
    model = models.make("qwen3_moe", hidden_act="mish")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(cutegen.ArgumentError, match=r"layers\.0\.mlp\.experts: .* none of silu"):
        cutegen.nn.replace_layers(model)
    torch.testing.assert_close(model.state_dict(), before)


def test_a_config_that_does_not_fit_its_tensors_is_named(tmp_path):
    models.save_quantized(models.make("llama"), tmp_path, "int4")
    config = json.loads((tmp_path / "config.json").read_text())
    for changes, message in [
        ({"vocab_size": 512}, r"embed_tokens\.weight the shape \[512, 256\]"),
        ({"intermediate_size": 512}, r"gate_proj the shape \[512, 256\]"),
        ({"num_hidden_layers": 3}, r"no tensor model\.layers\.2"),
        ({"model_type": "unheard"}, 'model_type is "unheard"'),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        with pytest.raises(cutegen.CheckpointError, match=message):
            cutegen.nn.from_pretrained(tmp_path, device="cpu")
