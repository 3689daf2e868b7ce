// A token's FP4 activations in one K block, as their quantizer writes them and the W4A4 GEMM reads them.
#pragma once

#include "cutegen/arch/tensors.cuh"

namespace cutegen {

// A record has four runs of 16 bytes of codes, and then the scales. A run is one register of the B operand in the four
// lanes of a quad. Its columns are in the order in which the packed weights give theirs most cheaply.
//
//   MXFP4 (kGroup = 32)   run i is group i
//   NVFP4 (kGroup = 16)   run i is groups i and i + 4
//
// The scales follow the order of their groups' codes.
template <int kGroup>
struct Fp4Record {
  static constexpr int kScaleOffset = 64;
  // Rows that lie an odd multiple of 16 bytes apart give ldmatrix no bank conflict.
  static constexpr int kBytes = kScaleOffset + 16;
  static constexpr int kGroups = 128 / kGroup, kGroupWords = kGroup / 8;

  // Returns a group's position among the record's groups.
  CUTE_DEVICE static int place(int group) { return kGroup == 32 ? group : group % 4 * 2 + group / 4; }

  // Returns the column within its group of one nibble of a word. A packed word has the columns 2t, 2t + 8, 2t + 1 and
  // 2t + 9 of 16, and a register interleaves two such words.
  CUTE_DEVICE static constexpr int column(int word, int nibble) {
    const int in_packed_word = nibble / 2 % 2 * 8 + nibble / 4;
    return in_packed_word + (kGroup == 32 ? 2 * word + nibble % 2 * 16 : 4 * word + nibble % 2 * 2);
  }

  // Whether each byte of the group has its two nibbles exchanged. NVFP4's last four groups do, because the lanes that
  // take them read their two packed words in the opposite order, which avoids a bank conflict.
  CUTE_DEVICE static bool is_exchanged(int group) { return group >= 4; }
};

}  // namespace cutegen
