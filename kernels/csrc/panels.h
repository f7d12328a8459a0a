// How weights lie in memory. N is output rows and K inputs.
//
// Rows are cut into panels of kLanes, one row to a vector lane. A panel is one forward stream:
//   dense    for each input:  kLanes values
//   packed   for each group:  kLanes fp16 scales, kLanes fp16 zeros if any, then its blocks
//
// A block is 32 codes: 8 quads, where byte i of lane r of quad j is code 4j + i of row r.
// That is the shape of the integer dot instructions. It is stored in `bits` vectors, as planes of
// 8, 4, 2 or 1 bits (3 = 2 + 1, 5 = 4 + 1, 6 = 4 + 2, low plane first), each byte of which holds that
// plane of consecutive quads. A shift and a mask per plane then yield a quad, with no shuffle.
#pragma once
#include "vectors.h"

namespace NYBBLE_MODULE {

constexpr int kBlock = 32;
constexpr int kTilePanels = 4;  // N is padded with zeros to this many panels, so tiles have no edge in N

enum class Format { fp32, fp16, bf16, affine, codebook };

struct Panels {
  Format format;
  Index num_outputs, num_inputs;
  int bits;  // the next four are for packed weights only
  Index group_size;
  bool has_zeros;
  Index weights_per_code;
  uint8_t* data = nullptr;
  const float* bias = nullptr;  // padded like N
  const float* table = nullptr;  // a codebook's [2 ** bits][weights_per_code]

  bool is_packed() const { return format == Format::affine || format == Format::codebook; }
  Index block_inputs() const { return kBlock * weights_per_code; }
  Index num_panels() const { return round_up(ceil_div(num_outputs, kLanes), kTilePanels); }
  Index num_blocks() const { return ceil_div(num_inputs, block_inputs()); }
  Index num_groups() const { return ceil_div(num_inputs, group_size); }
  Index header_bytes() const { return has_zeros ? kBytes : kBytes / 2; }
  Index group_bytes() const { return header_bytes() + group_size / block_inputs() * bits * kBytes; }
  Index nbytes() const { return num_panels() * panel_bytes(); }

  Index panel_bytes() const {
    if (!is_packed()) return num_inputs * (format == Format::fp32 ? kBytes : kBytes / 2);
    return num_groups() * header_bytes() + num_blocks() * bits * kBytes;
  }
};

// Calls body(T{}) with the element type of a floating-point format.
template <class Body>
INLINE void with_element(Format format, Body&& body) {
  if (format == Format::fp16) return body(Half{});
  if (format == Format::bf16) return body(BFloat{});
  body(float{});
}

template <class Body>
INLINE void with_bits(int bits, Body&& body) {
  if (bits == 8) return body(std::integral_constant<int, 8>{});
  with_constant<6, 2>(bits, body);
}

constexpr int low_plane_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }

template <int Width, int Position>
INLINE Words read_plane(const uint8_t* plane, int quad) {
  constexpr uint32_t mask = ((1u << Width) - 1) * 0x01010101u << Position;
  const Words bytes = read<Words>(plane + quad * Width / 8 * kBytes);
  const int shift = quad * Width % 8 - Position;
  return (shift >= 0 ? bytes >> shift : bytes << -shift) & mask;
}

template <int Bits>
INLINE Words read_quad(const uint8_t* block, int quad) {
  constexpr int low = low_plane_bits(Bits);
  Words codes = read_plane<low, 0>(block, quad);
  if constexpr (Bits > low) codes |= read_plane<Bits - low, low>(block + low * kBytes, quad);
  return codes;
}

INLINE Floats read_scales(const uint8_t* header) { return from_half(read<Halves>(header)); }

INLINE Floats read_zeros(const Panels& w, const uint8_t* header) {
  return w.has_zeros ? from_half(read<Halves>(header + kBytes / 2)) : splat(1 << (w.bits - 1));
}

inline __attribute__((noinline)) void look_up(const Panels& w, const Ints& codes, const Floats& scales, float* out) {
  for (Index part = 0; part < w.weights_per_code; ++part) {
    for (int lane = 0; lane < kLanes; ++lane) *out++ = w.table[codes[lane] * w.weights_per_code + part] * scales[lane];
  }
}

// Writes one block of one panel as block_inputs() vectors of fp32 weights.
template <int Bits>
void dequantize_block(const Panels& w, Index panel, Index block, float* out) {
  const Index per_group = w.group_size / w.block_inputs();
  const uint8_t* header = w.data + panel * w.panel_bytes() + block / per_group * w.group_bytes();
  const uint8_t* codes = header + w.header_bytes() + block % per_group * Bits * kBytes;
  const Floats scales = read_scales(header), zeros = read_zeros(w, header);
  UNROLL for (int quad = 0; quad < 8; ++quad) {
    const Words four = read_quad<Bits>(codes, quad);
    UNROLL for (int i = 0; i < 4; ++i) {
      const Ints code = (Ints)(four >> 8 * i & 0xff);
      if (w.table) {
        look_up(w, code, scales, out + (4 * quad + i) * w.weights_per_code * kLanes);
      } else {
        store(out + (4 * quad + i) * kLanes, (to_floats(code) - zeros) * scales);
      }
    }
  }
}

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
    with_bits(w.bits, [&](auto bits) { dequantize_block<decltype(bits)::value>(w, panel, block, values); });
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
  constexpr int low = low_plane_bits(Bits), high = Bits - low;
  const Index lane = row % kLanes, per_group = w.group_size / w.block_inputs();
  uint8_t* out = w.data + row / kLanes * w.panel_bytes();
  for (Index block = 0, in_group = 0; block < w.num_blocks(); ++block, out += Bits * kBytes) {
    if (in_group == 0) {
      reinterpret_cast<Half*>(out)[lane] = *scales++;
      if (w.has_zeros) reinterpret_cast<Half*>(out)[kLanes + lane] = *zeros++;
      out += w.header_bytes();
    }
    if (++in_group == per_group) in_group = 0;
    uint32_t planes[Bits] = {};
    uint64_t eight = 0;  // codes, which fill whole bytes
    UNROLL for (int quad = 0; quad < 8; ++quad) {
      if (quad % 2 == 0) std::memcpy(&eight, stream + (4 * block + quad / 2) * Bits, Bits);
      uint32_t codes = 0;
      UNROLL for (int i = 0; i < 4; ++i) codes |= uint32_t(eight >> (quad % 2 * 4 + i) * Bits & ((1 << Bits) - 1)) << 8 * i;
      planes[quad * low / 8] |= (codes & ((1u << low) - 1) * 0x01010101u) << quad * low % 8;
      if constexpr (high > 0) {
        planes[low + quad * high / 8] |= (codes >> low & ((1u << high) - 1) * 0x01010101u) << quad * high % 8;
      }
    }
    UNROLL for (int v = 0; v < Bits; ++v) std::memcpy(out + v * kBytes + 4 * lane, &planes[v], 4);
  }
}

}  // namespace NYBBLE_MODULE
