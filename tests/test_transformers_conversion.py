"""What survives the replacement of a model's layers, and how a converted model is stored."""

import copy
import pickle

import models
import pytest
import stand_ins
import torch
import transformers
from torch.nn.utils import parametrizations, prune

import cutegen

EXPERTS = "model.layers.0.mlp.experts"
LINEAR = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def plain_ops(monkeypatch):
    stand_ins.plain_ops(monkeypatch)
    cutegen.nn.register_attention()


@pytest.mark.parametrize("route", ["replaced", "part replaced", "loaded", "copied"])
def test_a_converted_model_is_not_saved(route, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", None)  # No test may reach the Hub.
    (model := models.make("llama")).save_pretrained(tmp_path / "floats")
    if route == "loaded":
        model = cutegen.nn.from_pretrained(tmp_path / "floats", device="cpu", format="int4")
    else:
        cutegen.nn.replace_layers(model.model.layers[1] if route == "part replaced" else model)
    model = copy.deepcopy(model) if route == "copied" else model
    for save in (model.save_pretrained, model.model.save_pretrained, model.push_to_hub):
        with pytest.raises(cutegen.UnsupportedError, match=r"packed layers, such as .*q_proj"):
            save(str(tmp_path / "packed"))
    assert not (tmp_path / "packed").exists()


def test_a_pickled_model_is_not_saved_by_another_process(python, tmp_path):
    cutegen.nn.replace_layers(model := models.make("llama"))
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    script = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb')).save_pretrained(sys.argv[2])"
    done = python("-c", script, tmp_path / "model", tmp_path / "packed")
    assert "UnsupportedError: save_pretrained cannot write" in done.stderr
    assert not (tmp_path / "packed").exists()


def test_a_converted_models_state_loads_into_one_converted_alike(tmp_path):
    model, other = models.make("mixtral"), models.make("mixtral", initializer_range=0.01)
    for each in (model, other):
        cutegen.nn.replace_layers(each)
    torch.save(model.state_dict(), tmp_path / "state")
    other.load_state_dict(torch.load(tmp_path / "state"))
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_floats_are_saved_without_a_trace_of_cutegen(tmp_path):
    model = models.make("llama", attention="cutegen")
    floats = model.state_dict()
    model.save_pretrained(tmp_path / "first")
    cutegen.nn.from_pretrained(tmp_path / "first", device="cpu").save_pretrained(tmp_path / "again")
    cutegen.nn.replace_layers(model)
    model.save_pretrained(tmp_path / "given", state_dict=dict(floats))
    for folder in tmp_path.iterdir():
        assert not any("cutegen" in file.read_text() for file in folder.glob("*.json"))
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert loaded.config._attn_implementation == "sdpa"
        torch.testing.assert_close(loaded.state_dict(), floats, rtol=0, atol=0)


def test_hooks_move_to_the_new_layer():
    model = torch.nn.Sequential(torch.nn.Linear(128, 64, bias=False))
    handles = [
        model[0].register_forward_pre_hook(lambda _, x, y: ((2 * x[0],), y), with_kwargs=True),
        model[0].register_forward_hook(lambda _, x, y: -y),
    ]
    assert cutegen.nn.replace_layers(model) == ["0"]
    hooked = model(x := torch.randn(3, 128).bfloat16())
    for handle in handles:
        handle.remove()
    assert torch.equal(hooked, -2 * model(x))


def test_a_shared_layer_stays_shared():
    linear = torch.nn.Linear(128, 128)
    model = torch.nn.Sequential(linear, linear, linear)
    assert cutegen.nn.replace_layers(model, skip=["2"]) == ["0", "1"]
    assert model[0] is model[1] is not linear
    assert model[2] is linear


def test_a_tied_output_layer_leaves_the_embedding_alone():
    model = models.make("llama")
    embedding = model.model.embed_tokens.weight.clone()
    assert "lm_head" in cutegen.nn.replace_layers(model, skip=[])
    assert torch.equal(model.model.embed_tokens.weight, embedding)


def test_a_parametrized_layer_stays_as_it_is():
    linear = parametrizations.weight_norm(torch.nn.Linear(128, 64))
    model = torch.nn.Sequential(linear)
    assert (cutegen.nn.replace_layers(model), model[0]) == ([], linear)


def subclass(module):
    module.__class__ = type("Scaled", (type(module),), {"forward": lambda self, x, *routes: x})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [(LINEAR, lambda x: prune.identity(x, "weight"), "weight_orig and weight_mask"),
     (LINEAR, lambda x: setattr(x, "forward", torch.neg), "a forward method"),
     (EXPERTS, subclass, "a forward method"),
     (EXPERTS, lambda x: x.register_buffer("expert_scale", torch.ones(8)), "expert_scale"),
     (EXPERTS, lambda x: setattr(x, "has_post_expert_norm", True), "a norm after each expert")],
)  # fmt: skip
def test_a_layer_that_would_lose_something_is_refused(name, change, message):
    model = models.make("mixtral")
    change(model.get_submodule(name))
    before = list(model.modules())
    with pytest.raises(cutegen.UnsupportedError, match=f"{name}: .* has {message}.*skip="):
        cutegen.nn.replace_layers(model)
    assert list(model.modules()) == before
    assert name not in cutegen.nn.replace_layers(model, skip=[name, "lm_head"])


def test_experts_that_would_lose_something_are_not_loaded(tmp_path, monkeypatch):
    (model := models.make("mixtral")).save_pretrained(tmp_path)
    kind = type(model.get_submodule(EXPERTS))
    monkeypatch.setattr(kind, "forward", lambda self, x, *routes: x)
    with pytest.raises(cutegen.CheckpointError, match=f"{EXPERTS} has a forward method"):
        cutegen.nn.from_pretrained(tmp_path, device="cpu", format="int4")


@pytest.mark.parametrize("kind", [list, iter, "".join])
def test_skip_holds_for_every_layer(kind):
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(3)))
    assert cutegen.nn.replace_layers(model, skip=kind(["[12]"])) == ["0"]


@pytest.mark.parametrize("skip", [True, [torch.nn.Linear]])
def test_skip_takes_only_wildcards(skip):
    with pytest.raises(cutegen.ArgumentError, match=r"skip is .* must be wildcards"):
        cutegen.nn.replace_layers(torch.nn.Sequential(torch.nn.Linear(128, 128)), skip=skip)
