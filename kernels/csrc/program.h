// A recorded list of ops on fixed buffers, replayed in one call: the CPU's CUDA graph.
// Buffers are read when the program runs, and the caller keeps them alive.
#pragma once
#include <functional>

#include "attention.h"
#include "matmul_int8.h"
#include "rowwise.h"

namespace NYBBLE_MODULE {

class Program {
 public:
  void run(Pool& pool, Index num_tokens, Index num_logits) const {
    std::lock_guard lock(pool.submitting);
    for (const Op& op : ops_) {
      const Index num_rows = op.on_logit_rows ? num_logits : num_tokens;
      if (num_rows > 0) op.run(pool, num_rows);
    }
  }

  // `out` must have room for the padded N in each row.
  void linear(Rows x, const Panels& w, bool int8, Rows out) {
    if (!int8 || !w.takes_int8()) return record([=](Pool& pool, Index num_rows) { matmul_float(pool, x, num_rows, w, out); });
    // A buffer that nothing reads may have been handed out again, and then the order of the writes matters.
    auto overwrites = [&](const Target& earlier) { return earlier.y.data == out.data; };
    if (!siblings_ || siblings_->size() == kMaxTargets || x.data != shared_input_.data || x.width != shared_input_.width ||
        std::any_of(siblings_->begin(), siblings_->end(), overwrites)) {
      auto targets = std::make_shared<std::vector<Target>>();
      record([=](Pool& pool, Index num_rows) { matmul_int8(pool, x, num_rows, *targets); });
      siblings_ = targets, shared_input_ = x;
    }
    siblings_->push_back({w, out});
  }

  void attention(const Attention& a) {
    record([=](Pool& pool, Index num_rows) { NYBBLE_MODULE::attention(pool, a, num_rows); });
  }

  void embed(const int32_t* ids, const Panels& table, Index first_id, Rows out) {
    each_row(out, [=](Index row) {
      const Index id = ids[row] - first_id;
      if (id >= 0 && id < table.num_outputs) return dequantize_row(table, id, out[row]);
      std::fill_n(out[row], out.width, 0.0f);
    });
  }

  void prepare(Rows x, const int32_t* gather, const float* scale, Index hadamard, Rows out) {
    each_row(out, [=](Index row) { prepare_row(x[row], gather, scale, hadamard, out[row], out.width); });
  }

  void add(Rows x, Rows y, Rows out) {
    each_row(out, [=](Index row) { add_row(x[row], y[row], out[row], out.width); });
  }

  void scale(Rows x, float factor, Rows out) {
    each_row(out, [=](Index row) { scale_row(x[row], factor, out[row], out.width); });
  }

  void norm(Rows x, const float* weight, const float* bias, Index span, float eps, bool center, Rows out) {
    each_row(out, [=](Index row) {
      for (Index i = 0; i < out.width; i += span) norm_row(x[row] + i, weight, bias, eps, center, out[row] + i, span);
    });
  }

  void activate(Rows x, Activation kind, Rows times, Rows out) {
    each_row(out, [=](Index row) { activate_row(x[row], kind, times.data ? times[row] : nullptr, out[row], out.width); });
  }

  void rotary_angles(const int32_t* positions, const float* frequencies, float gain, Rows out) {
    each_row(out, [=](Index row) { angles_row(positions[row], frequencies, out.width / 2, gain, out[row]); });
  }

  void rotate(Rows x, Rows angles, Index head_dim, Rows out) {
    each_row(out, [=](Index row) {
      for (Index i = 0; i < out.width; i += head_dim) rotate_head(x[row] + i, angles[row], angles.width / 2, out[row] + i, head_dim);
    });
  }

  void logit_rows(Rows x, const int32_t* rows, Rows out) {
    on_logit_rows_ = true;
    each_row(out, [=](Index row) { std::copy_n(x[rows[row]], out.width, out[row]); });
  }

 private:
  struct Op {
    std::function<void(Pool&, Index)> run;
    bool on_logit_rows;
  };

  void record(std::function<void(Pool&, Index)> run) {
    ops_.push_back({std::move(run), on_logit_rows_});
    siblings_ = nullptr;
  }

  template <class Body>
  void each_row(Rows out, Body body) {
    record([=](Pool& pool, Index num_rows) { pool.for_rows(num_rows, out.width, body); });
  }

  std::vector<Op> ops_;
  bool on_logit_rows_ = false;
  std::shared_ptr<std::vector<Target>> siblings_;  // of the last op, if another matmul of shared_input_ can join it
  Rows shared_input_{};
};

}  // namespace NYBBLE_MODULE
