"""The plan of index_blocks."""

from typing import Any

from cutegen._numbers import ceil_div
from cutegen.core.dtypes import DataType
from cutegen.core.plan import Planner
from cutegen.core.symbolic import minimum
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.emitters.indexer.blocks import scores_spec
from cutegen.emitters.indexer.plan import MOST_KEYS, KeysCall
from cutegen.emitters.indexer.selection import Selector, Workspace, even_chunks, plain_rows, written


def plan_index_blocks(
    planner: Planner,
    *,
    out: TensorInfo,
    k: int,
    block_size: int,
    first_blocks: int,
    local_blocks: int,
    max_keys: int | None,
    workspace_bytes: int,
    **inputs: Any,
) -> None:
    """Score and select one chunk of tokens after another. Each token and head is a row."""
    call = KeysCall(**inputs)
    if call.is_empty or (max_keys is not None and max_keys == 0):
        planner.fill(out, -1)
        return
    tokens, heads = call.q.shape[0], int(call.q.shape[1])
    check_addressable("q", (tokens * heads,))
    max_keys = call.key_count if max_keys is None else minimum(max_keys, call.key_count)
    blocks = ceil_div(max_keys, block_size)
    workspace = Workspace(workspace_bytes, blocks)
    chunks = even_chunks(tokens, minimum(workspace.most_tokens(heads), call.launch_tokens))
    rows = chunks[0][1] * heads
    spec = scores_spec(planner.machine.arch, call.q.dtype, heads, call.cu_seqlens_q is None)
    scores = planner.temporary("scores", (rows, workspace.columns), DataType.f32)
    lengths = planner.temporary("lengths", (tokens * heads,), DataType.s32)
    arguments = {
        **call.token_keys(max_keys),
        "q": planner.with_aligned_rows(call.q).rows(2),
        "keys": call.aligned_keys().rows(2),
        "scores": scores.leading(1),
        "lengths": lengths,
        "heads": heads,
        "dim": call.q.shape[2],
        "block_shift": block_size.bit_length() - 1,
        "first_blocks": first_blocks,
        "local_blocks": local_blocks,
        "skip_keys": min(k * block_size, MOST_KEYS),
    }
    with written(planner, out, *inputs.values()) as result:
        lists = result.view((tokens * heads, k), (result.merged_stride(0, 2) or 0, 1))
        selector = Selector(planner, lists, rows, blocks, workspace.spare_bytes(rows))
        room = planner.machine.room(spec.roles.resident_ctas)
        for first, count in chunks:
            ctas = minimum(room, count * ceil_div(max_keys, spec.step_keys))
            chunk = {"first_token": first, "tokens": count}
            planner.launch(planner.first_of(spec, ctas=ctas), arguments | chunk)
            selector.launch(scores, first * heads, count * heads, plain_rows(lengths, blocks))
