// y = x @ w.T + bias for affine weights, with x rounded to 8 bits in blocks of 32 inputs.
//
//   y = sum over groups of scale * (sum over blocks of step * dot(codes, xq)  -  zero * sum of x)
//
// Decoding is bound by memory: its tile is four panels, so a thread reads four streams at once.
// Prefill is bound by arithmetic: its tile is two panels by kIntTokens, and with enough tokens the
// codes are first spread to bytes, once for all of them. Every tile does the same float operations
// in the same order for an output, so a token's result does not depend on its batch.
#pragma once
#include "panels.h"
#include "pool.h"

namespace NYBBLE_MODULE {

// Rounded inputs lie as [token / kIntTokens][block][token % kIntTokens], so a tile reads one stream.
struct RoundedBlock {
  int8_t values[kBlock];
  float step;
  float minus_sum;  // of the rounded inputs from the start of the weight group to the end of this block
};

inline void round_row(const float* x, Index width, Index group_size, RoundedBlock* out) {
  constexpr int parts = kBlock / kLanes;
  float minus_sum = 0;
  for (Index k = 0, group_end = group_size; k < width; k += kBlock, out += kIntTokens) {
    Floats values[parts];
    Ints magnitude{};  // compared as integers, among which NaN is the largest and so reaches the output
    UNROLL for (int i = 0; i < parts; ++i) {
      values[i] = load(x + k + i * kLanes, width - k - i * kLanes);
      const Ints bits = (Ints)values[i] & 0x7fffffff;
      magnitude = bits > magnitude ? bits : magnitude;
    }
    const int32_t largest_bits = lane_max(magnitude);
    const float largest = std::max(read<float>(&largest_bits), 1e-30f);
    int32_t rounded[kBlock];
    Ints sum{};
    UNROLL for (int i = 0; i < parts; ++i) {
      const Ints integers = (Ints)((Words)(values[i] * (127 / largest) + kRounder) - (Words)splat(kRounder));
      std::memcpy(rounded + i * kLanes, &integers, kBytes);
      sum += integers;
    }
    for (int i = 0; i < kBlock; ++i) out->values[i] = int8_t(rounded[i]);
    if (k == group_end) minus_sum = 0, group_end += group_size;
    out->step = largest / 127;
    out->minus_sum = minus_sum -= out->step * float(lane_sum(sum));
  }
}

// Multiplies P panels of `w` by T tokens. Its codes have `Bits` bits and take up `Stored`.
template <int Bits, int Stored, int P, int T>
void int8_tile(const Panels& w, Index panel, const RoundedBlock* x, const float* bias, float* y, Index y_stride,
               Index prefetch_bytes) {
  using Product = Dot<Bits>;
  const Index stride = w.panel_bytes(), per_group = w.group_size / kBlock;
  const uint8_t* stream = w.data + panel * stride;
  Floats total[P][T];
  UNROLL for (int p = 0; p < P; ++p) {
    UNROLL for (int t = 0; t < T; ++t) total[p][t] = bias ? load(bias + p * kLanes) : Floats{};
  }

  for (Index blocks_left = w.num_blocks(); blocks_left > 0; blocks_left -= per_group) {
    const uint8_t* header = stream;
    stream += w.header_bytes();
    Floats scales[P];
    UNROLL for (int p = 0; p < P; ++p) {
      if (prefetch_bytes) __builtin_prefetch(header + p * stride + prefetch_bytes);
      scales[p] = read_scales(header + p * stride);
    }

    for (Index b = std::min(per_group, blocks_left); b > 0; --b, stream += Stored * kBytes, x += kIntTokens) {
      if (prefetch_bytes) {
        UNROLL for (int p = 0; p < P; ++p) {
          UNROLL for (int i = 0; i < Stored * kBytes; i += 64) __builtin_prefetch(stream + p * stride + prefetch_bytes + i);
        }
      }
      Ints dots[P][T] = {}, run[P][T] = {};
      UNROLL for (int quad = 0; quad < 8; ++quad) {
        Words codes[P];
        UNROLL for (int p = 0; p < P; ++p) codes[p] = Product::prepare(read_quad<Stored>(stream + p * stride, quad));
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
        UNROLL for (int p = 0; p < P; ++p) total[p][t] = fused(to_floats(dots[p][t]), scales[p] * x[t].step, total[p][t]);
      }
    }

    if (!w.has_zeros && Product::kOffset > 0) continue;  // centred codes have had their zero taken off
    UNROLL for (int p = 0; p < P; ++p) {
      const Floats zeros = w.has_zeros ? read_zeros(w, header + p * stride) : splat(1 << (Bits - 1));
      const Floats offsets = (zeros - float(Product::kOffset)) * scales[p];
      UNROLL for (int t = 0; t < T; ++t) total[p][t] = fused(offsets, splat(x[t - kIntTokens].minus_sum), total[p][t]);
    }
  }

  UNROLL for (int t = 0; t < T; ++t) {
    UNROLL for (int p = 0; p < P; ++p) store(y + t * y_stride + p * kLanes, total[p][t]);
  }
}

// A copy of two panels with a byte for each code, in the calling thread's scratch memory.
template <int Bits>
Panels spread_to_bytes(const Panels& w, Index panel) {
  Panels spread = w;
  spread.bits = 8;
  uint8_t* out = spread.data = scratch<uint8_t, Panels>(2 * spread.panel_bytes());
  const uint8_t* in = w.data + panel * w.panel_bytes();
  const Index per_group = w.group_size / kBlock, header_bytes = w.header_bytes(), num_blocks = w.num_blocks();
  for (int p = 0; p < 2; ++p) {
    for (Index blocks_left = num_blocks; blocks_left > 0; blocks_left -= per_group) {
      std::memcpy(out, in, kBytes);  // a header is at most this long, and codes overwrite the excess
      in += header_bytes, out += header_bytes;
      for (Index b = std::min(per_group, blocks_left); b > 0; --b, in += Bits * kBytes, out += 8 * kBytes) {
        __builtin_prefetch(in + 2048);
        UNROLL for (int quad = 0; quad < 8; ++quad) store(reinterpret_cast<float*>(out) + quad * kLanes, (Floats)read_quad<Bits>(in, quad));
      }
    }
  }
  return spread;
}

// Multiplies two panels by `num_tokens` tokens.
template <int Bits, int Stored>
void int8_column(const Panels& w, Index panel, const RoundedBlock* x, Index num_tokens, const float* bias, Rows y,
                 Index prefetch_bytes) {
  for (Index token = 0; token < num_tokens; token += kIntTokens) {
    with_constant<kIntTokens>(std::min<Index>(kIntTokens, num_tokens - token), [&](auto height) {
      int8_tile<Bits, Stored, 2, decltype(height)::value>(w, panel, x + token * w.num_blocks(), bias, y[token], y.stride,
                                                          token == 0 ? prefetch_bytes : 0);
    });
  }
}

template <int Bits>
void matmul_int8(Pool& pool, Rows x, Index num_tokens, const Panels& w, Rows y) {
  constexpr Index kSpreadFromTokens = 24;  // below this, spreading costs more than it saves
  constexpr Index kTaskBytes = 16 << 10;

  const Index num_blocks = w.num_blocks();
  RoundedBlock* rounded = scratch<RoundedBlock, RoundedBlock>(round_up(num_tokens, kIntTokens) * num_blocks);
  pool.for_rows(ceil_div(num_tokens, kIntTokens), x.width * kIntTokens, [&](Index tile) {
    for (Index t = 0, first = tile * kIntTokens; t < kIntTokens && first + t < num_tokens; ++t) {
      round_row(x[first + t], x.width, w.group_size, rounded + first * num_blocks + t);
    }
  });

  // Short panels end before a prefetch along them pays, so there each stream fetches the next tile's.
  auto prefetch_bytes = [&](int tile_panels) { return w.panel_bytes() < 8192 ? tile_panels * w.panel_bytes() : 1024; };
  const Index step = kTilePanels * ceil_div(kTaskBytes, kTilePanels * w.panel_bytes() * num_tokens);
  pool.run(ceil_div(w.num_panels(), step), [&](Index task) {
    const Index end = std::min(w.num_panels(), (task + 1) * step);
    for (Index panel = task * step; panel < end; panel += num_tokens == 1 ? kTilePanels : 2) {
      const float* bias = w.bias ? w.bias + panel * kLanes : nullptr;
      const Rows out{y.data + panel * kLanes, y.stride, 2 * kLanes};
      if (num_tokens == 1) {
        int8_tile<Bits, Bits, kTilePanels, 1>(w, panel, rounded, bias, out.data, 0, prefetch_bytes(kTilePanels));
      } else if (Bits == 8 || num_tokens < kSpreadFromTokens) {
        int8_column<Bits, Bits>(w, panel, rounded, num_tokens, bias, out, prefetch_bytes(2));
      } else {
        int8_column<Bits, 8>(spread_to_bytes<Bits>(w, panel), 0, rounded, num_tokens, bias, out, 0);
      }
    }
  });
}

}  // namespace NYBBLE_MODULE
