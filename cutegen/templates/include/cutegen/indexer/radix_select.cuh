// Exact selection over a CTA, by histograms, and the ordered output of what it selects.
#pragma once

#include "cutegen/indexer/row_filter.cuh"

namespace cutegen {

// Maps a float to a rank: an unsigned integer in the same order. Both zeros have one rank, and NaN has that of -inf.
CUTE_DEVICE uint32_t rank_of(float value) {
  const int bits = __float_as_int(__fadd_rn(fmaxf(value, minus_infinity()), 0.0f));
  return bits ^ (bits >> 31 | 0x80000000);
}

CUTE_DEVICE float value_of(uint32_t rank) { return __uint_as_float(rank >> 31 ? rank ^ 0x80000000 : ~rank); }

// Selects every logit above `value`, and the first `ties` that equal it. With kAllTies, none needs counting.
struct Threshold {
  static constexpr int kAllTies = 1 << 30;

  float value;
  int ties;
};

struct Range {
  float low, high;
};

// Up to kThreads x kGroups x 4 logits in registers. Each thread has a contiguous run, in groups of four. The padding is
// -inf and comes last, so it loses every tie and is never selected.
template <int kThreads, int kGroups>
struct HeldLogits {
  float values[kGroups][4];
  int groups, first;  // the groups in use, and the index of the thread's first logit

  // Loads `count` logits into room for `room`. A NaN becomes -inf.
  CUTE_DEVICE HeldLogits(const float* row, int count, int room)
      : groups(unsigned(room + 4 * kThreads - 1) / (4 * kThreads)), first(fresh_thread() * 4 * groups) {
    load_groups(values, row + first, groups, count - first, first + 4 * groups <= count, [](int g) { return 4 * g; });
    each([](float& value, int) { value = fmaxf(value, minus_infinity()); });
  }

  // Calls `visit(logit, place in the thread's run)` for the groups in use.
  template <class Visit>
  CUTE_DEVICE void each(Visit visit) {
    CUTE_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      if (g > 0 && g >= groups) break;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) visit(values[g][i], 4 * g + i);
    }
  }
};

template <int kThreads>
struct RadixSelect {
  static constexpr int kDigitBits = 11;
  static constexpr uint32_t kBins = 1 << kDigitBits;
  static_assert(kBins == 4 * kThreads, "each thread scans four bins");
  static constexpr int kMostMembers = 128;

  int* histogram;  // kBins words of shared memory, which are zero between calls, and a word that nothing reads
  int* found;      // eight words of shared memory
  float* members;  // kMostMembers words of shared memory
  BlockScan<kThreads / 32> scan;

  // The caller puts a barrier between this and the first selection.
  CUTE_DEVICE void clear() { own_bins() = {}; }

  // Returns the threshold that selects `wanted` logits, which is between 1 and their number. `each_logit(visit)` must
  // visit the thread's logits. It is called for each digit of their ranks, most significant first.
  template <class EachLogit>
  CUTE_DEVICE Threshold by_digits(int wanted, EachLogit each_logit) {
    uint32_t prefix = 0;
    CUTE_NO_UNROLL
    for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
      // Ranks with another prefix go to the spare word, which takes fewer instructions than a branch around the atomic.
      each_logit([&](float value, int) { atomicAdd(histogram + min((rank_of(value) ^ prefix) >> shift, kBins), 1); });
      const Bin bin = find_bin(wanted);
      prefix |= uint32_t(bin.index) << shift, wanted = bin.wanted;
      // The ranks just below that of -inf are NaNs, which fmaxf drops.
      if (wanted == bin.count) return {fmaxf(value_of(prefix), minus_infinity()), Threshold::kAllTies};
    }
    return {value_of(prefix), wanted};
  }

  // Returns the range of some logits of each thread, apart from -inf.
  template <int kCount>
  CUTE_DEVICE Range range_of(const float (&values)[kCount]) {
    float low = -minus_infinity(), high = minus_infinity();
    CUTE_UNROLL
    for (const float value : values)
      high = fmaxf(high, value), low = value > minus_infinity() ? fminf(low, value) : low;
    const uint2 ranks = scan.greatest({rank_of(high), ~rank_of(low)});
    return {value_of(~ranks.y), value_of(ranks.x)};
  }

  // Returns the same threshold, usually from one histogram, whose bins divide the logits' range evenly. The members of
  // the threshold's bin are then compared with each other, unless there are too many.
  template <class Held>
  CUTE_DEVICE Threshold by_range(int wanted, Held& held) {
    const Range range = range_of(held.values[0]);
    const float scale = fmaxf(__fdividef(1, range.high - range.low), 0), offset = -range.low * scale;
    const auto bin_of = [&](float value) {  // it never falls as the value rises, whatever the range is
      return __float_as_uint(fmaf(__saturatef(fmaf(value, scale, offset)), kBins - 1, 0x1p23f)) -
             __float_as_uint(0x1p23f);
    };
    held.each([&](float value, int) { atomicAdd(histogram + bin_of(value), 1); });
    const Bin bin = find_bin(wanted);
    if (bin.count > kMostMembers) return by_digits(wanted, [&](auto visit) { held.each(visit); });
    // Most threads have no member, and few have two.
    float member = 0;
    int own_members = 0;
    held.each([&](float value, int) {
      if (bin_of(value) == bin.index) member = value, ++own_members;
    });
    if (own_members > 0) {
      float* next = members + atomicAdd(found + kListed, own_members);
      *next = member;
      if (own_members > 1) {
        held.each([&](float value, int) {
          if (bin_of(value) == bin.index) *next++ = value;
        });
      }
    }
    __syncthreads();  // the members are listed
    CUTE_NO_UNROLL
    for (int index = uniform(fresh_thread() / 32); index < bin.count; index += kThreads / 32) {
      const float own = members[index];
      int above = 0, equal = 0, earlier = 0;
      CUTE_NO_UNROLL
      for (int first = 0; first < bin.count; first += 32) {
        const int other = first + fresh_lane();
        const float value = other < bin.count ? members[other] : __int_as_float(0x7fffffff);
        above += __popc(__ballot_sync(~0u, value > own));
        equal += __popc(__ballot_sync(~0u, value == own));
        earlier += __popc(__ballot_sync(~0u, value == own && other < index));
      }
      if (above + earlier + 1 == bin.wanted && fresh_lane() == 0) {
        found[kValue] = __float_as_int(own), found[kTies] = earlier + 1 == equal ? Threshold::kAllTies : earlier + 1;
      }
    }
    __syncthreads();  // one warp has found the last wanted member
    return {__int_as_float(found[kValue]), found[kTies]};
  }

  // Lists the indices of the selected logits in ascending order, and returns how many there are. It uses up the
  // threshold's ties. A barrier comes before the first write to `list` and after the last.
  template <class Held>
  CUTE_DEVICE int list_selected(uint16_t* list, Held& held, Threshold& threshold) {
    uint32_t chosen = 0;
    held.each([&](float value, int place) {
      if (value >= threshold.value) chosen |= 1 << place;
    });
    if (threshold.ties != Threshold::kAllTies) {
      int equal = 0;
      held.each([&](float value, int) { equal += value == threshold.value; });
      const PrefixSum sums = scan.over_threads(equal);
      int left = threshold.ties - sums.before;
      held.each([&](float value, int place) {
        if (value == threshold.value && left-- <= 0) chosen ^= 1 << place;
      });
      threshold.ties -= sums.total;
    }
    const PrefixSum sums = scan.over_threads(__popc(chosen));
    uint16_t* next = list + sums.before;
    held.each([&](float, int place) {
      if (chosen & 1 << place) *next++ = held.first + place;
    });
    __syncthreads();  // the list is complete
    return sums.total;
  }

 private:
  enum Found { kIndex, kWanted, kCount, kListed, kValue, kTies };

  struct Bin {
    int index, wanted, count;  // `wanted` counts the logits to take from this bin
  };

  // Returns the bin of the last wanted logit, and clears the histogram.
  CUTE_DEVICE Bin find_bin(int wanted) {
    __syncthreads();  // the histogram is complete
    const int4 bins = own_bins();
    clear();
    const int own = bins.x + bins.y + bins.z + bins.w;
    int left = wanted - scan.over_threads(own).before, bin = kBins - 1 - 4 * fresh_thread(), count = bins.w;
    if (0 < left && left <= own) {
      if (left > count) left -= count, count = bins.z, --bin;
      if (left > count) left -= count, count = bins.y, --bin;
      if (left > count) left -= count, count = bins.x, --bin;
      found[kIndex] = bin, found[kWanted] = left, found[kCount] = count, found[kListed] = 0;
    }
    __syncthreads();  // one thread has found the bin
    return {found[kIndex], found[kWanted], found[kCount]};
  }

  // Thread 0 has the highest bins, so that a prefix sum counts the ranks above.
  CUTE_DEVICE int4& own_bins() { return reinterpret_cast<int4*>(histogram)[kThreads - 1 - fresh_thread()]; }
};

}  // namespace cutegen
