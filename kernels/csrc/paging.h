// Weights that are mapped from a file: their checksums, and the experts that stay on disk until a token chooses them.
#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <stdexcept>

#include "pool.h"

namespace NYBBLE_MODULE {

// A 64-bit checksum that runs at about the speed of memory. Each round is one-to-one in the state and in the word that
// it takes, so any damage within one word is always found. It does not withstand a forger.
inline uint64_t checksum(const uint8_t* data, Index nbytes) {
  constexpr int kStreams = 8;  // independent of each other, to hide the latency of a multiplication
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
  auto mix = [](uint64_t state, uint64_t word) {
    const uint64_t product = (state ^ word) * kOdd;
    return (product ^ product >> 32) * kOdd;
  };
  uint64_t states[kStreams] = {1, 2, 3, 4, 5, 6, 7, 8};
  const uint8_t* const end = data + nbytes;
  for (; end - data >= 8 * kStreams; data += 8 * kStreams) {
    UNROLL for (int i = 0; i < kStreams; ++i) {
      states[i] = mix(states[i], read<uint64_t>(data + 8 * i));
      asm("" : "+r"(states[i]));  // in vectors, 64-bit products take longer
    }
  }
  uint64_t sum = nbytes;
  for (; data < end; ++data) sum = mix(sum, *data);
  for (const uint64_t state : states) sum = mix(sum, state);
  return sum;
}

// The checksum of each block of `data`. The last block may be short.
inline std::vector<uint64_t> block_checksums(Pool& pool, const uint8_t* data, Index nbytes, Index block_bytes) {
  std::vector<uint64_t> sums(ceil_div(nbytes, block_bytes));
  pool.run(sums.size(), [&](Index block) {
    sums[block] = checksum(data + block * block_bytes, std::min(block_bytes, nbytes - block * block_bytes));
  });
  return sums;
}

// Has the OS start to read a range of a mapped file, unless all of it is in memory. Returns whether any was missing.
inline bool start_reading(const uint8_t* data, Index nbytes) {
#if defined(__APPLE__)
  using PageFlags = char;
#else
  using PageFlags = unsigned char;
#endif
  // Linux cuts a request short at the device's read-ahead size, which is seldom below this.
  constexpr Index kRequestBytes = 128 << 10;
  static const Index page_bytes = sysconf(_SC_PAGESIZE);
  const Index before = reinterpret_cast<uintptr_t>(data) % page_bytes;
  uint8_t* const first = const_cast<uint8_t*>(data) - before;
  const Index length = before + nbytes, num_pages = ceil_div(length, page_bytes);

  PageFlags* flags = scratch<PageFlags, Pool>(num_pages);
  auto is_resident = [](PageFlags page) { return page & 1; };
  if (mincore(first, length, flags) == 0 && std::all_of(flags, flags + num_pages, is_resident)) return false;
  for (Index offset = 0; offset < length; offset += kRequestBytes) {
    madvise(first + offset, std::min(kRequestBytes, length - offset), MADV_WILLNEED);  // if it fails, faults read it
  }
  return true;
}

// One projection of a layer's experts in a mapped file. No expert is used before it has matched its checksum.
class ExpertPages {
 public:
  // `repair` must restore a damaged expert's bytes, or throw.
  ExpertPages(const uint8_t* data, Index expert_bytes, std::vector<uint64_t> checksums, bool reads_ahead,
              std::function<void(Index expert)> repair)
      : data_(data),
        expert_bytes_(expert_bytes),
        checksums_(std::move(checksums)),
        is_checked_(checksums_.size()),
        repair_(std::move(repair)) {
    if (reads_ahead) read_ahead_.push_back(this);
  }

  // Reads a later projection of the same experts ahead with this one, so that the disk works while the cores do.
  void lead(ExpertPages& later) {
    read_ahead_.insert(read_ahead_.end(), later.read_ahead_.begin(), later.read_ahead_.end());
    later.read_ahead_.clear();
  }

  // Has every expert checked again at its next use.
  void distrust() { std::fill(is_checked_.begin(), is_checked_.end(), false); }

  // The size of the experts that read-ahead has found missing, each time.
  Index num_bytes_read() const { return num_bytes_read_; }

  // Makes the experts that these routes choose ready for use.
  void fetch(Pool& pool, Rows routes, Index num_tokens) {
    find_chosen(routes, num_tokens);
    const Index num_chosen = chosen_.size();
    for (ExpertPages* pages : read_ahead_) {
      pool.run(num_chosen, [this, pages](Index i) { pages->read_if_missing(chosen_[i]); });
    }

    chosen_.erase(std::remove_if(chosen_.begin(), chosen_.end(), [this](Index e) { return is_checked_[e]; }),
                  chosen_.end());
    pool.run(chosen_.size(), [this](Index i) { check(chosen_[i]); });
    for (const Index expert : chosen_) {
      if (is_checked_[expert]) continue;
      repair_(expert);
      check(expert);
      if (!is_checked_[expert]) throw std::runtime_error("a repaired expert does not match its checksum");
    }
  }

 private:
  // A route that names no expert is for the product to report.
  void find_chosen(Rows routes, Index num_tokens) {
    chosen_.clear();
    for (Index token = 0; token < num_tokens; ++token) {
      for (Index j = 0; j < routes.width / 2; ++j) {
        const float expert = routes[token][j];
        if (!(expert >= 0 && expert < checksums_.size())) continue;
        if (!read_ahead_.empty() || !is_checked_[Index(expert)]) chosen_.push_back(Index(expert));
      }
    }
    std::sort(chosen_.begin(), chosen_.end());
    chosen_.erase(std::unique(chosen_.begin(), chosen_.end()), chosen_.end());
  }

  // What comes from the disk again is checked again.
  void read_if_missing(Index expert) {
    if (!start_reading(data_ + expert * expert_bytes_, expert_bytes_)) return;
    is_checked_[expert] = false;
    num_bytes_read_ += expert_bytes_;
  }

  void check(Index expert) {
    is_checked_[expert] = checksum(data_ + expert * expert_bytes_, expert_bytes_) == checksums_[expert];
  }

  const uint8_t* data_;
  Index expert_bytes_;
  std::vector<uint64_t> checksums_;
  std::vector<uint8_t> is_checked_;  // a byte each, since threads write them
  std::function<void(Index)> repair_;
  std::vector<ExpertPages*> read_ahead_;  // the projections that `fetch` reads ahead
  std::vector<Index> chosen_;             // the experts that `fetch` has work for
  std::atomic<Index> num_bytes_read_{0};
};

}  // namespace NYBBLE_MODULE
