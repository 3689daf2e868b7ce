"""What the plug-in did with each layer, and the table that says so."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

_LAYER_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclass(frozen=True)
class LayerReport:
    """Where one layer of a model runs.

    Attributes:
        layer: The module's name in the model.
        part: "attention", "linear", "moe" or "fusion".
        served: Whether the layer runs on cutegen's kernels.
        detail: The format that cutegen serves, or else the reason why the layer stays with vLLM.

    Examples:
        >>> for entry in cutegen.vllm.report():
        ...     print(entry.layer, entry.part, entry.served, entry.detail)
    """

    layer: str
    part: str
    served: bool
    detail: str


class Declined(Exception):
    """A layer stays with vLLM. The message is the reason that the table gives."""


entries: list[LayerReport] = []


def table(layers: Sequence[LayerReport]) -> str:
    """Return a table with one row for all the layers that differ only in their index."""
    indices: dict[tuple[str, str, bool, str], list[int]] = defaultdict(list)
    for each in layers:
        pattern = _LAYER_INDEX.sub("*", each.layer, count=1)
        found = _LAYER_INDEX.search(each.layer)
        indices[pattern, each.part, each.served, each.detail] += [int(found[0])] if found else []
    rows = [("Layer", "Part", "Kernels", "Format, or the reason for staying with vLLM")]
    rows += [
        (pattern.replace("*", _ranges(numbers), 1), part, "cutegen" if served else "vLLM", detail)
        for (pattern, part, served, detail), numbers in indices.items()
    ]
    width = max(len(row[0]) for row in rows)
    served_count = sum(each.served for each in layers)
    lines = [
        f"  {name:<{width}}  {part:<9}  {who:<7}  {detail}" for name, part, who, detail in rows
    ]
    return "\n".join([f"cutegen serves {served_count} of {len(layers)} layers:", *lines])


def _ranges(numbers: Iterable[int]) -> str:
    """Return sorted numbers as "{0-3,7}", or as "7" if there is only one."""
    ordered = sorted(numbers)
    runs = [[n for _, n in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(ordered) > 1 else text
