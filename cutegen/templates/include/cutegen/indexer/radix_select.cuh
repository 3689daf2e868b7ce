// Exact radix select over a CTA, and the ordered output of what it selects.
#pragma once

#include "cutegen/sync/block_scan.cuh"

namespace cutegen {

// Maps a float to a rank: an unsigned integer in the same order. Both zeros have one rank, and NaN has that of -inf. No
// float has rank 0, so 0 can pad.
CUTE_DEVICE uint32_t rank_of(float value) {
  const int bits = __float_as_int(__fadd_rn(fmaxf(value, __int_as_float(0xff800000)), 0.0f));
  return bits ^ (bits >> 31 | 0x80000000);
}

CUTE_DEVICE float value_of(uint32_t rank) { return __uint_as_float(rank >> 31 ? rank ^ 0x80000000 : ~rank); }

// Selects every rank above `rank`, and the first `ties` that equal it.
struct Threshold {
  uint32_t rank;
  int ties;
};

// Up to kThreads x kRounds ranks in registers. Each warp has a contiguous run, of which a round is 32 adjacent ranks.
template <int kThreads, int kRounds>
struct HeldRanks {
  uint32_t ranks[kRounds];
  int rounds, first;  // the rounds in use, and the index of the thread's first rank

  template <class ValueAt>
  CUTE_DEVICE HeldRanks(int count, ValueAt value_at)
      : rounds(unsigned(count + kThreads - 1) / kThreads), first(threadIdx.x / 32 * 32 * rounds + lane_index()) {
    const int reach = min(count - first, 32 * rounds);
    float values[kRounds];
    CUTE_UNROLL
    for (int i = 0; i < kRounds; ++i) values[i] = 32 * i < reach ? value_at(first + 32 * i) : 0.0f;
    CUTE_UNROLL
    for (int i = 0; i < kRounds; ++i) ranks[i] = 32 * i < reach ? rank_of(values[i]) : 0;
  }

  // Calls `visit(rank, index)` in every lane, for each round in use and at most one round of padding.
  template <class Visit>
  CUTE_DEVICE void each(Visit visit) const {
    CUTE_UNROLL
    for (int i = 0; i < kRounds; i += 2) {
      if (i >= rounds) break;
      visit(ranks[i], first + 32 * i);
      visit(ranks[i + 1], first + 32 * i + 32);
    }
  }
};

// How many ranks above the threshold, and equal to it, came before.
struct Taken {
  int above = 0, equal = 0;
};

template <int kThreads>
struct RadixSelect {
  static constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
  static_assert(kBins == 4 * kThreads, "each thread scans four bins");

  int* histogram;  // kBins words of shared memory, which are zero between calls
  int* found;      // three words of shared memory
  BlockScan<kThreads / 32> scan;

  // The caller puts a barrier between this and the first `threshold`.
  CUTE_DEVICE void clear() { own_bins() = {}; }

  // Returns the threshold that selects `wanted` ranks, which is between 1 and their number. `each_rank(visit)` must
  // visit the thread's ranks. It is called for each digit, most significant first, until a bin is taken whole.
  template <class EachRank>
  CUTE_DEVICE Threshold threshold(int wanted, EachRank each_rank) {
    uint32_t prefix = 0, mask = 0;
    CUTE_NO_UNROLL
    for (int shift = 32 - kDigitBits;; shift = max(shift - kDigitBits, 0)) {
      each_rank([&](uint32_t rank, int) {
        if ((rank & mask) == prefix) atomicAdd(histogram + (rank >> shift) % kBins, 1);
      });
      __syncthreads();  // the histogram is complete
      const int4 bins = own_bins();
      clear();
      const int counts[] = {bins.w, bins.z, bins.y, bins.x};
      int above = scan(bins.x + bins.y + bins.z + bins.w).before;
      CUTE_UNROLL
      for (int i = 0; i < 4; above += counts[i++]) {
        if (above < wanted && wanted <= above + counts[i]) {
          found[0] = kBins - 1 - 4 * threadIdx.x - i, found[1] = wanted - above, found[2] = counts[i];
        }
      }
      __syncthreads();  // one thread has found the bin of the last wanted rank
      prefix |= uint32_t(found[0]) << shift, mask = ~0u << shift, wanted = found[1];
      if (wanted == found[2]) return {prefix - 1, 0};
      if (shift == 0) return {prefix, wanted};
    }
  }

  // Calls `write(place, index)` for each selected rank. Places ascend with the indices, and continue from `taken`.
  template <class Held, class Write>
  CUTE_DEVICE void emit(const Held& held, Threshold threshold, Taken& taken, Write write) {
    int counts = 0;  // the equal ranks are in the upper half
    held.each([&](uint32_t rank, int) { counts += rank > threshold.rank ? 1 : rank == threshold.rank ? 1 << 16 : 0; });
    const PrefixSum sums = scan(counts);
    const int before_warp = uniform(sums.before);
    const uint32_t lower_lanes = (1u << lane_index()) - 1;
    int equal = taken.equal + (before_warp >> 16);
    int place = taken.above + (before_warp & 0xffff) + min(equal, threshold.ties);
    held.each([&](uint32_t rank, int index) {
      bool take = rank > threshold.rank;
      if (threshold.ties) {
        const uint32_t tied = __ballot_sync(~0u, rank == threshold.rank);
        take |= rank == threshold.rank && equal + __popc(tied & lower_lanes) < threshold.ties;
        equal += __popc(tied);
      }
      const uint32_t takers = __ballot_sync(~0u, take);
      if (take) write(place + __popc(takers & lower_lanes), index);
      place += __popc(takers);
    });
    taken.above += sums.total & 0xffff, taken.equal += sums.total >> 16;
  }

 private:
  // Thread 0 has the highest bins, so that a prefix sum counts the ranks above.
  CUTE_DEVICE int4& own_bins() { return reinterpret_cast<int4*>(histogram)[kThreads - 1 - threadIdx.x]; }
};

}  // namespace cutegen
