// A kernel's arguments as the device reads them.
#pragma once

#include <cuda.h>

#include "cutegen/host/view.h"

namespace cutegen::host::detail {

inline int32_t int32(const char* name, Int value) {
  require(value == int32_t(value), name, " is ", value, ", which does not fit in 32 bits");
  return int32_t(value);
}

inline float float32(const char* name, double value) {
  require(std::abs(value) <= 3.4028234e38, name, " is ", value, "; it must be finite in float32");
  return float(value);
}

// cutegen::Strided of arch/tensors.cuh.
template <int kRank>
struct StridedArgument {
  uintptr_t address;
  Int strides[kRank];
};

// A kernel reads a 64-bit index as its low word, so the strides count elements of the kernel's own size.
template <int kRank, int kElementBytes>
StridedArgument<kRank> strided(const View& tensor) {
  StridedArgument<kRank> argument = {};
  if (!tensor) return argument;
  tensor.require_rank(kRank);
  argument.address = tensor.address;
  for (int dim = 0; dim < kRank; ++dim)
    argument.strides[dim] = tensor.strides[dim] * tensor.element_bytes / kElementBytes;
  return argument;
}

// The runtime finds the driver's function, so a program need not link to libcuda.
struct Driver {
  decltype(&cuTensorMapEncodeTiled) encode_tiled = nullptr;
  int version = 0;

  static const Driver& get() {
    static const Driver driver = [] {
      Driver found;
      void* function = nullptr;
      check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
            "find TMA");
      if (!function) throw CudaError("the driver has no cuTensorMapEncodeTiled");
      found.encode_tiled = reinterpret_cast<decltype(found.encode_tiled)>(function);
      check(cudaDriverGetVersion(&found.version), "query the driver");
      return found;
    }();
    return driver;
  }
};

// Encodes a TMA descriptor. The driver's dimensions run innermost first.
inline CUtensorMap tensor_map(const View& tensor, const Sizes& box, CUtensorMapSwizzle swizzle) {
  tensor.require_rank(box.rank());
  cuuint64_t sizes[5] = {}, strides[5] = {};
  cuuint32_t sides[5] = {}, steps[5] = {1, 1, 1, 1, 1};
  for (int dim = 0; dim < box.rank(); ++dim) {
    sizes[dim] = tensor.shape[-1 - dim], sides[dim] = cuuint32_t(box[-1 - dim]);
    strides[dim] = tensor.strides[-1 - dim] * tensor.element_bytes;
  }
  const auto type = tensor.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : tensor.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map = {};
  const Driver& driver = Driver::get();
  const CUresult status = driver.encode_tiled(&map, type, box.rank(), reinterpret_cast<void*>(tensor.address), sizes,
                                              strides + 1, sides, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                              CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw CudaError(text("could not describe ", tensor.name, " to TMA: error ", int(status)));
  // Drivers up to CUDA 13.1 set bit 85 of every map. On Blackwell, TMA may then fault on a tensor of under 128 KB.
  const Int last_byte = tensor.end() - tensor.address - tensor.element_bytes;
  if (last_byte + 1 < (128 << 10) && driver.version < 13020) map.opaque[1] &= ~(uint64_t(1) << (85 - 64));
  return map;
}

}  // namespace cutegen::host::detail
