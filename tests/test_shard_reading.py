"""A rank reads only its part of a layer, and gets what it would from the whole one."""

import gc
import itertools
import math
import os
import re
from random import Random

import pytest
import test_checkpoint_folders as folders
import torch
import writers
from test_checkpoints import NAMES
from test_tool_checkpoints import DATA

import cutegen
from benchmarks import loading
from cutegen import CheckpointError, nn
from cutegen.model.architecture import Deployment, survey
from cutegen.model.config import Config
from cutegen.nn import _shards
from cutegen.nn._shards import StoredMatrix, gather
from cutegen.nn._tensors import Tensors
from cutegen.quant import tiles
from cutegen.quant.stacks import stack

SIZE = 768
SMALL_LINEAR = 3584, 8192  # Eight ranks each get 448 rows, which cut FP8 blocks, or 1024 columns.
PROJECTIONS, STACKS = ("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj")


def fp8_blocks():
    codes, scales = torch.randn(SIZE, SIZE).to(writers.E4M3), torch.rand(SIZE // 128, SIZE // 128)
    return {"weight": codes, "weight_scale_inv": scales}, None


FORMATS = {name: each for name, each in writers.FORMATS.items() if name != "gpt_oss"} | {
    "fp8_blocks": (writers.FP8, fp8_blocks),
    "gptq_placeholders": (writers.GPTQ, lambda: writers.gptq(zeros=8)),
    "packed_symmetric": (writers.compressed(writers.group("Linear")), lambda: writers.packed(8)),
}


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(writers, "SIZE", SIZE)
    monkeypatch.setattr(tiles, "_CPU_TILE_CODES", 3 << 13)


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, original = [], Tensors.read

    def read(self, name, index):
        sizes.append((values := original(self, name, index)).nbytes)
        return values

    monkeypatch.setattr(Tensors, "read", read)
    return sizes


def assert_same(layer, expected):
    state, wanted = layer.state_dict(), expected.state_dict()
    assert state.keys() == wanted.keys()
    for name, values in state.items():
        assert torch.equal(values, wanted[name]), name


def span(size, rank, world_size):
    return rank * size // world_size, (rank + 1) * size // world_size


def check_linear_shards(checkpoint, world_size, bias=None):
    whole = checkpoint.weight("layer")
    for split, dim in (("outputs", 0), ("inputs", 1)):
        for rank in range(world_size if whole.shape[dim] % world_size == 0 else 0):
            layer = checkpoint.linear("layer", split=split, rank=rank, world_size=world_size)
            start, stop = span(whole.shape[dim], rank, world_size)
            own = bias if bias is None else bias * (rank == 0) if dim else bias[start:stop]
            assert_same(layer, type(layer)(whole.shard(dim, start, stop), own))


def experts_folder(settings, layers):
    folder = writers.Folder({"quantization_config": settings})
    for expert, write in enumerate(layers):
        for projection in PROJECTIONS:
            folder.put(f"experts.{expert}.{projection}", write())
    return folder


def stacks_of(checkpoint, experts):
    return [stack([checkpoint.weight(f"experts.{e}.{x}") for e in experts]) for x in PROJECTIONS]


@pytest.mark.parametrize("world_size", [1, 3, 16])  # 16 ranks cut groups, blocks and words
@pytest.mark.parametrize("format", FORMATS)
def test_a_linear_shard_has_the_bytes_of_the_whole_weights_shard(format, world_size, tmp_path):
    settings, write = FORMATS[format]
    folder = writers.one_layer(settings, write())
    folder.tensors["layer.bias"] = bias = torch.randn(SIZE).half()
    check_linear_shards(nn.Checkpoint(folder.write(tmp_path)), world_size, bias)


@pytest.mark.parametrize("format", ["gptq", "awq"])
def test_a_tensor_of_k_rows_is_read_in_bands(format, tmp_path, monkeypatch):
    monkeypatch.setattr(_shards, "_BAND_TILES", 1)
    settings, write = FORMATS[format]
    checkpoint = nn.Checkpoint(writers.one_layer(settings, write()).write(tmp_path))
    for world_size in (1, 2, 4):
        check_linear_shards(checkpoint, world_size)


@pytest.mark.parametrize("name", [x for x in NAMES if x != "mxfp4_gpt_oss"])
def test_shards_of_the_tools_own_tensors(name, tmp_path):
    folders.write(tmp_path, name)
    for world_size in (1, 2, 4):
        check_linear_shards(nn.Checkpoint(tmp_path), world_size)


@pytest.mark.parametrize(
    ("format", "group_size"),
    [("int4", 32), ("int8", None), ("int4", 384), ("fp8-block", 128), ("mxfp4", 32), ("nvfp4", 16)],
)
def test_floats_are_quantized_as_the_whole_matrix_would_be(format, group_size, tmp_path):
    writers.Folder({}, {"layer.weight": torch.randn(SIZE, SIZE).half()}).write(tmp_path)
    for world_size in (3, 4):
        check_linear_shards(
            nn.Checkpoint(tmp_path, format=format, group_size=group_size), world_size
        )


@pytest.mark.parametrize("format", ["fp8-block", "nvfp4"])
def test_floats_of_odd_sizes_are_quantized_as_the_whole_matrix_would_be(format, tmp_path):
    writers.Folder({}, {"layer.weight": torch.randn(300, 1044).half()}).write(tmp_path)
    for world_size in (1, 3):
        check_linear_shards(nn.Checkpoint(tmp_path, format=format), world_size)


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_nvfp4_refuses_a_value_in_another_ranks_shard(value, tmp_path):
    weight = torch.randn(SIZE, SIZE).half()
    weight[-1, -1] = value
    folder = writers.Folder({}, {"layer.weight": weight}).write(tmp_path)
    with pytest.raises(CheckpointError, match="must be finite"):
        nn.Checkpoint(folder, format="nvfp4").linear("layer", split="outputs", world_size=2)


@pytest.mark.parametrize("split", ["outputs", "inputs"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_rank_reads_little_more_than_its_share(format, split, tmp_path, bytes_read):
    settings, write = FORMATS[format]
    folder = writers.one_layer(settings, write())
    nn.Checkpoint(folder.write(tmp_path)).linear("layer", split=split, rank=4, world_size=6)
    # Under act-order a shard of K needs every group's scales.
    assert 0 < sum(bytes_read) < sum(x.nbytes for x in folder.tensors.values()) / 3


@pytest.mark.parametrize("format", FORMATS)
def test_a_shard_of_experts_has_the_bytes_of_the_whole_layers_shard(format, tmp_path):
    settings, write = FORMATS[format]
    checkpoint = nn.Checkpoint(experts_folder(settings, [write] * 2).write(tmp_path))
    gate, up, down = stacks_of(checkpoint, range(2))
    dtype = writers.E4M3 if format == "fp8_blocks" else None
    for rank, world_size in ((0, 1), (1, 3), (0, 16), (5, 16)):
        part = span(SIZE, rank, world_size)
        shards = gate.shard(1, *part), up.shard(1, *part), down.shard(2, *part)
        layer = checkpoint.experts("experts", split="inner", rank=rank, world_size=world_size)
        assert_same(layer, nn.Experts(cutegen.pack_experts(*shards, activation_dtype=dtype)))


@pytest.mark.parametrize(("split", "world_size"), [("inner", 16), ("inner", 3), ("experts", 2)])
def test_a_shard_of_gpt_oss_stacks(split, world_size, tmp_path, bytes_read):
    folder = writers.quantized("gpt_oss")
    biases = [folder.tensors[f"{writers.EXPERTS}.{x}_bias"].normal_() for x in STACKS]
    checkpoint = nn.Checkpoint(folder.write(tmp_path))
    own = nn._ranks.Rank(split, 1, world_size)
    matrices = checkpoint._expert_matrices(writers.EXPERTS, own)
    both, down = (folder.values[f"{writers.EXPERTS}.{x}"] for x in STACKS)
    assert sum(bytes_read) < (both.numel() + down.numel()) / 2 * 0.4
    kept, inner = slice(2, 3), slice(None)
    if split == "inner":
        kept, inner = slice(None), slice(*span(SIZE, 1, world_size))
    for first, matrix in enumerate((matrices.gate, matrices.up)):
        assert torch.equal(matrix.weight.dequantize(), both[:, first::2][kept, inner])
        assert torch.equal(matrix.bias, biases[0][:, first::2][kept, inner])
    assert torch.equal(matrices.down.weight.dequantize(), down[kept, :, inner])
    assert torch.equal(matrices.down.bias, biases[1][kept] * (split == "experts"))
    with pytest.raises(cutegen.ArgumentError, match="is a stack of experts"):
        checkpoint.linear(f"{writers.EXPERTS}.down_proj")


@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize("format", ["fp8", "floats"])
def test_a_shard_of_stacks_with_the_gate_rows_first(format, inputs_first, tmp_path, bytes_read):
    tensors, weights = {}, []
    for name, shape in zip(STACKS, [(2, 2 * SIZE, 256), (2, 256, SIZE)], strict=True):
        values, scales = torch.randn(shape).half(), torch.rand(2, shape[1] // 128, shape[2] // 128)
        if format == "fp8":
            parts = {"": values.to(writers.E4M3), "_scale_inv": scales}
            weights.append(cutegen.QuantizedWeight.from_fp8(*parts.values()))
        else:
            parts = {"": values}
            weights.append(cutegen.quantize_weight(values, "int4"))
        tensors |= {f"experts.{name}{k}": x.mT if inputs_first else x for k, x in parts.items()}
    config = {"quantization_config": writers.FP8 if format == "fp8" else None}
    checkpoint = nn.Checkpoint(writers.Folder(config, tensors).write(tmp_path), format="int4")
    (both, down), dtype = weights, writers.E4M3 if format == "fp8" else None
    for world_size in (3, 16):
        bytes_read.clear()
        layer = checkpoint.experts("experts", split="inner", rank=2, world_size=world_size)
        assert sum(bytes_read) < 0.34 * sum(x.nbytes for x in tensors.values())
        start, stop = span(SIZE, 2, world_size)
        gate, up = (both.shard(1, first + start, first + stop) for first in (0, SIZE))
        packed = cutegen.pack_experts(gate, up, down.shard(2, start, stop), activation_dtype=dtype)
        assert_same(layer, nn.Experts(packed))


@pytest.mark.parametrize("folder", sorted(DATA.iterdir()), ids=lambda folder: folder.name)
def test_no_tools_layer_has_to_be_read_whole(folder, monkeypatch):
    checkpoint = nn.Checkpoint(folder)
    monkeypatch.setattr(StoredMatrix, "_whole", lambda self, expert: pytest.fail(self.where))
    names = {re.sub(r"(?<=\.experts)\..*|\.\w+$", "", name) for name in checkpoint._tensors}
    layers = sorted(filter(checkpoint.is_quantized, names))
    assert layers
    for name in layers:
        if name.endswith(".experts"):
            checkpoint.experts(name, split="inner", rank=1, world_size=2)
            continue
        stored = checkpoint._stored_matrix(name, transformed=True)
        rows, columns = range(stored.n // 2, stored.n), range(stored.k // 2, stored.k)
        part = gather(lambda _, stored=stored: stored, None, rows, columns).weight.dequantize()
        whole = checkpoint._matrix(name, transformed=True).weight.dequantize()
        assert torch.equal(part, whole[rows.start :, columns.start :])


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("first", [0, 1, 2])
def test_only_some_experts_have_zero_points_or_act_order(first, rank, tmp_path):
    kinds = [writers.gptq, lambda: writers.gptq(zeros=8), lambda: writers.gptq(8, ordered=True)]
    folder = experts_folder(writers.GPTQ, kinds[first:] + kinds[:first])
    checkpoint = nn.Checkpoint(folder.write(tmp_path))
    matrices = checkpoint._expert_matrices("experts", nn._ranks.Rank("inner", rank, 16))
    part = slice(*span(SIZE, rank, 16))
    for projection, matrix in zip(PROJECTIONS, matrices, strict=False):
        values = torch.stack([folder.values[f"experts.{e}.{projection}"] for e in range(3)])
        wanted = values[..., part] if projection == "down_proj" else values[:, part]
        assert torch.equal(matrix.weight.dequantize(), wanted)


@pytest.mark.parametrize("word", [0, 0x77777777])  # GPTQ stores the center, 8, as 7
def test_zero_points_that_look_like_filler_in_one_shard_still_count(word, tmp_path):
    folder = writers.one_layer(writers.GPTQ, writers.gptq())
    folder.tensors["layer.qzeros"][:, : 256 // 8] = word
    check_linear_shards(nn.Checkpoint(folder.write(tmp_path)), 3)


@pytest.mark.parametrize(
    ("format", "part", "cut"),
    [
        ("awq", "scales", (slice(4),)),
        ("gptq", "qzeros", (slice(None), slice(16))),
        ("packed", "weight_scale", (slice(128),)),
        ("packed", "weight_g_idx", (slice(128),)),
        ("fp8_blocks", "weight_scale_inv", (slice(1), slice(1))),
        ("fp8_channels", "weight_scale", (slice(128),)),
    ],
)
def test_a_tensor_that_would_suit_only_the_shard_is_refused(format, part, cut, tmp_path):
    settings, write = FORMATS[format]
    folder = writers.one_layer(settings, write())
    folder.tensors[f"layer.{part}"] = folder.tensors[f"layer.{part}"][cut]
    checkpoint = nn.Checkpoint(folder.write(tmp_path))
    with pytest.raises(CheckpointError) as whole:
        checkpoint.weight("layer")
    for split in ("outputs", "inputs"):
        with pytest.raises(CheckpointError) as shard:
            checkpoint.linear("layer", split=split, rank=0, world_size=6)
        assert str(shard.value) == str(whole.value)


def test_the_first_ranks_take_the_experts_that_are_left_over(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "SIZE", 128)
    checkpoint = nn.Checkpoint(experts_folder(writers.AWQ, [writers.awq] * 8).write(tmp_path))
    for rank, kept in enumerate([range(3), range(3, 6), range(6, 8)]):
        places = torch.tensor([kept.index(x) if x in kept else -1 for x in range(8)])
        expected = nn.Experts(cutegen.pack_experts(*stacks_of(checkpoint, kept)), expert_map=places)
        assert_same(
            checkpoint.experts("experts", split="experts", rank=rank, world_size=3), expected
        )
    with pytest.raises(cutegen.ArgumentError, match="must be at most the layer's 8 experts"):
        checkpoint.experts("experts", split="experts", world_size=9)


def test_a_survey_lists_each_ranks_number_of_experts(tmp_path):
    config = Config.read(writers.quantized("awq").write(tmp_path))
    layers = survey(config, Deployment(tp=2, expert_parallel=True)).layers
    assert {(x.count, x.global_count) for x in layers if x.kind == "experts"} == {(2, 3), (1, 3)}


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.bfloat16, torch.float64, torch.float4_e2m1fn_x2], ids=str
)
def test_a_tensor_is_read_exactly_whatever_its_size(dtype, tmp_path):
    shapes = {"empty": (0, 4), "odd": (3,), "one": (1, 1), "banded": (3, 700, 1001)}
    shapes |= {} if dtype == torch.float4_e2m1fn_x2 else {"scalar": ()}
    octets = {
        k: torch.randint(2, (math.prod(x) * dtype.itemsize,)).byte() for k, x in shapes.items()
    }
    stored = {k: x.view(dtype).view(shapes[k]) for k, x in octets.items()}
    checkpoint = nn.Checkpoint(writers.Folder({}, stored).write(tmp_path))
    for name, shape in shapes.items():
        values = checkpoint.tensor(name)
        assert (values.shape, values.dtype) == (shape, dtype)
        assert torch.equal(values.view(-1).view(torch.uint8), octets[name])


@pytest.mark.parametrize("shape", [(40, 50), (5, 3000), (3, 9, 20000), (4, 300, 30)])
def test_any_slice_of_a_tensor_is_read_exactly(shape, tmp_path):
    values, random = torch.randn(shape), Random(0)
    folder = writers.Folder({}, {"first": torch.ones(3), "values": values}).write(tmp_path)
    tensors = nn.Checkpoint(folder)._tensors
    for _ in range(60):
        bounds = (sorted(random.sample(range(size + 1), 2)) for size in shape)
        index = [random.choice([slice(None), slice(*each)]) for each in bounds]
        assert torch.equal(tensors.read("values", index), values[tuple(index)])


def test_a_file_that_shrinks_after_it_is_opened_is_an_error(tmp_path):
    folder = writers.Folder({}, {"values": torch.ones(1 << 16)}).write(tmp_path)
    checkpoint = nn.Checkpoint(folder)
    (file,) = folder.glob("*.safetensors")
    assert checkpoint.tensor("values").all()
    os.truncate(file, 1 << 16)
    with pytest.raises(CheckpointError, match="has become shorter since it was opened"):
        checkpoint.tensor("values")


@pytest.mark.parametrize("format", ["gptq", "w8a8"])
def test_a_small_shard_adds_little_to_twice_what_is_kept(format, tmp_path):
    loading.write(tmp_path, format, 1, (4096, 4096))
    for split in ("outputs", "inputs"):
        kept, peak, _ = loading.load(tmp_path, format, split)
        assert peak <= 2 * kept + 2 * loading.MEGABYTE


def peak_of_tensors(checkpoint, split):
    """Return the most bytes that tensors hold while a shard loads, over those that it keeps.

    The profiler sees every allocation, even inside an op, and unlike resident memory never varies.
    """
    gc.collect()  # An earlier load's garbage would count as negative if it were freed in this one.
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        layer = checkpoint.linear("linear", split=split, rank=3, world_size=8)
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    sizes = (x.nbytes() for x in sorted(events, key=lambda x: x.start_ns()))
    return max(itertools.accumulate(sizes)) / sum(x.nbytes for x in layer.buffers())


def check_small_shards(checkpoint, monkeypatch):
    monkeypatch.undo()  # The tiles must have their real size.
    # Of twice what is kept, the rest is left for torch's code and for gaps in the heap.
    for split in ("outputs", "inputs"):
        assert 1 <= peak_of_tensors(checkpoint, split) <= 1.6, split


@pytest.mark.parametrize("format", [x for x, each in loading.FORMATS.items() if each.settings])
def test_a_small_shard_allocates_well_under_twice_what_it_keeps(format, tmp_path, monkeypatch):
    loading.write(tmp_path, format, 1, SMALL_LINEAR)
    check_small_shards(nn.Checkpoint(tmp_path), monkeypatch)


def test_a_small_shard_with_real_zero_points_under_sym_is_not_read_whole(tmp_path, monkeypatch):
    settings, write = loading.FORMATS["gptq"]
    tensors = {f"linear{part}": x for part, x in write(*SMALL_LINEAR).items()}
    writers.Folder({"quantization_config": settings | {"sym": True}}, tensors).write(tmp_path)
    check_small_shards(nn.Checkpoint(tmp_path), monkeypatch)


@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "fp8-block", "mxfp8", "mxfp4", "nvfp4"])
def test_a_small_shard_of_floats_allocates_well_under_twice_what_it_keeps(
    format, tmp_path, monkeypatch
):
    weight = torch.randn(SMALL_LINEAR[1], dtype=torch.bfloat16).repeat(SMALL_LINEAR[0], 1)
    writers.Folder({}, {"linear.weight": weight}).write(tmp_path)
    check_small_shards(nn.Checkpoint(tmp_path, format=format), monkeypatch)


@pytest.mark.parametrize("format", loading.FORMATS)
def test_the_peak_is_within_twice_what_is_kept_plus_one_expert(format, tmp_path):
    loading.write(tmp_path, format, loading.EXPERTS, loading.LINEAR)
    for split in ("outputs", "inputs"):
        kept, peak, _ = loading.load(tmp_path, format, split)
        assert peak <= 2 * kept
    for split in ("inner", "experts"):
        kept, peak, _ = loading.load(tmp_path, format, split)
        assert peak <= 2 * kept + kept * loading.RANKS / loading.EXPERTS
    for file in tmp_path.iterdir():
        file.unlink()
