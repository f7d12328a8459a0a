// Table look-ups for codebooks, on each instruction set.
//
//   pick<Bits>(floats, codes)           the float that each lane's code names
//   look_up<Bits>(table, codes)         the first byte of the entry that each byte names
//   look_up_pairs<Bits>(table, codes)   both bytes. Byte i of a lane's eight results is its weight kPairOrder[i].
//   look_up_nibbles(sixteen, indices)   the one of 16 bytes that each byte names
#pragma once
#include <array>

#include "vectors.h"

namespace NYBBLE_MODULE {

using TwoQuads = std::array<Words, 2>;

template <int... I>
INLINE Floats pick_each(const float* table, Ints codes, std::integer_sequence<int, I...>) {
  return Floats{table[codes[I]]...};
}

template <int Bits>
INLINE Floats pick(const float* table, Ints codes) {
#if defined(NYBBLE_AVX512)
  if constexpr (Bits <= 4) return (Floats)_mm512_permutexvar_ps((__m512i)codes, (__m512)load(table));
#elif defined(NYBBLE_AVX2)
  if constexpr (Bits <= 4) {
    const __m256 low = _mm256_permutevar8x32_ps((__m256)load(table), (__m256i)codes);
    if (Bits <= 3) return (Floats)low;
    const __m256 high = _mm256_permutevar8x32_ps((__m256)load(table + 8), (__m256i)codes);
    return (Floats)_mm256_blendv_ps(low, high, (__m256)(codes << 28));
  }
#endif
  return pick_each(table, codes, EachLane{});  // faster than a gather on Zen 3
}

// FP8's table needs no look-up: it is e4m3 over 256, with zero for NaN, and the bits need only move into place.
INLINE Floats from_fp8(Ints codes) {
  const Floats values = (Floats)((Ints)((Words)codes << 24) >> 4 & ~0x780fffff) * 0x1p112f;
  return (codes & 0x7f) == 0x7f ? Floats{} : values;
}

constexpr uint32_t kNibbles = 0x0f0f0f0f;

// The low nibbles of bytes below 128, as indices for `look_up_nibbles`. x86's shuffles ignore the other bits.
INLINE Words as_nibbles(Words bytes) {
#if defined(NYBBLE_AVX512) || defined(NYBBLE_AVX2)
  return bytes;
#else
  return bytes & kNibbles;
#endif
}

#if defined(NYBBLE_AVX512)

INLINE Words look_up_nibbles(const uint8_t* sixteen, Words indices) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(sixteen)), (__m512i)indices);
}

constexpr int kPairOrder[] = {0, 1, 4, 5, 2, 3, 6, 7};

// An entry is a 16-bit word, and one permutation reaches 64 of them. Those of bytes would need VBMI.
struct ByteTable {
  alignas(64) uint16_t entries[256];
  uint8_t firsts[16];
};

inline ByteTable arrange_table(const uint8_t (&bytes)[2][256]) {
  ByteTable table;
  for (int i = 0; i < 256; ++i) table.entries[i] = bytes[0][i] | bytes[1][i] << 8;
  std::copy_n(bytes[0], 16, table.firsts);
  return table;
}

// Only the low `Bits` bits of each word of `codes` count.
template <int Bits>
INLINE __m512i look_up_words(const uint16_t* entries, __m512i codes) {
  if constexpr (Bits <= 5) {
    return _mm512_permutexvar_epi16(codes, read<__m512i>(entries));
  } else if constexpr (Bits == 6) {
    return _mm512_permutex2var_epi16(read<__m512i>(entries), codes, read<__m512i>(entries + 32));
  } else {
    const __m512i lower = look_up_words<Bits - 1>(entries, codes);
    const __m512i upper = look_up_words<Bits - 1>(entries + (1 << (Bits - 1)), codes);
    const auto is_upper = _mm512_movepi16_mask((__m512i)((Words)codes << (16 - Bits)));
    return _mm512_mask_blend_epi16(is_upper, lower, upper);
  }
}

template <int Bits>
INLINE TwoQuads look_up_pairs(const ByteTable& table, Words codes) {
  return {(Words)look_up_words<Bits>(table.entries, (__m512i)codes),
          (Words)look_up_words<Bits>(table.entries, (__m512i)(codes >> 8))};
}

template <int Bits>
INLINE Words look_up(const ByteTable& table, Words codes) {
  if constexpr (Bits <= 4) return look_up_nibbles(table.firsts, codes);
  const TwoQuads words = look_up_pairs<Bits>(table, codes);  // whose second bytes are zero
  return words[0] | words[1] << 8;
}

#else

constexpr int kPairOrder[] = {0, 2, 4, 6, 1, 3, 5, 7};

struct ByteTable {
  alignas(64) uint8_t bytes[2][256];
};

#if defined(NYBBLE_AVX2)

// A shuffle reaches a row of 16 entries, and gives zero for a negative index. So within each run of eight rows, a row
// is stored xor the one before it, and the shuffles of code, code - 16, code - 32 and so on xor to the entry.
// 256 pairs thus take 32 shuffles for 32 codes, which is still faster than gathers or scalar loads.
constexpr int kChained = 128;

template <int Bits>
INLINE Words look_up_bytes(const uint8_t* bytes, Words codes, Words in_run) {
  if constexpr (Bits > 7) {
    return (Words)_mm256_blendv_epi8((__m256i)look_up_bytes<Bits - 1>(bytes, codes, in_run),
                                     (__m256i)look_up_bytes<Bits - 1>(bytes + (1 << (Bits - 1)), codes, in_run),
                                     (__m256i)(codes << (8 - Bits)));
  } else {
    Words found{};
    UNROLL for (int row = 0; row < 1 << Bits; row += 16) {
      const __m256i index = _mm256_sub_epi8((__m256i)in_run, _mm256_set1_epi8(row));
      found ^= (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(bytes + row)), index);
    }
    return found;
  }
}

template <int Bits>
INLINE Words look_up_bytes(const uint8_t* bytes, Words codes) {
  return look_up_bytes<Bits>(bytes, codes, Bits > 7 ? codes & 0x7f7f7f7f : codes);
}

// As `look_up_pairs<8>`, for two vectors of codes. The table does not fit the registers, so they share its loads.
INLINE std::array<TwoQuads, 2> look_up_two_pairs(const ByteTable& table, const TwoQuads& codes) {
  const uint8_t* bytes = table.bytes[0];
  asm volatile("" : "+r"(bytes));  // or the compiler would copy the table to the stack, outside the caller's loop
  Ints indices[2], found[2][4] = {};  // the first weights' two runs, then the second weights'
  UNROLL for (int v = 0; v < 2; ++v) indices[v] = (Ints)(codes[v] & 0x7f7f7f7f);
  UNROLL for (int row = 0; row < kChained; row += 16) {
    UNROLL for (int run = 0; run < 4; ++run) {
      const __m256i entries = _mm256_broadcastsi128_si256(read<__m128i>(bytes + run * kChained + row));
      UNROLL for (int v = 0; v < 2; ++v) {
        found[v][run] = in_order(found[v][run] ^ (Ints)_mm256_shuffle_epi8(entries, (__m256i)indices[v]));
      }
    }
    UNROLL for (Ints& index : indices) index = in_order((Ints)_mm256_sub_epi8((__m256i)index, _mm256_set1_epi8(16)));
  }
  std::array<TwoQuads, 2> weights;
  UNROLL for (int i = 0; i < 4; ++i) {
    const Ints* runs = found[i / 2] + i % 2 * 2;
    weights[i / 2][i % 2] = (Words)_mm256_blendv_epi8((__m256i)runs[0], (__m256i)runs[1], (__m256i)codes[i / 2]);
  }
  return weights;
}

#elif defined(NYBBLE_NEON)

constexpr int kChained = 16;

template <int Bits>
INLINE Words look_up_bytes(const uint8_t* bytes, Words codes) {
  if constexpr (Bits <= 4) return (Words)vqtbl1q_u8(vld1q_u8(bytes), (uint8x16_t)codes);
  uint8x16_t found = vqtbl4q_u8(vld1q_u8_x4(bytes), (uint8x16_t)codes);
  UNROLL for (int first = 64; first < 1 << Bits; first += 64) {  // an index out of range leaves its byte alone
    found = vqtbx4q_u8(found, vld1q_u8_x4(bytes + first), vsubq_u8((uint8x16_t)codes, vdupq_n_u8(first)));
  }
  return (Words)found;
}

#else

constexpr int kChained = 16;

template <int Bits>
inline __attribute__((noinline)) Words look_up_bytes(const uint8_t* bytes, Words codes) {
  auto each = read<std::array<uint8_t, kBytes>>(&codes);
  for (uint8_t& code : each) code = bytes[code];
  return read<Words>(&each);
}

#endif

INLINE Words look_up_nibbles(const uint8_t* sixteen, Words indices) { return look_up_bytes<4>(sixteen, indices); }

inline ByteTable arrange_table(const uint8_t (&bytes)[2][256]) {
  ByteTable table;
  for (int part = 0; part < 2; ++part) {
    for (int i = 0; i < 256; ++i) {
      const uint8_t row_before = i % kChained < 16 ? 0 : bytes[part][i - 16];
      table.bytes[part][i] = bytes[part][i] ^ row_before;
    }
  }
  return table;
}

template <int Bits>
INLINE Words look_up(const ByteTable& table, Words codes) {
  return look_up_bytes<Bits>(table.bytes[0], codes);
}

template <int Bits>
INLINE TwoQuads look_up_pairs(const ByteTable& table, Words codes) {
  return {look_up_bytes<Bits>(table.bytes[0], codes), look_up_bytes<Bits>(table.bytes[1], codes)};
}

#endif

}  // namespace NYBBLE_MODULE
