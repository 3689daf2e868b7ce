// A boolean mask of any strides. It is packed into bits a block at a time, and the blocks that it hides are dropped.
// Where warps have roles, one does that, and the others learn from it which blocks remain.
#pragma once

#include "cutegen/attention/work.cuh"

namespace cutegen {

// A stage has a row of words for each query, and then these two.
template <class Bits> constexpr int kSeenRow = Bits::kRows - 2;   // the keys that any query sees
template <class Bits> constexpr int kBlockRow = Bits::kRows - 1;  // the block's number

// Takes the place of EveryBlock. Block 0 always remains, so it still marks the end of a tile.
template <class Storage>
struct RemainingBlocks {
  using Bits = decltype(Storage::bits);
  Storage& shared;
  typename decltype(Storage::masks)::Cursor at = {};

  CUTE_DEVICE int before(int) const {
    shared.masks.wait_full(at);  // the reader has packed the next block that is not hidden
    return uniform(*row(kBlockRow<Bits>));
  }

  CUTE_DEVICE const uint32_t* row(int index) const { return shared.bits.box(at.stage, index); }

  CUTE_DEVICE bool seen(const Work&, int, int key) const { return row(kSeenRow<Bits>)[key / 32] >> key % 32 & 1; }

  CUTE_DEVICE void leave() {
    shared.masks.release(at);
    at.advance();
  }
};

// The lowest `count` bits.
CUTE_DEVICE uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

struct BooleanMask {
  Strided<const uint8_t, 4> bytes;  // [sequence, head, query, key]
  int queries, keys;                // what lies past these is hidden
  int sequences, heads;
  bool new_keys_only = false;  // its keys count from the first query's position, and all before are visible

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
      // The product gathers the lowest bits of eight bytes in its highest byte.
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

// One row's bits for the keys from `key` on. They include the band.
template <int kWords, class Band>
CUTE_DEVICE void pack_row(const BooleanMask& mask, const Band& band, Pack pack, const Work& work, int row, int key, uint32_t (&words)[kWords]) {
  const int token = pack.token_of(row), origin = mask.new_keys_only ? work.position - work.token : 0;
  const Span visible = band.visible(work.position + token, work.keys);
  mask.read(work.sequence, work.head + pack.head_of(row), work.token + token, key - origin,
            {max(visible.begin - origin, 0), visible.end - origin}, words);
  CUTE_UNROLL
  for (int i = 0; i < kWords * mask.new_keys_only; ++i) {
    words[i] |= low_bits(min(visible.end, origin) - key - 32 * i) & ~low_bits(visible.begin - key - 32 * i);
  }
}

// A lane takes a row of the mask, which all heads of a pack may share.
template <class Storage, class Band>
CUTE_DEVICE void read_mask(Storage& shared, const BooleanMask& mask, const Band& band, Pack pack) {
  using Bits = decltype(shared.bits);
  constexpr int kWords = Bits::kColumns;
  const int sharing = mask.bytes.stride[1] == 0 ? pack.heads : 1;
  typename decltype(shared.masks)::Cursor at;
  follow_tiles<Work>(shared, [&](const Work& work) {
    CUTE_NO_UNROLL
    for (int block = work.blocks.count - 1; block >= 0; --block) {
      shared.masks.wait_empty(at);  // every role has left the block that stood here
      Vector<uint32_t, kWords> seen = {}, words;
      const auto write = [&](int row, const auto& value) {
        *reinterpret_cast<Vector<uint32_t, kWords>*>(shared.bits.box(at.stage, row)) = value;
      };
      CUTE_NO_UNROLL
      for (int row = lane_index() * sharing; row < work.tokens * pack.heads; row += 32 * sharing) {
        pack_row(mask, band, pack, work, row, work.blocks.first_key + block * 32 * kWords, words.value);
        CUTE_NO_UNROLL
        for (int head = 0; head < sharing; ++head) write(row + head, words);
        CUTE_UNROLL
        for (int i = 0; i < kWords; ++i) seen.value[i] |= words.value[i];
      }
      uint32_t any = 0;
      CUTE_UNROLL
      for (int i = 0; i < kWords; ++i) any |= seen.value[i] = __reduce_or_sync(~0u, seen.value[i]);
      if (!any && block > 0) continue;
      if (lane_index() == 0) write(kSeenRow<Bits>, seen), *shared.bits.box(at.stage, kBlockRow<Bits>) = block;
      shared.masks.arrive(at);
      at.advance();
    }
  });
}

// Takes the place of EveryBlock where all warps keep in step. They pack a block's rows together, one block ahead of
// the current one. A stage ends with a row for each warp: the keys that any of its queries sees.
template <int kWarps, class Bits, class Band>
struct PackedBlocks {
  static constexpr int kWords = Bits::kColumns, kTileRows = Bits::kRows - kWarps;
  Bits& bits;
  const BooleanMask& mask;
  const Band& band;
  Pack pack;
  int stage = 0;  // of the current block

  // The next block that remains. It becomes the current one with `leave`.
  CUTE_DEVICE int before(const Work& work, int block) const {
    __syncthreads();  // every warp has left the block whose bits are replaced
    while (true) {
      --block;
      uint32_t words[kWords] = {}, any = 0;
      if (threadIdx.x < work.tokens * pack.heads) pack_row(mask, band, pack, work, threadIdx.x, work.blocks.first_key + block * 32 * kWords, words);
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

  // Whether any query sees this key of the current block.
  CUTE_DEVICE bool seen(int key) const {
    uint32_t word = 0;
    CUTE_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) word |= bits.box(stage, kTileRows + warp)[key / 32];
    return word >> key % 32 & 1;
  }
};

}  // namespace cutegen
