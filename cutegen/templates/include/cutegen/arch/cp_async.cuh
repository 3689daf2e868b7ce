// cp.async: a thread's own copies from global to shared memory, which pass through no register.
#pragma once

#include <cute/arch/util.hpp>

namespace cutegen {

enum class Cache { kAll, kGlobal };  // .ca keeps the bytes in L1 too; .cg, for 16 bytes only, does not

// Both addresses are multiples of kBytes. With kPrefetch, L2 fetches the source's whole 128-byte line.
template <int kBytes, bool kPrefetch, Cache kCache = kBytes == 16 ? Cache::kGlobal : Cache::kAll>
struct CpAsync {
  static_assert(kBytes == 16 || (kCache == Cache::kAll && (kBytes == 4 || kBytes == 8)));

// An asm statement takes only literals, so the four spellings share this macro. Its operands are the two
// addresses, the size, and then `amount`.
#define CUTEGEN_CP_ASYNC_AS(modifiers, before, source_size)                                                         \
  asm volatile("{ " before " cp.async." modifiers " [%0], [%1], %2, " source_size "; }" ::"r"(shared), "l"(global), \
               "n"(kBytes), "r"(amount)                                                                             \
               : "memory")
#define CUTEGEN_CP_ASYNC(...)                                        \
  if constexpr (kCache == Cache::kAll) {                             \
    if constexpr (kPrefetch)                                         \
      CUTEGEN_CP_ASYNC_AS("ca.shared.global.L2::128B", __VA_ARGS__); \
    else                                                             \
      CUTEGEN_CP_ASYNC_AS("ca.shared.global", __VA_ARGS__);          \
  } else {                                                           \
    if constexpr (kPrefetch)                                         \
      CUTEGEN_CP_ASYNC_AS("cg.shared.global.L2::128B", __VA_ARGS__); \
    else                                                             \
      CUTEGEN_CP_ASYNC_AS("cg.shared.global", __VA_ARGS__);          \
  }

  // Writes kBytes: `amount` of them from `global`, then zeros.
  CUTE_DEVICE static void copy(uint32_t shared, const void* global, int amount = kBytes) { CUTEGEN_CP_ASYNC("", "%3") }

  // Copies, or else writes zeros and reads nothing.
  CUTE_DEVICE static void copy_or_zero(uint32_t shared, const void* global, bool wanted) {
    const int amount = wanted;
    CUTEGEN_CP_ASYNC(".reg .pred ignore; setp.eq.u32 ignore, %3, 0;", "ignore")
  }

  // Copies, or else leaves shared memory as it is.
  CUTE_DEVICE static void copy_if(uint32_t shared, const void* global, bool wanted) {
    if (wanted) copy(shared, global);
  }

#undef CUTEGEN_CP_ASYNC
#undef CUTEGEN_CP_ASYNC_AS
};

// Works like copy_or_zero of 16 bytes with the prefetch, under an L2 eviction policy. `shared` must not be a sum with a
// warp-uniform term: ptxas 13.0 then encodes an illegal instruction.
CUTE_DEVICE void cp_async_with_policy(uint32_t shared, const void* global, bool wanted, uint64_t policy) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.u32 ignore, %2, 0;"
      " cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, ignore, %3; }" ::"r"(shared),
      "l"(global), "r"(int(wanted)), "l"(policy)
      : "memory");
}

// Commits the thread's copies so far as one group.
CUTE_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of the thread's groups but the last kLater.
template <int kLater>
CUTE_DEVICE void cp_async_wait_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLater) : "memory");
}

// Waits for all of the thread's copies. A thread must not exit with copies in flight.
CUTE_DEVICE void cp_async_drain() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Arrives on an mbarrier once all the thread's copies have landed. The barrier's count includes this arrival.
CUTE_DEVICE void cp_async_arrive(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(cute::cast_smem_ptr_to_uint(barrier))
               : "memory");
}

}  // namespace cutegen
