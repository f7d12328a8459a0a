// The gated delta rule (Yang et al., 2024), one token after another. For each value head's matrix S:
//
//   correction = beta * (v - decay * S^T k)
//   out        = decay * S^T q + (k . q) * correction
//   S          = decay * S + k correction^T
//
// The chunked form, which turns this into matmuls, would round differently wherever a prompt is cut. This one gives a
// token the same bits in any step, and costs a few percent of what the layer's projections do.
//
// Columns of S do not depend on each other. So S is stored as strips of columns, each [key_dim][strip width], and a
// strip stays in L1 while tokens pass by. A slot holds
//
//   [head][strip][key_dim][strip width]     the matrices
//   [head][draft][k | correction | decay]   the log of drafts, from which the last line above can be repeated
//
// A task is one value head of one sequence.
#pragma once
#include "pool.h"
#include "rowwise.h"
#include "state_table.h"

namespace NYBBLE_MODULE {

// The arguments of `Backend.delta_rule`.
struct DeltaRule {
  Rows q, k, v, a, b, out;
  const float *decay_rates, *dt_bias;
  Index key_dim;
  Rows slots;
  Index max_drafts;
  StateTable table;

  Index num_heads() const { return a.width; }
  Index value_dim() const { return v.width / num_heads(); }
  Index matrix_size() const { return key_dim * value_dim(); }
  float* matrix(Index slot, Index head) const { return slots[slot] + head * matrix_size(); }

  // A row for each draft.
  Rows log(Index slot, Index head) const {
    const Index width = key_dim + value_dim() + 1;
    return {matrix(slot, num_heads()) + head * max_drafts * width, width, width};
  }
};

// C vectors of columns of S. Only a strip of one vector may be narrower than that.
template <int C>
struct Strip {
  Index first_column, num_rows, last_width;

  Index width() const { return C == 1 ? last_width : C * kLanes; }
  Index offset() const { return first_column * num_rows; }

  // Vector c of a row of the strip.
  INLINE Floats get(const float* row, int c) const { return load(row + c * kLanes, C == 1 ? last_width : kLanes); }
  INLINE void set(float* row, int c, Floats x) const { store(row + c * kLanes, x, C == 1 ? last_width : kLanes); }

  // Prefetches a row of one half of the next strip. A token passes twice over a strip, so memory is never idle.
  INLINE void prefetch_next(const float* matrix, Index half, Index row) const {
    const float* first = matrix + offset() + ((2 + half) * num_rows + row) * width() / 2;
    UNROLL for (int i = 0; i < C * kLanes / 2; i += 16) __builtin_prefetch(first + i);
  }
};

// Calls body(strip) for each strip of a head's matrix.
template <class Body>
INLINE void for_each_strip(Index key_dim, Index value_dim, const Body& body) {
  constexpr int kVectors = 4;  // with two sums for each, enough are in flight to hide their latency
  constexpr Index kWidth = kVectors * kLanes;
  Index column = 0;
  for (; column + kWidth <= value_dim; column += kWidth) body(Strip<kVectors>{column, key_dim, 0});
  for (; column < value_dim; column += kLanes) {
    body(Strip<1>{column, key_dim, std::min<Index>(kLanes, value_dim - column)});
  }
}

// to = decay * from + k correction^T, on one strip of the matrices. They may be the same.
template <bool Prefetches, int C>
INLINE void update_strip(Strip<C> strip, const float* from, float decay, const float* k, const Floats (&correction)[C],
                         float* to) {
  for (Index i = 0, at = strip.offset(); i < strip.num_rows; ++i, at += strip.width()) {
    if constexpr (Prefetches) strip.prefetch_next(from, 1, i);
    const Floats key = splat(k[i]);
    UNROLL for (int c = 0; c < C; ++c) strip.set(to + at, c, fused(key, correction[c], strip.get(from + at, c) * decay));
  }
}

// What one token does to one head.
struct DeltaStep {
  const float *q, *k;  // normalized
  const float* v;
  float decay, beta, overlap;  // the last is k . q
  const float* from;           // the matrix before the token
  float* to;                   // and after it
  float* out;
  float* logged_correction;  // null unless the token is a draft
};

// Applies a token to one strip. With `Prefetches`, the matrix is expected to come from memory.
template <bool Prefetches, int C>
void advance_strip(Strip<C> strip, const DeltaStep& step) {
  Floats by_key[C] = {}, by_query[C] = {};
  const float* row = step.from + strip.offset();
  for (Index i = 0; i < strip.num_rows; ++i, row += strip.width()) {
    if constexpr (Prefetches) strip.prefetch_next(step.from, 0, i);
    const Floats key = splat(step.k[i]), query = splat(step.q[i]);
    UNROLL for (int c = 0; c < C; ++c) {
      const Floats entries = strip.get(row, c);
      by_key[c] = fused(key, entries, by_key[c]);
      by_query[c] = fused(query, entries, by_query[c]);
    }
  }
  const Index column = strip.first_column;
  Floats correction[C];
  UNROLL for (int c = 0; c < C; ++c) {
    correction[c] = step.beta * (strip.get(step.v + column, c) - step.decay * by_key[c]);
    strip.set(step.out + column, c, fused(splat(step.overlap), correction[c], step.decay * by_query[c]));
    if (step.logged_correction) strip.set(step.logged_correction + column, c, correction[c]);
  }
  update_strip<Prefetches>(strip, step.from, step.decay, step.k, correction, step.to);
}

// Repeats on one strip the update of a draft, from its row of the log.
template <int C>
void accept_on_strip(Strip<C> strip, const float* logged, float decay, const float* from, float* to) {
  Floats correction[C];
  UNROLL for (int c = 0; c < C; ++c) correction[c] = strip.get(logged + strip.num_rows + strip.first_column, c);
  update_strip<true>(strip, from, decay, logged, correction, to);
}

// x scaled to `length`.
inline void scale_to_length(const float* x, float length, float* out, Index width) {
  constexpr float kEpsilon = 1e-6f;  // UNIT_LENGTH_EPS in backend.py
  scale_row(x, length / std::sqrt(sum_of_squares(x, 0, width) + kEpsilon), out, width);
}

inline float dot_product(const float* x, const float* y, Index width) {
  Floats sum{};
  for (Index i = 0; i < width; i += kLanes) sum = fused(load(x + i, width - i), load(y + i, width - i), sum);
  return lane_sum(sum);
}

// exp(-rate * softplus(x)). One under 1e-20 is zero, so that no product with it is subnormal, which is slow.
inline float decay_factor(float rate, float x) {
  const float softplus = x > 20 ? x : std::log1p(std::exp(x));
  const float decay = std::exp(-rate * softplus);
  return decay < 1e-20f ? 0 : decay;
}

// One value head of one sequence, on its way through the step's tokens.
class DeltaHead {
 public:
  DeltaHead(const DeltaRule& op, const StateEntry& seq, Index head)
      : op_(op), seq_(seq), head_(head), key_dim_(op.key_dim), value_dim_(op.value_dim()) {
    key_column_ = head / (op.num_heads() * key_dim_ / op.k.width) * key_dim_;
    stored_ = op.matrix(seq.slot, head);
    drafted_ = scratch<float, DeltaHead>(op.matrix_size() + 2 * kRunTokens * key_dim_);
    normalized_ = drafted_ + op.matrix_size();
  }

  void run() {
    start();
    for (Index first = seq_.begin; first < seq_.end; first += kRunTokens) {
      const Index count = std::min(kRunTokens, seq_.end - first);
      DeltaStep steps[kRunTokens];
      for (Index i = 0; i < count; ++i) steps[i] = next_step(first + i, normalized_ + 2 * i * key_dim_);
      for_each_strip(key_dim_, value_dim_, [&](auto strip) {
        advance_strip<true>(strip, steps[0]);
        for (Index i = 1; i < count; ++i) advance_strip<false>(strip, steps[i]);
      });
    }
  }

 private:
  static constexpr Index kRunTokens = 16;  // that pass by a strip at a time

  // Finds the matrix before the first token.
  void start() {
    if (seq_.source == kNoSlot) {
      std::fill_n(stored_, op_.matrix_size(), 0.0f);
      current_ = stored_;
      return;
    }
    const float* source = op_.matrix(seq_.source, head_);
    const Rows log = op_.log(seq_.source, head_);
    for_each_strip(key_dim_, value_dim_, [&](auto strip) {
      for (Index draft = 0; draft < seq_.num_accepted; ++draft) {
        accept_on_strip(strip, log[draft], log[draft][log.width - 1], draft == 0 ? source : stored_, stored_);
      }
    });
    current_ = seq_.num_accepted > 0 ? stored_ : source;
  }

  // Prepares the next token, with room for its normalized query and key at `q`. It reads the matrix wherever
  // that lies and writes it where it belongs, so neither a snapshot nor a draft takes a copy.
  DeltaStep next_step(Index token, float* q) {
    float* k = q + key_dim_;
    scale_to_length(op_.q[token] + key_column_, 1 / std::sqrt(float(key_dim_)), q, key_dim_);
    scale_to_length(op_.k[token] + key_column_, 1, k, key_dim_);
    const bool is_draft = token >= seq_.first_draft;

    DeltaStep step{};
    step.q = q;
    step.k = k;
    step.v = op_.v[token] + head_ * value_dim_;
    step.decay = decay_factor(op_.decay_rates[head_], op_.a[token][head_] + op_.dt_bias[head_]);
    step.beta = 1 / (1 + std::exp(-op_.b[token][head_]));
    step.overlap = dot_product(k, q, key_dim_);
    step.from = current_;
    step.to = is_draft ? drafted_ : stored_;
    step.out = op_.out[token] + head_ * value_dim_;
    if (is_draft) {
      float* logged = op_.log(seq_.slot, head_)[token - seq_.first_draft];
      std::copy_n(k, key_dim_, logged);
      step.logged_correction = logged + key_dim_;
      logged[key_dim_ + value_dim_] = step.decay;
    }
    current_ = step.to;
    return step;
  }

  const DeltaRule& op_;
  const StateEntry seq_;
  const Index head_, key_dim_, value_dim_;
  Index key_column_;                // of its key head, in q and k
  float *stored_, *drafted_;        // the matrix in the sequence's slot, and the one that drafts change
  float* normalized_;               // the queries and keys of a run of tokens
  const float* current_ = nullptr;  // the matrix after the last token that was prepared
};

inline void delta_rule(Pool& pool, const DeltaRule& op, Index num_tokens) {
  // Heads are outermost, so that each thread starts with an equal share of a long prompt beside decoding sequences.
  const Index num_seqs = op.table.size(num_tokens);
  pool.run(op.num_heads() * num_seqs,
           [&op, num_seqs](Index task) { DeltaHead(op, op.table[task % num_seqs], task / num_seqs).run(); });
}

}  // namespace NYBBLE_MODULE
