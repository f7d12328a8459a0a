// out = y + B (A x) for the projections that read one input, each token with the adapter in its own slot.
// nybble_kernels/lora.py has the layout, and reference/lora.py the right answer.
//
// B (A x) needs only x, so it is computed by side tasks of the matmul's job, and a row op then adds it to y. Jobs of
// its own would cost a small model more in hand-overs between cores than in arithmetic.
//
// Tokens are sorted by slot and cut into tiles. A task shrinks one tile to its rank components for one projection, and
// expands those. A component is one chain of fused multiply-adds in each lane, and an output is one chain over the
// components, whatever the tile. So a token's bits do not depend on its batch, and one with no adapter is copied.
#pragma once
#include <numeric>

#include "pool.h"

namespace NYBBLE_MODULE {

constexpr Index kLoraPanel = 64;
constexpr int kLoraVectors = 4;              // sums for each token of a tile: components, or vectors of outputs
constexpr int kLoraTokens = kFloatRows / 2;  // in a tile, whose sums then fill the registers
constexpr Index kLoraPanelsAhead = 4;        // of the one in use, which is about the latency of memory

// Which adapter each token has.
struct LoraRanks {
  const int32_t* token_slots;
  const int32_t* ranks;
  Index num_projections;

  // It is 0 for no adapter, and for one that leaves the projection alone.
  Index of(Index slot, Index projection) const { return slot ? ranks[(slot - 1) * num_projections + projection] : 0; }
};

// Tokens of one slot that are computed together.
struct LoraTile {
  int32_t slot, num_tokens;
  int32_t tokens[kLoraTokens];
};

// Fills `tiles` with the tokens that have an adapter, and returns their number.
inline Index cut_into_lora_tiles(const int32_t* token_slots, Index num_tokens, LoraTile* tiles) {
  struct Order {};
  int32_t* const order = scratch<int32_t, Order>(num_tokens);
  std::iota(order, order + num_tokens, 0);
  if (!std::is_sorted(token_slots, token_slots + num_tokens)) {
    std::sort(order, order + num_tokens, [=](int32_t a, int32_t b) { return token_slots[a] < token_slots[b]; });
  }
  Index count = 0;
  for (Index i = 0; i < num_tokens; ++i) {
    const int32_t slot = token_slots[order[i]];
    if (slot == 0) continue;
    const bool joins_last = count > 0 && tiles[count - 1].slot == slot && tiles[count - 1].num_tokens < kLoraTokens;
    if (!joins_last) tiles[count++] = {slot, 0, {}};
    LoraTile& tile = tiles[count - 1];
    tile.tokens[tile.num_tokens++] = order[i];
  }
  return count;
}

// Prefetches kLoraPanel elements.
template <class Element>
INLINE void prefetch_panel_row(const Element* from) {
  UNROLL for (Index i = 0; i < kLoraPanel; i += 64 / sizeof(Element)) __builtin_prefetch(from + i);
}

// components[t][j] = scales[j] * (row j of a) . x[t], for kLoraVectors rows of `width`, padded to whole panels.
// It prefetches as many elements from `next` on.
template <int T, class Element>
void shrink_tile(float* const (&x)[T], Index width, const Element* a, const Element* next, const float* scales,
                 Rows components) {
  const Index stride = round_up(width, kLoraPanel);
  Floats sums[T][kLoraVectors] = {};
  auto accumulate = [&](Index k, Index count) {
    Floats values[T];
    UNROLL for (int t = 0; t < T; ++t) values[t] = load(x[t] + k, count);
    UNROLL for (int j = 0; j < kLoraVectors; ++j) {
      const Floats weights = load(a + j * stride + k);
      UNROLL for (int t = 0; t < T; ++t) sums[t][j] = fused(weights, values[t], sums[t][j]);
    }
  };
  Index k = 0;
  for (; k + kLoraPanel <= width; k += kLoraPanel) {
    UNROLL for (int j = 0; j < kLoraVectors; ++j) prefetch_panel_row(next + kLoraVectors * k + j * kLoraPanel);
    for (Index i = 0; i < kLoraPanel; i += kLanes) accumulate(k + i, kLanes);
  }
  for (; k < width; k += kLanes) accumulate(k, width - k);
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int j = 0; j < kLoraVectors; ++j) components[t][j] = lane_sum(sums[t][j]) * scales[j];
  }
}

// out[t] = components[t] @ b, for `width` outputs. The panels of b lie `stride` apart.
template <int T, class Element>
void expand_tile(Rows components, const Element* b, Index stride, float* const (&out)[T], Index width) {
  for (Index n = 0; n < width; n += kLoraVectors * kLanes) {
    const Element* const columns = b + n / kLoraPanel * stride + n % kLoraPanel;
    Floats sums[T][kLoraVectors] = {};
    for (Index j = 0; j < components.width; ++j) {
      const Element* const row = columns + j * kLoraPanel;
      UNROLL for (int v = 0; v < kLoraVectors; v += 64 / sizeof(Element) / kLanes) {
        __builtin_prefetch(row + kLoraPanelsAhead * stride + v * kLanes);
      }
      UNROLL for (int v = 0; v < kLoraVectors; ++v) {
        const Floats weights = load(row + v * kLanes);
        UNROLL for (int t = 0; t < T; ++t) sums[t][v] = fused(weights, splat(components[t][j]), sums[t][v]);
      }
    }
    UNROLL for (int v = 0; v < kLoraVectors; ++v) {
      const Index first = n + v * kLanes;
      if (first >= width) break;
      UNROLL for (int t = 0; t < T; ++t) store(out[t] + first, sums[t][v], width - first);
    }
  }
}

// The products B (A x), bound to their buffers. Where a rank is 0, `out` is not written.
template <class Element>
class LoraProducts {
 public:
  // The tensors of all slots. `max_rank` is the padded one.
  struct Weights {
    const Element *a, *b;
    const float* scales;
    Index max_rank;
  };

  LoraProducts(Rows x, const std::vector<Index>& widths, const Weights& weights, const LoraRanks& ranks, Rows out)
      : x_(x), out_(out), weights_(weights), ranks_(ranks) {
    Index num_outputs = 0;
    for (const Index width : widths) {
      projections_.push_back({width, num_outputs, num_panels_});
      num_outputs += width;
      num_panels_ += ceil_div(width, kLoraPanel);
    }
  }

  // The tasks of a step. They are valid until this thread asks for others.
  SideTasks operator()(Index num_tokens) const {
    LoraTile* const tiles = scratch<LoraTile, LoraTile>(num_tokens);
    const Index num_tiles = cut_into_lora_tiles(ranks_.token_slots, num_tokens, tiles);
    auto run = [this, tiles](Index task) {
      const LoraTile& tile = tiles[task / ranks_.num_projections];
      with_constant<kLoraTokens>(tile.num_tokens, [&](auto height) {
        this->template compute<decltype(height)::value>(tile, task % ranks_.num_projections);
      });
    };
    return {num_tiles * ranks_.num_projections, run};
  }

 private:
  struct Projection {
    Index width, first_output, first_panel;
  };

  template <int T>
  void compute(const LoraTile& tile, Index index) const {
    const Index max_rank = weights_.max_rank;
    const Index stride = round_up(x_.width, kLoraPanel);
    const Index first_row = ((tile.slot - 1) * ranks_.num_projections + index) * max_rank;
    const Element* const a = weights_.a + first_row * stride;
    const float* const scales = weights_.scales + first_row;
    __builtin_prefetch(scales);  // each of these is a trip to memory, and they would otherwise come in turn
    UNROLL for (int j = 0; j < kLoraVectors; ++j) prefetch_panel_row(a + j * stride);

    const Projection& own = projections_[index];
    const Index rank = ranks_.of(tile.slot, index);
    if (rank == 0) return;
    const Element* const b = weights_.b + ((tile.slot - 1) * num_panels_ + own.first_panel) * max_rank * kLoraPanel;
    float *inputs[T], *outputs[T];
    for (int t = 0; t < T; ++t) {
      inputs[t] = x_[tile.tokens[t]];
      outputs[t] = out_[tile.tokens[t]] + own.first_output;
    }
    float* const components = scratch<float, LoraProducts>(T * max_rank);
    for (Index j = 0; j < rank; j += kLoraVectors) {
      const Element* const next = j + kLoraVectors < rank ? a + (j + kLoraVectors) * stride : b;
      shrink_tile(inputs, x_.width, a + j * stride, next, scales + j, {components + j, max_rank, kLoraVectors});
    }
    expand_tile({components, max_rank, rank}, b, max_rank * kLoraPanel, outputs, own.width);
  }

  Rows x_, out_;
  Weights weights_;
  LoraRanks ranks_;
  std::vector<Projection> projections_;
  Index num_panels_ = 0;
};

// One row of the result: each y, plus its product if the token's adapter has one. `products` may be `out`.
inline void lora_sum_row(const std::vector<Rows>& ys, Rows products, const LoraRanks& ranks, Rows out, Index row) {
  Index first = 0;
  for (size_t index = 0; index < ys.size(); ++index) {
    const float* const y = ys[index][row];
    const Index width = ys[index].width;
    if (ranks.of(ranks.token_slots[row], index) == 0) {
      std::copy_n(y, width, out[row] + first);
    } else {
      for (Index n = 0; n < width; n += kLanes) {
        const Floats sum = load(y + n, width - n) + load(products[row] + first + n, width - n);
        store(out[row] + first + n, sum, width - n);
      }
    }
    first += width;
  }
}

}  // namespace NYBBLE_MODULE
