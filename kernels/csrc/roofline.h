// The two limits that kernels are measured against: reading memory, and multiplying bytes.
#pragma once
#include "pool.h"

namespace NYBBLE_MODULE {

// Reads one cache line of each of `Streams` streams in turn, and returns a value that depends on every line.
// The count is a constant, so that each stream has its own load instruction for the hardware's prefetcher to follow.
template <int Streams>
uint64_t read_streams(const uint8_t* first, Index stream_bytes, Index prefetch_bytes) {
  uint64_t seen = 0;
  for (const uint8_t* line = first; line < first + stream_bytes; line += 64) {
    UNROLL for (int stream = 0; stream < Streams; ++stream) {
      if (prefetch_bytes > 0) __builtin_prefetch(line + stream * stream_bytes + prefetch_bytes);
      seen |= read<uint64_t>(line + stream * stream_bytes);
    }
  }
  return seen;
}

// Each thread reads its share of the data as up to 8 forward streams. Returns the number of bytes read.
inline Index read_memory(Pool& pool, const uint8_t* data, Index nbytes, int num_streams, Index prefetch_bytes) {
  constexpr Index kCacheWay = 4096;  // addresses this far apart share a set of the L1 cache
  constexpr Index kLeastTaskBytes = 2 << 20;  // the hardware's prefetcher needs long streams
  std::lock_guard lock(pool.submitting);
  const Index num_tasks = std::clamp(nbytes / kLeastTaskBytes, pool.num_threads(), 16 * pool.num_threads());
  const Index task_bytes = nbytes / num_tasks / 64 * 64;
  // The streams start evenly spread over the cache's sets. Bunched together, they would evict each other's prefetches.
  const Index skew = kCacheWay / num_streams / 64 * 64;
  Index stream_bytes = task_bytes / num_streams / 64 * 64;
  if (stream_bytes >= 2 * kCacheWay) stream_bytes = stream_bytes / kCacheWay * kCacheWay - skew;
  pool.run(num_tasks, [&](Index task) {
    with_constant<8>(num_streams, [&](auto streams) {
      const uint8_t* first = data + task * task_bytes;
      [[maybe_unused]] volatile uint64_t kept =
          read_streams<decltype(streams)::value>(first, stream_bytes, prefetch_bytes);
    });
  });
  return num_tasks * num_streams * stream_bytes;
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
