// D = A B^T in fp32, by a kernel from CUTLASS's collective builders. kernels.py defines the macros.
// The tensors are A, B, D and, with block scales, those of A and of B. The sizes are M, N and K.
#include "harness.cuh"
//
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"

using namespace cutlass;
using cute::Int;
using layout::ColumnMajor;
using layout::RowMajor;
using Unbatched = cute::Stride<int64_t, Int<1>, Int<0>>;  // K-major, with a tensor map of two dimensions

using TileShape = cute::Shape<Int<TILE_M>, Int<TILE_N>, Int<TILE_K>>;
using Cluster = cute::Shape<Int<CLUSTER_M>, Int<CLUSTER_N>, Int<1>>;
constexpr int kAlignment = 128;  // in elements; the padded 4-bit operands need the most

#if BLOCK_SCALED
using Chip = arch::Sm120;
using Operation = arch::OpClassBlockScaledTensorOp;
using EpilogueSchedule = epilogue::collective::EpilogueScheduleAuto;
#else
using Chip = arch::Sm100;
using Operation = arch::OpClassTensorOp;
using EpilogueSchedule =
    cute::conditional_t<TILE_M == 256, epilogue::NoSmemWarpSpecialized2Sm, epilogue::NoSmemWarpSpecialized1Sm>;
#endif

using Epilogue =
    epilogue::collective::CollectiveBuilder<Chip, Operation, TileShape, Cluster, epilogue::collective::EpilogueTileAuto,
                                            float, float, void, RowMajor, 4, float, RowMajor, 4,
                                            EpilogueSchedule>::CollectiveOp;
using Mainloop = gemm::collective::CollectiveBuilder<Chip, Operation, TYPE_A, ORDER_A, kAlignment, TYPE_B, ORDER_B,
                                                     kAlignment, float, TileShape, Cluster,
                                                     gemm::collective::StageCount<2>, gemm::SCHEDULE>::CollectiveOp;
// The static scheduler gives a CTA several tiles without cluster launch control, which Hopper lacks.
using Gemm =
    gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue, gemm::StaticPersistentScheduler>;

ENTRY_POINT(Gemm)

template <class Pointer>
static void point(Pointer& pointer, void* address) {
  pointer = static_cast<Pointer>(address);
}

template <class Stride>
static void pack(Stride& stride, int rows, int columns) {
  if constexpr (cute::is_static_v<cute::tuple_element_t<1, Stride>>) {
    cute::get<0>(stride) = columns;
  } else {
    cute::get<1>(stride) = rows;
  }
}

extern "C" void prepare(Launch& launch) {
  encoder = launch.encoder;
  const auto [m, n, k] = launch.sizes;
  Gemm::Arguments arguments{gemm::GemmUniversalMode::kGemm, {m, n, k, 1}};
  arguments.hw_info.sm_count = launch.sm_count;
  point(arguments.mainloop.ptr_A, launch.tensors[0]);
  point(arguments.mainloop.ptr_B, launch.tensors[1]);
  point(arguments.epilogue.ptr_D, launch.tensors[2]);
  pack(arguments.mainloop.dA, m, k);
  pack(arguments.mainloop.dB, n, k);
  pack(arguments.epilogue.dD, m, n);
#if BLOCK_SCALED
  using Scales = Mainloop::Sm1xxBlkScaledConfig;
  point(arguments.mainloop.ptr_SFA, launch.tensors[3]);
  point(arguments.mainloop.ptr_SFB, launch.tensors[4]);
  arguments.mainloop.layout_SFA = Scales::tile_atom_to_shape_SFA(arguments.problem_shape);
  arguments.mainloop.layout_SFB = Scales::tile_atom_to_shape_SFB(arguments.problem_shape);
#endif
  auto parameters = Gemm::to_underlying_arguments(arguments, nullptr);
#if BLOCK_SCALED
  parameters.mainloop.tma_transaction_bytes += launch.padding_bytes;
#endif
  describe<Gemm, Cluster>(launch, parameters);
}
