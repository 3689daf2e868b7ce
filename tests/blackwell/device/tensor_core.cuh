// The arithmetic of tcgen05.mma, and the queue in which MMAs wait for it.
//
// One thread issues an MMA, and alone it would take milliseconds. So a warp that idles in a wait does the work, and the
// thread that needs the result does it only if no such warp turns up.
#pragma once

#include "numbers.cuh"
#include "tensor_memory.cuh"

// The fields of the instruction descriptor that the model honours. The host refuses any other value of the rest.
struct Instruction {
  u32 bits;

  bool is_bf16() const { return bits >> 7 & 1; }
  bool a_is_mn_major() const { return bits >> 15 & 1; }
  bool b_is_mn_major() const { return bits >> 16 & 1; }
  u32 n() const { return (bits >> 17 & 63) * 8; }
  u32 m() const { return (bits >> 24 & 31) * 16; }
};

// The 32 bytes of K that one MMA takes from a row of A or of B.
struct Row {
  u32 words[8];
};

// An operand in one CTA's shared memory. It consists of atoms of 8 lines of 128 bytes, with the 128-byte swizzle.
struct SharedOperand {
  Call call;
  u64 descriptor;
  u32 rank;
  bool is_mn_major;

  u32 start() const { return (descriptor & 0x3fff) << 4; }
  u32 leading_bytes() const { return (descriptor >> 16 & 0x3fff) << 4; }
  u32 stride_bytes() const { return (descriptor >> 32 & 0x3fff) << 4; }

  u32 address(u32 atom_offset, u32 line, u32 byte) const {
    const u32 plain = start() + atom_offset + 128 * line + byte;
    call.require(plain - kReservedSharedBytes < dynamic_shared_bytes(), Fault::kOutsideShared);
    return in_cta(call.spoiled(Spoiling::kNoSwizzle) ? plain : plain ^ (plain >> 7 & 7) << 4, rank);
  }

  // A line is a row. The stride byte offset leads to the next 8 rows.
  Row k_major_row(u32 row) const {
    Row found;
    for (u32 half = 0; half < 2; ++half) {
      u32* words = found.words + 4 * half;
      asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(address(row / 8 * stride_bytes(), row % 8, 16 * half)));
    }
    return found;
  }

  // A line has one 16-bit value of each of 64 rows. The stride byte offset leads to the next 8 values of K, and the
  // leading byte offset to the next 64 rows.
  Row mn_major_row(u32 row) const {
    const bool exchanged = call.spoiled(Spoiling::kStridesExchanged);
    const u32 row_step = exchanged ? stride_bytes() : leading_bytes();
    const u32 k_step = exchanged ? leading_bytes() : stride_bytes();
    u32 addresses[16], values[16];
    for (u32 k = 0; k < 16; ++k) addresses[k] = address(row / 64 * row_step + k / 8 * k_step, k % 8, row % 64 * 2);
    for (u32 k = 0; k < 16; ++k) asm volatile("ld.shared::cluster.u16 %0, [%1];" : "=r"(values[k]) : "r"(addresses[k]));
    Row found;
    for (u32 i = 0; i < 8; ++i) found.words[i] = values[2 * i] | values[2 * i + 1] << 16;
    return found;
  }

  Row row(u32 index) const {
    return is_mn_major && !call.spoiled(Spoiling::kAlwaysKMajor) ? mn_major_row(index) : k_major_row(index);
  }
};

// A row of A in tensor memory is 8 columns of the row's lane, each with its first value in the low half.
inline Row tensor_memory_row(Call call, u32 rank, u32 row, u32 column) {
  Row found;
  for (u32 i = 0; i < 8; ++i) {
    const u32 word = *cell(call, rank, row, column + i);
    found.words[i] = call.spoiled(Spoiling::kPackingExchanged) ? word >> 16 | word << 16 : word;
  }
  return found;
}

template <int kBits, float (*kValue)(u32)>
float dot(const Row& a, const Row& b) {
  float sum = 0;
#pragma unroll
  for (u32 bit = 0; bit < 256; bit += kBits) {
    sum += kValue(a.words[bit / 32] >> bit % 32) * kValue(b.words[bit / 32] >> bit % 32);
  }
  return sum;
}

// Each CTA of the group holds 128 rows of A and of the accumulators, where row m is lane m, and an equal part of B.
template <int kBits, float (*kValue)(u32)>
void multiply(Call call, const Mma& mma, u32 first_rank, Lanes lanes) {
  const Instruction instruction{mma.instruction};
  const u32 group = instruction.m() / kTmemLanes, part_rows = instruction.n() / group;
  const bool accumulate =
      call.spoiled(Spoiling::kAlwaysAccumulate) || (mma.accumulate && !call.spoiled(Spoiling::kNeverAccumulate));
  for (u32 m = lanes.index(); m < instruction.m(); m += lanes.count()) {
    call.exit_after_fault();
    const u32 rank = first_rank + m / kTmemLanes, row = m % kTmemLanes;
    require_allocated(call, rank, mma.accumulators, instruction.n());
    if (mma.a_in_tensor_memory) require_allocated(call, rank, mma.a, 8);
    const Row a = mma.a_in_tensor_memory ? tensor_memory_row(call, rank, row, mma.a)
                                         : SharedOperand{call, mma.a, rank, instruction.a_is_mn_major()}.row(row);
    auto* accumulator = reinterpret_cast<float*>(cell(call, rank, row, mma.accumulators));
#pragma unroll 1
    for (u32 part = 0; part < group; ++part) {
      const u32 holder = call.spoiled(Spoiling::kHalvesExchanged) ? group - 1 - part : part;
      const SharedOperand b{call, mma.b, first_rank + holder, instruction.b_is_mn_major()};
#pragma unroll 1
      for (u32 n = 0; n < part_rows; ++n, accumulator += kTmemLanes) {
        const float sum = dot<kBits, kValue>(a, b.row(n));
        if (accumulate) {  // a reduction does not wait for memory, as a load would
          asm volatile("red.global.add.f32 [%0], %1;" ::"l"(accumulator), "f"(sum));
        } else {
          asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(accumulator), "f"(sum));
        }
      }
    }
  }
}

// Runs the wanted MMAs that the CTA of this rank has issued, unless other lanes are doing so.
__noinline__ void run_wanted_mmas(Launch* launch, u32 rank, Lanes lanes) {
  Call call{*launch, 0};
  MmaQueue& queue = call.cta(rank).queue;
  const bool has_work = peek(queue.finished) < peek(queue.wanted);
  if (!call.from_first(lanes, lanes.is_first() && has_work && atomicExch(&queue.lock, 1) == 0)) return;
  lanes.sync();
  for (u32 next = queue.finished; next < call.from_first(lanes, peek(queue.wanted)); ++next) {
    lanes.sync();
    const Mma mma = queue.slots[next % MmaQueue::kSlots];
    call.site = mma.site;
    if (mma.is_fp8) {
      multiply<8, from_e4m3>(call, mma, rank, lanes);
    } else if (Instruction{mma.instruction}.is_bf16() != call.spoiled(Spoiling::kTypesExchanged)) {
      multiply<16, from_bf16>(call, mma, rank, lanes);
    } else {
      multiply<16, from_fp16>(call, mma, rank, lanes);
    }
    lanes.sync();
    if (lanes.is_first()) atomicExch(&queue.finished, next + 1), call.note_progress();
  }
  lanes.sync();
  if (lanes.is_first()) atomicExch(&queue.lock, 0);
}

// Returns once the first `count` MMAs that the CTA of this rank issued have finished.
inline void finish_mmas(Call call, u32 rank, u32 count, Lanes lanes) {
  constexpr u32 kPatiencePolls = 500;
  MmaQueue& queue = call.cta(rank).queue;
  atomicMax(&queue.wanted, count);
  for (u32 polls = 0; call.from_first(lanes, peek(queue.finished)) < count; ++polls) {
    if (lanes.mask == kWholeWarp || polls > kPatiencePolls) run_wanted_mmas(&call.launch, rank, lanes);
    __nanosleep(200);
  }
  __threadfence();
}

// A commit covers the MMAs of its own thread only. The model has one queue, so it requires one thread.
inline void require_issuer(Call call, u32 group) {
  require_group(call, group);
  const u32 before = atomicExch(&call.cta().queue.issuer, threadIdx.x + 1);
  call.require((before == 0 || before == threadIdx.x + 1) && own_rank() % group == 0, Fault::kWrongIssuer);
}

// Adds the MMA's descriptors, less their addresses and strides, to the set that the host compares with calibration's.
inline void record_descriptors(Call call, const Mma& mma) {
  constexpr u64 kModeBits = ~0x3fff'3fff'3fffull, kInUse = 1;
  const auto holds = [](u64& word, u64 value) {
    const u64 before = peek(word) ? peek(word) : atomicCAS(&word, 0, value);
    return before == 0 || before == value;
  };
#pragma unroll 1
  for (u64* entry : call.launch.descriptors) {
    if (holds(entry[0], u64(mma.site) << 32 | mma.instruction) && holds(entry[1], mma.a & kModeBits | kInUse) &&
        holds(entry[2], mma.b & kModeBits | kInUse)) {
      return;
    }
  }
  call.require(false, Fault::kOverflow);
}

INSTRUCTION void model_mma(Launch* launch, u32 site, u32 group, u32 is_fp8, u32 a_in_tensor_memory, u32 accumulators,
                           u64 a, u64 b, u32 instruction_bits, u32 disabled_lanes, u32 accumulate) {
  const Call call = begin(launch, site);
  const Mma mma{a, b, site, accumulators, instruction_bits, accumulate, is_fp8, a_in_tensor_memory};
  record_descriptors(call, mma);
  require_issuer(call, group);
  const Instruction instruction{instruction_bits};
  call.require(instruction.m() == kTmemLanes * group && instruction.n() && !disabled_lanes, Fault::kUnmodelledValue);
  call.require(accumulators >> 16 == 0 && (!a_in_tensor_memory || a >> 16 == 0), Fault::kWrongLanes);
  MmaQueue& queue = call.cta().queue;
  const u32 index = queue.issued;
  call.require(index - peek(queue.finished) < MmaQueue::kSlots, Fault::kOverflow);
  queue.slots[index % MmaQueue::kSlots] = mma;
  __threadfence();
  atomicExch(&queue.issued, index + 1);
  if (!launch->late) finish_mmas(call, own_rank(), index + 1, Lanes::alone());
}
