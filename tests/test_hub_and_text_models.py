"""from_pretrained with a Hub id, and with the text model of a multimodal checkpoint."""

import copy
import json
import pickle
import shutil

import huggingface_hub
import models
import pytest
import stand_ins
import torch
import transformers
import writers
from safetensors.torch import load_file

import cutegen
from cutegen import CheckpointError, nn

ID, MAIN, TAGGED = "someone/model", "a" * 40, "b" * 40


def load(place, **options):
    return nn.from_pretrained(place, device="cpu", **options)


@pytest.fixture
def cache(tmp_path):
    """A Hugging Face cache with two revisions, which differ in their final norm."""
    repository = tmp_path / "models--someone--model"
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    for value, (revision, commit) in enumerate({"main": MAIN, "v2": TAGGED}.items()):
        folder = writers.quantized("awq")
        folder.tensors["model.norm.weight"].fill_(value)
        folder.write(repository / "snapshots" / commit, shards=2, index=True)
        (repository / "refs" / revision).write_text(commit)
    return {"cache_dir": tmp_path, "local_files_only": True}


@pytest.mark.parametrize(("revision", "value"), [(None, 0), ("v2", 1), (TAGGED, 1)])
def test_a_hub_id_gives_its_revision(revision, value, cache):
    model = load(ID, revision=revision, **cache)
    assert (model.model.norm.weight == value).all()
    assert isinstance(model.model.layers[0].mlp.experts, nn.Experts)


def test_what_the_hub_lacks_is_named(cache):
    with pytest.raises(CheckpointError, match="someone/other is no local folder, and Hugging"):
        load("someone/other", **cache)
    with pytest.raises(CheckpointError, match="specified revision"):
        load(ID, revision="v3", **cache)


def test_a_local_folder_comes_first_and_has_no_revisions(cache, monkeypatch):
    monkeypatch.chdir(cache["cache_dir"])
    shutil.copytree(f"models--someone--model/snapshots/{TAGGED}", ID)
    assert (load(ID, **cache).model.norm.weight == 1).all()
    with pytest.raises(cutegen.ArgumentError, match=r"revision is 'main', but .* is a local path"):
        load(ID, revision="main", **cache)
    with pytest.raises(CheckpointError, match="cannot read"):
        load("./absent", **cache)


@pytest.mark.parametrize("layout", ["single", "index", "series", "other name", "named in config"])
def test_only_the_files_that_are_read_are_downloaded(layout, tmp_path, monkeypatch):
    folder, remote, local = writers.quantized("gptq"), tmp_path / "remote", tmp_path / MAIN
    if layout == "named in config":
        folder.config["transformers_weights"] = "q[4].safetensors"
    settings = folder.config.pop("quantization_config")
    folder.write(remote, shards=2 if layout in ("index", "series") else 1, index=layout == "index")
    writers.write_json(remote / "quantize_config.json", settings)
    if "name" in layout:
        (remote / "model.safetensors").rename(remote / "q[4].safetensors")
    needed, calls = {path.name for path in remote.iterdir()}, []
    for name in ("tokenizer.json", "pytorch_model.bin", "consolidated.safetensors"):
        if layout != "other name" or "safetensors" not in name:
            (remote / name).touch()

    def snapshot_download(name, allow_patterns, revision, token, **options):
        calls.append((name, revision, token))
        local.mkdir(exist_ok=True)
        files = [path.name for path in remote.iterdir()]
        for file in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            shutil.copy(remote / file, local)
        return str(local)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    load(ID, revision="v2", token="made-up")
    assert {path.name for path in local.iterdir()} == needed
    assert calls[0] == (ID, "v2", "made-up")
    assert set(calls[1:]) == {(ID, MAIN, "made-up")}


def test_progress_follows_transformers_switch(tmp_path, capsys):
    writers.quantized("awq").write(tmp_path)
    switch, was_on = (
        transformers.utils.logging,
        transformers.utils.logging.is_progress_bar_enabled(),
    )
    try:
        switch.enable_progress_bar()
        load(tmp_path)
        assert "Packing layers: 100%" in capsys.readouterr().err
        switch.disable_progress_bar()
        load(tmp_path)
        assert "Packing layers" not in capsys.readouterr().err
    finally:
        (switch.enable_progress_bar if was_on else switch.disable_progress_bar)()


TEXT = {
    "vocab_size": 320, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.08,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
VISION = {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
    "image_size": 28, "patch_size": 14,
}  # fmt: skip
LLAMA4 = {
    "intermediate_size_mlp": 128, "num_local_experts": 4, "interleave_moe_layer_step": 2,
    "attention_chunk_size": 8,
}  # fmt: skip


def multimodal(kind, text, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, text_config=TEXT | text, vision_config=dict(VISION), **changes
    )
    return transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)


def save_as_gptq(model, path):
    """Save a model as the tools do, with Llama 4's experts one by one, and round it to match."""
    model.save_pretrained(path)
    folder = writers.Folder(json.loads((path / "config.json").read_text()))
    folder.config["quantization_config"] = writers.GPTQ

    def put(name, values):
        weight = cutegen.quantize_weight(values, "int4", group_size=writers.GROUP)
        parts = {"qweight": writers.words(weight.codes).T, "scales": weight.scales.T}
        folder.put(name, (parts, None))
        values.copy_(weight.dequantize())

    held = {(x.shape, float(x.sum())): x for x in model.parameters()}
    for name, stored in load_file(path / "model.safetensors").items():
        layer, _, part = name.rpartition(".")
        values = held.get((stored.shape, float(stored.sum())))
        if layer.endswith(".experts"):
            for expert, matrix in enumerate(values.mT):
                projections = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
                for projection, rows in zip(
                    projections, matrix.chunk(len(projections)), strict=True
                ):
                    put(f"{layer}.{expert}.{projection}", rows)
        elif "language_model" in name and layer.endswith("_proj"):
            put(layer, values)
        else:
            folder.tensors[name] = stored
    return folder.write(path)


def assert_same_logits(loaded, model):
    tokens = torch.randint(3, 290, (2, 20))
    result, expected = (x(input_ids=tokens).logits.float() for x in (loaded, model))
    # Rounding may send a token to another expert, so this bounds most tokens and not all.
    errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.quantile(0.9) < 0.01


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama4s_text_model(top_k, tmp_path, monkeypatch):
    stand_ins.plain_ops(monkeypatch)
    model = multimodal("llama4", LLAMA4 | {"num_experts_per_tok": top_k})
    loaded = load(save_as_gptq(model, tmp_path), dtype=torch.float16)
    assert isinstance(loaded, transformers.Llama4ForCausalLM)
    assert isinstance(loaded.model.layers[1].feed_forward.experts, nn.Experts)
    assert_same_logits(loaded, model)
    assert loaded.generate(**models.batch("cpu"), min_new_tokens=2, max_new_tokens=2).ndim == 2
    for again in (pickle.loads(pickle.dumps(loaded)), copy.deepcopy(loaded)):
        assert again.model.layers[1].feed_forward.experts.router_weight_on_input


@pytest.mark.parametrize("skip", [(), ["*.experts"]])
def test_llama4s_experts_in_floats_run_on_fused_moe_unless_skipped(skip, tmp_path, monkeypatch):
    stand_ins.plain_ops(monkeypatch)
    (model := multimodal("llama4", LLAMA4)).save_pretrained(tmp_path)
    assert_same_logits(loaded := load(tmp_path, dtype=torch.float16, skip=skip), model)
    assert any(isinstance(x, nn.Experts) for x in loaded.modules()) == (not skip)


def test_llama4s_stacks_in_floats_are_quantized_on_request(tmp_path, monkeypatch):
    stand_ins.plain_ops(monkeypatch)
    model = multimodal("llama4", LLAMA4)
    model.save_pretrained(tmp_path)
    options = {"format": "int4", "group_size": writers.GROUP, "dtype": torch.float16}
    loaded = load(tmp_path, **options)
    assert isinstance(loaded.model.layers[1].feed_forward.experts, nn.Experts)
    save_as_gptq(model, tmp_path / "rounded")
    assert_same_logits(loaded, model)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("text_model", ["mistral", "ministral3"])
def test_mistral3s_text_model(text_model, tied, tmp_path, monkeypatch):
    stand_ins.plain_ops(monkeypatch)
    model = multimodal("mistral3", {"model_type": text_model}, tie_word_embeddings=tied)
    loaded = load(save_as_gptq(model, tmp_path), dtype=torch.float16)
    assert loaded.config.model_type == text_model
    assert isinstance(loaded.model.layers[0].mlp.up_proj, nn.MarlinLinear)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert_same_logits(loaded, model)


def test_a_tensor_under_two_prefixes_is_refused(tmp_path):
    multimodal("mistral3", {"model_type": "mistral"}).save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    writers.write_tensors(file, tensors | {"model.norm.weight": torch.zeros(128)})
    with pytest.raises(CheckpointError, match=r"norm\.weight, which cutegen would not use"):
        load(tmp_path)


def test_a_model_that_is_no_decoder_is_refused(tmp_path):
    writers.Folder({"model_type": "vit"}, {"x": torch.zeros(1)}).write(tmp_path)
    with pytest.raises(CheckpointError, match="has no causal language model"):
        load(tmp_path)
