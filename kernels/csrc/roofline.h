// The two limits that kernels are measured against: reading memory, and multiplying bytes.
#pragma once
#include "pool.h"

namespace NYBBLE_MODULE {

// Each thread reads its share of the data as `num_streams` forward streams, prefetching if `ahead` is not 0.
// Returns the number of bytes read.
inline Index read_memory(Pool& pool, const uint8_t* data, Index nbytes, int num_streams, Index ahead) {
  constexpr Index kStep = 128;
  std::lock_guard lock(pool.submitting);
  const Index num_tasks = 16 * pool.num_threads(), length = nbytes / num_tasks / num_streams / kStep * kStep;
  // Streams a multiple of 4 KB apart would compete for the same cache sets.
  const Index stride = length - (length % 4096 == 0 && length > 0 ? kStep : 0);
  pool.run(num_tasks, [&](Index task) {
    Words seen{};
    for (Index i = 0; i < stride; i += kStep) {
      for (int stream = 0; stream < num_streams; ++stream) {
        const uint8_t* from = data + (task * num_streams + stream) * stride + i;
        UNROLL for (int line = 0; line < kStep; line += 64) {
          if (ahead) __builtin_prefetch(from + line + ahead);
          seen |= read<Words>(from + line);
        }
      }
    }
    [[maybe_unused]] volatile uint32_t kept = lane_sum(seen);
  });
  return num_tasks * num_streams * stride;
}

// Runs the dot instructions of 4-bit codes with no loads, unpacking or scales. Returns the multiplies plus adds done.
inline Index multiply_in_registers(Pool& pool, Index num_steps) {
  constexpr int kSums = 2 * kIntTokens;
  std::lock_guard lock(pool.submitting);
  pool.run(pool.num_threads(), [&](Index task) {
    Ints sums[kSums] = {}, operand = Ints{} + int(task);
    for (Index i = num_steps; i > 0; --i) {
      UNROLL for (int s = 0; s < kSums; ++s) {
        operand = in_order(operand);  // or one product would serve all sums
        sums[s] = in_order(Dot<4>::add(sums[s], (Words)operand, (Words)operand));
      }
#if defined(NYBBLE_PORTABLE)  // where in_order does nothing
      operand = sums[i % kSums];
#endif
    }
    UNROLL for (int s = 0; s < kSums; ++s) operand += sums[s];
    [[maybe_unused]] volatile int32_t kept = lane_sum(operand);
  });
  return pool.num_threads() * num_steps * kSums * kBytes * 2;
}

}  // namespace NYBBLE_MODULE
