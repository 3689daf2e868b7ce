// An MoE router's top-k for one token, in the registers of one warp.
//
// Each group of experts has its own lanes, and each lane has adjacent experts. So a group's score takes a few shuffles,
// and a tie goes to the lowest lane's first expert, which is the one with the lowest index.
#pragma once

#include "cutegen/arch/fast_math.cuh"
#include "cutegen/arch/warp.cuh"
#include "cutegen/fusion/rms.cuh"

namespace cutegen {

struct Selection {
  Strided<const float, 1> bias, selection_bias;  // each may be null
  int experts, top_k, shared_experts;
  int groups, top_groups, group_lanes;  // group_lanes is a power of two
  bool is_sigmoid, renormalize;
  float scale;
};

// Returns an integer with the order of the floats. A NaN ranks below every number, and 0 is left to mean no expert.
CUTE_DEVICE uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0f);  // the sum makes -0 equal to 0
  return isnan(value) ? 1 : bits >> 31 ? ~bits : bits | 1u << 31;
}

template <int kLaneExperts>
struct ExpertSelector {
  const Selection& rule;
  int first, count;  // this lane's experts
  float bias[kLaneExperts], selection_bias[kLaneExperts];

  // It reads only the router's own parameters.
  CUTE_DEVICE explicit ExpertSelector(const Selection& rule) : rule(rule) {
    const int size = rule.experts / rule.groups, each = (size + rule.group_lanes - 1) / rule.group_lanes;
    const int group = lane_index() / rule.group_lanes, offset = lane_index() % rule.group_lanes * each;
    first = group * size + offset, count = group < rule.groups ? min(size - offset, each) : 0;
    CUTE_UNROLL
    for (int i = 0; i < kLaneExperts; ++i) {
      bias[i] = rule.bias.data && i < count ? *rule.bias.at(first + i) : 0;
      selection_bias[i] = rule.selection_bias.data && i < count ? *rule.selection_bias.at(first + i) : 0;
    }
  }

  CUTE_DEVICE void score(const float (&logits)[kLaneExperts], float (&scores)[kLaneExperts]) const {
    if (rule.is_sigmoid) {
      CUTE_UNROLL
      for (int i = 0; i < kLaneExperts; ++i) scores[i] = __fdividef(1, 1 + __expf(-logits[i]));
      return;
    }
    float largest = minus_infinity();
    CUTE_UNROLL
    for (float logit : logits) largest = fmaxf(largest, logit);
    const uint32_t key = __reduce_max_sync(~0u, key_of(largest));
    largest = __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
    CUTE_UNROLL
    for (int i = 0; i < kLaneExperts; ++i) scores[i] = __expf(logits[i] - largest);
    const float inverse = __fdividef(1, sum_across_lanes(sum_of(scores)));
    CUTE_UNROLL
    for (float& each : scores) each *= inverse;
  }

  // Returns whether this lane's group is among the best. As in DeepSeek-V3, a group's score is the sum of its two
  // largest merits if there is a selection bias, and otherwise the largest, as in V2.
  CUTE_DEVICE bool is_in_top_group(const float (&merits)[kLaneExperts]) const {
    float best = minus_infinity(), second = minus_infinity();
    CUTE_UNROLL
    for (float merit : merits) {
      const float number = fmaxf(merit, minus_infinity());  // it drops a NaN
      second = fmaxf(second, fminf(best, number)), best = fmaxf(best, number);
    }
    for (int distance = 1; distance < rule.group_lanes; distance *= 2) {
      const float other = __shfl_xor_sync(~0u, best, distance), runner_up = __shfl_xor_sync(~0u, second, distance);
      second = fmaxf(fmaxf(second, runner_up), fminf(best, other)), best = fmaxf(best, other);
    }
    const bool takes_two = rule.selection_bias.data && rule.experts > rule.groups;
    const uint32_t own = key_of(takes_two ? best + second : best);
    const int own_leader = lane_index() & -rule.group_lanes;
    int ahead = 0;
#pragma unroll 8
    for (int group = 0; group < rule.groups; ++group) {
      const uint32_t other = __shfl_sync(~0u, own, group * rule.group_lanes);
      ahead += other > own || (other == own && group * rule.group_lanes < own_leader);
    }
    return ahead < rule.top_groups;
  }

  // Writes the token's assignments, best first, and then those of the shared experts. `logit_of(expert)` times
  // `factor` is a logit without its bias.
  template <class Logit>
  CUTE_DEVICE void select(Logit logit_of, float factor, bool is_padding, Strided<float, 2> weights, Strided<int, 2> ids,
                          int token) const {
    float merits[kLaneExperts], scores[kLaneExperts];
    CUTE_UNROLL
    for (int i = 0; i < kLaneExperts; ++i) {
      merits[i] = i < count ? fmaf(logit_of(first + i), factor, bias[i]) : minus_infinity();
    }
    score(merits, scores);
    if (rule.selection_bias.data) {  // otherwise the logits give the same order, and with fewer ties
      CUTE_UNROLL
      for (int i = 0; i < kLaneExperts; ++i) merits[i] = i < count ? scores[i] + selection_bias[i] : minus_infinity();
    }
    const int eligible = rule.top_groups == rule.groups || is_in_top_group(merits) ? count : 0;
    uint32_t keys[kLaneExperts];
    CUTE_UNROLL
    for (int i = 0; i < kLaneExperts; ++i) keys[i] = i < eligible ? key_of(merits[i]) : 0;

    const int lane = lane_index();
    int id = rule.experts + lane - rule.top_k;
    float weight = 0;
    CUTE_NO_UNROLL
    for (int slot = 0; slot < rule.top_k; ++slot) {
      uint32_t best = 0;
      CUTE_UNROLL
      for (uint32_t key : keys) best = max(best, key);
      const uint32_t overall = __reduce_max_sync(~0u, best);
      int index = 0;
      float own_score = 0;
      CUTE_UNROLL
      for (int i = kLaneExperts - 1; i >= 0; --i) {
        if (keys[i] == best) index = i, own_score = scores[i];
      }
      const int winner = __ffs(__ballot_sync(~0u, best == overall)) - 1;
      CUTE_UNROLL
      for (int i = 0; i < kLaneExperts; ++i) keys[i] = lane == winner && i == index ? 0 : keys[i];
      const int chosen = __shfl_sync(~0u, first + index, winner);
      const float chosen_score = __shfl_sync(~0u, own_score, winner);
      if (lane == slot) id = chosen, weight = chosen_score;
    }
    if (rule.renormalize) weight = __fdividef(weight, sum_across_lanes(weight) + 1e-20f);
    if (lane < rule.top_k + rule.shared_experts) {
      *ids.at(token, lane) = is_padding ? -1 : id;
      *weights.at(token, lane) = is_padding ? 0 : lane < rule.top_k ? weight * rule.scale : 1;
    }
  }
};

// Adds up the splits of one logit, in order.
template <class T>
CUTE_DEVICE float sum_of_splits(Strided<const T, 3> logits, int token, int expert, int splits) {
  constexpr int kInFlight = 8;
  float sum = 0;
  CUTE_NO_UNROLL
  for (int first = 0; first < splits; first += kInFlight) {
    float parts[kInFlight];
    CUTE_UNROLL
    for (int i = 0; i < kInFlight; ++i) parts[i] = first + i < splits ? float(*logits.at(token, first + i, expert)) : 0;
    CUTE_UNROLL
    for (float part : parts) sum += part;
  }
  return sum;
}

}  // namespace cutegen
