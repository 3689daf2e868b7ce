// A custom boolean attention mask with any strides. It is packed into bits one KV block at a time, and fully masked
// blocks are skipped.
#pragma once

#include "cutegen/attention/work.cuh"

namespace cutegen {

// Returns a word with its lowest `count` bits set.
CUTE_DEVICE uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

struct BooleanMask {
  Strided<const uint8_t, 4> bytes;  // [sequence, head, query, key]
  int queries, keys;                // whatever lies past these is masked
  int sequences, heads;
  bool new_keys_only = false;  // its keys count from the first query's position, and all earlier keys are visible
  RowCounts leftpad = {};      // otherwise its keys include the sequence's left padding

  // Packs the keys from `key` on that lie within `visible`, which starts at 0 or later.
  template <int kWords>
  CUTE_DEVICE void read(int sequence, int head, int query, int key, Span visible, uint32_t (&words)[kWords]) const {
    constexpr int kVectors = 2 * kWords + 1;  // cover the keys wherever they start
    const int begin = max(visible.begin - key, 0), end = min(min(visible.end, keys) - key, 32 * kWords);
    const uint8_t* first = bytes.at(sequence, head, query, key);
    const int skew = reinterpret_cast<uint64_t>(first) % 16;
    const uint8_t* aligned = first - skew;
    const uint8_t* last = bytes.at(sequences - 1, heads - 1, queries - 1, keys - 1);
    uint32_t packed[kWords + 1] = {};
    const bool any = query < queries && begin < end;
    if (any && bytes.stride[3] == 1 && aligned >= bytes.data && aligned + ((skew + end - 1) | 15) <= last) {
      uint4 vectors[kVectors] = {};
      CUTE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        if (16 * i < skew + end) vectors[i] = reinterpret_cast<const uint4*>(aligned)[i];
      }
      // The multiplication gathers the lowest bits of eight bytes in its highest byte.
      const auto gather = [](uint32_t low, uint32_t high) {
        return ((low & 0x01010101) | (high & 0x01010101) << 4) * 0x01020408 >> 24;
      };
      CUTE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        packed[i / 2] |= (gather(vectors[i].x, vectors[i].y) | gather(vectors[i].z, vectors[i].w) << 8) << i % 2 * 16;
      }
      CUTE_UNROLL
      for (int i = 0; i < kWords; ++i) packed[i] = __funnelshift_r(packed[i], packed[i + 1], skew);
    } else if (any) {
      CUTE_UNROLL
      for (int i = 0; i < kWords; ++i) {
#pragma unroll 4
        for (int bit = max(begin - 32 * i, 0); bit < min(end - 32 * i, 32); ++bit) {
          packed[i] |= (first[(32 * i + bit) * bytes.stride[3]] & 1u) << bit;
        }
      }
    }
    CUTE_UNROLL
    for (int i = 0; i < kWords; ++i) words[i] = packed[i] & low_bits(end - 32 * i) & ~low_bits(begin - 32 * i);
  }
};

// Packs one row's bits for the keys from `key` on. They include the causal, window and chunk bounds.
template <int kWords, class MaskBounds>
CUTE_DEVICE void pack_row(const BooleanMask& mask, const MaskBounds& mask_bounds, GqaPack pack, const Work& work,
                          int row, int key, uint32_t (&words)[kWords]) {
  const int token = pack.token_of(row),
            padding = mask.leftpad.counts ? clamped(mask.leftpad.of(work.sequence, 0), 0, mask.keys) : 0;
  const int origin = mask.new_keys_only ? work.position - work.token : -padding;  // the key in the mask's first column
  const Span visible = mask_bounds.visible(work.position + token, work.keys);
  mask.read(work.sequence, work.head + pack.head_of(row), work.token + token, key - origin,
            {max(visible.begin - origin, 0), visible.end - origin}, words);
  CUTE_UNROLL
  for (int i = 0; i < kWords * mask.new_keys_only; ++i) {
    words[i] |= low_bits(min(visible.end, origin) - key - 32 * i) & ~low_bits(visible.begin - key - 32 * i);
  }
}

// The block iterator under a custom mask, for the kernel whose warps run in lockstep. They pack a block's rows
// together, one block ahead of the current one. A stage ends with one row per warp: the keys that any of its queries
// sees.
template <int kWarps, class Bits, class MaskBounds>
struct PackedBlocks {
  static constexpr int kWords = Bits::kColumns, kTileRows = Bits::kRows - kWarps;
  Bits& bits;
  const BooleanMask& mask;
  const MaskBounds& mask_bounds;
  GqaPack pack;
  int stage = 0;  // of the current block

  // Returns the next block that is not fully masked. `leave` makes it the current block.
  CUTE_DEVICE int before(const Work& work, int block) const {
    __syncthreads();  // every warp has left the block whose bits are replaced
    while (true) {
      --block;
      uint32_t words[kWords] = {}, any = 0;
      if (threadIdx.x < work.tokens * pack.heads) {
        pack_row(mask, mask_bounds, pack, work, threadIdx.x, work.blocks.first_key + block * 32 * kWords, words);
      }
      CUTE_UNROLL
      for (int i = 0; i < kWords; ++i) {
        const uint32_t seen = __reduce_or_sync(~0u, words[i]);
        if (threadIdx.x < kTileRows) bits.box(stage ^ 1, threadIdx.x)[i] = words[i];
        if (lane_index() == 0) bits.box(stage ^ 1, kTileRows + threadIdx.x / 32)[i] = seen;
        any |= seen;
      }
      if (__syncthreads_or(any) || block == 0) return block;
    }
  }

  CUTE_DEVICE void leave() { stage ^= 1; }

  CUTE_DEVICE const uint32_t* row(int index) const { return bits.box(stage, index); }

  // Returns whether any query sees this key of the current block.
  CUTE_DEVICE bool seen(int key) const {
    uint32_t word = 0;
    CUTE_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) word |= bits.box(stage, kTileRows + warp)[key / 32];
    return word >> key % 32 & 1;
  }
};

}  // namespace cutegen
