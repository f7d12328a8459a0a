// y = x @ w.T + bias for packed weights, with x rounded to 8 bits in blocks of 32 inputs.
//
//   y = sum over groups of scale * (sum over blocks of step * dot(codes, xq)  -  zero * sum of x)
//
// A codebook's table is rounded too, so that a look-up turns its codes into affine ones.
//
// Decoding is bound by memory: its tile is four panels, so a thread reads four streams at once.
// Prefill is bound by arithmetic: its tile is kIntPanels by kIntTokens, and with enough tokens the
// codes are first spread to bytes, once for all of them. Every tile does the same float operations
// in the same order for an output, so a token's result does not depend on its batch.
#pragma once
#include "host.h"
#include "int8_tiles.h"
#include "pool.h"

namespace NYBBLE_MODULE {

// One product, cut into tasks. It holds all that a task needs by value, because each pointer that another thread
// follows costs it a trip to this one's cache.
class IntProduct {
 public:
  IntProduct() = default;

  IntProduct(const Panels& w, Index num_tokens, RoundedBlock* rounded, Rows y, Index num_threads)
      : y_(y), bias_(w.bias), rounded_(rounded), num_tokens_(num_tokens) {
    constexpr Index kSpreadFromTokens = 24;  // below this, spreading costs more than it saves
    constexpr Index kTaskBytes = 32 << 10;
    const IntKernels kernels = int8_kernels_for(w);
    const bool is_prefill = num_tokens >= kSpreadFromTokens, decodes = num_tokens == 1 && kernels.decode;
    const bool spreads = !decodes && (is_prefill || !kernels.packed[0]);
    spread_ = spreads ? kernels.spread : nullptr;
    tiles_ = decodes ? IntTiles{kernels.decode} : spreads ? kernels.on_bytes : kernels.packed;
    tile_panels_ = decodes ? kTilePanels : kIntPanels;
    parts_ = w.weights_per_code;
    unit_ = w.table ? w.table->step : 1;
    zero_ = w.has_zeros ? 1 : w.table ? shared_zero(table_bits(w.bits)) - w.table->offset : shared_zero(w.bits);

    // A column is kTilePanels panels. Where memory is the bound, it has one from each quarter of the weight, so that the
    // next column continues the same streams: the hardware's prefetcher gives up on short ones. The quarters are an odd
    // number of panels long, and a last column takes what is left. Streams a large power of two apart would compete for
    // the same cache sets, which cost a 7B model's 4-bit layers 15% on Zen 3.
    num_columns_ = w.num_panels() / kTilePanels, panel_bytes_ = w.panel_bytes();
    quarter_ = is_prefill ? 0 : (num_columns_ - 1) | 1;
    task_columns_ = is_prefill ? std::clamp<Index>(num_columns_ / (16 * num_threads), 1, 4) : ceil_div(kTaskBytes, kTilePanels * panel_bytes_ * num_tokens);
    whole_ = {w.data, panel_bytes_, w.num_blocks(), w.blocks_per_group(), w.has_zeros, w.table ? &w.table->rounded : nullptr, kL1Bytes / 32};

    // Spread weights stay in half of L1 while the tokens pass by, and those tokens' inputs in half of L2 while the panels do.
    auto even_share = [](Index count, Index most) { return ceil_div(count, ceil_div(count, most)); };
    const Index depth = spreads ? even_share(whole_.num_blocks, kL1Bytes / 2 / (kIntPanels * parts_ * 8 * kBytes)) : whole_.num_blocks;
    depth_ = round_up(depth, whole_.per_group), depth_bytes_ = depth_ / whole_.per_group * w.group_bytes();
    const Index most_tokens = std::max<Index>(4 * kSpreadFromTokens, kL2Bytes / 2 / (depth_ * parts_ * sizeof(RoundedBlock)));
    span_ = round_up(even_share(num_tokens, most_tokens), kIntTokens);
  }

  void round_tile(Rows x, Index first) const {
    for (Index t = 0; t < height(first); ++t) {
      round_row(x[first + t], x.width, whole_.num_blocks * parts_, whole_.per_group * parts_, unit_, zero_, inputs(first, 0) + t, height(first));
    }
    for (Index i = 0; parts_ == 2 && i < height(first) * whole_.num_blocks * parts_; ++i) put_in_pair_order(inputs(first, 0)[i]);
  }

  Index num_tasks() const { return ceil_div(num_columns_, task_columns_); }

  void run(Index task) const {
    for (Index first = 0; first < num_tokens_; first += span_) {
      for (Index block = 0, offset = 0; block < whole_.num_blocks; block += depth_, offset += depth_bytes_) {
        for (Index column = task * task_columns_; column < std::min(num_columns_, (task + 1) * task_columns_); ++column) {
          const Index panel = column < quarter_ ? column : column * kTilePanels, gap = column < quarter_ ? quarter_ : 1;
          for (Index p = 0; p < kTilePanels; p += tile_panels_) multiply(panel + p * gap, gap, block, offset, first);
        }
      }
    }
  }

 private:
  Index height(Index token) const { return std::min<Index>(kIntTokens, num_tokens_ - token); }
  RoundedBlock* inputs(Index token, Index block) const { return rounded_ + (token * whole_.num_blocks + block * height(token)) * parts_; }

  // One tile's panels, `gap` apart, for depth_ blocks from `block`, which is `offset` bytes into each, by span_ tokens from `first`.
  void multiply(Index panel, Index gap, Index block, Index offset, Index first) const {
    Stretch stretch = whole_;
    stretch.data += panel * panel_bytes_ + offset, stretch.stride *= gap, stretch.num_blocks = std::min(depth_, whole_.num_blocks - block);
    if (spread_) stretch = spread_(stretch);
    const float* bias = bias_ ? bias_ + panel * kLanes : nullptr;
    for (Index token = first; token < std::min(num_tokens_, first + span_); token += kIntTokens, stretch.prefetch_bytes = 0) {
      float* y = y_[token] + panel * kLanes;
      tiles_[height(token) - 1](stretch, inputs(token, block), {y, block ? y : bias, y_.stride, block ? y_.stride : 0, gap * kLanes});
    }
  }

  Rows y_;
  const float* bias_;
  RoundedBlock* rounded_;
  Stretch whole_;
  Stretch (*spread_)(const Stretch&);
  IntTiles tiles_;
  Index num_tokens_, tile_panels_, parts_, num_columns_, task_columns_, panel_bytes_, quarter_, depth_, depth_bytes_, span_;
  float unit_, zero_;
};

struct Target {
  Panels w;
  Rows y;
};
constexpr size_t kMaxTargets = 3;  // q, k and v

// Weights that share an input run as one job, even if they are of different kinds.
inline void matmul_int8(Pool& pool, Rows x, Index num_tokens, const std::vector<Target>& targets) {
  const Index most_blocks = num_tokens * round_up(ceil_div(x.width, kBlock), 2);
  RoundedBlock* rounded = scratch<RoundedBlock, RoundedBlock>(targets.size() * most_blocks);
  struct {
    Index num_tasks[kMaxTargets] = {};
    IntProduct products[kMaxTargets];

    void operator()(Index task) const {
      size_t i = 0;
      while (task >= num_tasks[i]) task -= num_tasks[i++];
      products[i].run(task);
    }
  } job;
  Index num_tasks = 0;
  for (size_t i = 0; i < targets.size(); ++i) {
    job.products[i] = IntProduct(targets[i].w, num_tokens, rounded + i * most_blocks, targets[i].y, pool.num_threads());
    num_tasks += job.num_tasks[i] = job.products[i].num_tasks();
  }
  pool.for_rows(ceil_div(num_tokens, kIntTokens), x.width * kIntTokens, [&](Index tile) {
    for (size_t i = 0; i < targets.size(); ++i) job.products[i].round_tile(x, tile * kIntTokens);
  });
  pool.run(num_tasks, job);
}

}  // namespace NYBBLE_MODULE
