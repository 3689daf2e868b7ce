// The errors that launchers throw.
#pragma once

#include <cuda_runtime_api.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace cutegen::host {

// An argument breaks a rule. Nothing has been launched.
struct ArgumentError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The CUDA runtime or the driver has refused a call.
struct CudaError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

namespace detail {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

// The message is put together only if it is needed.
template <class... Parts>
void require(bool holds, const Parts&... message) {
  if (!holds) throw ArgumentError(text(message...));
}

template <class... Parts>
void check(cudaError_t status, const Parts&... action) {
  if (status != cudaSuccess) throw CudaError(text("could not ", action..., ": ", cudaGetErrorString(status)));
}

}  // namespace detail
}  // namespace cutegen::host
