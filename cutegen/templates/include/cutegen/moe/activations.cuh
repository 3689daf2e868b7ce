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

// GELU by its tanh approximation, as in Gemma. (1 + tanh(y)) / 2 is sigmoid(2 y).
struct GeluTanh {
  CUTE_DEVICE static float of(float x, float up = 1.0f) {
    return x * sigmoid(1.5957691f * x * fmaf(0.044715f * x, x, 1.0f)) * up;
  }
};

// These keep a NaN, which fminf would drop.
CUTE_DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }
CUTE_DEVICE float within(float x, float limit) { return x > limit ? limit : x < -limit ? -limit : x; }

// The clamped SwiGLU of gpt-oss.
struct Swigluoai {
  CUTE_DEVICE static float of(float gate, float up) {
    constexpr float kAlpha = 1.702f, kLimit = 7.0f;
    gate = at_most(gate, kLimit), up = within(up, kLimit);
    return gate * sigmoid(kAlpha * gate) * (up + 1.0f);
  }
};

// SwiGLU on clamped inputs, as in DeepSeek-V4.
template <int kLimitThousandths>
struct ClampedSwiglu {
  CUTE_DEVICE static float of(float gate, float up) {
    constexpr float kLimit = kLimitThousandths / 1000.0;
    return Silu::of(at_most(gate, kLimit), within(up, kLimit));
  }
};

// SwiGLU on clamped factors, as in Step-3.5.
template <int kLimitThousandths>
struct SwigluStep {
  CUTE_DEVICE static float of(float gate, float up) {
    constexpr float kLimit = kLimitThousandths / 1000.0;
    return at_most(Silu::of(gate), kLimit) * within(up, kLimit);
  }
};

// Kimi K3's SiTU-GLU: a SwiGLU whose linear factors are soft-capped.
struct Situ {
  CUTE_DEVICE static float of(float gate, float up) {
    constexpr float kGateCap = 4.0f, kUpCap = 25.0f;
    return kGateCap * tanhf(gate * (1 / kGateCap)) * sigmoid(gate) * (kUpCap * tanhf(up * (1 / kUpCap)));
  }
};

}  // namespace cutegen
