// Latent attention in its absorbed form: all heads attend to one cached latent and one rotary key for each position,
// and the latent is the value too. Expanding latents to keys would be cheaper for a prompt, but would give other bits.
//
// Pages of both are [kPage][padded width], as attention.h has its values. That file also cuts the work into tiles and
// parts, mixes the values and merges the parts. Only the scores are made differently. Many heads share each key, so
// here a vector's lanes are query rows, and the cache needs no transposed copy of the latents.
#pragma once
#include "attention.h"

namespace NYBBLE_MODULE {

// The arguments of `Backend.latent_attention`, as two attentions of one KV head. Each has its part of the queries in
// `q`, its new vectors in `v` and its pages in `values`.
struct LatentAttention {
  Attention latent, rotary;

  // The floats of a query or key: the latent's and then the rotary ones, each padded.
  Index joint_dim() const { return latent.padded_dim() + rotary.padded_dim(); }
};

// A tile of scores is kScoredKeys positions by up to kQueryVectors vectors of query rows.
constexpr int kScoredKeys = 4, kQueryVectors = 3;
constexpr int kLatentRows = kQueryVectors * kLanes;

// The page that holds a position of a sequence.
template <class Element>
INLINE const Element* page_of(const Attention& a, Index seq, Index position) {
  const Index block = a.block_tables[seq * a.table_stride + position / kPage];
  return static_cast<const Element*>(a.values) + block * a.page_size();
}

// Writes a token's latent, or its rotary key, to its slot.
template <class Element>
void write_latent(const Attention& a, Index token) {
  const Index dim = a.padded_dim(), offset = a.slots[token] % kPage;
  Element* page = static_cast<Element*>(a.values) + a.slots[token] / kPage * a.page_size();
  [[maybe_unused]] const float scale = write_vector(a.v[token], a.head_dim, dim, page + offset * dim, 1);
  if constexpr (std::is_same_v<Element, int8_t>) reinterpret_cast<float*>(page + dim * kPage)[offset] = scale;
}

// Reads one position's latent, or its rotary key, as floats. It prefetches the one at `later`.
template <class Element>
INLINE void read_latent(const Attention& a, Index seq, Index position, Index later, float* out) {
  const Index dim = a.padded_dim();
  const Element* page = page_of<Element>(a, seq, position);
  const Element* vector = page + position % kPage * dim;
  const Element* next = page_of<Element>(a, seq, later) + later % kPage * dim;
  for (Index d = 0; d < dim; d += 64 / sizeof(Element)) __builtin_prefetch(next + d);
  for (Index d = 0; d < dim; d += kLanes) {
    Floats x = load(vector + d);
    if constexpr (std::is_same_v<Element, int8_t>) {
      x *= reinterpret_cast<const float*>(page + dim * kPage)[position % kPage];
    }
    store(out + d, x);
  }
}

// Writes the tile's part of the queries, scaled, as [padded width][kLatentRows]. Padding is zero.
inline void transpose_queries(const Attention& a, const AttentionTile& tile, float* out) {
  std::fill_n(out, a.padded_dim() * kLatentRows, 0.0f);
  for (int r = 0; r < tile.num_rows; ++r) {
    const QueryRow row = query_row(a, tile, r);
    const float* query = a.q[row.token] + row.column;
    for (Index d = 0; d < a.head_dim; ++d) out[d * kLatentRows + r] = query[d] * a.scale;
  }
}

// Writes the dot products of C vectors of query rows with kScoredKeys keys, in rows kScoreStride apart.
template <int C>
void score_latents(const float* queries, Rows keys, float* scores) {
  const float* columns[C];
  UNROLL for (int c = 0; c < C; ++c) columns[c] = queries + c * kLanes;
  Floats sums[kScoredKeys][C] = {};
  multiply_tile<false>(sums, keys.data, keys.stride, columns, kLatentRows, keys.width, columns);

  float by_key[kScoredKeys][C * kLanes];
  UNROLL for (int i = 0; i < kScoredKeys * C; ++i) store(by_key[i / C] + i % C * kLanes, sums[i / C][i % C]);
  for (int r = 0; r < C * kLanes; ++r) {
    UNROLL for (int key = 0; key < kScoredKeys; ++key) scores[r * kScoreStride + key] = by_key[key][r];
  }
}

// As `attend` of attention.h.
template <class Element>
void attend_latents(const LatentAttention& op, const AttentionTile& tile, Index first, Index last, float* results) {
  const Attention& a = op.latent;
  const Index dim = a.padded_dim(), joint_dim = op.joint_dim(), size = a.result_size();
  float* queries = scratch<float, LatentAttention>(kLatentRows * (joint_dim + kScoreStride) + kScoredKeys * joint_dim);
  const Rows keys{queries + kLatentRows * joint_dim, joint_dim, joint_dim};
  float* scores = keys[kScoredKeys];
  transpose_queries(a, tile, queries);
  transpose_queries(op.rotary, tile, queries + dim * kLatentRows);

  const int32_t* table = a.block_tables + tile.seq * a.table_stride;
  const Index tile_end = query_row(a, tile, tile.num_rows - 1).end;
  for (Index part = first; part < last; ++part) {
    const Index begin = part * kPart, end = std::min(begin + kPart, tile_end);
    for (Index position = begin; position < end; position += kScoredKeys) {
      for (Index i = 0; i < kScoredKeys; ++i) {
        const Index own = std::min(position + i, end - 1);  // those past the end are masked
        const Index later = std::min(own + kScoredKeys, tile_end - 1);
        read_latent<Element>(a, tile.seq, own, later, keys[i]);
        read_latent<Element>(op.rotary, tile.seq, own, later, keys[i] + dim);
      }
      with_constant<kQueryVectors>(ceil_div(tile.num_rows, kLanes), [&](auto count) {
        score_latents<decltype(count)::value>(queries, keys, scores + position - begin);
      });
    }

    const Element* pages = static_cast<const Element*>(a.values);
    const Element* first_page = page_of<Element>(a, tile.seq, begin);  // which the next rows start on
    const Pages values(pages, a.page_size(), table + begin / kPage, end - begin, dim, first_page);
    const Index length = round_up(end - begin, kLanes);
    float* result = results + part * tile.num_rows * size;
    for (int r = 0; r < tile.num_rows; ++r) {
      float* weights = scores + r * kScoreStride;
      softmax_weights(weights, length, 0, query_row(a, tile, r).end - begin, result + r * size + dim);
      if constexpr (std::is_same_v<Element, int8_t>) {
        for (Index i = 0; i < length; i += kLanes) store(weights + i, load(weights + i) * values.scales(i));
      }
      std::fill_n(result + r * size, dim, 0.0f);
    }
    for (Index r = 0; r < tile.num_rows; r += kFloatRows) {
      with_constant<kFloatRows>(std::min<Index>(kFloatRows, tile.num_rows - r), [&](auto height) {
        mix_values<decltype(height)::value, Element>(scores + r * kScoreStride, values, result + r * size, size);
      });
    }
  }
}

template <class Element>
void latent_attention_on(Pool& pool, const LatentAttention& op, Index num_tokens) {
  pool.for_rows(num_tokens, op.joint_dim(), [&](Index token) {
    write_latent<Element>(op.latent, token);
    write_latent<Element>(op.rotary, token);
  });
  auto attend_to = [&op](const AttentionTile& tile, Index first, Index last, float* results) {
    attend_latents<Element>(op, tile, first, last, results);
  };
  attend_in_tiles(pool, op.latent, num_tokens, kLatentRows, attend_to);
}

// Writes the new latents and rotary keys to the cache, and then attends over it.
inline void latent_attention(Pool& pool, const LatentAttention& op, Index num_tokens) {
  const Format format = op.latent.format;
  if (format == Format::int8) return latent_attention_on<int8_t>(pool, op, num_tokens);
  with_element(format, [&](auto element) { latent_attention_on<decltype(element)>(pool, op, num_tokens); });
}

}  // namespace NYBBLE_MODULE
