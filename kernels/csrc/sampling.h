// Picks a token from a row of logits, as `Backend.sample` specifies, without sorting the vocabulary.
#pragma once
#include <functional>
#include <numeric>

#include "vectors.h"

namespace NYBBLE_MODULE {

struct Draw { double temperature; Index top_k; double top_p, min_p, uniform; };

// The sum of those weights that are at least `floor`. `size` is a multiple of kLanes.
inline double mass_from(const float* weights, Index size, float floor) {
  double mass = 0;
  for (Index chunk = 0; chunk < size; chunk += 256) {  // short float sums lose no small weights
    Floats sum{};
    for (Index i = chunk; i < std::min(size, chunk + 256); i += kLanes) {
      const Floats w = load(weights + i);
      sum += w >= floor ? w : Floats{};
    }
    mass += lane_sum(sum);
  }
  return mass;
}

// The smallest weight among the largest ones that together reach `mass`, by halving. Reorders the range.
inline float nucleus_floor(float* begin, float* end, double mass) {
  while (end - begin > 1) {
    float* middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, std::greater<>());
    const double upper = std::accumulate(begin, middle, 0.0);
    if (upper >= mass) {
      end = middle;
    } else {
      begin = middle, mass -= upper;
    }
  }
  return *begin;
}

inline int32_t sample_row(const float* logits, Index vocab_size, const Draw& draw) {
  Floats largest = splat(-kInfinity);
  Ints is_nan{};
  for (Index i = 0; i < vocab_size; i += kLanes) {
    const Floats x = load(logits + i, vocab_size - i, -kInfinity);
    largest = larger(largest, x);
    is_nan |= x != x;
  }
  const float best = lane_max(largest);
  if (lane_sum(is_nan) != 0 || best == kInfinity || best == -kInfinity) return -1;
  if (draw.temperature == 0) return std::find(logits, logits + vocab_size, best) - logits;

  const Index size = round_up(vocab_size, kLanes);
  float* weights = scratch<float, Draw>(2 * size);  // the best token's is 1
  float* candidates = weights + size;
  const float sharpness = 1 / std::max(draw.temperature, 1e-30);
  for (Index i = 0; i < size; i += kLanes) {
    store(weights + i, exponential((load(logits + i, vocab_size - i, -kInfinity) - best) * sharpness));
  }

  float floor = 0;
  if (draw.top_k > 0 && draw.top_k < vocab_size) {
    floor = std::partial_sort_copy(weights, weights + vocab_size, candidates, candidates + draw.top_k, std::greater<>())[-1];
  }
  if (draw.top_p < 1) {
    const double mass = mass_from(weights, size, floor);
    // Weights below this cannot add up to what the nucleus leaves out, so none of them is in it.
    const float least = std::clamp<float>((1 - draw.top_p) * mass / vocab_size, floor, 1);
    float* end = std::copy_if(weights, weights + vocab_size, candidates, [&](float w) { return w >= least; });
    floor = nucleus_floor(candidates, end, draw.top_p * mass);
  }
  floor = std::max<float>({floor, float(draw.min_p), std::numeric_limits<float>::min()});

  double remaining = draw.uniform * mass_from(weights, size, floor);
  Index start = 0;
  for (; start + 256 < size; start += 256) {
    const double mass = mass_from(weights + start, 256, floor);
    if (mass > remaining) break;
    remaining -= mass;
  }
  for (Index i = start; i < vocab_size; ++i) {
    if (weights[i] >= floor && (remaining -= weights[i]) < 0) return i;
  }
  Index last = vocab_size - 1;  // rounding left a sliver of the mass undrawn
  while (weights[last] < floor) --last;
  return last;
}

}  // namespace NYBBLE_MODULE
