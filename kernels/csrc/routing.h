// Chooses a token's experts, and sums their outputs. routing.py states the rule.
//
// A token's routes are k indices of experts, as floats, and then their k weights.
#pragma once
#include <cmath>

#include "vectors.h"

namespace NYBBLE_MODULE {

// `Routing` of routing.py. Either vector may be null.
struct Routing {
  bool is_softmax;  // otherwise the scores are sigmoids
  Index top_k;
  bool normalize;
  float scale;
  Index num_groups, top_groups;
  const float *selection_bias, *expert_scales;
};

constexpr float kSumEps = 1e-20f;  // SUM_EPS in routing.py

inline void softmax_row(const float* logits, float* scores, Index width) {
  Floats best = splat(-kInfinity), sum{};
  for (Index i = 0; i < width; i += kLanes) best = larger(best, load(logits + i, width - i, -kInfinity));
  const float largest = lane_max(best);
  for (Index i = 0; i < width; i += kLanes) {
    const Floats weights = exponential(load(logits + i, width - i, -kInfinity) - largest);
    store(scores + i, weights, width - i);
    sum += weights;
  }
  const float total = lane_sum(sum);
  for (Index i = 0; i < width; i += kLanes) store(scores + i, load(scores + i, width - i) / total, width - i);
}

inline void sigmoid_row(const float* logits, float* scores, Index width) {
  for (Index i = 0; i < width; i += kLanes) {
    store(scores + i, 1 / (1 + exponential(-load(logits + i, width - i))), width - i);
  }
}

// Ranks are never NaN, which is therefore free to mark those that have been chosen. -inf can still be chosen.
INLINE float as_rank(float value) { return std::isnan(value) ? -kInfinity : value; }

// The index of the first largest rank that is still free, which it marks. There must be one.
inline Index take_best(float* ranks, Index count) {
  Floats best = splat(-kInfinity);
  for (Index i = 0; i < count; i += kLanes) best = larger(load(ranks + i, count - i, -kInfinity), best);
  const Index index = std::find(ranks, ranks + count, lane_max(best)) - ranks;
  ranks[index] = std::numeric_limits<float>::quiet_NaN();
  return index;
}

// Ranks the experts outside the best groups as -inf. `group_ranks` is scratch memory.
inline void keep_best_groups(float* ranks, Index num_experts, const Routing& rule, float* group_ranks) {
  const Index group_size = num_experts / rule.num_groups;
  for (Index group = 0; group < rule.num_groups; ++group) {
    float best = -kInfinity, second = -kInfinity;
    for (Index i = group * group_size; i < (group + 1) * group_size; ++i) {
      second = std::max(second, std::min(best, ranks[i]));
      best = std::max(best, ranks[i]);
    }
    group_ranks[group] = as_rank(best + second);
  }
  for (Index i = 0; i < rule.top_groups; ++i) take_best(group_ranks, rule.num_groups);
  for (Index group = 0; group < rule.num_groups; ++group) {
    const bool is_chosen = std::isnan(group_ranks[group]);
    if (!is_chosen) std::fill_n(ranks + group * group_size, group_size, -kInfinity);
  }
}

// Writes the routes of one token.
inline void route_row(const float* logits, Index num_experts, const Routing& rule, float* routes) {
  float* scores = scratch<float, Routing>(2 * num_experts + rule.num_groups);
  float* ranks = scores + num_experts;
  if (rule.is_softmax) {
    softmax_row(logits, scores, num_experts);
  } else {
    sigmoid_row(logits, scores, num_experts);
  }
  for (Index i = 0; i < num_experts; ++i) {
    ranks[i] = as_rank(rule.selection_bias ? scores[i] + rule.selection_bias[i] : scores[i]);
  }
  if (rule.num_groups > 1) keep_best_groups(ranks, num_experts, rule, ranks + num_experts);

  float total = 0;
  for (Index choice = 0; choice < rule.top_k; ++choice) {
    const Index expert = take_best(ranks, num_experts);
    routes[choice] = expert;
    total += scores[expert];
  }
  const float divisor = rule.normalize ? total + kSumEps : 1;
  for (Index choice = 0; choice < rule.top_k; ++choice) {
    const Index expert = routes[choice];
    const float weight = scores[expert] / divisor * rule.scale;
    routes[rule.top_k + choice] = rule.expert_scales ? weight * rule.expert_scales[expert] : weight;
  }
}

// The weighted sum of the `top_k` runs of `width` columns in y, from the first on.
inline void combine_row(const float* y, const float* weights, Index top_k, float* out, Index width) {
  for (Index i = 0; i < width; i += kLanes) {
    Floats sum = load(y + i, width - i) * weights[0];
    for (Index choice = 1; choice < top_k; ++choice) {
      sum = fused(load(y + choice * width + i, width - i), splat(weights[choice]), sum);
    }
    store(out + i, sum, width - i);
  }
}

}  // namespace NYBBLE_MODULE
