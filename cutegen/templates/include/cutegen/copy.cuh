// Asynchronous copies: TMA, cp.async, and stores into another CTA's shared memory.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cutegen/tensors.cuh"

namespace cutegen {

using L2Hint = cute::TMA::CacheHintSm90;

// Loads the tile at (row, column) into one stage. If kCtas CTAs need the same tile, each loads its
// share of the rows for all of them. What lies outside the tensor arrives as zeros.
template <int kCtas, class Buffer>
CUTE_DEVICE void tma_load(const cute::TmaDescriptor& map, int row, int column, Buffer& buffer,
                          int stage, uint64_t* barrier, L2Hint hint = L2Hint::EVICT_NORMAL) {
  if constexpr (kCtas == 1) {
    cute::SM90_TMA_LOAD_2D::copy(&map, barrier, uint64_t(hint), buffer.box(stage), column, row);
  } else {
    const int first_row = cute::block_rank_in_cluster() * (Buffer::kRows / kCtas);
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, barrier, (1 << kCtas) - 1, uint64_t(hint),
                                           buffer.box(stage, first_row), column, row + first_row);
  }
}

CUTE_DEVICE void cp_async_word(float* shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
               :: "r"(cute::cast_smem_ptr_to_uint(shared)), "l"(global) : "memory");
}

// A thread must not exit with copies in flight.
CUTE_DEVICE void cp_async_drain() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Writes 16 bytes to CTA `rank` and counts them on its barrier. Both pointers are this CTA's own.
CUTE_DEVICE void send_to_cta(int rank, float* shared, uint64_t* barrier, float4 value) {
  const auto remote = [&](void* local) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank);
  };
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
               " [%0], {%2, %3, %4, %5}, [%1];"
               :: "r"(remote(shared)), "r"(remote(barrier)),
                  "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w) : "memory");
}

}  // namespace cutegen
