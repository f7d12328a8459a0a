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
#ifndef TUNE
#define TUNE(name, value) (value)
#endif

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

// The ways in which a block of kStored vectors becomes the operands of `Product`, kParts of them for each quad.

template <int Bits>
struct AffineCodes {
  static constexpr int kStored = Bits, kParts = 1, kBits = Bits;
  static INLINE Words quad(const uint8_t* block, int quad, const ByteTable*) { return Dot<Bits>::prepare(read_quad<Bits>(block, quad)); }
};

template <int Bits>
struct SingleCodes {
  static constexpr int kStored = Bits, kParts = 1, kBits = table_bits(Bits);
  static INLINE Words quad(const uint8_t* block, int quad, const ByteTable* table) {
    return Dot<kBits>::prepare(look_up<Bits>(*table, read_quad<Bits>(block, quad)));
  }
};

template <int Bits>
struct PairCodes {
  static constexpr int kStored = Bits, kParts = 2, kBits = table_bits(Bits);
  static INLINE TwoQuads quad(const uint8_t* block, int quad, const ByteTable* table) {
    const TwoQuads two = look_up_pairs<Bits>(*table, read_quad<Bits>(block, quad));
    return {Dot<kBits>::prepare(two[0]), Dot<kBits>::prepare(two[1])};
  }
};

template <int Bits>
struct SpreadCodes {  // what `spread` has made of any of the others
  static constexpr int kStored = 8, kParts = 1, kBits = Bits;
  static INLINE Words quad(const uint8_t* block, int quad, const ByteTable*) { return read<Words>(block + quad * kBytes); }
};

// The same whole groups of neighbouring panels. The last may be short.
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

// Adds the product of P panels and T tokens to y.
template <class Codes, int P, int T>
void int8_tile(const Stretch& stretch, const RoundedBlock* x, float* y, Index y_stride) {
  using Product = Dot<Codes::kBits>;
  constexpr bool is_spread = std::is_same_v<Codes, SpreadCodes<Codes::kBits>>;
  const Stretch w = stretch;
  const bool prefetches = !is_spread && w.prefetch_bytes;
  const uint8_t* stream = w.data;
  Floats total[P][T];
  UNROLL for (int p = 0; p < P; ++p) {
    UNROLL for (int t = 0; t < T; ++t) total[p][t] = load(y + t * y_stride + p * kLanes);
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

    for (Index b = std::min(w.per_group, blocks_left); b > 0; --b, stream += Codes::kStored * kBytes, x += T) {
      if (prefetches) {
        UNROLL for (int p = 0; p < P; ++p) prefetch<Codes::kStored * kBytes>(stream + p * w.stride + w.prefetch_bytes);
      }
      Ints dots[P][T] = {}, run[P][T] = {};
      UNROLL for (int quad = 0; quad < 8; ++quad) {
        Words codes[P];
        UNROLL for (int p = 0; p < P; ++p) codes[p] = Codes::quad(stream + p * w.stride, quad, w.table);
        UNROLL for (int t = 0; t < T; ++t) {
          const Words inputs = Words{} + read<uint32_t>(x[t].values + 4 * quad);
          UNROLL for (int p = 0; p < P; ++p) {
            run[p][t] = Product::add(run[p][t], codes[p], inputs);
            if ((quad + 1) % Product::kRun == 0) {
              dots[p][t] += Product::widen(run[p][t]);
              run[p][t] = Ints{};
              keep_in_order(dots[p][t]);
            } else {
              keep_in_order(run[p][t]);
            }
          }
        }
      }
      UNROLL for (int t = 0; t < T; ++t) {
        UNROLL for (int p = 0; p < P; ++p) sums[p][t] = fused(to_floats(dots[p][t]), splat(x[t].step), sums[p][t]);
      }
    }

    UNROLL for (int p = 0; p < P; ++p) {
      if (prefetches) __builtin_prefetch(header + p * w.stride + w.prefetch_bytes);
      const Floats scales = read_scales(header + p * w.stride);
      UNROLL for (int t = 0; t < T; ++t) total[p][t] = fused(sums[p][t], scales, total[p][t]);
    }
  }

  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int p = 0; p < P; ++p) store(y + t * y_stride + p * kLanes, total[p][t]);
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
        UNROLL for (int quad = 0; quad < 8; ++quad) {
          const auto operands = Codes::quad(in, quad, w.table);
          if constexpr (Codes::kParts == 2) {
            store(out, operands[0]), store(out + kBytes, operands[1]);
          } else {
            store(out, operands);
          }
          out += Codes::kParts * kBytes;
        }
      }
    }
  }
  return {copy, stride, num_blocks, w.per_group * Codes::kParts, w.has_zeros, nullptr, 0};
}

using IntTile = void (*)(const Stretch&, const RoundedBlock*, float*, Index);
using IntTiles = std::array<IntTile, kIntTokens>;  // by number of tokens, less one

// All that is compiled for one kind of codes. A kind without tiles for packed codes is always spread.
struct IntKernels {
  IntTile decode;
  IntTiles packed, on_bytes;
  Stretch (*spread)(const Stretch&);
  int shared_zero, offset;
};

template <class Codes, int... Less>
IntTiles int8_tiles(std::integer_sequence<int, Less...>) {
  return {int8_tile<Codes, kIntPanels, Less + 1>...};
}

template <class Codes, bool Packed>
IntKernels int8_kernels() {
  using Product = Dot<Codes::kBits>;
  constexpr std::make_integer_sequence<int, kIntTokens> heights;
  IntKernels kernels{nullptr, {}, int8_tiles<SpreadCodes<Product::kWidest>>(heights), spread<Codes>, 1 << (Codes::kBits - 1), Product::kOffset};
  if constexpr (Packed) kernels.decode = int8_tile<Codes, kTilePanels, 1>, kernels.packed = int8_tiles<Codes>(heights);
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

inline void matmul_int8(Pool& pool, Rows x, Index num_tokens, const Panels& w, Rows y) {
  const Index kSpreadFromTokens = TUNE(SPREAD, 24);  // below this, spreading costs more than it saves
  const Index kTaskBytes = TUNE(TASK, 16) << 10;

  const IntKernels kernels = int8_kernels_for(w);
  const Index parts = w.weights_per_code, num_blocks = w.num_blocks(), per_group = w.blocks_per_group(), panel_bytes = w.panel_bytes();
  auto height_at = [&](Index token) { return std::min<Index>(kIntTokens, num_tokens - token); };

  RoundedBlock* rounded = scratch<RoundedBlock, RoundedBlock>(num_tokens * num_blocks * parts);
  const float unit = w.table ? w.table->step : 1, zero = w.has_zeros ? 1 : kernels.shared_zero - kernels.offset;
  pool.for_rows(ceil_div(num_tokens, kIntTokens), x.width * kIntTokens, [&](Index tile) {
    for (Index t = 0, first = tile * kIntTokens; t < height_at(first); ++t) {
      round_row(x[first + t], x.width, num_blocks * parts, per_group * parts, unit, zero, rounded + first * num_blocks * parts + t,
                height_at(first));
    }
  });

  const bool spreads = !kernels.decode || num_tokens >= kSpreadFromTokens, decodes = num_tokens == 1 && !spreads;
  const IntTiles tiles = decodes ? IntTiles{kernels.decode} : spreads ? kernels.on_bytes : kernels.packed;
  const Index tile_panels = decodes ? kTilePanels : kIntPanels;
  // Spread weights stay in half of L1 while the tokens pass by, and those tokens' inputs in half of L2 while the panels do.
  const Index fit_blocks = TUNE(L1, kL1Bytes / 2) / (kIntPanels * parts * 8 * kBytes);
  const Index depth = spreads ? per_group * ceil_div(ceil_div(num_blocks, ceil_div(num_blocks, fit_blocks)), per_group) : num_blocks;
  const Index fit_tokens = std::max<Index>(4 * kSpreadFromTokens, TUNE(L2, kL2Bytes / 2) / (depth * parts * sizeof(RoundedBlock)));
  const Index span = round_up(ceil_div(num_tokens, ceil_div(num_tokens, fit_tokens)), kIntTokens);
  // Short panels end before a prefetch along them pays, so there each stream fetches the next tile's.
  const Index prefetch_bytes = tile_panels * panel_bytes <= TUNE(SHORT, kL1Bytes) ? tile_panels * panel_bytes : TUNE(AHEAD, kL1Bytes / 32);
  Index task_tiles = ceil_div(kTaskBytes, kTilePanels * panel_bytes * num_tokens);
  if (num_tokens >= kSpreadFromTokens) task_tiles = std::clamp<Index>(w.num_panels() / kTilePanels / (16 * pool.num_threads()), 1, TUNE(TILES, 4));

  pool.run(ceil_div(w.num_panels(), task_tiles * kTilePanels), [&](Index task) {
    const Index begin = task * task_tiles * kTilePanels, end = std::min(w.num_panels(), begin + task_tiles * kTilePanels);
    for (Index first = 0; first < num_tokens; first += span) {
      const Index last = std::min(num_tokens, first + span);
      for (Index token = first; token < last; ++token) {
        for (Index n = begin * kLanes; n < end * kLanes; n += kLanes) store(y[token] + n, w.bias ? load(w.bias + n) : Floats{});
      }
      for (Index block = 0, offset = 0; block < num_blocks; block += depth, offset += depth / per_group * w.group_bytes()) {
        for (Index panel = begin; panel < end; panel += tile_panels) {
          Stretch stretch{w.data + panel * panel_bytes + offset, panel_bytes, std::min(depth, num_blocks - block), per_group, w.has_zeros,
                          w.table ? &w.table->rounded : nullptr, prefetch_bytes};
          if (spreads) stretch = kernels.spread(stretch);
          for (Index token = first; token < last; token += kIntTokens, stretch.prefetch_bytes = 0) {
            const Index height = height_at(token);
            tiles[height - 1](stretch, rounded + (token * num_blocks + block * height) * parts, y[token] + panel * kLanes, y.stride);
          }
        }
      }
    }
  });
}

}  // namespace NYBBLE_MODULE
