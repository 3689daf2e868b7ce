// Prefetches of the line that holds an address.
#pragma once

#include <cute/config.hpp>

namespace cutegen {

CUTE_DEVICE void prefetch_to_l1(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }

// L2 is coherent, so this may come before pdl_wait.
CUTE_DEVICE void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

}  // namespace cutegen
