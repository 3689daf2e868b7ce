"""Packed weights: where each value lands, what they cost, and that stored ones keep opening."""

import subprocess

import pytest
import torch
import weights

import cutegen
from cutegen.emitters.marlin.packing import Packing
from cutegen.quant import tiles
from cutegen.runtime import headers

FORMATS = ["int4g128", "int4g32zint", "int4g64zfloat", "int4channelzint", "int8channel"]
FORMATS += ["int8g128zint", "fp8g128", "fp8channel", "mxfp4", "nvfp4", "int4channelzfloat"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

# Prints, for each thread and value of the A operand, its row and column in a 64 x 16 step.
LAYOUTS = r"""
#include <cstdio>
#include <cute/tensor.hpp>
using namespace cute;
template <class Atom, int kRows> void print_operand() {
  constexpr int kThreads = 2 * kRows;
  for (int thread = 0; thread < 128; ++thread)
    for (int value = 0; value < 8; ++value) {
      const int place = typename MMA_Traits<Atom>::ALayout{}(thread % kThreads, value);
      std::printf("%d %d\n", thread / kThreads * kRows + place % kRows, place / kRows);
    }
}
int main() {
  print_operand<SM90::GMMA::MMA_64x8x16_F32BF16BF16_RS<GMMA::Major::K, GMMA::Major::K>, 64>();
  print_operand<SM80_16x8x16_F32BF16BF16F32_TN, 16>();
}
"""


@pytest.fixture(scope="module")
def operand_layouts(tmp_path_factory):
    """[instruction, thread, value, (row, column)], for wgmma and mma.sync, from CuTe itself."""
    program = tmp_path_factory.mktemp("layouts") / "layouts"
    includes = [f"-I{folder}" for folder in (headers.cutlass_dir(), *headers.cuda_dirs())]
    command = ["g++", "-std=c++17", "-w", *includes, "-xc++", "-", "-o", program]
    subprocess.run(command, input=LAYOUTS, text=True, check=True)
    numbers = subprocess.run([program], capture_output=True, text=True, check=True).stdout.split()
    return torch.tensor([int(number) for number in numbers]).reshape(2, 128, 8, 2)


def staged(state, packing, expert, slab, step):
    """Return what a stage holds: a block with its table's window, and its columns' groups."""
    block, first, rows, groups = step, 0, 1, None
    if packing.lookup:
        visit = state["visits"][expert, step].clone()
        groups, (block, first, rows, _) = visit[:32].view(torch.uint8).long(), visit[32:].tolist()
        assert groups.max() < rows <= packing.window_rows
    parts = [state["blocks"][expert, slab, block]]
    if packing.row_bytes:
        parts.append(state["table"][expert, slab, first : first + rows].flatten())
    return torch.cat(parts), groups


def read_block(block, groups, packing):
    """[step, thread, value]: the weights as dequantize.cuh takes them out of a stage."""
    step, thread, value = torch.meshgrid(*map(torch.arange, (8, 128, 8)), indexing="ij")
    register, half, per_vector = value // 2, value % 2, 16 // packing.bits
    word = (step // per_vector * 128 + thread) * 4 + step % per_vector * packing.bits // 4
    word = word + (register // 2 if packing.bits == 8 else 0)
    shift = 16 * half + (4 * register if packing.bits == 4 else 8 * (register % 2))
    codes = block[: packing.code_bytes].view(torch.int32)[word] >> shift & (1 << packing.bits) - 1
    index = (thread // 4 * packing.groups + step * packing.groups // 8) * 2 + register % 2
    if packing.lookup:
        index = index + 64 * groups[(thread % 4 * 8 + step) * 4 + register // 2 * 2 + half]
    sizes = [packing.scale_bytes, packing.zero_bytes]
    rows = block[packing.code_bytes :].view(
        len(block[packing.code_bytes :]) // max(sum(sizes), 1), sum(sizes)
    )
    scales, zeros = (part.flatten().clone() for part in rows.split(sizes, 1))

    if packing.code == "mxfp4":
        return E2M1[codes].double() * 2.0 ** (scales[index].double() - 253)
    if packing.code == "nvfp4":
        return E2M1[codes] * (scales[index].short() << 7).view(torch.half) * 2.0**-14
    if packing.code == "mxfp8":
        values = codes.to(torch.uint8).view(torch.float8_e4m3fn).double()
        return values * 2.0 ** (scales[index].double() - 247)
    if packing.code == "fp8":
        values = codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
    elif packing.zeros == "int":
        nibbles = torch.stack([zeros & 15, zeros >> 4], 1).flatten()
        values = codes - (nibbles if packing.bits == 4 else zeros)[index]
    else:
        values = codes - (1 << packing.bits - 1)
        values = values + zeros.view(torch.half)[index] if packing.zeros else values
    return values.float() * (scales.view(torch.half)[index] if packing.group else 1)


def as_the_kernel_sees_it(state, layout):
    """The [E, N, K] matrix that a stored weight multiplies by."""
    packing, n, k, k_offset = cutegen.PackedWeight.from_state_dict(state)._parts.header
    experts, sub_tiles, k_blocks, _ = state["blocks"].shape
    k_blocks = state["visits"].shape[1] if packing.lookup else k_blocks
    rows, columns = layout.unbind(-1)
    channels = rows // 16 * 16 + rows % 8 * 2 + rows % 16 // 8  # as the epilogue numbers them
    packed = torch.zeros(experts, sub_tiles, 64, k_blocks, 8, 16, dtype=torch.float64)
    for e, slab, b in torch.cartesian_prod(*map(torch.arange, (experts, sub_tiles, k_blocks))):
        for step, values in enumerate(read_block(*staged(state, packing, e, slab, b), packing)):
            packed[e, slab, channels, b, step, columns] = values.double()
    scales = state["channel_scale"].expand(-1, -(-n // 8) * 4, -1).reshape(experts, -1, 1)
    packed = packed.reshape(experts, sub_tiles * 64, -1)[:, :n] * scales[:, :n]
    if "order" not in state:
        return packed[..., k_offset : k_offset + k]
    order = (state["order"].long() % (k + 1))[:, None].expand(-1, n, -1)  # padding goes to column k
    return packed.new_zeros(experts, n, k + 1).scatter_add(2, order, packed[..., : order.shape[2]])[
        ..., :k
    ]


def test_one_layout_serves_wgmma_and_mma_sync(operand_layouts):
    assert torch.equal(*operand_layouts)


@pytest.mark.parametrize("name", ["int4channel", "int8channel"])
def test_every_label_reaches_its_own_place_in_the_operand(operand_layouts, name):
    labels, code = torch.arange(128 * 256).reshape(128, 256), Packing.parse(name).code
    found = 0
    for digit in range(4):  # a label is carried four bits at a time
        codes = (labels >> 4 * digit & 15).to(torch.uint8)
        weight = cutegen.QuantizedWeight(code, codes, torch.ones(128, 1), group_size=None)
        seen = as_the_kernel_sees_it(cutegen.pack_weight(weight).state_dict(), operand_layouts[0])
        found += (seen[0].long() + (8 if code == "int4" else 128)) << 4 * digit
    assert torch.equal(found, labels)


def stored_cases():
    """Odd sizes in every format, a shard inside a group, and a shard under act-order."""
    cases = {name: weights.exact(name, 2, 10, 136, device="cpu") for name in FORMATS}
    cases["shard"] = weights.exact("int4g128", 1, 10, 512, device="cpu", group=256).shard(
        2, 200, 424
    )
    cases["odd shard"] = cases["int4g32zint"].shard(2, 27, 100)
    for name in ("int4g32zint", "int8g64zfloat", "fp8g128", "mxfp4", "nvfp4"):
        whole = weights.ordered(name, 2, 10, 2048, device="cpu")
        cases[f"ordered {name}"] = whole.shard(2, 64, 259)
    cases["ordered whole"] = weights.ordered("int4g32zint", 2, 10, 136, device="cpu")
    return cases


def test_packing_keeps_every_weight(operand_layouts):
    for name, weight in stored_cases().items():
        seen = as_the_kernel_sees_it(cutegen.pack_weight(weight).state_dict(), operand_layouts[0])
        assert torch.equal(seen.float(), weight.dequantize()), name


@pytest.mark.parametrize(("version", "count"), [(1, 15), (2, 8)])
def test_stored_weights_open_whole(operand_layouts, version, count):
    stored = weights.stored(version)
    assert len(stored["weights"]) == count
    for name, (state, expected) in stored["weights"].items():
        assert state["header"][0] == version
        opened = cutegen.PackedWeight.from_state_dict(state)
        seen = as_the_kernel_sees_it(opened.state_dict(), operand_layouts[0])
        assert opened.shape == expected.shape
        assert torch.equal(seen.float(), expected), name
    state, (gate, up, down) = stored["experts"]
    opened = cutegen.PackedExperts.from_state_dict(state)
    first, second = (
        as_the_kernel_sees_it(half.state_dict(), operand_layouts[0]).float()
        for half in (opened._up, opened._down)
    )
    assert torch.equal(first, torch.stack([gate, up], 2).flatten(1, 2))
    assert torch.equal(second, down)
    assert opened.state_dict().keys() == state.keys() > {"up.bias", "down.bias"}


def checkpoint_bytes(weight, name):
    packing = Packing.parse(name)
    scale_bits = 8 if packing.code.endswith("fp4") else 16
    zero_bits = {None: 0, "int": packing.bits, "float": 16}[packing.zeros]
    bits = weight.codes.numel() * packing.bits + weight.scales.numel() * (scale_bits + zero_bits)
    return bits // 8 + (0 if weight.g_idx is None else weight.g_idx.nbytes)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("k", [256, 4096])
def test_packing_costs_at_most_two_percent_more_memory(name, k):
    weight = weights.exact(name, 2, 128, k, device="cpu")
    assert cutegen.pack_weight(weight).nbytes <= 1.02 * checkpoint_bytes(weight, name)


@pytest.mark.parametrize("name", ["int4g128", "int4g32zint", "int8g64zfloat"])
@pytest.mark.parametrize("parts", [1, 2, 4, 8])
def test_activation_order_costs_no_more_on_a_shard_of_k(name, parts):
    up = weights.ordered(name, 1, 4096, 512, device="cpu").shard(1, 0, 4096 // parts)
    down = weights.ordered(name, 1, 512, 4096, device="cpu").shard(2, 0, 4096 // parts)
    assert cutegen.pack_weight(down).nbytes <= 1.02 * checkpoint_bytes(down, name)
    layer_bytes = sum(checkpoint_bytes(weight, name) for weight in (up, up, down))
    assert cutegen.pack_experts(up, up, down).nbytes <= 1.02 * layer_bytes


@pytest.mark.parametrize(("name", "reorders"), [("int4g128", False), ("int4g16", True)])
def test_a_layer_on_a_shard_in_activation_order_keeps_its_product(operand_layouts, name, reorders):
    up = weights.exact("int4g128", 2, 1024, 128, device="cpu").shard(1, 100, 303)
    down = weights.ordered(name, 2, 128, 1024, device="cpu").shard(2, 100, 303)
    packed = cutegen.pack_experts(None, up, down)
    first, second = (
        as_the_kernel_sees_it(half.state_dict(), operand_layouts[0])
        for half in (packed._up, packed._down)
    )
    assert ("down.order" in packed.state_dict()) == reorders
    assert torch.equal(second @ first, down.dequantize().double() @ up.dequantize().double())


def test_damaged_and_future_states_are_refused():
    state = cutegen.pack_weight(weights.exact("int4g128", 64, 256, device="cpu")).state_dict()
    future = state["header"].clone()
    future[0] = 3
    for changes, message in [
        ({"header": future}, "reads packed formats 1 to 2"),
        ({"header": state["header"][:3]}, "damaged"),
        ({"blocks": state["blocks"][:, :, :1]}, r"blocks is .* it must be .* \[1, 1, 2, 4224\]"),
        ({"table": state["blocks"]}, "int4g128 has"),
        ({"channel_scale": state["channel_scale"].half()}, "channel_scale is torch.float16"),
    ]:
        with pytest.raises(cutegen.ArgumentError, match=message):
            cutegen.PackedWeight.from_state_dict(state | changes)
    with pytest.raises(cutegen.ArgumentError, match="no 'header'"):
        cutegen.PackedWeight.from_state_dict({})


def test_a_reload_of_another_format_changes_nothing():
    first, other = (
        cutegen.pack_weight(weights.exact(name, 64, 256, device="cpu")) for name in FORMATS[:2]
    )
    before = first.state_dict()["channel_scale"].clone()
    with pytest.raises(cutegen.ArgumentError, match="packed just like"):
        first.copy_(other)
    assert torch.equal(first.state_dict()["channel_scale"], before)


def test_experts_that_do_not_fit_together_are_refused():
    def weight(name="int4g128", shape=(2, 256, 384)):
        return weights.exact(name, *shape, device="cpu")

    fine = {"gate": weight(), "up": weight(), "down": weight(shape=(2, 384, 256))}
    for changes, message in [
        (
            {"down": weight()},
            r"down has shape \[2, 256, 384\] on cpu; it must have \[2, 384, 256\]",
        ),
        ({"gate": weight("int4g64")}, "must share format and groups"),
        ({"up": torch.ones(2)}, "up is of type torch.float32"),
        ({"up_bias": torch.ones(256)}, r"up_bias has shape \[256\]"),
        ({"gate": None, "gate_bias": torch.ones(2, 256)}, "gate is None"),
        ({"up": weight(shape=(1025, 1, 256))}, "at most 1024"),
    ]:
        with pytest.raises(cutegen.ArgumentError, match=message):
            cutegen.pack_experts(**fine | changes)


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_a_weight_on_meta_packs_to_the_same_size(format):
    weight = cutegen.quantize_weight(torch.randn(64, 256), format)
    assert cutegen.pack_weight(weight.to("meta")).nbytes == cutegen.pack_weight(weight).nbytes


@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4", "nvfp4", "mxfp8"])
def test_the_size_of_the_packers_tiles_changes_no_byte(format, monkeypatch):
    torch.manual_seed(0)
    values = torch.randn(3, 3, 300, 300) * (torch.rand(3, 3, 300, 1) > 0.1)
    options = {"zero_point": True, "group_size": 32} if format.startswith("int") else {}
    gate, up, down = (cutegen.quantize_weight(x, format, **options) for x in values)
    states = []
    for codes in (1, 1 << 30):
        monkeypatch.setattr(tiles, "_CPU_TILE_CODES", codes)
        layer = gate.shard(1, 20, 300), up.shard(1, 20, 300), down.shard(2, 20, 300)
        states.append(
            [x.state_dict() for x in (cutegen.pack_experts(*layer), cutegen.pack_weight(up))]
        )
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(("place", "value"), [(7, 0), (7, 1), (7, 2), (7, 4), (1, -6)])
def test_a_header_with_a_wrong_rank_or_format_number_is_refused(place, value):
    state = cutegen.pack_weight(
        cutegen.quantize_weight(torch.randn(2, 8, 256), "int4")
    ).state_dict()
    state["header"][place] = value
    with pytest.raises(cutegen.ArgumentError, match="header is"):
        cutegen.PackedWeight.from_state_dict(state)


def test_a_reload_takes_only_packed_weights():
    weight = cutegen.quantize_weight(torch.randn(128, 128), "int4")
    for packed in (cutegen.pack_weight(weight), cutegen.pack_experts(weight, weight, weight)):
        with pytest.raises(cutegen.ArgumentError, match="other is of type QuantizedWeight"):
            packed.copy_(weight)
