"""Small random checkpoints for vLLM, each with the fp32 transformers model that it encodes."""

import json
import re

import torch
import transformers
from engine_formats import FORMATS, FP8_CACHE
from writers import Folder

VOCABULARY, LAYERS, LONGEST = 256, 2, 1024
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {
    "num_hidden_layers": LAYERS, "hidden_size": 512, "intermediate_size": 768, "head_dim": 128,
    "num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": LONGEST,
}  # fmt: skip
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 72}
_EXPERTS = {"num_local_experts": 16, "num_experts_per_tok": 4}
# DeepSeek's chosen experts have almost equal shares. The small factor limits what rounding can do
# by changing one of them.
_LATENT = {
    "num_hidden_layers": LAYERS, "first_k_dense_replace": 1, "hidden_size": 512,
    "intermediate_size": 768, "num_attention_heads": 16, "num_key_value_heads": 16,
    "q_lora_rank": 256, "n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 1,
    "topk_group": 1, "moe_intermediate_size": 256, "routed_scaling_factor": 0.25,
    "topk_method": "noaux_tc", "scoring_func": "sigmoid", "max_position_embeddings": LONGEST,
}  # fmt: skip
MODELS = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": None},
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "qwen3_moe": _DECODER | _EXPERTS | {"moe_intermediate_size": 256, "norm_topk_prob": True},
    # As in the published model, the sizes are multiples of 64 and not of 128.
    "gpt_oss": _DECODER | _EXPERTS | _WINDOWS | {
        "hidden_size": 576, "intermediate_size": 576, "head_dim": 64, "num_attention_heads": 16,
        "max_position_embeddings": 131072,
    },
    "gemma3_text": _DECODER | _WINDOWS | {
        "head_dim": 256, "num_attention_heads": 4, "query_pre_attn_scalar": 168,
    },
    "gemma2": _DECODER | _WINDOWS | {"attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 144},
    "bloom": {"n_layer": LAYERS, "hidden_size": 384, "n_head": 6},
    "deepseek_v3": _LATENT,
    "deepseek_v3_wide_shared": _LATENT | {"model_type": "deepseek_v3", "n_shared_experts": 2},
    "deepseek_v32": _LATENT | {"index_topk": 256},
    # The second layer reuses the first one's top-k.
    "glm_moe_dsa": _LATENT | {
        "num_attention_heads": 8, "num_key_value_heads": 8, "index_topk": 256,
        "indexer_types": ["full", "shared"], "indexer_rope_interleave": True,
    },
}  # fmt: skip

# Attention scores and router logits get a standard deviation of about 2. A query then depends on
# a few keys, and the last chosen expert, which rounding can change, has a small share.
_GAINS = r"(q_proj|q_b_proj|q_norm|mlp\.gate|router)\.weight"
_PROJECTIONS = r"((?<!weights)_proj(_with_mqa)?|wq_b|wk)\.weight$"
# V is so large that an FP8 cache overflows unless it applies v_scale.
_V_GAIN = 512
_CACHE_SCALES = [{"k_scale": 0.0234375, "v_scale": 10.0}, {"k_scale": 0.046875, "v_scale": 14.0}]


def _uneven(shape):
    """Return unit-variance values whose 128 x 128 blocks differ, so that each scale matters."""
    blocks = [*shape[:-2], *(-(-size // 128) for size in shape[-2:])]
    factors = 2 ** torch.empty(blocks).uniform_(-1, 1)
    factors = factors.repeat_interleave(128, -1).repeat_interleave(128, -2)
    values = torch.randn(shape) * factors[..., : shape[-2], : shape[-1]]
    return values / values.std()


def _random_parameter(name, shape, config):
    gain = 2 if re.search(_GAINS, name) else 1
    if name.endswith("sinks"):
        return torch.randn(shape) + 4
    if name.endswith("bias"):
        return 0.2 * torch.randn(shape)
    if len(shape) == 1:
        values = gain * (1 + 0.1 * torch.randn(shape))
        if name in ("model.norm.weight", "transformer.ln_f.weight"):
            values *= torch.randn(shape).sign()  # or tied embeddings would predict the input token
        return values - 1 if config.model_type.startswith("gemma") else values
    if "embed" in name:
        return torch.randn(shape) * (shape[1] ** -0.5 if config.tie_word_embeddings else 1)
    if config.model_type == "gpt_oss" and "q_proj" in name:
        gain = 1  # YaRN already scales the scores by 1.8
    return _uneven(shape) * gain * shape[-1] ** -0.5


def _random_model(model_type):
    config = transformers.AutoConfig.for_model(
        **{"model_type": model_type} | _COMMON | MODELS[model_type]
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    )
    torch.manual_seed(0)
    for name, parameter in sorted(model.eval().requires_grad_(False).named_parameters()):
        parameter.copy_(_random_parameter(name, parameter.shape, config).bfloat16())
    return model


def _published_names(model):
    """Return views of the parameters. Most checkpoints store each expert's matrices apart."""
    views = {name: x for name, x in model.named_buffers() if name.endswith("correction_bias")}
    for name, parameter in model.named_parameters():
        stem, _, stack = name.rpartition(".")
        if model.config.model_type != "gpt_oss" and stem.endswith("experts"):
            projections = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            for index, expert in enumerate(parameter):
                for projection, view in zip(
                    projections, expert.chunk(len(projections)), strict=True
                ):
                    views[f"{stem}.{index}.{projection}.weight"] = view
        else:
            views[name] = parameter
    return views


def _quantize_projections(views, quantize):
    """Replace each projection in `views` by its quantized values, and return what to store."""

    def fused(name):
        return re.sub(r"\b(gate|up)_proj", "gate_up", re.sub(r"\b[qkv]_proj", "qkv", name))

    names, peaks, stored = [name for name in views if re.search(_PROJECTIONS, name)], {}, {}
    for name in names:
        peaks[fused(name)] = max(peaks.get(fused(name), 0), views[name].abs().max())
    for name in names:
        parts, values = quantize(views[name], peaks[fused(name)])
        views.pop(name).copy_(values)
        stored |= {name.removesuffix("weight") + suffix: x for suffix, x in parts.items()}
    return stored


def _quantize_stacks(views, quantize):
    """Quantize gpt-oss's experts, which transformers holds as [E, K, N], and nothing else."""
    stored = {}
    for name in [name for name in views if name.endswith("_proj")]:
        weight = views.pop(name).mT
        parts, values = quantize(weight, None)
        weight.copy_(values)
        stored[f"{name}_blocks"] = parts["weight_packed"].unflatten(-1, (-1, 16))
        stored[f"{name}_scales"] = parts["weight_scale"]
    return stored


def write(folder, model_type, format=None, dtype="bfloat16", fp8_cache=False):
    """Write a seeded checkpoint, and return its reference model."""
    model = _random_model(model_type)
    config = json.loads(model.config.to_json_string(use_diff=False))
    config |= {"architectures": [type(model).__name__], "dtype": dtype}
    views, stored = _published_names(model), {}
    if fp8_cache:
        for index, scales in enumerate(_CACHE_SCALES):
            layer = f"model.layers.{index}.self_attn"
            views[f"{layer}.v_proj.weight"].mul_(_V_GAIN)
            views[f"{layer}.o_proj.weight"].div_(_V_GAIN)
            views |= {f"{layer}.{name}": torch.tensor([x]) for name, x in scales.items()}
    if format:
        config["quantization_config"] = FORMATS[format].config | (FP8_CACHE if fp8_cache else {})
        quantize_all = _quantize_stacks if model_type == "gpt_oss" else _quantize_projections
        stored = quantize_all(views, FORMATS[format].quantize)
    stored |= {name: view.to(getattr(torch, dtype)) for name, view in views.items()}
    Folder(config, stored).write(folder)
    return model
