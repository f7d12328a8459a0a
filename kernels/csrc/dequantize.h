// Turns packed panels into fp32 weights, for products with fp32 inputs and for embeddings.
#pragma once
#include "superblocks.h"
#include "trellis_reader.h"

namespace NYBBLE_MODULE {

// How a code becomes a weight, before its scale.
enum class Values { affine, table, fp8, trellis };

// Writes `num_blocks` blocks of one panel, each as block_inputs() vectors of fp32 weights.
template <int Bits, Values Kind, bool Splits>
void dequantize_blocks(const Panels& w, Index panel, Index first_block, Index num_blocks, float* out) {
  constexpr int kPieces = Splits ? 2 : 1;  // of a block, each within one group
  const Index per_segment = w.blocks_per_segment(), segment_bytes = w.segment_bytes();
  const Index parts = Kind == Values::table ? w.weights_per_code : 1;
  const float* table = Kind == Values::table ? w.table->values : nullptr;
  const float zero = 1 << ((Kind == Values::trellis ? trellis_value_bits(Bits) : Bits) - 1);
  const CodeTables tables = w.tables;  // a copy, which the stores cannot change
  const uint8_t* segment = w.first_segment(panel) + first_block / per_segment * segment_bytes;
  Index block = first_block % per_segment;

  [[maybe_unused]] std::conditional_t<Kind == Values::trellis, TrellisReader<Bits>, int> reader{};
  if constexpr (Kind == Values::trellis) {
    const uint8_t* end_of_previous = block == 0 ? segment : segment + w.header_bytes() + block * Bits * kBytes;
    if (first_block > 0 || w.has_history) reader.resume_after(end_of_previous - Bits * kBytes);
  }
  for (; num_blocks > 0; --num_blocks, ++block) {
    if (block == per_segment) {
      block = 0;
      segment += segment_bytes;
    }
    const uint8_t* codes = segment + kPieces * w.header_bytes() + block * Bits * kBytes;
    UNROLL for (int i = 0; i < Bits * kBytes; i += 64) __builtin_prefetch(codes + 1024 + i);
    Words quads[kPieces][8 / kPieces];
    UNROLL for (int quad = 0; quad < 8; ++quad) {
      Words& four = quads[quad / (8 / kPieces)][quad % (8 / kPieces)];
      if constexpr (Kind == Values::trellis) {
        four = reader.quad(codes, quad, tables);
      } else {
        four = read_quad<Bits>(codes, quad);
      }
    }
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint8_t* header = segment + (Splits ? group_of_half(block, piece, per_segment) * w.header_bytes() : 0);
      const Floats scales = read_scales(header);
      const Floats zeros = w.has_zeros ? read_zeros(header) : splat(zero);
      for (const Words& four : quads[piece]) {
        UNROLL for (int i = 0; i < 4; ++i) {
          const Ints code = (Ints)(four >> 8 * i & 0xff);
          if constexpr (Kind == Values::fp8) {
            store(out + i * kLanes, from_fp8(code) * scales);
          } else if constexpr (Kind == Values::table) {
            float* weights = out + i * parts * kLanes;
            store(weights, pick<Bits>(table, code) * scales);
            if (parts == 2) store(weights + kLanes, pick<Bits>(table + 256, code) * scales);
          } else {
            store(out + i * kLanes, (to_floats(code) - zeros) * scales);
          }
        }
        out += 4 * parts * kLanes;
      }
    }
  }
}

// `dequantize_blocks`, for any width and kind of codes.
template <bool Splits>
INLINE void dequantize_any_codes(const Panels& w, Index panel, Index first_block, Index num_blocks, float* out) {
  if (w.is_fp8()) {
    return dequantize_blocks<8, Values::fp8, Splits>(w, panel, first_block, num_blocks, out);
  }
  with_bits(w.bits, [&](auto bits) {
    constexpr int Bits = decltype(bits)::value;
    if (w.table) {
      dequantize_blocks<Bits, Values::table, Splits>(w, panel, first_block, num_blocks, out);
    } else {
      dequantize_blocks<Bits, Values::affine, Splits>(w, panel, first_block, num_blocks, out);
    }
  });
}

// `dequantize_blocks`, for any packed format.
inline void dequantize(const Panels& w, Index panel, Index first_block, Index num_blocks, float* out) {
  if (w.is_trellis()) {
    return with_constant<6, 2>(w.bits, [&](auto bits) {
      dequantize_blocks<decltype(bits)::value, Values::trellis, false>(w, panel, first_block, num_blocks, out);
    });
  }
  if (w.has_superblocks()) {
    if (w.table) return dequantize_superblocks<4, true>(w, panel, first_block, num_blocks, out);
    return with_constant<6, 2>(w.bits, [&](auto bits) {
      dequantize_superblocks<decltype(bits)::value, false>(w, panel, first_block, num_blocks, out);
    });
  }
  if (w.splits_blocks()) return dequantize_any_codes<true>(w, panel, first_block, num_blocks, out);
  dequantize_any_codes<false>(w, panel, first_block, num_blocks, out);
}

// Writes the K weights of one row as fp32, for an embedding.
inline void dequantize_row(const Panels& w, Index row, float* out) {
  const Index panel = row / kLanes, lane = row % kLanes;
  if (!w.is_packed()) {
    return with_element(w.format, [&](auto element) {
      const auto* values = reinterpret_cast<const decltype(element)*>(w.data + panel * w.panel_bytes());
      for (Index k = 0; k < w.num_inputs; ++k) out[k] = load(values + k * kLanes)[lane];
    });
  }
  float values[2 * kBlock * kLanes];
  for (Index block = 0, k = 0; k < w.num_inputs; ++block) {
    dequantize(w, panel, block, 1, values);
    for (Index i = 0; i < w.block_inputs() && k < w.num_inputs; ++i) out[k++] = values[i * kLanes + lane];
  }
}

}  // namespace NYBBLE_MODULE
