// The merge of split-KV partial results, shared among the CTAs that made them.
//
// A partial result is 1 or 2 KB a row, and a long request has one from every SM. One CTA would take longer to read them
// than all took to read the keys. So each CTA waits for the others and merges a slice. The wait is bounded, because the
// others need not be resident: a CTA that gives up leaves a mark, and then the last one to leave merges every slice.
// A slice is summed in the same order whoever merges it.
#pragma once

#include "cutegen/attention/softmax.cuh"
#include "cutegen/sync/team.cuh"

namespace cutegen {

// Synchronizes a Team of kThreads threads, and returns whether the vote of any of them is true.
template <int kThreads>
CUTE_DEVICE bool any_thread(int vote) {
  __syncwarp();
  return uniform(any_at_barrier<kThreads>(Team<kThreads>::kBarrier, vote));
}

// One word that counts the CTAs that have arrived, left, and given up. It is zero between launches. One thread of each
// CTA calls the methods, in their order.
struct Rendezvous {
  static constexpr unsigned kField = 1 << 10, kLeft = kField, kGaveUp = kField * kField;
  static constexpr int kMostParts = kField - 1;

  unsigned* word;
  int parts;

  // Publishes the CTA's partial result, which a barrier has ordered before this call.
  CUTE_DEVICE void arrive() const { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(word) : "memory"); }

  // Returns whether all partial results are visible, after at most `polls` round trips to L2.
  CUTE_DEVICE bool wait(int polls) const {
    CUTE_NO_UNROLL
    for (int i = 0; i < polls; ++i) {
      unsigned seen;
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(word) : "memory");
      if (seen % kField == parts) return true;
    }
    return false;
  }

  // Returns a ticket for `close`. Its round trip can overlap the CTA's merge.
  CUTE_DEVICE unsigned leave(bool gave_up) const { return atomicAdd(word, kLeft + gave_up * kGaveUp); }

  // Resets the word if this CTA was the last to leave. Returns whether it must also merge the slices of the others.
  CUTE_DEVICE bool close(unsigned ticket, bool gave_up) const {
    if (ticket / kLeft % kField != parts - 1) return false;
    const bool inherits = gave_up || ticket >= kGaveUp;
    if (inherits) __threadfence();  // acquires the partial results, since every CTA arrived before it left
    atomicExch(word, 0);
    return inherits;
  }
};

// One row's partial result: the attention over some of its keys. Each kSlabColumns values share their statistics.
template <class Stored, int kColumns, int kSlabColumns>
struct alignas(32) LatentPartial {
  static constexpr int kVector = 16 / sizeof(Stored), kVectors = kColumns / kVector;

  struct alignas(8) Stats {
    float log_sum;  // the log-sum-exp of the scores, in base 2
    float unit;     // the factor that turns a stored value into the normalized output
  };

  Stored values[kColumns];
  Stats stats[kColumns / kSlabColumns][4];  // four copies fill a sector, so that a reader finds all of it in L2

  CUTE_DEVICE const Stats& stats_of(unsigned column) const { return stats[column / kSlabColumns][0]; }
};

// A warp's merge of tiles. A tile is some adjacent vectors of one row, one for each lane, over all parts. With many
// parts, tiles are narrow and the spare lanes divide the parts, so that every warp of every CTA has a tile.
//
// A part has room for kRows rows, and a lane has kLoads vectors in flight.
template <class Row, int kRows, int kLoads>
struct TileMerge {
  static constexpr int kVector = Row::kVector;
  static constexpr int kFewParts = 4;

  struct Merged {
    float values[kVector] = {};
    float top = kLowest, total = 0;  // as the running max and the row sum of a softmax over the parts
  };

  const int parts, vectors;  // `vectors` counts those of all rows
  const int shift;           // a tile has 2^shift vectors

  // The tiles are sized for `warps` warps.
  CUTE_DEVICE TileMerge(int parts, int rows, int warps)
      : parts(parts), vectors(rows * Row::kVectors), shift(parts <= kFewParts ? 5 : narrowest(vectors, warps)) {}

  // Merges every `stride`-th tile from `first` on. The parts lie back to back from `rows` on. `outlet_of(row)` returns
  // where a row goes, and that object's `store(column, merged, wanted)` is wanted once for each vector. Nothing is read
  // unless `is_ready()`, which is called once, as late as possible.
  template <class IsReady, class OutletOf>
  CUTE_DEVICE void run(int first, int stride, const Row* rows, IsReady is_ready, OutletOf outlet_of) const {
    parts <= kFewParts ? run<kLoads / kFewParts, kFewParts>(first, stride, rows, is_ready, outlet_of)
                       : run<1, kLoads>(first, stride, rows, is_ready, outlet_of);
  }

 private:
  using Stats = typename Row::Stats;
  using Words = Vector<uint32_t, 4>;

  CUTE_DEVICE static int narrowest(int vectors, int warps) {
    const int near = max(__clz(warps) - __clz(vectors), 1);
    return min(near + (warps << near < vectors), 5);
  }

  template <int kTiles, int kParts, class IsReady, class OutletOf>
  CUTE_DEVICE void run(int first, int stride, const Row* rows, IsReady is_ready, OutletOf outlet_of) const {
    constexpr bool kNarrow = kTiles == 1;
    const int lane = fresh_lane(), width = kNarrow ? 1 << shift : 32;
    const int ways = kNarrow ? 32 >> shift : 1, way = kNarrow ? lane >> shift : 0;
    int start = first * width;
    CUTE_NO_UNROLL
    do {
      const auto vector_of = [&](int tile) -> unsigned { return start + tile * stride * width + (lane & width - 1); };
      const auto row_of = [&](int tile) { return min(vector_of(tile), vectors - 1) / Row::kVectors; };
      const auto column_of = [&](int tile) { return vector_of(tile) % Row::kVectors * kVector; };
      const auto first_outlet = outlet_of(row_of(0));  // only a narrow tile has the registers to keep it
      if ((start == first * width && !is_ready()) || start >= vectors) return;
      Merged merged[kTiles];
      int done = 0;
      CUTE_NO_UNROLL
      do {
        const int part = done + way;
        Words words[kTiles][kParts];
        Stats stats[kTiles][kParts];
        CUTE_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          const Row* own = rows + (part * kRows + row_of(tile));
          CUTE_UNROLL
          for (int i = 0; i < kParts; ++i) {
            const Row& row = own[unsigned(i * ways * kRows)];
            stats[tile][i] = {minus_infinity(), 0}, words[tile][i] = {};
            if (i * ways < parts - part) {
              stats[tile][i] = row.stats_of(column_of(tile));
              words[tile][i] = *reinterpret_cast<const Words*>(row.values + column_of(tile));
            }
          }
        }
        CUTE_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) add(merged[tile], words[tile], stats[tile]);
        done += kParts * ways;
      } while (kNarrow && done < parts);
      if constexpr (kNarrow) add_ways(merged[0], width);
      CUTE_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto outlet = kNarrow ? first_outlet : outlet_of(row_of(tile));
        outlet.store(column_of(tile), merged[tile], way == 0 && vector_of(tile) < vectors);
      }
      start += kTiles * stride * width;
    } while (start < vectors);
  }

  CUTE_DEVICE static void raise(Merged& merged, float top) {
    const float kept = fast_exp2(merged.top - top);
    merged.top = top, merged.total *= kept;
    CUTE_UNROLL
    for (float& value : merged.values) value *= kept;
  }

  template <int kParts>
  CUTE_DEVICE static void add(Merged& merged, const Words (&words)[kParts], const Stats (&stats)[kParts]) {
    float top = merged.top;
    CUTE_UNROLL
    for (const Stats& each : stats) top = fmaxf(top, each.log_sum);
    raise(merged, top);
    CUTE_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const float share = fast_exp2(stats[i].log_sum - top), factor = share * stats[i].unit;
      merged.total += share;
      CUTE_UNROLL
      for (int j = 0; j < kVector; ++j) merged.values[j] = fmaf(value_of(words[i], j), factor, merged.values[j]);
    }
  }

  // Adds up the lanes that lie `width` apart.
  CUTE_DEVICE static void add_ways(Merged& merged, int width) {
    float top = merged.top;
    CUTE_NO_UNROLL
    for (int distance = width; distance < 32; distance *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
    raise(merged, top);
    CUTE_NO_UNROLL
    for (int distance = width; distance < 32; distance *= 2) {
      merged.total += __shfl_xor_sync(~0u, merged.total, distance);
      CUTE_UNROLL
      for (float& value : merged.values) value += __shfl_xor_sync(~0u, value, distance);
    }
  }

  CUTE_DEVICE static float value_of(const Words& words, int index) {
    if constexpr (kVector == 4) {
      return __uint_as_float(words.value[index]);
    } else {
      const __half2 pair = reinterpret_cast<const __half2&>(words.value[index / 2]);
      return index % 2 ? __high2float(pair) : __low2float(pair);
    }
  }
};

}  // namespace cutegen
