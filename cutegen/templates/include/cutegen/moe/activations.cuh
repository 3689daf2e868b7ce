// The experts' activation functions. `of(x)` applies one, and `of(gate, up)` is its gated form.
#pragma once

#include "cutegen/arch/fast_math.cuh"

namespace cutegen {

CUTE_DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(x * -kLog2E)); }

struct Silu {
  CUTE_DEVICE static float of(float x, float up = 1.0f) { return x * sigmoid(x) * up; }
};

struct Gelu {
  CUTE_DEVICE static float of(float x, float up = 1.0f) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)) * up; }
};

struct Relu2 {
  CUTE_DEVICE static float of(float x, float up = 1.0f) { return x < 0.0f ? 0.0f : x * x * up; }
};

// The clamped SwiGLU of gpt-oss. The comparisons keep a NaN, which fminf would drop.
struct Swigluoai {
  CUTE_DEVICE static float of(float gate, float up) {
    constexpr float kAlpha = 1.702f, kLimit = 7.0f;
    gate = gate > kLimit ? kLimit : gate;
    up = up > kLimit ? kLimit : up < -kLimit ? -kLimit : up;
    return gate * sigmoid(kAlpha * gate) * (up + 1.0f);
  }
};

}  // namespace cutegen
