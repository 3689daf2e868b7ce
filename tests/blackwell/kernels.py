"""CUTLASS's own Blackwell kernels, on which the model is calibrated, and their cached builds.

`python -m blackwell.kernels [NAME...]`, from tests/, builds them ahead of a run. It needs no GPU.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cutegen.runtime import cache, compiler, headers

SOURCES = Path(__file__).with_name("cutlass_kernels")
_CPP_TYPES = {
    "bf16": "bfloat16_t",
    "fp16": "half_t",
    "e4m3": "float_e4m3_t",
    "mxfp8": "mx_float8_t<float_e4m3_t>",
    "mxfp4": "mx_float4_t<float_e2m1_t>",
    "nvfp4": "nv_float4_t<float_e2m1_t>",
}
_ORDERS = {
    "k_major": ("RowMajor", "ColumnMajor"),
    "mn_major": ("ColumnMajor", "RowMajor"),
    "unbatched": ("Unbatched", "Unbatched"),
}


@dataclass(frozen=True)
class Gemm:
    """An sm100 GEMM on tcgen05. A tile of 256 rows belongs to a CTA pair."""

    dtype: str
    tile_m: int
    tile_n: int
    order: str = "k_major"  # of both operands: a key of _ORDERS

    source, code = "gemm.cu", "100f"

    @property
    def name(self) -> str:
        return f"{self.dtype}_{self.tile_m}x{self.tile_n}_{self.order}"

    @property
    def macros(self) -> dict[str, object]:
        ctas = self.tile_m // 128
        return {
            "TYPE_A": _CPP_TYPES[self.dtype],
            "TYPE_B": _CPP_TYPES[self.dtype],
            "ORDER_A": _ORDERS[self.order][0],
            "ORDER_B": _ORDERS[self.order][1],
            "TILE_M": self.tile_m,
            "TILE_N": self.tile_n,
            "TILE_K": 128 if self.dtype == "e4m3" else 64,
            "CLUSTER_M": ctas,
            "CLUSTER_N": 1,
            "SCHEDULE": f"KernelTmaWarpSpecialized{ctas}SmSm100",
        }


@dataclass(frozen=True)
class BlockScaledGemm:
    """An sm120 GEMM on the block-scaled mma.sync."""

    a: str
    b: str

    source, code = "gemm.cu", "120f"

    @property
    def name(self) -> str:
        return f"{self.a}_{self.b}"

    @property
    def macros(self) -> dict[str, object]:
        kind = {"mxfp8": "Mxf8f6f4", "mxfp4": "Mxf4", "nvfp4": "Nvf4"}[self.b]
        return Gemm("e4m3", 128, 128).macros | {
            "BLOCK_SCALED": 1,
            "TYPE_A": _CPP_TYPES[self.a],
            "TYPE_B": _CPP_TYPES[self.b],
            "SCHEDULE": f"KernelTmaWarpSpecialized{kind}Sm120",
        }


@dataclass(frozen=True)
class Attention:
    """The sm100 attention of example 77, which stores P to tensor memory and uses it as A."""

    dtype: str
    head_dim: int

    source, code = "attention.cu", "100a"

    @property
    def name(self) -> str:
        return f"attention_{self.dtype}_{self.head_dim}"

    @property
    def macros(self) -> dict[str, object]:
        return {"ELEMENT": _CPP_TYPES[self.dtype], "HEAD_DIM": self.head_dim}


Kernel = Gemm | BlockScaledGemm | Attention

KERNELS: dict[str, Kernel] = {
    kernel.name: kernel
    for kernel in (
        Gemm("e4m3", 256, 128, "unbatched"),
        BlockScaledGemm("mxfp4", "mxfp8"),
        Gemm("e4m3", 128, 8),
        Gemm("fp16", 256, 256, "mn_major"),
        Gemm("e4m3", 256, 256),
        BlockScaledGemm("nvfp4", "nvfp4"),
        BlockScaledGemm("mxfp4", "mxfp4"),
        BlockScaledGemm("mxfp8", "mxfp8"),
        Gemm("e4m3", 128, 16),
        Gemm("e4m3", 128, 32),
        Gemm("bf16", 128, 64),
        Gemm("e4m3", 128, 256),
        Attention("bf16", 128),
    )
}


def _command(kernel: Kernel) -> list[str]:
    cutlass = headers.cutlass_dir().parent
    folders = "include", "tools/util/include", "examples/77_blackwell_fmha"
    return [
        *(f"-D{name}={value}" for name, value in kernel.macros.items()),
        "-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL",
        "-DcuTensorMapEncodeTiled=encode_in_python",
        f"-gencode=arch=compute_{kernel.code},code=compute_{kernel.code}",
        *("-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr", "-w", "-Xcompiler=-fPIC,-O1"),
        *(f"-I{cutlass / folder}" for folder in folders),
    ]


def folder_of(kernel: Kernel) -> Path:
    """Return the folder in cutegen's cache that holds the kernel's PTX and its host code."""
    texts = [(SOURCES / name).read_text() for name in ("harness.cuh", kernel.source)]
    texts.append((headers.cutlass_dir() / "cutlass/version.h").read_text())
    flags = [flag for flag in _command(kernel) if not flag.startswith("-I")]
    digest = hashlib.sha256(repr((texts, flags)).encode()).hexdigest()[:12]
    return cache.directory() / "calibration" / f"{kernel.name}-{digest}"


def build(kernel: Kernel) -> Path:
    """Return the folder with kernel.ptx and host.o, after a minute of nvcc if they are missing."""
    folder = folder_of(kernel)
    if not (folder / "kernel.ptx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as work:
            outputs = "-c", "-o", f"{work}/host.o", "--keep", f"--keep-dir={work}"
            nvcc = compiler.Nvcc.find().path
            subprocess.run([nvcc, *_command(kernel), *outputs, SOURCES / kernel.source], check=True)
            os.replace(f"{work}/host.o", folder / "host.o")
            os.replace(next(Path(work).glob("*.ptx")), folder / "kernel.ptx")
    return folder


if __name__ == "__main__":
    for name in sys.argv[1:] or KERNELS:
        print(build(KERNELS[name]), flush=True)
