// Hopper's asynchronous copies: TMA, bulk copies, and stores to distributed shared memory.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cutegen/arch/tensors.cuh"

namespace cutegen {

using L2Hint = cute::TMA::CacheHintSm90;

// Loads the descriptor's box at (row, column), of one `matrix` if the tensor has several.
// What lies outside the tensor arrives as zeros.
template <class... Matrix>
CUTE_DEVICE void tma_load_box(const cute::TmaDescriptor& map, int row, int column, void* target, uint64_t* barrier,
                              L2Hint hint, Matrix... matrix) {
  cute::SM90_TMA_LOAD::copy(&map, barrier, uint64_t(hint), target, column, row, matrix...);
}

// Loads a tile into one stage. If `ctas` is 2, both CTAs of the cluster need it, and each loads half for both.
template <class Buffer, class... Matrix>
CUTE_DEVICE void tma_load(const cute::TmaDescriptor& map, int row, int column, Buffer& buffer, int stage,
                          uint64_t* barrier, L2Hint hint = L2Hint::EVICT_NORMAL, int ctas = 1, Matrix... matrix) {
  if (ctas == 1) {
    tma_load_box(map, row, column, buffer.box(stage), barrier, hint, matrix...);
  } else {
    const int own = cute::block_rank_in_cluster() * (Buffer::kRows / 2);
    cute::SM90_TMA_LOAD_MULTICAST::copy(&map, barrier, 0b11, uint64_t(hint), buffer.box(stage, own), column, row + own,
                                        matrix...);
  }
}

// Bulk copies move contiguous bytes. Addresses and sizes are multiples of 16.
CUTE_DEVICE void bulk_load(void* shared, const void* global, int bytes, uint64_t* barrier, L2Hint hint) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(cute::cast_smem_ptr_to_uint(shared)),
      "l"(global), "r"(bytes), "r"(cute::cast_smem_ptr_to_uint(barrier)), "l"(uint64_t(hint))
      : "memory");
}

// Writes 16 bytes to CTA `rank` and counts them on its barrier. Both pointers are this CTA's own.
CUTE_DEVICE void send_to_cta(int rank, float* shared, uint64_t* barrier, float4 value) {
  const auto remote = [&](void* local) { return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank); };
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(remote(shared)),
      "r"(remote(barrier)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

}  // namespace cutegen
