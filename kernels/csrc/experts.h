// The grouped product of a mixture of experts: each token times the weights of the k experts that it chose.
//
// A choice is one token's use of one expert: token t's choice j is number t * k + j. The choices are sorted by expert,
// which gives each a slot, and the slots of one expert are the batch of an ordinary matmul:
//
//   routes   token 0: 5 2   token 1: 2 7   token 2: 5 2
//   slots    expert 2: choices 1 2 5 | expert 5: choices 0 4 | expert 7: choice 3
//
// The tasks of all these matmuls are one job. So only chosen experts are read, once each, and threads share the work
// evenly, however it falls on the experts. A choice gets the bits that `linear` would give it with that expert alone.
#pragma once
#include <stdexcept>

#include "matmul_float.h"
#include "matmul_int8.h"

namespace NYBBLE_MODULE {

// The arguments of `Backend.expert_linear`.
struct ExpertLinear {
  Rows x;          // K columns that all of a token's choices read, or K for each
  Panels stacked;  // expert after expert, each padded to whole columns of kTilePanels panels
  Index num_experts;
  bool rounds_inputs;
  Rows routes, out;

  Index top_k() const { return routes.width / 2; }
  Index num_outputs() const { return out.width / top_k(); }
  Index padded_outputs() const { return stacked.num_outputs / num_experts; }
  Panels weight(Index expert) const { return stacked.rows(expert * padded_outputs(), num_outputs()); }
  float* output(Index choice) const { return out[choice / top_k()] + choice % top_k() * num_outputs(); }

  // The runs of K columns in x are numbered token by token.
  Index inputs_per_token() const { return x.width / stacked.num_inputs; }
  Index input_of(Index choice) const { return inputs_per_token() == 1 ? choice / top_k() : choice; }
  const float* input(Index number) const {
    return x[number / inputs_per_token()] + number % inputs_per_token() * stacked.num_inputs;
  }
};

// The slots of one chosen expert.
struct ExpertBatch {
  Index expert, first_slot, size;
};

// A step's choices, sorted by expert, in the scratch memory of the thread that sorted them.
struct SortedChoices {
  Index* choices;  // by slot
  Index num_slots;
  ExpertBatch* batches;
  Index num_batches;
};

// A counting sort, which keeps each expert's choices in rising order.
inline SortedChoices sort_choices(const ExpertLinear& op, Index num_tokens) {
  const Index top_k = op.top_k(), num_slots = num_tokens * top_k;
  Index* choices = scratch<Index, SortedChoices>(num_slots + op.num_experts);
  SortedChoices sorted{choices, num_slots, scratch<ExpertBatch, SortedChoices>(op.num_experts), 0};

  Index* next_slots = choices + num_slots;  // of each expert; at first, the number of its choices
  std::fill_n(next_slots, op.num_experts, 0);
  for (Index token = 0; token < num_tokens; ++token) {
    for (Index j = 0; j < top_k; ++j) {
      const float expert = op.routes[token][j];
      if (!(expert >= 0 && expert < op.num_experts)) throw std::out_of_range("a route names no expert of this layer");
      ++next_slots[Index(expert)];
    }
  }
  for (Index expert = 0, slot = 0; expert < op.num_experts; ++expert) {
    const Index size = std::exchange(next_slots[expert], slot);
    if (size > 0) sorted.batches[sorted.num_batches++] = {expert, slot, size};
    slot += size;
  }
  for (Index token = 0; token < num_tokens; ++token) {
    for (Index j = 0; j < top_k; ++j) choices[next_slots[Index(op.routes[token][j])]++] = token * top_k + j;
  }
  return sorted;
}

// Scratch memory for results by slot, with room for the padding that tiles write.
inline Rows staging_rows(const ExpertLinear& op, Index num_slots) {
  const Index stride = op.padded_outputs() + 16;  // the extra cache line keeps the rows out of one cache set
  return {scratch<float, ExpertLinear>(num_slots * stride), stride, op.num_outputs()};
}

// Copies results from their slots to their places in the output.
inline void scatter(Pool& pool, const ExpertLinear& op, const SortedChoices& sorted, Rows staged) {
  pool.for_rows(sorted.num_slots, staged.width,
                [&](Index slot) { std::copy_n(staged[slot], staged.width, op.output(sorted.choices[slot])); });
}

// The products in fp32, for dense experts and for packed ones whose inputs are not to be rounded.
inline void float_experts(Pool& pool, const ExpertLinear& op, const SortedChoices& sorted) {
  const Index width = op.stacked.num_inputs, stride = width + 16;
  const Rows gathered{scratch<float, SortedChoices>(sorted.num_slots * stride), stride, width};
  pool.for_rows(sorted.num_slots, width,
                [&](Index slot) { std::copy_n(op.input(op.input_of(sorted.choices[slot])), width, gathered[slot]); });

  const Rows staged = staging_rows(op, sorted.num_slots);
  const Index num_columns = op.padded_outputs() / (kTilePanels * kLanes);
  pool.run(sorted.num_batches * num_columns, [&](Index task) {
    const ExpertBatch& batch = sorted.batches[task / num_columns];
    const Rows x = gathered.from(batch.first_slot), y = staged.from(batch.first_slot);
    float_column(x, batch.size, op.weight(batch.expert), task % num_columns, y);
  });
  scatter(pool, op, sorted, staged);
}

// A step's inputs rounded to 8 bits, each once, and laid out for each expert's matmul.
class ExpertInputs {
 public:
  ExpertInputs(Pool& pool, const ExpertLinear& op, const SortedChoices& sorted) : op_(op), sorted_(sorted) {
    const InputRounding rounding(op.stacked);
    const Index num_inputs = sorted.num_slots / op.top_k() * op.inputs_per_token();
    num_blocks_ = rounding.num_blocks();
    by_input_ = scratch<RoundedBlock, RoundedBlock>((num_inputs + sorted.num_slots) * num_blocks_);
    by_slot_ = by_input_ + num_inputs * num_blocks_;
    pool.for_rows(num_inputs, op.stacked.num_inputs,
                  [&](Index number) { rounding.round(op.input(number), by_input_ + number * num_blocks_, 1); });
    if (sorted.num_batches == sorted.num_slots) return;  // every batch is of one token
    const Index batch_floats = sorted.num_slots / sorted.num_batches * num_blocks_ * sizeof(RoundedBlock) / 4;
    pool.for_rows(sorted.num_batches, batch_floats, [this](Index i) { gather(sorted_.batches[i]); });
  }

  // What `Int8Matmul` reads for a batch. One token's blocks are a tile as they lie.
  const RoundedBlock* of(const ExpertBatch& batch) const {
    return batch.size == 1 ? blocks_of(batch.first_slot) : by_slot_ + batch.first_slot * num_blocks_;
  }

 private:
  const RoundedBlock* blocks_of(Index slot) const {
    return by_input_ + op_.input_of(sorted_.choices[slot]) * num_blocks_;
  }

  // Interleaves the blocks of each tile of a batch's tokens.
  void gather(const ExpertBatch& batch) const {
    if (batch.size == 1) return;
    const Index end = batch.first_slot + batch.size;
    for (Index first = batch.first_slot; first < end; first += kIntTokens) {
      const Index height = std::min<Index>(kIntTokens, end - first);
      RoundedBlock* tile = by_slot_ + first * num_blocks_;
      for (Index t = 0; t < height; ++t) {
        const RoundedBlock* blocks = blocks_of(first + t);
        for (Index block = 0; block < num_blocks_; ++block) tile[block * height + t] = blocks[block];
      }
    }
  }

  const ExpertLinear& op_;
  const SortedChoices& sorted_;
  Index num_blocks_;  // of one input
  RoundedBlock *by_input_, *by_slot_;
};

// The products of `num_ops` projections whose inputs are rounded alike. Tiles write straight to the output, unless
// their padding would spill into the next choice's columns.
inline void int8_experts(Pool& pool, const ExpertLinear* ops, Index num_ops, const SortedChoices& sorted) {
  const ExpertInputs inputs(pool, *ops, sorted);
  const Index num_slots = sorted.num_slots, num_matmuls = num_ops * sorted.num_batches;
  const bool is_staged = ops->num_outputs() < ops->padded_outputs();
  const Rows staged = staging_rows(*ops, is_staged ? num_ops * num_slots : 0);
  float** outputs = scratch<float*, ExpertLinear>(num_ops * num_slots);
  for (Index i = 0; i < num_ops * num_slots; ++i) {
    outputs[i] = is_staged ? staged[i] : ops[i / num_slots].output(sorted.choices[i % num_slots]);
  }

  Int8Matmul* matmuls = scratch<Int8Matmul, ExpertLinear>(num_matmuls);
  Index* first_tasks = scratch<Index, ExpertLinear>(num_matmuls);
  Index num_tasks = 0;
  for (Index i = 0; i < num_matmuls; ++i) {
    const ExpertBatch& batch = sorted.batches[i / num_ops];
    const OutputRows y{{}, outputs + i % num_ops * num_slots + batch.first_slot};
    const Index least_tasks = ceil_div(kTasksPerThread * pool.num_threads() * batch.size, num_ops * num_slots);
    matmuls[i] = Int8Matmul(ops[i % num_ops].weight(batch.expert), batch.size, inputs.of(batch), y, least_tasks);
    first_tasks[i] = num_tasks;
    num_tasks += matmuls[i].num_tasks();
  }
  pool.run(num_tasks, [matmuls, first_tasks, num_matmuls](Index task) {
    const Index i = std::upper_bound(first_tasks, first_tasks + num_matmuls, task) - first_tasks - 1;
    matmuls[i].run(task - first_tasks[i]);
  });
  if (!is_staged) return;
  for (Index i = 0; i < num_ops; ++i) scatter(pool, ops[i], sorted, staged.from(i * num_slots));
}

// Runs projections that have the same input, routes and shape, such as gate and up.
inline void expert_linears(Pool& pool, const std::vector<ExpertLinear>& ops, Index num_tokens) {
  const SortedChoices sorted = sort_choices(ops[0], num_tokens);
  const bool are_rounded_alike = std::all_of(ops.begin(), ops.end(), [&](const ExpertLinear& op) {
    return op.rounds_inputs && InputRounding(op.stacked) == InputRounding(ops[0].stacked);
  });
  if (are_rounded_alike) return int8_experts(pool, ops.data(), ops.size(), sorted);
  for (const ExpertLinear& op : ops) {
    if (op.rounds_inputs) {
      int8_experts(pool, &op, 1, sorted);
    } else {
      float_experts(pool, op, sorted);
    }
  }
}

}  // namespace NYBBLE_MODULE
