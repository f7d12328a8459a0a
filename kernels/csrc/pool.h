// A work-stealing pool of compute threads.
//
// A job is a range of small tasks. Each thread starts on its own contiguous share, so that it reads
// memory forwards, and then takes the far half of another's. The job is over when its tasks are done,
// not when every thread has arrived: a thread that the OS has descheduled to run the HTTP process
// delays nobody unless it was in the middle of a task.
//
// A cache line can take 200 ns to pass between cores, and a small model has hundreds of jobs in a step.
// So a thread waits on the one line that will hold both its share and the job's description.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "vectors.h"

namespace NYBBLE_MODULE {

// Tasks that join another kernel's job, on which they do not depend, and so need no hand-over of their own.
struct SideTasks {
  Index count = 0;
  std::function<void(Index)> run;
};

// Runs one job at a time. The thread that submits it is thread 0.
class Pool {
 public:
  explicit Pool(int num_threads) : shares_(num_threads) {
    for (int i = 1; i < num_threads; ++i) helpers_.emplace_back([this, i] { serve(i); });
  }

  ~Pool() {
    stopping_ = true;
    wake();
    for (std::thread& helper : helpers_) helper.join();
  }

  Index num_threads() const { return shares_.size(); }

  // Held by whoever submits jobs, since there is room for one at a time.
  std::mutex submitting;

  // Runs task(i) for each i below num_tasks, on all threads including the caller.
  template <class Task>
  void run(Index num_tasks, const Task& task) {
    const Index num_used = std::min(num_threads(), num_tasks);
    if (num_used <= 1) {
      for (Index i = 0; i < num_tasks; ++i) task(i);
      return;
    }
    const Job job{&task, sizeof task, [](const void* erased, Index i) { (*static_cast<const Task*>(erased))(i); }};
    num_submitted_ += num_tasks;
    for (Index t = num_used; t-- > 0;) {
      const uint64_t begin = num_tasks * t / num_used;
      const uint64_t end = num_tasks * (t + 1) / num_used;
      shares_[t].job = job;
      shares_[t].range.store(make_range(begin, end), std::memory_order_release);
    }
    // Without a fence this can miss a thread that is just falling asleep. Others then take its share.
    if (num_asleep_.load(std::memory_order_relaxed) > 0) wake();
    work(0);
    for (int spins = 0; num_finished_.load(std::memory_order_acquire) != num_submitted_; ++spins) relax(spins);
  }

  // The same, with side tasks. They come first, since they may be the longer ones.
  template <class Task>
  void run(Index num_tasks, const Task& task, const SideTasks& side) {
    if (side.count == 0) return run(num_tasks, task);
    run(side.count + num_tasks, [task, side](Index i) { i < side.count ? side.run(i) : task(i - side.count); });
  }

  // Runs body(row) for each row, in tasks of enough floats to outweigh the hand-over to another core.
  template <class Body>
  void for_rows(Index num_rows, Index width, const Body& body) {
    constexpr Index kTaskFloats = 8192;
    const Index step = ceil_div(kTaskFloats, width);
    run(ceil_div(num_rows, step), [&body, step, num_rows](Index task) {
      for (Index row = task * step; row < std::min(num_rows, (task + 1) * step); ++row) body(row);
    });
  }

 private:
  // A task's closure, with its type erased.
  struct Job {
    const void* task;
    size_t task_bytes;
    void (*call)(const void*, Index);

    void prefetch() const {
      for (size_t i = 0; i < task_bytes; i += 64) __builtin_prefetch(static_cast<const char*>(task) + i);
    }
  };

  // Only the owner reads `job`, and only after a claim: the job cannot end while a claimed task is uncounted.
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};
    Job job{};
  };

  // Long enough to bridge the Python between two steps, short enough that an idle server uses no CPU.
  static constexpr std::chrono::microseconds kStayAwake{1000};

  // A range of tasks is one word, so that it changes atomically.
  static uint64_t make_range(uint64_t begin, uint64_t end) { return begin << 32 | end; }
  static uint64_t begin_of(uint64_t range) { return range >> 32; }
  static uint64_t end_of(uint64_t range) { return uint32_t(range); }
  static uint64_t without_first(uint64_t range) { return range + make_range(1, 0); }
  static bool has_tasks(uint64_t range) { return begin_of(range) < end_of(range); }

  // One turn of a spin loop.
  static void relax(int spins) {
    if (spins > 256) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // waits about as long; `yield` does nothing on most cores
#endif
  }

  void wake() {
    std::lock_guard lock(sleep_mutex_);
    ++num_wakes_;
    wake_.notify_all();
  }

  // Moves the later half of another thread's tasks to this one's share, which is empty.
  bool steal(int self) {
    for (size_t offset = 1; offset < shares_.size(); ++offset) {
      std::atomic<uint64_t>& range = shares_[(self + offset) % shares_.size()].range;
      for (uint64_t seen = range.load(std::memory_order_relaxed); has_tasks(seen);) {
        const uint64_t begin = begin_of(seen), end = end_of(seen);
        const uint64_t middle = (begin + end) / 2;
        if (!range.compare_exchange_weak(seen, make_range(begin, middle), std::memory_order_acquire)) continue;
        shares_[self].range.store(make_range(middle, end), std::memory_order_release);
        return true;
      }
    }
    return false;
  }

  // Runs this thread's share, and then what it can steal.
  void work(int self) {
    Share& share = shares_[self];
    Index num_done = 0;
    do {
      for (uint64_t seen = share.range.load(std::memory_order_relaxed); has_tasks(seen);) {
        if (!share.range.compare_exchange_weak(seen, without_first(seen), std::memory_order_acquire)) continue;
        if (num_done == 0) share.job.prefetch();
        share.job.call(share.job.task, begin_of(seen));
        ++num_done;
        seen = without_first(seen);
      }
      // Only the submitter, or a thread with a task uncounted, knows that its share still describes the running job.
    } while ((self == 0 || num_done > 0) && steal(self));
    if (num_done > 0) num_finished_.fetch_add(num_done, std::memory_order_release);
  }

  // The life of a helper thread: work, spin for a while, sleep.
  void serve(int self) {
    const std::atomic<uint64_t>& range = shares_[self].range;
    while (!stopping_) {
      work(self);
      auto idle_since = std::chrono::steady_clock::now();
      for (int spins = 0; !has_tasks(range.load(std::memory_order_relaxed)) && !stopping_; ++spins) {
        relax(spins);
        if (spins % 64 < 63 || std::chrono::steady_clock::now() - idle_since < kStayAwake) continue;
        std::unique_lock lock(sleep_mutex_);
        ++num_asleep_;
        wake_.wait(lock, [&, seen = num_wakes_] { return num_wakes_ != seen || has_tasks(range) || stopping_; });
        --num_asleep_;
        // Waking is slow, so the share may be gone. Stay for the jobs that follow.
        idle_since = std::chrono::steady_clock::now();
        spins = 0;
      }
    }
  }

  alignas(64) Index num_submitted_ = 0;  // tasks, over the pool's life
  alignas(64) std::atomic<Index> num_finished_{0};
  alignas(64) std::atomic<int> num_asleep_{0};
  std::atomic<bool> stopping_{false};
  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  uint64_t num_wakes_ = 0;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

}  // namespace NYBBLE_MODULE
