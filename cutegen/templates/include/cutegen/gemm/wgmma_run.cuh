// The wgmma main loop of int8 GEMMs, with either operand on the M side.
#pragma once

#include "cutegen/arch/tma.cuh"
#include "cutegen/sync/pipeline.cuh"

namespace cutegen {

// Sets `sums` to left x right^T over the pipeline's next `count` K blocks, at least one. int32 sums are exact, so they
// stay in the tensor cores' accumulators, and a block's wgmmas are issued while the previous block's run. `ctas` CTAs
// share the stages. A `meanwhile()`, if given, runs under the wgmmas of the second block.
template <class Mma, class Stages, class Left, class Right, class Sums, class Meanwhile = decltype(nullptr)>
CUTE_DEVICE void multiply_run(Stages& stages, typename Stages::State& state, int count, int ctas, const Left& left,
                              const Right& right, Sums& sums, Meanwhile meanwhile = nullptr) {
  using cute::_;
  Mma mma;
  mma.accumulate_ = cute::GMMA::ScaleOut::Zero;
  typename Stages::State previous;
  const auto issue = [&](int block) {
    stages.wait_full(state);  // the block's tiles have landed
    cute::warpgroup_arrive();
    CUTE_UNROLL
    for (int k = 0; k < cute::size<2>(right); ++k) {
      mma.call(left(_, 0, k, state.stage), right(_, 0, k, state.stage), sums);
      mma.accumulate_ = cute::GMMA::ScaleOut::One;
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (block > 0) stages.release(previous, ctas);  // its wgmmas have finished
    previous = state, state.advance();
  };
  constexpr bool kPeels = !cute::is_same_v<Meanwhile, decltype(nullptr)>;
  if constexpr (kPeels) {  // the registers that `meanwhile` reads are then free in the loop
    issue(0);
    if (count > 1) issue(1);
    meanwhile();
  }
  CUTE_NO_UNROLL
  for (int block = kPeels ? 2 : 0; block < count; ++block) issue(block);
  cute::warpgroup_wait<0>();
  CUTE_UNROLL
  for (int i = 0; i < cute::size(sums); ++i) asm volatile("" : "+r"(sums(i))::"memory");  // reads stay behind the wait
  stages.release(previous, ctas);
}

}  // namespace cutegen
