// The panels of a weight with two levels of scales, which weights.py calls a SuperblockWeight.
//
// A segment is one superblock: its header, then 8 blocks of codes as in panels.h. The header is one level, or two if
// the weight has minimums:
//
//   kLanes fp16 scales | kLanes int8 multipliers of group 0 | of group 1 | ...         8 or 16 groups
//   the same for the minimums
//
// Every fp16 number becomes an fp32 one before it meets another, so no product of small scales vanishes.
#pragma once
#include "panels.h"

namespace NYBBLE_MODULE {

// A group's multipliers in one level of a header.
INLINE Ints read_multipliers(const uint8_t* level, Index group) {
  return widen_chars(read<Chars>(level + kBytes / 2 + group * kLanes));
}

// The product of a group's multipliers and their scales, which is exact.
INLINE Floats read_group_values(const uint8_t* level, Index group) {
  return to_floats(read_multipliers(level, group)) * read_scales(level);
}

// The plain tensors of the scales, or of the minimums.
struct PlainLevel {
  const Half* scales;
  const int8_t* multipliers;
};

// Writes the row's lane of one level of a header. `superblock` counts from the start of the matrix.
inline void repack_level(const PlainLevel& plain, Index superblock, Index num_groups, uint8_t* level, Index lane) {
  reinterpret_cast<Half*>(level)[lane] = plain.scales[superblock];
  for (Index group = 0; group < num_groups; ++group) {
    level[kBytes / 2 + group * kLanes + lane] = plain.multipliers[superblock * num_groups + group];
  }
}

// The tiles divide by a scale, so one of zero becomes one, with multipliers of zero. Rows of padding need it too.
inline void replace_zero_scales(uint8_t* level, Index num_groups) {
  constexpr Half kOne{0x3c00};
  Half* scales = reinterpret_cast<Half*>(level);
  for (Index lane = 0; lane < kLanes; ++lane) {
    if (scales[lane].bits & 0x7fff) continue;
    scales[lane] = kOne;
    for (Index group = 0; group < num_groups; ++group) level[kBytes / 2 + group * kLanes + lane] = 0;
  }
}

// Fills a zeroed panel from contiguous tensors.
inline void repack_superblocks(const Panels& w, Index panel, const uint8_t* codes, const PlainLevel& scales,
                               const PlainLevel& minimums) {
  const Index per_row = w.num_inputs / kSuperblock, num_groups = w.groups_per_segment();
  with_constant<6, 2>(w.bits, [&](auto bits) {
    constexpr int Bits = decltype(bits)::value;
    for (Index row = panel * kLanes; row < std::min(w.num_outputs, (panel + 1) * kLanes); ++row) {
      const Index lane = row % kLanes;
      uint8_t* out = w.first_segment(panel);
      for (Index superblock = row * per_row; superblock < (row + 1) * per_row; ++superblock) {
        repack_level(scales, superblock, num_groups, out, lane);
        if (w.has_zeros) repack_level(minimums, superblock, num_groups, out + level_bytes(num_groups), lane);
        out += w.segment_header_bytes();
        for (Index block = 0; block < kSuperblockBlocks; ++block, out += Bits * kBytes) {
          repack_block<Bits>(codes + (superblock * kSuperblockBlocks + block) * 4 * Bits, out, lane);
        }
      }
    }
  });
  for (Index i = 0; i < per_row; ++i) replace_zero_scales(w.first_segment(panel) + i * w.segment_bytes(), num_groups);
}

// Writes `num_blocks` blocks of one panel, each as 32 vectors of fp32 weights. A table has 16 entries.
template <int Bits, bool HasTable>
void dequantize_superblocks(const Panels& w, Index panel, Index first_block, Index num_blocks, float* out) {
  const Index num_groups = w.groups_per_segment(), groups_per_block = num_groups / kSuperblockBlocks;
  const Index header_bytes = w.segment_header_bytes(), segment_bytes = w.segment_bytes();
  const bool has_minimums = w.has_zeros;
  const float zero = has_minimums ? 0 : 1 << (Bits - 1);
  const float* table = HasTable ? w.table->values : nullptr;
  const uint8_t* first_segment = w.first_segment(panel);
  for (Index index = first_block; index < first_block + num_blocks; ++index) {
    const Index block = index % kSuperblockBlocks;
    const uint8_t* header = first_segment + index / kSuperblockBlocks * segment_bytes;
    const uint8_t* codes = header + header_bytes + block * Bits * kBytes;
    UNROLL for (int i = 0; i < Bits * kBytes; i += 64) __builtin_prefetch(codes + 1024 + i);
    Words quads[2][4];
    UNROLL for (int quad = 0; quad < 8; ++quad) quads[quad / 4][quad % 4] = read_quad<Bits>(codes, quad);
    for (int half = 0; half < 2; ++half) {
      const Index group = (2 * block + half) * groups_per_block / 2;
      const Floats scales = read_group_values(header, group);
      const Floats minimums = has_minimums ? read_group_values(header + level_bytes(num_groups), group) : Floats{};
      for (const Words& four : quads[half]) {
        UNROLL for (int i = 0; i < 4; ++i, out += kLanes) {
          const Ints code = (Ints)(four >> 8 * i & 0xff);
          store(out, HasTable ? pick<Bits>(table, code) * scales : (to_floats(code) - zero) * scales - minimums);
        }
      }
    }
  }
}

}  // namespace NYBBLE_MODULE
