// y = x @ w.T + bias in fp32, for dense weights, and for packed ones whose inputs are not to be rounded.
// Each output is one chain of fused multiply-adds in input order, whatever the tile.
#pragma once
#include "dequantize.h"
#include "pool.h"

namespace NYBBLE_MODULE {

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
template <int R, class Element>
void float_tile(Rows x, const Element* panels, Index stride, Rows y) {
  constexpr int C = tile_vectors(R);
  for (int first = 0; first < kTilePanels; first += C) {
    const Element* b[C];
    Floats sums[R][C];
    UNROLL for (int c = 0; c < C; ++c) {
      b[c] = panels + (first + c) * stride;
      UNROLL for (int r = 0; r < R; ++r) sums[r][c] = load(y[r] + (first + c) * kLanes);
    }
    multiply_tile<false>(sums, x.data, x.stride, b, kLanes, x.width, b);
    UNROLL for (int c = 0; c < C; ++c) {
      UNROLL for (int r = 0; r < R; ++r) store(y[r] + (first + c) * kLanes, sums[r][c]);
    }
  }
}

// Computes one column of y, which is kTilePanels panels. Packed weights are dequantized a slice of K at a time.
inline void float_column(Rows x, Index num_tokens, const Panels& w, Index column, Rows y) {
  constexpr Index kDepth = 256;  // inputs at a time: their weights stay in the nearest caches for all tokens
  const Index panel = column * kTilePanels;
  const Index n = panel * kLanes;
  for (Index token = 0; token < num_tokens; ++token) {
    for (Index i = n; i < n + kTilePanels * kLanes; i += kLanes) {
      store(y[token] + i, w.bias ? load(w.bias + i) : Floats{});
    }
  }
  for (Index k = 0; k < w.num_inputs; k += kDepth) {
    const Index depth = std::min(kDepth, w.num_inputs - k);
    auto accumulate = [&](const auto* panels, Index stride) {
      for (Index token = 0; token < num_tokens; token += kFloatRows) {
        with_constant<kFloatRows>(std::min<Index>(kFloatRows, num_tokens - token), [&](auto height) {
          float_tile<decltype(height)::value>({x[token] + k, x.stride, depth}, panels, stride,
                                              {y[token] + n, y.stride, 0});
        });
      }
    };
    if (!w.is_packed()) {
      with_element(w.format, [&](auto element) {
        const Index stride = w.num_inputs * kLanes;
        accumulate(reinterpret_cast<const decltype(element)*>(w.data) + panel * stride + k * kLanes, stride);
      });
      continue;
    }
    alignas(64) float values[kTilePanels][kDepth * kLanes];
    const Index first_block = k / w.block_inputs();
    const Index num_blocks = ceil_div(depth, w.block_inputs());
    for (int p = 0; p < kTilePanels; ++p) dequantize(w, panel + p, first_block, num_blocks, values[p]);
    accumulate(&values[0][0], kDepth * kLanes);
  }
}

// A task is a column. A narrow weight, such as a router's, has too few for the threads, so its tokens are cut up too.
inline void matmul_float(Pool& pool, Rows x, Index num_tokens, const Panels& w, Rows y, const SideTasks& side) {
  constexpr Index kLeastTokens = 48;  // of a task: whole tiles, and enough to pay for reading its weights
  const Index num_columns = w.num_panels() / kTilePanels;
  const Index most_spans = ceil_div(4 * pool.num_threads(), num_columns);
  const Index span = round_up(ceil_div(num_tokens, most_spans), kLeastTokens);
  auto compute = [&](Index task) {
    const Index first = task / num_columns * span;
    float_column(x.from(first), std::min(span, num_tokens - first), w, task % num_columns, y.from(first));
  };
  pool.run(ceil_div(num_tokens, span) * num_columns, compute, side);
}

}  // namespace NYBBLE_MODULE
