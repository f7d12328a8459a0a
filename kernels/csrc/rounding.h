// Rounds a token's inputs to 8 bits, with a step for each block of 32.
#pragma once
#include "panels.h"

namespace NYBBLE_MODULE {

// 32 inputs of a token, rounded. Those of a tile of tokens lie as [block][token], so that it reads one stream.
struct RoundedBlock {
  int8_t values[kBlock];
  float step;
  float correction;  // in a weight group's first block: minus the group's sum, times the zero if all rows share one
};

// Fills `num_blocks` blocks, `stride` apart. `unit` is the worth of one step of a weight's code, apart from its scale.
inline void round_row(const float* x, Index width, Index num_blocks, Index per_group, float unit, float zero,
                      RoundedBlock* out, Index stride) {
  constexpr int parts = kBlock / kLanes;
  for (Index first = 0; first < num_blocks; first += per_group) {
    Floats sum{};
    for (Index block = first; block < std::min(num_blocks, first + per_group); ++block) {
      Floats values[parts];
      Ints magnitude{};
      UNROLL for (int i = 0; i < parts; ++i) {
        const Index k = block * kBlock + i * kLanes;
        values[i] = load(x + k, width - k);
        magnitude = larger_magnitude(magnitude, values[i]);
      }
      const float largest = largest_magnitude(magnitude);
      const float step = largest / 127 * unit;
      Ints rounded[parts], integer_sum{};
      UNROLL for (int i = 0; i < parts; ++i) {
        rounded[i] = nearest(values[i] * (127 / largest));
        integer_sum += rounded[i];
      }
      store_chars(out[block * stride].values, rounded);
      out[block * stride].step = step;
      sum = fused(to_floats(integer_sum), splat(step), sum);
    }
    out[first * stride].correction = -zero * lane_sum(sum);
  }
}

// Reorders the inputs to meet the weights as `look_up_pairs` gives them.
inline void put_in_pair_order(RoundedBlock& block) {
  const RoundedBlock plain = block;
  UNROLL for (int i = 0; i < kBlock; ++i) block.values[i] = plain.values[i / 8 * 8 + kPairOrder[i % 8]];
}

}  // namespace NYBBLE_MODULE
