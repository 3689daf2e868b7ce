// One token's record in a latent cache.
#pragma once

#include "cutegen/arch/tensors.cuh"
#include "cutegen/scheduler/page_size.cuh"

namespace cutegen {

// A record's first kCodes columns are e4m3 codes, and its other columns are of the 16-bit type `WideType`. Each
// kGroupColumns codes share a scale of type `ScaleType`: a float, or a UE8M0 exponent byte. With kGroupColumns = 0
// there are no scales. Offsets count bytes. Scales that start at or past kRecordBytes lie in a plane of their own,
// behind all of the page's records.
template <class WideType, class ScaleType, int kColumns, int kCodes, int kGroupColumns, int kScalesAt, int kWideAt,
          int kRecordBytes>
struct LatentRecord {
  using Wide = WideType;
  using Scale = ScaleType;
  static constexpr int kDim = kColumns, kCoded = kCodes, kWide = kDim - kCoded, kGroup = kGroupColumns;
  static constexpr int kScaleOffset = kScalesAt, kWideOffset = kWideAt, kBytes = kRecordBytes;
  static constexpr bool kScaled = kGroup > 0, kScalePlane = kScaled && kScaleOffset >= kBytes;
  static constexpr bool kExponentScales = kScaled && sizeof(Scale) == 1;
  static constexpr int kPlaneBytes = 8;  // for each token
  static constexpr int kScaleBytes = kScalePlane ? kPlaneBytes : kCoded / (kScaled ? kGroup : 1) * sizeof(Scale);
  static_assert(kBytes % 16 == 0 && kWideOffset % 16 == 0 && kWideOffset + 2 * kWide <= kBytes);

  // Returns the distance from a slot's record to its scales.
  CUTE_DEVICE static int scale_distance(int slot, int page_size) {
    return kScalePlane ? (page_size - slot) * kBytes + slot * kPlaneBytes : kScaleOffset;
  }

  // Returns the scale of a coded column.
  CUTE_DEVICE static float scale_of(const void* scales, unsigned column) {
    const Scale stored = static_cast<const Scale*>(scales)[column / (kScaled ? kGroup : 1)];
    if constexpr (sizeof(Scale) == 1) {
      return __uint_as_float(uint32_t(stored) << 23);
    } else {
      return stored;
    }
  }
};

// A paged cache of records. `Byte` is char or const char.
template <class Byte>
struct LatentPool {
  Byte* data;
  int64_t page_bytes, slot_bytes;
  int pages;
  PageSize size;

  template <class T>
  CUTE_DEVICE LatentPool(const Strided<T, 2>& cache, int pages, PageSize size)
      : data(reinterpret_cast<Byte*>(cache.data)),
        page_bytes(cache.stride[0] * sizeof(T)),
        slot_bytes(cache.stride[1] * sizeof(T)),
        pages(pages),
        size(size) {}

  // The host checks that the cache has fewer than 2^PageSize::kKeyBits slots.
  CUTE_DEVICE bool holds(int64_t slot) const { return uint64_t(slot) < unsigned(pages * size.slots); }

  CUTE_DEVICE Byte* at(unsigned page, unsigned slot) const { return data + page * page_bytes + slot * slot_bytes; }
};

}  // namespace cutegen
