// The short causal convolution: each output channel is a weighted sum of that channel's last few inputs.
//
// A slot is [num_taps - 1 + max_drafts][channels]: the latest inputs, oldest first, and then those of the drafts.
// Accepting drafts thus only moves the place where the history starts.
//
// A task is some channels of one sequence, so no two tasks touch the same state. Each output is one chain of fused
// multiply-adds from the oldest tap on, wherever its inputs lie.
#pragma once
#include "pool.h"
#include "state_table.h"

namespace NYBBLE_MODULE {

constexpr Index kConvChannels = 512;  // of a task: their taps and latest inputs stay in L1

// The arguments of `Backend.causal_conv`.
struct CausalConv {
  Rows x, out;
  const float* taps;  // [num_taps][channels]
  Index num_taps;
  Rows slots;
  StateTable table;
};

// Computes `width` channels of one sequence, from channel `first` on.
inline void convolve(const CausalConv& op, const StateEntry& seq, Index first, Index width) {
  const Index num_channels = op.x.width, num_kept = op.num_taps - 1;
  auto in_slot = [&](Index slot, Index row) { return op.slots[slot] + row * num_channels + first; };

  // A copy, since the sequence may store into the slot that it reads.
  const Rows history{scratch<float, CausalConv>(num_kept * width), width, width};
  const float** window = scratch<const float*, CausalConv>(op.num_taps);  // the inputs under the taps
  for (Index i = 0; i < num_kept; ++i) {
    if (seq.source == kNoSlot) {
      std::fill_n(history[i], width, 0.0f);
    } else {
      std::copy_n(in_slot(seq.source, seq.num_accepted + i), width, history[i]);
    }
    window[i] = history[i];
  }

  for (Index token = seq.begin; token < seq.end; ++token) {
    const float* newest = op.x[token] + first;
    float* out = op.out[token] + first;
    window[num_kept] = newest;
    for (Index c = 0; c < width; c += kLanes) {
      const float* tap = op.taps + first + c;
      Floats sum{};
      for (Index i = 0; i <= num_kept; ++i, tap += num_channels) {
        sum = fused(load(tap, width - c), load(window[i] + c, width - c), sum);
      }
      store(out + c, sum, width - c);
    }
    std::copy_n(window + 1, num_kept, window);

    if (token == seq.first_draft - 1) {
      for (Index i = 0; i < num_kept; ++i) std::copy_n(window[i], width, in_slot(seq.slot, i));
    } else if (token >= seq.first_draft) {
      std::copy_n(newest, width, in_slot(seq.slot, num_kept + token - seq.first_draft));
    }
  }
}

inline void causal_conv(Pool& pool, const CausalConv& op, Index num_tokens) {
  const Index num_runs = ceil_div(op.x.width, kConvChannels);
  pool.run(op.table.size(num_tokens) * num_runs, [&op, num_runs](Index task) {
    const Index first = task % num_runs * kConvChannels;
    convolve(op, op.table[task / num_runs], first, std::min(kConvChannels, op.x.width - first));
  });
}

}  // namespace NYBBLE_MODULE
