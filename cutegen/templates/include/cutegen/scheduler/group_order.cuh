// The tile scheduler of the grouped GEMM, driven by counts on the device. It is plain C++ over a `Warp`, so tests run
// it on the host.
//
// Each kind of grouping lists its groups in windows of up to 32, one per lane. Invalid counts are clamped.
#pragma once

#include "cutegen/scheduler/ranges.cuh"

namespace cutegen {

// Some rows of one group, to be multiplied by the weights from `column` on.
struct alignas(16) GroupTile {
  int group;  // -1 after the last tile
  int row, rows;
  int column;

  CUTEGEN_ANYWHERE bool is_end() const { return group < 0; }
};

struct PlacedTile : GroupTile {
  int sharers;  // the number of CTAs in the cluster that use these weights
};

struct Window {
  int first, size;
  unsigned starts;  // the lanes that have a group
};

// Groups given by row offsets or, with masked grouping, by the number of valid rows in each group's own matrix.
struct CountedGroups {
  Sequences rows;
  int count;

  CUTEGEN_ANYWHERE int places() const { return count; }

  template <class Warp>
  CUTEGEN_ANYWHERE Window window(int first) const {
    return {first, clamped(count - first, 0, 32), ~0u};
  }

  template <class Warp>
  CUTEGEN_ANYWHERE GroupTile group(Window window, int lane) const {
    const Span own = lane < window.size ? rows.of(window.first + lane) : Span{0, 0};
    return {window.first + lane, own.begin, own.size(), 0};
  }

  template <class Warp>
  CUTEGEN_ANYWHERE int used_rows(const GroupTile& group) const {
    return group.rows;
  }
};

// DeepGEMM's prefix-sum grouping: `rows.bounds` has each group's end, and the next group starts on the following
// multiple of 128 rows.
struct PrefixSumGroups : CountedGroups {
  static constexpr int kAlignment = 128;

  CUTEGEN_ANYWHERE int end_of(int group) const { return clamped(rows.bounds[group * rows.stride], 0, rows.rows); }

  template <class Warp>
  CUTEGEN_ANYWHERE GroupTile group(Window window, int lane) const {
    const int index = window.first + lane;
    if (lane >= window.size) return {index, 0, 0, 0};
    const int begin = index ? (end_of(index - 1) + kAlignment - 1) & -kAlignment : 0;
    return {index, begin, clamped(end_of(index) - begin, 0, rows.rows), 0};
  }
};

// Contiguous grouping, as in DeepGEMM: each row names its group, and a block of 128 rows has one group followed by any
// padding. Consecutive blocks with the same index count as one group.
struct IndexedGroups {
  static constexpr int kBlockRows = 128;
  const int* indices;
  long long stride;
  int rows, count;

  CUTEGEN_ANYWHERE int places() const { return unsigned(rows + kBlockRows - 1) / kBlockRows; }
  CUTEGEN_ANYWHERE int index_of(int row) const { return indices[row * stride]; }

  // Returns the window that starts at `first`. A last group that may continue past it is left to the next window.
  template <class Warp>
  CUTEGEN_ANYWHERE Window window(int first) const {
    const int size = clamped(places() - first, 0, 32);
    const unsigned starts = Warp::ballot([&](int lane) {
      const int row = (first + lane) * kBlockRows;
      return lane == 0 || (lane < size && index_of(row) != index_of(row - kBlockRows));
    });
    const int last = Warp::most([&](int lane) { return (starts >> lane & 1) * lane; });
    return {first, last && first + size < places() ? last : size, starts};
  }

  template <class Warp>
  CUTEGEN_ANYWHERE GroupTile group(Window window, int lane) const {
    if (lane >= window.size || !(window.starts >> lane & 1)) return {};
    const unsigned later = window.starts >> lane >> 1;
    const int blocks = later ? Warp::count(later ^ (later - 1)) : window.size - lane;
    const int row = (window.first + lane) * kBlockRows, index = index_of(row);
    return {index, row, unsigned(index) < unsigned(count) ? clamped(rows - row, 0, blocks * kBlockRows) : 0, 0};
  }

  // Returns the number of rows up to the last that is not padding.
  template <class Warp>
  CUTEGEN_ANYWHERE int used_rows(const GroupTile& group) const {
    return Warp::most([&](int lane) {
      int used = 1;
      for (int i = 0, row = (group.rows - 1) / kBlockRows * kBlockRows + lane; i < kBlockRows / 32; ++i, row += 32) {
        if (row < group.rows && index_of(group.row + row) >= 0) used = row + 1;
      }
      return used;
    });
  }
};

// Orders the tiles group by group, each group in the dense kernel's raster order.
//
// With `ctas` = 2, tiles 2 i and 2 i + 1 belong to one cluster and take about the same time. One lies above the other
// and they share their weights, except in a group's odd last tile row, where they lie side by side. That needs an even
// number of tile columns and an even `group_m`.
template <class Warp, int kTileM, int kTileN, class Groups>
struct GroupOrder {
  static constexpr int kGrain = 16;  // a tile's height is a multiple of this
  const Groups& groups;
  int n, group_m, ctas = 1;
  int first = 0;   // where the current window starts
  int before = 0;  // the tile rows before that window

  CUTEGEN_ANYWHERE static int tiles_down(int rows) { return unsigned(rows + kTileM - 1) / kTileM; }

  // Returns the tile with this index. The indices of successive calls must increase.
  CUTEGEN_ANYWHERE PlacedTile locate(unsigned index) {
    const unsigned columns = unsigned(n - 1) / kTileN + 1;
    while (first < groups.places()) {
      const Window window = groups.template window<Warp>(first);
      typename Warp::PerLane down;
      Warp::each([&](int lane) { down[lane] = tiles_down(groups.template group<Warp>(window, lane).rows); });
      const Leading passed = leading_within<Warp>(down, index / columns - before);
      if (passed.lanes < 32) {
        return part_of(groups.template group<Warp>(window, passed.lanes), index - (before + passed.sum) * columns);
      }
      first += window.size, before += passed.sum;
    }
    return {{-1, 0, 0, 0}, 1};
  }

  // Returns one of a group's tiles. A group that is two tiles tall is cut into equal halves, which then run at the same
  // pace, so the second finds the weights in L2.
  CUTEGEN_ANYWHERE PlacedTile part_of(GroupTile group, unsigned index) const {
    const int rows = groups.template used_rows<Warp>(group), down = tiles_down(group.rows);
    const int paired = ctas - 1, rank = index & paired;
    Origin origin = RasterOrder<1, kTileN>(down, ((n - 1) >> paired) + 1, group_m, 1, 0, 1).origin(index >> paired);
    const int above = (origin.m | 1) < down ? paired : 0;
    origin = {(origin.m & ~above) | (rank & above), (origin.n << paired) + (above ? origin.m & 1 : rank) * kTileN};
    const int height = down == 2 ? ((rows + 1) / 2 + kGrain - 1) & -kGrain : kTileM;
    return {{group.group, group.row + origin.m * height, clamped(rows - origin.m * height, 0, height), origin.n},
            1 + above};
  }
};

}  // namespace cutegen
