// What feeds a grouped GEMM's consumers: a scheduler that claims tiles, and the loaders that follow it.
#pragma once

#include "cutegen/blockwise.cuh"
#include "cutegen/group_order.cuh"
#include "cutegen/work_ring.cuh"

namespace cutegen {

// The next tile is claimed when only so many blocks of this one remain to be requested. Tiles that share their
// weights then start at about the same time, however long the ones before them were.
constexpr int kClaimLead = 8;

// One warp of each CTA runs this. The cluster's first claims its tiles and sends them to the other.
template <class Storage, class Order>
CUTE_DEVICE void schedule_groups(Storage& shared, Order order, TileCounter counter, int k_blocks) {
  // The first CTA is at most its notes and its stages ahead of the other, so no letter replaces an unread one.
  constexpr int kLetters = sizeof(shared.delivered) / sizeof(shared.delivered[0]);
  static_assert(kLetters > decltype(shared.tiles)::kStages + decltype(shared.stages)::kStages);
  const int shift = order.ctas - 1, rank = blockIdx.x & shift;
  CUTE_NO_UNROLL
  for (unsigned number = 0;; ++number) {
    const auto at = place_in(shared.tiles, number);
    shared.tiles.wait_empty(at);  // every role has finished the tile that stood here
    float* letter = shared.letters.box(number % kLetters);
    auto& delivered = shared.delivered[number % kLetters];
    GroupTile tile;
    if (rank == 0) {
      if (number && k_blocks > kClaimLead) shared.ending[0].wait((number - 1) % 2, "ending");
      tile = order.locate(number ? uniform(counter.claim(gridDim.x >> shift)) : blockIdx.x >> shift);
      if (shift && lane_index() == 0) send_to_cta(1, letter, &delivered.word, reinterpret_cast<const float4&>(tile));
    } else {
      if (lane_index() == 0) delivered.expect_bytes(sizeof(tile));
      delivered.wait(number / kLetters % 2, "delivered");
      tile = *reinterpret_cast<const GroupTile*>(letter);
    }
    if (lane_index() == 0) work_at<GroupTile>(shared, at.stage) = order.share_of(tile, rank);
    shared.tiles.arrive(at);
    if (tile.is_end()) break;
  }
  if (rank == 0) counter.retire(gridDim.x >> shift);
}

CUTE_DEVICE GroupTile uniform(const GroupTile& tile) {
  return {uniform(tile.group), uniform(tile.row), uniform(tile.rows), uniform(tile.column)};
}

// The matrix of A, its scales and the output that holds a tile. Only the masked layout has more than one.
template <bool kMasked>
CUTE_DEVICE int matrix_of(const GroupTile& tile) { return kMasked ? tile.group : 0; }

// One warp runs this. A tile that is not full takes its rows in small boxes, and the stage's other rows keep
// stale data. Like the rows of a box that are another group's, that only meets results that are never stored.
template <bool kMasked, int kPartRows, class Storage>
CUTE_DEVICE void load_group_tiles(Storage& shared, int k_blocks, const cute::TmaDescriptor& a, const cute::TmaDescriptor& a_part,
                                  const cute::TmaDescriptor& b, L2Hint b_hint) {
  constexpr int kTokens = decltype(shared.a)::kRows;
  constexpr auto kNormal = uint64_t(L2Hint::EVICT_NORMAL);
  const int ctas = cute::cluster_shape().x;
  typename decltype(shared.stages)::Cursor at;
  follow_tiles<GroupTile>(shared, [&](const GroupTile& note) {
    const GroupTile tile = uniform(note);
    const int rows = (tile.rows + kPartRows - 1) & -kPartRows;
    int k = 0;
    at.begin_run();
    at.repeat(k_blocks, [&] {
      shared.stages.wait_empty(at);  // every consumer that this load writes to has left the stage
      if (cute::elect_one_sync()) {
        uint64_t* full = shared.stages.expect_tma(at, (kTokens - rows) * kBlock);
        if (k == (k_blocks - kClaimLead) * kBlock) shared.ending[0].expect_bytes(0);
        if (ctas == 1) {
          cute::SM90_TMA_LOAD_3D::copy(&b, full, uint64_t(b_hint), shared.b.box(at.stage), k, tile.column, tile.group);
        } else if (cute::block_rank_in_cluster() == 0) {
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&b, full, 0b11, uint64_t(b_hint), shared.b.box(at.stage), k, tile.column, tile.group);
        }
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
  shared.stages.drain(at, ctas);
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
