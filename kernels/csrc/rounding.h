// Rounds a token's inputs to 8 bits, with a step for each block of 32.
#pragma once
#include "panels.h"

namespace NYBBLE_MODULE {

// 32 inputs of a token, rounded. Those of a tile of tokens lie as [block][token], so that it reads one stream.
struct RoundedBlock {
  int8_t values[kBlock];
  float step;
  union {
    // Minus a sum of inputs, times the zero if all rows share one. Where weight groups split blocks, there is one for
    // each half of every block. Otherwise a group's first block holds one for the whole group.
    float corrections[2];
    int32_t first_sums[2];  // for centred codes: the lane of a `Dot` sum from which each half's products start
  };
};

constexpr int kBlockVectors = kBlock / kLanes;

// Rounds the first 32 of `count` inputs into `out`, apart from its corrections, and leaves the integers in `rounded`.
// `unit` is the worth of one step of a weight's code, apart from its scale.
INLINE void round_block(const float* x, Index count, float unit, Ints (&rounded)[kBlockVectors], RoundedBlock& out) {
  Floats values[kBlockVectors];
  Ints magnitude{};
  UNROLL for (int i = 0; i < kBlockVectors; ++i) {
    values[i] = load(x + i * kLanes, count - i * kLanes);
    magnitude = larger_magnitude(magnitude, values[i]);
  }
  const float largest = largest_magnitude(magnitude);
  UNROLL for (int i = 0; i < kBlockVectors; ++i) rounded[i] = nearest(values[i] * (127 / largest));
  store_chars(out.values, rounded);
  out.step = largest / 127 * unit;
}

// The sum of `count` vectors, lane by lane.
INLINE Floats sum_of(const Ints* vectors, int count) {
  Ints sum{};
  UNROLL for (int i = 0; i < count; ++i) sum += vectors[i];
  return to_floats(sum);
}

// Fills `num_blocks` blocks, `stride` apart, for weight groups of `per_group` whole blocks.
inline void round_row(const float* x, Index width, Index num_blocks, Index per_group, float unit, float zero,
                      RoundedBlock* out, Index stride) {
  for (Index first = 0; first < num_blocks; first += per_group) {
    Floats sum{};
    for (Index block = first; block < std::min(num_blocks, first + per_group); ++block) {
      Ints rounded[kBlockVectors];
      round_block(x + block * kBlock, width - block * kBlock, unit, rounded, out[block * stride]);
      sum = fused(sum_of(rounded, kBlockVectors), splat(out[block * stride].step), sum);
    }
    out[first * stride].corrections[0] = -zero * lane_sum(sum);
  }
}

// The same for weight groups that split blocks.
inline void round_split_row(const float* x, Index width, Index num_blocks, float unit, float zero, RoundedBlock* out,
                            Index stride) {
  constexpr int kHalfVectors = kHalfBlock / kLanes;
  for (Index block = 0; block < num_blocks; ++block, out += stride) {
    Ints rounded[kBlockVectors];
    round_block(x + block * kBlock, width - block * kBlock, unit, rounded, *out);
    UNROLL for (int half = 0; half < 2; ++half) {
      out->corrections[half] = -zero * out->step * lane_sum(sum_of(rounded + half * kHalfVectors, kHalfVectors));
    }
  }
}

// The same for the centred codes of superblock_tiles.h. `middle` is the code that stands for zero.
inline void round_centered_row(const float* x, Index num_blocks, uint32_t middle, RoundedBlock* out, Index stride) {
  typedef int8_t Bytes __attribute__((vector_size(kBytes)));
  const Words middles = Words{} + middle * 0x01010101u;
  for (Index block = 0; block < num_blocks; ++block, out += stride) {
    Ints rounded[kBlockVectors];
    round_block(x + block * kBlock, kBlock, 1, rounded, *out);
    UNROLL for (int half = 0; half < 2; ++half) {
      Ints sum{};
      UNROLL for (int quad = 4 * half; quad < 4 * half + 4; ++quad) {
        const Words inputs = Words{} + read<uint32_t>(out->values + 4 * quad);
        sum = Dot<6>::add(sum, middles, (Words)(-(Bytes)inputs));
      }
      out->first_sums[half] = sum[0];
    }
  }
}

// Reorders the inputs to meet the weights as `look_up_pairs` gives them.
inline void put_in_pair_order(RoundedBlock& block) {
  const RoundedBlock plain = block;
  UNROLL for (int i = 0; i < kBlock; ++i) block.values[i] = plain.values[i / 8 * 8 + kPairOrder[i % 8]];
}

}  // namespace NYBBLE_MODULE
