// The innermost loops of matmul_int8.h for weights with two levels of scales. For each superblock:
//
//   y += scale * sum over blocks and their groups of (step * multiplier * dot(codes, xq)  -  offset * sum of x)
//
// Multipliers are applied to integers: on AVX2 by the instruction that widens the 16-bit sums anyway.
// A group's offset is its minimum over the scale or, with a table, its multiplier times the operand that means zero.
//
// Other weights are centred, and have no offsets: each dot product starts from minus that of the middle code and the
// same inputs. That also halves its range, so 16 products of 6-bit codes fit the 16-bit sums.
#pragma once
#include "int8_tiles.h"
#include "superblocks.h"

namespace NYBBLE_MODULE {

// What the tiles need to know of a format, apart from its codes.
template <int GroupSize, bool IsCentered>
struct GroupsOf {
  static constexpr bool kIsCentered = IsCentered;
  static constexpr int kQuads = GroupSize / 4, kPerBlock = kBlock / GroupSize, kCount = kSuperblock / GroupSize;
  static constexpr int kOffsets = IsCentered ? 0 : kPerBlock;  // of a block
};

// Reads the header of a superblock, as superblocks.h lays it out.
template <class Groups, class Product>
struct PackedHeader {
  static constexpr Index kLevelBytes = level_bytes(Groups::kCount);

  static INLINE Index nbytes(const PanelSlice& w) { return w.has_zeros ? 2 * kLevelBytes : kLevelBytes; }
  static INLINE Floats scales(const uint8_t* header) { return read_scales(header); }
  static INLINE Ints factors(const uint8_t* header, int group) {
    return Product::as_factors(read_multipliers(header, group));
  }
  static INLINE Floats offset_units(const PanelSlice& w, const uint8_t* header) {
    return w.has_zeros ? read_scales(header + kLevelBytes) / read_scales(header) : splat(1);
  }
  // Without minimums these are the multipliers, and the inputs' corrections hold the zero.
  static INLINE Floats offsets(const PanelSlice& w, const uint8_t* header, int group, Floats units) {
    return to_floats(read_multipliers(header + nbytes(w) - kLevelBytes, group)) * units;
  }
};

// The same for what `spread_superblocks` has made of one: a vector of scales, then all factors, then any offsets.
template <class Groups>
struct SpreadHeader {
  static constexpr Index kFactors = kBytes, kOffsets = kFactors + Groups::kCount * kBytes;
  static constexpr Index kSize = kOffsets + kSuperblockBlocks * Groups::kOffsets * kBytes;

  static INLINE Index nbytes(const PanelSlice&) { return kSize; }
  static INLINE Floats scales(const uint8_t* header) { return read<Floats>(header); }
  static INLINE Ints factors(const uint8_t* header, int group) {
    return read<Ints>(header + kFactors + group * kBytes);
  }
  static INLINE Floats offset_units(const PanelSlice&, const uint8_t*) { return splat(1); }
  static INLINE Floats offsets(const PanelSlice&, const uint8_t* header, int group, Floats) {
    return read<Floats>(header + kOffsets + group * kBytes);
  }
};

// As `multiply_quads`, for one half of a block of centred codes.
template <class Codes, int P, int T, class Widen>
INLINE void multiply_centered(Ints (&dots)[P][T], const PanelSlice& w, const uint8_t* block, int half,
                              const RoundedBlock* x, Widen widen) {
  static_assert(Codes::kBits <= 6 || Dot<Codes::kBits>::kRun >= 4);
  Ints run[P][T];
  UNROLL for (int i = 0; i < 4; ++i) {
    const int quad = 4 * half + i;
    Words codes[P];
    UNROLL for (int p = 0; p < P; ++p) codes[p] = Codes::quad(block + p * w.stride, quad, w.tables);
    UNROLL for (int t = 0; t < T; ++t) {
      const Words inputs = Words{} + read<uint32_t>(x[t].values + 4 * quad);
      UNROLL for (int p = 0; p < P; ++p) {
        const Ints sum = i == 0 ? Ints{} + x[t].first_sums[half] : run[p][t];
        run[p][t] = in_order(Dot<Codes::kBits>::add(sum, codes[p], inputs));
      }
    }
  }
  UNROLL for (int p = 0; p < P; ++p) {
    UNROLL for (int t = 0; t < T; ++t) dots[p][t] = in_order(dots[p][t] + widen(run[p][t], p));
  }
}

// Multiplies P panels by T tokens.
template <class Codes, class Groups, int P, int T>
void superblock_tile(const PanelSlice& slice, const RoundedBlock* x, const TileOutputs& out) {
  using Product = Dot<Codes::kBits>;
  constexpr bool is_spread = std::is_same_v<Codes, SpreadCodes<Codes::kBits>>;
  using Header = std::conditional_t<is_spread, SpreadHeader<Groups>, PackedHeader<Groups, Product>>;
  static_assert(Codes::kParts == 1 && Product::kOffset == 0);
  const PanelSlice w = slice;
  const bool prefetches = !is_spread && w.prefetch_bytes;
  const uint8_t* stream = w.data;
  Floats total[P][T];
  start_tile(total, out);
  Codes readers[P];

  for (Index blocks_left = w.num_blocks; blocks_left > 0; blocks_left -= kSuperblockBlocks) {
    const uint8_t* header = stream;
    const uint8_t* ahead = header + w.prefetch_bytes;
    stream += Header::nbytes(w);
    Floats sums[P][T] = {}, units[P];
    UNROLL for (int p = 0; p < P; ++p) units[p] = Header::offset_units(w, header + p * w.stride);
    if (is_spread) set_aside(total);
    ROLLED for (int block = 0; block < kSuperblockBlocks; ++block, stream += Codes::kStored * kBytes, x += T) {
      if (prefetches) {  // an eighth of the superblock, with its share of the header
        UNROLL for (int p = 0; p < P; ++p) prefetch<(Codes::kStored + 2) * kBytes>(ahead + p * w.stride);
        ahead += Codes::kStored * kBytes + Header::nbytes(w) / kSuperblockBlocks;
      }
      Ints dots[P][T] = {};
      UNROLL for (int i = 0; i < Groups::kPerBlock; ++i) {
        const auto widen = [&](Ints run, int p) {
          return Product::widen(run, Header::factors(header + p * w.stride, block * Groups::kPerBlock + i));
        };
        if constexpr (Groups::kIsCentered) {
          multiply_centered<Codes>(dots, w, stream, i, x, widen);
        } else {
          multiply_quads<Groups::kQuads>(dots, readers, w, stream, i * Groups::kQuads, x, widen);
        }
      }
      UNROLL for (int t = 0; t < T; ++t) {
        UNROLL for (int p = 0; p < P; ++p) {
          UNROLL for (int i = 0; i < Groups::kOffsets; ++i) {
            const Floats offsets = Header::offsets(w, header + p * w.stride, block * Groups::kOffsets + i, units[p]);
            sums[p][t] = fused(offsets, splat(x[t].corrections[i]), sums[p][t]);
          }
          sums[p][t] = fused(to_floats(dots[p][t]), splat(x[t].step), sums[p][t]);
        }
      }
    }

    if (is_spread) set_aside(total);
    UNROLL for (int p = 0; p < P; ++p) {
      const Floats scales = Header::scales(header + p * w.stride);
      UNROLL for (int t = 0; t < T; ++t) total[p][t] = fused(sums[p][t], scales, total[p][t]);
    }
  }
  finish_tile(total, out);
}

// A copy of kIntPanels panels with a byte for each weight and a `SpreadHeader`, in the calling thread's scratch memory.
template <class Codes, class Groups>
PanelSlice spread_superblocks(const PanelSlice& slice) {
  using Packed = PackedHeader<Groups, Dot<Codes::kBits>>;
  using Spread = SpreadHeader<Groups>;
  const PanelSlice w = slice;
  const Index stride = w.num_blocks / kSuperblockBlocks * Spread::kSize + w.num_blocks * 8 * kBytes;
  uint8_t* copy = scratch<uint8_t, PanelSlice>(kIntPanels * stride);
  for (int p = 0; p < kIntPanels; ++p) {
    const uint8_t* in = w.data + p * w.stride;
    uint8_t* out = copy + p * stride;
    for (Index blocks_left = w.num_blocks; blocks_left > 0; blocks_left -= kSuperblockBlocks) {
      prefetch<2 * Packed::kLevelBytes>(in + w.prefetch_bytes);
      store(out, (Words)Packed::scales(in));
      const Floats units = Packed::offset_units(w, in);
      for (int group = 0; group < Groups::kCount; ++group) {
        store(out + Spread::kFactors + group * kBytes, (Words)Packed::factors(in, group));
        if (Groups::kIsCentered) continue;
        store(out + Spread::kOffsets + group * kBytes, (Words)Packed::offsets(w, in, group, units));
      }
      in += Packed::nbytes(w);
      out += Spread::kSize;
      ROLLED for (int block = 0; block < kSuperblockBlocks; ++block, in += Codes::kStored * kBytes) {
        prefetch<Codes::kStored * kBytes>(in + w.prefetch_bytes);
        UNROLL for (int quad = 0; quad < 8; ++quad, out += kBytes) store(out, Codes::quad(in, quad, w.tables));
      }
    }
  }
  return {copy, stride, w.num_blocks, kSuperblockBlocks, w.has_zeros, false, {}, 0};
}

}  // namespace NYBBLE_MODULE
