"""Which kernels serve a call's `activation_dtype`."""

from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType, short_name
from cutegen.core.spec import require
from cutegen.emitters.marlin import fp4, variants
from cutegen.emitters.marlin.packing import Packing
from cutegen.emitters.marlin.problem import MarlinVariant
from cutegen.emitters.marlin.spec import MarlinSpec


def check_weight(packing: Packing, wanted: DataType) -> None:
    """Refuse activations that no target can multiply by this weight."""
    require(
        MarlinSpec.multiplies(packing, wanted)
        or fp4.BlockScaledMarlinSpec.multiplies(packing, wanted),
        f"the activations are {short_name(wanted)} and the weight is {packing}; "
        "8-bit activations take int4 in even groups of 32 or more without float zero points, "
        "and FP8 and FP4 ones take MXFP4 and NVFP4 in even groups",
    )


def check_target(packing: Packing, wanted: DataType | None, target: str | None) -> None:
    """Refuse a pair of formats that the target has no kernel for."""
    require(
        target in fp4.TABLES or not fp4.Fp4MarlinSpec.multiplies(packing, wanted),
        f"the activations are e4m3 and the weight is {packing}; only "
        f"{', '.join(fp4.TABLES)} has kernels for that pair, "
        f"and the target is {target or 'the CPU'}",
    )


def of_kernel(packing: Packing, wanted: DataType | None, machine: Machine) -> DataType | None:
    """Return the activation dtype of the GEMM that serves a call.

    Without a W4A4 kernel it is None. The activations are then rounded to FP4 but stay in 16 bits,
    which gives the same products.
    """
    check_target(packing, wanted, machine.arch.name)
    if wanted is not DataType.e2m1:
        return wanted
    variant = MarlinVariant(activation_dtype=wanted)
    native = variants.specs(machine.arch, DataType.bf16, packing, variant, native=True)
    return wanted if any(map(machine.allows, native)) else None
