"""Whether a quantized model may leave some routed experts in floats.

Only the stored tensors say which layers are quantized. Tools match their lists of layers in
different ways, so this errs toward yes, which costs a bundle a few kernels.
"""

import re

from cutegen.model.config import Config
from cutegen.model.schemes.scheme import EVERY_LAYER
from cutegen.model.schemes.sources import read_rules, settings

_EXCLUDED = "exclude_modules", "ignore", "ignored_layers", "modules_to_not_convert"
_INCLUDED = (
    "block_name_to_quantize", "modules_in_block_to_quantize", "modules_to_convert",
    "quant_block_list", "to_quant_block_names",
)  # fmt: skip
_OVERRIDDEN = "dynamic", "extra_config"
# An entry with one of these words names modules that lie beside the routed experts.
_ELSEWHERE = re.compile(
    r"lm_head|embed|norm|att(n|ention)|shared|router|gate(?!_proj|_up)|vis(ion|ual)|audio|project"
    r"|indexer|conv|(in|out|eh|[qkvo])_proj"
)


def may_keep_experts_in_floats(config: Config) -> bool:
    rules, section = read_rules(config), settings(config)
    if not any(x.scheme and (x.pattern is EVERY_LAYER or "Linear" in x.classes) for x in rules):
        return True
    if any(section.is_set(key) for key in _INCLUDED):
        return True
    lists = (section.values.get(key) for key in (*_EXCLUDED, *_OVERRIDDEN))
    entries = (str(x) for each in lists if isinstance(each, list | dict) for x in each)
    return any("|" in entry or not _ELSEWHERE.search(entry) for entry in entries)
