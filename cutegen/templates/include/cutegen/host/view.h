// A tensor as a launcher checks and reshapes it. The views are those of core/tensors.py.
#pragma once

#include <utility>

#include "cutegen/host/tensor.h"

namespace cutegen::host::detail {

constexpr Int kAlignment = 16;  // bytes, for TMA and for vector accesses

inline Sizes slice(const Sizes& sizes, int start, int stop) {
  Sizes part;
  for (int dim = start; dim < stop; ++dim) part.push_back(sizes[dim]);
  return part;
}

inline Sizes join(Sizes left, const Sizes& right) {
  for (const Int value : right) left.push_back(value);
  return left;
}

inline Int product(const Sizes& sizes) {
  Int count = 1;
  for (const Int size : sizes) count *= size;
  return count;
}

// A tensor that was not given passes every check, has only such views, and reaches the kernel as a null pointer.
struct View {
  const char* name = "";
  const char* form = "";  // what its dimensions mean, as in "[M, K]"
  bool is_given = false;
  uintptr_t address = 0;
  Int element_bytes = 1;
  Sizes shape, strides;

  explicit operator bool() const { return is_given; }
  int rank() const { return shape.rank(); }
  Int numel() const { return product(shape); }
  Int row_count() const { return product(slice(shape, 0, rank() - 1)); }

  View view(const Sizes& new_shape, const Sizes& new_strides) const {
    View other = *this;
    other.shape = new_shape, other.strides = new_strides;
    return other;
  }

  View advanced(Int elements) const {
    View other = *this;
    other.address += elements * element_bytes;
    return other;
  }

  // Returns a slice of the last dimension.
  View columns(Int start, Int count) const {
    View other = advanced(start * strides[-1]);
    other.shape[-1] = count;
    return other;
  }

  // Drops the trailing dimensions, which a kernel then addresses as contiguous.
  View leading(int kept) const {
    return view(slice(shape, 0, min(kept, rank())), slice(strides, 0, min(kept, rank())));
  }

  // Adds leading dimensions of size 1.
  View unsqueezed(int new_rank) const {
    return rank() >= new_rank ? *this : view(join({1}, shape), join({0}, strides)).unsqueezed(new_rank);
  }

  // Returns `unsqueezed` with a stride of 0 for each dimension of size 1.
  View broadcast(int new_rank) const {
    View other = *this;
    for (int dim = 0; dim < rank(); ++dim) other.strides[dim] *= shape[dim] > 1;
    return other.unsqueezed(new_rank);
  }

  // Returns the starts of the contiguous rows.
  View rows(int new_rank) const { return leading(rank() - 1).broadcast(new_rank); }

  // Returns the view for a tensor map. TMA checks even the strides of dimensions of size 1.
  View for_tma(int new_rank) const {
    const View starts = rows(new_rank - 1);
    return view(join(starts.shape, {shape[-1]}), join(starts.strides, {1}));
  }

  // Returns the stride of these dimensions taken as one, or -1 if they have none.
  Int merged_stride(int start, int stop) const {
    Int stride = 0;
    for (int dim = start, outer = -1; dim < stop; ++dim) {
      if (shape[dim] <= 1) continue;
      if (outer >= 0 && strides[outer] != shape[dim] * strides[dim]) return -1;
      stride = strides[outer = dim];
    }
    return stride;
  }

  View flattened() const {
    const Int stride = merged_stride(0, rank());
    require_layout(stride >= 0, "its elements must be evenly spaced");
    return view({numel()}, {stride});
  }

  // Whether each row, or head, is contiguous and starts on a multiple of 16 bytes.
  bool has_aligned_rows() const {
    Int low_bits = 0;
    for (const Int stride : rows(0).strides) low_bits |= stride * element_bytes;
    return rank() > 0 && strides[-1] == 1 && (address | low_bits) % kAlignment == 0;
  }

  // The address after the last element.
  uintptr_t end() const {
    Int last = 0;
    for (int dim = 0; dim < rank(); ++dim) last += (shape[dim] - 1) * strides[dim];
    return numel() ? address + (last + 1) * element_bytes : address;
  }

  template <class... Rule>
  void require_sizes(bool holds, const Rule&... rule) const {
    require(holds || !is_given, name, " has shape ", shape, "; ", rule...);
  }

  template <class... Rule>
  void require_layout(bool holds, const Rule&... rule) const {
    const void* start = reinterpret_cast<const void*>(address);
    require(holds || !is_given, name, " has strides ", strides, " and starts at ", start, "; ", rule...);
  }

  void require_rank(int expected) const { require_sizes(rank() == expected, "it must be ", form); }
  void require_shape(const Sizes& expected) const {
    require_sizes(shape == expected, "it must be ", form, " = ", expected);
  }

  void require_broadcasts(const Sizes& full) const {
    bool fits = rank() <= full.rank();
    for (int dim = -1; fits && dim >= -rank(); --dim) fits = shape[dim] == 1 || shape[dim] == full[dim];
    require_sizes(fits, "it must broadcast to ", form, " = ", full);
  }

  void require_aligned_rows() const {
    require_layout(!is_given || has_aligned_rows(), "its rows must be contiguous and start on multiples of 16 bytes");
  }

  void require_contiguous_rows() const {
    require_layout(!is_given || strides[-1] == 1 || shape[-1] <= 1, "its last dimension must be contiguous");
  }

  void require_dense() const {
    const bool is_dense = broadcast(0).strides == view(shape, dense_strides(shape)).broadcast(0).strides;
    require_layout(is_dense && address % kAlignment == 0, "it must be contiguous and start on 16 bytes");
  }
};

inline View optional_input(const char* name, const char* form, const void* data, Int element_bytes, const Sizes& shape,
                           const Sizes& strides) {
  const View tensor{name, form, data || shape.rank(), reinterpret_cast<uintptr_t>(data), element_bytes, shape, strides};
  tensor.require_layout(strides.rank() == shape.rank(), "it must have one stride for each dimension of ", shape);
  double elements = 1, reach = 0;
  for (int dim = 0; dim < shape.rank(); ++dim) {
    tensor.require_sizes(0 <= shape[dim] && shape[dim] <= kLargestSize, "each size must be from 0 to ", kLargestSize);
    tensor.require_layout(strides[dim] >= 0, "no stride may be negative");
    elements *= max(shape[dim], 1);
    reach += double(max(shape[dim], 1)) * strides[dim];
  }
  tensor.require_sizes(max(elements, reach) < 0x1p48, "with its strides, it must span fewer than 2^48 elements");
  tensor.require_layout(data || tensor.numel() == 0, "its address must not be null");
  tensor.require_layout(tensor.address % element_bytes == 0, "its address must be a multiple of its element's size");
  return tensor;
}

template <class T>
View optional_input(const char* name, const char* form, const Tensor<T>& tensor) {
  return optional_input(name, form, tensor.data, sizeof(T), tensor.shape, tensor.strides);
}

inline View optional_input(const char* name, const char* form, const Indices& tensor) {
  return optional_input(name, form, tensor.data, tensor.element_bytes, tensor.shape, tensor.strides);
}

template <class Given>
View input(const char* name, const char* form, const Given& given) {
  const View tensor = optional_input(name, form, given);
  require(tensor.is_given, name, " is not given; it must be ", form);
  return tensor;
}

// Refuses a view in which two elements may share memory.
inline View writable(const View& tensor) {
  for (int dim = 0; dim < tensor.rank() && tensor.numel(); ++dim) {
    Int reach = 1;  // of the dimensions with smaller strides
    for (int other = 0; other < tensor.rank(); ++other) {
      if (std::pair(tensor.strides[other], other) < std::pair(tensor.strides[dim], dim)) {
        reach += (tensor.shape[other] - 1) * tensor.strides[other];
      }
    }
    tensor.require_layout(tensor.shape[dim] == 1 || tensor.strides[dim] >= reach, "its elements must not overlap");
  }
  return tensor;
}

template <class... Others>
void require_apart(const View& out, const Others&... others) {
  const uintptr_t end = out.end();
  const auto overlaps = [&](const View& x) { return x && max(x.address, out.address) < min(x.end(), end); };
  (require(!out || !overlaps(others), out.name, " overlaps ", others.name, "; it must have memory of its own"), ...);
}

// For an input of which a thread reads only what it then overwrites.
inline void require_same_or_apart(const View& out, const View& x) {
  const bool is_alike = x.element_bytes == out.element_bytes && x.shape == out.shape && x.strides == out.strides;
  if (!is_alike || x.address != out.address) require_apart(out, x);
}

}  // namespace cutegen::host::detail
