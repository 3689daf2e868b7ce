"""Which calls take sm120's block-scaled kernels, and what serves FP4 activations without them."""

from dataclasses import replace

import pytest
import torch
import weights
from fp4 import FP4, GROUPS, as_fp4
from operands import E4M3

import cutegen
from cutegen import generator, nn
from cutegen.archs import ARCHS, SM120
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters import catalog
from cutegen.emitters.marlin import fp4
from cutegen.emitters.marlin.activation_dtype import of_kernel


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed(name):
    return cutegen.pack_weight(weights.exact(name, 64, 256, device="cpu"))


def kernels_of(op, *args, native, arch="sm120", **options):
    with cutegen.override(native=native):
        return generator.plan(op, *args, arch=arch, **options).kernels


def marlin_kernels(name, kind, **settings):
    x = torch.empty(40, 256, dtype=torch.bfloat16)
    return kernels_of(cutegen.marlin_gemm, x, packed(name), activation_dtype=kind, **settings)


@pytest.mark.parametrize("m", [1, 4096])
@pytest.mark.parametrize("native", [None, False, True])
def test_only_fp8_gemms_take_the_instruction_and_only_when_asked(native, m):
    def is_block_scaled(op, *args):
        (name,) = kernels_of(op, *args, native=native)
        return name.endswith("_blockscaled")

    a, b = meta(m, 512, dtype=E4M3), meta(256, 512, dtype=E4M3)
    scales = meta(m, 4, dtype=torch.float32), meta(2, 4, dtype=torch.float32)
    assert is_block_scaled(cutegen.blockwise_gemm, a, scales[0], b, scales[1]) == bool(native)
    assert is_block_scaled(cutegen.scaled_gemm, a, 1.0, b, 1.0) == bool(native)
    assert not is_block_scaled(
        cutegen.scaled_gemm, a.view(torch.int8), 1.0, b.view(torch.int8), 1.0
    )


@pytest.mark.parametrize("format", GROUPS)
def test_fp4_codes_meet_quantized_activations_on_the_native_kernels(format):
    quantizer, gemm = marlin_kernels(format, FP4, native=True)
    assert quantizer == f"quantize_fp4_sm120_bf16_to_{format}_packed"
    assert gemm.endswith("_e2m1tokens_blockscaled")
    assert marlin_kernels(format, E4M3, native=True)[1].endswith("_e4m3tokens_blockscaled")
    assert marlin_kernels(format, E4M3, native=False)[1].endswith("_e4m3tokens")
    assert marlin_kernels(format, None, native=True) == marlin_kernels(format, None, native=False)
    assert all(catalog.named(name).name == name for name in (quantizer, gemm))


@pytest.mark.parametrize("arch", ARCHS)
def test_without_them_fp4_activations_are_rounded_for_the_16_bit_kernel(arch):
    settings = {"arch": arch, "native": arch != "sm120"}
    quantizer, gemm = marlin_kernels("nvfp4", FP4, **settings)
    assert quantizer == f"quantize_fp4_{arch}_bf16_to_nvfp4_rounded"
    assert (gemm,) == tuple(marlin_kernels("nvfp4", None, **settings))


def test_a_check_of_one_pair_of_formats_does_not_turn_another_on():
    machine = Machine(SM120, 170, native=frozenset({"marlin_gemm/block_scaled_mxfp4_e2m1"}))
    assert of_kernel(fp4.MXFP4, DataType.e2m1, machine) is DataType.e2m1
    assert of_kernel(fp4.NVFP4, DataType.e2m1, machine) is None


@pytest.mark.parametrize("name", ["int4g32", "mxfp8", "fp8g128"])
def test_fp4_activations_need_fp4_weights(name):
    message = f"the activations are e2m1 and the weight is {name};"
    with pytest.raises(cutegen.ArgumentError, match=message):
        marlin_kernels(name, FP4, native=True)
    with pytest.raises(cutegen.ArgumentError, match=message):
        nn.MarlinLinear(packed(name), activation_dtype=FP4)


def test_nvfp4_with_fp8_activations_is_refused_on_other_targets():
    with pytest.raises(cutegen.ArgumentError, match=r"only sm120 has .* the target is sm90"):
        marlin_kernels("nvfp4", E4M3, arch="sm90", native=True)


def test_a_spec_refuses_what_its_instruction_cannot_multiply():
    specs = {x.op: x for x in catalog.catalog(SM120) if x.opt_in}
    with pytest.raises(cutegen.ArgumentError, match="no kernel for that pair"):
        replace(specs["marlin_gemm"], activation_dtype=None)
    for op in ("scaled_gemm", "expert_gemm"):
        with pytest.raises(cutegen.ArgumentError, match="operand is"):
            replace(specs[op], operand=DataType.s8)


@pytest.mark.parametrize("format", GROUPS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_quantized_activations_are_exact_in_their_own_dtype(format, dtype):
    """The fall-back's products are the native kernel's only if this holds for all finite values."""
    values = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(dtype).nan_to_num(0)
    shuffled = values[torch.randperm(len(values))]
    for x in (values.view(-1, 64), values.view(-1, 4096), shuffled.view(-1, 64)):
        rounded = as_fp4(x, format)
        assert torch.equal(rounded.to(dtype).double(), rounded)
