// What a blockwise GEMM reads beside its matrices: the scales, and the addends.
#pragma once

#include "cutegen/arch/convert.cuh"
#include "cutegen/sync/pipeline.cuh"
#include "cutegen/scheduler/tile_order.cuh"

namespace cutegen {

constexpr int kBlock = 128;  // the side of a scale block, and the depth of a stage

// A warp's copies of one tile's scales. A lane takes kRun adjacent tokens' at a time. Scales past the edge are
// skipped or zero: they only meet results that are never stored.
template <int kRun, class Storage>
struct TileScales {
  using Ring = decltype(Storage::stages);
  using TokenScales = decltype(Storage::a_scale);
  using WeightScales = decltype(Storage::b_scale);
  static constexpr int kTokens = TokenScales::kRows, kSpans = WeightScales::kRows;
  static constexpr int kSpanRows = decltype(Storage::b)::kRows / kSpans;
  static_assert(kSpans <= 32 && kBlock % kSpanRows == 0);

  Storage& shared;
  const Strided<const float, 2>&a_scale, &b_scale;
  const int lane;
  const float *token, *span;
  const int tokens_left;
  const bool has_span;

  CUTE_DEVICE TileScales(Storage& shared, const Strided<const float, 2>& a_scale, const Strided<const float, 2>& b_scale,
                         Origin origin, int first_block, int m, int n, int lane = lane_index())
      : shared(shared), a_scale(a_scale), b_scale(b_scale), lane(lane),
        token(a_scale.at(origin.m + kRun * lane, first_block)),
        span(b_scale.at((origin.n + lane * kSpanRows) / kBlock, first_block)),
        tokens_left(min(m - origin.m, kTokens) - kRun * lane),
        has_span(lane < kSpans && origin.n + lane * kSpanRows < n) {}

  CUTE_DEVICE void copy(typename Ring::Cursor& at, int blocks) {
    const uint32_t token_slot = cute::cast_smem_ptr_to_uint(shared.a_scale.box(0, kRun * lane));
    const uint32_t span_slot = cute::cast_smem_ptr_to_uint(shared.b_scale.box(0, lane));
    const int64_t token_step = kRun == 1 ? 32 * a_scale.stride[0] : 32 * kRun;
    at.begin_run();
    at.repeat(blocks, [&] {
      shared.stages.wait_empty(at);  // the consumers have read the stage's old scales
      const float* source = token;
      CUTE_UNROLL
      for (int row = 0; row < kTokens; row += 32 * kRun, source += token_step) {
        const uint32_t slot = token_slot + at.stage * TokenScales::kTileBytes + 4 * row;
        if (row < tokens_left) Ring::template Copy<4 * kRun>::copy(slot, source, kRun == 1 ? 4 : 4 * min(tokens_left - row, kRun));
      }
      Ring::template Copy<4>::copy_if(span_slot + at.stage * WeightScales::kTileBytes, span, has_span);
      shared.stages.arrive_after_copies(at);
      token += a_scale.stride[1], span += b_scale.stride[1];
      at.advance();
    });
  }
};

// The bias and the old output are where the fp32 sums start, so they cost no registers at the end
// and the result is rounded once. What lies past the edge counts as zero.
template <class T>
CUTE_DEVICE float addend(const T* address, bool inside) {
  T value{};
  if (inside) value = *address;
  return float(value);
}

}  // namespace cutegen
