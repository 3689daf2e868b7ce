// Dequantizes FP8 records in place, in a stage that wgmma then reads as 16-bit swizzle atom columns.
//
// Each 128 codes of a record land in the first of the two atom columns that their values will fill. So the codes need
// no buffer of their own, and no register waits for them.
#pragma once

#include "cutegen/arch/upcast.cuh"
#include "cutegen/arch/warp.cuh"
#include "cutegen/latent/record.cuh"

namespace cutegen {

// One lane's part of a record, which eight adjacent lanes share. A stage has kKeys records.
template <class Record, class Buffer, int kKeys>
struct DequantizedRow {
  using T = typename Buffer::Element;
  static constexpr int kAtomBytes = kKeys * 128, kAtoms = Record::kCoded / 64;
  static_assert(Record::kCoded % 64 == 0 && Buffer::kColumns == 64);

  Buffer& buffer;
  const int key, stage;
  const unsigned place;  // among the eight lanes

  // Returns where byte `offset` of the first 128 codes lands. Odd keys swap the halves, to avoid bank conflicts.
  CUTE_DEVICE char* codes_at(int offset) const {
    return reinterpret_cast<char*>(buffer.box(stage, key)) + (offset ^ key % 2 * 64);
  }

  // Returns where the lane's eight values of an atom column belong.
  CUTE_DEVICE char* values_at(int atom) const {
    return reinterpret_cast<char*>(buffer.at(key, 8 * place, stage)) + atom * kAtomBytes;
  }

  struct Codes {
    uint2 eights[kAtoms];
    Vector<uint32_t, Record::kExponentScales ? Record::kScaleBytes / 4 : 1> exponents;
  };

  CUTE_DEVICE Codes load(const void* scales) const {
    Codes codes;
    CUTE_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom) {
      codes.eights[atom] =
          *reinterpret_cast<const uint2*>(codes_at(atom % 2 * 64 + 8 * place) + atom / 2 * 2 * kAtomBytes);
    }
    if constexpr (Record::kExponentScales) codes.exponents = *static_cast<const decltype(codes.exponents)*>(scales);
    return codes;
  }

  // Replaces the codes with their values, times any scales that are powers of two. Neither step rounds.
  CUTE_DEVICE void store(const Codes& codes) const {
    CUTE_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom) {
      uint4 values = upcast_eight<T, cutlass::float_e4m3_t>(codes.eights[atom]);
      if constexpr (Record::kExponentScales) {
        static_assert(cute::is_same_v<T, cutlass::bfloat16_t> && 64 % Record::kGroup == 0);
        const int first = atom * 64 / Record::kGroup, byte = first % 4 + 8 * place / Record::kGroup;
        const uint32_t scale = __byte_perm(codes.exponents.value[first / 4], 0, byte * 0x101 + 0x4040) << 7;
        values = {Pair<T>::mul(values.x, scale), Pair<T>::mul(values.y, scale), Pair<T>::mul(values.z, scale),
                  Pair<T>::mul(values.w, scale)};
      }
      *reinterpret_cast<uint4*>(values_at(atom)) = values;
    }
  }
};

}  // namespace cutegen
