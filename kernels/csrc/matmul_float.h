// y = x @ w.T + bias in fp32, for dense weights, and for packed ones whose inputs are not to be rounded.
// The order of an output's sum is the same in every tile.
#pragma once
#include "dequantize.h"
#include "matmul_fp8.h"
#include "pool.h"

namespace NYBBLE_MODULE {

// Computes one column of y, which is kTilePanels panels. Packed weights are dequantized a slice of K at a time.
inline void float_column(Rows x, Index num_tokens, const Panels& w, Index column, Rows y) {
  const Index panel = column * kTilePanels;
  const Index n = panel * kLanes;
  for (Index token = 0; token < num_tokens; ++token) {
    for (Index i = n; i < n + kTilePanels * kLanes; i += kLanes) {
      store(y[token] + i, w.bias ? load(w.bias + i) : Floats{});
    }
  }
  if (w.is_fp8() && !w.splits_blocks() && w.num_inputs % kBlock == 0) {
    return fp8_column(x, num_tokens, w, panel, {y.data + n, y.stride, 0});
  }
  for (Index k = 0; k < w.num_inputs; k += kFloatDepth) {
    const Index depth = std::min(kFloatDepth, w.num_inputs - k);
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
    alignas(64) float values[kTilePanels][kFloatDepth * kLanes];
    const Index first_block = k / w.block_inputs();
    const Index num_blocks = ceil_div(depth, w.block_inputs());
    for (int p = 0; p < kTilePanels; ++p) dequantize(w, panel + p, first_block, num_blocks, values[p]);
    accumulate(&values[0][0], kFloatDepth * kLanes);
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
