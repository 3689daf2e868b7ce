// MoE routing: which rows go to which expert. A routing lists blocks of rows that share an expert.
//
// All indices come from device memory and may be anything: a row or an expert that is out of range comes back as -1.
// The reads bypass L1, which only pdl_wait brings up to date.
#pragma once

#include "cutegen/arch/tensors.cuh"

namespace cutegen {

CUTE_DEVICE int within(int index, int count) { return unsigned(index) < unsigned(count) ? index : -1; }

// The router's token-expert assignments, as local experts. Output row `token * top_k + slot` is one assignment.
struct Choices {
  Strided<const int, 1> ids;
  int experts;

  CUTE_DEVICE int expert(int row) const { return within(__ldcg(ids.at(row)), experts); }
};

// Assignments under expert parallelism: `map` takes each of `all_experts` global experts to a local one.
struct MappedChoices {
  Strided<const int, 1> ids, map;
  int all_experts, experts;

  CUTE_DEVICE int expert(int row) const {
    const int global = within(__ldcg(ids.at(row)), all_experts);
    return global < 0 ? -1 : within(__ldcg(map.at(global)), experts);
  }
};

// A dense layer, which has one weight for all rows.
struct DenseRouting {
  static constexpr bool kOnDevice = false;
  int rows, block_rows;

  CUTE_DEVICE int blocks() const { return unsigned(rows - 1) / block_rows + 1; }
  CUTE_DEVICE int expert(int) const { return 0; }
  CUTE_DEVICE int target(int block, int index) const {
    return index < block_rows ? within(block * block_rows + index, rows) : -1;
  }
  CUTE_DEVICE int source(int target) const { return target; }
};

// Each assignment is its own block. For a few tokens, that saves the launch that sorts them.
template <class Choices>
struct DirectRouting {
  static constexpr bool kOnDevice = true;
  Choices choices;
  int rows, fan_out;

  CUTE_DEVICE int blocks() const { return rows; }
  CUTE_DEVICE int expert(int block) const { return choices.expert(block); }
  CUTE_DEVICE int target(int block, int index) const { return index == 0 ? block : -1; }
  CUTE_DEVICE int source(int target) const { return target / fan_out; }
};

// Assignments sorted by expert, as moe_align writes them.
struct SortedRouting {
  static constexpr bool kOnDevice = true;
  Strided<const int, 1> sorted_ids, block_experts, padded_rows;
  int most_blocks, block_rows, rows, experts, fan_out;

  CUTE_DEVICE int blocks() const { return min(max(__ldcg(padded_rows.data), 0) / block_rows, most_blocks); }
  CUTE_DEVICE int expert(int block) const { return within(__ldcg(block_experts.at(block)), experts); }
  CUTE_DEVICE int target(int block, int index) const {
    const int row =
        __ldcg(sorted_ids.at(block * block_rows + min(index, block_rows - 1)));  // a branch would delay later loads
    return index < block_rows ? within(row, rows) : -1;
  }
  CUTE_DEVICE int source(int target) const { return target / fan_out; }
};

// Sorted routing for tiles of kRows rows, which may be fewer than a block has. Each block then counts as several.
template <int kRows>
struct CutRouting {
  static constexpr bool kOnDevice = true;
  SortedRouting whole;
  unsigned cuts = (whole.block_rows + kRows - 1) / kRows;

  CUTE_DEVICE int blocks() const { return whole.blocks() * cuts; }
  CUTE_DEVICE int expert(int block) const { return whole.expert(block / cuts); }
  CUTE_DEVICE int target(int block, int index) const {
    return whole.target(block / cuts, index < kRows ? block % cuts * kRows + index : whole.block_rows);
  }
  CUTE_DEVICE int source(int target) const { return whole.source(target); }
};

}  // namespace cutegen
