// A block-diagonal product in fp32: each head's columns of x times that head's own weight.
#pragma once
#include "matmul_float.h"

namespace NYBBLE_MODULE {

// The arguments of `Backend.head_linear`.
struct HeadLinear {
  Rows x;
  Panels stacked;  // head after head, each padded to whole columns of kTilePanels panels
  Index num_heads;
  Rows out;
};

// A task is one column of one head, for all tokens.
inline void head_linear(Pool& pool, const HeadLinear& op, Index num_tokens) {
  static constexpr Index kColumnWidth = kTilePanels * kLanes;
  const Index num_inputs = op.stacked.num_inputs, num_outputs = op.out.width / op.num_heads;
  const Index num_columns = ceil_div(num_outputs, kColumnWidth);  // of a head
  pool.run(op.num_heads * num_columns, [&](Index task) {
    const Index head = task / num_columns, first = task % num_columns * kColumnWidth;
    const Index width = std::min(kColumnWidth, num_outputs - first);
    const Panels weight = op.stacked.rows(task * kColumnWidth, width);
    const Rows x{op.x.data + head * num_inputs, op.x.stride, num_inputs};
    const Rows out{op.out.data + head * num_outputs + first, op.out.stride, width};
    if (width == kColumnWidth) return float_column(x, num_tokens, weight, 0, out);

    // Tiles write whole columns, which would spill into the next head's outputs.
    const Rows staged{scratch<float, HeadLinear>(num_tokens * kColumnWidth), kColumnWidth, width};
    float_column(x, num_tokens, weight, 0, staged);
    for (Index token = 0; token < num_tokens; ++token) std::copy_n(staged[token], width, out[token]);
  });
}

}  // namespace NYBBLE_MODULE
