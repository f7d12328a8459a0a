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
#include "panels.h"
#include "pool.h"

namespace NYBBLE_MODULE {

// The rounded inputs of a tile of tokens lie as [block][token], so that it reads one stream.
struct RoundedBlock {
  int8_t values[kBlock];
  float step;
  float correction;  // in a weight group's first block: minus the group's sum, times the zero if all rows share one
};

// Fills `num_blocks` blocks, `stride` apart. `unit` is the worth of one step of a weight's code, apart from its scale.
inline void round_row(const float* x, Index width, Index num_blocks, Index per_group, float unit, float zero, RoundedBlock* out,
                      Index stride) {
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
      const float largest = largest_magnitude(magnitude), step = largest / 127 * unit;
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

inline void put_in_pair_order(RoundedBlock& block) {
  const RoundedBlock plain = block;
  UNROLL for (int i = 0; i < kBlock; ++i) block.values[i] = plain.values[i / 8 * 8 + kPairOrder[i % 8]];
}

// The ways in which a block of kStored vectors becomes 8 * kParts quads of operands for Dot<kBits>.

template <int Bits>
struct AffineCodes {
  static constexpr int kStored = Bits, kParts = 1, kBits = Bits;
  static INLINE Words quad(const uint8_t* block, int quad, const ByteTable*) { return Dot<Bits>::prepare(read_quad<Bits>(block, quad)); }
};

template <int Bits>
struct SingleCodes {
  static constexpr int kStored = Bits, kParts = 1, kBits = table_bits(Bits);
  static INLINE Words quad(const uint8_t* block, int quad, const ByteTable* table) { return look_up<Bits>(*table, read_quad<Bits>(block, quad)); }
};

template <int Bits>
struct PairCodes {  // two quads in a row share their look-up, once unrolled
  static constexpr int kStored = Bits, kParts = 2, kBits = table_bits(Bits);
  static INLINE Words quad(const uint8_t* block, int quad, const ByteTable* table) {
    return look_up_pairs<Bits>(*table, read_quad<Bits>(block, quad / 2))[quad % 2];
  }
};

template <int Bits>
struct SpreadCodes {  // what `spread` has made of any of the others
  static constexpr int kStored = 8, kParts = 1, kBits = Bits;
  static INLINE Words quad(const uint8_t* block, int quad, const ByteTable*) { return read<Words>(block + quad * kBytes); }
};

// The same whole groups of a few panels. The last group may be short.
struct Stretch {
  const uint8_t* data;
  Index stride;  // bytes from one panel to the next
  Index num_blocks, per_group;
  bool has_zeros;
  const ByteTable* table;
  Index prefetch_bytes;  // how far ahead to fetch; 0 if they are in the cache

  Index header_bytes() const { return has_zeros ? kBytes : kBytes / 2; }
};

template <int NumBytes>
INLINE void prefetch(const uint8_t* from) {
  UNROLL for (int i = 0; i < NumBytes; i += 64) __builtin_prefetch(from + i);
}

// Where a tile's outputs go, and what they start from: the bias, nothing (null), or y itself.
struct Outputs {
  float* y;
  const float* start;
  Index y_stride, start_stride;  // from one token to the next
  Index gap;                     // from one panel to the next
};

// Multiplies P panels by T tokens.
template <class Codes, int P, int T>
void int8_tile(const Stretch& stretch, const RoundedBlock* x, const Outputs& out) {
  using Product = Dot<Codes::kBits>;
  constexpr bool is_spread = std::is_same_v<Codes, SpreadCodes<Codes::kBits>>;
  const Stretch w = stretch;
  const bool prefetches = !is_spread && w.prefetch_bytes;
  const uint8_t* stream = w.data;
  Floats total[P][T];
  UNROLL for (int p = 0; p < P; ++p) {
    UNROLL for (int t = 0; t < T; ++t) total[p][t] = out.start ? load(out.start + t * out.start_stride + p * out.gap) : Floats{};
  }

  for (Index blocks_left = w.num_blocks; blocks_left > 0; blocks_left -= w.per_group) {
    const uint8_t* header = stream;
    stream += is_spread ? kBytes : w.header_bytes();
    Floats sums[P][T];
    UNROLL for (int p = 0; p < P; ++p) {
      UNROLL for (int t = 0; t < T; ++t) sums[p][t] = splat(x[t].correction);
    }
    if (w.has_zeros) {
      UNROLL for (int p = 0; p < P; ++p) {
        const Floats zeros = read_zeros(header + p * w.stride) - float(Product::kOffset);
        UNROLL for (int t = 0; t < T; ++t) sums[p][t] *= zeros;
      }
    }

    for (Index b = std::min(w.per_group, blocks_left); b > 0; --b, stream += Codes::kStored * kBytes) {
      if (prefetches) {
        UNROLL for (int p = 0; p < P; ++p) prefetch<Codes::kStored * kBytes>(stream + p * w.stride + w.prefetch_bytes);
      }
      UNROLL for (int part = 0; part < Codes::kParts; ++part, x += T) {
        Ints dots[P][T] = {}, run[P][T] = {};
        UNROLL for (int quad = 0; quad < 8; ++quad) {
          Words codes[P];
          UNROLL for (int p = 0; p < P; ++p) codes[p] = Codes::quad(stream + p * w.stride, 8 * part + quad, w.table);
          UNROLL for (int t = 0; t < T; ++t) {
            const Words inputs = Words{} + read<uint32_t>(x[t].values + 4 * quad);
            UNROLL for (int p = 0; p < P; ++p) {
              run[p][t] = in_order(Product::add(run[p][t], codes[p], inputs));
              if ((quad + 1) % Product::kRun == 0) dots[p][t] = in_order(dots[p][t] + Product::widen(run[p][t])), run[p][t] = Ints{};
            }
          }
        }
        UNROLL for (int t = 0; t < T; ++t) {
          UNROLL for (int p = 0; p < P; ++p) sums[p][t] = fused(to_floats(dots[p][t]), splat(x[t].step), sums[p][t]);
        }
      }
    }

    UNROLL for (int p = 0; p < P; ++p) {
      if (prefetches && Codes::kStored * kBytes % 64 == 0) __builtin_prefetch(header + p * w.stride + w.prefetch_bytes);
      const Floats scales = read_scales(header + p * w.stride);
      UNROLL for (int t = 0; t < T; ++t) total[p][t] = fused(sums[p][t], scales, total[p][t]);
    }
  }

  const Outputs to = out;  // a copy, which the stores cannot change
  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int p = 0; p < P; ++p) store(to.y + t * to.y_stride + p * to.gap, total[p][t]);
  }
}

// A copy of kIntPanels panels with a byte for each weight, in the calling thread's scratch memory.
template <class Codes>
Stretch spread(const Stretch& stretch) {
  const Stretch w = stretch;
  const Index num_blocks = w.num_blocks * Codes::kParts, header_bytes = w.header_bytes();
  const Index stride = ceil_div(w.num_blocks, w.per_group) * kBytes + num_blocks * 8 * kBytes;
  uint8_t* copy = scratch<uint8_t, Stretch>(kIntPanels * stride);
  for (int p = 0; p < kIntPanels; ++p) {
    const uint8_t* in = w.data + p * w.stride;
    uint8_t* out = copy + p * stride;
    for (Index blocks_left = w.num_blocks; blocks_left > 0; blocks_left -= w.per_group) {
      store(out, read<Words>(in));  // a header is at most this long, and codes stay aligned
      in += header_bytes, out += kBytes;
      for (Index b = std::min(w.per_group, blocks_left); b > 0; --b, in += Codes::kStored * kBytes) {
        prefetch<Codes::kStored * kBytes>(in + w.prefetch_bytes);
        UNROLL for (int quad = 0; quad < 8 * Codes::kParts; quad += 2, out += 2 * kBytes) {
          const Words first = Codes::quad(in, quad, w.table), second = Codes::quad(in, quad + 1, w.table);
          store(out, first), store(out + kBytes, second);
        }
      }
    }
  }
  return {copy, stride, num_blocks, w.per_group * Codes::kParts, w.has_zeros, nullptr, 0};
}

using IntTile = void (*)(const Stretch&, const RoundedBlock*, const Outputs&);
using IntTiles = std::array<IntTile, kIntTokens>;  // by number of tokens, less one

// All that is compiled for one kind of codes. Where it has no tile for packed codes, they are spread.
struct IntKernels {
  IntTile decode;
  IntTiles packed, on_bytes;
  Stretch (*spread)(const Stretch&);
};

template <class Codes, int... Less>
IntTiles int8_tiles(std::integer_sequence<int, Less...>) {
  return {int8_tile<Codes, kIntPanels, Less + 1>...};
}

template <class Codes, bool Packed>
IntKernels int8_kernels() {
  using Product = Dot<Codes::kBits>;
  constexpr std::make_integer_sequence<int, kIntTokens> heights;
  IntKernels kernels{nullptr, {}, int8_tiles<SpreadCodes<Product::kWidest>>(heights), spread<Codes>};
  if constexpr (Codes::kStored <= 4 || Packed) kernels.decode = int8_tile<Codes, kTilePanels, 1>;  // wider look-ups would spill
  if constexpr (Packed) kernels.packed = int8_tiles<Codes>(heights);
  return kernels;
}

inline IntKernels int8_kernels_for(const Panels& w) {
  IntKernels kernels;
  with_bits(w.bits, [&](auto bits) {
    constexpr int Bits = decltype(bits)::value;
    kernels = !w.table                  ? int8_kernels<AffineCodes<Bits>, true>()
              : w.weights_per_code == 1 ? int8_kernels<SingleCodes<Bits>, Bits == 4>()  // NF4 and FP4
                                        : int8_kernels<PairCodes<Bits>, false>();
  });
  return kernels;
}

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
    // next column continues the same streams: the hardware's prefetcher gives up on short ones.
    num_columns_ = w.num_panels() / kTilePanels, panel_bytes_ = w.panel_bytes();
    gap_ = is_prefill ? 1 : num_columns_;
    task_columns_ = is_prefill ? std::clamp<Index>(num_columns_ / (16 * num_threads), 1, 4) : ceil_div(kTaskBytes, kTilePanels * panel_bytes_ * num_tokens);
    whole_ = {w.data, gap_ * panel_bytes_, w.num_blocks(), w.blocks_per_group(), w.has_zeros, w.table ? &w.table->rounded : nullptr, kL1Bytes / 32};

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
          for (Index p = 0; p < kTilePanels; p += tile_panels_) multiply(column * (gap_ == 1 ? kTilePanels : 1) + p * gap_, block, offset, first);
        }
      }
    }
  }

 private:
  Index height(Index token) const { return std::min<Index>(kIntTokens, num_tokens_ - token); }
  RoundedBlock* inputs(Index token, Index block) const { return rounded_ + (token * whole_.num_blocks + block * height(token)) * parts_; }

  // One tile's panels, for depth_ blocks from `block`, which is `offset` bytes into each, by span_ tokens from `first`.
  void multiply(Index panel, Index block, Index offset, Index first) const {
    Stretch stretch = whole_;
    stretch.data += panel * panel_bytes_ + offset, stretch.num_blocks = std::min(depth_, whole_.num_blocks - block);
    if (spread_) stretch = spread_(stretch);
    const float* bias = bias_ ? bias_ + panel * kLanes : nullptr;
    for (Index token = first; token < std::min(num_tokens_, first + span_); token += kIntTokens, stretch.prefetch_bytes = 0) {
      float* y = y_[token] + panel * kLanes;
      tiles_[height(token) - 1](stretch, inputs(token, block), {y, block ? y : bias, y_.stride, block ? y_.stride : 0, gap_ * kLanes});
    }
  }

  Rows y_;
  const float* bias_;
  RoundedBlock* rounded_;
  Stretch whole_;
  Stretch (*spread_)(const Stretch&);
  IntTiles tiles_;
  Index num_tokens_, tile_panels_, parts_, num_columns_, task_columns_, panel_bytes_, gap_, depth_, depth_bytes_, span_;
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
