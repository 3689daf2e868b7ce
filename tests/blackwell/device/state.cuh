// The model's state, which lives in global memory, and what every modelled instruction does first.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;

// A function that rewritten PTX calls. Its first two arguments are always the launch and the instruction's site.
#define INSTRUCTION extern "C" __device__ __noinline__

// state.py reads the two enumerations, and takes each comment as the message or the description.
enum class Fault : u32 {
  kNone,             // no fault
  kDeadlock,         // a wait never ends
  kUnseenPhase,      // an arrival belongs to an mbarrier's next phase, but no wait has seen the last phase complete
  kUnknownBarrier,   // an mbarrier was not initialized, or lies a multiple of 8 KB from another
  kUnknownMap,       // a TMA load names a tensor map that is not among the kernel's arguments
  kMisalignedLoad,   // a TMA load's box or target is misaligned
  kOverflow,         // more operations are in flight than the model can hold
  kAllocation,       // an allocation of tensor memory is illegal, or a deallocation does not match it
  kLeak,             // a CTA exits with tensor memory allocated
  kFreedInUse,       // tensor memory is deallocated while an MMA is in flight
  kUnallocated,      // an access reaches columns of tensor memory that are not allocated
  kWrongLanes,       // an access does not start at the first lane that its warp or its MMA may reach
  kDivergent,        // the threads of a warp give different addresses in tensor memory
  kWrongIssuer,      // a second thread of a CTA, or the odd CTA of a pair, issues an MMA or a commit
  kMixedGroups,      // a kernel mixes cta_group::1 and cta_group::2, or a pair is not in one cluster
  kOutsideShared,    // an MMA's operand lies outside shared memory
  kUnmodelledValue,  // an MMA's shape, its mask of lanes or a scale selector has a value that the model lacks
  kStrayBits,        // a byte that holds an e2m1 code has bits set outside 2 to 5
};

// The deliberate errors, each of which a calibration kernel must expose.
enum class Spoiling : u32 {
  kNone,                // no error
  kNoSwizzle,           // an MMA reads its operands without the swizzle
  kStridesExchanged,    // the leading and stride byte offsets of an MN-major operand are exchanged
  kAlwaysKMajor,        // an MMA ignores its transpose bits
  kTypesExchanged,      // bf16 is read as fp16, and fp16 as bf16
  kNeverAccumulate,     // an MMA overwrites its accumulators
  kAlwaysAccumulate,    // an MMA never overwrites its accumulators
  kHalvesExchanged,     // each CTA of a pair holds the other half of B
  kPackingExchanged,    // the two values of A in a column of tensor memory are exchanged
  kLanesReversed,       // a warp's threads take its lanes of tensor memory in reverse order
  kNoMulticast,         // a commit arrives only in the CTA that issues it
  kOwnBarrier,          // a pair's TMA load counts on the barrier of the CTA that issues it
  kUnswizzledLoads,     // a modelled TMA load writes its box without the swizzle
  kRowScalesExchanged,  // the scales of A's rows g and g + 8 are exchanged
  kColumnScaleLane,     // the scales of B come from the first quad only
  kScaleBytesReversed,  // the bytes of a scale register run against K
  kScaleBias,           // an exponent byte of 128, not 127, means 1
  kCodeInLowBits,       // an e2m1 code in a byte is in bits 0 to 3
  kUnpackReversed,      // ldmatrix unpacks the high half of a byte first
};

constexpr u32 kWholeWarp = ~0u;
constexpr u32 kReservedSharedBytes = 1024;  // the driver's, ahead of the kernel's own
constexpr u32 kPoison = ~0u;                // a NaN in fp32, bf16, fp16 and e4m3

// What the host encoded in one tensor map. Dimensions run innermost first, and those that the map lacks have size 1.
struct TensorMap {
  u64 key;  // a hash of the encoded map
  const char* address;
  u64 stride_bytes[5];
  u32 sizes[5], box[5];
  u32 swizzle_bytes;
};

struct Cta;

// The settings of one launch, and its report. state.py declares the same structure.
struct Launch {
  u32 late_copies;  // the late mode of tensor memory's loads and stores; the rewritten PTX reads it too
  u32 late;
  Spoiling spoiling;
  u32 removed_site;
  u32 slow_warps;  // a mask of the warps of each CTA that sleep before each modelled instruction
  u32 progress;    // it grows while the kernel is not deadlocked
  Cta* ctas;
  u32* tensor_memory;
  TensorMap maps[8];
  Fault fault;
  u32 fault_site, fault_cta, fault_thread;
  u32 warps_at[512];       // for each site, a mask of the warps that reached it
  u64 descriptors[64][3];  // the distinct descriptors of the MMAs: see record_descriptors
};

// A TMA load or a commit that has been issued, and that finishes when a thread waits on its barrier.
struct Pending {
  u32 in_use;
  u32 next;  // 1 + the index of the barrier's previous operation, or 0
  u32 site;
  u32 issuer, mma_count;  // a commit's: the rank of its CTA, and how many MMAs that CTA had issued
  const TensorMap* map;   // a tensor load's
  const char* source;     // a bulk copy's
  u32 target, bytes;      // `bytes` is 0 for a commit
  int coordinates[5];
};

// What the model knows about an mbarrier. The mbarrier itself is Hopper's.
struct Barrier {
  u32 offset, arrivals_per_phase;
  u32 arrivals, seen_phases;
  u32 pending;  // 1 + the index of its latest pending operation, or 0
};

struct Mma {
  u64 a, b;  // descriptors of shared memory; with `a_in_tensor_memory`, `a` is an address there
  u32 site, accumulators, instruction, accumulate, is_fp8, a_in_tensor_memory;
};

// The MMAs run in order: finished <= wanted <= issued.
struct MmaQueue {
  static constexpr u32 kSlots = 256;
  u32 issuer;  // 1 + the thread that issues
  u32 issued, wanted, finished, lock;
  Mma slots[kSlots];
};

struct Cta {
  static constexpr u32 kBarriers = 1024, kPending = 512;
  u32 exited_threads;
  u32 named_barriers[16];
  u32 seen_progress[32], idle_polls[32];  // of each warp
  u32 group;                              // the kernel's cta_group, once it has used one
  u32 allocated;                          // a mask of the blocks of 32 columns
  u32 has_relinquished;
  u32 stored_columns[32][16];  // for each warp, a mask of the columns of the stores that it has not waited for
  Barrier barriers[kBarriers];
  u32 pending_cursor;
  Pending pending[kPending];
  MmaQueue queue;
};
static_assert(sizeof(Cta) <= CTA_STATE_BYTES && sizeof(Launch) == LAUNCH_BYTES);

template <class T>
T peek(const T& value) {
  return *static_cast<const volatile T*>(&value);
}

#define SPECIAL_REGISTER(function, name)         \
  inline u32 function() {                        \
    u32 value;                                   \
    asm("mov.u32 %0, %" name ";" : "=r"(value)); \
    return value;                                \
  }
SPECIAL_REGISTER(own_rank, "%cluster_ctarank")
SPECIAL_REGISTER(cluster_ctas, "%cluster_nctarank")
SPECIAL_REGISTER(cluster_x, "%clusterid.x")
SPECIAL_REGISTER(cluster_y, "%clusterid.y")
SPECIAL_REGISTER(clusters_x, "%nclusterid.x")
SPECIAL_REGISTER(dynamic_shared_bytes, "%dynamic_smem_size")

inline u32 lane() { return threadIdx.x % 32; }
inline u32 warp() { return threadIdx.x / 32; }
inline u32 cta_index(u32 rank) { return (cluster_y() * clusters_x() + cluster_x()) * cluster_ctas() + rank; }

// Hopper, like Blackwell, keeps a CTA's rank above bit 24 of a shared::cluster address.
inline u32 rank_of(u32 address) { return address >> 24; }
inline u32 offset_of(u32 address) { return address & 0xffffff; }
inline u32 in_cta(u32 address, u32 rank) { return offset_of(address) | rank << 24; }

// The lanes of a warp that share a piece of work.
struct Lanes {
  u32 mask;

  static Lanes alone() { return {1u << lane()}; }
  u32 count() const { return __popc(mask); }
  u32 index() const { return __popc(mask & (1u << lane()) - 1); }
  bool is_first() const { return index() == 0; }

  // Orders the memory accesses of all these lanes before it with those after it.
  void sync() const {
    __threadfence();
    __syncwarp(mask);
    __threadfence();
  }
};

// Records the launch's first fault and ends the thread. All other threads then exit at their next modelled instruction,
// which leaves the process able to launch again, as a trap would not.
__noinline__ void fail(Launch* launch, u32 site, Fault fault) {
  if (atomicCAS(reinterpret_cast<u32*>(&launch->fault), 0, u32(fault)) == 0) {
    launch->fault_site = site, launch->fault_cta = cta_index(own_rank()), launch->fault_thread = threadIdx.x;
  }
  // The pause keeps this CTA's shared memory alive until its peers have noticed the fault too.
#pragma unroll 1
  for (int i = 0; i < 20; ++i) __nanosleep(100'000);
  asm volatile("exit;");
}

// One thread's execution of one modelled instruction.
struct Call {
  Launch& launch;
  u32 site;

  Cta& cta(u32 rank = own_rank()) const { return launch.ctas[cta_index(rank)]; }
  bool spoiled(Spoiling how) const { return launch.spoiling == how; }
  bool is_removed() const { return launch.removed_site == site; }
  bool is_slow() const { return launch.slow_warps >> warp() & 1; }
  void note_progress() const { atomicAdd(&launch.progress, 1); }

  void require(bool condition, Fault fault) const {
    if (!condition) fail(&launch, site, fault);
  }

  void exit_after_fault() const { require(peek(launch.fault) == Fault::kNone, Fault::kNone); }

  // Returns the first lane's value. That lane may have exited after a fault, and its value is then undefined.
  u32 from_first(Lanes lanes, u32 value) const {
    value = __shfl_sync(lanes.mask, value, __ffs(lanes.mask) - 1);
    exit_after_fault();
    return value;
  }

  void note_reached() const {
    if (!(peek(launch.warps_at[site]) >> warp() & 1)) atomicOr(&launch.warps_at[site], 1u << warp());
  }
};

// Begins an instruction that takes part in synchronization.
inline Call begin(Launch* launch, u32 site) {
  const Call call{*launch, site};
  call.note_reached();
  if (call.is_slow()) __nanosleep(SLOW_NANOSECONDS);
  call.exit_after_fault();
  __threadfence();  // tensor memory is global memory here, which an mbarrier alone would not order
  return call;
}
