// The consumer's side of an ordinary Pipeline whose stages only tcgen05's MMAs read. Its one consumer warp is the one
// that issues them. The producers are then the same as for wgmma or mma.sync, and may also write a stage themselves.
#pragma once

#include "cutegen/sync/tensor_memory.cuh"

namespace cutegen {

// Works like `wait_full`, ahead of the MMAs that read the stage.
template <int kStages, int kTmaBytes, int kFullArrivals, unsigned kOptions, class Names>
CUTE_DEVICE void acquire_stage(Pipeline<kStages, kTmaBytes, kFullArrivals, 1, kOptions, Names>& pipeline,
                               PipelineState<kStages, false> state) {
  acquire_tmem(pipeline.full[state.stage], state.phase(), Names::full());
}

// Releases the stage once all the MMAs issued so far have finished, and advances the state.
template <class Stages>
CUTE_DEVICE void release_after_mmas(Stages& pipeline, typename Stages::State& state) {
  commit_mmas(pipeline.empty[state.stage]);
  // A debug kernel's barrier counts every lane, and the commit stands for only one.
  if (Stages::kEveryLane && lane_index() > 0) pipeline.empty[state.stage].arrive();
  __syncwarp();
  state.advance();
}

}  // namespace cutegen
