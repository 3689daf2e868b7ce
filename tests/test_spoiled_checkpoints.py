"""However a good checkpoint is spoiled, loading gives the right weights or a CheckpointError."""

import copy
import json
import random

import pytest
import stand_ins
import torch
import writers
from safetensors.torch import load_file
from writers import EXPERT_COUNT, EXPERTS, FORMATS, SIZE, write_json, write_tensors

from cutegen import CheckpointError, nn

ROUNDS = 4
# Every tool's names for a layer's tensors, and some names of features that cutegen lacks.
PARTS = (
    "weight", "qweight", "qzeros", "scales", "g_idx", "weight_packed", "weight_scale", "scale",
    "weight_scale_inv", "weight_scale_2", "weight_global_scale", "weight_zero_point",
    "weight_g_idx", "pre_quant_scale", "lora_A.weight", "R4_input.weight", "act.scales",
)  # fmt: skip
OTHER_VALUES = (True, False, 8, 64, -1, "gptq_v2", "fp8", "other", [64, 64], {"rank": 4})


def pick(rng, items):
    return rng.choice(sorted(items))


def tensor_of(rng, folder):
    """Pick among the quantized layers' tensors more often than among the rest."""
    quantized = [name for name in folder.tensors if name.startswith(tuple(folder.values))]
    return pick(rng, quantized if rng.random() < 0.7 else folder.tensors)


def objects_in(settings):
    yield settings
    for value in settings.values():
        if isinstance(value, dict) and value:
            yield from objects_in(value)


def key_of(rng, settings):
    return rng.choice([(holder, key) for holder in objects_in(settings) for key in holder])


def add_tensor(rng, folder, path):
    layer = tensor_of(rng, folder).rpartition(".")[0]
    name = pick(rng, {f"{layer}.{part}" for part in PARTS} - set(folder.tensors))
    folder.tensors[name] = torch.rand(SIZE) + 1
    folder.write(path)


def rename_tensor(rng, folder, path):
    old = tensor_of(rng, folder)
    new = pick(rng, {f"{old.rpartition('.')[0]}.{part}" for part in PARTS} - set(folder.tensors))
    folder.tensors[new] = folder.tensors.pop(old)
    folder.write(path)


def drop_tensor(rng, folder, path):
    del folder.tensors[tensor_of(rng, folder)]
    folder.write(path)


def duplicate_tensor(rng, folder, path):
    folder.write(path, shards=2, index=rng.random() < 0.5)
    name = tensor_of(rng, folder)
    for file in path.glob("*.safetensors"):
        if name not in (tensors := load_file(file)):
            write_tensors(file, tensors | {name: torch.zeros_like(folder.tensors[name])})


def drop_expert(rng, folder, path):
    if f"{EXPERTS}.gate_up_proj" in folder.values:  # they are stacked
        folder.tensors |= {k: x[1:] for k, x in folder.tensors.items() if k.startswith(EXPERTS)}
    folder.drop(f"{EXPERTS}.{rng.randrange(EXPERT_COUNT)}.").write(path)


def drop_file(rng, folder, path):
    folder.write(path, shards=3, index=rng.random() < 0.5)
    pick(rng, path.glob("*.safetensors")).unlink()


def spoil_index(rng, folder, path):
    file = folder.write(path, shards=2, index=True) / "model.safetensors.index.json"
    places, name = json.loads(file.read_text())["weight_map"], tensor_of(rng, folder)
    other = pick(rng, set(places.values()) - {places.pop(name)})
    write_json(file, {"weight_map": places | rng.choice([{}, {name: other}])})


def add_key(rng, folder, path):
    holder, _ = key_of(rng, folder.config["quantization_config"])
    holder["smoothing"] = rng.choice(OTHER_VALUES)
    folder.write(path)


def rename_key(rng, folder, path):
    holder, key = key_of(rng, folder.config["quantization_config"])
    holder[f"{key}_2"] = holder.pop(key)
    folder.write(path)


def drop_key(rng, folder, path):
    holder, key = key_of(rng, folder.config["quantization_config"])
    del holder[key]
    folder.write(path)


def duplicate_key(rng, folder, path):
    """Repeat the settings in a file of their own, and change a value in one of the two places."""
    both = [folder.config["quantization_config"]]
    both.append(copy.deepcopy(both[0]))
    holder, key = key_of(rng, rng.choice(both))
    holder[key] = rng.choice(OTHER_VALUES)
    file = rng.choice(["quantize_config.json", "quant_config.json", "hf_quant_config.json"])
    write_json(folder.write(path) / file, both[1])


# After these, no set of weights is known to be the right one.
FATAL = add_tensor, duplicate_tensor, drop_expert, drop_file, add_key
SPOILERS = *FATAL, rename_tensor, drop_tensor, spoil_index, rename_key, drop_key, duplicate_key


def probe_experts(layer):
    """Send each unit vector to each expert."""
    x, ids = torch.eye(SIZE).repeat(EXPERT_COUNT, 1), torch.arange(EXPERT_COUNT)
    routes = torch.ones(len(x), 1), ids.repeat_interleave(SIZE)[:, None]
    return nn.Experts.forward(layer, x.bfloat16(), *routes)


def whole_model(path):
    """Equal weights may be packed in several ways, so cutegen's layers give their results."""
    model = nn.from_pretrained(path, device="cpu")
    found = dict(model.named_parameters())
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Experts):
            found[name] = probe_experts(layer)
        elif isinstance(layer, nn.MarlinLinear | nn.BlockwiseLinear | nn.ScaledLinear):
            found[name] = layer(torch.eye(SIZE).bfloat16())
    return found


def experts_alone(path):
    return probe_experts(nn.Checkpoint(path).experts(EXPERTS))


@pytest.mark.parametrize("format", FORMATS)
def test_a_spoiled_checkpoint_is_right_or_refused(format, tmp_path, monkeypatch):
    stand_ins.plain_ops(monkeypatch)
    good = writers.quantized(format)
    checkpoint = nn.Checkpoint(good.write(tmp_path / "good", shards=2, index=True))
    for name, values in good.values.items():
        torch.testing.assert_close(checkpoint.weight(name).dequantize(), values)
    right = {load: load(tmp_path / "good") for load in (whole_model, experts_alone)}
    for spoil in SPOILERS:
        for turn in range(ROUNDS):
            seed = f"{format}-{spoil.__name__}-{turn}"
            spoil(random.Random(seed), good.copy(), tmp_path / seed)
            for load, expected in right.items():
                try:
                    found = load(tmp_path / seed)
                except CheckpointError:
                    continue
                assert load is experts_alone or spoil not in FATAL, f"{seed} was not refused"
                message = f"{seed} gave other weights through {load.__name__}"
                torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=message)
