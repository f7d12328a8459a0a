// The beam search for the symbols of one lane of a trellis weight, in kLanes rows at once.
// Its reference is `search_lane` in nybble_quantize/methods/beam.py, which explains the search.
//
// A vector holds one path of each row, so the best paths are chosen by a sorting network, with no shuffle or branch.
// Only the copying of the chosen paths goes row by row.
//
// Steps come in stretches. A path carries its own errors' feedback, in a ring, for the targets up to kHorizon steps
// after the start of their stretch. Older errors are taken from the best path, with which the others mostly agree.
// Where targets depend strongly on those errors, as the last ones of a nearly singular Hessian do, paths that disagree
// are dropped first.
#pragma once
#include <cstdlib>

#include "vectors.h"

namespace NYBBLE_MODULE {

constexpr int kStretch = 8, kHorizon = 16;  // on real matrices, 32 lost under 1% less for 20% more time
constexpr int kMostPaths = 64;

// A trellis code as the search sees it: after the symbols s1 and so on, s0 has the value subsets[s1 % 16][s0 ^ oldest].
class SearchCode {
 public:
  static constexpr int kSubsets = 16;
  static constexpr int kBins = 256;  // of half a unit each, from -64 to 64

  // `values` is [kSubsets][2 ** bits].
  SearchCode(int bits, int memory, const int8_t* values)
      : bits(bits), memory(memory), subsets(values, values + (kSubsets << bits)), nearest(kSubsets * kBins) {
    for (int i = 0; i < memory; ++i) state_mask |= subset_mask << i * bits;
    for (int subset = 0; subset <= subset_mask; ++subset) find_nearest(subset);
  }

  // Where `subsets` has the values of the newest symbols in these windows, which have s0 lowest.
  Ints places(Ints windows) const {
    return (windows >> bits & subset_mask) << bits | ((windows ^ windows >> memory * bits) & symbol_mask);
  }

  const int bits, memory;
  const int symbol_mask = (1 << bits) - 1, subset_mask = symbol_mask % kSubsets;
  int state_mask = 0;  // the bits of a window that will choose a subset. The others only rename its members.
  const std::vector<int32_t> subsets;
  // For each subset and bin of targets, four bytes: the nearest member and its value, then the second nearest.
  std::vector<int32_t> nearest;

 private:
  void find_nearest(int subset) {
    const int32_t* members = &subsets[subset << bits];
    for (int bin = 0; bin < kBins; ++bin) {
      const int middle = 2 * (bin - kBins / 2) + 1;  // of the bin, in quarters
      int first = INT32_MAX, second = INT32_MAX;     // a distance, above the member in the low byte
      for (int member = 0; member < 1 << bits; ++member) {
        const int ranked = std::abs(middle - 4 * members[member]) << 8 | member;
        second = std::min(second, std::max(first, ranked));
        first = std::min(first, ranked);
      }
      auto two_bytes = [&](int ranked) { return uint32_t(ranked & 0xff) | uint8_t(members[ranked & 0xff]) << 8; };
      nearest[subset * kBins + bin] = two_bytes(first) | two_bytes(second) << 16;
    }
  }
};

// What all rows share of a lane.
struct Lane {
  Index length;
  const float* variances;  // what a squared error costs at each step
  const float* lower;      // the lane's square of the Hessian's factor, or null for a search without feedback
  Index lower_stride;
  const float* rings;           // from `arrange_rings`
  const uint8_t* is_sensitive;  // for each step that starts a stretch, from `mark_sensitive`
};

// The lane of kLanes rows: a vector for each step.
struct LaneRows {
  const Floats* weights;
  const Floats* scales;
  Floats* targets;  // the weights with the feedback of earlier lanes. The search adds its own.
  Ints* symbols;    // the result
  Floats* errors;   // the weights less the result's values
};

// The first step whose error reaches the target of `step` through the rings.
constexpr Index first_within_horizon(Index step) {
  return std::max<Index>(0, step / kStretch * kStretch + kStretch - kHorizon);
}

// Writes, for each step, the shares of its error that the targets within its horizon take, at their places in the ring.
// `rings` must be zeros.
inline void arrange_rings(const Lane& lane, float* rings) {
  for (Index later = 1; later < lane.length; ++later) {
    for (Index step = first_within_horizon(later); step < later; ++step) {
      rings[step * kHorizon + later % kHorizon] = lane.lower[later * lane.lower_stride + step];
    }
  }
}

// Marks each stretch where it costs less to drop the paths that disagree about older errors than to misjudge them.
inline void mark_sensitive(const Lane& lane, uint8_t* is_sensitive) {
  constexpr Index kDisputed = 16;  // the steps beyond the horizon about which paths often disagree
  constexpr float kThreshold = 0.2f;  // anything from 0.1 to 1 did as well on real matrices
  for (Index start = kHorizon; start < lane.length; start += kStretch) {
    const Index end = first_within_horizon(start);
    float at_stake = 0, usual = 0;
    for (Index step = start; step < std::min(start + kStretch, lane.length); ++step) {
      const float* shares = lane.lower + step * lane.lower_stride;
      for (Index j = std::max<Index>(0, end - kDisputed); j < end; ++j) {
        at_stake += lane.variances[step] * shares[j] * shares[j];
      }
    }
    for (Index j = end - kStretch; j < end; ++j) usual += lane.variances[j];
    is_sensitive[start] = at_stake > kThreshold * usual;
  }
}

// Batcher's odd-even merge of the two sorted halves of Count elements, which are Gap apart.
template <int Count, int Gap>
INLINE void merge_halves(Ints* x) {
  if constexpr (Count > 2) {
    merge_halves<Count / 2, 2 * Gap>(x);
    merge_halves<Count / 2, 2 * Gap>(x + Gap);
  }
  UNROLL for (int i = Count > 2 ? 1 : 0; i + 1 < Count; i += 2) {
    const Ints a = x[i * Gap], b = x[(i + 1) * Gap];
    x[i * Gap] = a < b ? a : b;
    x[(i + 1) * Gap] = a < b ? b : a;
  }
}

template <int Count>
INLINE void sort_inline(Ints* x) {
  if constexpr (Count > 1) {
    sort_inline<Count / 2>(x);
    sort_inline<Count / 2>(x + Count / 2);
    merge_halves<Count, 1>(x);
  }
}

// Sorts each lane of Count vectors. Sixteen about fill the registers.
template <int Count>
__attribute__((noinline)) void sort_vectors(Ints* x) {
  if constexpr (Count <= 16) {
    sort_inline<Count>(x);
  } else {
    sort_vectors<Count / 2>(x);
    sort_vectors<Count / 2>(x + Count / 2);
    merge_halves<Count, 1>(x);
  }
}

// The search, with its working memory. Path 0 is always the best, and the others are roughly in order.
class Beam {
 public:
  // `num_paths` is a power of two up to kMostPaths.
  Beam(const SearchCode& code, int num_paths, Index most_steps) : code_(code), num_paths_(num_paths) {
    with_constant<6, 0>(__builtin_ctz(num_paths), [&](auto power) { sort_ = sort_vectors<1 << power()>; });
    traced_ = scratch<Ints, Beam>(most_steps + (1 + most_steps) * num_paths);
    links_ = traced_ + most_steps + num_paths;
    float* rings = scratch<float, Beam>((kLanes + 1) * num_paths * kHorizon);
    for (int row = 0; row <= kLanes; ++row) rings_[row] = rings + row * num_paths * kHorizon;
  }

  void search(const Lane& lane, const LaneRows& rows) {
    rows_ = rows;
    start(lane.length);
    for (Index step = 0; step < lane.length; ++step) {
      if (step % kStretch == 0 && lane.lower) feed_stretch(lane, step);
      if (step % kMergeEvery == 0) merge_paths(step);
      look_up_branches(step);
      extend(step, lane.variances[step]);
      keep_best(step);
      if (lane.lower) copy_rings(step, lane.rings + step * kHorizon);
    }
    trace_best(lane.length);
  }

 private:
  // A link is a path's record of one step: its window of symbols with the newest lowest, and the path that it extends.
  static constexpr int kParentShift = 18, kWindowMask = (1 << kParentShift) - 1;
  // A rank is the bits of a branch's cost, which order as integers do, with the branch's number in the lowest.
  static constexpr int kBranchMask = 2 * kMostPaths - 1;
  static constexpr float kDropped = 1e30f;  // the cost of a path that only fills its place
  static constexpr int kMergeEvery = 4;  // steps. Merging more often gains nothing.

  static INLINE int32_t* lanes(Ints* vectors) { return reinterpret_cast<int32_t*>(vectors); }
  static INLINE float* lanes(Floats* vectors) { return reinterpret_cast<float*>(vectors); }

  // table[places[i]] in lane i. AVX2's own gather is slower than this on AMD's CPUs.
  static INLINE Ints gather(const int32_t* table, const Ints* places) {
    Ints found{};
    UNROLL for (int row = 0; row < kLanes; ++row) found[row] = table[reinterpret_cast<const uint32_t*>(places)[row]];
    return found;
  }

  Ints* links(Index step) const { return links_ + step * num_paths_; }

  // The link of a path that may differ from row to row.
  INLINE Ints link_of(Ints path, Index step) const {
    const Ints places = path * kLanes + lane_numbers(EachLane{});
    return gather(lanes(links(step)), &places);
  }

  // One path, whose earlier symbols are zeros.
  void start(Index length) {
    for (int path = 0; path < num_paths_; ++path) {
      costs_[path] = splat(path == 0 ? 0 : kDropped);
      feedback_[path] = Floats{};
      links(-1)[path] = Ints{};
    }
    std::fill_n(traced_, length, Ints{} - 1);
    for (int row = 0; row < kLanes; ++row) std::fill_n(rings_[row], num_paths_ * kHorizon, 0.0f);
  }

  // Writes the best path's symbols and errors before `end`, back to where it joins the path that was traced last.
  void trace_best(Index end) {
    Ints path{};
    for (Index step = end - 1; step >= 0 && lane_max(path ^ traced_[step] ? Ints{} + 1 : Ints{}); --step) {
      traced_[step] = path;
      const Ints link = link_of(path, step);
      const Ints value_places = code_.places(link);
      const Floats values = to_floats(gather(code_.subsets.data(), &value_places));
      rows_.symbols[step] = link & code_.symbol_mask;
      rows_.errors[step] = rows_.weights[step] - rows_.scales[step] * values;
      path = link >> kParentShift;
    }
  }

  // Drops the paths that differ from the best one beyond the horizon.
  void drop_dissenters(Index step) {
    const Index end = first_within_horizon(step);
    Ints ancestors[kMostPaths];
    for (int path = 0; path < num_paths_; ++path) ancestors[path] = Ints{} + path;
    for (Index back = step - 1; back >= end; --back) {
      for (int path = 0; path < num_paths_; ++path) ancestors[path] = link_of(ancestors[path], back) >> kParentShift;
    }
    for (int path = 1; path < num_paths_; ++path) {
      costs_[path] = ancestors[path] == ancestors[0] ? costs_[path] : splat(kDropped);
    }
  }

  // Adds the feedback of the errors beyond the horizon to a stretch's targets, and clears the rings' places that the
  // farthest targets now take over.
  void feed_stretch(const Lane& lane, Index step) {
    trace_best(step);
    if (lane.is_sensitive[step]) drop_dissenters(step);
    const float* shares[kStretch];
    Floats sums[kStretch] = {};
    for (int i = 0; i < kStretch; ++i) shares[i] = lane.lower + std::min(step + i, lane.length - 1) * lane.lower_stride;
    for (Index j = 0; j < first_within_horizon(step); ++j) {
      UNROLL for (int i = 0; i < kStretch; ++i) sums[i] = fused(splat(shares[i][j]), rows_.errors[j], sums[i]);
    }
    UNROLL for (int i = 0; i < kStretch; ++i) {
      if (step + i < lane.length) rows_.targets[step + i] += sums[i];
    }
    const Index passed = (step + kHorizon - kStretch) % kHorizon;
    for (int row = 0; row < kLanes; ++row) {
      for (int path = 0; path < num_paths_; ++path) std::fill_n(rings_[row] + path * kHorizon + passed, kStretch, 0.0f);
    }
  }

  // Drops each path that has the same values ahead of it as a better one.
  void merge_paths(Index step) {
    Ints states[kMostPaths];
    for (int path = 0; path < num_paths_; ++path) {
      const Ints state = links(step - 1)[path] & code_.state_mask;
      Ints is_repeat{};
      _Pragma("GCC unroll 4") for (int better = 0; better < path; ++better) is_repeat |= states[better] == state;
      states[path] = state | (costs_[path] > kDropped / 2);  // a dropped path matches no other
      costs_[path] = is_repeat ? splat(kDropped) : costs_[path];
    }
  }

  // Finds the two values nearest to each path's target. No other branch is likely to be among the best.
  INLINE void look_up_branches(Index step) {
    const int num_paths = num_paths_, subset_mask = code_.subset_mask;
    const int32_t* nearest = code_.nearest.data();
    const Ints* before = links(step - 1);
    const Floats target = rows_.targets[step], bins_per_weight = 2 / rows_.scales[step];
    Ints places[kMostPaths];
    for (int path = 0; path < num_paths; ++path) {
      const Floats bin = fused(target + feedback_[path], bins_per_weight, splat(SearchCode::kBins / 2));
      const Floats within = smaller(larger(bin, Floats{}), splat(SearchCode::kBins - 1));  // NaN becomes 0
      places[path] = (before[path] & subset_mask) * SearchCode::kBins + __builtin_convertvector(within, Ints);
    }
    for (int path = 0; path < num_paths; ++path) nearest_[path] = gather(nearest, places + path);
  }

  // Makes each path's two branches: first all the nearest, then all the second nearest.
  INLINE void extend(Index step, float variance) {
    const int num_paths = num_paths_, bits = code_.bits, oldest_shift = (code_.memory - 1) * bits;
    const Floats weight = rows_.weights[step], target = rows_.targets[step], scale = rows_.scales[step];
    const Ints* before = links(step - 1);
    for (int path = 0; path < num_paths; ++path) {
      const Ints link = before[path], nearest = nearest_[path];
      const Ints window = ((Ints)((Words)link << bits) & kWindowMask) | (link >> oldest_shift & ((1 << bits) - 1));
      const Ints inherited = path << kParentShift | window;  // a member XOR this has the symbol
      const Floats own_target = target + feedback_[path], cost = costs_[path];
      UNROLL for (int second = 0; second < 2; ++second) {
        const int branch = second * num_paths + path;
        const Floats value = scale * to_floats((second ? nearest : (Ints)((Words)nearest << 16)) >> 24);
        const Floats miss = own_target - value;
        ranks_[branch] = ((Ints)fused(miss * variance, miss, cost) & ~kBranchMask) | branch;
        branch_links_[branch] = inherited ^ ((second ? nearest >> 16 : nearest) & 0xff);
        branch_errors_[branch] = weight - value;
      }
    }
  }

  // Makes the better half of the branches the paths. Their costs count from the least.
  INLINE void keep_best(Index step) {
    const int num_paths = num_paths_;
    sort_(ranks_);
    sort_(ranks_ + num_paths);
    const Floats least = (Floats)(ranks_[0] & ~kBranchMask);  // no second nearest can beat the best nearest
    for (int path = 0; path < num_paths; ++path) {
      const Ints a = ranks_[path], b = path ? ranks_[2 * num_paths - 1 - path] : a;
      const Ints rank = a < b ? a : b;
      costs_[path] = (Floats)(rank & ~kBranchMask) - least;
      chosen_[path] = (rank & kBranchMask) * kLanes + lane_numbers(EachLane{});
    }
    Ints* new_links = links(step);
    for (int path = 0; path < num_paths; ++path) new_links[path] = gather(lanes(branch_links_), chosen_ + path);
  }

  // Gives each path its parent's ring, with the `shares` of its new error added.
  // A row's new rings take the spare memory, and its old ones become the spare.
  void copy_rings(Index step, const float* shares) {
    constexpr int kVectors = kHorizon / kLanes;
    const size_t count = num_paths_ * kLanes, next = (step + 1) % kHorizon;
    Floats factors[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) factors[v] = load(shares + v * kLanes);
    for (size_t row = 0; row < kLanes; ++row) {
      const float* old_rings = rings_[row];
      float* ring = rings_[kLanes];
      _Pragma("GCC unroll 4") for (size_t place = row; place < count; place += kLanes, ring += kHorizon) {
        const size_t branch = uint32_t(lanes(chosen_)[place]);
        const float* old_ring = old_rings + (branch & (count - kLanes)) * kVectors;
        const Floats error = splat(lanes(branch_errors_)[branch]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          reinterpret_cast<Floats*>(ring)[v] = fused(factors[v], error, load(old_ring + v * kLanes));
        }
      }
      std::swap(rings_[row], rings_[kLanes]);
    }
    const float* entries[kLanes];
    UNROLL for (int row = 0; row < kLanes; ++row) entries[row] = rings_[row] + next;
    for (size_t path = 0; path < count / kLanes; ++path) {
      Floats found{};
      UNROLL for (int row = 0; row < kLanes; ++row) found[row] = entries[row][path * kHorizon];
      feedback_[path] = found;
    }
  }

  const SearchCode& code_;
  const int num_paths_;
  void (*sort_)(Ints*);
  Ints* links_;               // [steps][paths], from step -1
  Ints* traced_;              // [steps]: the path that `trace_best` last went through
  float* rings_[kLanes + 1];  // for each row and a spare, [paths][kHorizon]: what a path's errors add to its targets
  LaneRows rows_;
  Floats costs_[kMostPaths];
  Floats feedback_[kMostPaths];  // the rings' entries for the next step
  Ints nearest_[kMostPaths];
  Ints chosen_[kMostPaths];  // each path's branch, as an index of `lanes`
  Ints ranks_[2 * kMostPaths], branch_links_[2 * kMostPaths];
  Floats branch_errors_[2 * kMostPaths];
};

}  // namespace NYBBLE_MODULE
