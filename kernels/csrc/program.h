// A list of kernels on fixed buffers, replayed in one call: the CPU's counterpart of a CUDA graph.
// Buffers are read when the program runs, and the caller keeps them alive.
#pragma once
#include <functional>

#include "attention.h"
#include "experts.h"
#include "matmul_int8.h"
#include "row_ops.h"

namespace NYBBLE_MODULE {

// Work that can be done beside a matmul, as a function of the number of rows. By default there is none.
struct SideWork {
  std::function<SideTasks(Index num_rows)> tasks = [](Index) { return SideTasks{}; };
};

// Each method but `run` appends one kernel. The result of a matmul must have room for the padded N in each row.
class Program {
 public:
  // Runs the kernels in order: on `num_tokens` rows, and from `logit_rows` on, on `num_logits` rows.
  void run(Pool& pool, Index num_tokens, Index num_logits) const {
    std::lock_guard lock(pool.submitting);
    for (const Kernel& kernel : kernels_) {
      const Index num_rows = kernel.on_logit_rows ? num_logits : num_tokens;
      if (num_rows > 0) kernel.run(pool, num_rows);
    }
  }

  // Any kernel, as a function of the pool and the number of rows.
  void append(std::function<void(Pool&, Index)> run) { kernels_.push_back({std::move(run), on_logit_rows_}); }

  // Takes each row through all of `ops`.
  void row_ops(const std::vector<RowOp>& ops) {
    Index width = 0;
    for (const RowOp& op : ops) width += op.width;
    append([=](Pool& pool, Index num_rows) {
      pool.for_rows(num_rows, width, [&ops](Index row) {
        for (const RowOp& op : ops) op.compute(row);
      });
    });
  }

  void float_linear(Rows x, const Panels& w, Rows out, const SideWork& side = {}) {
    append([=](Pool& pool, Index num_rows) { matmul_float(pool, x, num_rows, w, out, side.tasks(num_rows)); });
  }

  // Multiplies x, rounded to 8 bits, by each of up to kMaxTargets weights.
  void int8_linears(Rows x, const std::vector<MatmulTarget>& targets, const SideWork& side = {}) {
    append([=](Pool& pool, Index num_rows) { matmul_int8(pool, x, num_rows, targets, side.tasks(num_rows)); });
  }

  // Side work that has no matmul to join.
  void side_work(const SideWork& side) {
    append([=](Pool& pool, Index num_rows) {
      const SideTasks tasks = side.tasks(num_rows);
      pool.run(tasks.count, tasks.run);
    });
  }

  // Grouped products that have the same input, routes and shape.
  void expert_linears(const std::vector<ExpertLinear>& ops) {
    append([=](Pool& pool, Index num_rows) { NYBBLE_MODULE::expert_linears(pool, ops, num_rows); });
  }

  void attention(const Attention& a) {
    append([=](Pool& pool, Index num_rows) { NYBBLE_MODULE::attention(pool, a, num_rows); });
  }

  // Gathers the rows whose logits are wanted. It reads other rows than it writes, so it joins no other row op.
  void logit_rows(Rows x, const int32_t* rows, Rows out) {
    on_logit_rows_ = true;
    row_ops({{out.width, [=](Index row) { std::copy_n(x[rows[row]], out.width, out[row]); }}});
  }

 private:
  struct Kernel {
    std::function<void(Pool&, Index num_rows)> run;
    bool on_logit_rows;
  };

  std::vector<Kernel> kernels_;
  bool on_logit_rows_ = false;
};

}  // namespace NYBBLE_MODULE
