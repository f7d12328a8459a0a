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

// The same for all weights from `floor` on, of which the largest is 1. A pass of vectors over them costs far less than
// picking out candidates, so some passes first narrow down where the answer lies, on a logarithmic scale.
inline float nucleus_floor(const float* weights, Index size, float floor, double top_p, float* candidates) {
  const double mass = mass_from(weights, size, floor), wanted = top_p * mass;
  // Weights below `low` cannot add up to what the nucleus leaves out, so none of them is in it.
  float low = std::clamp<float>((1 - top_p) * mass / size, std::max(floor, 1e-30f), 1), high = 2;
  double mass_above = 0;  // from `high` on, and less than is wanted
  for (int pass = 0; pass < 6; ++pass) {
    const float middle = std::min(std::sqrt(low * high), 1.0f);
    const double upper = mass_from(weights, size, middle);
    if (upper >= wanted) {
      low = middle;
    } else {
      high = middle, mass_above = upper;
    }
  }
  float* end = candidates;
  for (Index i = 0; i < size; i += kLanes) {
    const Floats w = load(weights + i);
    const Ints inside = (w >= low) & (w < high);
    if (lane_sum(inside) == 0) continue;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) *end = w[lane], end -= inside[lane];  // true is -1
  }
  return end == candidates ? high : nucleus_floor(candidates, end, wanted - mass_above);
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
  if (draw.temperature == 0) {
    Index i = 0;
    while (lane_sum(load(logits + i, vocab_size - i, -kInfinity) == best) == 0) i += kLanes;
    return std::find(logits + i, logits + vocab_size, best) - logits;
  }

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
  if (draw.top_p < 1) floor = nucleus_floor(weights, size, floor, draw.top_p, candidates);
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
