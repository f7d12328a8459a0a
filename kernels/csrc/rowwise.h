// The arithmetic of the row-wise ops, on one token. row_ops.h binds it to buffers.
#pragma once
#include <cmath>

#include "vectors.h"

namespace NYBBLE_MODULE {

enum class Activation { silu, gelu, gelu_tanh, relu, sigmoid };

inline void add_row(const float* x, const float* y, float* out, Index width) {
  for (Index i = 0; i < width; ++i) out[i] = x[i] + y[i];
}

inline void multiply_row(const float* x, const float* y, float* out, Index width) {
  for (Index i = 0; i < width; ++i) out[i] = x[i] * y[i];
}

inline void scale_row(const float* x, float factor, float* out, Index width) {
  for (Index i = 0; i < width; ++i) out[i] = x[i] * factor;
}

inline void clamp_row(const float* x, float limit, float* out, Index width) {
  for (Index i = 0; i < width; i += kLanes) store(out + i, clamped(load(x + i, width - i), limit), width - i);
}

// cap * tanh(x / cap), within 1e-6 relative. NaN stays NaN.
INLINE Floats soft_capped(Floats x, float cap) {
  const Floats u = x * (1 / cap);
  const Floats magnitude = larger(u, -u);
  const Floats decay = exponential(-2 * magnitude);
  const Floats far = cap * (1 - decay) / (1 + decay);
  // Near zero 1 - decay cancels, so the Taylor series of tanh(u) / u takes over.
  Floats series = splat(62.0f / 2835);
  UNROLL for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = fused(series, u * u, splat(term));
  return magnitude < 0.25f ? x * series : x < 0 ? -far : far;
}

// `out` may be x.
inline void soft_cap_row(const float* x, float cap, float* out, Index width) {
  for (Index i = 0; i < width; i += kLanes) store(out + i, soft_capped(load(x + i, width - i), cap), width - i);
}

// Those stages of a Hadamard transform of `size` that stay within a vector.
template <int Half = 1>
INLINE Floats butterflies_in_lanes(Floats x, Index size) {
  if constexpr (Half < kLanes) {
    if (Half >= size) return x;
    const Floats signs = (lane_numbers(EachLane{}) & Half) == 0 ? splat(1) : splat(-1);
    return butterflies_in_lanes<2 * Half>(fused(x, signs, swap_lanes<Half>(x, EachLane{})), size);
  }
  return x;
}

// The stages that mix `Count` vectors, `stride` floats apart, in one pass over the row.
template <int Count>
INLINE void butterflies_across(float* row, Index width, Index stride) {
  for (float* run = row; run < row + width; run += Count * stride) {
    for (float* first = run; first < run + stride; first += kLanes) {
      Floats v[Count];
      UNROLL for (int i = 0; i < Count; ++i) v[i] = load(first + i * stride);
      UNROLL for (int half = 1; half < Count; half *= 2) {
        UNROLL for (int i = 0; i < Count; ++i) {
          if (i & half) continue;
          const Floats sum = v[i] + v[i + half];
          v[i + half] = v[i] - v[i + half];
          v[i] = sum;
        }
      }
      UNROLL for (int i = 0; i < Count; ++i) store(first + i * stride, v[i]);
    }
  }
}

// The input transform: gather, per-channel scale, block Hadamard rotation. `gather` and `scale` may be null.
inline void prepare_row(const float* x, const int32_t* gather, const float* scale, Index hadamard, float* out,
                        Index width) {
  if (gather) {
    for (Index k = 0; k < width; ++k) out[k] = gather[k] < 0 ? 0 : x[gather[k]];
    x = out;
  }
  const Floats gain = splat(1 / std::sqrt(float(hadamard)));
  for (Index k = 0; k < width; k += kLanes) {
    const Floats factors = scale ? load(scale + k, width - k) * gain : gain;
    const Floats scaled = load(x + k, width - k) * factors;
    store(out + k, butterflies_in_lanes(scaled, hadamard), width - k);
  }
  for (Index stride = kLanes; stride < hadamard; stride *= 8) {
    if (hadamard == 2 * stride) return butterflies_across<2>(out, width, stride);
    if (hadamard == 4 * stride) return butterflies_across<4>(out, width, stride);
    butterflies_across<8>(out, width, stride);
  }
}

// The sum of (x - mean)^2.
INLINE float sum_of_squares(const float* x, float mean, Index width) {
  Floats squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const Floats centered = load(x + i, width - i, mean) - mean;
    squares = fused(centered, centered, squares);
  }
  return lane_sum(squares);
}

// The second half of a norm, once the row's mean and variance are known.
inline void normalize_row(const float* x, float mean, float variance, const float* weight, float eps, float* out,
                          Index width) {
  const float gain = 1 / std::sqrt(variance + eps);
  for (Index i = 0; i < width; ++i) out[i] = (x[i] - mean) * gain * weight[i];
}

// RMSNorm, or LayerNorm with `center`. `bias` may be null.
inline void norm_row(const float* x, const float* weight, const float* bias, float eps, bool center, float* out,
                     Index width) {
  Floats sum{};
  if (center) {
    for (Index i = 0; i < width; i += kLanes) sum += load(x + i, width - i);
  }
  const float mean = lane_sum(sum) / width;
  normalize_row(x, mean, sum_of_squares(x, mean, width) / width, weight, eps, out, width);
  if (bias) add_row(out, bias, out, width);
}

INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (1 + exponential(-of)); }

// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun (error under 1e-7).
INLINE Floats normal_cdf(Floats x) {
  const Floats z = larger(x, -x) * 0.70710678f;  // |x| / sqrt(2)
  const Floats t = 1 / fused(z, splat(0.3275911f), splat(1));
  Floats series = splat(1.061405429f);
  UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = fused(series, t, splat(term));
  }
  const Floats tail = 0.5f * series * t * exponential(-z * z);
  return x < 0 ? tail : 1 - tail;
}

// The activation function, multiplied by `times` unless that is null.
inline void activate_row(const float* in, Activation kind, const float* times, float* out, Index width) {
  for (Index i = 0; i < width; i += kLanes) {
    Floats x = load(in + i, width - i);
    switch (kind) {
      case Activation::silu:
        x = times_sigmoid(x, x);
        break;
      case Activation::gelu:
        x *= normal_cdf(x);
        break;
      // (1 + tanh u) / 2 is sigmoid(2u), and 1.5957691 is 2 sqrt(2 / pi).
      case Activation::gelu_tanh:
        x = times_sigmoid(x, 1.5957691f * (x + 0.044715f * x * x * x));
        break;
      case Activation::relu:
        x = larger(Floats{}, x);
        break;
      case Activation::sigmoid:
        x = times_sigmoid(splat(1), x);
        break;
    }
    store(out + i, times ? x * load(times + i, width - i) : x, width - i);
  }
}

// `ClampedSwiglu` of backend.py.
inline void clamped_swiglu_row(const float* gates, const float* ups, float alpha, float limit, float* out,
                               Index width) {
  for (Index i = 0; i < width; i += kLanes) {
    const Floats gate = smaller(splat(limit), load(gates + i, width - i));
    const Floats up = clamped(load(ups + i, width - i), limit);
    store(out + i, times_sigmoid(gate, alpha * gate) * (up + 1), width - i);
  }
}

// The cosines and then the sines of a position's rotary angles.
inline void angles_row(int32_t position, const float* frequencies, Index count, float gain, float* out) {
  for (Index i = 0; i < count; ++i) {
    const float angle = float(position) * frequencies[i];
    out[i] = std::cos(angle) * gain;
    out[count + i] = std::sin(angle) * gain;
  }
}

// Rotary position embedding of channels (i, half + i). Those from 2 * half on pass through.
inline void rotate_head(const float* x, const float* angles, Index half, float* __restrict out, Index head_dim) {
  for (Index i = 0; i < half; ++i) {
    out[i] = x[i] * angles[i] - x[half + i] * angles[half + i];
    out[half + i] = x[half + i] * angles[i] + x[i] * angles[half + i];
  }
  std::copy(x + 2 * half, x + head_dim, out + 2 * half);
}

}  // namespace NYBBLE_MODULE
