"""Checkpoint folders in each tool's layout, written without cutegen's help, for tests to alter."""

import copy
import json
from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import save_file

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
SIZE, GROUP, EXPERT_COUNT = 128, 32, 3
LAYER = "model.layers.0"
Q_PROJ, EXPERTS = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.experts"


def words(codes):
    """Pack 4-bit codes along the last dimension into int32, the first one lowest."""
    return (codes.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def _pairs(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte()


def _int4(zeros=None, ordered=False):
    codes, scales = torch.randint(16, (SIZE, SIZE)), torch.rand(SIZE, SIZE // GROUP).half()
    zeros = torch.randint(1, 16, scales.shape) if zeros is None else torch.full(scales.shape, zeros)
    columns = torch.arange(SIZE)  # an expert's gate and up must have the same order
    g_idx = ((columns * 37 % SIZE if ordered else columns) // GROUP).int()
    return codes, scales, zeros, g_idx, (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]


# Each writer returns a random layer's tensors by their suffixes, and the values that they encode.
def gptq(zeros=None, ordered=False, offset=1):
    codes, scales, zeros, g_idx, values = _int4(zeros, ordered)
    parts = {"qweight": words(codes).T, "scales": scales.T, "qzeros": words(zeros.T - offset)}
    return parts | {"g_idx": g_idx}, values


def awq():
    def interleaved(codes):
        return words(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    codes, scales, zeros, _, values = _int4()
    return {"qweight": interleaved(codes), "scales": scales.T, "qzeros": interleaved(zeros)}, values


def packed(zeros=None, ordered=False):
    codes, scales, points, g_idx, values = _int4(zeros, ordered)
    parts = {"weight_packed": words(codes), "weight_scale": scales}
    parts["weight_shape"] = torch.tensor(codes.shape)
    if zeros is None:
        parts["weight_zero_point"] = words(points.T).T
    if ordered:
        parts["weight_g_idx"] = g_idx
    return parts, values


def fp8(part="weight_scale_inv", shape=(1, 1)):
    codes, scale = torch.randn(SIZE, SIZE).to(E4M3), 2.0 ** -torch.randint(1, 9, shape)
    return {"weight": codes, part: scale}, codes.float() * scale


def nvfp4(modelopt):
    codes, scales = torch.randint(16, (SIZE, SIZE)), (torch.rand(SIZE, SIZE // 16) * 400).to(E4M3)
    whole = 2.0 ** -torch.randint(8, 14, ())
    if modelopt:
        parts = {"weight": _pairs(codes), "weight_scale_2": whole, "input_scale": torch.rand(())}
    else:
        parts = {"weight_packed": _pairs(codes), "weight_global_scale": 1 / whole[None]}
    values = E2M1[codes] * scales.float().repeat_interleave(16, 1) * whole
    return parts | {"weight_scale": scales}, values


def _mxfp4_stack(rows):
    codes = torch.randint(16, (EXPERT_COUNT, rows, SIZE))
    exponents = torch.randint(118, 126, (EXPERT_COUNT, rows, SIZE // 32))
    parts = {"blocks": _pairs(codes).unflatten(-1, (-1, 16)), "scales": exponents.byte()}
    return parts, E2M1[codes] * 2.0 ** (exponents - 127).repeat_interleave(32, -1)


def deepseek_fp4(scale_dtype):
    parts, values = _mxfp4_stack(SIZE)
    scale = parts["scales"][0].view(torch.float8_e8m0fnu)
    scale = scale.view(scale_dtype) if scale_dtype.itemsize == 1 else scale.to(scale_dtype)
    return {"weight": parts["blocks"][0].flatten(1).view(torch.int8), "scale": scale}, values[0]


def group(*targets, **weights):
    plain = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
    return {"targets": list(targets), "weights": plain | {"observer": "minmax"} | weights}


def compressed(*groups, format="pack-quantized", **more):
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": named} | more


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
_CHANNELS = group("Linear", type="float", num_bits=8, strategy="channel", group_size=None)
_FP4_GROUPS = group("Linear", type="float", strategy="tensor_group", group_size=16)
FORMATS = {
    "gptq": (GPTQ | {"sym": False, "desc_act": True}, lambda: gptq(ordered=True)),
    "gptq_v2": (
        GPTQ | {"format": "gptq_v2", "checkpoint_format": "gptq_v2", "dynamic": {"-:lm_head": {}}},
        lambda: gptq(zeros=8, offset=0),
    ),
    "awq": (AWQ, awq),
    "packed": (
        compressed(group("Linear", symmetric=False, actorder="group"), ignore=["lm_head"]),
        lambda: packed(ordered=True),
    ),
    "fp8_channels": (
        compressed(_CHANNELS, format="float-quantized"),
        lambda: fp8("weight_scale", (SIZE, 1)),
    ),
    "fp8_blocks": (FP8, fp8),
    "nvfp4": (compressed(_FP4_GROUPS, format="nvfp4-pack-quantized"), lambda: nvfp4(False)),
    "modelopt": (MODELOPT, lambda: nvfp4(True)),
    "gpt_oss": ({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, None),
}


@dataclass
class Folder:
    """What a folder holds. `values` has the weight that each quantized layer stands for."""

    config: dict
    tensors: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)

    def put(self, name, layer):
        parts, self.values[name] = layer
        self.tensors.pop(f"{name}.weight", None)
        self.tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        return self

    def drop(self, prefix):
        self.tensors = {k: x for k, x in self.tensors.items() if not k.startswith(prefix)}
        return self

    def copy(self):
        return Folder(copy.deepcopy(self.config), dict(self.tensors), dict(self.values))

    def write(self, path, shards=1, index=False):
        path.mkdir(exist_ok=True)
        write_json(path / "config.json", self.config)
        files = [f"model-{x + 1:05}-of-{shards:05}.safetensors" for x in range(shards)]
        files = files if shards > 1 else ["model.safetensors"]
        places = {name: files[x % shards] for x, name in enumerate(sorted(self.tensors))}
        for file in files:
            write_tensors(path / file, {k: x for k, x in self.tensors.items() if places[k] == file})
        if index:
            write_json(path / "model.safetensors.index.json", {"weight_map": places})
        return path


def write_json(path, values):
    path.write_text(json.dumps(values))


def write_tensors(path, tensors):
    save_file({name: x.contiguous().clone() for name, x in tensors.items()}, path)


def one_layer(settings, layer, name="layer"):
    return Folder({"quantization_config": copy.deepcopy(settings)}).put(name, layer)


def in_floats(model_type, **changes):
    """Return a model of one layer, whose every linear layer is SIZE x SIZE."""
    torch.manual_seed(0)
    sizes = {
        "vocab_size": SIZE, "hidden_size": SIZE, "intermediate_size": SIZE, "head_dim": 64,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2,
        "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip
    config = transformers.AutoConfig.for_model(model_type, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return Folder(json.loads(config.to_json_string(use_diff=False)), dict(model.state_dict()))


def quantized(format):
    """Return an MoE model in one of FORMATS."""
    settings, writer = FORMATS[format]
    routing = {"num_local_experts": EXPERT_COUNT, "num_experts_per_tok": 2}
    if format == "gpt_oss":
        folder = in_floats("gpt_oss", **routing)
        for stack, rows in (("gate_up_proj", 2 * SIZE), ("down_proj", SIZE)):
            name = f"{EXPERTS}.{stack}"
            del folder.tensors[name]
            parts, folder.values[name] = _mxfp4_stack(rows)
            folder.tensors |= {f"{name}_{part}": tensor for part, tensor in parts.items()}
    else:
        folder = in_floats("qwen3_moe", moe_intermediate_size=SIZE, **routing).drop(EXPERTS)
        folder.put(Q_PROJ, writer())
        for expert in range(EXPERT_COUNT):
            for projection in ("gate_proj", "up_proj", "down_proj"):
                folder.put(f"{EXPERTS}.{expert}.{projection}", writer())
    folder.config["quantization_config"] = copy.deepcopy(settings)
    return folder
