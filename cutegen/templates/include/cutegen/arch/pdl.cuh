// Programmatic dependent launch (PDL), by griddepcontrol. On targets without it, both functions do nothing.
#pragma once

#include <cute/config.hpp>

namespace cutegen {

// Waits for the previous kernel in the stream, which under PDL may still be running. A thread calls this before it
// first reads or writes global memory.
CUTE_DEVICE void pdl_wait() {
  if constexpr (Target::kDependentLaunch) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Lets the next kernel start its prologue. That kernel's pdl_wait still waits for this one to finish.
CUTE_DEVICE void pdl_launch_dependents() {
  if constexpr (Target::kDependentLaunch) asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace cutegen
