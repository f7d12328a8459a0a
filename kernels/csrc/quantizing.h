// The quantizer's hot loops: the search for each group's scale and zero point, and rounding to packed codes.
// Their reference is the torch code in nybble_quantize/methods/grid.py, which explains the search.
//
// torch makes about sixty passes over the weights for one search. Here a group stays in the L1 cache for all of them.
// A group is a whole number of vectors, since its size is a multiple of 16.
#pragma once
#include <cmath>

#include "vectors.h"

namespace NYBBLE_MODULE {

constexpr float kSmallestScale = 0x1p-24f;  // fp16's least positive value

// The levels of a group: a weight is scale * (code - zero).
struct Levels {
  float scale, zero;
};

// The weights of a group, and how much each one's error counts. The shares add up to 1.
struct Group {
  const float* weights;
  const float* shares;
  Index size;
};

// The nearest integers from `least` to `most`, with ties to even.
INLINE Floats round_within(Floats x, float least, float most) {
  return smaller(larger(x, splat(least)), splat(most)) + kRounder - kRounder;
}

// The least and the greatest weight.
INLINE std::pair<float, float> extremes(const Group& group) {
  Floats low = load(group.weights), high = low;
  for (Index k = kLanes; k < group.size; k += kLanes) {
    low = smaller(low, load(group.weights + k));
    high = larger(high, load(group.weights + k));
  }
  return {-lane_max(-low), lane_max(high)};
}

// Rounds on each clipped range, refits the scale to those codes by least squares, and keeps the best.
inline Levels search_symmetric(const Group& group, int bits, bool signed_scales, const std::vector<float>& clips) {
  const float middle = 1 << (bits - 1);
  const auto [low, high] = extremes(group);
  float full_scale = std::max({-low / middle, high / (middle - 1), kSmallestScale});
  const float turned = std::max({high / middle, -low / (middle - 1), kSmallestScale});
  if (signed_scales && turned < full_scale) full_scale = -turned;

  float best_scale = full_scale, least_error = kInfinity;
  for (const float clip : clips) {
    const float scale = full_scale * clip;
    const float inverse = 1 / scale;
    Floats products{}, code_squares{}, residual_squares{};
    for (Index k = 0; k < group.size; k += kLanes) {
      const Floats shares = load(group.shares + k);
      const Floats unrounded = load(group.weights + k) * inverse;
      const Floats codes = round_within(unrounded, -middle, middle - 1);
      const Floats residuals = unrounded - codes;
      const Floats weighted_codes = codes * shares;
      products = fused(residuals, weighted_codes, products);
      code_squares = fused(codes, weighted_codes, code_squares);
      residual_squares = fused(residuals * residuals, shares, residual_squares);
    }
    const float covariance = lane_sum(products);
    const float stretch = covariance / std::max(lane_sum(code_squares), 1e-30f);
    const float error = (lane_sum(residual_squares) - stretch * covariance) * clip * clip;
    best_scale = error < least_error ? scale * (1 + stretch) : best_scale;
    least_error = std::min(least_error, error);
  }
  return {best_scale, middle};
}

// The same search, with the zero point refitted too: a weighted regression of the weights on their codes.
inline Levels search_asymmetric(const Group& group, int bits, const std::vector<float>& clips) {
  const float largest_code = (1 << bits) - 1;
  const auto [least, greatest] = extremes(group);
  const float low = std::min(least, 0.0f), high = std::max(greatest, 0.0f);
  const float full_scale = std::max((high - low) / largest_code, kSmallestScale);
  const Levels full{full_scale, -low / full_scale};

  Floats weighted{};
  for (Index k = 0; k < group.size; k += kLanes) {
    weighted = fused(load(group.weights + k), load(group.shares + k), weighted);
  }
  const float mean = lane_sum(weighted);

  // All clips are rounded first. The regression needs each one's mean code, and would otherwise wait for its sum.
  const Index num_clips = clips.size();
  float* const codes = scratch<float, Levels>(num_clips * (group.size + 1));
  float* const code_means = codes + num_clips * group.size;
  for (Index clip = 0; clip < num_clips; ++clip) {
    const float inverse = 1 / (full.scale * clips[clip]);
    Floats sum{};
    for (Index k = 0; k < group.size; k += kLanes) {
      const Floats rounded = round_within(load(group.weights + k) * inverse + full.zero, 0, largest_code);
      store(codes + clip * group.size + k, rounded);
      sum = fused(rounded, load(group.shares + k), sum);
    }
    code_means[clip] = lane_sum(sum);
  }

  Levels best = full;
  float best_gain = 0;
  for (Index clip = 0; clip < num_clips; ++clip) {
    Floats products{}, squares{};
    for (Index k = 0; k < group.size; k += kLanes) {
      const Floats centred_codes = load(codes + clip * group.size + k) - code_means[clip];
      const Floats weighted_codes = centred_codes * load(group.shares + k);
      products = fused(weighted_codes, load(group.weights + k) - mean, products);
      squares = fused(weighted_codes, centred_codes, squares);
    }
    const float covariance = lane_sum(products);
    const float scale = covariance / lane_sum(squares);
    const float zero = code_means[clip] - mean / scale;
    const float gain = scale * covariance;  // the variance that the fit explains; NaN where all codes are equal
    if (gain > best_gain && zero >= 0 && zero < largest_code) {
      best = {scale, zero};
      best_gain = gain;
    }
  }
  return best;
}

// Packs eight codes, a byte each, into the low 8 * bits bits. Each step closes the gaps between pairs of runs.
INLINE uint64_t pack_eight(uint64_t codes, int bits) {
  constexpr uint64_t kLowerRuns[] = {0x00ff00ff00ff00ff, 0x0000ffff0000ffff, 0x00000000ffffffff};
  UNROLL for (int step = 0; step < 3; ++step) {
    const uint64_t lower = codes & kLowerRuns[step];
    codes = lower | (codes ^ lower) >> ((8 - bits) << step);
  }
  return codes;
}

// Rounds a row of `width` weights, and packs the codes as nybble_kernels/packing.py lays them out.
inline void round_and_pack_row(const float* weights, Index width, const float* scales, const float* zeros,
                               Index group_size, int bits, uint8_t* packed) {
  const Index padded_width = round_up(width, 32);
  int8_t* const codes = scratch<int8_t, Group>(padded_width);
  const float largest_code = (1 << bits) - 1;
  for (Index start = 0, group = 0; start < width; start += group_size, ++group) {
    const float inverse = 1 / scales[group];
    for (Index k = start; k < std::min(start + group_size, width); k += kLanes) {
      const Floats rounded = round_within(load(weights + k, width - k) * inverse + zeros[group], 0, largest_code);
      const Chars bytes = __builtin_convertvector(nearest(rounded), Chars);
      std::memcpy(codes + k, &bytes, sizeof bytes);
    }
  }
  std::fill(codes + width, codes + padded_width, 0);

  with_constant<8, 2>(bits, [&](auto constant_bits) {
    for (Index k = 0; k < padded_width; k += 8) {
      const uint64_t word = pack_eight(read<uint64_t>(codes + k), constant_bits);
      std::memcpy(packed + k / 8 * constant_bits, &word, constant_bits);
    }
  });
}

}  // namespace NYBBLE_MODULE
