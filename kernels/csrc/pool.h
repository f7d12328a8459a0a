// The compute threads.
//
// A job is a range of small tasks. Each thread starts on its own contiguous share, so that it reads
// memory forwards, and then takes tasks from the far end of the others'. The job is over when its
// tasks are done, not when every thread has arrived: a thread that the OS has descheduled to run the
// HTTP process delays nobody unless it was in the middle of a task.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "vectors.h"

namespace NYBBLE_MODULE {

class Pool {
 public:
  explicit Pool(int num_threads) : shares_(num_threads) {
    for (int i = 1; i < num_threads; ++i) helpers_.emplace_back([this, i] { serve(i); });
  }

  ~Pool() {
    stopping_ = true;
    announce();
    for (std::thread& helper : helpers_) helper.join();
  }

  Index num_threads() const { return shares_.size(); }

  // Held by whoever submits jobs, since there is room for one at a time.
  std::mutex submitting;

  // Runs task(i) for each i below num_tasks, on all threads including the caller.
  template <class Task>
  void run(Index num_tasks, const Task& task) {
    const Index num_threads = shares_.size();
    if (num_tasks == 1 || num_threads == 1) {
      for (Index i = 0; i < num_tasks; ++i) task(i);
      return;
    }
    job_.task = &task;
    job_.call = [](const void* erased, Index i) { (*static_cast<const Task*>(erased))(i); };
    unfinished_.store(num_tasks, std::memory_order_relaxed);
    for (Index t = num_threads; t-- > 0;) {
      uint64_t begin = num_tasks * t / num_threads, end = num_tasks * (t + 1) / num_threads;
      shares_[t].range.store(begin << 32 | end, std::memory_order_release);
    }
    announce();
    work(0);
    for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins) relax(spins);
  }

  // Runs body(row) for each row, in tasks of enough floats to outweigh the hand-over to another core.
  template <class Body>
  void for_rows(Index num_rows, Index width, const Body& body) {
    const Index step = ceil_div(8192, width);
    run(ceil_div(num_rows, step), [&](Index task) {
      for (Index row = task * step; row < std::min(num_rows, (task + 1) * step); ++row) body(row);
    });
  }

 private:
  struct alignas(64) Share { std::atomic<uint64_t> range{0}; };  // begin << 32 | end

  // Long enough to bridge the Python between two steps, short enough that an idle server uses no CPU.
  static constexpr std::chrono::microseconds kStayAwake{1000};

  static void relax(int spins) {
    if (spins > 256) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // waits about as long; `yield` does nothing on most cores
#endif
  }

  void announce() {
    ++job_.number;
    if (num_asleep_ == 0) return;
    std::lock_guard lock(sleep_mutex_);
    wake_.notify_all();
  }

  void work(int self) {
    Index num_done = 0;
    for (size_t offset = 0; offset < shares_.size(); ++offset) {
      std::atomic<uint64_t>& range = shares_[(self + offset) % shares_.size()].range;
      uint64_t seen = range.load(std::memory_order_relaxed);
      while (seen >> 32 < uint32_t(seen)) {
        const uint64_t rest = offset == 0 ? seen + (1ull << 32) : seen - 1;
        if (!range.compare_exchange_weak(seen, rest, std::memory_order_acquire)) continue;
        // job_ is read only after a claim, and the job cannot end while the claimed task is uncounted.
        job_.call(job_.task, offset == 0 ? seen >> 32 : uint32_t(rest));
        ++num_done;
        seen = rest;
      }
    }
    if (num_done > 0) unfinished_.fetch_sub(num_done, std::memory_order_release);
  }

  void serve(int self) {
    uint64_t last_job = 0;
    while (!stopping_) {
      work(self);
      const auto idle_since = std::chrono::steady_clock::now();
      for (int spins = 0; job_.number == last_job && !stopping_; ++spins) {
        relax(spins);
        if (spins % 64 < 63 || std::chrono::steady_clock::now() - idle_since < kStayAwake) continue;
        std::unique_lock lock(sleep_mutex_);
        ++num_asleep_;
        wake_.wait(lock, [&] { return job_.number != last_job || stopping_; });
        --num_asleep_;
      }
      last_job = job_.number;
    }
  }

  struct alignas(64) {
    std::atomic<uint64_t> number{0};
    const void* task = nullptr;
    void (*call)(const void*, Index) = nullptr;
  } job_;
  alignas(64) std::atomic<Index> unfinished_{0};
  alignas(64) std::atomic<int> num_asleep_{0};
  std::atomic<bool> stopping_{false};
  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

}  // namespace NYBBLE_MODULE
