"""What a config says about the arithmetic inside its routed experts.

Loading and listing share these rules. A key that changes that arithmetic is honoured or refused,
and a key that only looks as if it might is refused too.
"""

import math
import re
from typing import NamedTuple

from cutegen.emitters.activations import with_limit
from cutegen.model.config import Section
from cutegen.model.keys import in_family, is_set, layer_overrides, overridden

_NAMES = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_tanh"), "gelu_tanh"),
    "relu2": "relu2",
    "situ": "situ",
    "swigluoai": "swigluoai",
}
_NAME_KEYS = ("mlp_hidden_act", "hidden_act", "hidden_activation", "activation_function")
_LIMIT_KEYS = ("swiglu_limit", "swiglu_limits", "expert_swiglu_limit_list")
_ON_INPUT_KEYS = (
    "moe_apply_router_weight_on_input", "apply_router_weight_on_input", "router_weight_on_input",
)  # fmt: skip
# The constants of activations.cuh.
_SWIGLUOAI = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
_SITU = {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
KEYS = frozenset({*_NAME_KEYS, *_LIMIT_KEYS, *_ON_INPUT_KEYS, *_SWIGLUOAI, *_SITU})

# What transformers' code for a family does although no key says so.
_SWIGLUOAI_FAMILIES = ("gpt_oss", "minimax_m3", "openai_privacy_filter")
_SILU_FAMILIES = ("aria", "lfm2_moe", "glm5_next", "hy_v4")
_CLAMPED_FAMILIES = ("deepseek_v4", "deepseek_ref", "glm5_next", "hy_v4")
_USUAL_LIMIT = 10.0  # their default
_STEP_FAMILIES = ("step3p5", "step3p7")
_UNSUPPORTED_FAMILIES = {
    "ergo": "a norm on each expert's output",
    "muse_spark": "a norm on each expert's output",
    "inkling2": "a soft-capped SwiGLU",
}

# A key with a word of the first kind is taken to change the experts, unless it also has a word
# that ties it to another part of the model.
_ARITHMETIC = re.compile(
    r"(^|_)(act|actv|activations?|nonlinearity|[a-z]*glu|[a-z]*elu|silu|situ|limits?|clamp[a-z]*"
    r"|clip[a-z]*|softcap[a-z]*|zero_expert_num|experts?_(output_)?(norm|scale|multiplier)"
    r"|mlp_multipliers?|on_input)(_|$)"
)
_ELSEWHERE = re.compile(
    r"(^|_)(attn|attention|qkv?|kv|rel|logits?|router|routing|score|scoring|shared?|mamba|ssm|conv"
    r"|time|kda|linear_attn|index|indexer|hc|altup|mtp|vision|visual|image|audio|mm|projector"
    r"|classifier|summary|pooler|dropout|checkpointing|grad|gradient|tokens?|length)(_|$)"
)


class Obstacle(NamedTuple):
    """A config key that asks for experts which no kernel computes."""

    key: str
    feature: str  # completes "experts with ..."


def activation_of(text: Section, name: str = "") -> str:
    """The activation of the experts called `name`, such as "model.layers.3.mlp.experts".

    Where the name has no layer index, all layers must agree.

    Raises:
        CheckpointError: The config asks for arithmetic that no kernel has.
    """
    index = re.search(r"(?:^|\.)layers\.(\d{1,9})\.", name)
    if index and not re.search(r"(^|\.)mtp", name):  # an MTP head counts its layers from 0 again
        found = [_of_layer(text, int(index[1]))]
    else:
        found = activations(text)
    for each in found:
        if isinstance(each, Obstacle):
            text.refuse(each.key, f"cutegen has no kernel for experts with {each.feature}")
    if len(found) > 1:
        text.refuse("per_layer_config", f"the layers differ, and {name!r} has no layer index")
    return str(found[0])


def activations(text: Section) -> list[str | Obstacle]:
    """Each different activation among the layers' experts, or what stands in its way."""
    lists = [text.values[key] for key in _LIMIT_KEYS if isinstance(text.values.get(key), list)]
    longest = max(map(len, lists), default=0)
    overrides = layer_overrides(text)
    plain = next(index for index in range(len(overrides) + 1) if index not in overrides)
    indices = sorted({plain, *overrides, *range(longest)})
    return list(dict.fromkeys(_of_layer(text, index) for index in indices))


def router_weight_on_input(text: Section) -> bool:
    """Whether the router's weight scales an expert's input, as in Llama 4, and not its output."""
    return text.flag(*_ON_INPUT_KEYS, default=in_family(text, "llama4"))


def changes_experts(key: str) -> bool:
    """Whether a key's name suggests that it changes the experts' arithmetic."""
    return bool(_ARITHMETIC.search(key.lower())) and not _ELSEWHERE.search(key.lower())


def _of_layer(text: Section, index: int) -> str | Obstacle:
    overrides = layer_overrides(text).get(index, {})
    found = _of_view(overridden(text, overrides), index)
    if isinstance(found, Obstacle) and found.key in overrides:
        return found._replace(key="per_layer_config")
    return found


def _of_view(text: Section, index: int) -> str | Obstacle:
    for family, feature in _UNSUPPORTED_FAMILIES.items():
        if in_family(text, family):
            return Obstacle("model_type", feature)
    named = _named(text)
    if isinstance(named, Obstacle):
        return named
    for key, value in text.values.items():
        repeats_name = isinstance(value, str) and _NAMES.get(value.lower()) == named
        if key not in KEYS and is_set(value) and changes_experts(key) and not repeats_name:
            return Obstacle(key, f"the setting {key}")
    for key, fixed in _SITU.items():
        if named == "situ" and (not text.has(key) or text.number(key, default=fixed) != fixed):
            return Obstacle(key, f"situ at an {key} other than {fixed:g}")
        if named != "situ" and is_set(text.values.get(key)):
            return Obstacle(key, f"the setting {key}")
    if named == "swigluoai":
        for key, fixed in _SWIGLUOAI.items():
            if text.number(key, default=fixed) != fixed:
                return Obstacle(key, f"swigluoai at a {key} other than {fixed:g}")
    elif text.has("swiglu_alpha"):
        return Obstacle("swiglu_alpha", f"a swiglu_alpha on {named}")
    if named == "silu" and in_family(text, *_STEP_FAMILIES) and text.has("swiglu_limits"):
        return _step_swiglu(text, index)
    is_clamped = named == "silu" and in_family(text, *_CLAMPED_FAMILIES)
    for key in _LIMIT_KEYS:  # other families clamp at other places
        is_known = key == "swiglu_limit" and (named == "swigluoai" or is_clamped)
        if not is_known and _clamps(text, key, index):
            return Obstacle(key, "a clamped SwiGLU")
    if is_clamped and ("swiglu_limit" not in text.values or _clamps(text, "swiglu_limit", index)):
        limit = text.number("swiglu_limit", default=_USUAL_LIMIT)
        return with_limit(limit) or Obstacle("swiglu_limit", f"a SwiGLU clamped at {limit}")
    return named


def _step_swiglu(text: Section, index: int) -> str | Obstacle:
    """Step-3.5 has a limit for each layer, and leaves out those of its last, unclamped layers."""
    for key in _LIMIT_KEYS:
        if key != "swiglu_limits" and _clamps(text, key, index):
            return Obstacle(key, "a clamped SwiGLU")
    limit = next(iter(text.items("swiglu_limits")[index:]), None)
    if limit in (None, 0, math.inf):
        return "silu"
    name = with_limit(limit, "swiglustep") if isinstance(limit, int | float) else None
    return name or Obstacle("swiglu_limits", f"a SwiGLU clamped at {limit}")


def _named(text: Section) -> str | Obstacle:
    if in_family(text, *_SWIGLUOAI_FAMILIES):
        return "swigluoai"
    if in_family(text, *_SILU_FAMILIES):
        return "silu"
    if in_family(text, "nemotron_h"):
        words = {"mlp_hidden_act": text.word("mlp_hidden_act", default="relu2")}
    elif in_family(text, "gemma", "diffusion_gemma"):
        words = {"hidden_activation": text.word("hidden_activation", default="gelu_pytorch_tanh")}
    else:
        words = {key: text.word(key) for key in _NAME_KEYS if text.has(key)}
    for key, word in words.items():
        if word not in _NAMES:
            return Obstacle(key, f"the activation {word}")
    names = {_NAMES[word] for word in words.values()}
    if len(names) > 1:
        return Obstacle(next(iter(words)), f"different activations in {' and '.join(words)}")
    return names.pop() if names else "silu"


def _clamps(text: Section, key: str, index: int) -> bool:
    """Whether a limit, or a list's limit for this layer, is in force. Zero switches it off."""
    value = text.values.get(key)
    limits = (value[index : index + 1] or value) if isinstance(value, list) else [value]
    return any(limit not in (None, 0, math.inf) for limit in limits)
