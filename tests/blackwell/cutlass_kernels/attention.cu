// Attention of one head with no mask, by the kernel of CUTLASS's example 77. kernels.py defines the macros.
// The tensors are Q, K, O and V. The sizes are the queries, the keys and the head dim.
#include "harness.cuh"
//
#include "collective/fmha_fusion.hpp"
#include "collective/sm100_fmha_fwd_epilogue_tma_warpspecialized.hpp"
#include "collective/sm100_fmha_fwd_mainloop_tma_warpspecialized.hpp"
#include "cutlass/kernel_hardware_info.h"
#include "kernel/fmha_tile_scheduler.hpp"
#include "kernel/sm100_fmha_fwd_kernel_tma_warpspecialized.hpp"

namespace fmha = cutlass::fmha;
using cute::Int;
using cute::tuple;
using Element = cutlass::ELEMENT;

template <class Group>
using Heads = tuple<tuple<Group, int>, int>;  // (query heads of a KV head, KV heads), batch
using QueryStride = tuple<int, Int<1>, Heads<int>>;
using KeyStride = tuple<int, Int<1>, Heads<Int<0>>>;

using Mainloop = fmha::collective::Sm100FmhaFwdMainloopTmaWarpspecialized<
    Element, float, float, cute::Shape<Int<256>, Int<128>, Int<HEAD_DIM>>, QueryStride, KeyStride, KeyStride,
    fmha::collective::NoMask>;
using Epilogue = fmha::collective::Sm100FmhaFwdEpilogueTmaWarpspecialized<Element, float, Mainloop::TileShapePV,
                                                                          QueryStride, tuple<Int<1>, Heads<int>>>;
using Kernel = fmha::kernel::Sm100FmhaFwdKernelTmaWarpspecialized<tuple<int, int, int, Heads<int>>, Mainloop, Epilogue,
                                                                  fmha::kernel::PersistentTileScheduler>;

ENTRY_POINT(Kernel)

extern "C" void prepare(Launch& launch) {
  encoder = launch.encoder;
  const auto [queries, keys, dim] = launch.sizes;
  const auto tensor = [&](int index) { return static_cast<Element*>(launch.tensors[index]); };
  const QueryStride query_stride{dim, {}, {{dim, dim}, dim}};
  const KeyStride key_stride{dim, {}, {{{}, dim}, dim}};
  Kernel::Arguments arguments{};
  arguments.problem_shape = {queries, keys, dim, {{1, 1}, 1}};
  arguments.mainloop.load = {tensor(0), query_stride, tensor(1), key_stride, tensor(3), key_stride};
  arguments.epilogue.ptr_O = tensor(2);
  arguments.epilogue.dO = query_stride;
  arguments.hw_info.sm_count = launch.sm_count;
  describe<Kernel, Kernel::ClusterShape>(launch, Kernel::to_underlying_arguments(arguments, nullptr));
}
