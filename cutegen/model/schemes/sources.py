"""Finding a checkpoint's quantization settings, which may be written in several places."""

from collections.abc import Callable, Iterator
from functools import reduce

from cutegen._errors import CheckpointError
from cutegen.model.config import Config, Section
from cutegen.model.schemes.compressed import read_compressed
from cutegen.model.schemes.fp8 import read_fp8, read_mxfp4
from cutegen.model.schemes.gptq import read_awq, read_gptq
from cutegen.model.schemes.modelopt import read_modelopt
from cutegen.model.schemes.scheme import Rule, Scheme

_METHODS: dict[str, Callable[[Section], list[Rule]]] = {
    "gptq": read_gptq,
    "awq": read_awq,
    "compressed-tensors": read_compressed,
    "fp8": read_fp8,
    "mxfp4": read_mxfp4,
    "modelopt": read_modelopt,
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
    """Return the rules that give each layer its scheme.

    Tools copy only some keys from one place to another, so a source takes the keys that it lacks
    from the others. After that, all sources must give the same rules.
    """
    sources = list(_sources(config))
    readings = [_read(reduce(Section.filled_from, sources, source), config) for source in sources]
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
    holder = config.holder("expert_dtype")
    if method == "fp8" and holder.has("expert_dtype"):  # DeepSeek-V4 keeps this key outside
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
