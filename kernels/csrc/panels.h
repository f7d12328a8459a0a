// The CPU's weight layout, with its repacking and dequantization. N is output rows and K inputs.
//
// Rows are cut into panels of kLanes, one row to a vector lane. A panel is one forward stream:
//   dense    for each input:  kLanes values
//   packed   for each segment:  a header for each of its groups, then its blocks
//
// A header is kLanes fp16 scales, and kLanes fp16 zeros if any. A segment is the fewest groups that fill whole blocks:
// one, or two if the group size is an odd multiple of 16. Then the block in the middle is split between them:
//
//   groups of 64   header A | AA AA         groups of 16   header A, header B | AB
//   (a letter is 16 codes)                  groups of 48   header A, header B | AA AB BB
//
// A block is 32 codes: 8 quads, where byte i of lane r of quad j is code 4j + i of row r.
// That is the shape of the integer dot instructions. It is stored in `bits` vectors. Each byte holds as
// many whole codes as fit, of consecutive quads, and the bits to spare make up the last quads:
//
//   3 bits   vector 0: 66111000   vector 1: 76333222   vector 2: 77555444      (the quad of each bit)
//
// So most quads cost a shift and a mask. The pieces of the others are shifted into place and joined by xor, with no
// mask of their own: each is stored xor the stray bits that will meet it, all of which belong to earlier quads.
#pragma once
#include <memory>

#include "lookup.h"

namespace NYBBLE_MODULE {

constexpr int kBlock = 32, kHalfBlock = kBlock / 2;
constexpr int kTilePanels = 4;  // N is padded with zeros to this many panels, so tiles have no edge in N

// The element type of a dense weight or a KV cache, or the type of a packed weight.
enum class Format { fp32, fp16, bf16, int8, affine, codebook };

// A codebook's table, in the forms that the kernels read.
struct Codebook {
  alignas(64) float values[2 * 256];  // the first weight of each entry, then the second
  // For 8-bit inputs. A byte stands for step * (byte - shared_zero(table_bits(bits)) + offset).
  ByteTable rounded;
  float step, offset;  // step is 0 if the table cannot be rounded
  bool is_fp8;
};

// The bits to which a table is rounded, as in tables.py.
constexpr int table_bits(int code_bits) { return code_bits <= 4 ? 7 : 8; }

// What stands for zero among the operands of Dot<bits>, in a weight with no zeros of its own.
constexpr int shared_zero(int bits) { return (1 << (bits - 1)) - (bits == 8 ? Dot<8>::kOffset : 0); }

// A weight matrix and its bias in the layout above. Python owns the memory.
struct Panels {
  Format format;
  Index num_outputs, num_inputs;
  int bits;  // the next four are for packed weights only
  Index group_size;
  bool has_zeros;
  Index weights_per_code;
  uint8_t* data = nullptr;
  const float* bias = nullptr;  // padded like N
  std::shared_ptr<const Codebook> table = nullptr;

  bool is_packed() const { return format == Format::affine || format == Format::codebook; }
  bool takes_int8() const { return is_packed() && (!table || table->step > 0); }
  Index block_inputs() const { return kBlock * weights_per_code; }
  Index num_panels() const { return round_up(ceil_div(num_outputs, kLanes), kTilePanels); }
  Index num_blocks() const { return ceil_div(num_inputs, block_inputs()); }
  Index num_groups() const { return ceil_div(num_inputs, group_size); }
  Index header_bytes() const { return has_zeros ? kBytes : kBytes / 2; }
  bool splits_blocks() const { return group_size % kBlock != 0 && group_size < num_inputs; }
  Index groups_per_segment() const { return splits_blocks() ? 2 : 1; }
  Index blocks_per_segment() const { return ceil_div(groups_per_segment() * group_size, block_inputs()); }
  Index segment_bytes() const { return groups_per_segment() * header_bytes() + blocks_per_segment() * bits * kBytes; }
  Index nbytes() const { return num_panels() * panel_bytes(); }

  // Rows `first` to `first + count`, in the same memory. They must start a column of kTilePanels panels.
  Panels rows(Index first, Index count) const {
    Panels part = *this;
    part.num_outputs = count;
    part.data += first / kLanes * panel_bytes();
    if (bias) part.bias += first;
    return part;
  }

  Index panel_bytes() const {
    if (!is_packed()) return num_inputs * (format == Format::fp32 ? kBytes : kBytes / 2);
    return round_up(num_groups(), groups_per_segment()) * header_bytes() + num_blocks() * bits * kBytes;
  }
};

// Calls body(T{}) with the element type of a floating-point format.
template <class Body>
INLINE void with_element(Format format, Body&& body) {
  if (format == Format::fp16) return body(Half{});
  if (format == Format::bf16) return body(BFloat{});
  body(float{});
}

// Calls body(std::integral_constant<int, bits>) for a run-time width of codes.
template <class Body>
INLINE void with_bits(int bits, Body&& body) {
  if (bits == 8) return body(std::integral_constant<int, 8>{});
  with_constant<6, 2>(bits, body);
}

// Calls body(vector, shift, mask) for each piece of a quad: bits `mask` of its bytes lie `shift` bits higher in that
// vector of the block. Once loops are unrolled, all three are constants.
template <int Bits, class Body>
INLINE void each_piece(int quad, Body&& body) {
  constexpr int whole = 8 / Bits, spare = 8 % Bits;
  if (quad < whole * Bits) return body(quad / whole, quad % whole * Bits, ((1u << Bits) - 1) * 0x01010101u);
  const int first = (quad - whole * Bits) * Bits;  // among the spare bits
  UNROLL for (int vector = 0; vector < Bits; ++vector) {
    const int begin = std::max(first, vector * spare) - first;
    const int end = std::min(first + Bits, (vector + 1) * spare) - first;
    if (begin < end) body(vector, whole * Bits + first - vector * spare, ((1u << end) - (1u << begin)) * 0x01010101u);
  }
}

// One quad of a block, with a byte for each code.
template <int Bits, class V = Words>
INLINE V read_quad(const uint8_t* block, int quad) {
  V codes{};
  each_piece<Bits>(quad,
                   [&](int vector, int shift, uint32_t) { codes ^= read<V>(block + vector * sizeof(V)) >> shift; });
  return codes & ((1u << Bits) - 1) * 0x01010101u;
}

INLINE Floats read_scales(const uint8_t* header) { return from_half(read<Halves>(header)); }
INLINE Floats read_zeros(const uint8_t* header) { return from_half(read<Halves>(header + kBytes / 2)); }

// Which of a segment's two groups holds the first or second half of one of its blocks.
INLINE Index group_of_half(Index block, int half, Index blocks_per_segment) {
  return 2 * block + half >= blocks_per_segment ? 1 : 0;
}

// How a code becomes a weight, before its scale.
enum class Values { affine, table, fp8 };

// Writes `num_blocks` blocks of one panel, each as block_inputs() vectors of fp32 weights.
template <int Bits, Values Kind, bool Splits>
void dequantize_blocks(const Panels& w, Index panel, Index first_block, Index num_blocks, float* out) {
  constexpr int kPieces = Splits ? 2 : 1;  // of a block, each within one group
  const Index per_segment = w.blocks_per_segment(), segment_bytes = w.segment_bytes();
  const Index parts = Kind == Values::table ? w.weights_per_code : 1;
  const float* table = Kind == Values::table ? w.table->values : nullptr;
  const uint8_t* segment = w.data + panel * w.panel_bytes() + first_block / per_segment * segment_bytes;
  for (Index block = first_block % per_segment; num_blocks > 0; --num_blocks, ++block) {
    if (block == per_segment) {
      block = 0;
      segment += segment_bytes;
    }
    const uint8_t* codes = segment + kPieces * w.header_bytes() + block * Bits * kBytes;
    UNROLL for (int i = 0; i < Bits * kBytes; i += 64) __builtin_prefetch(codes + 1024 + i);
    Words quads[kPieces][8 / kPieces];
    UNROLL for (int quad = 0; quad < 8; ++quad) {
      quads[quad / (8 / kPieces)][quad % (8 / kPieces)] = read_quad<Bits>(codes, quad);
    }
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint8_t* header = segment + (Splits ? group_of_half(block, piece, per_segment) * w.header_bytes() : 0);
      const Floats scales = read_scales(header);
      const Floats zeros = w.has_zeros ? read_zeros(header) : splat(1 << (Bits - 1));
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
  if (w.table && w.table->is_fp8) {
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

// The two repackers fill one row of zeroed panels from the plain layouts of weights.py.

template <class Element>
void repack_dense_row(const Panels& w, Index row, const Element* values) {
  Element* lane = reinterpret_cast<Element*>(w.data + row / kLanes * w.panel_bytes()) + row % kLanes;
  for (Index k = 0; k < w.num_inputs; ++k) lane[k * kLanes] = values[k];
}

template <int Bits>
void repack_packed_row(const Panels& w, Index row, const uint8_t* stream, const Half* scales, const Half* zeros) {
  const Index lane = row % kLanes;
  const Index per_segment = w.blocks_per_segment(), groups_per_segment = w.groups_per_segment();
  const Index num_blocks = w.num_blocks(), num_groups = w.num_groups();
  uint8_t* out = w.data + row / kLanes * w.panel_bytes();
  for (Index block = 0, in_segment = 0, group = 0; block < num_blocks; ++block, out += Bits * kBytes) {
    if (in_segment == 0) {
      for (Index i = 0; i < groups_per_segment; ++i, ++group, out += w.header_bytes()) {
        if (group >= num_groups) continue;  // the last segment may lack its second group, whose scale stays zero
        reinterpret_cast<Half*>(out)[lane] = scales[group];
        if (w.has_zeros) reinterpret_cast<Half*>(out)[kLanes + lane] = zeros[group];
      }
    }
    if (++in_segment == per_segment) in_segment = 0;
    uint32_t words[Bits] = {};
    uint64_t eight = 0;  // codes, which fill whole bytes
    UNROLL for (int quad = 0; quad < 8; ++quad) {
      if (quad % 2 == 0) std::memcpy(&eight, stream + (4 * block + quad / 2) * Bits, Bits);
      uint32_t codes = 0;
      UNROLL for (int i = 0; i < 4; ++i) {
        const uint32_t code = (eight >> ((quad % 2 * 4 + i) * Bits)) & ((1 << Bits) - 1);
        codes |= code << (8 * i);
      }
      const bool is_in_spare_bits = quad >= 8 / Bits * Bits;
      if (is_in_spare_bits) codes ^= read_quad<Bits, uint32_t>(reinterpret_cast<const uint8_t*>(words), quad);
      each_piece<Bits>(quad, [&](int vector, int shift, uint32_t mask) { words[vector] |= (codes & mask) << shift; });
    }
    UNROLL for (int v = 0; v < Bits; ++v) std::memcpy(out + v * kBytes + 4 * lane, &words[v], 4);
  }
}

// Fills a zeroed panel from contiguous tensors. `scales` and `zeros` are null where the weight has none.
inline void repack_panel(const Panels& w, Index panel, const uint8_t* values, const Half* scales, const Half* zeros) {
  for (Index row = panel * kLanes; row < std::min(w.num_outputs, (panel + 1) * kLanes); ++row) {
    if (!w.is_packed()) {
      with_element(w.format, [&](auto element) {
        repack_dense_row(w, row, reinterpret_cast<const decltype(element)*>(values) + row * w.num_inputs);
      });
      continue;
    }
    with_bits(w.bits, [&](auto bits) {
      const Index group = row * w.num_groups();
      repack_packed_row<decltype(bits)::value>(w, row, values + row * w.num_blocks() * 4 * w.bits, scales + group,
                                               zeros ? zeros + group : nullptr);
    });
  }
}

// Gives a codebook its table. `values` and `rounded` are [2 ** bits][weights_per_code]. The second may be null.
inline void set_table(Panels& w, const float* values, const int8_t* rounded, float step, float offset) {
  auto table = std::make_shared<Codebook>();
  uint8_t bytes[2][256] = {};
  for (Index i = 0; i < w.weights_per_code << w.bits; ++i) {
    const Index part = i % w.weights_per_code, code = i / w.weights_per_code;
    table->values[256 * part + code] = values[i];
    if (rounded) bytes[part][code] = rounded[i] + shared_zero(table_bits(w.bits));
  }
  table->rounded = arrange_table(bytes);
  table->step = step;
  table->offset = offset;
  table->is_fp8 = w.bits == 8 && w.weights_per_code == 1;
  for (int code = 0; code < 256; ++code) table->is_fp8 &= table->values[code] == from_fp8(Ints{} + code)[0];
  w.table = table;
}

}  // namespace NYBBLE_MODULE
