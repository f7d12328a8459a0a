// Stands in for <immintrin.h> when the tests run an instruction set that the CPU lacks.
#pragma once
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/blend.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/mov_mask.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// SIMDe 0.7 has these conversions only at 256 bits, so each half of the vector goes by itself.
template <class Out, class HalfIn, class In, class Convert>
Out by_halves(In whole, Convert convert) {
  HalfIn halves[2];
  __builtin_memcpy(halves, &whole, sizeof whole);
  decltype(convert(halves[0])) converted[2] = {convert(halves[0]), convert(halves[1])};
  Out out;
  __builtin_memcpy(&out, converted, sizeof out);
  return out;
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtph_ps(x) by_halves<__m512, __m128i>(x, [](__m128i h) { return _mm256_cvtph_ps(h); })
#define _mm512_cvtps_ph(x, mode) by_halves<__m256i, __m256>(x, [](__m256 h) { return _mm256_cvtps_ph(h, mode); })
#define _mm512_cvtepu16_epi32(x) by_halves<__m512i, __m128i>(x, [](__m128i h) { return _mm256_cvtepu16_epi32(h); })
#define _mm512_cvtepi8_epi32(x) by_halves<__m512i, int64_t>(x, [](int64_t h) { return _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(h)); })
