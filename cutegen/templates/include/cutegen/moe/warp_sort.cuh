// Groups a few token-expert assignments by expert within one warp, which saves the launch that sorts them.
#pragma once

#include "cutegen/arch/warp.cuh"

namespace cutegen {

// Lists blocks of at most kBlockRows assignments that share an expert. A whole warp calls each method, and the three
// tables are in shared memory.
template <int kMostRows, int kBlockRows>
struct WarpSort {
  // A key is `expert * kKeysPerExpert + the number of that expert's earlier assignments`, so a block's keys are
  // consecutive, and far from those of other experts.
  static constexpr int kKeysPerExpert = 512;
  static_assert(kMostRows <= 256 && kMostRows + kBlockRows <= kKeysPerExpert);

  int* keys;         // [kMostRows], negative for an assignment with no local expert
  uint8_t* leaders;  // [kMostRows]: each block's first assignment
  uint8_t* counts;   // [experts]
  int rows;

  // Fills the tables, and returns the number of blocks.
  template <class Choices>
  CUTE_DEVICE int build(const Choices& choices) const {
    const int lane = lane_index();
    const unsigned lower_lanes = (1u << lane) - 1;
    int experts[kMostRows / 32];
    CUTE_UNROLL
    for (int i = 0; i < kMostRows / 32; ++i) experts[i] = choices.expert(min(32 * i + lane, rows - 1));
    CUTE_UNROLL
    for (int i = 0; i < kMostRows / 32; ++i) {
      if (experts[i] >= 0) counts[experts[i]] = 0;
      keys[32 * i + lane] = 32 * i + lane < rows ? experts[i] : -1;
    }
    int blocks = 0;
    CUTE_NO_UNROLL
    for (int row = lane; row - lane < rows; row += 32) {
      __syncwarp();  // the counts include all earlier assignments
      const int expert = keys[row];
      const unsigned alike = __match_any_sync(~0u, expert);
      const int rank = expert < 0 ? 0 : counts[expert] + __popc(alike & lower_lanes);
      const bool leads = expert >= 0 && rank % kBlockRows == 0;
      const unsigned leading = __ballot_sync(~0u, leads);
      __syncwarp();  // every lane has read its expert's count
      if (expert >= 0 && alike >> lane == 1) counts[expert] = rank + 1;
      if (leads) leaders[blocks + __popc(leading & lower_lanes)] = row;
      keys[row] = expert * kKeysPerExpert + rank;
      blocks += __popc(leading);
    }
    __syncwarp();
    return blocks;
  }

  CUTE_DEVICE int expert(int block) const { return keys[leaders[block]] / kKeysPerExpert; }

  // Calls `visit(index in the block, assignment)` on one lane for each of the block's assignments.
  template <class Visit>
  CUTE_DEVICE void for_each(int block, Visit visit) const {
    const int first_key = keys[leaders[block]];
    CUTE_NO_UNROLL
    for (int row = lane_index(); row < rows; row += 32) {
      if (const unsigned index = keys[row] - first_key; index < kBlockRows) visit(index, row);
    }
    __syncwarp();
  }
};

}  // namespace cutegen
