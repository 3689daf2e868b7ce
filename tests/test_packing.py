"""Packed weights: where each value lands, what they cost, and that stored ones keep opening."""

import subprocess

import pytest
import torch
import weights
from checkout import ROOT

import cutegen
from cutegen.emitters.marlin.packing import Packing
from cutegen.quant.packed import Header
from cutegen.runtime import headers

FORMATS = ["int4g128", "int4g32zint", "int4g64zfloat", "int4channelzint", "int8channel"]
FORMATS += ["int8g128zint", "fp8g128", "fp8channel", "mxfp4", "nvfp4"]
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


def read_block(block, packing):
    """[step, thread, value]: the weights as dequantize.cuh takes them out of a block."""
    step, thread, value = torch.meshgrid(*map(torch.arange, (8, 128, 8)), indexing="ij")
    register, half, per_vector = value // 2, value % 2, 16 // packing.bits
    word = (step // per_vector * 128 + thread) * 4 + step % per_vector * packing.bits // 4
    word = word + (register // 2 if packing.bits == 8 else 0)
    shift = 16 * half + (4 * register if packing.bits == 4 else 8 * (register % 2))
    codes = block[: packing.code_bytes].view(torch.int32)[word] >> shift & (1 << packing.bits) - 1
    index = (thread // 4 * packing.groups + step * packing.groups // 8) * 2 + register % 2
    scales, zeros = block[packing.code_bytes :].split([packing.scale_bytes, packing.zero_bytes])

    if packing.code == "mxfp4":
        return E2M1[codes].double() * 2.0 ** (scales[index].double() - 253)
    if packing.code == "nvfp4":
        return E2M1[codes] * (scales[index].short() << 7).view(torch.half) * 2.0**-14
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
    packing, n, k, lead = Header.parse(cutegen.PackedWeight.from_state_dict(state)._header)
    experts, slabs, k_blocks, _ = state["blocks"].shape
    rows, columns = layout.unbind(-1)
    channels = rows // 16 * 16 + rows % 8 * 2 + rows % 16 // 8  # as the epilogue numbers them
    packed = torch.zeros(experts, slabs, 64, k_blocks, 8, 16, dtype=torch.float64)
    for e, slab, b in torch.cartesian_prod(*map(torch.arange, (experts, slabs, k_blocks))):
        for step, values in enumerate(read_block(state["blocks"][e, slab, b].clone(), packing)):
            packed[e, slab, channels, b, step, columns] = values.double()
    scales = state["channel_scale"].expand(-1, -(-n // 8) * 4, -1).reshape(experts, -1, 1)
    packed = packed.reshape(experts, slabs * 64, -1)[:, :n] * scales[:, :n]
    if "order" not in state:
        return packed[..., lead : lead + k]
    order = (state["order"].long() % (k + 1))[:, None].expand(-1, n, -1)  # padding goes to column k
    return packed.new_zeros(experts, n, k + 1).scatter_add(2, order, packed)[..., :k]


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
    """Odd sizes in every format, a shard inside a group, and a shard under activation order."""
    cases = {name: weights.exact(name, 2, 10, 136, device="cpu") for name in FORMATS}
    cases["shard"] = weights.exact("int4g128", 1, 10, 512, device="cpu", group=256).shard(
        2, 200, 424
    )
    cases["odd shard"] = cases["int4g32zint"].shard(2, 27, 100)
    for name in ("int4g32zint", "mxfp4"):
        g_idx = weights.shuffled_groups(2, 256, group=32, device="cpu")
        whole = weights.exact(name, 2, 10, 256, device="cpu", g_idx=g_idx)
        cases[f"ordered {name}"] = whole.shard(2, 64, 160)
    return cases


def test_packing_keeps_every_weight(operand_layouts):
    for name, weight in stored_cases().items():
        seen = as_the_kernel_sees_it(cutegen.pack_weight(weight).state_dict(), operand_layouts[0])
        assert torch.equal(seen.float(), weight.dequantize()), name


def test_weights_stored_in_format_1_open_whole(operand_layouts):
    stored = torch.load(ROOT / "tests/data/packed-format-1.pt")
    assert len(stored["weights"]) == 14
    for name, (state, expected) in stored["weights"].items():
        assert state["header"][0] == 1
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


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("k", [256, 4096])
def test_packing_costs_at_most_two_percent_more_memory(name, k):
    weight, packing = weights.exact(name, 2, 128, k, device="cpu"), Packing.parse(name)
    scale_bits = 8 if packing.code.endswith("fp4") else 16
    zero_bits = {None: 0, "int": packing.bits, "float": 16}[packing.zeros]
    checkpoint_bits = weight.codes.numel() * packing.bits + weight.scales.numel() * (
        scale_bits + zero_bits
    )
    assert cutegen.pack_weight(weight).nbytes <= 1.02 * checkpoint_bits / 8


def test_damaged_and_future_states_are_refused():
    state = cutegen.pack_weight(weights.exact("int4g128", 64, 256, device="cpu")).state_dict()
    future = state["header"].clone()
    future[0] = 2
    for changes, message in [
        ({"header": future}, "reads packed format 1"),
        ({"header": state["header"][:3]}, "damaged"),
        ({"blocks": state["blocks"][:, :, :1]}, r"blocks is .* it must be .* \[1, 1, 2, 4224\]"),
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
        ({"up": torch.ones(2)}, "up is of type Tensor"),
        ({"up_bias": torch.ones(256)}, r"up_bias has shape \[256\]"),
        ({"gate": None, "gate_bias": torch.ones(2, 256)}, "gate is None"),
        ({"up": weight(shape=(1025, 1, 256))}, "at most 1024"),
    ]:
        with pytest.raises(cutegen.ArgumentError, match=message):
            cutegen.pack_experts(**fine | changes)
