// The innermost loops of matmul_int8.h: a few panels times a few tokens, for each kind of codes.
#pragma once
#include "rounding.h"
#include "trellis_reader.h"

namespace NYBBLE_MODULE {

// The ways in which a block of kStored vectors becomes 8 * kParts quads of operands for Dot<kBits>.
// `TrellisReader` is one more, and the only one that remembers earlier quads.

// The codes of an affine weight, which are the operands themselves.
template <int Bits>
struct AffineCodes {
  static constexpr int kStored = Bits, kParts = 1, kBits = Bits;
  static INLINE Words quad(const uint8_t* block, int quad, const CodeTables&) {
    return Dot<Bits>::prepare(read_quad<Bits>(block, quad));
  }
};

// The codes of a codebook with one weight in each entry.
template <int Bits>
struct SingleCodes {
  static constexpr int kStored = Bits, kParts = 1, kBits = table_bits(Bits);
  static INLINE Words quad(const uint8_t* block, int quad, const CodeTables& tables) {
    return look_up<Bits>(*tables.codebook, read_quad<Bits>(block, quad));
  }
};

// The codes of a codebook of pairs. Once unrolled, two quads in a row share their look-up.
template <int Bits>
struct PairCodes {
  static constexpr int kStored = Bits, kParts = 2, kBits = table_bits(Bits);
  static INLINE Words quad(const uint8_t* block, int quad, const CodeTables& tables) {
    return look_up_pairs<Bits>(*tables.codebook, read_quad<Bits>(block, quad / 2))[quad % 2];
  }
};

// A byte for each weight, which `spread` has made of any of the others.
template <int Bits>
struct SpreadCodes {
  static constexpr int kStored = 8, kParts = 1, kBits = Bits;
  static INLINE Words quad(const uint8_t* block, int quad, const CodeTables&) {
    return read<Words>(block + quad * kBytes);
  }
};

// A slice along K of a few panels: the same whole segments of each. The last may be short.
struct PanelSlice {
  const uint8_t* data;
  Index stride;  // bytes from one panel to the next
  Index num_blocks, per_segment;
  bool has_zeros;
  bool has_previous;  // whether a trellis weight's block lies just before `data`
  CodeTables tables;
  Index prefetch_bytes;  // how far ahead to fetch; 0 if they are in the cache

  Index header_bytes() const { return has_zeros ? kBytes : kBytes / 2; }
};

// Makes a reader ready for the first block of a slice's panel. Only a trellis code depends on the block before.
template <class Codes>
INLINE void start_reading(Codes&, const PanelSlice&, Index) {}

template <int Bits>
INLINE void start_reading(TrellisReader<Bits>& reader, const PanelSlice& w, Index panel) {
  if (w.has_previous) reader.resume_after(w.data + panel * w.stride - Bits * kBytes);
}

template <int NumBytes>
INLINE void prefetch(const uint8_t* from) {
  UNROLL for (int i = 0; i < NumBytes; i += 64) __builtin_prefetch(from + i);
}

// Where a tile's outputs go, and what they start from.
struct TileOutputs {
  float* y[kIntTokens];  // for each token
  const float* bias;     // may be null
  bool continues;        // whether y holds the sums of earlier inputs, bias included
  Index gap;             // from one panel to the next
};

// Gives a tile's sums their first values.
template <int P, int T>
INLINE void start_tile(Floats (&total)[P][T], const TileOutputs& out) {
  UNROLL for (int t = 0; t < T; ++t) {
    const float* start = out.continues ? out.y[t] : out.bias;
    UNROLL for (int p = 0; p < P; ++p) total[p][t] = start ? load(start + p * out.gap) : Floats{};
  }
}

// Moves a large tile's sums from registers to the stack. Left to itself, the compiler may keep those that are seldom
// used, and load the codes again for every token.
template <int P, int T>
INLINE void set_aside(Floats (&sums)[P][T]) {
  if constexpr (P * T > kTilePanels) asm("" : "+m"(sums));
}

// Writes a tile's sums to y.
template <int P, int T>
INLINE void finish_tile(const Floats (&total)[P][T], const TileOutputs& out) {
  const Index gap = out.gap;  // copies, which the stores cannot change
  UNROLL for (int t = 0; t < T; ++t) {
    float* const y = out.y[t];
    UNROLL for (int p = 0; p < P; ++p) store(y + p * gap, total[p][t]);
  }
}

// Adds the integer products of NumQuads quads, from quad `first` of each panel's block, and the inputs that they meet.
// widen(run, p) turns the sums of a run of panel p's quads into int32.
template <int NumQuads, class Codes, int P, int T, class Widen>
INLINE void multiply_quads(Ints (&dots)[P][T], Codes (&readers)[P], const PanelSlice& w, const uint8_t* block,
                           int first, const RoundedBlock* x, Widen widen) {
  using Product = Dot<Codes::kBits>;
  Ints run[P][T] = {};
  UNROLL for (int i = 0; i < NumQuads; ++i) {
    const int quad = first + i;
    Words codes[P];
    UNROLL for (int p = 0; p < P; ++p) codes[p] = readers[p].quad(block + p * w.stride, quad, w.tables);
    UNROLL for (int t = 0; t < T; ++t) {
      const Words inputs = Words{} + read<uint32_t>(x[t].values + 4 * (quad % 8));
      UNROLL for (int p = 0; p < P; ++p) {
        run[p][t] = in_order(Product::add(run[p][t], codes[p], inputs));
        if ((i + 1) % std::min(Product::kRun, NumQuads) == 0) {
          dots[p][t] = in_order(dots[p][t] + widen(run[p][t], p));
          run[p][t] = Ints{};
        }
      }
    }
  }
}

// The same with no factors.
template <int NumQuads, class Codes, int P, int T>
INLINE void multiply_quads(Ints (&dots)[P][T], Codes (&readers)[P], const PanelSlice& w, const uint8_t* block,
                           int first, const RoundedBlock* x) {
  const auto widen = [](Ints run, int) { return Dot<Codes::kBits>::widen(run); };
  multiply_quads<NumQuads>(dots, readers, w, block, first, x, widen);
}

// Multiplies P panels by T tokens, where each group is whole blocks.
template <class Codes, int P, int T>
void int8_tile(const PanelSlice& slice, const RoundedBlock* x, const TileOutputs& out) {
  using Product = Dot<Codes::kBits>;
  constexpr bool is_spread = std::is_same_v<Codes, SpreadCodes<Codes::kBits>>;
  const PanelSlice w = slice;
  const bool prefetches = !is_spread && w.prefetch_bytes;
  const uint8_t* stream = w.data;
  Floats total[P][T];
  start_tile(total, out);
  Codes readers[P];
  UNROLL for (int p = 0; p < P; ++p) start_reading(readers[p], w, p);

  for (Index blocks_left = w.num_blocks; blocks_left > 0; blocks_left -= w.per_segment) {
    const uint8_t* header = stream;
    stream += is_spread ? kBytes : w.header_bytes();
    Floats sums[P][T];
    UNROLL for (int p = 0; p < P; ++p) {
      UNROLL for (int t = 0; t < T; ++t) sums[p][t] = splat(x[t].corrections[0]);
    }
    if (w.has_zeros) {
      UNROLL for (int p = 0; p < P; ++p) {
        const Floats zeros = read_zeros(header + p * w.stride) - float(Product::kOffset);
        UNROLL for (int t = 0; t < T; ++t) sums[p][t] *= zeros;
      }
    }

    for (Index b = std::min(w.per_segment, blocks_left); b > 0; --b, stream += Codes::kStored * kBytes) {
      if (prefetches) {
        UNROLL for (int p = 0; p < P; ++p) prefetch<Codes::kStored * kBytes>(stream + p * w.stride + w.prefetch_bytes);
      }
      UNROLL for (int part = 0; part < Codes::kParts; ++part, x += T) {
        Ints dots[P][T] = {};
        multiply_quads<8>(dots, readers, w, stream, 8 * part, x);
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
  finish_tile(total, out);
}

// The same, and with the same bits, where every group has `Blocks` blocks. Short groups gain from having no inner loop.
template <class Codes, int Blocks, bool HasZeros, int P, int T>
void short_group_tile(const PanelSlice& slice, const RoundedBlock* x, const TileOutputs& out) {
  static_assert(Codes::kParts == 1);
  constexpr bool is_spread = std::is_same_v<Codes, SpreadCodes<Codes::kBits>>;
  constexpr int kHeaderBytes = is_spread || HasZeros ? kBytes : kBytes / 2;
  constexpr int kGroupBytes = kHeaderBytes + Blocks * Codes::kStored * kBytes;
  const PanelSlice w = slice;
  const uint8_t* header = w.data;
  Floats total[P][T];
  start_tile(total, out);
  Codes readers[P];

  for (Index blocks_left = w.num_blocks; blocks_left > 0; blocks_left -= Blocks, header += kGroupBytes) {
    if (!is_spread && w.prefetch_bytes) {
      UNROLL for (int p = 0; p < P; ++p) prefetch<kGroupBytes>(header + p * w.stride + w.prefetch_bytes);
    }
    Floats sums[P][T];
    UNROLL for (int p = 0; p < P; ++p) {
      const Floats zeros = HasZeros ? read_zeros(header + p * w.stride) - float(Dot<Codes::kBits>::kOffset) : splat(1);
      UNROLL for (int t = 0; t < T; ++t) sums[p][t] = splat(x[t].corrections[0]) * zeros;
    }
    UNROLL for (int b = 0; b < Blocks; ++b, x += T) {
      Ints dots[P][T] = {};
      multiply_quads<8>(dots, readers, w, header + kHeaderBytes + b * Codes::kStored * kBytes, 0, x);
      UNROLL for (int t = 0; t < T; ++t) {
        UNROLL for (int p = 0; p < P; ++p) sums[p][t] = fused(to_floats(dots[p][t]), splat(x[t].step), sums[p][t]);
      }
    }
    UNROLL for (int p = 0; p < P; ++p) {
      const Floats scales = read_scales(header + p * w.stride);
      UNROLL for (int t = 0; t < T; ++t) total[p][t] = fused(sums[p][t], scales, total[p][t]);
    }
  }
  finish_tile(total, out);
}

// The same where groups split blocks. Each half of a block is scaled by itself, so no sums are kept for a group.
template <class Codes, int P, int T>
void split_tile(const PanelSlice& slice, const RoundedBlock* x, const TileOutputs& out) {
  static_assert(Codes::kParts == 1);
  constexpr bool is_spread = std::is_same_v<Codes, SpreadCodes<Codes::kBits>>;
  const PanelSlice w = slice;
  const bool prefetches = !is_spread && w.prefetch_bytes;
  const uint8_t* stream = w.data;
  Floats total[P][T];
  start_tile(total, out);

  Codes readers[P];
  const uint8_t* headers = nullptr;
  for (Index blocks_left = w.num_blocks, block = 0; blocks_left > 0; --blocks_left) {
    if (block == 0) {
      headers = stream;
      stream += 2 * (is_spread ? kBytes : w.header_bytes());
    }
    if (prefetches) {
      UNROLL for (int p = 0; p < P; ++p) {
        prefetch<(Codes::kStored + 2) * kBytes>(stream + p * w.stride + w.prefetch_bytes);  // with the next headers
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      Ints dots[P][T] = {};
      multiply_quads<4>(dots, readers, w, stream, 4 * half, x);
      const uint8_t* header = headers + group_of_half(block, half, w.per_segment) * w.header_bytes();
      UNROLL for (int p = 0; p < P; ++p) {
        const Floats scales = read_scales(header + p * w.stride);
        const Floats zeros =
            w.has_zeros ? read_zeros(header + p * w.stride) - float(Dot<Codes::kBits>::kOffset) : splat(1);
        UNROLL for (int t = 0; t < T; ++t) {
          const Floats sum = fused(to_floats(dots[p][t]), splat(x[t].step), zeros * x[t].corrections[half]);
          total[p][t] = fused(sum, scales, total[p][t]);
        }
      }
    }
    stream += Codes::kStored * kBytes;
    x += T;
    if (++block == w.per_segment) block = 0;
  }
  finish_tile(total, out);
}

// Writes the operands of one block of codes.
template <class Codes>
INLINE void spread_block(Codes& reader, const uint8_t* block, const CodeTables& tables, uint8_t* out) {
  UNROLL for (int quad = 0; quad < 8 * Codes::kParts; quad += 2, out += 2 * kBytes) {
    const Words first = reader.quad(block, quad, tables);
    const Words second = reader.quad(block, quad + 1, tables);
    store(out, first);
    store(out + kBytes, second);
  }
}

#if defined(NYBBLE_AVX2)
INLINE void spread_block(PairCodes<8>&, const uint8_t* block, const CodeTables& tables, uint8_t* out) {
  ROLLED for (int quad = 0; quad < 8; quad += 2, block += 2 * kBytes, out += 4 * kBytes) {
    const auto weights = look_up_two_pairs(*tables.codebook, {read<Words>(block), read<Words>(block + kBytes)});
    UNROLL for (int i = 0; i < 4; ++i) store(out + i * kBytes, weights[i / 2][i % 2]);
  }
}
#endif

// A copy of kIntPanels panels with a byte for each weight, in the calling thread's scratch memory.
template <class Codes, bool Splits>
PanelSlice spread(const PanelSlice& slice) {
  constexpr int kHeaders = Splits ? 2 : 1;  // of a segment
  const PanelSlice w = slice;
  const Index num_blocks = w.num_blocks * Codes::kParts, header_bytes = w.header_bytes();
  const Index stride = ceil_div(w.num_blocks, w.per_segment) * kHeaders * kBytes + num_blocks * 8 * kBytes;
  uint8_t* copy = scratch<uint8_t, PanelSlice>(kIntPanels * stride);
  for (int p = 0; p < kIntPanels; ++p) {
    const uint8_t* in = w.data + p * w.stride;
    uint8_t* out = copy + p * stride;
    Codes reader;
    start_reading(reader, w, p);
    for (Index blocks_left = w.num_blocks; blocks_left > 0; blocks_left -= w.per_segment) {
      // A header is at most a vector long, and codes stay aligned.
      UNROLL for (int i = 0; i < kHeaders; ++i) store(out + i * kBytes, read<Words>(in + i * kBytes));
      in += kHeaders * header_bytes;
      out += kHeaders * kBytes;
      for (Index b = std::min(w.per_segment, blocks_left); b > 0; --b, in += Codes::kStored * kBytes) {
        prefetch<Codes::kStored * kBytes>(in + w.prefetch_bytes);
        spread_block(reader, in, w.tables, out);
        out += 8 * Codes::kParts * kBytes;
      }
    }
  }
  return {copy, stride, num_blocks, w.per_segment * Codes::kParts, w.has_zeros, false, {}, 0};
}

}  // namespace NYBBLE_MODULE
