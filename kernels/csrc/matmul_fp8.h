// y += x @ w.T for FP8 (e4m3) weights whose groups and rows are whole blocks. Their table is e4m3 over 256.
//
// A shift and a mask make a code the float that has its sign, exponent and mantissa bits, which is 2^-112 times its
// entry. Some of that factor is made up before the products, so that none underflows, and the rest with the scale,
// after the sum over a slice of a group. Few tokens lift their inputs and many lift the weights. Both are exact, so a
// token gets the same bits either way.
#pragma once
#include "float_tiles.h"
#include "host.h"

namespace NYBBLE_MODULE {

constexpr float kFp8Lift = 0x1p80f, kFp8Rest = 0x1p32f;
constexpr int kFp8Tokens = 2;  // beyond this, codes are better turned into floats once

// The float of code i in each lane of a quad. Repacking has replaced the codes of NaN.
// The load starts early, in the quad or header before, so that the code arrives in the lane's top byte.
INLINE Floats fp8_bits(const uint8_t* quad, int i) {
  return (Floats)((Words)(read<Ints>(quad + i - 3) >> 4) & 0x87f00000);
}

// Some quads of one group in each of kTilePanels panels.
struct Fp8Slice {
  const uint8_t* codes;
  Index stride;  // bytes from one panel to the next
  Floats scales[kTilePanels];
};

// Adds the product of T tokens and the packed codes to y.
template <int T>
INLINE void fp8_tile(Rows x, const Fp8Slice& w, Rows y) {
  const Index prefetch_bytes = kPrefetchBytes;
  const uint8_t* quad = w.codes;
  Floats sums[kTilePanels][T] = {};
  ROLLED for (Index k = 0; k < x.width; k += 4, quad += kBytes) {
    UNROLL for (int p = 0; p < kTilePanels; ++p) __builtin_prefetch(quad + p * w.stride + prefetch_bytes);
    UNROLL for (int i = 0; i < 4; ++i) {
      UNROLL for (int p = 0; p < kTilePanels; ++p) {
        const Floats weights = fp8_bits(quad + p * w.stride, i);
        UNROLL for (int t = 0; t < T; ++t) sums[p][t] = fused(splat(x[t][k + i]) * kFp8Lift, weights, sums[p][t]);
      }
    }
  }
  UNROLL for (int p = 0; p < kTilePanels; ++p) {
    UNROLL for (int t = 0; t < T; ++t) {
      float* const out = y[t] + p * kLanes;
      store(out, fused(sums[p][t], w.scales[p], load(out)));
    }
  }
}

// The same for any number of tokens, through a copy of the weights as floats.
inline void fp8_batch(Rows x, Index num_tokens, const Fp8Slice& w, Rows y) {
  alignas(64) float values[kTilePanels][kFloatDepth * kLanes];
  for (int p = 0; p < kTilePanels; ++p) {
    const uint8_t* quad = w.codes + p * w.stride;
    for (Index k = 0; k < x.width; k += 4, quad += kBytes) {
      __builtin_prefetch(quad + kPrefetchBytes);
      UNROLL for (int i = 0; i < 4; ++i) store(values[p] + (k + i) * kLanes, fp8_bits(quad, i) * kFp8Lift);
    }
  }
  for (Index token = 0; token < num_tokens; token += kFloatRows) {
    with_constant<kFloatRows>(std::min<Index>(kFloatRows, num_tokens - token), [&](auto height) {
      constexpr int R = decltype(height)::value;
      float_tile<R, true>(x.from(token), values[0], kFloatDepth * kLanes, y.from(token), w.scales);
    });
  }
}

// Adds the product with kTilePanels panels to y, which starts at their first output.
inline void fp8_column(Rows x, Index num_tokens, const Panels& w, Index panel, Rows y) {
  const Index per_group = w.blocks_per_segment() * kBlock;
  Fp8Slice slice{w.first_segment(panel), w.panel_bytes(), {}};
  for (Index first = 0; first < w.num_inputs; first += per_group) {
    for (int p = 0; p < kTilePanels; ++p) slice.scales[p] = read_scales(slice.codes + p * slice.stride) * kFp8Rest;
    slice.codes += w.header_bytes();
    const Index end = std::min(w.num_inputs, first + per_group);
    for (Index k = first; k < end; k += kFloatDepth) {
      const Rows inputs{x.data + k, x.stride, std::min(kFloatDepth, end - k)};
      if (num_tokens > kFp8Tokens) {
        fp8_batch(inputs, num_tokens, slice, y);
      } else {
        with_constant<kFp8Tokens>(num_tokens, [&](auto count) { fp8_tile<decltype(count)::value>(inputs, slice, y); });
      }
      slice.codes += inputs.width * kLanes;
    }
  }
}

}  // namespace NYBBLE_MODULE
