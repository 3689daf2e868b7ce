"""cutegen doctor"""

import contextlib
import importlib.metadata
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import typer

from cutegen import _settings, archs
from cutegen._errors import CutegenError, DriverError, StorageError, UnsupportedError
from cutegen.emitters import catalog
from cutegen.jit import build, checked, kernels
from cutegen.runtime import cache, compiler, driver, headers
from cutegen.vllm import _options as plugin

_NO_GPU_NEEDED = "Generating and building kernels work without it."
_LEAST_FREE_BYTES = 64 << 20


def doctor() -> None:
    """Report the GPU, driver, compiler, headers, cache, opt-in kernels and vLLM, with remedies.

    The exit status is 1 if kernels cannot be compiled, or if CUTEGEN_VLLM is set and the plug-in
    could not start. A missing GPU alone does not count.
    """
    print(f"cutegen {build.release()}")
    for label, probe in (("driver", _driver), ("GPU", _gpus), ("torch", _torch)):
        _report(label, probe)
    needed = (("compiler", _compiler), ("headers", _headers), ("cache", _cache))
    passed = [_report(label, probe) for label, probe in needed]
    _report("native", _native)
    passed.append(_report("vLLM", _plugin) or not plugin.is_asked_for())
    if _settings.switched_on("CUTEGEN_NO_JIT"):
        print("CUTEGEN_NO_JIT is set: the ops run only what is in a loaded bundle or the cache")
    if not all(passed):
        raise typer.Exit(1)


def _report(label: str, probe: Callable[[], str]) -> bool:
    try:
        passed, text = True, probe()
    except (CutegenError, OSError) as error:
        passed, text = False, str(error)
    print(f"{'ok' if passed else 'MISSING':<8}{label:<9}", text.replace("\n", "\n" + " " * 18))
    return passed


def _driver() -> str:
    try:
        major, minor = driver.version()
    except DriverError as error:
        raise DriverError(
            f"{error}; install release 580 or later to run kernels. {_NO_GPU_NEEDED}"
        ) from error
    if major < 13:
        raise DriverError(f"it runs CUDA {major}.{minor}; install release 580 or later for CUDA 13")
    return f"runs CUDA {major}.{minor}"


def _gpus() -> str:
    try:
        devices = [driver.device(index) for index in range(driver.device_count())]
    except DriverError:
        devices = []
    if not devices:
        raise DriverError(
            f"none is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES. {_NO_GPU_NEEDED}"
        )
    lines, served = [], False
    for device in devices:
        try:
            chip = archs.of_capability(device.capability)
            verdict, served = f"{chip.name}, with the kernels of {archs.get(chip.name).name}", True
        except UnsupportedError as refusal:
            verdict = str(refusal)
        lines.append(f"{device.name}, {device.sm_count} SMs: {verdict}")
    if not served:
        raise UnsupportedError("\n".join(lines))
    return "\n".join(lines)


def _torch() -> str:
    try:
        import torch
    except ImportError as error:
        raise UnsupportedError(f"{error}; run: pip install torch") from error
    if torch.version.cuda is None:
        raise UnsupportedError(
            f"{torch.__version__} has no CUDA; install a CUDA build to call the ops"
        )
    return f"{torch.__version__}, built for CUDA {torch.version.cuda}"


def _compiler() -> str:
    found = compiler.find()
    for arch in archs.ARCHS.values():
        found.require(build.target_of(arch))
    faults = (found.known_miscompile(build.target_of(arch)) for arch in archs.ARCHS.values())
    return "\n".join([f"{found} at {found.path}", *(f"warning: {x}" for x in faults if x)])


def _headers() -> str:
    cutlass = headers.cutlass_dir()
    try:
        cuda = compiler.find().include_dirs[1:]
    except CutegenError:
        cuda = headers.cuda_dirs()
    version = importlib.metadata.version("nvidia-cutlass")
    return "\n".join([f"CUTLASS {version} in {cutlass}", *(f"CUDA in {folder}" for folder in cuda)])


def _native() -> str:
    """Say which opt-in schedules the ops take on each GPU, and why."""
    file, lines = checked.FILE.path(), []
    if (explicit := _settings.explicit_native(_settings.Settings())) is not None:
        taken = "every" if explicit else "no"
        lines.append(f"{_settings.NATIVE_VARIABLE} is set: the ops take {taken} opt-in schedule")
    if file is None:
        return "\n".join([*lines, f"{checked.FILE.variable} is off, so no check is recorded"])
    checked.FILE.read(file)
    with contextlib.suppress(DriverError):  # the line on GPUs reports it
        cards = {x.name: x for x in map(driver.device, range(driver.device_count()))}
        for device in cards.values():
            with contextlib.suppress(UnsupportedError):
                lines += _recorded(device, file)
    return "\n".join([*lines, f"`cutegen check` keeps its record in {file}"])


def _recorded(device: driver.Device, file: Path) -> list[str]:
    chip = archs.of_capability(device.capability)
    arch, builds = archs.get(chip.name), checked.builds_in_use(chip)
    entries = checked.entries(file, device.name, arch.name)
    # Without a compiler, kernels come from bundles, whose compiler is compared as they are loaded.
    builds = builds or [{"cutegen": build.release()}]
    current = {name: x for name, x in entries.items() if checked.is_current(x, builds)}
    state = f"{sum(x['passed'] for x in current.values())} of {len(current)} schedules passed"
    if not current:
        state = "checked only with other kernels or another compiler" if entries else "not checked"
    lines = [f"{device.name}: {state}"]
    for name in sorted({x.schedule_name for x in catalog.catalog(arch) if x.opt_in}):
        standing = (
            checked.standing(current[name]) if name in current else "not checked, so it is off"
        )
        lines.append(f"  {name}: {standing}")
    return lines


def _plugin() -> str:
    parts, release = plugin.parts(), plugin.tested_release()
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="cutegen"):
        raise UnsupportedError(
            "vLLM finds the plug-in only in an installed cutegen; pip install it"
        )
    if not parts:
        return f"{release}; the plug-in is off until {plugin.VARIABLE}=all is set"
    if "cutegen" not in os.environ.get("VLLM_PLUGINS", "cutegen").split(","):
        raise UnsupportedError(
            "VLLM_PLUGINS keeps vLLM from loading the plug-in; add cutegen to it"
        )
    lines = [f"{release}; the plug-in is on for {', '.join(parts)}"]
    if folder := plugin.bundle():
        lines.append(f"its bundle {folder} has {len(kernels.load(folder))} kernels")
    return "\n".join(lines)


def _cache() -> str:
    folder = cache.directory().absolute()
    nearest = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    advice = "set CUTEGEN_CACHE_DIR to a writable folder"
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise StorageError(f"{folder} cannot be written, so no new kernel can be kept; {advice}")
    if (free := shutil.disk_usage(nearest).free) < _LEAST_FREE_BYTES:
        raise StorageError(f"{folder} has {free >> 20} MiB free; make room, or {advice}")
    sizes = [entry.stat().st_size for entry in folder.glob(f"*{cache.SUFFIX}")]
    return f"{folder}: {len(sizes)} kernels, {sum(sizes) >> 20} MiB"
