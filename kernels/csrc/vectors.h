// Loads, stores and arithmetic on whole vectors, the same for every instruction set.
#pragma once
#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#include "isa.h"

namespace NYBBLE_MODULE {

using Index = int64_t;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// A view of fp32 activations, one token to a row.
struct Rows {
  float* data;
  Index stride, width;
  float* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row) const { return {(*this)[row], stride, width}; }
};

// The bits of an fp16 and of a bf16 number.
struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

// An unaligned load of any type.
template <class V>
INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Floats splat(float x) { return x - Floats{}; }  // x - 0 is x for every x, so no instruction remains
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }  // both give b if either is NaN
INLINE Floats clamped(Floats x, float limit) { return larger(splat(-limit), smaller(splat(limit), x)); }

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const Half* from) { return from_half(read<Halves>(from)); }
INLINE Floats load(const BFloat* from) { return (Floats)(widen_halves(read<Halves>(from)) << 16); }
INLINE Floats load(const int8_t* from) { return to_floats(widen_chars(read<Chars>(from))); }

INLINE void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
INLINE void store(uint8_t* to, Words x) { std::memcpy(to, &x, sizeof x); }

INLINE void store(Half* to, Floats x) {
  Halves halves = to_half(x);
  std::memcpy(to, &halves, sizeof halves);
}

INLINE void store(BFloat* to, Floats x) {
  Words bits = (Words)x;
  Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
  Halves halves = __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

// Stores the lanes of N vectors, each of which fits a byte.
template <int N>
INLINE void store_chars(int8_t* to, const Ints (&x)[N]) {
#if defined(NYBBLE_AVX2)
  if constexpr (N == 4) {  // the packs work within 128-bit halves
    const __m256i first_two = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]);
    const __m256i last_two = _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]);
    const __m256i packed = _mm256_packs_epi16(first_two, last_two);
    const __m256i ordered = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    return store(reinterpret_cast<uint8_t*>(to), (Words)ordered);
  }
#endif
  int32_t lanes[N * kLanes];
  std::memcpy(lanes, x, sizeof lanes);
  for (int i = 0; i < N * kLanes; ++i) to[i] = int8_t(lanes[i]);
}

// For the end of a row: only the first `count` lanes touch memory, and the others read as `fill`.
INLINE Floats load(const float* from, Index count, float fill = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

INLINE void store(float* to, Floats x, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, x);
  float lanes[kLanes];
  store(lanes, x);
  std::copy_n(lanes, count, to);
}

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... I>
INLINE Ints lane_numbers(std::integer_sequence<int, I...>) {
  return Ints{I...};
}

// Lane i of the result is lane i ^ Distance of x.
template <int Distance, class V, int... I>
INLINE V swap_lanes(V x, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x, x, (I ^ Distance)...);
#else
  return __builtin_shuffle(x, Ints{(I ^ Distance)...});
#endif
}

// Combines all lanes into one value, in a tree.
template <int Half = kLanes / 2, class V, class Combine>
INLINE auto reduce(V x, Combine combine) {
  x = combine(x, swap_lanes<Half>(x, EachLane{}));
  if constexpr (Half > 1) {
    return reduce<Half / 2>(x, combine);
  } else {
    return x[0];
  }
}

template <class V>
INLINE auto lane_sum(V x) {
  return reduce(x, [](auto a, auto b) { return a + b; });
}

template <class V>
INLINE auto lane_max(V x) {
  return reduce(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Adding 1.5 * 2^23 rounds a float to an integer, which then stands in the low bits of the sum.
constexpr float kRounder = 12582912.0f;

INLINE Ints nearest(Floats x) { return (Ints)((Words)(x + kRounder) - (Words)splat(kRounder)); }

// Magnitudes are compared as integers, among which NaN is the largest and so reaches the output.
INLINE Ints larger_magnitude(Ints so_far, Floats x) {
  const Ints bits = (Ints)x & 0x7fffffff;
  return bits > so_far ? bits : so_far;
}

// The largest of the lanes of `larger_magnitude`. It is never zero, so that it can divide.
INLINE float largest_magnitude(Ints magnitudes) {
  const int32_t bits = lane_max(magnitudes);
  return std::max(read<float>(&bits), 1e-30f);
}

// e^x within 2e-7 relative. Exactly 0 below -87, saturating above 88; NaN stays NaN.
INLINE Floats exponential(Floats x) {
  Floats bounded = larger(splat(-87), smaller(splat(88), x));
  Floats shifted = fused(bounded, splat(1.44269504f), splat(kRounder));  // x / ln 2, rounded
  Floats n = shifted - kRounder;
  Floats r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), bounded));  // x - n ln 2, in two parts
  Floats series = splat(1.0f / 720);
  UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = fused(series, r, splat(term));
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -87 ? Floats{} : series * power;
}

// Calls body(std::integral_constant<int, n>) for a run-time n in Min..Max.
template <int Max, int Min = 1, class Body>
INLINE void with_constant(int n, Body&& body) {
  if constexpr (Max > Min) {
    if (n < Max) return with_constant<Max - 1, Min>(n, body);
  }
  body(std::integral_constant<int, Max>{});
}

// The calling thread's own memory for `count` values of T, one buffer for each Tag. Contents are undefined.
template <class T, class Tag>
T* scratch(Index count) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  size_t needed = ceil_div(count * sizeof(T), sizeof(Line));
  if (lines.size() < needed) lines = std::vector<Line>(needed + needed / 4);
  return reinterpret_cast<T*>(lines.data());
}

}  // namespace NYBBLE_MODULE
