"""The parts of a config that have no kernel.

Every key is read by another module, belongs to a kind of layer that is named here, or is known to
have no bearing on the kernels. Any other key is named itself, so a new kind of layer never passes
for covered.
"""

import re

from cutegen.model import (
    attention,
    block_indexer,
    blocks,
    expert_math,
    feed_forward,
    latent,
    layer_types,
)
from cutegen.model.config import Section
from cutegen.model.keys import is_set
from cutegen.model.layer_types import COMPRESSED, CONVOLUTION, INDEXED, MAMBA, RECURRENT

_COMPRESSOR = "key compressors"

# The keys that describe each kind of layer without a kernel.
_KEYS_OF = {
    MAMBA: r"(?!.*dtype)(.*mamba.*|ssm_.*)",
    RECURRENT: r"linear_.*|kda_.*|full_attention_interval",
    CONVOLUTION: r"conv_L_cache",
    INDEXED: r"index(er)?_.*|sparse_attention.*",
    COMPRESSED: r"compress_rat(io|e)s",
    "cross-attention": r"(add_)?cross_attention.*|is_encoder_decoder",
    "hyper-connections": r"hc_.*",
    "attention residuals": r"attn_res_.*",
}
# Further keys of those layers, whose names are too common to prove that a model has them.
_DETAILS_OF = {
    MAMBA: r"chunk_size|expand|n_groups|conv_kernel|time_step_.*|attn_layer_.*",
    RECURRENT: r"layer_group_size|short_conv_.*",
}
# A list of layer types outranks the keys of these kinds, which a family writes in any case.
_LISTED = (MAMBA, RECURRENT, CONVOLUTION)

_HARMLESS = (
    # Bookkeeping, training and generation
    r"_.*|architectures|auto_map|model_type|.*version|(torch_|.*_cache_|.*_ssm_)?dtype|id2label",
    r"expert_dtype",  # `schemes` reads it, although it lies outside the quantization_config
    r"label2id|(quantization|compression)_config|task_specific_params|unsloth.*|is_llama_config",
    r"use_cache|cache_implementation|return_dict.*|output_(attentions|hidden_states|scores)|seed",
    r".*(dropout|pdrop|jitter|loss|checkpointing).*|(.*_)?init(ializer)?_.*|layerdrop|seq_aux",
    r"pretraining_tp|ep_size|.*_[tpe]p_plan|torchscript|use_bfloat16|is_decoder|is_causal",
    r".*_penalty|.*_length|max_.*(len|positions?|embeddings|tokens)|num_(beam|return|logits)_?.*",
    r"temperature|top_[kp]|typical_p|do_sample|early_stopping|.*flash_att.*|use_mamba_kernels",
    # Embeddings, norms, rotary embeddings, scales, biases and sinks: torch's or run-time values
    r".*(token|vocab|tie_|rope|rotary|norm|_eps|bias|sink).*|original_max_position_embeddings",
    r".*_(scale|scalar|scaling|multiplier)|scale_.*|.*logits?_.*|clip_qkv|.*residual.*|mup_enabled",
    r"attn_temperature_tuning|output_gate_type|use_bidirectional_attention",
    # Routers
    r".*(router|routing|scoring|scaling_factor).*|score_func.*|topk_.*|n_group|num_expert_groups?",
    r"use_grouped_topk|num_hash_layers|expert_selection_fn|moe_shared_expert_overlap|use_moe",
    # How many layers there are of kinds that other keys describe
    r"hidden_size|num_(hidden_|kv_shared_)?layers|max_window_layers|sliding_window_pattern",
    r"global_att(n|ention)_every_n_layers|per_layer_config",
    # The activations of shared experts, which run in torch between their linear layers
    r"swiglu_limits_shared|share_expert_swiglu_limit_list",
    # Parts beside the language model: towers and multi-token prediction (MTP) heads
    r"(vision|visual|image|video|audio|mm)_.*|.*(mtp|nextn).*",
)
# A string under an unknown key is a tool's note, unless the key has one of these words.
_STRUCTURAL = r"(^|_)(attn|attention|layers?|blocks?|mixer|pattern|experts?|moe|mlp|ffn)(_|$)"
_READ = attention.KEYS | feed_forward.KEYS | expert_math.KEYS | layer_types.KEYS | {blocks.KEY}


def uncovered(text: Section) -> list[str]:
    """The kinds of layer that have no kernel at any size, and the keys that nothing explains."""
    keys = [key for key, value in text.values.items() if is_set(value)]
    implied = [kind for kind, own in _KEYS_OF.items() if any(re.fullmatch(own, x) for x in keys)]
    listed = layer_types.mixers(text)
    if MAMBA in implied and RECURRENT not in implied:
        listed = [MAMBA if kind == RECURRENT else kind for kind in listed]
    kinds = [
        *listed,
        *layer_types.feed_forwards(text),
        *(kind for kind in implied if not (listed and kind in _LISTED)),
    ]
    if layer_types.MOE in kinds and not feed_forward.has_experts(text):
        kinds.append("experts whose count no key gives")
    keys_of = dict(_KEYS_OF)
    if latent.has_indexer(text):  # any further key of this indexer is then an unknown setting
        kinds, keys_of[INDEXED] = [x for x in kinds if x != INDEXED], latent.INDEXER_KEYS
    if block_indexer.is_present(text):  # it names its own limits
        kinds, keys_of[INDEXED] = [x for x in kinds if x != INDEXED], block_indexer.KEYS
    if latent.has_shared_kv(text):  # sparse_attention reads the keys that the compressors write
        kinds = [_COMPRESSOR if kind == COMPRESSED else kind for kind in kinds]
    explained = [*_HARMLESS, *keys_of.values(), *([latent.KEYS] if latent.has_cache(text) else [])]
    explained += (own for kind, own in _DETAILS_OF.items() if kind in kinds + implied)
    known = re.compile("|".join(explained))
    unknown = [key for key in keys if not known.fullmatch(key) and _may_matter(text, key)]
    unknown += blocks.unknown_keys(text)
    return [
        *(kind for kind in kinds if kind not in layer_types.COVERED),
        *(f"the unknown setting {key}" for key in unknown),
    ]


def _may_matter(text: Section, key: str) -> bool:
    if key in _READ or expert_math.changes_experts(key):  # the experts report the latter
        return False
    return not isinstance(text.values[key], str) or bool(re.search(_STRUCTURAL, key))
