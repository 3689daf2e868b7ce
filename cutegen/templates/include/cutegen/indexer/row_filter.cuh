// Reading a row of logits, and listing those above a floor.
#pragma once

#include "cutegen/arch/cp_async.cuh"
#include "cutegen/arch/fast_math.cuh"
#include "cutegen/arch/tensors.cuh"
#include "cutegen/sync/block_scan.cuh"
#include "cutegen/sync/team.cuh"

namespace cutegen {

// Reads groups of four adjacent logits. Group g starts at `offset_of(g)`, which is a multiple of 4. The groups from
// `groups` on, and the offsets from `reach` on, give -inf. With `inside`, the groups in use all end within `reach`.
template <int kGroups, class OffsetOf>
CUTE_DEVICE void load_groups(float (&values)[kGroups][4], const float* row, int groups, int reach, bool inside,
                             OffsetOf offset_of) {
  if (inside && reinterpret_cast<uint64_t>(row) % 16 == 0) {
    CUTE_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      float4 four = {minus_infinity(), minus_infinity(), minus_infinity(), minus_infinity()};
      if (g < groups) four = *reinterpret_cast<const float4*>(row + offset_of(g));
      values[g][0] = four.x, values[g][1] = four.y, values[g][2] = four.z, values[g][3] = four.w;
    }
  } else {
    CUTE_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const int offset = offset_of(g), left = g < groups ? reach - offset : 0;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) values[g][i] = i < left ? row[offset + i] : minus_infinity();
    }
  }
}

// The logits at or above a floor, in the order of their positions. Above kCapacity the list is incomplete.
template <int kThreads, int kCapacity>
struct Candidates {
  static constexpr int kGroups = 4, kWarpKeys = 32 * 4 * kGroups, kPassKeys = kThreads / 32 * kWarpKeys;
  static constexpr int kSavedWords = 2 * kCapacity + 4;

  float* values;  // shared memory: the values, and then their positions
  int count = 0;

  CUTE_DEVICE int* positions() const { return reinterpret_cast<int*>(values + kCapacity); }

  // Appends the logits from `begin` to `end` that reach `find_floor()`, which runs while the first are loading.
  template <class FindFloor>
  CUTE_DEVICE void filter(BlockScan<kThreads / 32>& scan, const float* row, int begin, int end, FindFloor find_floor) {
    const int own = uniform(fresh_thread() / 32) * kWarpKeys + 4 * fresh_lane();
    const auto load = [&](float (&logits)[kGroups][4], int first) {
      load_groups(logits, row + first + own, kGroups, end - first - own, first + kPassKeys <= end,
                  [](int g) { return 128 * g; });
    };
    float next[kGroups][4];
    load(next, begin);
    const float floor = find_floor();
    CUTE_NO_UNROLL
    for (int first = begin; first < end && count <= kCapacity; first += kPassKeys) {
      float logits[kGroups][4];
      CUTE_UNROLL
      for (int i = 0; i < 4 * kGroups; ++i) logits[i / 4][i % 4] = next[i / 4][i % 4];
      if (first + kPassKeys < end) load(next, first + kPassKeys);
      append(scan, logits, first + own, floor);
    }
    __syncthreads();  // the list is complete
  }

  // Copies the list to kSavedWords words of global memory.
  CUTE_DEVICE void save(int* saved) const {
    const int4* own = reinterpret_cast<const int4*>(values);
    CUTE_NO_UNROLL
    for (int i = fresh_thread(); 4 * i < min(count, kCapacity); i += kThreads) {
      reinterpret_cast<int4*>(saved)[i] = own[i];
      reinterpret_cast<int4*>(saved)[kCapacity / 4 + i] = own[kCapacity / 4 + i];
    }
    if (fresh_thread() == 0) saved[2 * kCapacity] = count;
  }

  // Replaces the list with up to 32 saved ones, which lie back to back.
  CUTE_DEVICE void join(const int* saved, int lists) {
    const int own = fresh_lane() < lists ? saved[fresh_lane() * kSavedWords + 2 * kCapacity] : 0;
    count = __reduce_add_sync(~0u, own);
    if (count > kCapacity) return;
    uint32_t target = cute::cast_smem_ptr_to_uint(values);
    CUTE_NO_UNROLL
    for (int list = 0; list < lists; ++list, saved += kSavedWords) {
      const int size = __shfl_sync(~0u, own, list);
      CUTE_NO_UNROLL
      for (int i = fresh_thread(); i < size; i += kThreads) {
        CpAsync<4, false>::copy(target + 4 * i, saved + i);
        CpAsync<4, false>::copy(target + 4 * (kCapacity + i), saved + kCapacity + i);
      }
      target += 4 * size;
    }
    cp_async_drain();
    __syncthreads();  // the list is complete
  }

 private:
  // One prefix sum serves all four groups, whose counts are the bytes of a word.
  CUTE_DEVICE void append(BlockScan<kThreads / 32>& scan, const float (&logits)[kGroups][4], int position,
                          float floor) {
    uint32_t counts = 0;
    CUTE_UNROLL
    for (int i = 0; i < 4 * kGroups; ++i) {
      asm("{ .reg .pred p; setp.ge.f32 p, %1, %2; @p add.u32 %0, %0, %3; }"  // the compiler's form takes twice as long
          : "+r"(counts)
          : "f"(logits[i / 4][i % 4]), "f"(floor), "r"(1 << i / 4 * 8));
    }
    floor = __shfl_sync(~0u, floor, 0);  // comparing again costs less than keeping 16 predicates, as ptxas would
    const uint32_t through = warp_prefix_sum(counts), totals = __shfl_sync(~0u, through, 31);
    const PrefixSum sums = scan.over_warps(__dp4a(totals, 0x01010101u, 0u));
    const unsigned start = count + sums.before;
    count += sums.total;
    if (count > kCapacity) return;
    CUTE_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const unsigned index = __dp4a(through - counts, 1u << 8 * g, __dp4a(totals, 0x010101u >> 8 * (3 - g), start));
      uint32_t address = cute::cast_smem_ptr_to_uint(values) + 4 * index;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        asm volatile(  // the compiler would branch around each pair of stores
            "{ .reg .pred p; setp.ge.f32 p, %1, %2; @p st.shared.f32 [%0], %1; @p st.shared.s32 [%0 + %4], %3;"
            " @p add.u32 %0, %0, 4; }"
            : "+r"(address)
            : "f"(logits[g][i]), "f"(floor), "r"(position + 128 * g + i), "n"(4 * kCapacity)
            : "memory");
      }
    }
  }
};

// Returns whether this CTA is the last of `ctas` to arrive, and so sees what all of them wrote before their last
// barrier. The counter wraps back to zero.
CUTE_DEVICE bool arrives_last(int* counter, int ctas) {
  int earlier = -1;
  if (fresh_thread() == 0) earlier = count_arrival(counter, ctas);
  return __syncthreads_or(earlier == ctas - 1);
}

}  // namespace cutegen
