"""Options that several commands share, and the kernels that they select."""

import functools
import inspect
import sys
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from cutegen import _settings, archs
from cutegen._errors import ArgumentError
from cutegen.cli.values import MOST_UNITS, count_option, path_option, sizes
from cutegen.core import dsl
from cutegen.core.choice import Machine
from cutegen.core.dtypes import TYPES_16_BIT, DataType, parse_float, short_name
from cutegen.core.spec import Spec
from cutegen.emitters import catalog
from cutegen.emitters.gemm import choose as dense
from cutegen.emitters.gemm.problem import Epilogue, GemmProblem
from cutegen.emitters.latent.records import PACKED
from cutegen.jit import tuning
from cutegen.model import architecture
from cutegen.model.config import Config
from cutegen.model.layers import Layer
from cutegen.model.schemes import FORMATS, Scheme

ArchName = Annotated[str, typer.Option("--arch", help=f"The target: {', '.join(archs.ARCHS)}.")]
OutDtype = Annotated[str, typer.Option(help="A GEMM's output: bf16, fp16 or fp32.")]
Bias = Annotated[str | None, typer.Option(help="The type of a GEMM's bias, if it has one.")]
Accumulate = Annotated[bool, typer.Option("--accumulate", help="A GEMM adds to its output.")]
SmCount = Annotated[
    int | None, count_option(most=MOST_UNITS, help="The SMs to plan for. [default: the whole card]")
]
BatchInvariant = Annotated[
    bool, typer.Option("--batch-invariant", help="Plan as the ops do with batch_invariant=True.")
]
CacheFormat = Annotated[
    str | None,
    typer.Option(help=f"A packed latent cache: {', '.join(PACKED)}. [default: a plain one]"),
]

_BYTES = {"fp8": DataType.e4m3, "e4m3": DataType.e4m3, "int8": DataType.s8}
_NEEDS = {  # an option, and those of which one must be given with it
    **dict.fromkeys(("out_dtype", "bias", "accumulate"), ("gemm",)),
    **dict.fromkeys(("sm_count", "batch_invariant"), ("gemm", "model")),
    **dict.fromkeys(("tp", "expert_parallel", "dtype", "kv_dtype"), ("model",)),
    **dict.fromkeys(("page_size", "format", "cache_format"), ("model",)),
    **dict.fromkeys(("group_size", "zero_point"), ("format",)),
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_cache_format(cache_format: str | None, dtype_flag: str | None) -> None:
    """`dtype_flag` is the option that gives a plain cache's dtype, if that was given too."""
    if cache_format is not None and cache_format not in PACKED:
        raise ArgumentError(
            f"--cache-format is {cache_format}; it must be one of {', '.join(PACKED)}"
        )
    if cache_format and dtype_flag:
        raise ArgumentError(f"--cache-format excludes {dtype_flag}; a format has its own dtypes")


@dataclass(frozen=True)
class Request:
    """The shared options, as they were given."""

    arch: Annotated[str, typer.Option(help=f"The target: {', '.join(archs.ARCHS)}, or all.")] = (
        "sm90"
    )
    out_dtype: OutDtype = "bf16"
    bias: Bias = None
    accumulate: Accumulate = False
    sm_count: SmCount = None
    batch_invariant: BatchInvariant = False
    patterns: Annotated[
        list[str] | None,
        typer.Argument(help="Kernel names or wildcards. With no --gemm or --model: the catalog."),
    ] = None
    gemm: Annotated[
        list[str] | None,
        typer.Option(metavar="[Mx]NxK", help="An FP8 weight, at every M or one. May be repeated."),
    ] = None
    model: Annotated[Path | None, path_option("A model's config.json, or its folder.")] = None
    tp: Annotated[int, count_option(most=MOST_UNITS, help="The model's tensor-parallel size.")] = 1
    expert_parallel: Annotated[
        bool, typer.Option("--expert-parallel", help="Give each rank whole experts.")
    ] = False
    dtype: Annotated[
        str | None, typer.Option(help="The activation dtype: bf16 or fp16. [default: the config's]")
    ] = None
    kv_dtype: Annotated[
        str | None,
        typer.Option(help="The KV cache's dtype: fp8 or int8. [default: as the activations]"),
    ] = None
    page_size: Annotated[int, count_option(least=None, help="The tokens in a KV cache page.")] = 16
    format: Annotated[
        str | None,
        typer.Option(help=f"Quantize the model's float layers to: {', '.join(FORMATS)}."),
    ] = None
    group_size: Annotated[
        int, count_option(least=None, help="Columns per scale of --format; -1 is per channel.")
    ] = 128
    zero_point: Annotated[bool, typer.Option("--zero-point", help="Give --format zero points.")] = (
        False
    )
    cache_format: CacheFormat = None
    language: Annotated[
        str, typer.Option(help=f"cpp for CuTe C++, or dsl for CuTe DSL, on {dsl.TARGET}.")
    ] = "cpp"
    no_native: Annotated[
        bool, typer.Option("--no-native", help="Leave out Blackwell's opt-in kernels.")
    ] = False

    @property
    def chip(self) -> archs.Chip:
        return archs.chip(self.arch)

    @property
    def machine(self) -> Machine:
        whole = self.chip.sm_count
        sm_count = self.sm_count or whole
        return Machine(archs.get(self.arch), sm_count, sm_count < whole, self.batch_invariant)

    @property
    def epilogue(self) -> Epilogue:
        bias = None if self.bias is None else parse_float("--bias", self.bias)
        return Epilogue(parse_float("--out-dtype", self.out_dtype), bias, self.accumulate)

    @property
    def describes_layers(self) -> bool:
        return bool(self.gemm or self.model)

    def gemms(self) -> Iterator[tuple[int | None, GemmProblem]]:
        """Yield each --gemm's M, or None if it has none, and its problem."""
        for text in self.gemm or ():
            *m, n, k = sizes(text, (2, 3), "NxK or MxNxK, such as 7168x2048")
            yield (m[0] if m else None), GemmProblem(m[0] if m else 1, n, k, self.epilogue)

    def layers(self) -> list[Layer]:
        return self.survey.layers

    @functools.cached_property
    def survey(self) -> architecture.Survey:
        """The model's layers. The config is read only once, since it may be a pipe."""
        if self.model is None:
            return architecture.Survey([], [])
        if self.model.is_char_device():  # reading /dev/zero would never end
            raise ArgumentError(f"--model is {self.model}, a device; it must be a file or a folder")
        config = Config.read(self.model)
        dtype = parse_float("--dtype", self.dtype) if self.dtype else architecture.dtype_of(config)
        if dtype not in TYPES_16_BIT:
            raise ArgumentError(f"--dtype is {self.dtype}; it must be bf16 or fp16")
        caches = {short_name(dtype): dtype, **_BYTES}
        if self.kv_dtype is not None and self.kv_dtype not in caches:
            raise ArgumentError(
                f"--kv-dtype is {self.kv_dtype}; it must be one of {', '.join(caches)}"
            )
        check_cache_format(self.cache_format, self.kv_dtype and "--kv-dtype")
        scheme = self.format and Scheme.named(self.format, self.group_size, self.zero_point)
        storage = dtype, caches.get(self.kv_dtype or "", dtype), self.page_size
        deployment = architecture.Deployment(
            self.tp, self.expert_parallel, *storage, scheme or None, self.cache_format
        )
        return architecture.survey(config, deployment)

    def print_uncovered(self, to_stderr: bool = False) -> None:
        """End a command on a model with the line that names the layers without kernels."""
        if self.model is not None:
            kinds = " ".join("; ".join(self.survey.uncovered).split()) or "nothing"
            print(end="", flush=True)  # the line comes last where both streams share a file
            print(f"Not covered: {kinds}", file=sys.stderr if to_stderr else sys.stdout)

    def each_target(self, everything: bool = False) -> list["Request"]:
        """Return one request per target. With `all`, each keeps the patterns that it matches."""
        if self.arch != "all":
            return [self]
        if self.language == "dsl":
            return [replace(self, arch=dsl.TARGET)]
        patterns = self.patterns or []
        own = {
            name: [x for x in patterns if catalog.search(arch, x, everything)]
            for name, arch in archs.ARCHS.items()
        }
        for pattern in patterns:
            if not any(pattern in found for found in own.values()):
                raise ArgumentError(f"no kernel of any target matches {pattern!r}")
        wanted = (name for name in own if own[name] or self.describes_layers or not patterns)
        parts = [replace(self, arch=name, patterns=own[name]) for name in wanted]
        for part in parts:
            vars(part)["survey"] = self.survey  # it does not depend on the target
        return parts

    def folder(self, part: "Request", out: Path | None, default: Path) -> Path:
        """Return the folder for one target's request. With `all`, each target has a subfolder."""
        return out if out and self.arch != "all" else (out or default) / part.chip.name

    def select(self, everything: bool = False) -> list[Spec]:
        specs = [x for x in self._selected(everything) if not (self.no_native and x.opt_in)]
        if self.no_native and self.patterns and not specs:
            raise ArgumentError("--no-native leaves out every kernel that the patterns match")
        return specs

    def _selected(self, everything: bool) -> list[Spec]:
        if not self.patterns and not self.describes_layers:
            return catalog.catalog(self.machine.arch, self.language)
        specs = catalog.matching(self.machine.arch, self.patterns or (), everything, self.language)
        if self.language == "dsl":
            return list(dict.fromkeys([*specs, *self._dsl_gemms()]))
        layers = self.layers()
        for machine in self._machines() if self.describes_layers else ():
            specs += (spec for layer in layers for spec in layer.kernels(machine))
            for m, problem in self.gemms():
                specs += dense.kernels(problem.n, problem.k, problem.variant, machine, m)
        return list(dict.fromkeys(specs))

    def _dsl_gemms(self) -> Iterator[Spec]:
        """Yield each --gemm's choice at its M, or with no M all that it could choose."""
        for m, problem in self.gemms():
            if m:
                choose = dsl.chooser(
                    problem, functools.partial(dense.choose, problem, self.machine)
                )
                yield from (choice.spec for choice in [choose(None)] if choice)
            else:
                specs = (choice.spec for choice in dense.ranked(problem, self.machine))
                yield from filter(None, map(dsl.twin, specs))

    def _machines(self) -> list[Machine]:
        """Return the untuned machine, and one for each card in the tuning file.

        Each comes with and without the opt-in schedules, so that a bundle serves whatever
        `cutegen check` finds on the card.
        """
        plain = self.machine
        cards = tuning.of_cards(tuning.path(), plain.arch.name)
        return [
            replace(plain, tuned_configs=tuned_configs, native=native)
            for tuned_configs in (plain.tuned_configs, *cards.values())
            for native in ((False, True) if plain.arch.opt_in else (False,))
        ]

    def given(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, apart from the target and names."""
        options = (x for x in fields(self) if x.name not in ("arch", "patterns"))
        values = {x.name: (getattr(self, x.name), x.default) for x in options}
        return {name: value for name, (value, usual) in values.items() if value not in (usual, [])}

    def _checked(self) -> "Request":
        for name in (given := self.given()):
            if name in _NEEDS and not given.keys() & _NEEDS[name]:
                raise ArgumentError(
                    f"{flag_of(name)} needs {' or '.join(map(flag_of, _NEEDS[name]))}"
                )
        if _settings.checked_language("--language", self.language) == "dsl":
            if self.model:
                raise ArgumentError(
                    "--language dsl excludes --model, since decoding is only in C++"
                )
            if self.arch != "all" and self.machine.arch.name != dsl.TARGET:
                raise ArgumentError(f"--arch is {self.arch}; --language dsl needs {dsl.TARGET}")
        return self


Command = Callable[..., None]


def taking_request(without: Container[str] = ()) -> Callable[[Command], Command]:
    """Show typer the request's fields in place of a command's first parameter."""
    shared = {k: x for k, x in inspect.signature(Request).parameters.items() if k not in without}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**given: Any) -> None:
            command(Request(**{name: given.pop(name) for name in shared})._checked(), **given)

        every = [*list(inspect.signature(command).parameters.values())[1:], *shared.values()]
        call.__annotations__ = {x.name: x.annotation for x in every}
        vars(call)["__signature__"] = inspect.Signature(every)
        return call

    return decorate
