// Division by a paged cache's page size. It is plain C++, so tests run it on the host.
#pragma once

#include "cutegen/scheduler/tile_order.cuh"

namespace cutegen {

// A multiply-shift divisor, which is exact for keys below 2^kKeyBits. The host computes its constants.
struct PageSize {
  static constexpr int kKeyBits = 30;

  int slots;
  int inverse;  // 2^shift / slots, rounded up
  int shift;    // kKeyBits + ceil(log2(slots))

  // Returns how many whole pages lie before a key, which is the key's column in the page table.
  CUTEGEN_ANYWHERE int index_of(unsigned key) const {
    return int(static_cast<unsigned long long>(key) * unsigned(inverse) >> shift);
  }

  CUTEGEN_ANYWHERE int slot_of(unsigned key) const { return int(key - unsigned(index_of(key)) * slots); }
};

}  // namespace cutegen
