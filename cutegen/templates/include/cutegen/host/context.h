// The stream that launchers use, with the scratch memory of its kernels.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "cutegen/host/arguments.h"

namespace cutegen::host {

// The settings of cutegen.configure that shape a launch.
struct Settings {
  int sm_count = 0;              // the SMs that a grid may take, or 0 for all
  bool batch_invariant = false;  // a token's bits must not depend on the rest of its batch
  int largest_cluster = 8;       // in CTAs; a green context may hold only smaller clusters
};

namespace detail {

// The GPU that a grid is worked out for, as in core/choice.py.
struct Machine {
  Int sm_count, largest_cluster;
  bool shared;  // other work has the remaining SMs
  bool batch_invariant;

  Int room(Int resident_ctas) const { return sm_count * (shared ? 1 : resident_ctas); }
  bool runs_cluster(Int ctas) const { return ctas <= min(largest_cluster, sm_count); }
};

struct Kernel {
  const char* name;
  const void* entry;
  int threads, shared_bytes;
  bool is_dependent;  // it may start early, by programmatic dependent launch
};

// Allocates zeroed memory, without waiting for other streams or disturbing a graph capture.
inline void* zeroed_memory(Int bytes) {
  void* memory = nullptr;
  cudaStream_t own = nullptr;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "allocate scratch memory");
  cudaError_t status = cudaMalloc(&memory, bytes);
  if (!status) status = cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking);
  if (!status) status = cudaMemsetAsync(memory, 0, bytes, own);
  if (!status) status = cudaStreamSynchronize(own);
  if (own) cudaStreamDestroy(own);
  if (status && memory) cudaFree(memory);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check(status, "allocate ", bytes, " bytes of scratch memory");
  return memory;
}

class Queue {
 public:
  Queue(cudaStream_t stream, const Settings& settings) : stream_(stream) {
    require_between("sm_count", settings.sm_count, 0, kInt32Max);
    require_between("largest_cluster", settings.largest_cluster, 1, kInt32Max);
    int whole = 0;
    check(cudaGetDevice(&device_), "find the current GPU");
    check(cudaDeviceGetAttribute(&whole, cudaDevAttrMultiProcessorCount, device_), "count the GPU's SMs");
    const int sm_count = settings.sm_count ? min(settings.sm_count, whole) : whole;
    machine = {sm_count, min(settings.largest_cluster, 8), sm_count < whole, settings.batch_invariant};
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue() {
    for (void* memory : allocations_) cudaFree(memory);
  }

  // Returns atomic counters, which are zero between launches because their kernels reset them.
  View counters(Int words) { return {"counters", "", true, reserve(words, 4 * words), 4, {words}, {1}}; }

  // Returns room for 32-bit values that need not outlast a call. It may hold anything.
  View workspace(Int words) {
    return words ? View{"workspace", "", true, reserve(kWorkspace, 4 * words), 4, {words}, {1}} : View{};
  }

  template <class... Values>
  void launch(const Kernel& kernel, Int ctas, Int cluster_ctas, const Values&... values) {
    require_own_device();
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {dim3(int32("the number of CTAs", ctas)),
                                 dim3(kernel.threads),
                                 size_t(kernel.shared_bytes),
                                 stream_,
                                 attributes,
                                 0};
    if (kernel.is_dependent) {
      attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster_ctas > 1) {
      attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
      attributes[config.numAttrs++].val.clusterDim = {unsigned(cluster_ctas), 1, 1};
    }
    if (!prepared_.count(kernel.entry)) {
      check(cudaFuncSetAttribute(kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes),
            "give ", kernel.name, " its shared memory");
      prepared_.insert(kernel.entry);
    }
    void* table[] = {const_cast<Values*>(&values)...};
    check(cudaLaunchKernelExC(&config, kernel.entry, table), "launch ", kernel.name);
  }

  Machine machine;

 private:
  static constexpr Int kWorkspace = 0;  // any other purpose is a number of counters

  struct Block {
    uintptr_t address = 0;
    Int bytes = 0;
  };

  void require_own_device() const {
    int current = 0;
    check(cudaGetDevice(&current), "find the current GPU");
    require(current == device_, "the current GPU is ", current, "; it must be the context's, which is ", device_);
  }

  // Graphs may be replayed at the same time, so each capture has memory of its own. A block that has become too small
  // stays allocated, since a kernel or a graph may still use it. Doubling bounds that waste.
  uintptr_t reserve(Int purpose, Int bytes) {
    require_own_device();
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    if (stream_) check(cudaStreamGetCaptureInfo(stream_, &status, &capture), "query the stream");
    Block& block = blocks_[{status == cudaStreamCaptureStatusNone ? std::nullopt : std::optional(capture), purpose}];
    if (block.bytes < bytes) {
      const Int grown = max(bytes, 2 * block.bytes);
      allocations_.push_back(zeroed_memory(grown));
      block = {reinterpret_cast<uintptr_t>(allocations_.back()), grown};
    }
    return block.address;
  }

  cudaStream_t stream_;
  int device_ = 0;
  std::map<std::pair<std::optional<unsigned long long>, Int>, Block> blocks_;
  std::vector<void*> allocations_;
  std::set<const void*> prepared_;
};

}  // namespace detail

// Launches go to one stream of the GPU that is current when the context is made. The context allocates their workspace
// and counters at first use, so it must outlive its kernels and any graph that captured them. One thread at a time may
// use it.
class Context {
 public:
  explicit Context(cudaStream_t stream = nullptr, const Settings& settings = {}) : queue_(stream, settings) {}

  friend detail::Queue& queue_of(Context& context) { return context.queue_; }

 private:
  detail::Queue queue_;
};

}  // namespace cutegen::host
