"""Variants as Python functions, and planning and building kernels without a GPU.

The names in `__all__` are public.
"""

import os
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch

from cutegen import _settings, archs
from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen.core.choice import Machine
from cutegen.core.picker import Picker
from cutegen.core.render import emit
from cutegen.core.spec import Spec
from cutegen.core.tuned import TunedConfigs
from cutegen.emitters import catalog
from cutegen.jit import build as building
from cutegen.jit import kernels as loading
from cutegen.ops import _checks as check
from cutegen.ops import _define
from cutegen.ops._observe import Observer
from cutegen.ops.functions import (
    epilogue,
    erf,
    exp,
    log,
    mask_mod,
    maximum,
    minimum,
    score_mod,
    sigmoid,
    sqrt,
    tanh,
    where,
)
from cutegen.runtime import bundle, files

__all__ = [
    "Plan",
    "build",
    "epilogue",
    "erf",
    "exp",
    "generate",
    "log",
    "mask_mod",
    "maximum",
    "minimum",
    "plan",
    "plan_range",
    "preload",
    "score_mod",
    "sigmoid",
    "source",
    "sqrt",
    "tanh",
    "where",
]

_planned_specs: dict[str, Spec] = {}  # finding a name's spec among all variants is slow


@dataclass(frozen=True)
class Plan:
    """What some calls need in order to run.

    Attributes:
        kernels: The names of their kernels, each once, in the order of their first launch.
        workspace_bytes: The most temporary memory that any one op takes from torch's allocator,
            beside its outputs. It is free again when the op's kernels have run.

    Examples:
        >>> x = torch.empty(4, 256, dtype=torch.bfloat16, device="meta")
        >>> needs = cutegen.generator.plan(cutegen.quantize_fp8, x, arch="sm90")
        >>> needs.kernels, needs.workspace_bytes
        (('quantize_fp8_sm90_1x128_bf16',), 0)
    """

    kernels: tuple[str, ...]
    workspace_bytes: int


def plan(op: Callable[..., Any], /, *args: Any, arch: str | None = None, **kwargs: Any) -> Plan:
    """Check and plan `op(*args, **kwargs)` without running or compiling anything.

    Only the tensors' shapes, strides, types and alignment count, so they may be on any device,
    including "meta". The settings of `configure` and `override` apply as they do to a real call.

    Args:
        op: One of cutegen's ops. It may also be a layer or any function that calls them, which then
            gets meta tensors as their results.
        *args: The op's positional arguments.
        arch: The chip to plan for, such as "sm90". The default is that of the settings, or else the
            current GPU, or else sm90. The plan assumes the current GPU's SM count and tuning file
            if that GPU is such a chip, or else the chip's usual SM count or `sm_count`.
        **kwargs: The op's keyword arguments.

    Returns:
        The kernels and the workspace that the call needs.

    Raises:
        ArgumentError: The op would refuse the call, with this same error, or `op` calls no op.

    Examples:
        >>> q = torch.empty(1, 512, 8, 128, dtype=torch.bfloat16, device="meta")
        >>> (name,) = cutegen.generator.plan(cutegen.attention, q, q, q, arch="sm80").kernels
        >>> name.startswith("attention_sm80_bf16_d128")
        True
    """
    return _observed([partial(op, *args, **kwargs)], arch)


def plan_range(
    call: Callable[[int], Any], token_counts: Iterable[int], *, arch: str | None = None
) -> Plan:
    """Plan `call(tokens)` for each token count, and return all that any of them needs.

    Args:
        call: Calls ops on tensors of that many tokens, which are best on the "meta" device.
        token_counts: The counts that can occur, such as `range(1, 8193)`.
        arch: The chip to plan for, as in `plan`.

    Returns:
        Every kernel that the calls can launch, and the largest workspace.

    Raises:
        ArgumentError: An op would refuse one of the calls, or `call` calls no op.

    Examples:
        >>> packed = cutegen.pack_weight(cutegen.quantize_weight(torch.randn(256, 512), "int4"))
        >>> x = torch.empty(300, 512, dtype=torch.bfloat16, device="meta")
        >>> needs = cutegen.generator.plan_range(
        ...     lambda tokens: cutegen.marlin_gemm(x[:tokens], packed), range(1, 301), arch="sm90"
        ... )
        >>> all(name.startswith("marlin_gemm_sm90_int4g128") for name in needs.kernels)
        True
    """
    return _observed((partial(call, tokens) for tokens in token_counts), arch)


def source(kernel: str) -> str:
    """Return a kernel's source, in CuTe C++ or, if its name ends in "_dsl", in CuTe DSL.

    Args:
        kernel: Its name, as `plan` or `cutegen list --all` gives it.

    Returns:
        The text of its file. `cutegen generate` also writes the headers that C++ includes.

    Raises:
        ArgumentError: No kernel has this name.

    Examples:
        >>> "__global__" in cutegen.generator.source("moe_align_sm90")
        True
    """
    return emit(_spec_named(kernel)).cuda


def generate(
    kernels: Iterable[str], out: str | os.PathLike[str], *, launcher: bool = False
) -> None:
    """Write kernels' sources and headers, as `cutegen generate` does.

    It also takes the kernels of your own functions, which the command line cannot name.

    Args:
        kernels: Their names, as `plan` gives them.
        out: The folder.
        launcher: Add a C++ header that launches each kernel.

    Raises:
        ArgumentError: A name is unknown, or a DSL kernel is to get a launcher.
        StorageError: The folder cannot be written, or holds another file of a kernel's name.

    Examples:
        >>> import os
        >>> cutegen.generator.generate(["moe_align_sm90"], "kernels", launcher=True)
        >>> sorted(os.listdir("kernels"))
        ['cutegen', 'moe_align_sm90.cu', 'moe_align_sm90.h', 'moe_align_sm90.py']
    """
    check.flag("launcher", launcher)
    specs, folder = _specs_named(kernels), files.expanded(out)
    if launcher and (dsl := [spec.name for spec in specs if spec.language == "dsl"]):
        raise ArgumentError(f"launcher is True, but {dsl[0]} is a DSL kernel, with its own launch")
    building.generate(specs, folder, prune=False, headers=True, launchers=launcher)


def build(
    kernels: Iterable[str], out: str | os.PathLike[str], *, arch: str | None = None
) -> list[str]:
    """Compile kernels in parallel, into the cache and into a bundle for `cutegen.load`.

    Args:
        kernels: Their names, as `plan` gives them. All must be for one target.
        out: The bundle's folder. A bundle that is already there is replaced.
        arch: The chip to compile for, such as "sm121". The default is the kernels' own target.

    Returns:
        The names of the bundle's kernels.

    Raises:
        ArgumentError: There is no kernel, a name is unknown, or a kernel is for another target.
        CompileError: The compiler is missing or fails.
        BundleError: The folder holds another program's manifest.
        StorageError: The folder or the cache cannot be written.

    Examples:
        >>> cutegen.generator.build(["moe_align_sm90"], "small-bundle")
        ['moe_align_sm90']
    """
    specs = _specs_named(kernels)
    if not specs:
        raise ArgumentError("kernels is empty; it must name at least one kernel")
    chip = archs.chip(specs[0].arch if arch is None else arch)
    for spec in specs:
        if spec.arch != archs.get(chip.name).name:
            raise ArgumentError(f"{spec.name} is a kernel for {spec.arch}, not for {chip.name}")
    folder, names = files.expanded(out), [spec.name for spec in specs]
    bundle.require_replaceable(folder)
    command = shlex.join(["cutegen", "build", "--arch", chip.name, "--out", str(folder), *names])
    building.write_bundle(folder, specs, building.compile_all(specs, chip), chip, command)
    return names


def preload(kernels: Iterable[str]) -> list[str]:
    """Load kernels onto the current GPU, so that no later call has to wait for one.

    Those that are in neither a loaded bundle nor the cache are compiled first, in parallel.

    Args:
        kernels: Their names, as `plan` gives them.

    Returns:
        The names of those that could not be loaded, because there is no compiler or because
        `CUTEGEN_NO_JIT` is set. The ops then choose among the kernels that they have.

    Raises:
        ArgumentError: A name is unknown.
        UnsupportedError: A kernel needs instructions that the GPU lacks.
        CompileError: The compiler fails.
        DriverError: There is no GPU.

    Examples:
        >>> x = torch.empty(4, 256, dtype=torch.bfloat16, device="meta")
        >>> cutegen.generator.preload(cutegen.generator.plan(cutegen.quantize_fp8, x).kernels)
        []
    """
    device_index = torch.cuda.current_device() if torch.cuda.is_available() else 0
    return [spec.name for spec in loading.preload(_specs_named(kernels), device_index)]


def _specs_named(kernels: Iterable[str]) -> list[Spec]:
    if isinstance(kernels, str) or not isinstance(kernels, Iterable):
        raise ArgumentTypeError(f"kernels is {kernels!r}; it must be a list of kernel names")
    return list(dict.fromkeys(map(_spec_named, kernels)))


def _spec_named(name: str) -> Spec:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a kernel is given as {name!r}; it must be given by its name")
    return _planned_specs.get(name) or catalog.named(name)


def _observed(calls: Iterable[Callable[[], Any]], arch: str | None) -> Plan:
    chosen_chip = None if arch is None else archs.chip(arch).name
    observer = Observer(lambda own_chip: _picker(own_chip or chosen_chip))
    with _define.observed_by(observer):
        for call in calls:
            count = observer.calls
            call()
            if observer.calls == count:
                raise ArgumentError("the function that was given calls none of cutegen's ops")
            observer.keeps_plans = True  # a single call would gain nothing from them
    _planned_specs.update(observer.specs)
    return Plan(tuple(observer.specs), observer.workspace_bytes)


def _picker(chip_name: str | None) -> Picker:
    settings, gpu = _settings.current(), None
    if torch.cuda.is_available():
        gpu = archs.of_capability(torch.cuda.get_device_capability()).name
    if gpu is not None and chip_name in (None, gpu):
        settings = settings._replace(arch=chip_name or settings.arch)
        machine = loading.machine(torch.cuda.current_device(), settings)
    else:
        chip = archs.chip(chip_name or settings.arch or "sm90")
        sm_count = settings.sm_count or chip.sm_count
        machine = Machine(
            archs.get(chip.name),
            sm_count,
            shared=sm_count < chip.sm_count,
            batch_invariant=settings.batch_invariant,
            debug=settings.debug,
            language=settings.language,
            native=bool(_settings.explicit_native(settings)),
            constant_weights=settings.constant_weights,
        )
    return _shared_picker(machine, machine.tuned_configs)


@lru_cache(maxsize=16)
def _shared_picker(machine: Machine, tuned_configs: TunedConfigs) -> Picker:
    """Keep a picker's tables between calls. Machines compare equal whatever their tuned choices."""
    return Picker(machine)
