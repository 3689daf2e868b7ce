// The tensors that launchers take: an address on the device, with a shape and strides.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <ostream>

#include "cutegen/host/numbers.h"

namespace cutegen::host {

// A shape, or strides in elements, outermost first. A negative index counts from the end.
class Sizes {
 public:
  static constexpr int kMostRank = 6;

  Sizes() = default;
  Sizes(std::initializer_list<int64_t> values) : Sizes(from(values)) {}

  // Takes any range of integers, such as a std::vector.
  template <class Range>
  static Sizes from(const Range& values) {
    Sizes sizes;
    for (const int64_t value : values) sizes.push_back(value);
    return sizes;
  }

  void push_back(int64_t value) {
    detail::require(rank_ < kMostRank, "a tensor has more than ", kMostRank, " dimensions");
    values_[rank_++] = value;
  }

  int rank() const { return rank_; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + rank_; }
  // A dimension that does not exist reads as 0, so that a launcher can name the shape that it expected.
  int64_t operator[](int dim) const { return has(dim) ? values_[dim < 0 ? rank_ + dim : dim] : 0; }
  int64_t& operator[](int dim) {
    detail::require(has(dim), "a tensor of rank ", rank_, " has no dimension ", dim);
    return values_[dim < 0 ? rank_ + dim : dim];
  }
  bool operator==(const Sizes& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

  friend std::ostream& operator<<(std::ostream& stream, const Sizes& sizes) {
    stream << '[';
    for (int dim = 0; dim < sizes.rank_; ++dim) stream << (dim ? ", " : "") << sizes[dim];
    return stream << ']';
  }

 private:
  bool has(int dim) const { return -rank_ <= dim && dim < rank_; }

  int rank_ = 0;
  int64_t values_[kMostRank] = {};
};

namespace detail {

// The product wraps for an absurd shape, which a launcher then refuses.
inline Sizes dense_strides(const Sizes& shape) {
  Sizes strides = shape;
  uint64_t stride = 1;
  for (int dim = shape.rank() - 1; dim >= 0; stride *= uint64_t(shape[dim--])) strides[dim] = int64_t(stride);
  return strides;
}

}  // namespace detail

// A view of device memory that it does not own. One that is default-constructed stands for no tensor.
template <class T>
struct Tensor {
  T* data = nullptr;
  Sizes shape, strides;

  Tensor() = default;
  Tensor(T* first, const Sizes& sizes) : Tensor(first, sizes, detail::dense_strides(sizes)) {}
  Tensor(T* first, const Sizes& sizes, const Sizes& steps) : data(first), shape(sizes), strides(steps) {}

  template <class Mutable, class = std::enable_if_t<std::is_same_v<const Mutable, T>>>
  Tensor(const Tensor<Mutable>& other) : Tensor(other.data, other.shape, other.strides) {}
};

// An input of int32 or int64 elements: lengths, pages, slots or experts.
struct Indices {
  const void* data = nullptr;
  Sizes shape, strides;
  int element_bytes = 4;

  Indices() = default;

  template <class T>
  Indices(T* first, const Sizes& sizes) : Indices(Tensor<T>(first, sizes)) {}

  template <class T>
  Indices(T* first, const Sizes& sizes, const Sizes& steps) : Indices(Tensor<T>(first, sizes, steps)) {}

  template <class T>
  Indices(const Tensor<T>& tensor)
      : data(tensor.data), shape(tensor.shape), strides(tensor.strides), element_bytes(sizeof(T)) {
    static_assert(std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) >= 4, "indices are int32 or int64");
  }
};

}  // namespace cutegen::host
