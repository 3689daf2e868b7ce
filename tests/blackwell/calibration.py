"""Runs one of CUTLASS's kernels through the model, and measures its error against fp64.

`python -m blackwell.calibration`, from tests/ on Hopper, runs them all and rewrites calibrated.txt.
"""

import ctypes
import subprocess
import tempfile
from ctypes import POINTER, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver as cu

from blackwell import calibrated, kernels, state, toolchain
from blackwell.kernels import Attention, BlockScaledGemm, Gemm, Kernel
from blackwell.model import ModelledKernel, Settings, launch_with
from cutegen.runtime import compiler, driver, launch

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "e4m3": torch.float8_e4m3fn}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
# The bytes of an element, by CUtensorMapDataType.
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2)
_PACKED_4_BIT, _PADDED_4_BIT = 13, 14
_TILE_K = 128  # of the block-scaled GEMMs

_Encoder = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_int, c_int, c_void_p, *[POINTER(c_uint64)] * 2, POINTER(c_uint32), c_int
)


class _Launch(ctypes.Structure):
    """Launch of cutlass_kernels/harness.cuh."""

    _fields_ = (
        ("encoder", _Encoder),
        ("tensors", c_void_p * 5),
        ("sizes", c_int * 3),
        ("sm_count", c_int),
        ("padding_bytes", c_int),
        ("grid", c_int * 3),
        ("cluster", c_int * 3),
        ("threads", c_int),
        ("shared_bytes", c_int),
        ("parameters", c_uint64 * 512),
    )


@dataclass(frozen=True)
class Problem:
    sizes: tuple[int, int, int]
    tensors: list[torch.Tensor]  # in the kernel's order; the third is the output
    expected: torch.Tensor  # fp64
    padding_bytes: int = 0


def tolerance(kernel: Kernel) -> float:
    """Return the bound on the largest error, relative to the largest expected value."""
    return 2**-7 if isinstance(kernel, Attention) else 2**-18  # bf16 output; fp32 accumulators


def _output(expected: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.full_like(expected, float("nan"), dtype=dtype)


def _gemm(kernel: Gemm) -> Problem:
    """The tiles outnumber the CTAs, K wraps the pipeline, and a pair's last tile is half empty."""
    m, n, k = 2 * kernel.tile_m + 128, 3 * kernel.tile_n, 384
    a, b = (torch.randn(rows, k).to(_DTYPES[kernel.dtype]) for rows in (m, n))
    expected = a.double() @ b.double().T
    if kernel.order == "mn_major":
        a, b = a.T.contiguous(), b.T.contiguous()
    return Problem((m, n, k), [a, b, _output(expected)], expected)


def _attention(kernel: Attention) -> Problem:
    queries, keys, dim, dtype = 768, 384, kernel.head_dim, _DTYPES[kernel.dtype]
    q, k, v = (torch.randn(rows, dim).to(dtype) for rows in (queries, keys, keys))
    expected = (q.double() @ k.double().T / dim**0.5).softmax(-1) @ v.double()
    return Problem((queries, keys, dim), [q, k, _output(expected, dtype), v], expected)


def _scaled_operand(format: str, rows: int, k: int, run: int) -> tuple[torch.Tensor, ...]:
    """Return an operand's bytes, its scales as CUTLASS lays them out, and its values in fp64.

    Hopper's TMA has no 4-bit types, so 4-bit codes are stored as Blackwell's TMA would deliver them
    and loaded as bytes: each `run` of codes is packed, and followed by as many unused bytes.
    """
    if format == "mxfp8":
        stored = torch.randn(rows, k).to(torch.float8_e4m3fn)
        values = stored.double()
    else:
        codes = torch.randint(16, (rows, k))
        values = torch.tensor(_E2M1, dtype=torch.float64)[codes]
        packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(rows, -1, run // 2)
        stored = torch.cat([packed, torch.randint_like(packed, 256)], dim=2).to(torch.uint8)
    if format == "nvfp4":
        scales = (torch.rand(rows, k // 16) + 0.25).to(torch.float8_e4m3fn)
        factors = scales.double()
    else:
        scales = torch.randint(124, 131, (rows, k // 32), dtype=torch.uint8)
        factors = (scales.double() - 127).exp2()
    # A unit is 128 rows by 4 scales, with row r's scale s at 16 * (r % 32) + 4 * (r // 32) + s.
    units = scales.view(torch.uint8).view(rows // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return stored, units.contiguous(), values * factors.repeat_interleave(k // factors.shape[1], 1)


def _block_scaled_gemm(kernel: BlockScaledGemm) -> Problem:
    m, n, k = 256, 384, 3 * _TILE_K
    is_mixed = kernel.a != kernel.b
    a, a_scales, a_values = _scaled_operand(kernel.a, m, k, run=16 if is_mixed else _TILE_K)
    b, b_scales, b_values = _scaled_operand(kernel.b, n, k, run=_TILE_K)
    expected = a_values @ b_values.T
    tensors = [a, b, _output(expected), a_scales, b_scales]
    return Problem((m, n, k), tensors, expected, padding_bytes=is_mixed * 128 * _TILE_K // 2)


def _problem(kernel: Kernel) -> Problem:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if isinstance(kernel, BlockScaledGemm):
            return _block_scaled_gemm(kernel)
        return _gemm(kernel) if isinstance(kernel, Gemm) else _attention(kernel)


def _encode(target: int, dtype: int, rank: int, address: int, *layout: Any) -> state.TensorMap:
    """Encode a tensor map that CUTLASS asks for, as one of bytes if it is of a 4-bit type."""
    sizes, strides, box, swizzle = (
        layout[0][:rank],
        layout[1][: rank - 1],
        layout[2][:rank],
        layout[3],
    )
    if dtype in (_PACKED_4_BIT, _PADDED_4_BIT):
        box[0] //= 2 if dtype == _PACKED_4_BIT else 1
        dtype, strides = 0, [2 * stride for stride in strides]
    storage = ctypes.create_string_buffer(256)
    words = (c_uint64 * 16).from_buffer(storage, -ctypes.addressof(storage) % 128)
    arrays = (c_uint64 * 5)(*sizes), (c_uint64 * 5)(*strides), (c_uint32 * 5)(*box)
    every_element = (c_uint32 * 5)(1, 1, 1, 1, 1)
    status = launch._encode_tiled()(
        words, dtype, rank, c_void_p(address), *arrays, every_element, 0, swizzle, 0, 0
    )
    driver.check((cu.CUresult(status),), "encode a tensor map of CUTLASS's")
    ctypes.memmove(target, words, 128)
    return state.TensorMap.of(
        words,
        address,
        stride_bytes=[_ELEMENT_BYTES[dtype], *strides],
        sizes=sizes,
        box=box,
        swizzle_bytes=swizzle and 16 << swizzle,
    )


class Subject:
    """A calibration kernel that is ready to run."""

    def __init__(self, kernel: Kernel, sm_count: int = 2) -> None:
        folder = kernels.build(kernel)
        self.kernel, self._problem = kernel, _problem(kernel)
        ptx = (folder / "kernel.ptx").read_text()
        self.modelled = ModelledKernel(kernel.name, ptx, calibrating=True)
        with tempfile.TemporaryDirectory() as work:
            nvcc = compiler.Nvcc.find().path
            subprocess.run(
                [nvcc, "-shared", folder / "host.o", "-o", f"{work}/host.so"], check=True
            )
            prepare = ctypes.CDLL(f"{work}/host.so").prepare
        self._tensors = [tensor.cuda() for tensor in self._problem.tensors]
        self._maps: dict[int, state.TensorMap] = {}  # by key, since CUTLASS encodes some twice
        self._launch = _Launch(
            _Encoder(self._add_map),
            tuple(tensor.data_ptr() for tensor in self._tensors),
            self._problem.sizes,
            sm_count,
            self._problem.padding_bytes,
        )
        prepare(ctypes.byref(self._launch))
        given, cubin = self._launch, toolchain.assemble(self.modelled.ptx)
        function = driver.load(cubin, "calibration", given.shared_bytes, 0)
        shape = given.grid, given.cluster[0], given.threads, given.shared_bytes
        self._queue = launch_with(function, [given.parameters], *shape)

    def _add_map(self, *arguments: Any) -> int:
        described = _encode(*arguments)
        self._maps[described.key] = described
        return 0

    def error(self, settings: Settings) -> float:
        """Run the kernel, and return its largest error relative to the largest expected value."""
        # CUTLASS reads the registers of a tcgen05.ld before its wait, which the hardware allows.
        settings = replace(settings, prompt_copies=True)
        output, (x, y, z) = self._tensors[2].fill_(float("nan")), self._launch.grid
        self.modelled.run(self._queue, x * y * z, list(self._maps.values()), settings)
        expected = self._problem.expected
        return float((output.cpu().double() - expected).abs().max() / expected.abs().max())


@cache
def subject(name: str) -> Subject:
    return Subject(kernels.KERNELS[name])


def exercised() -> set[str]:
    """Run every kernel, and return what they used of Blackwell. Each must be right."""
    for name, kernel in kernels.KERNELS.items():
        error = subject(name).error(Settings())
        assert error <= tolerance(kernel), f"{name} has an error of {error}"
    return set().union(*(subject(name).modelled.uses for name in kernels.KERNELS))


if __name__ == "__main__":
    heading = (
        "# What CUTLASS's kernels exercise. `python -m blackwell.calibration` writes this file."
    )
    calibrated.RECORD.write_text("\n".join([heading, *sorted(exercised()), ""]))
