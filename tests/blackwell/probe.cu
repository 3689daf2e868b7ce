// A tiny tcgen05 kernel that can make one mistake, to test the model's rules. probe.py lists the mistakes.
//
// One MMA multiplies ones in tensor memory by twos in shared memory, over a K of 16. Every result is thus 32.
using u32 = unsigned;
using u64 = unsigned long long;

struct Shared {
  u32 b[16 * 32];  // 16 rows of 128 bytes
  u64 barrier;
  u32 base;
};

template <class T>
u32 address_of(T& object) {
  return __cvta_generic_to_shared(&object);
}

void wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

void commit(u32 barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier));
}

void multiply(Shared& shared, u32 a, Mistake mistake) {
  const u32 n = mistake == kUncalibratedN ? 24 : 16;
  const u32 instruction = 1 << 4 | 1 << 7 | 1 << 10 | n / 8 << 17 | 128 / 16 << 24;
  const u64 swizzle = mistake == kUncalibratedSwizzle ? 4 : 2;
  const u32 start = address_of(shared.b) + (mistake == kOperandOutside ? 4096 : 0);
  const u64 b = start >> 4 | 1024ull >> 4 << 32 | 1ull << 46 | swizzle << 61;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, 0, 0; "
      "tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, {%4, %4, %4, %4}, p; }" ::"r"(shared.base),
      "r"(a), "l"(b), "r"(instruction), "r"(u32(mistake == kDisabledLanes)));
}

extern "C" __global__ void __launch_bounds__(128) probe(float* out, Mistake mistake) {
  extern __shared__ __align__(1024) Shared memory[];
  Shared& shared = memory[0];
  const u32 thread = threadIdx.x, barrier = address_of(shared.barrier);
  for (u32 i = thread; i < 16 * 32; i += 128) shared.b[i] = 0x40004000;
  if (thread == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier));
  if (thread < 32) {
    asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(address_of(shared.base)),
                 "r"(mistake == kOddAllocation ? 48 : 64)
                 : "memory");
  }
  __syncthreads();
  const u32 base = mistake == kAssumedBase ? 0 : shared.base;
  const u32 lanes = base + (mistake == kOtherQuarter ? 0 : thread / 32 * 32 << 16);
  for (u32 column = 32; column < 40; column += 2) {
    asm volatile("tcgen05.st.sync.aligned.32x32b.x2.b32 [%0], {%1, %1};" ::"r"(lanes + column), "r"(0x3f803f80));
  }
  if (mistake != kNoStoreWait) asm volatile("tcgen05.wait::st.sync.aligned;");
  __syncthreads();

  if (thread == 0) multiply(shared, base + 32, mistake);
  __syncthreads();
  if (thread == (mistake == kSecondIssuer) && mistake != kNoCommit) commit(barrier);
  if (thread == 0 && mistake == kUnseenPhase) commit(barrier);
  __syncthreads();
  if (mistake != kNoMmaWait) wait(barrier, 0);

  float first, second;
  const u32 column = mistake == kPastTheEnd ? 63 : mistake == kOwnColumn ? thread % 2 : 0;
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x2.b32 {%0, %1}, [%2];"
               : "=f"(first), "=f"(second)
               : "r"(lanes + column));
  if (mistake != kNoLoadWait) asm volatile("tcgen05.wait::ld.sync.aligned;" : "+f"(first), "+f"(second));
  out[thread] = (first + second) / 2;
  __syncthreads();
  if (thread < 32 && mistake != kNoDeallocation) {
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 64;" ::"r"(base));
  }
}
