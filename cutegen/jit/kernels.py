"""From a spec to a kernel on a device: out of a bundle, the cache or the compiler."""

import contextlib
import os
import shlex
import sys
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutegen import _settings, archs
from cutegen._errors import CompilerNotFoundError, UnsupportedError
from cutegen.core import dsl
from cutegen.core.choice import PORTABLE_CLUSTER, Choice, Chooser, Machine
from cutegen.core.expr import has_function
from cutegen.core.picker import Picker
from cutegen.core.render import emit
from cutegen.core.spec import Spec
from cutegen.core.tuned import UNTUNED
from cutegen.jit import build, checked, tuning
from cutegen.runtime import bundle, cache, driver, dsl_compiler, files

Rule = Callable[[Any, Machine], Choice | None]
Steering = Callable[[Chooser], Choice | None]
_PRINT_VARIABLE = "CUTEGEN_PRINT_CONFIGS"


@dataclass(frozen=True)
class _Loaded:
    function: driver.Function
    binding: Callable[..., Any]


@dataclass(frozen=True)
class _Named:
    """Some specs. Finding a name's spec would be most of a bundle's loading time."""

    names: frozenset[str]

    def __contains__(self, spec: object) -> bool:
        return isinstance(spec, Spec) and spec.name in self.names


_bundled: dict[tuple[str, archs.Chip], tuple[bundle.Kernel, Path]] = {}
_loaded: dict[tuple[Spec, int], _Loaded] = {}
_lock = threading.Lock()
_printed: set[str] = set()
_pickers: dict[tuple[int, _settings.Settings], Picker] = {}
_forced: Rule | None = None
_steering: Steering | None = None
generation = 0  # a choice that was made under an earlier one may be outdated


def load(bundle_dir: str | os.PathLike[str]) -> list[str]:
    """Make the kernels of a bundle available to the ops, so that they run without a compiler.

    Loading checks every file and needs no GPU. Several bundles may be loaded. The bindings in a
    bundle are Python code, so load only bundles that you trust.

    Args:
        bundle_dir: A folder that `cutegen build` or `cutegen.generator.build` wrote. A leading `~`
            is expanded.

    Returns:
        The names of the bundle's kernels.

    Raises:
        BundleError: The bundle is missing, damaged or from another release of cutegen.
        ArgumentError: `bundle_dir` has a character that no path can have.

    Examples:
        This bundle comes from `cutegen build --out my-bundle moe_align_sm90`.

        >>> cutegen.load("my-bundle")
        ['moe_align_sm90']
    """
    folder = files.expanded(bundle_dir)
    kernels = bundle.read(folder, build.release())
    found = {(x.name, archs.chip(x.chip)): (x, folder.absolute()) for x in kernels}
    with _lock:
        _bundled.update(found)
    choose_afresh()
    return [kernel.name for kernel in kernels]


def choose_afresh() -> None:
    """Make the ops drop the choices that they have kept."""
    global generation, _pickers
    with _lock:
        _pickers = {}
        generation += 1


def machine(device_index: int, settings: _settings.Settings) -> Machine:
    """What the choosers may assume of a GPU under these settings."""
    device = driver.device(device_index)
    own = archs.get(_chip(device_index).name)
    arch = archs.get(settings.arch) if settings.arch else own
    if needs := ", ".join(own.lacks(arch)):
        raise UnsupportedError(
            f"arch is {arch.name}, whose kernels need {needs}, which {device.name} lacks"
        )
    sm_count = min(settings.sm_count or device.sm_count, device.sm_count)
    shared = sm_count < device.sm_count
    largest_cluster = min(settings.largest_cluster or PORTABLE_CLUSTER, PORTABLE_CLUSTER)
    is_whole_gpu = not shared and largest_cluster == PORTABLE_CLUSTER
    is_tuned = is_whole_gpu and not (settings.batch_invariant or settings.debug)
    return Machine(
        arch,
        sm_count,
        shared=shared,
        batch_invariant=settings.batch_invariant,
        debug=settings.debug,
        tuned_configs=tuning.current(device.name, arch.name) if is_tuned else UNTUNED,
        largest_cluster=largest_cluster,
        language=settings.language,
        native=_native(device_index, arch, settings) if arch.opt_in else False,
        constant_weights=settings.constant_weights,
    )


def _native(
    device_index: int, arch: archs.Arch, settings: _settings.Settings
) -> bool | frozenset[str]:
    """Return the opt-in schedules that may be chosen: by the setting, or else by the record."""
    if (explicit := _settings.explicit_native(settings)) is not None:
        return explicit
    chip = _chip(device_index)
    # The record may allow a schedule for some sizes only, and a token's bits would then vary.
    if settings.batch_invariant or arch is not archs.get(chip.name):
        return False
    card, bundled = driver.device(device_index).name, _bundled_for(device_index).values()
    compilers = frozenset(kernel.compiler for kernel, _ in bundled)
    return checked.preferred(checked.FILE.path(), card, chip, compilers) or False


def require_opt_in_feature(spec: Spec, device_index: int) -> None:
    """Refuse an opt-in kernel on a GPU that lacks its instructions."""
    if spec.opt_in and spec.opt_in not in archs.get(_chip(device_index).name).opt_in:
        raise UnsupportedError(
            f"{spec.name} needs {spec.opt_in.value}, which {driver.device(device_index).name} "
            f"lacks; with native=False the ops take {spec.arch}'s mma.sync kernels"
        )


class _DevicePicker(Picker):
    """Picks among the kernels that one GPU has or can get, and loads what it picks."""

    def __init__(self, device_index: int, settings: _settings.Settings) -> None:
        exact = bool(_forced or _steering) or _settings.switched_on(_PRINT_VARIABLE)
        super().__init__(machine(device_index, settings), always_exact=exact, ahead=not exact)
        self._device_index, self._forced, self._steering = device_index, _forced, _steering

    def pick(self, problem: object, choose: Chooser) -> Choice:
        choice = self._forced and self._forced(problem, self.machine)
        if choice and self.machine.language == "dsl":
            choice = dsl.translated(problem, choice)
        chooser = self._in_language(problem, choose)
        choice = choice or (self._steering and self._steering(chooser))
        choice = choice or _obtain(chooser, self._device_index)[0]
        if _settings.switched_on(_PRINT_VARIABLE):
            line = f"cutegen: {problem}: {choice}"
            if line not in _printed:
                _printed.add(line)
                print(line, file=sys.stderr, flush=True)
        return choice

    def _obtainable(self) -> Container[Spec] | None:
        return None if can_compile(self.machine.language) else at_hand(self._device_index)


def picker(device_index: int, settings: _settings.Settings) -> Picker:
    """Return the picker whose tables all ops share on this GPU, under these settings."""
    pickers, key = _pickers, (device_index, settings)
    return pickers.get(key) or pickers.setdefault(key, _DevicePicker(device_index, settings))


@contextlib.contextmanager
def forcing(rule: Rule) -> Iterator[None]:
    """Make all threads take `rule(problem, machine)` in place of the cost model's choice.

    The rule returns None for a problem that it leaves alone. It is for tests and measurements.
    """
    global _forced
    before = _forced
    _forced = lambda *given: rule(*given) or (before and before(*given))  # noqa: E731
    choose_afresh()
    try:
        yield
    finally:
        _forced = before
        choose_afresh()


@contextlib.contextmanager
def steering(steer: Steering) -> Iterator[None]:
    """Make all threads take `steer(choose)`, which asks a chooser for some of its kernels."""
    global _steering
    before, _steering = _steering, steer
    choose_afresh()
    try:
        yield
    finally:
        _steering = before
        choose_afresh()


def bind(spec: Spec, device_index: int) -> Any:
    """Return a new binding of the kernel, which is loaded first if it has to be."""
    loaded = _load(spec, device_index)
    return loaded.binding(loaded.function)


def preload(specs: Sequence[Spec], device_index: int) -> list[Spec]:
    """Load the kernels, compiling in parallel, and return those that would need a compiler."""
    for arch in {spec.arch for spec in specs}:
        machine(device_index, _settings.Settings(arch=arch))  # refuses what the GPU cannot run
    for spec in specs:
        require_opt_in_feature(spec, device_index)
    ready = at_hand(device_index)
    compilable = {x for x in {spec.language for spec in specs} if can_compile(x)}
    due = [spec for spec in specs if spec.language in compilable and spec not in ready]
    build.compile_all(due, _chip(device_index))
    missing = []
    for spec in specs:
        try:
            _load(spec, device_index)
        except CompilerNotFoundError:
            missing.append(spec)
    choose_afresh()  # without a compiler, a choice depends on what is loaded
    return missing


def can_compile(language: str = "cpp") -> bool:
    try:
        return not _settings.switched_on("CUTEGEN_NO_JIT") and bool(build.compiler_for(language))
    except CompilerNotFoundError:
        return False


def at_hand(device_index: int) -> _Named:
    """The kernels that need neither a compiler nor the cache."""
    bundled = _bundled_for(device_index)
    with _lock:
        return _Named(frozenset([*bundled, *(x.name for x, at in _loaded if at == device_index)]))


def _chip(device_index: int) -> archs.Chip:
    return archs.of_capability(driver.device(device_index).capability)


def _bundled_for(device_index: int) -> dict[str, tuple[bundle.Kernel, Path]]:
    chip = _chip(device_index)
    with _lock:
        return {name: found for (name, built), found in _bundled.items() if chip.loads(built)}


def _obtain(choose: Chooser, device_index: int) -> tuple[Choice, _Loaded]:
    best = choose(None)
    assert best is not None
    try:
        return best, _load(best.spec, device_index)
    except CompilerNotFoundError as error:
        if fallback := choose(at_hand(device_index)):
            return fallback, _load(fallback.spec, device_index)
        raise CompilerNotFoundError(
            f"no loaded kernel can serve this call, and none can be compiled: {error}. Where there "
            f"is a compiler, run {_remedy(best.spec, device_index)}"
        ) from None


def _remedy(spec: Spec, device_index: int) -> str:
    if has_function(spec.name):
        return (
            "`cutegen.generator.build` on the kernels that `cutegen.generator.plan` gives for the "
            f"call, among which is {spec.name}; then load that bundle"
        )
    for kernel, folder in reversed(_bundled_for(device_index).values()):
        words = "--add", "--arch", kernel.chip, "--out", str(folder), spec.name
        return f"`cutegen build {shlex.join(words)}`; then load that bundle again"
    chip = _chip(device_index).name
    return f"`cutegen build --arch {chip} --out DIR {spec.name}`; then call cutegen.load(DIR)"


def _load(spec: Spec, device_index: int) -> _Loaded:
    if loaded := _loaded.get((spec, device_index)):
        return loaded
    require_opt_in_feature(spec, device_index)
    bundled = _bundled_for(device_index).get(spec.name)
    kernel = bundled[0] if bundled else _compile(spec, device_index)
    namespace: dict[str, Any] = {"__name__": f"cutegen.generated.{spec.name}"}
    exec(compile(kernel.binding, f"<{spec.name}.py>", "exec"), namespace)
    function = driver.load(kernel.cubin, spec.entry_point, namespace["SHARED_BYTES"], device_index)
    with _lock:
        return _loaded.setdefault((spec, device_index), _Loaded(function, namespace["Binding"]))


def _compile(spec: Spec, device_index: int) -> bundle.Kernel:
    source = emit(spec)
    chip = _chip(device_index)
    fetch = cache.lookup if _settings.switched_on("CUTEGEN_NO_JIT") else cache.get
    target = build.target_of(chip)
    binary = dsl_compiler.cached_without_dsl(source, target) if spec.language == "dsl" else None
    if binary is None:
        found = build.compiler_for(spec.language)
        found.warn_of_miscompile(target)
        binary = fetch(found, source, target)
    if binary is None:
        raise CompilerNotFoundError("CUTEGEN_NO_JIT is set")
    return bundle.Kernel(spec.name, chip.name, binary.cubin, source.binding)
