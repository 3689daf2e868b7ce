"""The kernel arguments that give each row's expert, which Marlin and the MoE kernels share."""

from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType


def choice_arguments(mapped: bool) -> list[Argument]:
    """Return the arguments that hold the router's choices, with an expert map if `mapped`."""
    ids = Strided("topk_ids", DataType.s32, 1, "[tokens * top_k]")
    expert_map = Strided("expert_map", DataType.s32, 1, "[all_experts]: the local index, or -1")
    return [ids, expert_map, Int32("all_experts", "the global expert count")] if mapped else [ids]


def routing_arguments(routing: str, mapped: bool = False) -> list[Argument]:
    """Return the kernel arguments of one kind of routing, as moe/routing.cuh takes them."""
    rows = Int32("rows", "the rows of the output")
    experts = (
        Int32("experts", "the experts in the weights"),
        Int32("fan_out", "output rows per row of x"),
    )
    if routing == "dense":
        return [rows]
    if routing == "direct":
        return [*choice_arguments(mapped), rows, *experts]
    return [
        Strided(
            "sorted_ids", DataType.s32, 1, "[most_blocks * block_rows]: output rows, by expert"
        ),
        Strided("block_experts", DataType.s32, 1, "[most_blocks]"),
        Strided("padded_rows", DataType.s32, 1, "[1]: how much of sorted_ids is in use"),
        Int32("most_blocks", "the length of block_experts"),
        Int32("block_rows", "the rows in a block of sorted_ids"),
        rows,
        *experts,
    ]
