// Tensor memory: its allocation, tcgen05.ld and tcgen05.st. An address is lane * 65536 + column.
#pragma once

#include "state.cuh"

constexpr u32 kTmemLanes = 128, kTmemColumns = 512, kColumnBlock = 32;

// Each CTA has two planes, with the lanes of a column side by side. The second holds late stores until their wait.
constexpr u32 kPlaneCells = kTmemLanes * kTmemColumns;
static_assert(2 * kPlaneCells * sizeof(u32) == TENSOR_MEMORY_BYTES);

inline u32* cell(Call call, u32 rank, u32 lane, u32 column) {
  return call.launch.tensor_memory + u64(cta_index(rank)) * 2 * kPlaneCells + column * kTmemLanes + lane;
}

inline u32 blocks_of(u32 column, u32 columns) {
  return (2u << (column + columns - 1) / kColumnBlock) - (1u << column / kColumnBlock);
}

inline void require_allocated(Call call, u32 rank, u32 column, u32 columns) {
  const bool fits = column + columns <= kTmemColumns;
  call.require(fits && !(blocks_of(column, columns) & ~peek(call.cta(rank).allocated)), Fault::kUnallocated);
}

inline void require_group(Call call, u32 group) {
  const u32 before = atomicExch(&call.cta().group, group);
  call.require((before == 0 || before == group) && cluster_ctas() % group == 0, Fault::kMixedGroups);
}

inline void poison_columns(Call call, u32 first, u32 columns) {
  auto* cells = reinterpret_cast<uint4*>(cell(call, own_rank(), 4 * lane(), first));
  for (u32 i = 0; i < columns; ++i) cells[i * kTmemLanes / 4] = {kPoison, kPoison, kPoison, kPoison};
}

// The highest free columns are taken, so that a kernel which ignores the address fails unless it takes them all.
INSTRUCTION void model_alloc(Launch* launch, u32 site, u32 group, u32 result, u32 columns) {
  const Call call = begin(launch, site);
  require_group(call, group);
  Cta& cta = call.cta();
  const bool is_legal = columns >= kColumnBlock && columns <= kTmemColumns && __popc(columns) == 1;
  call.require(is_legal && !cta.has_relinquished, Fault::kAllocation);
  int first = kTmemColumns - columns;
  while (first >= 0 && cta.allocated & blocks_of(first, columns)) first -= columns;
  call.require(first >= 0, Fault::kAllocation);
  poison_columns(call, first, columns);
  Lanes{kWholeWarp}.sync();
  if (lane() == 0) {
    atomicOr(&cta.allocated, blocks_of(first, columns));
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(result), "r"(first) : "memory");
  }
  Lanes{kWholeWarp}.sync();
}

INSTRUCTION void model_relinquish(Launch* launch, u32 site, u32 group) {
  const Call call = begin(launch, site);
  require_group(call, group);
  call.cta().has_relinquished = true;
}

INSTRUCTION void model_dealloc(Launch* launch, u32 site, u32 group, u32 address, u32 columns) {
  const Call call = begin(launch, site);
  require_group(call, group);
  call.require(columns >= kColumnBlock && __popc(columns) == 1 && address % columns == 0, Fault::kAllocation);
  require_allocated(call, own_rank(), address, columns);
  const MmaQueue& queue = call.cta(own_rank() / group * group).queue;
  call.require(peek(queue.finished) == peek(queue.issued), Fault::kFreedInUse);
  poison_columns(call, address, columns);
  Lanes{kWholeWarp}.sync();
  atomicAnd(&call.cta().allocated, ~blocks_of(address, columns));
}

// In the shape 32x32b, a warp reaches the lanes from 32 * (warp % 4) on, and each of its threads has one of them.
inline u32* own_cells(Call call, u32 address, u32 columns) {
  call.require(__shfl_sync(kWholeWarp, address, 0) == address, Fault::kDivergent);
  call.require(address >> 16 == warp() % 4 * 32, Fault::kWrongLanes);
  require_allocated(call, own_rank(), address & 0xffff, columns);
  const u32 own = call.spoiled(Spoiling::kLanesReversed) ? 31 - lane() : lane();
  return cell(call, own_rank(), (address >> 16) + own, address & 0xffff);
}

// Returns the thread's first cell. The rewritten PTX reads the cells: at once, or in the late mode at the wait.
INSTRUCTION u32* model_load(Launch* launch, u32 site, u32 address, u32 columns) {
  return own_cells(begin(launch, site), address, columns);
}

// Returns whether the rewritten PTX is to finish its late loads.
INSTRUCTION u32 model_wait_loads(Launch* launch, u32 site) { return !begin(launch, site).is_removed(); }

// Returns where the rewritten PTX is to write. In the late mode, the cells themselves are poison until the wait.
INSTRUCTION u32* model_store(Launch* launch, u32 site, u32 address, u32 columns) {
  const Call call = begin(launch, site);
  u32* cells = own_cells(call, address, columns);
  if (!launch->late_copies) return cells;
  for (u32 i = 0; i < columns; ++i) cells[i * kTmemLanes] = kPoison;
  for (u32 i = lane(); i < columns; i += 32) {
    const u32 column = (address & 0xffff) + i;
    atomicOr(&call.cta().stored_columns[warp()][column / 32], 1u << column % 32);
  }
  return cells + kPlaneCells;
}

INSTRUCTION void model_wait_stores(Launch* launch, u32 site) {
  const Call call = begin(launch, site);
  if (call.is_removed()) return;
  const Lanes lanes{kWholeWarp};
  lanes.sync();
  u32* stored = call.cta().stored_columns[warp()];
#pragma unroll 1
  for (u32 block = 0; block < kTmemColumns / 32; ++block) {
    for (u32 left = stored[block]; left; left &= left - 1) {
      u32* target = cell(call, own_rank(), threadIdx.x % kTmemLanes, 32 * block + __ffs(left) - 1);
      *target = target[kPlaneCells];
    }
  }
  lanes.sync();
  if (lane() < kTmemColumns / 32) stored[lane()] = 0;
  lanes.sync();
}
