// The CPU's weight layout, with its repacking. N is output rows and K inputs.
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
// A weight with two levels of scales has longer segments and other headers, which superblocks.h draws.
// The panels of a trellis weight that was cut from the middle of a matrix begin with the block before their first.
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
constexpr int kSuperblock = 256, kSuperblockBlocks = kSuperblock / kBlock;
constexpr int kTilePanels = 4;  // N is padded with zeros to this many panels, so tiles have no edge in N

// The element type of a dense weight or a KV cache, or the type of a packed weight.
enum class Format { fp32, fp16, bf16, int8, affine, codebook, trellis, superblock, superblock_codebook };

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

// The bits of the sum of a trellis code's two table entries, as in trellis.py. Half of their range stands for zero.
constexpr int trellis_value_bits(int symbol_bits) { return std::max(5, symbol_bits + 1); }

// What the tiles need to turn codes into the operands of a dot instruction.
struct CodeTables {
  const ByteTable* codebook;
  uint8_t first[16], second[16];  // of a trellis code
};

// What stands for zero among the operands of Dot<bits>, in a weight with no zeros of its own.
constexpr int shared_zero(int bits) { return (1 << (bits - 1)) - (bits == 8 ? Dot<8>::kOffset : 0); }

// The size of a superblock's scales and multipliers, or of those of its minimums.
constexpr Index level_bytes(Index num_groups) { return kBytes / 2 + num_groups * kLanes; }

// A weight matrix and its bias in the layout above. Python owns the memory.
struct Panels {
  Format format;
  Index num_outputs, num_inputs;
  int bits;  // the next four are for packed weights only
  Index group_size;
  bool has_zeros;  // or, with superblocks, minimums
  Index weights_per_code;
  uint8_t* data = nullptr;
  const float* bias = nullptr;  // padded like N
  std::shared_ptr<const Codebook> table = nullptr;
  CodeTables tables = {};
  bool has_history = false;  // whether each panel begins with the block before its first

  bool is_packed() const { return format >= Format::affine; }
  bool is_trellis() const { return format == Format::trellis; }
  bool has_superblocks() const { return format == Format::superblock || format == Format::superblock_codebook; }
  bool is_fp8() const { return table && table->is_fp8; }
  bool takes_int8() const { return is_packed() && (!table || table->step > 0); }
  Index block_inputs() const { return kBlock * weights_per_code; }
  Index num_panels() const { return round_up(ceil_div(num_outputs, kLanes), kTilePanels); }
  Index num_blocks() const { return ceil_div(num_inputs, block_inputs()); }
  Index num_groups() const { return ceil_div(num_inputs, group_size); }
  Index header_bytes() const { return has_zeros ? kBytes : kBytes / 2; }
  bool splits_blocks() const { return group_size % kBlock != 0 && group_size < num_inputs; }
  Index groups_per_segment() const { return has_superblocks() ? kSuperblock / group_size : splits_blocks() ? 2 : 1; }
  Index blocks_per_segment() const { return ceil_div(groups_per_segment() * group_size, block_inputs()); }
  Index segment_bytes() const { return segment_header_bytes() + blocks_per_segment() * bits * kBytes; }
  Index history_bytes() const { return has_history ? bits * kBytes : 0; }
  uint8_t* first_segment(Index panel) const { return data + panel * panel_bytes() + history_bytes(); }
  Index nbytes() const { return num_panels() * panel_bytes(); }

  Index segment_header_bytes() const {
    if (has_superblocks()) return (has_zeros ? 2 : 1) * level_bytes(groups_per_segment());
    return groups_per_segment() * header_bytes();
  }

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
    const Index num_segments = ceil_div(num_groups(), groups_per_segment());
    return history_bytes() + num_segments * segment_header_bytes() + num_blocks() * bits * kBytes;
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

// The repackers fill zeroed panels from the plain layouts of weights.py. A codebook must have its table by then.

template <class Element>
void repack_dense_row(const Panels& w, Index row, const Element* values) {
  Element* lane = reinterpret_cast<Element*>(w.data + row / kLanes * w.panel_bytes()) + row % kLanes;
  for (Index k = 0; k < w.num_inputs; ++k) lane[k * kLanes] = values[k];
}

// Writes one row's 32 codes to its lane of a block.
template <int Bits>
INLINE void repack_block(const uint8_t* stream, uint8_t* block, Index lane) {
  uint32_t words[Bits] = {};
  uint64_t eight = 0;  // codes, which fill whole bytes
  UNROLL for (int quad = 0; quad < 8; ++quad) {
    if (quad % 2 == 0) std::memcpy(&eight, stream + quad / 2 * Bits, Bits);
    uint32_t codes = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      const uint32_t code = (eight >> ((quad % 2 * 4 + i) * Bits)) & ((1 << Bits) - 1);
      codes |= code << (8 * i);
    }
    const bool is_in_spare_bits = quad >= 8 / Bits * Bits;
    if (is_in_spare_bits) codes ^= read_quad<Bits, uint32_t>(reinterpret_cast<const uint8_t*>(words), quad);
    each_piece<Bits>(quad, [&](int vector, int shift, uint32_t mask) { words[vector] |= (codes & mask) << shift; });
  }
  UNROLL for (int v = 0; v < Bits; ++v) std::memcpy(block + v * kBytes + 4 * lane, &words[v], 4);
}

// Turns the codes of NaN in one lane of an FP8 block into those of zero, which is their entry in the table.
INLINE void clear_fp8_nans(uint8_t* block, Index lane) {
  for (uint8_t* at = block + 4 * lane; at < block + 8 * kBytes; at += kBytes) {
    const uint32_t codes = read<uint32_t>(at);
    const uint32_t is_nan = ((codes & 0x7f7f7f7f) + 0x01010101) >> 7 & 0x01010101;
    const uint32_t cleared = codes & ~(is_nan * 0xff);
    std::memcpy(at, &cleared, 4);
  }
}

template <int Bits>
void repack_packed_row(const Panels& w, Index row, const uint8_t* stream, const Half* scales, const Half* zeros,
                       const uint8_t* history) {
  const Index lane = row % kLanes;
  const Index per_segment = w.blocks_per_segment(), groups_per_segment = w.groups_per_segment();
  const Index num_blocks = w.num_blocks(), num_groups = w.num_groups();
  uint8_t* out = w.first_segment(row / kLanes);
  if (w.has_history) repack_block<Bits>(history, out - w.history_bytes(), lane);
  for (Index block = 0, in_segment = 0, group = 0; block < num_blocks; ++block, out += Bits * kBytes) {
    if (in_segment == 0) {
      for (Index i = 0; i < groups_per_segment; ++i, ++group, out += w.header_bytes()) {
        if (group >= num_groups) continue;  // the last segment may lack its second group, whose scale stays zero
        reinterpret_cast<Half*>(out)[lane] = scales[group];
        if (w.has_zeros) reinterpret_cast<Half*>(out)[kLanes + lane] = zeros[group];
      }
    }
    if (++in_segment == per_segment) in_segment = 0;
    repack_block<Bits>(stream + block * 4 * Bits, out, lane);
    if (Bits == 8 && w.is_fp8()) clear_fp8_nans(out, lane);
  }
}

// Fills a zeroed panel from contiguous tensors. Those after `values` are null where the weight has none.
inline void repack_panel(const Panels& w, Index panel, const uint8_t* values, const Half* scales, const Half* zeros,
                         const uint8_t* history) {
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
                                               zeros ? zeros + group : nullptr,
                                               history ? history + row * 4 * w.bits : nullptr);
    });
  }
}

// Writes one row's codes, a byte each, to the end of its last block. Its groups must be whole blocks.
inline void read_row_codes(const Panels& w, Index row, uint8_t* out) {
  const Index per_segment = w.blocks_per_segment();
  with_bits(w.bits, [&](auto bits) {
    constexpr int Bits = decltype(bits)::value;
    for (Index block = 0; block < w.num_blocks(); ++block, out += kBlock) {
      const uint8_t* segment = w.first_segment(row / kLanes) + block / per_segment * w.segment_bytes();
      const uint8_t* codes = segment + w.header_bytes() + block % per_segment * Bits * kBytes;
      UNROLL for (int quad = 0; quad < 8; ++quad) {
        const uint32_t four = read_quad<Bits>(codes, quad)[row % kLanes];
        std::memcpy(out + 4 * quad, &four, 4);
      }
    }
  });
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
  w.tables.codebook = &table->rounded;
}

// Gives a trellis weight the 16 entries of each of its tables. `has_history` changes its size.
inline void set_trellis(Panels& w, const uint8_t* first, const uint8_t* second, bool has_history) {
  std::copy_n(first, 16, w.tables.first);
  std::copy_n(second, 16, w.tables.second);
  w.has_history = has_history;
}

}  // namespace NYBBLE_MODULE
