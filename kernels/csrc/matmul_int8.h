// y = x @ w.T + bias for packed weights, with x rounded to 8 bits in blocks of 32 inputs.
//
//   y = sum over groups of scale * (sum over blocks of step * dot(codes, xq)  -  zero * sum of x)
//
// A codebook's table is rounded too, so that a look-up turns its codes into affine ones. A trellis code's values are
// such integers already. Where groups split blocks, each half of a block counts as a group. The two halves still share
// the step of their inputs. superblock_tiles.h has the sum for weights with two levels of scales.
//
// Decoding is bound by memory: its tile is four panels, so a thread reads four streams at once.
// Prefill is bound by arithmetic: its tile is kIntPanels by kIntTokens, and with enough tokens the
// codes are first spread to bytes, once for all of them. Every tile does the same float operations
// in the same order for an output, so a token's result does not depend on its batch.
#pragma once
#include <tuple>

#include "host.h"
#include "int8_kernels.h"
#include "pool.h"

namespace NYBBLE_MODULE {

// Rounds inputs to 8 bits, in the form that the tiles of one weight read.
class InputRounding {
 public:
  InputRounding() = default;

  explicit InputRounding(const Panels& w)
      : width_(w.num_inputs),
        num_blocks_(w.num_blocks() * w.weights_per_code),
        per_group_(w.has_superblocks() ? 1 : w.blocks_per_segment() * w.weights_per_code),
        unit_(w.table ? w.table->step : 1),
        zero_(common_zero(w)),
        splits_blocks_(w.splits_blocks()),
        is_centered_(w.format == Format::superblock && !w.has_zeros),
        has_pairs_(w.weights_per_code == 2) {}

  // The blocks of one token.
  Index num_blocks() const { return num_blocks_; }

  bool operator==(const InputRounding& other) const { return fields() == other.fields(); }

  // Rounds one token's inputs into blocks that lie `stride` apart.
  void round(const float* x, RoundedBlock* out, Index stride) const {
    if (is_centered_) return round_centered_row(x, num_blocks_, zero_, out, stride);
    if (splits_blocks_) return round_split_row(x, width_, num_blocks_, unit_, zero_, out, stride);
    round_row(x, width_, num_blocks_, per_group_, unit_, zero_, out, stride);
    if (has_pairs_) {
      for (Index block = 0; block < num_blocks_; ++block) put_in_pair_order(out[block * stride]);
    }
  }

 private:
  std::tuple<Index, Index, Index, float, float, bool, bool, bool> fields() const {
    return {width_, num_blocks_, per_group_, unit_, zero_, splits_blocks_, is_centered_, has_pairs_};
  }

  // The operand that stands for zero in every row.
  static float common_zero(const Panels& w) {
    if (w.has_zeros) return 1;  // the tiles multiply by each row's own
    if (w.table) return shared_zero(table_bits(w.bits)) - w.table->offset;
    return shared_zero(w.is_trellis() ? trellis_value_bits(w.bits) : w.bits);
  }

  Index width_, num_blocks_, per_group_;
  float unit_, zero_;
  bool splits_blocks_, is_centered_, has_pairs_;
};

// The rows of a result: those of `rows`, or, if there is a `list`, wherever it points.
struct OutputRows {
  Rows rows;
  float* const* list = nullptr;

  float* operator[](Index token) const { return list ? list[token] : rows[token]; }
};

// A job of at least this many tasks for each thread ends at about the same time on all of them.
constexpr Index kTasksPerThread = 16;

// One matmul, cut into tasks. It holds all that a task needs by value, because each pointer that another thread
// follows costs it a trip to this one's cache.
class Int8Matmul {
 public:
  Int8Matmul() = default;

  // When a task runs, `rounded` must hold the inputs, as [tile of kIntTokens tokens][block][token].
  // A prompt's tasks are made small enough that there are `least_tasks`, if the weight has that many columns.
  Int8Matmul(const Panels& w, Index num_tokens, const RoundedBlock* rounded, OutputRows y, Index least_tasks)
      : y_(y), bias_(w.bias), rounded_(rounded), num_tokens_(num_tokens) {
    whole_ = {w.first_segment(0), w.panel_bytes(), w.num_blocks(), w.blocks_per_segment(),
              w.has_zeros,        w.has_history,   w.tables,       kPrefetchBytes};
    parts_ = w.weights_per_code;
    choose_tiles(w);
    cut_into_tasks(w, least_tasks);
    fit_to_caches(w);
  }

  Index num_tasks() const { return ceil_div(num_columns_, task_columns_); }

  // Computes one task's columns of y, for all tokens.
  void run(Index task) const {
    const Index first_column = task * task_columns_;
    const Index end_column = std::min(num_columns_, first_column + task_columns_);
    for (Index first = 0; first < num_tokens_; first += span_) {
      for (Index block = 0, offset = 0; block < whole_.num_blocks; block += depth_, offset += depth_bytes_) {
        for (Index column = first_column; column < end_column; ++column) {
          const bool is_strided = column < quarter_;
          const Index panel = is_strided ? column : column * kTilePanels;
          const Index gap = is_strided ? quarter_ : 1;
          for (Index p = 0; p < kTilePanels; p += tile_panels_) multiply(panel + p * gap, gap, block, offset, first);
        }
      }
    }
  }

 private:
  bool is_prefill() const { return num_tokens_ >= kSpreadFromTokens; }

  void choose_tiles(const Panels& w) {
    const IntKernels kernels = int8_kernels_for(w);
    spread_ = nullptr;
    tile_panels_ = kIntPanels;
    if (num_tokens_ == 1 && kernels.decode) {
      tiles_ = {kernels.decode};
      tile_panels_ = kTilePanels;
    } else if (num_tokens_ > kernels.most_packed_tokens) {
      tiles_ = kernels.on_bytes;
      spread_ = kernels.spread;
    } else {
      tiles_ = kernels.packed;
    }
  }

  // A column is kTilePanels panels. Where memory is the bound, it has one from each quarter of the weight, so that the
  // next column continues the same streams: the hardware's prefetcher gives up on short ones. The quarters are an odd
  // number of panels long, and a last column takes what is left. Streams a large power of two apart would compete for
  // the same cache sets, which cost a 7B model's 4-bit layers 15% on Zen 3.
  void cut_into_tasks(const Panels& w, Index least_tasks) {
    constexpr Index kTaskBytes = 32 << 10;  // of weights, times the tokens
    num_columns_ = w.num_panels() / kTilePanels;
    if (is_prefill()) {
      quarter_ = 0;
      task_columns_ = std::clamp<Index>(num_columns_ / least_tasks, 1, 4);
    } else {
      quarter_ = (num_columns_ - 1) | 1;
      task_columns_ = ceil_div(kTaskBytes, kTilePanels * whole_.stride * num_tokens_);
    }
  }

  // Spread weights stay in half of L1 while the tokens pass by.
  // Those tokens' inputs stay in half of L2 while the panels pass by.
  void fit_to_caches(const Panels& w) {
    auto even_share = [](Index count, Index most) { return ceil_div(count, ceil_div(count, most)); };
    const Index spread_block_bytes = kIntPanels * parts_ * 8 * kBytes;
    const Index num_blocks =
        spread_ ? even_share(whole_.num_blocks, kL1Bytes / 2 / spread_block_bytes) : whole_.num_blocks;
    depth_ = round_up(num_blocks, whole_.per_segment);
    depth_bytes_ = depth_ / whole_.per_segment * w.segment_bytes();

    const Index token_bytes = depth_ * parts_ * sizeof(RoundedBlock);
    const Index most_tokens = std::max<Index>(4 * kSpreadFromTokens, kL2Bytes / 2 / token_bytes);
    span_ = round_up(even_share(num_tokens_, most_tokens), kIntTokens);
  }

  // The number of tokens in the tile that starts at `token`.
  Index height(Index token) const { return std::min<Index>(kIntTokens, num_tokens_ - token); }

  // That tile's rounded inputs, from a block of codes on.
  const RoundedBlock* inputs(Index token, Index block) const {
    return rounded_ + (token * whole_.num_blocks + block * height(token)) * parts_;
  }

  // Multiplies one tile's panels, `gap` apart, by span_ tokens from `first`.
  // It takes depth_ blocks from `block`, which is `offset` bytes into each panel.
  void multiply(Index panel, Index gap, Index block, Index offset, Index first) const {
    PanelSlice slice = whole_;
    slice.data += panel * whole_.stride + offset;
    slice.stride *= gap;
    slice.has_previous |= block > 0;
    slice.num_blocks = std::min(depth_, whole_.num_blocks - block);
    if (spread_) slice = spread_(slice);

    TileOutputs outputs{{}, bias_ ? bias_ + panel * kLanes : nullptr, block > 0, gap * kLanes};
    for (Index token = first; token < std::min(num_tokens_, first + span_); token += kIntTokens) {
      for (Index t = 0; t < height(token); ++t) outputs.y[t] = y_[token + t] + panel * kLanes;
      tiles_[height(token) - 1](slice, inputs(token, block), outputs);
      slice.prefetch_bytes = 0;  // the first tile has brought the weights into the cache
    }
  }

  OutputRows y_;
  const float* bias_;
  const RoundedBlock* rounded_;
  PanelSlice whole_;                         // all of K, from the first panel
  PanelSlice (*spread_)(const PanelSlice&);  // null if the tiles read packed codes
  IntTiles tiles_;
  Index num_tokens_;
  Index tile_panels_;
  Index parts_;  // blocks of inputs for each block of codes: 2 for a codebook of pairs
  Index num_columns_, task_columns_;
  Index quarter_;              // its length in panels, which is also the number of columns that have one from each
  Index depth_, depth_bytes_;  // the blocks of a panel that one pass takes
  Index span_;                 // the tokens that one pass takes
};

// A weight, and where its product goes.
struct MatmulTarget {
  Panels w;
  Rows y;
};
constexpr size_t kMaxTargets = 3;  // q, k and v

// Multiplies x by each target's weight. They run as one job, even if they are of different formats.
inline void matmul_int8(Pool& pool, Rows x, Index num_tokens, const std::vector<MatmulTarget>& targets,
                        const SideTasks& side) {
  const Index most_blocks = num_tokens * round_up(ceil_div(x.width, kBlock), 2);
  RoundedBlock* rounded = scratch<RoundedBlock, RoundedBlock>(targets.size() * most_blocks);
  struct {
    Index num_tasks[kMaxTargets] = {};
    Int8Matmul matmuls[kMaxTargets];

    void operator()(Index task) const {
      size_t i = 0;
      for (; task >= num_tasks[i]; ++i) task -= num_tasks[i];
      matmuls[i].run(task);
    }
  } job;
  InputRounding roundings[kMaxTargets];
  Index num_tasks = 0;
  for (size_t i = 0; i < targets.size(); ++i) {
    const auto& [w, y] = targets[i];
    roundings[i] = InputRounding(w);
    job.matmuls[i] = Int8Matmul(w, num_tokens, rounded + i * most_blocks, {y}, kTasksPerThread * pool.num_threads());
    job.num_tasks[i] = job.matmuls[i].num_tasks();
    num_tasks += job.num_tasks[i];
  }
  pool.for_rows(ceil_div(num_tokens, kIntTokens), x.width * kIntTokens, [&](Index tile) {
    const Index first = tile * kIntTokens, height = std::min<Index>(kIntTokens, num_tokens - first);
    for (size_t i = 0; i < targets.size(); ++i) {
      RoundedBlock* blocks = rounded + i * most_blocks + first * roundings[i].num_blocks();
      for (Index t = 0; t < height; ++t) roundings[i].round(x[first + t], blocks + t, height);
    }
  });
  pool.run(num_tasks, job, side);
}

}  // namespace NYBBLE_MODULE
