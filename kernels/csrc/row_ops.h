// The row-wise ops, bound to their buffers. backend.py says what each computes.
//
// Row r of such an op's result depends on row r of its inputs alone. So any run of them can be fused: a thread
// takes one row through all of them while it is in the cache.
#pragma once
#include <functional>
#include <optional>

#include "dequantize.h"
#include "routing.h"
#include "rowwise.h"

namespace NYBBLE_MODULE {

// An op that computes its result one row at a time.
struct RowOp {
  Index width;  // a measure of the work in a row: mostly the floats that it writes
  std::function<void(Index row)> compute;
};

inline RowOp embed_op(const int32_t* ids, const Panels& table, Index first_id, Rows out) {
  auto compute = [=](Index row) {
    const Index id = ids[row] - first_id;
    if (id >= 0 && id < table.num_outputs) {
      dequantize_row(table, id, out[row]);
    } else {
      std::fill_n(out[row], out.width, 0.0f);
    }
  };
  return {out.width, compute};
}

inline RowOp prepare_op(Rows x, const int32_t* gather, const float* scale, Index hadamard, Rows out) {
  return {out.width, [=](Index row) { prepare_row(x[row], gather, scale, hadamard, out[row], out.width); }};
}

inline RowOp add_op(Rows x, Rows y, Rows out) {
  return {out.width, [=](Index row) { add_row(x[row], y[row], out[row], out.width); }};
}

inline RowOp multiply_op(Rows x, Rows y, Rows out) {
  return {out.width, [=](Index row) { multiply_row(x[row], y[row], out[row], out.width); }};
}

inline RowOp scale_op(Rows x, float factor, Rows out) {
  return {out.width, [=](Index row) { scale_row(x[row], factor, out[row], out.width); }};
}

inline RowOp scale_by_position_op(Rows x, const int32_t* positions, float beta, Index period, Rows out) {
  auto compute = [=](Index row) {
    const float factor = 1 + beta * std::log1p(float(positions[row] / period));
    scale_row(x[row], factor, out[row], out.width);
  };
  return {out.width, compute};
}

inline RowOp clamp_op(Rows x, float limit, Rows out) {
  return {out.width, [=](Index row) { clamp_row(x[row], limit, out[row], out.width); }};
}

inline RowOp soft_cap_op(Rows x, float cap, Rows out) {
  return {out.width, [=](Index row) { soft_cap_row(x[row], cap, out[row], out.width); }};
}

inline RowOp concat_op(Rows x, Rows y, Rows out) {
  auto compute = [=](Index row) {
    std::copy_n(x[row], x.width, out[row]);
    std::copy_n(y[row], y.width, out[row] + x.width);
  };
  return {out.width, compute};
}

inline RowOp route_op(Rows logits, const Routing& rule, Rows out) {
  return {logits.width * rule.top_k, [=](Index row) { route_row(logits[row], logits.width, rule, out[row]); }};
}

inline RowOp combine_op(Rows y, Rows routes, Rows out) {
  const Index top_k = routes.width / 2;
  return {y.width, [=](Index row) { combine_row(y[row], routes[row] + top_k, top_k, out[row], out.width); }};
}

// Normalizes each run of `span` columns by itself: a whole row, or each head.
inline RowOp norm_op(Rows x, const float* weight, const float* bias, Index span, float eps, bool center, Rows out) {
  auto compute = [=](Index row) {
    for (Index i = 0; i < out.width; i += span) norm_row(x[row] + i, weight, bias, eps, center, out[row] + i, span);
  };
  return {out.width, compute};
}

inline RowOp mean_square_op(Rows x, Index full_width, Rows out) {
  return {x.width, [=](Index row) { *out[row] = sum_of_squares(x[row], 0, x.width) / full_width; }};
}

inline RowOp split_norm_op(Rows x, Rows mean_square, const float* weight, float eps, Rows out) {
  return {out.width, [=](Index row) { normalize_row(x[row], 0, *mean_square[row], weight, eps, out[row], out.width); }};
}

inline RowOp clamped_swiglu_op(Rows gates, Rows ups, float alpha, float limit, Rows out) {
  return {out.width, [=](Index row) { clamped_swiglu_row(gates[row], ups[row], alpha, limit, out[row], out.width); }};
}

inline RowOp activate_op(Rows x, Activation kind, std::optional<Rows> times, Rows out) {
  auto compute = [=](Index row) {
    const float* factors = times ? (*times)[row] : nullptr;
    activate_row(x[row], kind, factors, out[row], out.width);
  };
  return {out.width, compute};
}

inline RowOp rotary_angles_op(const int32_t* positions, const float* frequencies, float gain, Rows out) {
  return {out.width, [=](Index row) { angles_row(positions[row], frequencies, out.width / 2, gain, out[row]); }};
}

inline RowOp rotate_op(Rows x, Rows angles, Index head_dim, Rows out) {
  auto compute = [=](Index row) {
    for (Index i = 0; i < out.width; i += head_dim) {
      rotate_head(x[row] + i, angles[row], angles.width / 2, out[row] + i, head_dim);
    }
  };
  return {out.width, compute};
}

}  // namespace NYBBLE_MODULE
