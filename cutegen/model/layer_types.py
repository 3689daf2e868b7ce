"""The kinds of layer that a config lists, in any of the spellings that models use."""

import json

from cutegen.model.config import Section

FULL, LOCAL, DENSE, MOE = "full attention", "local attention", "dense MLP", "MoE"
RECURRENT, MAMBA = "linear attention", "Mamba"
INDEXED = "sparse attention with an indexer"
COMPRESSED = "compressed attention"
CONVOLUTION = "short convolutions"
COVERED = (FULL, LOCAL, DENSE, MOE)

_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "global_attention"), (FULL,)),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), (LOCAL,)),
    **dict.fromkeys(("mlp", "dense"), (DENSE,)),
    **dict.fromkeys(("moe", "sparse", "hash_moe"), (MOE,)),
    # transformers calls every recurrent layer linear attention, so the other keys tell Mamba apart.
    "linear_attention": (RECURRENT,),
    **dict.fromkeys(("mamba", "mamba2"), (MAMBA,)),
    "hybrid": (FULL, RECURRENT),
    "hybrid_sliding": (LOCAL, RECURRENT),
    "conv": (CONVOLUTION,),
    # Up to the indexer's top-k these layers see every key, and the dense kernels serve.
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), (FULL, INDEXED)),
    **dict.fromkeys(("qwen_sparse_attention", "minimax_m3_sparse"), (FULL, INDEXED)),
    "compressed_sparse_attention": (COMPRESSED, INDEXED),
    "heavily_compressed_attention": (COMPRESSED,),
}
# For each key, what its entries stand for where they are not names from the table above.
_CODES: dict[str, dict[str, str]] = {
    "layer_types": {},
    "layers_block_type": {},
    "block_types": {},
    "hybrid_override_pattern": {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"},
    "hybrid_layer_pattern": {"0": "full_attention", "1": "sliding_attention"},
    "attn_type_list": {"0": "linear_attention", "1": "full_attention"},
}
KEYS = frozenset({*_CODES, "mlp_layer_types"})


def mixers(text: Section) -> list[str]:
    """The kinds in the config's lists of layer types, or none if it has no such list.

    An unknown entry is a kind of its own, which is named after the entry.
    """
    kinds = (kind for key, codes in _CODES.items() for kind in _listed(text, key, codes))
    return list(dict.fromkeys(kinds))


def feed_forwards(text: Section) -> list[str]:
    """The kinds in `mlp_layer_types`."""
    return list(dict.fromkeys(_listed(text, "mlp_layer_types", {})))


def _listed(text: Section, key: str, codes: dict[str, str]) -> list[str]:
    value = text.values.get(key)
    kinds: list[str] = []
    for entry in value if codes and isinstance(value, str) else text.items(key):
        name = codes.get(str(entry), str(entry))
        kinds += _KINDS.get(name, [f"layers of type {json.dumps(entry)[:60]} in {key}"])
    return kinds
