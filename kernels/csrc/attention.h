// Causal attention over paged keys and values.
//
// A page holds kPage positions of one KV head:
//   keys    [padded head_dim][kPage]   transposed, so a vector of scores needs no sum across lanes
//   values  [kPage][padded head_dim]
//
// A task is a tile of (token, query head) rows that share a KV head. New tokens are read back from
// the cache, every sum runs in position order and masked positions add exactly zero, so prefill in
// any chunks and decoding give the same bits.
#pragma once
#include "matmul_float.h"

namespace NYBBLE_MODULE {

constexpr int kPage = 16;  // KV_BLOCK in batch.py

struct Attention {
  Rows q, k, v, out;
  Format format;
  void *keys, *values;
  Index head_dim;
  const int32_t *positions, *slots, *seq_starts, *block_tables;
  Index table_stride;
  float scale;
  Index window;

  Index padded_dim() const { return round_up(head_dim, 16); }
  Index num_kv_heads() const { return k.width / head_dim; }
  Index group() const { return q.width / k.width; }
  Index page(Index block, Index kv_head) const { return (block * num_kv_heads() + kv_head) * padded_dim() * kPage; }
};

// Row r of a sequence's KV head is its new token r / group, query head r % group of that group.
struct AttentionTask { Index seq, kv_head, first_row, num_rows; };

template <class Element>
void write_cache(const Attention& a, Index token) {
  const Index block = a.slots[token] / kPage, offset = a.slots[token] % kPage;
  for (Index head = 0; head < a.num_kv_heads(); ++head) {
    Element* keys = static_cast<Element*>(a.keys) + a.page(block, head) + offset;
    Element* values = static_cast<Element*>(a.values) + a.page(block, head) + offset * a.padded_dim();
    for (Index d = 0; d < a.padded_dim(); d += kLanes) {
      Element lanes[kLanes];
      store(lanes, load(a.k[token] + head * a.head_dim + d, a.head_dim - d));
      UNROLL for (int i = 0; i < kLanes; ++i) keys[(d + i) * kPage] = lanes[i];
      store(values + d, load(a.v[token] + head * a.head_dim + d, a.head_dim - d));
    }
  }
}

// Turns `length` scores into weights, zero outside [begin, end), and returns their sum.
inline float softmax_weights(float* scores, Index length, Index begin, Index end) {
  std::fill(scores, scores + begin, -kInfinity);
  std::fill(scores + end, scores + length, -kInfinity);
  Floats best = splat(-kInfinity), sum{};
  for (Index i = 0; i < length; i += kLanes) best = larger(best, load(scores + i));
  const float largest = lane_max(best);
  for (Index i = 0; i < length; i += kLanes) {
    const Floats weights = exponential(load(scores + i) - largest);
    store(scores + i, weights);
    sum += weights;
  }
  return lane_sum(sum);
}

template <class Element>
INLINE void prefetch_page(const Element* page, Index count) {
  for (Index i = 0; i < count; i += 64 / sizeof(Element)) __builtin_prefetch(page + i);
}

template <int R, class Element>
void attend(const Attention& a, const AttentionTask& task) {
  constexpr int C = tile_vectors(R);
  const Index dim = a.padded_dim(), group = a.group(), page_stride = a.page(1, 0);
  const int32_t* table = a.block_tables + task.seq * a.table_stride;
  const Element* keys = static_cast<const Element*>(a.keys) + a.page(0, task.kv_head);
  const Element* values = static_cast<const Element*>(a.values) + a.page(0, task.kv_head);

  Index tokens[R], columns[R], begins[R], ends[R];
  for (int r = 0; r < R; ++r) {
    tokens[r] = a.seq_starts[task.seq] + (task.first_row + r) / group;
    columns[r] = (task.kv_head * group + (task.first_row + r) % group) * a.head_dim;
    ends[r] = a.positions[tokens[r]] + 1;
    begins[r] = std::max<Index>(0, ends[r] - a.window);
  }
  const Index begin = begins[0] / kPage * kPage, end = ends[R - 1];
  const Index length = round_up(end - begin, C * kLanes), stride = length + 16;  // + 16 spreads rows over cache sets
  float* queries = scratch<float, Attention>(R * (dim + stride));
  float* scores = queries + R * dim;

  for (int r = 0; r < R; ++r) {
    for (Index d = 0; d < dim; d += kLanes) {
      store(queries + r * dim + d, load(a.q[tokens[r]] + columns[r] + d, a.head_dim - d) * a.scale);
    }
  }
  for (Index i = 0; i < length; i += C * kLanes) {
    const Element* b[C];
    UNROLL for (int c = 0; c < C; ++c) {
      // Vectors past the end repeat the last page, and are masked.
      const Index position = begin + i + c * kLanes;
      b[c] = keys + table[std::min(position, end - 1) / kPage] * page_stride + position % kPage;
    }
    Floats sums[R][C] = {};
    multiply_tile(sums, queries, dim, b, kPage, a.head_dim);
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int c = 0; c < C; ++c) store(scores + r * stride + i + c * kLanes, sums[r][c]);
    }
  }

  float totals[R];
  for (int r = 0; r < R; ++r) totals[r] = softmax_weights(scores + r * stride, length, begins[r] - begin, ends[r] - begin);

  for (Index d = 0; d < dim; d += C * kLanes) {
    Floats sums[R][C] = {};
    for (Index position = begin; position < end; position += kPage) {
      const Element* page = values + table[position / kPage] * page_stride;
      if (d == 0 && position + kPage < end) prefetch_page(values + table[position / kPage + 1] * page_stride, dim * kPage);
      const Element* b[C];
      UNROLL for (int c = 0; c < C; ++c) b[c] = page + std::min(d + c * kLanes, dim - kLanes);
      // Stops at `end`: later slots hold stale values, and zero times NaN is not zero.
      multiply_tile(sums, scores + position - begin, stride, b, dim, std::min<Index>(kPage, end - position));
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int c = 0; c < C; ++c) {
        const Index first = d + c * kLanes;
        if (first < a.head_dim) store(a.out[tokens[r]] + columns[r] + first, sums[r][c] / totals[r], a.head_dim - first);
      }
    }
  }
}

inline void attention(Pool& pool, const Attention& a, Index num_tokens) {
  std::vector<AttentionTask> tasks;
  for (Index seq = 0; a.seq_starts[seq] < num_tokens; ++seq) {
    const Index num_rows = (a.seq_starts[seq + 1] - a.seq_starts[seq]) * a.group();
    for (Index head = 0; head < a.num_kv_heads(); ++head) {
      for (Index row = 0; row < num_rows; row += kFloatRows) {
        tasks.push_back({seq, head, row, std::min<Index>(kFloatRows, num_rows - row)});
      }
    }
  }
  with_element(a.format, [&](auto element) {
    using Element = decltype(element);
    pool.for_rows(num_tokens, 4 * a.k.width, [&](Index token) { write_cache<Element>(a, token); });
    pool.run(tasks.size(), [&](Index i) {
      with_constant<kFloatRows>(tasks[i].num_rows, [&](auto rows) { attend<decltype(rows)::value, Element>(a, tasks[i]); });
    });
  });
}

}  // namespace NYBBLE_MODULE
