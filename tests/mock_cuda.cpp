// The calls of the CUDA runtime and driver that launchers make, with no GPU behind them. mock_cuda.py builds this.
#include <cstring>

#include "cutegen/host/context.h"

namespace mock {

// A field of a launcher's Arguments, as Python gives it.
struct Given {
  int64_t is_given, address, element_bytes, rank, shape[6], strides[6];
  double number;
};

using cutegen::host::Sizes;

Sizes sizes(const int64_t* values, int64_t rank) { return Sizes::from(std::vector<int64_t>(values, values + rank)); }

template <class T>
void set(cutegen::host::Tensor<T>& field, const Given& x) {
  if (x.is_given && x.element_bytes != sizeof(T)) throw std::logic_error("the test gives a tensor of another type");
  if (x.is_given) field = {reinterpret_cast<T*>(x.address), sizes(x.shape, x.rank), sizes(x.strides, x.rank)};
}

void set(cutegen::host::Indices& field, const Given& x) {
  cutegen::host::Tensor<const int32_t> narrow;
  cutegen::host::Tensor<const int64_t> wide;
  x.element_bytes == 8 ? (set(wide, x), field = wide) : (set(narrow, x), field = narrow);
}

void set(Sizes& field, const Given& x) { field = sizes(x.shape, x.rank); }

template <class T>
void set(T& field, const Given& x) {
  if (x.is_given) field = x.number;
}

void (*on_launch)(const char* name, const int64_t* config, void** arguments);
int64_t (*on_allocate)(int64_t bytes);
int64_t frees, capture, shared_limit;
std::string error;

// Returns the message of the error that `action` throws, after its kind, or null.
template <class Action>
const char* guarded(Action action) {
  try {
    action();
    return nullptr;
  } catch (const cutegen::host::ArgumentError& thrown) {
    error = std::string("ArgumentError: ") + thrown.what();
  } catch (const std::exception& thrown) {
    error = thrown.what();
  }
  return error.c_str();
}

}  // namespace mock

extern "C" {

void listen(decltype(mock::on_launch) on_launch, decltype(mock::on_allocate) on_allocate) {
  mock::on_launch = on_launch, mock::on_allocate = on_allocate;
}
void set_capture(int64_t id) { mock::capture = id; }
int64_t count_frees() { return mock::frees; }

void* open_context(int64_t stream, int sm_count, bool batch_invariant) {
  return new cutegen::host::Context(reinterpret_cast<cudaStream_t>(stream), {sm_count, batch_invariant});
}
void close_context(cutegen::host::Context* context) { delete context; }

// The map holds every parameter. Its address, its sizes and its bit 85 lie where a real one has them.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  struct {
    uint64_t address, flags;
    uint8_t options[16];
    uint32_t sizes[6];
    uint64_t strides[5];
    uint16_t box[8], steps[8];
  } fields = {uint64_t(address), 1 << (85 - 64), {}, {}, {}, {}, {}};
  static_assert(sizeof(fields) == sizeof(*map));
  const int options[] = {type, int(rank), interleave, swizzle, promotion, fill};
  std::copy(std::begin(options), std::end(options), fields.options);
  bool is_valid = fields.address % 16 == 0;
  for (cuuint32_t dim = 0; dim < rank; ++dim) {
    fields.sizes[dim] = sizes[dim] - 1, fields.box[dim] = box[dim], fields.steps[dim] = steps[dim];
    fields.strides[dim] = dim ? strides[dim - 1] : 0;
    is_valid &= sizes[dim] > 0 && box[dim] > 0 && box[dim] <= 256 && fields.strides[dim] % 16 == 0;
  }
  std::memcpy(map, &fields, sizeof(fields));
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// A kernel's entry point is its name.
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* entry, void** arguments) {
  const dim3 grid = config->gridDim, block = config->blockDim;
  int64_t values[] = {grid.x, block.x, int64_t(config->dynamicSmemBytes), int64_t(config->stream), 0, 1};
  bool is_flat = grid.y * grid.z * block.y * block.z == 1;
  for (const cudaLaunchAttribute& x : std::vector(config->attrs, config->attrs + config->numAttrs)) {
    if (x.id == cudaLaunchAttributeProgrammaticStreamSerialization) {
      values[4] = x.val.programmaticStreamSerializationAllowed;
    } else {
      values[5] = x.val.clusterDim.x;
      is_flat &= x.id == cudaLaunchAttributeClusterDimension && x.val.clusterDim.y * x.val.clusterDim.z == 1;
    }
  }
  if (!is_flat || values[2] != mock::shared_limit) return cudaErrorInvalidValue;
  mock::on_launch(static_cast<const char*>(entry), values, arguments);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) mock::shared_limit = value;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  *function = std::strcmp(name, "cuTensorMapEncodeTiled") ? nullptr : reinterpret_cast<void*>(cuTensorMapEncodeTiled);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  *status = mock::capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, *id = mock::capture;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = reinterpret_cast<void*>(mock::on_allocate(bytes));
  return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}
cudaError_t cudaFree(void*) { return ++mock::frees, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 132, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = 13000, cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned) { return cudaSuccess; }
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the mock refuses"; }
}
