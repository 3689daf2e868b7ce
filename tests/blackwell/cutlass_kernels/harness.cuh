// What Python needs to launch one of CUTLASS's kernels itself: an entry point, its parameters and its grid.
#pragma once

#include <cuda.h>

#include <cstring>

#include "cute/tensor.hpp"
#include "cutlass/cutlass.h"

// CUTLASS encodes its tensor maps through this function, so that Python sees each of them.
using Encoder = CUresult (*)(CUtensorMap*, int type, int rank, void* address, const cuuint64_t* sizes,
                             const cuuint64_t* strides, const cuuint32_t* box, int swizzle);
static Encoder encoder;

extern "C" __attribute__((visibility("hidden"))) CUresult encode_in_python(
    CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* sizes,
    const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return encoder(map, type, rank, address, sizes, strides, box, swizzle);
}

// calibration.py declares the same structure.
struct Launch {
  Encoder encoder;
  void* tensors[5];
  int sizes[3];
  int sm_count;
  int padding_bytes;  // how much TMA's byte count for a stage grows when 4-bit operands are padded on the host
  int grid[3], cluster[3], threads, shared_bytes;
  alignas(8) char parameters[4096];
};

template <class Kernel, class Cluster>
void describe(Launch& launch, const typename Kernel::Params& parameters) {
  static_assert(sizeof parameters <= sizeof launch.parameters);
  std::memcpy(launch.parameters, &parameters, sizeof parameters);
  const dim3 grid = Kernel::get_grid_shape(parameters);
  launch.grid[0] = grid.x, launch.grid[1] = grid.y, launch.grid[2] = grid.z;
  launch.cluster[0] = cute::size<0>(Cluster{}), launch.cluster[1] = cute::size<1>(Cluster{}), launch.cluster[2] = 1;
  launch.threads = Kernel::MaxThreadsPerBlock;
  launch.shared_bytes = Kernel::SharedStorageSize;
}

#define ENTRY_POINT(Kernel)                                                      \
  extern "C" __global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)    \
      calibration(const __grid_constant__ Kernel::Params parameters) {           \
    extern __shared__ __align__(1024) char shared[];                             \
    Kernel{}(parameters, shared);                                                \
  }
