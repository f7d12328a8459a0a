// The innermost loops of products in fp32. Each sum is one chain of fused multiply-adds in input order.
#pragma once
#include "panels.h"

namespace NYBBLE_MODULE {

constexpr Index kFloatDepth = 256;  // inputs at a time: their weights stay in the nearest caches for all tokens

// A tile of R rows is this many vectors wide: few rows need more sums in flight to hide their latency.
constexpr int tile_vectors(int rows) { return 2 * rows <= kFloatRows ? 4 : 2; }

// sums[r][c] += sum over k < depth of a[r][k] * (the vector at b[c] + k * b_stride)
// For every 16 elements of a row that it reads, it can prefetch the next 16 from next[c] on.
template <bool Prefetches = true, int R, int C, class Element>
INLINE void multiply_tile(Floats (&sums)[R][C], const float* a, Index a_stride, const Element* const (&b)[C],
                          Index b_stride, Index depth, const Element* const (&next)[C]) {
  for (Index k = 0; k < depth; ++k) {
    if constexpr (Prefetches) {
      UNROLL for (int c = 0; c < C; c += 16 / kLanes) __builtin_prefetch(next[c] + k * 16);
    }
    // The shorter side's operands are the ones held in registers.
    UNROLL for (int i = 0; i < R * C; ++i) {
      const int r = R < C ? i % R : i / C;
      const int c = R < C ? i / R : i % C;
      sums[r][c] = fused(splat(a[r * a_stride + k]), load(b[c] + k * b_stride), sums[r][c]);
    }
  }
}

// Adds the product of R tokens of x and kTilePanels dense panels, `stride` elements apart, to y.
// If it `IsScaled`, each panel's product is multiplied by its `scales` first.
template <int R, bool IsScaled = false, class Element>
void float_tile(Rows x, const Element* panels, Index stride, Rows y, [[maybe_unused]] const Floats* scales = nullptr) {
  constexpr int C = tile_vectors(R);
  for (int first = 0; first < kTilePanels; first += C) {
    const Element* b[C];
    Floats sums[R][C];
    UNROLL for (int c = 0; c < C; ++c) {
      b[c] = panels + (first + c) * stride;
      UNROLL for (int r = 0; r < R; ++r) sums[r][c] = IsScaled ? Floats{} : load(y[r] + (first + c) * kLanes);
    }
    multiply_tile<false>(sums, x.data, x.stride, b, kLanes, x.width, b);
    UNROLL for (int c = 0; c < C; ++c) {
      UNROLL for (int r = 0; r < R; ++r) {
        float* const out = y[r] + (first + c) * kLanes;
        if constexpr (IsScaled) sums[r][c] = fused(sums[r][c], scales[first + c], load(out));
        store(out, sums[r][c]);
      }
    }
  }
}

}  // namespace NYBBLE_MODULE
