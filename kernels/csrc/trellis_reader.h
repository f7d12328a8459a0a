// Decodes the symbols of a trellis weight, as trellis.py specifies, into a byte for each weight:
//
//   byte = first[i] + second[j]        weight = scale * (byte - center)
//
// Symbols lie in blocks as any other codes do. A block is four steps of the code's eight lanes, so quad 2t holds step t
// of lanes 0 to 3, and quad 2t + 1 that of lanes 4 to 7. The earlier symbols of a lane are thus the same byte of the
// quads 2, 4 and 6 before, and a reader keeps those from one block to the next.
#pragma once
#include "panels.h"

namespace NYBBLE_MODULE {

// Reads the quads of one panel, in order. It starts as at the beginning of a row, where earlier symbols are zero.
template <int Bits>
class TrellisReader {
 public:
  static constexpr int kStored = Bits, kParts = 1, kBits = trellis_value_bits(Bits);

  // Makes ready for the block that follows this one.
  INLINE void resume_after(const uint8_t* block) {
    UNROLL for (int quad = 8 - 2 * kMemory; quad < 8; ++quad) remember(quad, read_quad<Bits>(block, quad));
  }

  INLINE Words quad(const uint8_t* block, int quad, const CodeTables& tables) {
    const Words own = read_quad<Bits>(block, quad);
    const Words bytes = decode(own, earlier_[quad % 2], tables);
    remember(quad, own);
    return bytes;
  }

 private:
  static constexpr int kMemory = Bits == 2 ? 3 : 2;

  // No left shift here moves a bit into the next byte.
  static INLINE Words decode(Words s0, const Words (&earlier)[kMemory], const CodeTables& tables) {
    const Words s1 = earlier[0], u = s0 ^ earlier[kMemory - 1];
    if constexpr (Bits == 2) {
      return look_up_nibbles(tables.first, u ^ s1 << 2);
    } else if constexpr (Bits == 3) {
      return look_up_nibbles(tables.first, u) + look_up_nibbles(tables.second, as_nibbles(s1 ^ u << 3));
    } else {
      const Words i = top_nibbles<Bits>(u), j = xor_rest<Bits>(s1, u);
      return look_up_nibbles(tables.first, i) + look_up_nibbles(tables.second, j);
    }
  }

  // The index that is the highest four of each byte's `Width` bits.
  template <int Width>
  static INLINE Words top_nibbles(Words bytes) {
#if defined(NYBBLE_AVX2)  // which has no shift of bytes, but their average with 31 is 16 + byte / 2
    if constexpr (Width == 5) return (Words)_mm256_avg_epu8((__m256i)bytes, _mm256_set1_epi8(31));
#endif
    return bytes >> (Width - 4) & kNibbles;
  }

  // The index that is `to`, with the bits that `top_nibbles` leaves of `bytes` xor its highest ones.
  template <int Width>
  static INLINE Words xor_rest(Words to, Words bytes) {
#if defined(NYBBLE_AVX2)  // where one shuffle does for a shift and a mask
    static constexpr uint8_t kShifted[2][16] = {{0, 8, 0, 8, 0, 8, 0, 8, 0, 8, 0, 8, 0, 8, 0, 8},
                                                {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12}};
    return to ^ look_up_nibbles(kShifted[Width - 5], bytes);
#else
    return (to ^ bytes << (8 - Width)) & kNibbles;
#endif
  }

  INLINE void remember(int quad, Words symbols) {
    UNROLL for (int age = kMemory - 1; age > 0; --age) earlier_[quad % 2][age] = earlier_[quad % 2][age - 1];
    earlier_[quad % 2][0] = symbols;
  }

  Words earlier_[2][kMemory] = {};  // for even and odd quads, the newest first
};

// At 4 bits a vector is a whole step, so the indices of two quads are formed at once, from half as many registers.
template <>
class TrellisReader<4> {
 public:
  static constexpr int kStored = 4, kParts = 1, kBits = trellis_value_bits(4);

  INLINE void resume_after(const uint8_t* block) {
    s2_ = read<Words>(block + 2 * kBytes);
    s1_ = read<Words>(block + 3 * kBytes);
  }

  INLINE Words quad(const uint8_t* block, int quad, const CodeTables& tables) {
    const Words s0 = read<Words>(block + quad / 2 * kBytes);
    const Words i = s0 ^ s2_, j = s1_ ^ (i & 0x88888888u);
    if (quad % 2 == 1) s2_ = std::exchange(s1_, s0);
    const int shift = quad % 2 * 4;
    return look_up_nibbles(tables.first, i >> shift & kNibbles) + look_up_nibbles(tables.second, j >> shift & kNibbles);
  }

 private:
  Words s1_{}, s2_{};
};

}  // namespace NYBBLE_MODULE
