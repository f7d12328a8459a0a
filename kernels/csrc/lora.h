// out = y + B (A x) for the projections that read one input, each token with the adapter in its own slot.
// nybble_kernels/lora.py has the layout, and reference/lora.py the right answer.
//
// Tokens are sorted by slot and cut into tiles. One job computes the tiles' rank components, A x, and a second adds
// B times those to y. A component is one chain of fused multiply-adds in each lane, and an output is one chain over
// the components, whatever the tile. So a token's bits do not depend on its batch, and one without an adapter is copied.
#pragma once
#include <numeric>

#include "pool.h"

namespace NYBBLE_MODULE {

constexpr Index kLoraPanel = 64;
constexpr int kLoraVectors = 4;               // sums for each token of a tile: components, or vectors of outputs
constexpr int kLoraTokens = kFloatRows / 2;   // in a tile, whose sums then fill the registers
constexpr Index kLoraTaskPanels = 4;

// The buffers of all slots.
template <class Element>
struct LoraSlots {
  const Element *a, *b;
  const float* scales;
  const int32_t* ranks;
  Index max_rank;  // padded
};

// Tokens of one slot that are computed together.
struct LoraTile {
  int32_t slot, num_tokens;
  int32_t tokens[kLoraTokens];
};

// The tiles of a step, in order of slot, so those of tokens without an adapter come first. Returns their number.
inline Index cut_into_lora_tiles(const int32_t* token_slots, Index num_tokens, LoraTile* tiles) {
  int32_t* const order = scratch<int32_t, LoraTile[2]>(num_tokens);
  std::iota(order, order + num_tokens, 0);
  if (!std::is_sorted(token_slots, token_slots + num_tokens)) {
    std::stable_sort(order, order + num_tokens, [=](int32_t a, int32_t b) { return token_slots[a] < token_slots[b]; });
  }
  Index count = 0;
  for (Index i = 0; i < num_tokens; ++i) {
    const int32_t slot = token_slots[order[i]];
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

// components[token][j] = scales[j] * (row j of a) . x[token], for kLoraVectors rows that lie `stride` apart.
template <int T, class Element>
void shrink_tile(const LoraTile& tile, Rows x, const Element* a, Index stride, const float* scales, Rows components) {
  const float* inputs[T];
  UNROLL for (int t = 0; t < T; ++t) inputs[t] = x[tile.tokens[t]];
  Floats sums[T][kLoraVectors] = {};
  auto accumulate = [&](Index k, Index count) {
    Floats values[T];
    UNROLL for (int t = 0; t < T; ++t) values[t] = load(inputs[t] + k, count);
    UNROLL for (int j = 0; j < kLoraVectors; ++j) {
      const Floats weights = load(a + j * stride + k);
      UNROLL for (int t = 0; t < T; ++t) sums[t][j] = fused(weights, values[t], sums[t][j]);
    }
  };
  Index k = 0;
  for (; k + kLoraPanel <= x.width; k += kLoraPanel) {
    UNROLL for (int j = 0; j < kLoraVectors; ++j) prefetch_panel_row(a + (kLoraVectors + j) * stride + k);
    for (Index i = 0; i < kLoraPanel; i += kLanes) accumulate(k + i, kLanes);
  }
  for (; k < x.width; k += kLanes) accumulate(k, x.width - k);
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int j = 0; j < kLoraVectors; ++j) components[tile.tokens[t]][j] = lane_sum(sums[t][j]) * scales[j];
  }
}

// out[token] = y[token] + components[token] @ panel, for the y.width outputs of one panel. It prefetches `next`.
template <int T, class Element>
void expand_tile(const LoraTile& tile, Rows components, const Element* panel, const Element* next, Rows y, Rows out) {
  const float* factors[T];
  UNROLL for (int t = 0; t < T; ++t) factors[t] = components[tile.tokens[t]];
  for (Index first = 0; first < y.width; first += kLoraVectors * kLanes) {
    Floats sums[T][kLoraVectors] = {};
    for (Index j = 0; j < components.width; ++j) {
      if (first == 0) prefetch_panel_row(next + j * kLoraPanel);
      UNROLL for (int v = 0; v < kLoraVectors; ++v) {
        const Floats weights = load(panel + j * kLoraPanel + first + v * kLanes);
        UNROLL for (int t = 0; t < T; ++t) sums[t][v] = fused(weights, splat(factors[t][j]), sums[t][v]);
      }
    }
    UNROLL for (int t = 0; t < T; ++t) {
      UNROLL for (int v = 0; v < kLoraVectors; ++v) {
        const Index n = first + v * kLanes, count = y.width - n;
        if (count > 0) store(out[tile.tokens[t]] + n, load(y[tile.tokens[t]] + n, count) + sums[t][v], count);
      }
    }
  }
}

// The op, bound to its buffers.
template <class Element>
class AddLora {
 public:
  AddLora(Rows x, const std::vector<Rows>& ys, Rows out, const LoraSlots<Element>& slots, const int32_t* token_slots)
      : x_(x), out_(out), slots_(slots), token_slots_(token_slots) {
    Index num_outputs = 0;
    for (const Rows& y : ys) {
      projections_.push_back({y, num_outputs, num_panels_});
      num_outputs += y.width;
      num_panels_ += ceil_div(y.width, kLoraPanel);
    }
  }

  void operator()(Pool& pool, Index num_tokens) const {
    LoraTile* const tiles = scratch<LoraTile, LoraTile>(num_tokens);
    const Index num_tiles = cut_into_lora_tiles(token_slots_, num_tokens, tiles);
    Index rank = 0;
    for (Index i = 0; i < num_tiles; ++i) {
      for (Index p = 0; p < num_projections(); ++p) rank = std::max(rank, rank_of(tiles[i].slot, p));
    }
    if (rank == 0) return pool.for_rows(num_tokens, out_.width, [this](Index row) { copy_row(row); });

    const Index stride = num_projections() * slots_.max_rank;
    const Rows components{scratch<float, AddLora>(num_tokens * stride), stride, stride};
    const Index num_blocks = ceil_div(rank, kLoraVectors);
    const Index num_shrinks = num_projections() * num_blocks;  // for each tile
    pool.run(num_tiles * num_shrinks, [=](Index task) {
      const Index block = task % num_shrinks;
      shrink(tiles[task / num_shrinks], block / num_blocks, block % num_blocks * kLoraVectors, components);
    });
    const Index num_expands = ceil_div(num_panels_, kLoraTaskPanels);
    pool.run(num_tiles * num_expands, [=](Index task) {
      const Index first = task % num_expands * kLoraTaskPanels;
      for (Index panel = first; panel < std::min(num_panels_, first + kLoraTaskPanels); ++panel) {
        expand(tiles[task / num_expands], panel, components);
      }
    });
  }

 private:
  struct Projection {
    Rows y;
    Index first_output, first_panel;
  };

  Index num_projections() const { return projections_.size(); }

  Index rank_of(Index slot, Index p) const { return slot ? slots_.ranks[(slot - 1) * num_projections() + p] : 0; }

  void copy_row(Index row) const {
    for (const Projection& own : projections_) std::copy_n(own.y[row], own.y.width, out_[row] + own.first_output);
  }

  // Computes the components of projection p from `first` on, as many as a tile has.
  void shrink(const LoraTile& tile, Index p, Index first, Rows components) const {
    if (first >= rank_of(tile.slot, p)) return;
    const Index row = ((tile.slot - 1) * num_projections() + p) * slots_.max_rank + first;
    const Index stride = round_up(x_.width, kLoraPanel);
    components.data += p * slots_.max_rank + first;
    with_constant<kLoraTokens>(tile.num_tokens, [&](auto height) {
      shrink_tile<decltype(height)::value>(tile, x_, slots_.a + row * stride, stride, slots_.scales + row, components);
    });
  }

  // Computes the outputs of one panel.
  void expand(const LoraTile& tile, Index panel, Rows components) const {
    Index p = num_projections() - 1;
    while (projections_[p].first_panel > panel) --p;
    const Projection& own = projections_[p];
    const Index first = (panel - own.first_panel) * kLoraPanel;
    const Rows y{own.y.data + first, own.y.stride, std::min(kLoraPanel, own.y.width - first)};
    const Rows out{out_.data + own.first_output + first, out_.stride, y.width};
    const Index rank = rank_of(tile.slot, p);
    if (rank == 0) {
      for (int t = 0; t < tile.num_tokens; ++t) std::copy_n(y[tile.tokens[t]], y.width, out[tile.tokens[t]]);
      return;
    }
    const Index panel_size = slots_.max_rank * kLoraPanel;
    const Element* b = slots_.b + ((tile.slot - 1) * num_panels_ + panel) * panel_size;
    const Rows factors{components.data + p * slots_.max_rank, components.stride, rank};
    with_constant<kLoraTokens>(tile.num_tokens, [&](auto height) {
      expand_tile<decltype(height)::value>(tile, factors, b, b + 2 * panel_size, y, out);
    });
  }

  Rows x_, out_;
  LoraSlots<Element> slots_;
  const int32_t* token_slots_;
  std::vector<Projection> projections_;
  Index num_panels_ = 0;
};

}  // namespace NYBBLE_MODULE
