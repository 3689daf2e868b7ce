// The longest-first tile scheduler of prefill attention. It is plain C++ over a `Warp`, so tests run it on the host.
#pragma once

#include "cutegen/scheduler/key_ranges.cuh"
#include "cutegen/scheduler/trimmed.cuh"

namespace cutegen {

template <class Rows>
struct BatchOf {
  Rows queries, keys;
  int size;
  int kv_heads;
  int packs_per_kv_head;  // GQA packing: a pack is the query heads that share a tile
  int tile_tokens;
  int section_keys;      // this many keys of one head stay in L2 together
  int short_tokens = 0;  // the decode kernel takes sequences with at most this many queries

  // Returns the tokens of a sequence's tile at `level`. The partial tile comes first, where a causal mask makes it
  // cheapest.
  CUTEGEN_ANYWHERE Span tokens_at(int level, int tokens) const {
    const int end = int(unsigned(tokens - 1) % tile_tokens) + 1 + level * tile_tokens;
    return {level ? end - tile_tokens : 0, end};
  }
};

using Batch = BatchOf<Sequences>;
using TrimmedBatch = BatchOf<TrimmedSequences>;

struct TilePlace {
  int sequence;     // -1 past the last tile
  int pack, level;  // a level counts tiles from the sequence's start
};

// Maps a tile index to a tile, with no pass over the whole batch. Sequences are taken in groups, one per lane, and a
// group's heads in sections whose keys fit in L2. Within a section the highest levels come first, because under a
// causal mask they are the longest tiles.
template <class Warp>
struct LongestFirst {
  int group_end = 0, group_size = 0;  // in sequences
  int first_index = 0;                // the index of the group's first tile
  int pack_tiles = 0;                 // the group's number of tiles per pack
  int section_packs = 0;
  typename Warp::PerLane levels;

  // Returns the tile with this index. The indices of successive calls must increase.
  template <class Rows>
  CUTEGEN_ANYWHERE TilePlace locate(const BatchOf<Rows>& batch, int index) {
    const int packs = batch.kv_heads * batch.packs_per_kv_head;
    while (unsigned(index - first_index) / packs >= unsigned(pack_tiles)) {
      if (group_end == batch.size) return {-1, 0, 0};
      first_index += pack_tiles * packs;
      open_group(batch);
    }
    const int first_pack = unsigned(index - first_index) / pack_tiles / section_packs * section_packs;
    const unsigned offset = index - first_index - first_pack * pack_tiles;
    const unsigned width = clamped(packs - first_pack, 1, section_packs);
    const int rank = offset / width;

    int level = 0;
    for (int above = pack_tiles; above - level > 1;) {
      const int middle = (level + above) / 2;
      if (tiles_from(middle) > rank) {
        level = middle;
      } else {
        above = middle;
      }
    }
    const int earlier = rank - tiles_from(level + 1);
    const unsigned at_level = Warp::ballot([&](int lane) { return levels[lane] > level; });
    const int own = Warp::sum([&](int lane) { return Warp::count(at_level << (31 - lane)) <= earlier; });
    return {group_end - group_size + own, first_pack + int(offset % width), level};
  }

  // Returns one pack's number of tiles at this level or above.
  CUTEGEN_ANYWHERE int tiles_from(int level) {
    return Warp::sum([&](int lane) { return levels[lane] > level ? levels[lane] - level : 0; });
  }

  template <class Rows>
  CUTEGEN_ANYWHERE void open_group(const BatchOf<Rows>& batch) {
    const int first = group_end, most = clamped(batch.size - first, 1, 32);
    typename Warp::PerLane lengths;
    Warp::each([&](int lane) {
      const int sequence = first + (lane < most ? lane : 0), tokens = batch.queries.of(sequence).size();
      const int length = clamped(batch.keys.of(sequence).size(), 0, batch.section_keys);
      const bool taken = lane < most && tokens > batch.short_tokens;
      levels[lane] = taken ? unsigned(tokens + batch.tile_tokens - 1) / batch.tile_tokens : 0;
      lengths[lane] = taken ? length : 0;
    });
    const Leading fitting = leading_within<Warp>(lengths, batch.section_keys);
    group_size = clamped(fitting.lanes, 1, most);
    group_end += group_size;
    Warp::each([&](int lane) { levels[lane] = lane < group_size ? levels[lane] : 0; });
    pack_tiles = tiles_from(0);

    const unsigned keys = clamped(fitting.sum, 1, batch.section_keys);
    const unsigned sections = (batch.kv_heads - 1) / (batch.section_keys / keys) + 1;
    section_packs = ((batch.kv_heads - 1) / sections + 1) * batch.packs_per_kv_head;
  }
};

}  // namespace cutegen
