"""Writes the folders in data/tools with the quantization tools themselves. No GPU is needed.

    python tests/tool_checkpoints.py tests/data/tools
    python tests/tool_checkpoints.py /tmp/smol HuggingFaceTB/SmolLM2-135M-Instruct

Run it in an environment that has nvidia-modelopt 0.49, auto-round 0.16, llmcompressor 0.15 and
autoawq 0.2.9. The first form takes tiny random models, and the second a Llama for every case that
suits one. Each folder also gets `logits.npy`: the logits for IDS, from the weights as the tool
dequantizes them and with activations that are not quantized. Where the tool simulates 8-bit
activations on a CPU, `rounded.npy` has its logits with those. `test_tool_checkpoints.py` compares
them, and reads the folders under CUTEGEN_TEST_CHECKPOINTS too.
"""

import copy
import json
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

IDS = torch.tensor([[1, 20, 7, 30, 12, 5, 9, 25]])
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SIZES = {
    "vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.1,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_KEPT = "config.json", "hf_quant_config.json", "model.safetensors", "logits.npy", "rounded.npy"
_MOE = {"num_local_experts": 2, "num_experts_per_tok": 2}
_BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 1, "head_dim": 128}


def tiny(model_type="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias, std=0.1)
    model.save_pretrained(folder := tempfile.mkdtemp())
    return folder


def _save_rounded(folder, logits):
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "rounded.npy", logits.half().numpy())


def _parameter(model, name):
    """Return the weight of this stored name, which may be one expert's part of a stack."""
    if not (found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)_proj\.weight", name)):
        return model.get_parameter(name)
    experts, index = model.get_submodule(found[1]), int(found[2])
    if found[3] == "down":
        return experts.down_proj[index]
    return experts.gate_up_proj[index].chunk(2)[found[3] == "up"]


def _with_weights(model, weights):
    """Return the logits with these weights, each of which must be near the one it replaces."""
    model = model.float()
    for name, values in weights.items():
        original = _parameter(model, name)
        assert (values - original).norm() < 0.2 * original.norm(), name
        original.copy_(values)
    return model(IDS).logits


def modelopt(model, folder, preset, *overrides, cache=False):
    """Each override is a pattern of layers and their own preset."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config, original = copy.deepcopy(getattr(mtq, preset)), copy.deepcopy(model)
    for pattern, other in overrides:
        for entry in getattr(mtq, other)["quant_cfg"]:
            if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                config["quant_cfg"].append(
                    entry | {"quantizer_name": pattern + entry["quantizer_name"]}
                )
    if cache:
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    mtq.quantize(model, config, lambda model: model(IDS))
    if preset in ("FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG") and not cache:
        _save_rounded(folder, model(IDS).logits)
    export_hf_checkpoint(model, export_dir=folder)
    stored, weights = load_file(folder / "model.safetensors"), {}
    for name in (x for x in stored if x.endswith("weight_scale")):
        is_stack = name.endswith("_weight_scale")
        weight = name.removesuffix("_weight_scale" if is_stack else "_scale")
        parts = [x.mT if x.ndim == 3 else x for x in (stored[weight], stored[name])]
        values = _modelopt_values(*parts, stored.get(f"{name}_2"))
        weights[weight] = values.mT if is_stack else values
    return _with_weights(original, weights)


def _modelopt_values(codes, scale, global_scale):
    from modelopt.torch.quantization import qtensor

    codes, scale = codes.contiguous(), scale.contiguous()
    shape = torch.Size(
        [*codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype == torch.uint8 else 1)]
    )
    if global_scale is not None:
        kind, options = (
            qtensor.NVFP4QTensor,
            {"double_scale": global_scale, "block_sizes": {-1: 16}},
        )
    elif codes.dtype == torch.uint8:
        kind, options, scale = qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}, scale.view(-1, 1)
    elif scale.dtype == torch.uint8:
        kind, options = qtensor.MXFP8QTensor, {}
    elif scale.ndim == 4:
        kind, options = qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}
        scale = scale[:, 0, :, 0]
    else:
        kind, options = qtensor.FP8QTensor, {}
        scale = scale[:, None] if scale.shape == codes.shape[:1] == shape[:-1] else scale
    return kind(shape, torch.float32, codes).dequantize(torch.float32, scale=scale, **options)


def auto_round(model, folder, format="auto_round", **options):
    from auto_round import AutoRound

    def tool():
        fixed = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}
        return AutoRound(copy.deepcopy(model), tokenizer, **fixed, **copy.deepcopy(options))

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    rounded, layers = tool().quantize()  # Saving packs the layers at once, so it is a second run.
    weights = {f"{x}.weight": rounded.get_submodule(x).weight.float() for x in layers}
    tool().quantize_and_save(place := tempfile.mkdtemp(), format=format)
    shutil.copytree(next(Path(place).rglob("config.json")).parent, folder, dirs_exist_ok=True)
    return _with_weights(model, weights)


def llm_compressor(model, folder, preset, transform=None, inputs=None, **options):
    """`inputs` has changes to the preset's settings for activations."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers import quantization
    from llmcompressor.modifiers import transform as transforms

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = 32
    if inputs:
        settings = scheme.input_activations
        scheme.input_activations = type(settings)(**settings.model_dump() | inputs)
    recipe = [getattr(transforms, transform)(**options)] if transform else []
    recipe.append(
        quantization.QuantizationModifier(
            config_groups={"a": scheme}, ignore=["lm_head", "re:.*mlp.gate$"]
        )
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    data = {"pipeline": "datafree"}
    if scheme.input_activations and not scheme.input_activations.dynamic:
        samples = {"input_ids": IDS.tolist(), "attention_mask": torch.ones_like(IDS).tolist()}
        data = {"pipeline": "basic", "dataset": Dataset.from_dict(samples)}
    oneshot(model=model, recipe=recipe, processor=tokenizer, **data)
    if preset in ("FP8", "FP8_DYNAMIC", "W8A8"):
        _save_rounded(folder, model(IDS).logits)
    layers = {
        x: x.quantization_scheme for x in model.modules() if hasattr(x, "quantization_scheme")
    }
    for layer, own in layers.items():
        layer.quantization_scheme = own.model_copy(update={"input_activations": None})
    for attention in (x for x in model.modules() if hasattr(x, "R3_k_cache")):
        attention.impl.register_forward_pre_hook(_rotate_keys)
    logits = model(IDS).logits
    for layer, own in layers.items():
        layer.quantization_scheme = own
    model.save_pretrained(folder, save_compressed=True)
    return logits


def _rotate_keys(_, arguments):
    """Run the tool's transform of keys, whose own hook transformers 5.27 no longer calls."""
    attention, query, key, *others = arguments
    return attention, query, attention.R3_k_cache(key), *others


def auto_awq(model, folder):
    """AutoAWQ's search needs an older transformers, so it is given the scales to apply and pack."""
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.quantize.scale import apply_scale
    from transformers.activations import NewGELUActivation

    block = model.model.layers[0]
    block.mlp.act = NewGELUActivation()
    apply_scale(block, [("mlp.act", ["mlp.c_proj"], torch.randn(64).mul(0.5).exp().half())])
    layer, settings = block.mlp.c_proj, SimpleNamespace(w_bit=4, group_size=32, zero_point=True)
    layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(
        settings, layer.weight.data
    )
    logits = model(IDS).logits
    block.mlp.c_proj = WQLinear_GEMM.from_linear(
        layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    _save(model, folder, model.state_dict(), transformers.AwqConfig(bits=4, group_size=32))
    return logits


def transformers_fp8(model, folder, layers, method="fp8", **settings):
    """transformers' own FP8 quantizer, on the weights that have `layers` in their names."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(**settings)
    config.quant_method = method
    quantizer, tensors, weights = (
        SimpleNamespace(quantization_config=config),
        model.state_dict(),
        {},
    )
    for name in [x for x in tensors if layers in x]:
        tensors |= Fp8Quantize(quantizer).convert({name: tensors[name]})
        parts = tensors[name], tensors[f"{name}_scale_inv"]
        weights[name] = Fp8Dequantize(quantizer)._dequantize_one(*parts).float()
    _save(model, folder, tensors, config)
    return _with_weights(model, weights)


def fbgemm(model, folder):
    """transformers writes the layout. FBGEMM's row-wise quantizer needs a GPU, so this has one."""
    from transformers.integrations import fbgemm_fp8

    def per_row(weight):
        scale = weight.float().abs().amax(-1) / 448
        return (weight / scale[:, None]).to(torch.float8_e4m3fn), scale

    fbgemm_fp8.quantize_fp8_per_row, tensors, weights = per_row, model.state_dict(), {}
    converted = copy.deepcopy(model)  # The quantizer goes by the class of a stack's module.
    for experts in (x for name, x in converted.named_modules() if name.endswith(".experts")):
        experts.__class__ = fbgemm_fp8.FbgemmFp8Llama4TextExperts
    for name in [x for x in tensors if x.endswith(("_proj.weight", "_proj"))]:
        tensors |= fbgemm_fp8.FbgemmFp8Quantize(None).convert({name: [tensors[name]]}, converted)
        scale = tensors[f"{name}_scale"]
        weights[name] = tensors[name].float() * (
            scale.flatten(1)[:, None] if scale.ndim == 3 else scale
        )
    _save(model, folder, tensors, transformers.FbgemmFp8Config())
    return _with_weights(model, weights)


def _save(model, folder, tensors, settings):
    folder.mkdir(parents=True, exist_ok=True)
    config = model.config.to_dict() | {
        "_name_or_path": "",
        "quantization_config": settings.to_dict(),
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file({k: x.contiguous().clone() for k, x in tensors.items()}, folder / "model.safetensors")


_OWN_BITS = {"model.layers.0.mlp.up_proj": {"bits": 8}, "q_proj": {"bits": 16}}
_SPIN = {"rotations": ["R1", "R2", "R3", "R4"], "transform_block_size": 32}
_QUIP = {"rotations": ["v", "u"], "transform_type": "random-hadamard"}
_SAMPLES = {"dataset": [IDS], "nsamples": 1, "seqlen": IDS.shape[1], "batch_size": 1}
_STATIC = {"strategy": "tensor", "dynamic": False, "observer": "minmax"}
_MX_BLOCKS = {"weight_block_size": (1, 32), "scale_fmt": "ue8m0"}
_SMALL_MOE = {"model_type": "qwen3_moe", "moe_intermediate_size": 32, **_MOE}
_GPT_OSS = {"model_type": "gpt_oss", "intermediate_size": 32, **_MOE}
_LLAMA4 = {
    "model_type": "llama4_text",
    "intermediate_size": 32,
    "intermediate_size_mlp": 64,
    "num_local_experts": 2,
}
_QWEN_MOE = {"model_type": "qwen3_moe", "moe_intermediate_size": 128, "hidden_size": 128, **_MOE}
# Each case's writer, and the changes to the tiny Llama that it quantizes.
CASES = {
    "modelopt_fp8_pb_wo": (partial(modelopt, preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"), _BLOCKS),
    "modelopt_w4a16_nvfp4": (partial(modelopt, preset="W4A16_NVFP4_CFG"), {}),
    "modelopt_mxfp4": (partial(modelopt, preset="MXFP4_DEFAULT_CFG"), {}),
    "modelopt_w4a8_mxfp4": (partial(modelopt, preset="W4A8_MXFP4_FP8_CFG"), {}),
    "modelopt_mxfp8": (partial(modelopt, preset="MXFP8_DEFAULT_CFG"), {}),
    "modelopt_fp8": (partial(modelopt, preset="FP8_DEFAULT_CFG"), {}),
    "modelopt_fp8_channel": (partial(modelopt, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG"), {}),
    "modelopt_w4a16_mxfp4": (partial(modelopt, preset="MXFP4_MLP_WEIGHT_ONLY_CFG"), {}),
    "modelopt_fp8_with_cache": (partial(modelopt, preset="FP8_DEFAULT_CFG", cache=True), {}),
    "modelopt_mixed": (
        lambda *x: modelopt(*x, "W4A16_NVFP4_CFG", ("*self_attn", "FP8_DEFAULT_CFG")),
        {},
    ),
    "modelopt_nvfp4_stacks": (partial(modelopt, preset="W4A16_NVFP4_CFG"), _GPT_OSS),
    "modelopt_fp8_experts": (partial(modelopt, preset="FP8_DEFAULT_CFG"), _SMALL_MOE),
    "modelopt_fp8_stacks": (partial(modelopt, preset="FP8_DEFAULT_CFG"), _GPT_OSS),
    "modelopt_llama4_stacks": (partial(modelopt, preset="W4A16_NVFP4_CFG"), _LLAMA4),
    "auto_round_gptq": (partial(auto_round, group_size=32, layer_config=_OWN_BITS), {}),
    "auto_round_awq": (partial(auto_round, group_size=64, sym=False), {}),
    "auto_round_mxfp4": (partial(auto_round, scheme="MXFP4"), {}),
    "auto_round_nvfp4": (partial(auto_round, scheme="NVFP4", **_SAMPLES), {}),
    "auto_round_mxfp8": (partial(auto_round, scheme="MXFP8"), {}),
    "auto_round_gptqmodel": (
        partial(auto_round, format="auto_round:gptqmodel", group_size=32, sym=False),
        {},
    ),
    "compressed_w4a8": (partial(llm_compressor, preset="W4A8"), {}),
    "compressed_w4afp8": (partial(llm_compressor, preset="W4AFP8"), {}),
    "compressed_w8a8": (partial(llm_compressor, preset="W8A8"), {}),
    "compressed_w8a8_static": (partial(llm_compressor, preset="W8A8", inputs=_STATIC), {}),
    "compressed_w8a8_asymmetric": (
        partial(llm_compressor, preset="W8A8", inputs=_STATIC | {"symmetric": False}),
        {},
    ),
    "compressed_w8a8_experts": (partial(llm_compressor, preset="W8A8"), _SMALL_MOE),
    "compressed_fp8": (partial(llm_compressor, preset="FP8_DYNAMIC"), {}),
    "compressed_fp8_static_experts": (partial(llm_compressor, preset="FP8"), _SMALL_MOE),
    "compressed_mxfp8": (partial(llm_compressor, preset="MXFP8"), {}),
    "compressed_mxfp4_fp8": (partial(llm_compressor, preset="MXFP4XFP8"), {}),
    "compressed_random_matrix": (
        partial(
            llm_compressor,
            preset="W4A16",
            transform="QuIPModifier",
            rotations=["v"],
            transform_type="random-matrix",
            transform_block_size=4,
        ),
        {},
    ),
    "compressed_quip": (
        partial(llm_compressor, preset="W4A16", transform="QuIPModifier", **_QUIP),
        {},
    ),
    "compressed_spinquant": (
        partial(llm_compressor, preset="W4A16", transform="SpinQuantModifier", **_SPIN),
        {"num_hidden_layers": 2},
    ),
    "awq_act_scales": (auto_awq, {"model_type": "starcoder2"}),
    "transformers_fp8_stacks": (
        partial(transformers_fp8, layers=".experts.", scale_fmt="ue8m0"),
        _QWEN_MOE,
    ),
    "transformers_fp8_tensor": (
        partial(transformers_fp8, layers="_proj.w", weight_block_size=None),
        {},
    ),
    "transformers_mxfp8": (
        partial(transformers_fp8, layers="_proj.w", method="mxfp8", **_MX_BLOCKS),
        {},
    ),
    "transformers_fbgemm_stacks": (fbgemm, _LLAMA4),
    "transformers_fbgemm": (fbgemm, {}),
}


@torch.no_grad()
def write(name, out, source=None):
    writer, changes = CASES[name]
    if source and "model_type" in changes:
        return
    folder = Path(out) / name
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source or tiny(**changes), dtype=torch.float16
    )
    logits = writer(model, folder)
    np.save(folder / "logits.npy", logits.half().numpy())
    for path in folder.iterdir():
        if path.name not in _KEPT:
            path.unlink()


if __name__ == "__main__":
    for case in CASES:
        write(case, *sys.argv[1:])
