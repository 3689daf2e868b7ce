"""A config's indexer of key blocks, as in MiniMax-M3."""

from collections.abc import Iterator

from cutegen.core.dtypes import DataType
from cutegen.emitters.indexer.blocks import BLOCK_SIZES, HEAD_CLASSES
from cutegen.emitters.indexer.logits import DIMS
from cutegen.model import latent
from cutegen.model.config import Section
from cutegen.model.keys import Matrix, overridden
from cutegen.model.layers import BlockIndexer, Layer

_NESTED = "sparse_attention_config"
# MiniMax's own config nests these settings, and transformers writes them flat under other names.
_FLAT_NAMES = {
    "sparse_num_index_heads": "index_n_heads",
    "sparse_index_dim": "index_head_dim",
    "sparse_block_size": "index_block_size",
    "sparse_score_type": "index_score_type",
}
KEYS = "|".join([_NESTED, *_FLAT_NAMES.values(), "index_topk_blocks", "index_local_blocks"])


def is_present(text: Section) -> bool:
    """Whether an indexer chooses blocks of an ordinary KV cache."""
    return not latent.has_cache(text) and bool(_flat(text).values.get("index_block_size"))


def layers(text: Section, tp: int, dtype: DataType) -> Iterator[Layer | str]:
    """Yield the indexer, or a description of one that has no kernel."""
    if not is_present(text):
        return
    text = _flat(text)
    (heads, dim), size = _heads_and_dim(text, tp), text.count("index_block_size")
    if (pooling := text.values.get("index_score_type") or "max") != "max":
        yield f"an indexer that scores a block by its keys' {pooling}"
    elif heads > max(HEAD_CLASSES) or dim not in DIMS or size not in BLOCK_SIZES:
        yield f"an indexer of blocks of {size} keys, with {heads} heads of dim {dim}"
    else:
        yield BlockIndexer(heads, dtype)


def matrices(text: Section, tp: int) -> Iterator[Matrix]:
    """Yield the projections of the indexer's queries, and of its single key head."""
    if is_present(text):
        heads, dim = _heads_and_dim(_flat(text), tp)
        yield from (Matrix(n, text.count("hidden_size")) for n in (heads * dim, dim))


def _flat(text: Section) -> Section:
    nested = text.values.get(_NESTED)
    if not isinstance(nested, dict):
        return text
    return overridden(text, {flat: nested[x] for x, flat in _FLAT_NAMES.items() if x in nested})


def _heads_and_dim(text: Section, tp: int) -> tuple[int, int]:
    """Return one rank's heads, which are divided as the KV heads are, and their dim."""
    heads = text.count("index_n_heads", default=4)
    return max(heads // tp, 1), text.count("index_head_dim", default=128)
