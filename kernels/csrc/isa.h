// All that differs between instruction sets. The kernels are written once, on the compiler's
// vector types of kLanes 32-bit lanes and the few primitives here.
#pragma once
#include <algorithm>
#include <cstdint>

#if defined(NYBBLE_SIMDE)
#include "emulated_intrinsics.h"
#elif defined(NYBBLE_NEON)
#include <arm_neon.h>
#elif !defined(NYBBLE_PORTABLE)
#include <immintrin.h>
#endif

// The tests' builds of other instruction sets would take minutes to compile, were they inlined and unrolled.
#if defined(NYBBLE_SIMDE) || defined(NYBBLE_NO_UNROLLING)
#define INLINE inline
#define UNROLL
#else
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define ROLLED _Pragma("GCC unroll 1")

namespace NYBBLE_MODULE {

// The largest tiles whose sums stay in registers (32 with AVX-512 and NEON, otherwise 16): kIntTokens by
// kIntPanels vectors of integers, and kFloatRows by two vectors of floats.
#if defined(NYBBLE_AVX512)
constexpr int kLanes = 16, kIntTokens = 6, kIntPanels = 2, kFloatRows = 12;
#elif defined(NYBBLE_AVX2)
constexpr int kLanes = 8, kIntTokens = 4, kIntPanels = 2, kFloatRows = 6;
#elif defined(NYBBLE_NEON)
constexpr int kLanes = 4, kIntTokens = 4, kIntPanels = 4, kFloatRows = 8;
#else
constexpr int kLanes = 4, kIntTokens = 4, kIntPanels = 2, kFloatRows = 4;
#endif
constexpr int kBytes = 4 * kLanes;

typedef float Floats __attribute__((vector_size(kBytes)));
typedef int32_t Ints __attribute__((vector_size(kBytes)));
typedef uint32_t Words __attribute__((vector_size(kBytes)));  // also four bytes to a lane
typedef int16_t Shorts __attribute__((vector_size(kBytes)));
typedef uint16_t Halves __attribute__((vector_size(kBytes / 2)));
typedef int8_t Chars __attribute__((vector_size(kBytes / 4)));

// Dot<Bits> sums products of unsigned codes and signed 8-bit inputs, four to a lane:
//   sum = add(sum, prepare(codes), inputs), at most kRun times, then widen(sum) gives int32 lanes.
// The products are those of (code - kOffset). Codes of up to kWidest bits take the same instructions.
// widen(sum, as_factors(m)) is widen(sum) times each lane's m, which fits a byte.
#if defined(NYBBLE_AVX512)

INLINE Floats fused(Floats a, Floats b, Floats c) { return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE Floats from_half(Halves h) { return (Floats)_mm512_cvtph_ps((__m256i)h); }
INLINE Halves to_half(Floats f) { return (Halves)_mm512_cvtps_ph((__m512)f, 0); }
INLINE Words widen_halves(Halves h) { return (Words)_mm512_cvtepu16_epi32((__m256i)h); }
INLINE Ints widen_chars(Chars c) { return (Ints)_mm512_cvtepi8_epi32((__m128i)c); }

template <int Bits>
struct Dot {
  static constexpr int kRun = 8, kOffset = 0, kWidest = 8;
  static INLINE Words prepare(Words codes) { return codes; }
  static INLINE Ints add(Ints sum, Words codes, Words x) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
  }
  static INLINE Ints widen(Ints sum) { return sum; }
  static INLINE Ints as_factors(Ints multipliers) { return multipliers; }
  static INLINE Ints widen(Ints sum, Ints factors) { return sum * factors; }
};

#elif defined(NYBBLE_NEON)

INLINE Floats fused(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE Floats from_half(Halves h) { return (Floats)vcvt_f32_f16((float16x4_t)h); }
INLINE Halves to_half(Floats f) { return (Halves)vcvt_f16_f32((float32x4_t)f); }
INLINE Words widen_halves(Halves h) { return (Words)vmovl_u16((uint16x4_t)h); }
INLINE Ints widen_chars(Chars c) { return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8((uint32_t)c)))); }

// Both operands are signed, so 8-bit codes are centred.
template <int Bits>
struct Dot {
  static constexpr int kRun = 8, kOffset = Bits == 8 ? 128 : 0, kWidest = Bits == 8 ? 8 : 7;
  static INLINE Words prepare(Words codes) { return Bits == 8 ? codes ^ 0x80808080u : codes; }
  static INLINE Ints add(Ints sum, Words codes, Words x) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)x);
  }
  static INLINE Ints widen(Ints sum) { return sum; }
  static INLINE Ints as_factors(Ints multipliers) { return multipliers; }
  static INLINE Ints widen(Ints sum, Ints factors) { return sum * factors; }
};

#else

// Without dot instructions, sums are kept in 16 bits while they fit: a pair of products is at most 2 * 127 * code.
// 8-bit codes fit only when centred.
template <int Bits>
struct ShortSums {
  static constexpr int kRun = std::clamp(128 >> Bits, 1, 8);  // 8 up to 4 bits, then 4, 2 and 1
  static constexpr int kOffset = Bits == 8 ? 128 : 0;
  static constexpr int kWidest = std::max(Bits, 4);
  static INLINE Words prepare(Words codes) { return Bits == 8 ? codes ^ 0x80808080u : codes; }
};

#if defined(NYBBLE_AVX2)

INLINE Floats fused(Floats a, Floats b, Floats c) { return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }
INLINE Floats from_half(Halves h) { return (Floats)_mm256_cvtph_ps((__m128i)h); }
INLINE Halves to_half(Floats f) { return (Halves)_mm256_cvtps_ph((__m256)f, 0); }
INLINE Words widen_halves(Halves h) { return (Words)_mm256_cvtepu16_epi32((__m128i)h); }
INLINE Ints widen_chars(Chars c) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)c)); }

template <int Bits>
struct Dot : ShortSums<Bits> {
  static INLINE Ints add(Ints sum, Words codes, Words x) {
    __m256i left = (__m256i)codes, right = (__m256i)x;
    if (Bits == 8) {  // the left operand must be unsigned, so its sign moves to the right
      right = _mm256_sign_epi8(right, left);
      left = _mm256_abs_epi8(left);
    }
    return (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16(left, right));
  }
  static INLINE Ints widen(Ints sum) { return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
  static INLINE Ints as_factors(Ints multipliers) {  // the low half of each lane, twice
    const Words low_halves = {0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c,
                              0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c};
    return (Ints)_mm256_shuffle_epi8((__m256i)multipliers, (__m256i)low_halves);
  }
  static INLINE Ints widen(Ints sum, Ints factors) { return (Ints)_mm256_madd_epi16((__m256i)sum, (__m256i)factors); }
};

#else

INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Words widen_halves(Halves h) { return __builtin_convertvector(h, Words); }
INLINE Ints widen_chars(Chars c) { return __builtin_convertvector(c, Ints); }

// Multiplying by 2^112 moves a half's exponent bias to a float's, subnormals included.
INLINE Floats from_half(Halves h) {
  Words bits = widen_halves(h);
  Words magnitude = (Words)((Floats)((bits & 0x7fff) << 13) * 0x1p112f);
  Words not_finite = (Words)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return (Floats)(magnitude | not_finite | (bits & 0x8000) << 16);
}

INLINE Halves to_half(Floats f) {
  Words sign = (Words)f & 0x80000000u;
  Words bits = (Words)f ^ sign;
  Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;  // to nearest, ties to even
  Words subnormal = (Words)((Floats)bits + 0.5f) - 0x3f000000;            // floats near 0.5 are 2^-24 apart
  Words not_finite = 0x7c00 | ((Words)(bits > 0x7f800000) & 0x200);
  Words finite = bits < 0x38800000 ? subnormal : normal;  // below 2^-14
  Words half = bits >= 0x47800000 ? not_finite : finite;  // from 2^16 on
  return __builtin_convertvector(half | sign >> 16, Halves);
}

template <int Bits>
struct Dot : ShortSums<Bits> {
  static INLINE Shorts even(Words bytes) { return (Shorts)(bytes << 8) >> 8; }
  static INLINE Shorts odd(Words bytes) { return (Shorts)bytes >> 8; }
  static INLINE Ints add(Ints sum, Words codes, Words x) {
    return (Ints)((Shorts)sum + even(codes) * even(x) + odd(codes) * odd(x));
  }
  static INLINE Ints widen(Ints sum) { return ((Ints)((Words)sum << 16) >> 16) + (sum >> 16); }
  static INLINE Ints as_factors(Ints multipliers) { return multipliers; }
  static INLINE Ints widen(Ints sum, Ints factors) { return widen(sum) * factors; }
};

#endif
#endif

// Stops the compiler from regrouping a chain of integer additions into a tree, which spills registers.
INLINE Ints in_order(Ints sum) {
#if defined(NYBBLE_NEON)
  asm("" : "+w"(sum));
#elif !defined(NYBBLE_PORTABLE) && !defined(NYBBLE_SIMDE)
  asm("" : "+v"(sum));
#endif
  return sum;
}

}  // namespace NYBBLE_MODULE
