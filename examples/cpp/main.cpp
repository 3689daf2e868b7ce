// Runs an FP8 blockwise GEMM and causal attention on random inputs. Given a folder, it saves every tensor there.
#include <cstdio>
#include <fstream>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"

using cutegen::host::Context;
using cutegen::host::Sizes;
using cutegen::host::Tensor;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Contiguous device memory that starts with random values from -1 to 1.
template <class T>
class Array {
 public:
  explicit Array(const Sizes& shape) : shape_(shape) {
    static std::mt19937 engine(sizeof(T));
    std::uniform_real_distribution<float> uniform(-1, 1);
    values_.resize(std::accumulate(shape.begin(), shape.end(), size_t(1), std::multiplies<>()));
    for (T& value : values_) value = T(uniform(engine));
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes()));
    memory_.reset(memory);
    check(cudaMemcpy(memory, values_.data(), bytes(), cudaMemcpyHostToDevice));
  }

  Tensor<T> tensor() const { return {static_cast<T*>(memory_.get()), shape_}; }

  // Waits for the default stream, prints the first values, and writes them all to a file if there is a folder.
  void report(const std::string& folder, const char* name) {
    check(cudaMemcpy(values_.data(), memory_.get(), bytes(), cudaMemcpyDeviceToHost));
    std::printf("%-8s %9.4f %9.4f %9.4f ...\n", name, float(values_[0]), float(values_[1]), float(values_[2]));
    if (folder.empty()) return;
    std::ofstream file(folder + "/" + name, std::ios::binary);
    if (!file.write(reinterpret_cast<const char*>(values_.data()), bytes()).flush()) {
      throw std::runtime_error("could not write " + folder + "/" + name);
    }
  }

 private:
  size_t bytes() const { return values_.size() * sizeof(T); }

  Sizes shape_;
  std::vector<T> values_;
  std::unique_ptr<void, cudaError_t (*)(void*)> memory_{nullptr, cudaFree};
};

void run_gemm(Context& context, const std::string& folder) {
  const int m = 200, n = 1024, k = 2048;
  Array<__nv_fp8_e4m3> a({m, k}), b({n, k});
  Array<float> a_scale({m, k / 128}), b_scale({n / 128, k / 128});
  Array<__nv_bfloat16> d({m, n});

  gemm::Arguments arguments;
  arguments.a = a.tensor();
  arguments.a_scale = a_scale.tensor();
  arguments.b = b.tensor();
  arguments.b_scale = b_scale.tensor();
  arguments.out = d.tensor();
  gemm::launch(context, arguments);

  a.report(folder, "a");
  a_scale.report(folder, "a_scale");
  b.report(folder, "b");
  b_scale.report(folder, "b_scale");
  d.report(folder, "d");
}

void run_attention(Context& context, const std::string& folder) {
  const int batch = 2, tokens = 300, heads = 8, kv_heads = 2, dim = 128;
  Array<__nv_bfloat16> q({batch, tokens, heads, dim}), o({batch, tokens, heads, dim});
  Array<__nv_bfloat16> k({batch, tokens, kv_heads, dim}), v({batch, tokens, kv_heads, dim});

  attention::Arguments arguments;
  arguments.q = q.tensor();
  arguments.k = k.tensor();
  arguments.v = v.tensor();
  arguments.out = o.tensor();
  arguments.causal = true;
  attention::launch(context, arguments);

  q.report(folder, "q");
  k.report(folder, "k");
  v.report(folder, "v");
  o.report(folder, "o");
}

int main(int count, char** words) {
  try {
    const std::string folder = count > 1 ? words[1] : "";
    Context context;  // on the default stream
    run_gemm(context, folder);
    run_attention(context, folder);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "example: %s\n", error.what());
    return 1;
  }
}
