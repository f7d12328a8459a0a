// Stands in for <immintrin.h> when the tests run an instruction set that the CPU lacks.
#pragma once
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// SIMDe 0.7 has only the 256-bit half-precision conversions.
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph

inline simde__m512 _mm512_cvtph_ps(simde__m256i halves) {
  simde__m256 parts[2] = {simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(halves, 0)),
                          simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(halves, 1))};
  return simde_mm512_loadu_ps(parts);
}

inline simde__m256i _mm512_cvtps_ph(simde__m512 floats, int) {
  float lanes[16];
  simde_mm512_storeu_ps(lanes, floats);
  return simde_mm256_set_m128i(simde_mm256_cvtps_ph(simde_mm256_loadu_ps(lanes + 8), 0),
                               simde_mm256_cvtps_ph(simde_mm256_loadu_ps(lanes), 0));
}
