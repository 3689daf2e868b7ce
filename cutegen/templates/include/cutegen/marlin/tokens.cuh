// Gathering a Marlin tile's tokens by cp.async.
#pragma once

#include "cutegen/marlin/tiles.cuh"

namespace cutegen {

// kWarps warps run this. Eight lanes copy a row, 128 bytes at a time, and a pass takes 8 rows.
// Columns outside x become zeros; unused rows keep stale data, whose results are never stored.
template <int kWarps, class Storage, class T, class Blocks>
CUTE_DEVICE void load_tokens(Storage& shared, Strided<const T, 2> x, Blocks blocks_of, int k, int lead) {
  using Tokens = decltype(shared.tokens);
  using Copy = typename decltype(shared.stages)::template Copy<16>;
  constexpr int kSpans = kBlock / Tokens::kColumns, kTileM = Tokens::kRows / kSpans, kPasses = kTileM / 8;
  constexpr int kOwnRows = 2 / kWarps, kRowBytes = Tokens::kColumns * sizeof(T);  // in a pass, and in a span
  const int own_column = threadIdx.x % 8 * (16 / sizeof(T)), first_row = threadIdx.x % (32 * kWarps) / 8 * kOwnRows;

  typename decltype(shared.stages)::Cursor at;
  for_each_tile(shared, [&](TileHead tile, int described) {
    const BlockRange blocks = blocks_of(described);
    int column = blocks.begin * kBlock + own_column - lead;
    // Far from the edges of x, no column needs a test.
    const auto copy_block = [&](auto at_edge) {
      CUTE_UNROLL
      for (int own = 0; own < kOwnRows; ++own) {
        const uint32_t target = cute::cast_smem_ptr_to_uint(shared.tokens.at(first_row + own, own_column, at.stage));
        const auto& listed = *reinterpret_cast<const Vector<Address, kPasses>*>(shared.sources.at(first_row + own, 0, described));
        Vector<Address, kPasses> rows;
        CUTE_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          if ((pass == 1 || pass % 4 == 0) && pass && 8 * pass >= tile.rows) break;
          CUTE_UNROLL
          for (int i = pass; pass % 4 == 0 && i < cute::min(pass + 4, kPasses); ++i) rows.value[i] = listed.value[i];
          const Address row = rows.value[pass];
          const T* source = row.plus<const T>(column);
          CUTE_UNROLL
          for (int span = 0; span < kSpans; ++span) {
            const bool inside = !at_edge || within(column + span * Tokens::kColumns, k) >= 0;
            const uint32_t place = target + (span * kTileM + 8 * pass) * kRowBytes;
            if (at_edge && row.used()) Copy::copy_or_zero(place, inside ? source + span * Tokens::kColumns : x.data, inside);
            if (!at_edge) Copy::copy_if(place, source + span * Tokens::kColumns, row.used());
          }
        }
      }
    };
    CUTE_NO_UNROLL
    for (int block = blocks.begin; block < blocks.end; ++block, column += kBlock, at.advance()) {
      shared.stages.wait_empty(at);  // the products are done with the stage's old tokens
      block * kBlock >= lead && (block + 1) * kBlock <= lead + k ? copy_block(cute::false_type{}) : copy_block(cute::true_type{});
      shared.stages.arrive_after_copies(at);
    }
  });
  cp_async_drain();
}

}  // namespace cutegen
