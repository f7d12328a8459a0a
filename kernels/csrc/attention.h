// Causal attention over paged keys and values.
//
// A page holds kPage positions of one KV head:
//   keys    [padded head_dim][kPage]   transposed, so a vector of scores needs no sum across lanes
//   values  [kPage][padded head_dim]
// A page of int8 ends in kPage fp32 scales, one for each position.
//
// A tile is some (token, query head) rows that share a KV head. It attends to each part of kPart positions
// by itself, and then merges the parts; when decoding, they go to different threads. New tokens are read back
// from the cache, parts begin at fixed positions, every sum runs in position order and masked positions add
// exactly zero, so prefill in any chunks and decoding give the same bits.
#pragma once
#include "matmul_float.h"
#include "rowwise.h"

namespace NYBBLE_MODULE {

constexpr int kPage = 16;  // KV_BLOCK in batch.py
constexpr int kPart = 256;
constexpr int kScoreStride = kPart + 16;  // + 16 spreads rows over cache sets

// The arguments of one attention op. backend.py and batch.py explain them.
struct Attention {
  Rows q, k, v, out;  // k and v have no data if an earlier layer has written them to the cache
  Format format;
  void *keys, *values;
  Index num_kv_heads, head_dim;
  const int32_t *positions, *slots, *seq_starts, *block_tables;
  Index table_stride;
  float scale;
  Index window;
  const float* sinks;  // may be null
  float soft_cap;      // 0 for none

  Index padded_dim() const { return round_up(head_dim, 16); }
  Index kv_width() const { return num_kv_heads * head_dim; }
  Index heads_per_kv() const { return q.width / kv_width(); }
  Index scale_size() const { return format == Format::int8 ? sizeof(float) : 0; }
  Index page_size() const { return (padded_dim() + scale_size()) * kPage; }

  // What a row keeps of a part: its weighted sum of values, then its largest score and its sum of weights.
  Index result_size() const { return padded_dim() + 16; }
};

// Consecutive query rows of one sequence and KV head. Row r is new token r / heads_per_kv, and of the query heads
// that share the KV head, number r % heads_per_kv.
struct AttentionTile {
  Index seq, kv_head, first_row, num_rows;
  Index first_part = 0, num_parts = 0;
};

// One query head of one token.
struct QueryRow {
  Index token, column;  // where it lies in q and in the output
  Index begin, end;     // it sees the positions from begin up to end
};

inline QueryRow query_row(const Attention& a, const AttentionTile& tile, int r) {
  const int heads_per_kv = a.heads_per_kv();
  const int row = tile.first_row + r;
  const Index token = a.seq_starts[tile.seq] + row / heads_per_kv;
  const Index head = tile.kv_head * heads_per_kv + row % heads_per_kv;
  const Index end = a.positions[token] + 1;
  return {token, head * a.head_dim, std::max<Index>(0, end - a.window), end};
}

// Writes one head's vector as Elements, `stride` apart. Returns the scale of int8 ones.
template <class Element>
INLINE float write_vector(const float* x, Index width, Index padded_width, Element* to, Index stride) {
  float largest = 0;
  if constexpr (std::is_same_v<Element, int8_t>) {
    Ints magnitude{};
    for (Index d = 0; d < width; d += kLanes) magnitude = larger_magnitude(magnitude, load(x + d, width - d));
    largest = largest_magnitude(magnitude);
  }
  for (Index d = 0; d < padded_width; d += kLanes) {
    Element lanes[kLanes];
    if constexpr (std::is_same_v<Element, int8_t>) {
      store_chars<1>(lanes, {nearest(load(x + d, width - d) * (127 / largest))});
    } else {
      store(lanes, load(x + d, width - d));
    }
    UNROLL for (int i = 0; i < kLanes; ++i) to[(d + i) * stride] = lanes[i];
  }
  return largest / 127;
}

// Writes a token's keys and values to its slot.
template <class Element>
void write_cache(const Attention& a, Index token) {
  const Index block = a.slots[token] / kPage;
  const Index offset = a.slots[token] % kPage;
  const Index dim = a.padded_dim();
  const Index num_heads = a.num_kv_heads;
  for (Index head = 0; head < num_heads; ++head) {
    Element* keys = static_cast<Element*>(a.keys) + (block * num_heads + head) * a.page_size();
    Element* values = static_cast<Element*>(a.values) + (block * num_heads + head) * a.page_size();
    const float key_scale = write_vector(a.k[token] + head * a.head_dim, a.head_dim, dim, keys + offset, kPage);
    const float value_scale = write_vector(a.v[token] + head * a.head_dim, a.head_dim, dim, values + offset * dim, 1);
    if constexpr (std::is_same_v<Element, int8_t>) {
      reinterpret_cast<float*>(keys + dim * kPage)[offset] = key_scale;
      reinterpret_cast<float*>(values + dim * kPage)[offset] = value_scale;
    }
  }
}

// The pages of one KV head that hold `count` positions, the first at the start of a page.
// Entries past them name the page that will be read next, to be prefetched. What is computed from it is masked.
struct Pages {
  const void* at[kPart / kPage + 8];
  Index count, dim;

  template <class Element>
  Pages(const Element* head, Index block_size, const int32_t* blocks, Index count, Index dim, const void* next)
      : count(count), dim(dim) {
    for (Index i = 0; i < Index(std::size(at)); ++i) at[i] = i * kPage < count ? head + blocks[i] * block_size : next;
  }

  // The scales of int8 pages, for a vector of positions.
  Floats scales(Index position) const {
    const int8_t* page = static_cast<const int8_t*>(at[position / kPage]);
    return load(reinterpret_cast<const float*>(page + dim * kPage) + position % kPage);
  }
};

// Writes the dot products of R queries with all the keys, in rows kScoreStride apart.
template <int R, class Element>
void score_keys(const float* queries, const Pages& keys, float* scores) {
  constexpr int C = tile_vectors(R);
  for (Index i = 0; i < keys.count; i += C * kLanes) {
    const Element *b[C], *next[C];
    UNROLL for (int c = 0; c < C; ++c) {
      const Index position = i + c * kLanes;
      b[c] = static_cast<const Element*>(keys.at[position / kPage]) + position % kPage;
      next[c] = static_cast<const Element*>(keys.at[position / kPage + ceil_div(C * kLanes, kPage)]);
      if constexpr (std::is_same_v<Element, int8_t>) __builtin_prefetch(next[c] + keys.dim * kPage);  // its scales
    }
    Floats sums[R][C] = {};
    multiply_tile(sums, queries, keys.dim, b, kPage, keys.dim, next);
    UNROLL for (int c = 0; c < C; ++c) {
      if constexpr (std::is_same_v<Element, int8_t>) {
        UNROLL for (int r = 0; r < R; ++r) sums[r][c] *= keys.scales(i + c * kLanes);
      }
      UNROLL for (int r = 0; r < R; ++r) store(scores + r * kScoreStride + i + c * kLanes, sums[r][c]);
    }
  }
}

// Adds the weighted values to `results`, whose rows are `stride` apart.
template <int R, class Element>
void mix_values(const float* weights, const Pages& values, float* results, Index stride) {
  constexpr int C = tile_vectors(R);
  // The pages for which sums stay in registers. Fewer rows mean decoding, which must read memory in order.
  constexpr int kPages = R == kFloatRows ? 4 : 1;
  const Index dim = values.dim, num_pages = ceil_div(values.count, kPage);
  for (Index first = 0; first < num_pages; first += kPages) {
    const Index end = std::min(num_pages, first + kPages);
    for (Index d = 0; d < dim; d += C * kLanes) {
      Index columns[C];
      Floats sums[R][C];
      UNROLL for (int c = 0; c < C; ++c) {
        columns[c] = std::min(d + c * kLanes, dim - kLanes);  // vectors past the end repeat the last one's work
        UNROLL for (int r = 0; r < R; ++r) sums[r][c] = load(results + r * stride + columns[c]);
      }
      ROLLED for (Index page = first; page < end; ++page) {
        const Element *b[C], *next[C];
        UNROLL for (int c = 0; c < C; ++c) {
          b[c] = static_cast<const Element*>(values.at[page]) + columns[c];
          next[c] = static_cast<const Element*>(values.at[page + kPages]) + columns[c] * kPage;
        }
        // Stops at `count`: later slots hold stale values, and zero times NaN is not zero.
        const Index depth = std::min<Index>(kPage, values.count - page * kPage);
        multiply_tile(sums, weights + page * kPage, kScoreStride, b, dim, depth, next);
      }
      UNROLL for (int c = 0; c < C; ++c) {
        UNROLL for (int r = 0; r < R; ++r) store(results + r * stride + columns[c], sums[r][c]);
      }
    }
  }
}

// Turns `length` scores into weights, zero outside [begin, end), and writes the largest score and the weights' sum.
inline void softmax_weights(float* scores, Index length, Index begin, Index end, float* largest_and_sum) {
  std::fill(scores, scores + std::clamp<Index>(begin, 0, length), -kInfinity);
  std::fill(scores + std::clamp<Index>(end, 0, length), scores + length, -kInfinity);
  Floats best = splat(-kInfinity), sum{};
  for (Index i = 0; i < length; i += kLanes) best = larger(best, load(scores + i));
  const float largest = lane_max(best);
  for (Index i = 0; i < length; i += kLanes) {
    const Floats weights = exponential(load(scores + i) - largest);
    store(scores + i, weights);
    sum += weights;
  }
  largest_and_sum[0] = largest;
  largest_and_sum[1] = lane_sum(sum);
}

// Writes the tile's parts from `first` up to `last` into `results`, which is [part][row][result_size()].
template <class Element>
void attend(const Attention& a, const AttentionTile& tile, Index first, Index last, float* results) {
  const Index dim = a.padded_dim();
  const Index size = a.result_size();
  const Index num_rows = tile.num_rows;
  float* queries = scratch<float, Attention>(num_rows * (dim + kScoreStride));
  float* scores = queries + num_rows * dim;
  QueryRow rows[kFloatRows];
  for (int r = 0; r < num_rows; ++r) {
    rows[r] = query_row(a, tile, r);
    const float* query = a.q[rows[r].token] + rows[r].column;
    for (Index d = 0; d < dim; d += kLanes) store(queries + r * dim + d, load(query + d, a.head_dim - d) * a.scale);
  }
  const int32_t* table = a.block_tables + tile.seq * a.table_stride;
  const Index block_size = a.num_kv_heads * a.page_size();
  const Index tile_end = rows[num_rows - 1].end;
  const Element* head_keys = static_cast<const Element*>(a.keys) + tile.kv_head * a.page_size();
  const Element* head_values = static_cast<const Element*>(a.values) + tile.kv_head * a.page_size();
  for (Index part = first; part < last; ++part) {
    const Index start = (tile.first_part + part) * kPart;
    // Pages before the first row's window are never read: they may have gone to another sequence.
    const Index begin = std::max(start, rows[0].begin / kPage * kPage);
    const Index end = std::min(start + kPart, tile_end);
    const Index length = round_up(end - begin, kLanes);
    const Element* next_keys = head_keys + table[std::min(end, tile_end - 1) / kPage] * block_size;
    const Pages values(head_values, block_size, table + begin / kPage, end - begin, dim, next_keys);
    const Pages keys(head_keys, block_size, table + begin / kPage, end - begin, dim, values.at[0]);
    float* result = results + part * num_rows * size;
    with_constant<kFloatRows>(
        num_rows, [&](auto height) { score_keys<decltype(height)::value, Element>(queries, keys, scores); });
    for (int r = 0; r < num_rows; ++r) {
      float* weights = scores + r * kScoreStride;
      if (a.soft_cap > 0) soft_cap_row(weights, a.soft_cap, weights, length);
      softmax_weights(weights, length, rows[r].begin - begin, rows[r].end - begin, result + r * size + dim);
      if constexpr (std::is_same_v<Element, int8_t>) {
        for (Index i = 0; i < length; i += kLanes) store(weights + i, load(weights + i) * values.scales(i));
      }
      std::fill_n(result + r * size, dim, 0.0f);
    }
    with_constant<kFloatRows>(
        num_rows, [&](auto height) { mix_values<decltype(height)::value, Element>(scores, values, result, size); });
  }
}

// Combines the parts that `attend` wrote into the tile's rows of the output.
inline void merge_parts(const Attention& a, const AttentionTile& tile, float* results) {
  const Index dim = a.padded_dim();
  const Index stride = tile.num_rows * a.result_size();
  for (int r = 0; r < tile.num_rows; ++r) {
    // Only the parts that this row sees: what it has for the others is NaN.
    const QueryRow row = query_row(a, tile, r);
    float* first = results + r * a.result_size() + (row.begin / kPart - tile.first_part) * stride;
    const float* last = first + (ceil_div(row.end, kPart) - row.begin / kPart) * stride;
    // A sink is one more part, with a single score and no values.
    const float sink = a.sinks ? a.sinks[row.column / a.head_dim] : -kInfinity;
    float largest = sink;
    for (float* part = first; part < last; part += stride) largest = std::max(largest, part[dim]);
    float total = a.sinks ? exponential(splat(sink - largest))[0] : 0;
    for (float* part = first; part < last; part += stride) {
      part[dim] = exponential(splat(part[dim] - largest))[0];
      total += part[dim] * part[dim + 1];
    }
    for (Index d = 0; d < a.head_dim; d += kLanes) {
      Floats sum{};
      for (float* part = first; part < last; part += stride) sum = fused(splat(part[dim]), load(part + d), sum);
      store(a.out[row.token] + row.column + d, sum / total, a.head_dim - d);
    }
  }
}

// Cuts the query rows of every sequence and KV head into tiles of up to `height` rows.
inline std::vector<AttentionTile> cut_into_tiles(const Attention& a, Index num_tokens, Index height) {
  std::vector<AttentionTile> tiles;
  for (Index seq = 0; a.seq_starts[seq] < num_tokens; ++seq) {
    const Index num_rows = (a.seq_starts[seq + 1] - a.seq_starts[seq]) * a.heads_per_kv();
    for (Index head = 0; head < a.num_kv_heads; ++head) {
      for (Index row = 0; row < num_rows; row += height) {
        AttentionTile tile{seq, head, row, std::min(height, num_rows - row)};
        tile.first_part = query_row(a, tile, 0).begin / kPart;
        tile.num_parts = ceil_div(query_row(a, tile, tile.num_rows - 1).end, kPart) - tile.first_part;
        tiles.push_back(tile);
      }
    }
  }
  return tiles;
}

// The floats that `attend` writes for all parts of a tile.
inline Index results_size(const Attention& a, const AttentionTile& tile) {
  return tile.num_parts * tile.num_rows * a.result_size();
}

// Makes each tile a task.
template <class Attend>
void attend_by_tile(Pool& pool, const Attention& a, const std::vector<AttentionTile>& tiles, Attend attend_to) {
  pool.run(tiles.size(), [&](Index i) {
    float* results = scratch<float, AttentionTile>(results_size(a, tiles[i]));
    attend_to(tiles[i], 0, tiles[i].num_parts, results);
    merge_parts(a, tiles[i], results);
  });
}

// Makes each part of each tile a task, and merges in a second job.
template <class Attend>
void attend_by_part(Pool& pool, const Attention& a, const std::vector<AttentionTile>& tiles, Attend attend_to) {
  std::vector<std::pair<Index, Index>> tasks;  // a tile and one of its parts
  std::vector<Index> offsets{0};               // of each tile's results
  for (size_t i = 0; i < tiles.size(); ++i) {
    for (Index part = 0; part < tiles[i].num_parts; ++part) tasks.emplace_back(i, part);
    offsets.push_back(offsets.back() + results_size(a, tiles[i]));
  }
  float* results = scratch<float, AttentionTile>(offsets.back());
  pool.run(tasks.size(), [&](Index task) {
    const auto [i, part] = tasks[task];
    attend_to(tiles[i], part, part + 1, results + offsets[i]);
  });
  const Index mean_size = offsets.back() / tiles.size();
  pool.for_rows(tiles.size(), mean_size, [&](Index i) { merge_parts(a, tiles[i], results + offsets[i]); });
}

// Shares out tiles of `height` rows. attend_to(tile, first, last, results) does what `attend` does.
template <class Attend>
void attend_in_tiles(Pool& pool, const Attention& a, Index num_tokens, Index height, Attend attend_to) {
  constexpr Index kSplitUpToTokens = 32;  // more tokens make enough tiles for all threads
  const std::vector<AttentionTile> tiles = cut_into_tiles(a, num_tokens, height);
  auto has_several_parts = [](const AttentionTile& tile) { return tile.num_parts > 1; };
  if (num_tokens <= kSplitUpToTokens && std::any_of(tiles.begin(), tiles.end(), has_several_parts)) {
    attend_by_part(pool, a, tiles, attend_to);
  } else {
    attend_by_tile(pool, a, tiles, attend_to);
  }
}

// Attention over a cache of Elements.
template <class Element>
void attention_on(Pool& pool, const Attention& a, Index num_tokens) {
  if (a.k.data) pool.for_rows(num_tokens, 4 * a.kv_width(), [&](Index token) { write_cache<Element>(a, token); });
  auto attend_to = [&a](const AttentionTile& tile, Index first, Index last, float* results) {
    attend<Element>(a, tile, first, last, results);
  };
  attend_in_tiles(pool, a, num_tokens, kFloatRows, attend_to);
}

// Writes any new keys and values to the cache, and then attends over it.
inline void attention(Pool& pool, const Attention& a, Index num_tokens) {
  if (a.format == Format::int8) return attention_on<int8_t>(pool, a, num_tokens);
  with_element(a.format, [&](auto element) { attention_on<decltype(element)>(pool, a, num_tokens); });
}

}  // namespace NYBBLE_MODULE
