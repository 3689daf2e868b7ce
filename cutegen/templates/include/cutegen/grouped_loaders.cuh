// What feeds a grouped GEMM's consumers: a scheduler that claims tiles, and the loaders that follow it.
#pragma once

#include "cutegen/blockwise.cuh"
#include "cutegen/group_order.cuh"
#include "cutegen/work_ring.cuh"

namespace cutegen {

// One warp runs this.
template <class Storage, class Order>
CUTE_DEVICE void schedule_groups(Storage& shared, Order order, TileCounter counter, int k_blocks) {
  CUTE_NO_UNROLL
  for (unsigned number = 0;; ++number) {
    const auto at = place_in(shared.tiles, number);
    shared.tiles.wait_empty(at);  // every role has finished the tile that stood here
    if (number && k_blocks > kClaimLead) shared.ending[0].wait((number - 1) % 2, "ending");
    const GroupTile tile = order.locate(number ? uniform(counter.claim(gridDim.x)) : blockIdx.x);
    if (lane_index() == 0) work_at<GroupTile>(shared, at.stage) = tile;
    shared.tiles.arrive(at);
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
template <bool kMasked, int kMostTurned, class Storage>
CUTE_DEVICE void load_group_tiles(Storage& shared, int k_blocks, const cute::TmaDescriptor& a, const cute::TmaDescriptor& a_part,
                                  const cute::TmaDescriptor& b, L2Hint b_hint) {
  constexpr int kTokens = decltype(shared.a)::kRows, kPartRows = 16;
  constexpr auto kNormal = uint64_t(L2Hint::EVICT_NORMAL);
  typename decltype(shared.stages)::Cursor at;
  follow_tiles<GroupTile>(shared, [&](const GroupTile& note) {
    const GroupTile tile = uniform(note);
    const int rows = tile.rows > kMostTurned ? kTokens : (tile.rows + kPartRows - 1) & -kPartRows;
    int k = 0;
    at.repeat(k_blocks, [&] {
      shared.stages.wait_empty(at);  // the consumers have left the stage
      if (cute::elect_one_sync()) {
        uint64_t* full = shared.stages.expect_tma(at, (kTokens - rows) * kBlock);
        if (k == (k_blocks - kClaimLead) * kBlock) shared.ending[0].expect_bytes(0);
        cute::SM90_TMA_LOAD_3D::copy(&b, full, uint64_t(b_hint), shared.b.box(at.stage), k, tile.column, tile.group);
        if (rows == kTokens) {
          cute::SM90_TMA_LOAD_3D::copy(&a, full, kNormal, shared.a.box(at.stage), k, tile.row, matrix_of<kMasked>(tile));
        } else {
          CUTE_NO_UNROLL
          for (int row = 0; row < rows; row += kPartRows) {
            cute::SM90_TMA_LOAD_3D::copy(&a_part, full, kNormal, shared.a.box(at.stage, row), k, tile.row + row, matrix_of<kMasked>(tile));
          }
        }
      }
      k += kBlock;
      at.advance();
    });
  });
}

// One warp runs this.
template <bool kMasked, class Storage>
CUTE_DEVICE void load_group_scales(Storage& shared, int k_blocks, int n, Strided<const float, 3> a_scale, Strided<const float, 3> b_scale) {
  typename decltype(shared.stages)::Cursor at;
  follow_tiles<GroupTile>(shared, [&](const GroupTile& note) {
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
