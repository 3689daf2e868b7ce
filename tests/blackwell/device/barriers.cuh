// Waits, arrivals, and the operations that finish at a wait.
//
// In the late mode a commit or a TMA load joins its mbarrier's list of pending operations, and nothing more happens
// until a thread finds that barrier incomplete. A kernel that skips the wait therefore never gets the data.
#pragma once

#include "tensor_core.cuh"
#include "tma.cuh"

inline Barrier& slot_of(Call call, u32 address) {
  return call.cta(rank_of(address)).barriers[offset_of(address) / 8 % Cta::kBarriers];
}

inline Barrier& barrier_at(Call call, u32 address) {
  call.require(rank_of(address) < cluster_ctas() && slot_of(call, address).offset == offset_of(address),
               Fault::kUnknownBarrier);
  return slot_of(call, address);
}

// The rewritten PTX initializes Hopper's mbarrier after this.
INSTRUCTION void model_init(Launch* launch, u32 site, u32 address, u32 arrivals) {
  const Call call = begin(launch, site);
  Barrier& barrier = slot_of(call, address);
  call.require(barrier.offset == 0 || barrier.offset == offset_of(address), Fault::kUnknownBarrier);
  barrier = {offset_of(address), arrivals};
  __threadfence();
}

// The PTX manual requires that some wait sees each phase complete before the next phase gets an arrival. This also
// keeps a kernel that lacks a wait from overflowing Hopper's mbarrier, which could end the process.
inline void count_arrivals(Call call, u32 address, u32 count) {
  Barrier& barrier = barrier_at(call, address);
  const u32 phase = (atomicAdd(&barrier.arrivals, count) + count - 1) / barrier.arrivals_per_phase;
  call.require(phase <= peek(barrier.seen_phases), Fault::kUnseenPhase);
  call.note_progress();
}

// The rewritten PTX arrives on Hopper's mbarrier after this.
INSTRUCTION void model_arrive(Launch* launch, u32 site, u32 address, u32 count) {
  count_arrivals(begin(launch, site), address, count);
}

inline void finish(Call call, const Pending& operation, u32 barrier, Lanes lanes) {
  if (operation.bytes) return finish_load(call, operation, barrier, lanes);
  finish_mmas(call, operation.issuer, operation.mma_count, lanes);
  if (lanes.is_first()) {
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
  }
}

// Finishes an operation at once, or in the late mode adds it to its barrier's list.
__noinline__ void start(Launch* launch, Pending operation, u32 barrier) {
  const Call call{*launch, operation.site};
  u32& latest = barrier_at(call, barrier).pending;
  if (!launch->late) return finish(call, operation, barrier, Lanes::alone());
  for (u32 byte = 0; byte < operation.bytes; byte += 16) {
    store_shared(operation.target + byte, {kPoison, kPoison, kPoison, kPoison});
  }
  Cta& owner = call.cta(rank_of(barrier));
  u32 index, tries = 0;
  do {
    call.require(tries++ < Cta::kPending, Fault::kOverflow);
    index = atomicAdd(&owner.pending_cursor, 1) % Cta::kPending;
  } while (atomicExch(&owner.pending[index].in_use, 1));
  operation.in_use = 1;
  do {
    operation.next = peek(latest);
    owner.pending[index] = operation;
    __threadfence();
  } while (atomicCAS(&latest, operation.next, index + 1) != operation.next);
  call.note_progress();
}

inline void finish_pending(Call call, u32 barrier, Lanes lanes) {
  u32& latest = barrier_at(call, barrier).pending;
  u32 next = call.from_first(lanes, lanes.is_first() && peek(latest) ? atomicExch(&latest, 0) : 0);
  while (next) {
    lanes.sync();
    Pending& slot = call.cta().pending[next - 1];
    const Pending operation = slot;
    finish(Call{call.launch, operation.site}, operation, barrier, lanes);
    lanes.sync();
    if (lanes.is_first()) atomicExch(&slot.in_use, 0), call.note_progress();
    next = operation.next;
  }
}

// With a mask of CTAs, the commit arrives on the barrier at this offset in each of them.
INSTRUCTION void model_commit(Launch* launch, u32 site, u32 group, u32 barrier, u32 cta_mask) {
  const Call call = begin(launch, site);
  require_issuer(call, group);
  if (call.is_removed()) return;
  if (!cta_mask || call.spoiled(Spoiling::kNoMulticast)) cta_mask = 1u << rank_of(barrier);
  Pending commit{};
  commit.site = site, commit.issuer = own_rank(), commit.mma_count = call.cta().queue.issued;
  for (; cta_mask; cta_mask &= cta_mask - 1) {
    const u32 address = in_cta(barrier, __ffs(cta_mask) - 1);
    count_arrivals(call, address, 1);
    start(launch, commit, address);
  }
}

// Returns whether the model has taken the load. If not, the rewritten PTX gives it to Hopper's TMA.
INSTRUCTION u32 model_tensor_load(Launch* launch, u32 site, u32 group, u32 target, const u64* map, u32 barrier, int x0,
                                  int x1, int x2, int x3, int x4) {
  const Call call = begin(launch, site);
  if (group == 1 && !launch->late) return false;
  Pending load{0, 0, site, 0, 0, find_map(call, map), nullptr, target, 0, {x0, x1, x2, x3, x4}};
  load.bytes = box_bytes(*load.map);
  call.require(target % 128 == 0 && x0 * load.map->stride_bytes[0] % 16 == 0, Fault::kMisalignedLoad);
  call.require(rank_of(barrier) / group == rank_of(target) / group, Fault::kMixedGroups);
  start(launch, load, call.spoiled(Spoiling::kOwnBarrier) ? in_cta(barrier, own_rank()) : barrier);
  return true;
}

INSTRUCTION u32 model_bulk_load(Launch* launch, u32 site, u32 target, const char* source, u32 bytes, u32 barrier) {
  const Call call = begin(launch, site);
  if (!launch->late || !bytes) return false;
  call.require((target | bytes | u64(source)) % 16 == 0, Fault::kMisalignedLoad);
  start(launch, {0, 0, site, 0, 0, nullptr, source, target, bytes}, barrier);
  return true;
}

// Spends one poll of a wait. Patience is counted in polls, since other processes may take the GPU for any time.
inline void idle(Call call, Lanes lanes) {
  constexpr u32 kPatiencePolls = 50'000;
  if (lanes.mask == kWholeWarp) run_wanted_mmas(&call.launch, own_rank(), lanes);
  Cta& cta = call.cta();
  if (lanes.is_first()) {
    const u32 progress = peek(call.launch.progress);
    const u32 polls = progress == cta.seen_progress[warp()] ? cta.idle_polls[warp()] + 1 : 0;
    cta.seen_progress[warp()] = progress, cta.idle_polls[warp()] = polls;
    call.require(polls < (call.is_slow() ? kPatiencePolls / 50 : kPatiencePolls), Fault::kDeadlock);
  }
  __nanosleep(1000);
  __syncwarp(lanes.mask);
}

// This stands for both mbarrier.try_wait and mbarrier.test_wait.
INSTRUCTION u32 model_try_wait(Launch* launch, u32 site, u32 address, u32 parity) {
  const Lanes lanes{__match_any_sync(__activemask(), 2 * address + (parity & 1))};
  const Call call = begin(launch, site);
  if (call.is_removed()) return true;
  u32& seen_phases = barrier_at(call, address).seen_phases;
  const u32 seen = peek(seen_phases);
  __threadfence();
  u32 passed;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.acquire.cluster.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(passed)
      : "r"(address), "r"(parity)
      : "memory");
  if (!__all_sync(lanes.mask, passed)) {
    finish_pending(call, address, lanes);
    idle(call, lanes);
    return false;
  }
  if (lanes.is_first() && seen % 2 == parity % 2) atomicMax(&seen_phases, seen + 1);
  lanes.sync();
  return true;
}

// bar.sync and bar.arrive. Hopper's own would hang once a fault has made some of their threads exit. The low half of
// the word counts arrived threads, and the high half completed rounds. A `threads` of 0 means all that have not exited.
INSTRUCTION void model_named_barrier(Launch* launch, u32 site, u32 id, u32 threads, u32 waits) {
  const Call call = begin(launch, site);
  if (call.is_removed()) return;
  const Lanes lanes{kWholeWarp};
  u32& word = call.cta().named_barriers[id % 16];
  lanes.sync();
  const u32 round = call.from_first(lanes, lanes.is_first() ? (call.note_progress(), atomicAdd(&word, 32)) : 0) >> 16;
  while (true) {
    const u32 now = call.from_first(lanes, peek(word));
    const u32 expected =
        call.from_first(lanes, threads ? threads : blockDim.x - peek(call.cta().exited_threads) / 32 * 32);
    if (now >> 16 != round) break;
    if ((now & 0xffff) >= expected) {
      if (lanes.is_first()) atomicCAS(&word, now, now + 0x10000 - expected);
    } else if (waits) {
      if (call.is_slow()) __nanosleep(SLOW_NANOSECONDS);
      idle(call, lanes);
    } else {
      break;
    }
  }
  lanes.sync();
}

// Precedes a load that may poll a flag of another CTA, which will never be set if that CTA has exited after a fault.
INSTRUCTION void model_poll(Launch* launch, u32 site) { Call{*launch, site}.exit_after_fault(); }

// Poisons shared memory, where an earlier launch may have left the right data, or a wild tile descriptor.
INSTRUCTION void model_enter(Launch* launch, u32 site) {
  for (u32 byte = 16 * threadIdx.x; byte + 16 <= dynamic_shared_bytes(); byte += 16 * blockDim.x) {
    store_shared(in_cta(kReservedSharedBytes + byte, own_rank()), {kPoison, kPoison, kPoison, kPoison});
  }
  asm volatile("fence.proxy.async;" ::: "memory");  // TMA's writes must come after these
  __syncthreads();
}

INSTRUCTION void model_exit(Launch* launch, u32 site) {
  const Call call = begin(launch, site);
  const bool is_last = atomicAdd(&call.cta().exited_threads, 1) == blockDim.x - 1;
  __threadfence();
  call.require(!is_last || !peek(call.cta().allocated), Fault::kLeak);
}
