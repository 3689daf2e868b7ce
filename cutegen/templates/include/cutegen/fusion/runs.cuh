// A run is the 8 adjacent 16-bit columns that a thread moves with one access. It stays packed in registers.
#pragma once

#include "cutegen/arch/pair.cuh"

namespace cutegen {

constexpr int kRunColumns = 8;
using Run = Vector<uint32_t, kRunColumns / 2>;

// Reads a run, or gives zeros.
CUTE_DEVICE Run load_run(const void* source, bool inside) {
  Run run = {};
  if (inside) run = *static_cast<const Run*>(source);
  return run;
}

CUTE_DEVICE void store_run(void* target, const Run& run) { *static_cast<Run*>(target) = run; }

template <class T>
CUTE_DEVICE void unpack(const Run& run, float (&values)[kRunColumns]) {
  load_vector(reinterpret_cast<const T*>(&run), values);
}

template <class T>
CUTE_DEVICE Run pack(const float (&values)[kRunColumns]) {
  Run run;
  store_vector(reinterpret_cast<T*>(&run), values);
  return run;
}

template <class T>
CUTE_DEVICE Run add_runs(Run a, const Run& b) {
  CUTE_UNROLL
  for (int i = 0; i < kRunColumns / 2; ++i) a.value[i] = Pair<T>::fma(a.value[i], Pair<T>::power_of_two(0), b.value[i]);
  return a;
}

template <class T>
CUTE_DEVICE Run multiply_runs(Run a, const Run& b) {
  CUTE_UNROLL
  for (int i = 0; i < kRunColumns / 2; ++i) a.value[i] = Pair<T>::mul(a.value[i], b.value[i]);
  return a;
}

}  // namespace cutegen
