// Which tiles are compiled for each kind of codes. They take most of the module's time to compile,
// so a kind has tiles for its packed codes only where it is common and they pay. Other codes are spread.
#pragma once
#include "superblock_tiles.h"

namespace NYBBLE_MODULE {

constexpr int kSpreadFromTokens = 24;  // below this, spreading plain codes costs more than it saves
constexpr int kTrellisTokens = 4;      // beyond this, trellis codes are better decoded once and spread

#if defined(NYBBLE_PORTABLE)
constexpr bool kHasPackedTiles = false;  // its products are so slow that spreading adds little
#else
constexpr bool kHasPackedTiles = true;
#endif

// What has paid on AVX2, whose 16 registers make a group's sums costly and whose 4-bit tiles are the fastest.
#if defined(NYBBLE_AVX2)
constexpr bool kHasShortGroupTiles = true;
constexpr int kMostPackedTokensAt4Bits = 40;
#else
constexpr bool kHasShortGroupTiles = false;
constexpr int kMostPackedTokensAt4Bits = kSpreadFromTokens - 1;
#endif

using IntTile = void (*)(const PanelSlice&, const RoundedBlock*, const TileOutputs&);
using IntTiles = std::array<IntTile, kIntTokens>;  // by number of tokens, less one

template <class Codes>
constexpr int kMostPackedTokens = Codes::kBits == 4 ? kMostPackedTokensAt4Bits : kSpreadFromTokens - 1;

// All that is compiled for one kind of codes.
struct IntKernels {
  IntTiles on_bytes;
  PanelSlice (*spread)(const PanelSlice&);
  IntTile decode = nullptr;  // for one token, if there is such a tile
  IntTiles packed = {};      // for batches of 2 to most_packed_tokens
  int most_packed_tokens = 0;
};

template <class Codes, bool Splits, int P, int T>
constexpr IntTile tile_for() {
  if constexpr (Splits) {
    return split_tile<Codes, P, T>;
  } else {
    return int8_tile<Codes, P, T>;
  }
}

template <class Codes, bool Splits, int... Less>
IntTiles int8_tiles(std::integer_sequence<int, Less...>) {
  return {tile_for<Codes, Splits, kIntPanels, Less + 1>()...};
}

// `Decodes` and `Packed`: whether to compile tiles that multiply one token, and a few, by the packed codes.
template <class Codes, bool Splits, bool Decodes, bool Packed>
IntKernels int8_kernels() {
  constexpr std::make_integer_sequence<int, kIntTokens> heights;
  IntKernels kernels{int8_tiles<SpreadCodes<Dot<Codes::kBits>::kWidest>, Splits>(heights), spread<Codes, Splits>};
  if constexpr (Decodes) kernels.decode = tile_for<Codes, Splits, kTilePanels, 1>();
  if constexpr (Packed && kHasPackedTiles) {
    kernels.packed = int8_tiles<Codes, Splits>(heights);
    kernels.most_packed_tokens = kMostPackedTokens<Codes>;
  }
  return kernels;
}

// Puts a `short_group_tile` in the place of the tallest tile, if there is one for the weight's groups.
template <class Codes>
void use_short_groups(const Panels& w, IntTiles& tiles) {
  const Index blocks = w.blocks_per_segment();
  if (blocks > 2 || w.num_blocks() % blocks != 0) return;
  with_constant<2>(blocks, [&](auto count) {
    constexpr int Blocks = decltype(count)::value;
    tiles.back() = w.has_zeros ? short_group_tile<Codes, Blocks, true, kIntPanels, kIntTokens>
                               : short_group_tile<Codes, Blocks, false, kIntPanels, kIntTokens>;
  });
}

// No usual format has groups of 16 at 5 or 8 bits.
template <int Bits>
IntKernels affine_kernels(const Panels& w) {
  if (w.splits_blocks()) return int8_kernels<AffineCodes<Bits>, true, true, Bits != 5 && Bits != 8>();
  IntKernels kernels = int8_kernels<AffineCodes<Bits>, false, true, true>();
  if constexpr (kHasShortGroupTiles) {
    use_short_groups<SpreadCodes<Dot<Bits>::kWidest>>(w, kernels.on_bytes);
    if constexpr (Bits == 4) use_short_groups<AffineCodes<Bits>>(w, kernels.packed);
  }
  return kernels;
}

template <int Bits>
IntKernels codebook_kernels(const Panels& w) {
  constexpr bool kDecodes = Bits <= 4;  // wider look-ups would spill the registers of a decoding tile
  constexpr bool kPacked = Bits == 4;   // NF4 and FP4
  if (w.weights_per_code == 2) return int8_kernels<PairCodes<Bits>, false, kDecodes, false>();
  if (w.splits_blocks()) return int8_kernels<SingleCodes<Bits>, true, kDecodes, kPacked>();
  return int8_kernels<SingleCodes<Bits>, false, kDecodes, kPacked>();
}

template <int Bits>
IntKernels trellis_kernels() {
  using Codes = TrellisReader<Bits>;
  IntKernels kernels = int8_kernels<Codes, false, true, false>();
  if constexpr (kHasPackedTiles && Bits >= 3 && Bits <= 5) {
    static_assert(kTrellisTokens == 4 && kIntTokens >= 4);  // so a batch is one tile, which is never of one token
    kernels.packed = {nullptr, int8_tile<Codes, kIntPanels, 2>, int8_tile<Codes, kIntPanels, 3>,
                      int8_tile<Codes, kIntPanels, 4>};
    kernels.most_packed_tokens = kTrellisTokens;
  }
  return kernels;
}

template <class Codes, class Groups, int... Less>
IntTiles superblock_tiles(std::integer_sequence<int, Less...>) {
  return {superblock_tile<Codes, Groups, kIntPanels, Less + 1>...};
}

template <class Codes, class Groups, bool Packed>
IntKernels superblock_kernels() {
  constexpr std::make_integer_sequence<int, kIntTokens> heights;
  using Bytes = SpreadCodes<Dot<Codes::kBits>::kWidest>;
  IntKernels kernels{superblock_tiles<Bytes, Groups>(heights), spread_superblocks<Codes, Groups>};
  kernels.decode = superblock_tile<Codes, Groups, kTilePanels, 1>;
  if constexpr (Packed && kHasPackedTiles) {
    kernels.packed = superblock_tiles<Codes, Groups>(heights);
    kernels.most_packed_tokens = kMostPackedTokens<Codes>;
  }
  return kernels;
}

// The width tells apart the formats that weights.py allows.
inline IntKernels superblock_kernels_for(const Panels& w) {
  if (w.table) return superblock_kernels<SingleCodes<4>, GroupsOf<32, false>, true>();       // IQ4_XS
  if (w.bits == 2) return superblock_kernels<AffineCodes<2>, GroupsOf<16, false>, false>();  // Q2_K
  if (w.bits == 3) return superblock_kernels<AffineCodes<3>, GroupsOf<16, true>, false>();   // Q3_K
  if (w.bits == 4) return superblock_kernels<AffineCodes<4>, GroupsOf<32, false>, true>();   // Q4_K
  if (w.bits == 5) return superblock_kernels<AffineCodes<5>, GroupsOf<32, false>, true>();   // Q5_K
  return superblock_kernels<AffineCodes<6>, GroupsOf<16, true>, true>();                     // Q6_K
}

// The kernels for a weight's format.
inline IntKernels int8_kernels_for(const Panels& w) {
  if (w.has_superblocks()) return superblock_kernels_for(w);
  IntKernels kernels{};
  if (w.is_trellis()) {
    with_constant<6, 2>(w.bits, [&](auto bits) { kernels = trellis_kernels<decltype(bits)::value>(); });
    return kernels;
  }
  with_bits(w.bits, [&](auto bits) {
    constexpr int Bits = decltype(bits)::value;
    kernels = w.table ? codebook_kernels<Bits>(w) : affine_kernels<Bits>(w);
  });
  return kernels;
}

}  // namespace NYBBLE_MODULE
