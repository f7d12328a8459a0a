// Picks a token from a row of logits, as `Backend.sample` specifies, without sorting the vocabulary.
#pragma once
#include <cmath>
#include <functional>
#include <numeric>

#include "vectors.h"

namespace NYBBLE_MODULE {

// The sampling parameters of one row, as in backend.py.
struct Draw {
  double temperature;
  Index top_k;
  double top_p, min_p, uniform;
};

constexpr Index kSumRun = 256;  // weights added as floats. Such short sums lose no small weights.

// The sum of those weights that are at least `floor`. `size` is a multiple of kLanes.
inline double mass_from(const float* weights, Index size, float floor) {
  double mass = 0;
  for (Index chunk = 0; chunk < size; chunk += kSumRun) {
    Floats sum{};
    for (Index i = chunk; i < std::min(size, chunk + kSumRun); i += kLanes) {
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
      begin = middle;
      mass -= upper;
    }
  }
  return *begin;
}

// The same for all weights from `floor` on, of which the largest is 1. A pass of vectors over them costs far less than
// picking out candidates, so some passes first narrow down where the answer lies, on a logarithmic scale.
inline float nucleus_floor(const float* weights, Index size, float floor, double top_p, float* candidates) {
  const double mass = mass_from(weights, size, floor);
  const double wanted = top_p * mass;
  // Weights below `low` cannot add up to what the nucleus leaves out, so none of them is in it.
  float low = std::clamp<float>((1 - top_p) * mass / size, std::max(floor, 1e-30f), 1);
  float high = 2;
  double mass_above = 0;  // from `high` on, and less than is wanted
  for (int pass = 0; pass < 6; ++pass) {
    const float middle = std::min(std::sqrt(low * high), 1.0f);
    const double upper = mass_from(weights, size, middle);
    if (upper >= wanted) {
      low = middle;
    } else {
      high = middle;
      mass_above = upper;
    }
  }
  float* end = candidates;
  for (Index i = 0; i < size; i += kLanes) {
    const Floats w = load(weights + i);
    const Ints inside = (w >= low) & (w < high);
    if (lane_sum(inside) == 0) continue;
    // Every lane is written, and only those inside are kept. A branch here would be mispredicted.
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      *end = w[lane];
      end -= inside[lane];  // a vector comparison gives -1 for true
    }
  }
  return end == candidates ? high : nucleus_floor(candidates, end, wanted - mass_above);
}

// The largest logit, or NaN if any is.
inline float largest_logit(const float* logits, Index vocab_size) {
  Floats largest = splat(-kInfinity);
  Ints is_nan{};
  for (Index i = 0; i < vocab_size; i += kLanes) {
    const Floats x = load(logits + i, vocab_size - i, -kInfinity);
    largest = larger(largest, x);
    is_nan |= x != x;
  }
  return lane_sum(is_nan) != 0 ? std::numeric_limits<float>::quiet_NaN() : lane_max(largest);
}

// The first token that has that logit, as some token must.
inline int32_t find_logit(const float* logits, Index vocab_size, float wanted) {
  Index i = 0;
  while (lane_sum(load(logits + i, vocab_size - i, -kInfinity) == wanted) == 0) i += kLanes;
  return std::find(logits + i, logits + vocab_size, wanted) - logits;
}

// The least weight that top-k, top-p and min-p keep. `weights` is padded with zeros to whole vectors.
inline float filter_floor(const float* weights, Index vocab_size, const Draw& draw, float* candidates) {
  float floor = 0;
  if (draw.top_k > 0 && draw.top_k < vocab_size) {
    std::partial_sort_copy(weights, weights + vocab_size, candidates, candidates + draw.top_k, std::greater<>());
    floor = candidates[draw.top_k - 1];
  }
  if (draw.top_p < 1) floor = nucleus_floor(weights, round_up(vocab_size, kLanes), floor, draw.top_p, candidates);
  return std::max<float>({floor, float(draw.min_p), std::numeric_limits<float>::min()});
}

// The token at which the cumulative sum of the weights from `floor` on passes the share `uniform` of their total.
inline int32_t draw_token(const float* weights, Index vocab_size, float floor, double uniform) {
  const Index size = round_up(vocab_size, kLanes);
  double remaining = uniform * mass_from(weights, size, floor);
  Index start = 0;
  for (; start + kSumRun < size; start += kSumRun) {
    const double mass = mass_from(weights + start, kSumRun, floor);
    if (mass > remaining) break;
    remaining -= mass;
  }
  for (Index i = start; i < vocab_size; ++i) {
    if (weights[i] < floor) continue;
    remaining -= weights[i];
    if (remaining < 0) return i;
  }
  Index last = vocab_size - 1;  // rounding left a sliver of the mass undrawn
  while (weights[last] < floor) --last;
  return last;
}

// The token for one row of logits, or -1 if they make no distribution.
inline int32_t sample_row(const float* logits, Index vocab_size, const Draw& draw) {
  const float best = largest_logit(logits, vocab_size);
  if (!std::isfinite(best)) return -1;
  if (draw.temperature == 0) return find_logit(logits, vocab_size, best);

  const Index size = round_up(vocab_size, kLanes);
  float* weights = scratch<float, Draw>(2 * size);  // the best token's is 1
  float* candidates = weights + size;
  const float sharpness = 1 / std::max(draw.temperature, 1e-30);
  for (Index i = 0; i < size; i += kLanes) {
    store(weights + i, exponential((load(logits + i, vocab_size - i, -kInfinity) - best) * sharpness));
  }
  const float floor = filter_floor(weights, vocab_size, draw, candidates);
  return draw_token(weights, vocab_size, floor, draw.uniform);
}

}  // namespace NYBBLE_MODULE
