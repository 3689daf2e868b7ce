// The arithmetic that grids and cost models share. Each function gives the same result as its namesake in Python.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <numeric>
#include <tuple>
#include <type_traits>

#include "cutegen/host/errors.h"

namespace cutegen::host::detail {

using Int = int64_t;

constexpr Int kInt32Max = std::numeric_limits<int32_t>::max();
constexpr Int kLargestSize = kInt32Max - 1023;  // coordinates are 32-bit and run to the end of the last tile

template <class A, class B>
constexpr std::common_type_t<A, B> min(A a, B b) {
  return b < a ? b : a;
}

template <class A, class B>
constexpr std::common_type_t<A, B> max(A a, B b) {
  return a < b ? b : a;
}

constexpr Int ceil_div(Int value, Int divisor) { return (value + divisor - 1) / divisor; }
constexpr Int round_up(Int value, Int multiple) { return ceil_div(value, multiple) * multiple; }
constexpr int bit_length(Int value) { return value ? 1 + bit_length(value >> 1) : 0; }

// Rounds a size up by at most an eighth. The ops score one size for each such bucket, so a launcher must do the same
// to split its sums where they do, and so to give their bits.
constexpr Int bucket(Int size) {
  if (size <= 16) return size;
  Int step = Int(1) << (bit_length(size - 1) - 4);
  if (step > 128) step = size <= 8192 ? 128 : step / 2;
  return round_up(size, step);
}

// Combines times that overlap imperfectly: their sum at `overlap` 1, and their maximum at infinity.
inline double together(std::initializer_list<double> times, double overlap) {
  double sum = 0;
  for (const double us : times) sum += std::pow(us, overlap);
  return std::pow(sum, 1 / overlap);
}

// Returns the SMs that clusters can fill. Each doubling past two CTAs leaves `packing` of them.
inline double usable_sms(Int sm_count, Int splits, double packing) {
  return sm_count * std::pow(packing, max(std::log2(splits) - 1, 0));
}

// One way to launch a GEMM kernel, with the cost model's time for it. A schedule sets the fields that it has.
struct Grid {
  double us = std::numeric_limits<double>::infinity();
  Int ctas = 0, cluster_ctas = 1;
  Int group_m = 0, tile_rows = 0, single_use = 0;
  Int split_tiles = 0, k_splits = 1, least_blocks = 0, workspace_floats = 0;

  // Of two that cost the same, the earlier stays.
  void keep_cheaper(const Grid& other) {
    if (other.us < us) *this = other;
  }
};

// A kernel divides by the page size by multiplying: key / size == key * inverse >> shift for any key below 2^30.
struct PageDivisor {
  Int size, shift, inverse;

  explicit PageDivisor(Int page_size)
      : size(page_size), shift(30 + bit_length(page_size - 1)), inverse(ceil_div(Int(1) << shift, page_size)) {}
};

// Returns the length of moe_align's sorted ids. As in vLLM, it is enough for any routing.
constexpr Int sorted_slots(Int assignments, Int experts, Int block_size) {
  return assignments < experts ? assignments * block_size : assignments + experts * (block_size - 1);
}

inline void require_between(const char* name, Int value, Int least, Int most) {
  require(least <= value && value <= most, name, " is ", value, "; it must be from ", least, " to ", most);
}

inline void require_multiple(const char* name, Int value, Int unit) {
  require(value % unit == 0, name, " is ", value, "; it must be a multiple of ", unit);
}

inline void require_positive(const char* name, double value) {
  require(value > 0 && std::isfinite(value), name, " is ", value, "; it must be finite and positive");
}

inline void require_page_size(Int size) {
  require(0 < size && size <= 1 << 30 && (size % 16 == 0 || 16 % size == 0), "the page size is ", size,
          "; it must be 1, 2, 4, 8 or a multiple of 16 up to 2^30");
}

inline void require_heads(Int heads, Int kv_heads, Int dim, Int widest, Int dim_v, Int widest_v) {
  require(kv_heads > 0 && heads % kv_heads == 0, "there are ", heads, " query heads and ", kv_heads,
          " KV heads; the former must be a multiple of the latter");
  require_between("the head dim", dim, 8, widest);
  require_multiple("the head dim", dim, 8);
  require_between("V's head dim", dim_v, 8, widest_v);
  require_multiple("V's head dim", dim_v, 8);
}

}  // namespace cutegen::host::detail
