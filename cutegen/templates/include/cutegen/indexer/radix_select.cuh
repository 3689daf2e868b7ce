// Exact radix select over a CTA, and the ordered output of what it selects.
#pragma once

#include "cutegen/indexer/row_filter.cuh"

namespace cutegen {

// Maps a float to a rank: an unsigned integer in the same order. Both zeros have one rank, and NaN has that of -inf.
CUTE_DEVICE uint32_t rank_of(float value) {
  const int bits = __float_as_int(__fadd_rn(fmaxf(value, minus_infinity()), 0.0f));
  return bits ^ (bits >> 31 | 0x80000000);
}

CUTE_DEVICE float value_of(uint32_t rank) { return __uint_as_float(rank >> 31 ? rank ^ 0x80000000 : ~rank); }

// Selects every rank above `rank`, and the first `ties` that equal it.
struct Threshold {
  uint32_t rank;
  int ties;
};

// Up to kThreads x kGroups x 4 ranks in registers. Each thread has a contiguous run, in groups of four. The padding is
// -inf and comes last, so it loses every tie and is never selected.
template <int kThreads, int kGroupCount>
struct HeldRanks {
  static constexpr int kGroups = kGroupCount;

  uint32_t ranks[kGroups][4] = {};  // if undefined, unused groups would occupy registers through the whole kernel
  int groups, first;                // the groups in use, and the index of the thread's first rank

  CUTE_DEVICE explicit HeldRanks(int count)
      : groups(unsigned(count + 4 * kThreads - 1) / (4 * kThreads)), first(fresh_thread() * 4 * groups) {}

  CUTE_DEVICE void set(const float (&values)[kGroups][4]) {
    each([&](uint32_t& rank, int g, int i) { rank = rank_of(values[g][i]); });
  }

  CUTE_DEVICE void load(const float* row, int count) {
    float values[kGroups][4];
    load_groups(values, row + first, groups, count - first, first + 4 * groups <= count, [](int g) { return 4 * g; });
    set(values);
  }

  // Calls `visit(rank, group, place in the group)` for the groups in use.
  template <class Visit>
  CUTE_DEVICE void each(Visit visit) {
    CUTE_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      if (g > 0 && g >= groups) break;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) visit(ranks[g][i], g, i);
    }
  }
};

template <int kThreads>
struct RadixSelect {
  static constexpr int kDigitBits = 11;
  static constexpr uint32_t kBins = 1 << kDigitBits;
  static_assert(kBins == 4 * kThreads, "each thread scans four bins");

  int* histogram;  // kBins words of shared memory, which are zero between calls, and a word that nothing reads
  int* found;      // three words of shared memory
  BlockScan<kThreads / 32> scan;

  // The caller puts a barrier between this and the first `threshold`.
  CUTE_DEVICE void clear() { own_bins() = {}; }

  // Returns the threshold that selects `wanted` ranks, which is between 1 and their number. `each_rank(visit)` must
  // visit the thread's ranks. It is called for each digit, most significant first, until a bin is taken whole.
  template <class EachRank>
  CUTE_DEVICE Threshold threshold(int wanted, EachRank each_rank) {
    uint32_t prefix = 0;
    CUTE_NO_UNROLL
    for (int shift = 2 * kDigitBits;; shift -= kDigitBits) {
      // Ranks with another prefix go to the spare word, which takes fewer instructions than a branch around the atomic.
      each_rank([&](uint32_t rank, int, int) { atomicAdd(histogram + min((rank ^ prefix) >> shift, kBins), 1); });
      __syncthreads();  // the histogram is complete
      const int4 bins = own_bins();
      clear();
      const int own = bins.x + bins.y + bins.z + bins.w, in_warp = __reduce_add_sync(~0u, own);
      wanted -= scan.over_warps(in_warp).before;
      if (0 < wanted && wanted <= in_warp) {
        int left = wanted - (warp_prefix_sum(own) - own), bin = kBins - 1 - 4 * fresh_thread(), count = bins.w;
        if (0 < left && left <= own) {
          if (left > count) left -= count, count = bins.z, --bin;
          if (left > count) left -= count, count = bins.y, --bin;
          if (left > count) left -= count, count = bins.x, --bin;
          found[0] = bin, found[1] = left, found[2] = count;
        }
      }
      __syncthreads();  // one thread has found the bin of the last wanted rank
      prefix |= uint32_t(found[0]) << shift, wanted = found[1];
      if (wanted == found[2]) return {prefix - 1, 0};
      if (shift == 0) return {prefix, wanted};
    }
  }

  // Lists the indices of the selected ranks in ascending order, and returns how many there are. It uses up the
  // threshold's ties. A barrier comes before the first write to `list` and after the last.
  template <class Held>
  CUTE_DEVICE int list_selected(uint16_t* list, Held& held, Threshold& threshold) {
    if (threshold.ties > 0) {  // raise the ties that win above the threshold
      int equal = 0;
      held.each([&](uint32_t rank, int, int) { equal += rank == threshold.rank; });
      const PrefixSum sums = scan.over_threads(equal);
      int left = threshold.ties - sums.before;
      held.each([&](uint32_t& rank, int, int) {
        if (rank == threshold.rank) rank += left-- > 0;
      });
      threshold.ties -= sums.total;
    }
    int above = 0;
    held.each([&](uint32_t rank, int, int) { above += rank > threshold.rank; });
    const PrefixSum sums = scan.over_threads(above);
    uint16_t* next = list + sums.before;
    held.each([&](uint32_t rank, int g, int i) {
      if (rank > threshold.rank) *next++ = held.first + 4 * g + i;
    });
    __syncthreads();  // the list is complete
    return sums.total;
  }

 private:
  // Thread 0 has the highest bins, so that a prefix sum counts the ranks above.
  CUTE_DEVICE int4& own_bins() { return reinterpret_cast<int4*>(histogram)[kThreads - 1 - fresh_thread()]; }
};

}  // namespace cutegen
