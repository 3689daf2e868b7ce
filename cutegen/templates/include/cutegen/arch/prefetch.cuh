// Prefetches of weights and activations. L2 is coherent, so they may come before pdl_wait.
#pragma once

#include <cute/config.hpp>

namespace cutegen {

// Asks L2 for the line that holds an address.
CUTE_DEVICE void prefetch_line(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

}  // namespace cutegen
