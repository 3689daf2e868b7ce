"""How a model's weights are quantized: from its quantization_config, or from a format's name.

Each reader accounts for every key that it is given. A key is used, or is listed in `harmless`, or
raises a CheckpointError that names it.
"""

from cutegen.model.schemes.exclusions import may_keep_experts_in_floats
from cutegen.model.schemes.scheme import BLOCKWISE, FORMATS, PLAIN, Rule, Scheme
from cutegen.model.schemes.sources import read, read_rules, read_transforms, settings

__all__ = [
    "BLOCKWISE",
    "FORMATS",
    "PLAIN",
    "Rule",
    "Scheme",
    "may_keep_experts_in_floats",
    "read",
    "read_rules",
    "read_transforms",
    "settings",
]
