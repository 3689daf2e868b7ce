"""Which of an attention function's other arguments can be ignored.

transformers hands a model's keyword arguments down to every layer, so the attention function
receives many that were meant for someone else. Any that is not known here may change the result,
and is refused.
"""

import sys
from collections.abc import Mapping
from typing import Any

from cutegen._errors import UnsupportedError

_HARMLESS = frozenset({
    # The model has already put these into Q, K, V and the mask.
    "position_ids", "position_embeddings", "cache_position", "input_ids", "token_type_ids",
    "mm_token_type_ids", "block_sequence_ids", "encoder_hidden_states", "encoder_attention_mask",
    # These are the inputs of other layers: state-space, embedding and vision layers.
    "seq_idx", "cache_params", "per_layer_inputs", "pixel_values", "pixel_values_videos",
    "image_sizes", "grid_thw", "image_grid_thw", "video_grid_thw", "interpolate_pos_encoding",
    "vision_feature_layer", "vision_feature_select_strategy", "vision_aspect_ratio",
    # These choose what the model returns, or belong to its loss.
    "use_cache", "return_dict", "logits_to_keep", "labels", "shift_labels", "num_items_in_batch",
    "ignore_index", "debug_io", "debug_io_dir", "prune_layers",
    # These are hints for FlashAttention's launch and for its backward pass.
    "max_length_q", "max_length_k", "deterministic",
})  # fmt: skip
_CACHES = ("cache", "past_key_values")
_PAGED = "cutegen's attention does not read transformers' paged cache"
_REASONS = {
    "position_bias": "cutegen's attention adds no bias to the scores",
    "output_attentions": "fused attention never stores the probabilities",
    **dict.fromkeys(("cache", "block_table", "read_index", "write_index"), _PAGED),
}


def refuse_unknown(arguments: Mapping[str, Any]) -> None:
    """Raise for the arguments that may change attention's result, naming all of them."""
    refused = [name for name, value in arguments.items() if not _is_harmless(name, value)]
    if refused:
        reason = next(
            (_REASONS[name] for name in refused if name in _REASONS),
            "cutegen's attention ignores no argument that may change the result",
        )
        raise UnsupportedError(
            f"{', '.join(refused)} {'is' if len(refused) == 1 else 'are'} given, but {reason}; "
            'use attn_implementation="eager"'
        )


def _is_harmless(name: str, value: Any) -> bool:
    if value is None or name in _HARMLESS:
        return True
    if name in _CACHES:  # The layer updates a plain cache; a paged one leaves that to attention.
        return isinstance(value, sys.modules["transformers.cache_utils"].Cache)
    # Hooks outside attention record outputs such as hidden states and router logits.
    return (
        name.startswith("output_")
        and isinstance(value, bool | list)
        and not (value and "attention" in name)
    )
