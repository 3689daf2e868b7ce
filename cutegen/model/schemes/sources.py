"""Finding a checkpoint's quantization settings, which may be written in several places."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import TypeVar

from cutegen._errors import CheckpointError
from cutegen.model.config import Config, Section
from cutegen.model.schemes import transforms
from cutegen.model.schemes.auto_round import read_auto_round
from cutegen.model.schemes.compressed import read_compressed
from cutegen.model.schemes.fp8 import read_fbgemm, read_fp8, read_mxfp4, read_mxfp8
from cutegen.model.schemes.gptq import read_awq, read_gptq
from cutegen.model.schemes.modelopt import read_modelopt
from cutegen.model.schemes.scheme import Rule, Scheme

_T = TypeVar("_T")
_METHODS: dict[str, Callable[[Section], list[Rule]]] = {
    **dict.fromkeys(("gptq", "auto_gptq", "gptq_marlin"), read_gptq),
    **dict.fromkeys(("awq", "auto_awq", "awq_marlin"), read_awq),
    **dict.fromkeys(("auto-round", "auto_round", "intel/auto-round"), read_auto_round),
    **dict.fromkeys(("compressed-tensors", "compressed_tensors", "sparseml"), read_compressed),
    **dict.fromkeys(("fp8", "deepseek_v4_fp8"), read_fp8),
    "mxfp8": read_mxfp8,
    "fbgemm_fp8": read_fbgemm,
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), read_mxfp4),
    **dict.fromkeys(
        ("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"), read_modelopt
    ),
}
# Each file's method, where no key gives one.
_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def read(config: Config) -> list[Scheme]:
    """Return every scheme that a model's layers may have. A model in floats has none."""
    return list(dict.fromkeys(rule.scheme for rule in read_rules(config) if rule.scheme))


def read_rules(config: Config) -> list[Rule]:
    """Return the rules that give each layer its scheme."""
    return _agreed(config, lambda section: _read(section, config))


def read_transforms(config: Config) -> list[transforms.Transform]:
    """Return the transforms that run with the model."""
    return _agreed(config, transforms.read_section)


def settings(config: Config) -> Section:
    """Return the keys of all sources in one section, which is empty for a model in floats."""
    return reduce(Section.filled_from, _sources(config), Section(config.whole.path, {}))


def _agreed(config: Config, reader: Callable[[Section], list[_T]]) -> list[_T]:
    """Read every source of settings.

    Tools copy only some keys from one place to another, so a source takes the keys that it lacks
    from the others. After that, all sources must give the same result.
    """
    sources = list(_sources(config))
    readings = [reader(reduce(Section.filled_from, sources, source)) for source in sources]
    for source, rules in zip(sources, readings, strict=True):
        if rules != readings[0]:
            raise CheckpointError(_disagreement(sources[0], source))
    return readings[0] if readings else []


def _sources(config: Config) -> Iterator[Section]:
    holders = [config.text] if config.text is config.whole else [config.text, config.whole]
    keys = "quantization_config", "compression_config"
    found = [holder.section(key) for holder in holders for key in keys if holder.has(key)]
    paths = (config.whole.path.with_name(name) for name in _OWN_FILES)
    found += [Section.read(path) for path in paths if path.exists()]
    for section in found:
        if section.has("quantization"):  # ModelOpt's own file nests its settings
            yield section.section("quantization")
        yield section.without("quantization")


def _read(section: Section, config: Config) -> list[Rule]:
    implied = "modelopt" if section.has("quant_algo") else _OWN_FILES.get(section.path.name)
    section.require_agreement("quant_method", "method")
    default = {"default": implied} if implied else {}
    method = section.word("quant_method", "method", among=_METHODS, **default)
    holder = config.holder("expert_dtype")  # DeepSeek-V4 keeps it outside its quantization_config
    if _METHODS[method] is read_fp8 and holder.has("expert_dtype"):
        outside = holder.without(*(key for key in holder.values if key != "expert_dtype"))
        if outside.word("expert_dtype") != "fp8":
            section = section.without("expert_dtype").filled_from(outside)
    return _METHODS[method](section)


def _disagreement(first: Section, second: Section) -> str:
    shared = (key for key in first.values if first.has(key) and second.has(key))
    facts = [
        f"{first.describe(key)}, but {second.describe(key)}"
        for key in shared
        if first.values[key] != second.values[key]
    ]
    facts = facts or [f"{first.path} and {second.path}"]
    return f"the quantization settings disagree: {'; '.join(facts)}"
