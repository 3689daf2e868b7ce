// The address of a row of logits or indices.
#pragma once

#include "cutegen/arch/tensors.cuh"

namespace cutegen {

// Computes the address once. The compiler would otherwise multiply by the stride again at each access.
template <class T>
CUTE_DEVICE T* row_start(Strided<T, 1> rows, int index) {
  T* start = rows.at(index);
  asm("" : "+l"(start));
  __builtin_assume(__isGlobal(start));
  return start;
}

}  // namespace cutegen
