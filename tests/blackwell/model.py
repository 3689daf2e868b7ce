"""A Blackwell kernel loaded on Hopper, and its launches through the model."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings import driver as cu

from blackwell import calibrated, state, toolchain
from blackwell.calls import Site
from blackwell.ptx import UnmodelledError
from blackwell.rewrite import rewrite
from cutegen.runtime import counters, driver
from cutegen.runtime.launch import _attributes


class ModelFault(AssertionError):
    """The kernel broke one of the rules that the model checks."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind  # a key of state.FAULTS


@dataclass(frozen=True)
class Settings:
    """How the model behaves in a launch."""

    late: bool = False  # operations finish only at their wait, not when they are issued
    prompt_copies: bool = False  # tcgen05.ld and tcgen05.st finish at once even in the late mode
    spoiling: str = "None"  # a key of state.SPOILINGS
    removed: Site | None = None  # a wait that passes at once, or a commit that does nothing
    slow_warps: int = 0  # a mask of the warps that sleep before each modelled instruction


class ModelledKernel:
    """A kernel's rewritten code, and what its launches have reached so far.

    Args:
        calibrating: The kernel is CUTLASS's, so it may use what the record does not yet list.
    """

    def __init__(self, name: str, ptx: str, *, calibrating: bool = False) -> None:
        self.name, self._calibrating = name, calibrating
        rewritten = rewrite(ptx, toolchain.model_ptx())
        self.sites, self.ptx = rewritten.sites, rewritten.ptx
        if len(self.sites) > len(state.Launch().warps_at):
            raise UnmodelledError(f"{name} has {len(self.sites)} sites, which is too many")
        self.uses = set(rewritten.inline_forms)  # lines of calibrated.txt
        self.warps_at: dict[Site, int] = {}  # a mask of the warps that have reached each site
        self._require(self.uses | {site.form for site in self.sites if site.is_blackwell_only})

    def run(
        self,
        launch: Callable[[int], None],
        ctas: int,
        maps: Sequence[state.TensorMap],
        settings: Settings,
    ) -> None:
        """Call `launch(last_argument)`, wait for the kernel, and raise what the model found."""
        has_tensor_memory = any(site.form.startswith("tcgen05.alloc") for site in self.sites)
        memory_bytes = ctas * state.TENSOR_MEMORY_BYTES if has_tensor_memory else 0
        tensor_memory = torch.empty(memory_bytes, dtype=torch.uint8, device="cuda")
        cta_states = torch.zeros(ctas * state.CTA_STATE_BYTES, dtype=torch.uint8, device="cuda")
        is_own = settings.removed in self.sites
        record = state.Launch(
            late=settings.late,
            late_copies=settings.late and not settings.prompt_copies,
            spoiling=list(state.SPOILINGS).index(settings.spoiling),
            removed_site=self.sites.index(settings.removed) if is_own else 0,
            slow_warps=settings.slow_warps,
            ctas=cta_states.data_ptr(),
            tensor_memory=tensor_memory.data_ptr(),
            maps=tuple(maps),
        )
        on_device = torch.frombuffer(bytearray(record), dtype=torch.uint8).cuda()
        launch(on_device.data_ptr())
        on_host = on_device.cpu()
        ctypes.memmove(ctypes.byref(record), on_host.data_ptr(), ctypes.sizeof(record))
        self._judge(record)

    def _judge(self, record: state.Launch) -> None:
        uses = set()
        for site, warps in zip(self.sites, record.warps_at, strict=False):
            if warps:
                self.warps_at[site] = self.warps_at.get(site, 0) | warps
                uses.update([site.form] if site.is_blackwell_only else [])
        for first, a, b in record.descriptors:
            if first:
                form = self.sites[first >> 32].form
                uses |= calibrated.descriptor_uses(form, first & 0xFFFFFFFF, a, b)
        self._require(uses)
        self.uses |= uses
        if record.fault:
            counters._slots.clear()  # a kernel that stops halfway does not reset its tile counters
            kind, message = list(state.FAULTS.items())[record.fault]
            place = f"thread {record.fault_thread} of CTA {record.fault_cta}"
            site = self.sites[record.fault_site]
            raise ModelFault(kind, f"{self.name}: {message}; in {place}, at {site}")

    def _require(self, uses: set[str]) -> None:
        if not self._calibrating:
            calibrated.require(self.name, uses)


def launch_with(
    function: driver.Function,
    arguments: Sequence[Any],
    grid: Sequence[int],
    cluster_ctas: int,
    threads: int,
    shared_bytes: int,
) -> Callable[[int], None]:
    """Return ModelledKernel.run's `launch` for a kernel with these ctypes arguments."""
    config, attributes = cu.CUlaunchConfig(), _attributes(cluster_ctas, False)
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, attributes, len(attributes)

    def launch(last_argument: int) -> None:
        values = *arguments, ctypes.c_uint64(last_argument)
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        result = cu.cuLaunchKernelEx(config, function.handle, ctypes.addressof(table), 0)
        driver.check(result, f"launch {function.name}")

    return launch
