"""Small transformers models, their checkpoints, and checks that run on any device."""

import contextlib
import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

import cutegen

_COMMON = {
    "vocab_size": 320, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "dtype": "bfloat16",
    "initializer_range": 0.06, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
CONFIGS = {
    name: _COMMON | {"model_type": name} | own
    for name, own in {
        "llama": {"tie_word_embeddings": True},
        "qwen3_moe": {"moe_intermediate_size": 256, "mlp_only_layers": [1], **_EXPERTS},
        "gpt_oss": {"head_dim": 64, "sliding_window": 24, **_EXPERTS},
        "mixtral": _EXPERTS,
    }.items()
}
FORMATS = {"llama": "int4", "qwen3_moe": "fp8-block", "gpt_oss": "mxfp4", "mixtral": "int4"}


def make(name, device="cpu", attention="eager", **changes):
    torch.manual_seed(0)
    values = CONFIGS.get(name, _COMMON | {"model_type": name})
    config = transformers.AutoConfig.for_model(**values | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, experts_implementation="eager"
    )
    for key, parameter in model.named_parameters():
        if key.endswith(("bias", "sinks")):
            parameter.data.normal_(0, 1 if key.endswith("sinks") else 0.2)
    return model.to(device).eval().requires_grad_(False)


def rounded(model, names, format):
    """In fp32, with the values that those layers have once they are quantized."""
    plain = copy.deepcopy(model).float()
    for name in names:
        module = model.get_submodule(name)
        for key, weight in module.named_parameters():
            if "bias" not in key:
                turn = (
                    (lambda x: x.mT) if getattr(module, "is_transposed", False) else (lambda x: x)
                )
                values = cutegen.quantize_weight(turn(weight), format).dequantize()
                plain.get_parameter(f"{name}.{key}").copy_(turn(values))
    plain.set_attn_implementation("eager")
    return plain


def batch(device, side="left", length=70):
    tokens = torch.randint(2, 320, (3, length), generator=torch.Generator().manual_seed(1))
    real = torch.arange(length) < torch.tensor([length, 9, length - 20])[:, None]
    real = {"left": real.flip(1), "right": real, None: torch.ones_like(real)}[side]
    return {"input_ids": (tokens * real).to(device), "attention_mask": real.long().to(device)}


@contextlib.contextmanager
def fixed_routes(*models):
    """Rounding would send some tokens to other experts, so a token's id picks them. The routers
    still give the weights."""
    table = torch.rand(320, 8, generator=torch.Generator().manual_seed(2)).topk(2)[1]
    table, ids = table.to(models[0].device), {}

    def note(module, arguments):
        ids["now"] = arguments[0].flatten()

    def route(module, arguments):
        return arguments[0], table[ids["now"]], arguments[2]

    with contextlib.ExitStack() as hooks:
        for name, module in (x for model in models for x in model.named_modules()):
            if hook := {"embed_tokens": note, "experts": route}.get(name.rpartition(".")[2]):
                hooks.enter_context(module.register_forward_pre_hook(hook))
        yield


def assert_close(ours, plain, expected, slack=2):
    """Against the eager model's own error in bf16, on average and at the worst token."""
    errors = [((x - expected).norm(dim=-1) / expected.norm(dim=-1)) for x in (ours, plain)]
    assert errors[0].mean() <= slack * errors[1].mean() < slack * 0.02
    assert errors[0].max() <= slack * errors[1].max()


def check_logits(model, reference, side="left", slack=2):
    inputs = batch(model.device, side)
    models = model, copy.deepcopy(reference).bfloat16(), reference
    with fixed_routes(*models):
        assert_close(*(x(**inputs).logits[inputs["attention_mask"] == 1] for x in models), slack)


def check_generate(model, reference, side="left", slack=2, **options):
    """Each step's logits are those that the reference gives for the same tokens."""
    inputs, models = batch(model.device, side, 40), (copy.deepcopy(reference).bfloat16(), reference)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 12), value=1)
    whole = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with fixed_routes(model, *models):
        done = model.generate(
            **inputs, max_new_tokens=12, do_sample=False, output_logits=True,
            return_dict_in_generate=True, **{"disable_compile": True} | options,
        )  # fmt: skip
        expected = [x(done.sequences, **whole).logits[:, 39:-1] for x in models]
    assert_close(torch.stack(done.logits, 1), *expected, slack)


def _words(codes):
    """[..., X] of four bits to [..., X / 8]."""
    return (codes.unflatten(-1, (-1, 8)).long() << torch.arange(0, 32, 4)).sum(-1).int()


def _stored(name, values, format):
    weight = cutegen.quantize_weight(values, format)
    if format == "int4":
        return {f"{name}.qweight": _words(weight.codes).T, f"{name}.scales": weight.scales.T}
    if format == "fp8-block":
        codes = weight.codes.view(torch.float8_e4m3fn)
        return {f"{name}.weight": codes, f"{name}.weight_scale_inv": weight.scales[::128]}
    pairs = weight.codes[..., 1::2] << 4 | weight.codes[..., ::2]
    return {f"{name}_blocks": pairs.unflatten(-1, (-1, 16)), f"{name}_scales": weight.scales}


QUANTIZATION = {
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True},
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
}


def save_quantized(model, folder, format):
    """In two files, as the format's tools name things. Returns the model that it stands for."""
    model.save_pretrained(folder)
    tensors = {}
    for key, values in load_file(folder / "model.safetensors").items():
        name = key.removesuffix(".weight")
        if format == "mxfp4" and key.endswith("_proj"):
            tensors |= _stored(key, values.mT, format)
        elif format != "mxfp4" and name.endswith(("_proj", ".w1", ".w2", ".w3")):
            tensors |= _stored(name, values, format)
        else:
            tensors[key] = values
    (folder / "model.safetensors").unlink()
    files = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file(
            {k: x.contiguous() for k, x in tensors.items() if files[k] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = QUANTIZATION[format]
    (folder / "config.json").write_text(json.dumps(config))
    ends = ("experts",) if format == "mxfp4" else ("experts", "_proj")
    return rounded(
        model, [name for name, _ in model.named_modules() if name.endswith(ends)], format
    )


def check_attention(name, device, side):
    cutegen.nn.register_attention()
    model = make(name, device, "cutegen")
    reference = rounded(model, [], None)
    check_logits(model, reference, side)
    if side != "right":
        check_generate(model, reference, side)
        check_generate(model, reference, side, cache_implementation="static")


_INDEXER = {"num_hidden_layers": 1, "head_dim": 64, "index_n_heads": 2, "index_head_dim": 64}
_LATENT = _INDEXER | {
    "num_key_value_heads": 4, "head_dim": 32, "q_lora_rank": 64, "kv_lora_rank": 64,
    "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 64, "index_topk": 8,
    "first_k_dense_replace": 1,
}  # fmt: skip
SPARSE_ATTENTION = {
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": _LATENT,
    "minimax_m3_vl_text": _INDEXER | {
        "rotary_dim": 32, "dense_intermediate_size": 256, "moe_layer_freq": [0],
        "sparse_attention_config": {"sparse_attention_freq": [1]}, "index_block_size": 4,
        "index_topk_blocks": 2,
    },
}  # fmt: skip


def check_sparse_attention(name, device, side=None, **options):
    """With one layer and one dtype, the indexer chooses the same keys for both models."""
    cutegen.nn.register_attention()
    inputs, logits = batch(device, side, 40), []
    for attention in ("cutegen", "eager"):
        model = make(name, device, attention, **SPARSE_ATTENTION[name])
        done = model.generate(
            **inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True,
            suppress_tokens=[0, 1, *range(3, 320)], disable_compile=True, **options,
        )  # fmt: skip
        prefill = model(**inputs).logits[inputs["attention_mask"] == 1]
        logits.append(torch.cat([prefill, *done.logits]).float())
    assert ((logits[0] - logits[1]).norm(dim=-1) / logits[1].norm(dim=-1)).max() < 0.05


def check_moved_mask(device, side):
    """PhiMoE tells only its mask of the window, and `device_map=` copies each layer's arguments."""
    cutegen.nn.register_attention()
    model = make("phimoe", device, "cutegen", sliding_window=4, **_EXPERTS)
    reference = rounded(model, [], None)

    def move(module, arguments, keywords):
        moved = keywords["attention_mask"].cpu().clone().to(device)
        return arguments, keywords | {"attention_mask": moved}

    for layer in model.model.layers:
        layer.register_forward_pre_hook(move, with_kwargs=True)
    inputs = batch(device, side)
    with fixed_routes(model, reference):
        ours, expected = (
            x(**inputs).logits[inputs["attention_mask"] == 1] for x in (model, reference)
        )
    assert ((ours - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.05


def check_replaced(name, device, format, slack=2):
    cutegen.nn.register_attention()
    model = make(name, device, "cutegen")
    original, names = copy.deepcopy(model), cutegen.nn.replace_layers(model, format)
    left = [key for key, x in model.named_parameters() if x.dim() > 1]
    assert all(any(word in key for word in ("embed", "lm_head", "gate.", "router")) for key in left)
    reference = rounded(original, names, format)
    check_logits(model, reference, slack=slack)
    check_generate(model, reference, slack=slack)


def check_checkpoint(name, device, folder, slack=2):
    reference = save_quantized(make(name), folder, FORMATS[name]).to(device)
    model = cutegen.nn.from_pretrained(folder, device=device)
    check_logits(model, reference, slack=slack)
    check_generate(model, reference, slack=slack)
