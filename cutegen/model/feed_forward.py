"""A config's dense MLPs, shared experts and routed experts, as one rank has them."""

from collections.abc import Iterator
from typing import NamedTuple

from cutegen._numbers import ceil_div
from cutegen.emitters.moe.align import MAX_EXPERTS
from cutegen.model import layer_types
from cutegen.model.config import Section
from cutegen.model.keys import Matrix, in_family, optional, overridden, share

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = (
    "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_k",
    "moe_topk", "moe_top_k",
)  # fmt: skip
_EXPERT_WIDTHS = (
    "moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size",
    "intermediate_size",
)  # fmt: skip
_LATENT_SIZES = ("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size")
_DENSE_WIDTHS = (
    "dense_intermediate_size", "mlp_only_intermediate_size", "prefix_dense_intermediate_size",
    "first_dense_intermediate_size", "intermediate_size_mlp", "intermediate_size", "ffn_dim",
    "ffn_hidden_size",
)  # fmt: skip
_SHARED_WIDTHS = (
    "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "share_expert_dim",
    "shared_intermediate_size", "shared_experts_intermediate_size",
)  # fmt: skip
_SHARED_COUNTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
# An MoE model also has dense layers if it starts with some, or if its experts come at intervals.
_DENSE_STARTS = (
    "first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "moe_layer_start_index",
)  # fmt: skip
_MOE_INTERVALS = (
    "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", "expert_layer_period",
    "moe_layer_freq",
)  # fmt: skip
KEYS = frozenset({
    *_EXPERTS, *_TOP_K, *_EXPERT_WIDTHS, *_LATENT_SIZES, *_DENSE_WIDTHS, *_SHARED_WIDTHS,
    *_SHARED_COUNTS, *_DENSE_STARTS, *_MOE_INTERVALS, "mlp_only_layers", "moe_layers",
    "moe_layers_enum", "moe_layer_end_index", "expert_layer_offset", "enable_moe_block",
    "use_double_wide_mlp",
})  # fmt: skip

_UNGATED_FAMILIES = ("nemotron_h", "ergo")
_ALWAYS_DENSE_FAMILIES = ("gemma4", "longcat_flash")  # a dense MLP runs beside the experts


class ExpertSizes(NamedTuple):
    """One rank's share of an MoE layer."""

    local_count: int
    global_count: int
    top_k: int
    hidden: int  # the width of an expert's input and output, which a latent MoE narrows
    intermediate: int


def has_experts(text: Section) -> bool:
    kinds = layer_types.mixers(text)
    if layer_types.DENSE in kinds and layer_types.MOE not in kinds:
        return False
    return optional(text, *_EXPERTS) > 0 and text.flag("enable_moe_block", default=True)


def is_gated(text: Section) -> bool:
    """Whether the MLPs and experts have a gate projection beside the up projection."""
    return not in_family(text, *_UNGATED_FAMILIES)


def expert_sizes(text: Section, tp: int, ep: int, rank: int) -> ExpertSizes:
    """`tp` ranks share each expert, or `ep` ranks divide them and the first take any left over."""
    every = text.count(*_EXPERTS)
    if every < ep:
        text.refuse(text.has(*_EXPERTS) or "", f"each of {ep} ranks needs at least one expert")
    count = every // ep + (rank < every % ep)
    if count > MAX_EXPERTS:
        text.refuse(text.has(*_EXPERTS) or "", f"a rank may have at most {MAX_EXPERTS}")
    top_k = min(text.count(*_TOP_K, default=2), every)
    hidden = optional(text, *_LATENT_SIZES) or text.count("hidden_size")
    return ExpertSizes(count, every, top_k, hidden, share(_of_text(text), tp, *_EXPERT_WIDTHS))


def matrices(text: Section, tp: int) -> Iterator[Matrix]:
    """The linear layers of dense MLPs, of shared experts and around a latent MoE."""
    hidden = text.count("hidden_size")
    for width in (*dense_widths(text, tp), *_shared_widths(text, tp)):
        yield Matrix(width, hidden, "rows")
        if is_gated(text):
            yield Matrix(2 * width, hidden)
        yield Matrix(hidden, width, "columns")
    if has_experts(text) and (latent := optional(text, *_LATENT_SIZES)):
        yield from (Matrix(latent, hidden), Matrix(hidden, latent))


def _of_text(text: Section) -> Section:
    """ERNIE 4.5 VL gives two expert widths: one for text tokens, then one for vision tokens."""
    widths = text.values.get("moe_intermediate_size")
    if in_family(text, "ernie4_5") and isinstance(widths, list) and widths:
        return overridden(text, {"moe_intermediate_size": widths[0]})
    return text


def dense_widths(text: Section, tp: int) -> list[int]:
    if has_experts(text) and not _has_dense_layers(text):
        return []
    width = share(text, tp, text.has(*_DENSE_WIDTHS) or "intermediate_size")
    return [width, 2 * width] if text.flag("use_double_wide_mlp") else [width]


def _has_dense_layers(text: Section) -> bool:
    if in_family(text, *_ALWAYS_DENSE_FAMILIES):
        return True
    if kinds := layer_types.feed_forwards(text):
        return layer_types.DENSE in kinds
    if layer_types.DENSE in layer_types.mixers(text) or text.items("mlp_only_layers"):
        return True
    if text.has("moe_layers_enum"):
        return True
    if text.has("moe_layers"):
        return len(text.items("moe_layers")) < optional(text, "num_hidden_layers")
    for key in (*_DENSE_STARTS, *_MOE_INTERVALS):
        if isinstance(value := text.values.get(key), list):  # a flag or an index for each entry
            if 0 in value if key in _MOE_INTERVALS else any(value):
                return True
        elif optional(text, key) > (1 if key in _MOE_INTERVALS else 0):
            return True
    return False


def _shared_widths(text: Section, tp: int) -> list[int]:
    keys = [key for key in _SHARED_WIDTHS if optional(text, key)]
    if not has_experts(text):
        keys = [key for key in keys if key == "shared_intermediate_size"]  # Granite's only MLP
    elif in_family(text, "llama4"):
        keys = ["intermediate_size"]
    elif not keys and (count := optional(text, *_SHARED_COUNTS)):
        return [ceil_div(count * _of_text(text).count(*_EXPERT_WIDTHS), tp)]
    return [share(text, tp, key) for key in keys]
