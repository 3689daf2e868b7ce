"""A config's norms, routers and dense MLPs, for which the fused ops have kernels."""

from collections.abc import Iterable, Iterator, Sequence

from cutegen.core.dtypes import DataType
from cutegen.emitters.fusion.router import MOST_ASSIGNMENTS
from cutegen.model import feed_forward
from cutegen.model.config import Section
from cutegen.model.keys import optional
from cutegen.model.layers import Experts, Layer, Linear, Mlp, Norm


def layers(text: Section, tp: int, dtype: DataType, found: Sequence[object]) -> Iterator[Layer]:
    """Yield the layers that lie between those already `found`."""
    widths = {text.count("hidden_size"), optional(text, "q_lora_rank")} - {0}
    yield from (Norm(columns, dtype) for columns in sorted(widths))
    linears = [x for x in found if isinstance(x, Linear)]
    for weight in (x.weight for x in linears if x.weight.k in widths):
        yield Norm(weight.k, dtype, weight.blockwise, weight.w8a8_dtype)
    groups = min(max(optional(text, "n_group"), 1), MOST_ASSIGNMENTS)
    for x in (x for x in found if isinstance(x, Experts)):
        yield Norm(x.up.k, dtype, x.blockwise, x.w8a8_dtype, x.global_count, groups)
    yield from _mlps(text, tp, linears)


def _mlps(text: Section, tp: int, linears: Iterable[Linear]) -> Iterator[Mlp]:
    if feed_forward.is_gated(text) and text.values.get("hidden_act", "silu") == "silu":
        shapes = {(2 * x, text.count("hidden_size")) for x in feed_forward.dense_widths(text, tp)}
        yield from (Mlp(x.weight, x.dtype) for x in linears if (x.weight.n, x.weight.k) in shapes)
