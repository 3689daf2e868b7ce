// What feeds a grouped GEMM's consumers: a scheduler that claims tiles, and the loaders that follow it.
#pragma once

#include "cutegen/gemm/block_wgmma.cuh"
#include "cutegen/scheduler/group_order.cuh"
#include "cutegen/sync/work_queue.cuh"

namespace cutegen {

// The first CTA of a pair claims for both, once both are ready. So neither signals a CTA that may have left.
template <class Storage>
CUTE_DEVICE unsigned claim_pair(Storage& shared, TileCounter counter, int phase) {
  auto& barrier = shared.claimed[0];
  const int rank = cute::block_rank_in_cluster();
  if (rank == 1 && cute::elect_one_sync()) barrier.expect_bytes(sizeof(float4)), cutlass::arch::ClusterBarrier::arrive(&barrier.word, 0, true);
  barrier.wait(phase, "claimed");  // the second CTA is ready, or the first one's answer has landed
  if (rank == 1) return uniform(*shared.claim.box(0)) + 1;
  const int index = uniform(2 * counter.claim(gridDim.x / 2));
  if (lane_index() == 0) send_to_cta(1, reinterpret_cast<float*>(shared.claim.box(0)), &barrier.word, {__int_as_float(index)});
  return index;
}

// One warp runs this.
template <class Storage, class Order>
CUTE_DEVICE void schedule_groups(Storage& shared, Order order, TileCounter counter, int k_blocks) {
  CUTE_NO_UNROLL
  for (unsigned number = 0;; ++number) {
    const PlacedTile tile = post_work(shared, number, [&] {
      unsigned index = blockIdx.x;
      if (number) {
        const int phase = (number - 1) % 2;
        if (k_blocks > kClaimLead) shared.ending[0].wait(phase, "ending");  // the tile loader is near the last tile's end
        index = order.ctas == 1 ? uniform(counter.claim(gridDim.x)) : claim_pair(shared, counter, phase);
      }
      return order.locate(index);
    });
    if (tile.is_end()) return counter.retire(gridDim.x);
  }
}

CUTE_DEVICE GroupTile uniform(const GroupTile& tile) {
  return {uniform(tile.group), uniform(tile.row), uniform(tile.rows), uniform(tile.column)};
}

// The matrix of A, its scales and the output that holds a tile. Only the masked layout has more than one.
template <bool kMasked>
CUTE_DEVICE int matrix_of(const GroupTile& tile) { return kMasked ? tile.group : 0; }

// One warp runs this. A turned tile takes its rows in small boxes, and the stage's other rows keep
// stale data. Like the rows of a box that are another group's, that only meets results that are never stored.
//
// In a pair, a box of B is half a tile. Both CTAs release each other's stages, whether or not they share this tile's weights.
template <bool kMasked, int kMostTurned, class Storage>
CUTE_DEVICE void load_group_tiles(Storage& shared, int k_blocks, const cute::TmaDescriptor& a, const cute::TmaDescriptor& a_part,
                                  const cute::TmaDescriptor& b, L2Hint b_hint, int ctas) {
  constexpr int kTokens = decltype(shared.a)::kRows, kPartRows = 16, kHalf = decltype(shared.b)::kRows / 2;
  constexpr auto kNormal = L2Hint::EVICT_NORMAL;
  typename decltype(shared.stages)::Cursor at;
  follow_tiles<PlacedTile>(shared, [&](const PlacedTile& note) {
    const GroupTile tile = uniform(note);
    const bool alone = uniform(note.sharers) == 1;
    const int rows = tile.rows > kMostTurned ? kTokens : (tile.rows + kPartRows - 1) & -kPartRows;
    int k = 0;
    at.repeat(k_blocks, [&] {
      shared.stages.wait_empty(at);  // the cluster's consumers have left the stage
      if (cute::elect_one_sync()) {
        uint64_t* full = shared.stages.expect_tma(at, (kTokens - rows) * kBlock);
        if (k == (k_blocks - kClaimLead) * kBlock) shared.ending[0].expect_bytes(0);
        if (alone) {
          tma_load_box(b, tile.column, k, shared.b.box(at.stage), full, b_hint, tile.group);
          if (ctas > 1) tma_load_box(b, tile.column + kHalf, k, shared.b.box(at.stage, kHalf), full, b_hint, tile.group);
        } else {
          tma_load(b, tile.column, k, shared.b, at.stage, full, b_hint, 2, tile.group);
        }
        if (rows == kTokens) {
          tma_load_box(a, tile.row, k, shared.a.box(at.stage), full, kNormal, matrix_of<kMasked>(tile));
        } else {
          CUTE_NO_UNROLL
          for (int row = 0; row < rows; row += kPartRows) {
            tma_load_box(a_part, tile.row + row, k, shared.a.box(at.stage, row), full, kNormal, matrix_of<kMasked>(tile));
          }
        }
      }
      k += kBlock;
      at.advance();
    });
  });
  shared.stages.drain(at, ctas);
}

// One warp runs this.
template <bool kMasked, class Storage>
CUTE_DEVICE void load_group_scales(Storage& shared, int k_blocks, int n, Strided<const float, 3> a_scale, Strided<const float, 3> b_scale) {
  typename decltype(shared.stages)::Cursor at;
  follow_tiles<PlacedTile>(shared, [&](const GroupTile& note) {
    const GroupTile tile = uniform(note);
    const Strided<const float, 2> tokens{a_scale.at(matrix_of<kMasked>(tile), tile.row, 0), {a_scale.stride[1], a_scale.stride[2]}};
    const Strided<const float, 2> weights{b_scale.at(tile.group, 0, 0), {b_scale.stride[1], b_scale.stride[2]}};
    if (in_runs(tokens)) {
      TileScales<4, Storage>(shared, tokens, weights, {0, tile.column}, 0, tile.rows, n, fresh_lane()).copy(at, k_blocks);
    } else {
      TileScales<1, Storage>(shared, tokens, weights, {0, tile.column}, 0, tile.rows, n, fresh_lane()).copy(at, k_blocks);
    }
  });
  cp_async_drain();
}

}  // namespace cutegen
