// The search for a trellis weight's symbols, a lane at a time, with each lane's errors fed to the lanes after it.
// Its reference is `_search_by_lanes` in nybble_quantize/methods/trellis.py. A position counts inputs in that order.
//
// The feedback between lanes takes K / 2 products a weight, which at a real width costs more than the beam. So it
// multiplies bytes: the shares are rounded to 8 bits and the errors to 7, in chunks that have their own steps. The
// rounding moves a target by about a fiftieth of its feedback.
//
// A task takes a few panels of kLanes rows through all lanes. No sum crosses rows, and their order is fixed.
#pragma once
#include <memory>

#include "pool.h"
#include "trellis_beam.h"

namespace NYBBLE_MODULE {

constexpr int kTrellisLanes = 8;

// The arguments of a search. `variances` and `lower` go by position, and the rest by input.
struct TrellisProblem {
  Rows weights, scales;
  Index num_rows, group_size;
  const float* variances;
  const float* lower;  // [K][K], or null for a search without feedback
  int num_paths;
  uint8_t* symbols;  // [N][K], the result
};

// Some consecutive positions of one lane, and the shares of their errors that each later lane's targets take.
class FeedbackChunk {
 public:
  static constexpr Index kMostLength = 256;

  // Feeds the targets from `first_target` to K.
  FeedbackChunk(Index begin, Index length, Index first_target, Index num_inputs)
      : begin_(begin),
        length_(length),
        stride_(round_up(length, 4 * kLanes)),
        first_target_(first_target),
        num_targets_(num_inputs - first_target),
        shares_(new int8_t[round_up(num_targets_, kIntTokens) * stride_]),
        steps_(round_up(num_targets_, kIntTokens)),
        offsets_(steps_.size()) {}

  // Takes its shares from the [K][K] factor.
  void round_shares(const float* lower, Index num_inputs) {
    std::fill(&shares_[0] + num_targets_ * stride_, &shares_[0] + steps_.size() * stride_, 0);
    for (Index target = 0; target < num_targets_; ++target) {
      const float* row = lower + (first_target_ + target) * num_inputs + begin_;
      for (Index j = 0; j < length_; j += 16) __builtin_prefetch(row + 2 * num_inputs + j);
      Ints magnitudes{}, sum{};
      for (Index j = 0; j < length_; j += kLanes) magnitudes = larger_magnitude(magnitudes, load(row + j, length_ - j));
      steps_[target] = largest_magnitude(magnitudes) / 127;
      const float inverse = 1 / steps_[target];
      for (Index j = 0; j < stride_; j += 4 * kLanes) {
        Ints rounded[4];
        UNROLL for (int i = 0; i < 4; ++i) {
          const Index k = j + i * kLanes;
          rounded[i] = k < length_ ? nearest(load(row + k, length_ - k) * inverse) : Ints{};
          sum += rounded[i];
        }
        store_chars(&shares_[target * stride_ + j], rounded);
      }
      offsets_[target] = -kZero * lane_sum(sum);
    }
  }

  // Adds the feedback of kIntPanels panels' errors to their targets. Both go by position, and panels are `gap` apart.
  // The targets have room for kIntTokens more.
  void feed(const Floats* errors, Floats* targets, Index gap) const {
    const Index num_quads = ceil_div(length_, 4);
    Words quads[kMostLength / 4][kIntPanels];
    Floats error_steps[kIntPanels];
    for (int p = 0; p < kIntPanels; ++p) error_steps[p] = round_errors(errors + p * gap + begin_, &quads[0][p]);

    for (Index target = 0; target < num_targets_; target += kIntTokens) {
      const int8_t* shares = &shares_[target * stride_];
      Ints dots[kIntTokens][kIntPanels] = {};
      for (Index quad = 0; quad < num_quads; ++quad) {
        UNROLL for (int t = 0; t < kIntTokens; ++t) {
          const Words four = Words{} + read<uint32_t>(shares + t * stride_ + 4 * quad);
          UNROLL for (int p = 0; p < kIntPanels; ++p) dots[t][p] = add_products(dots[t][p], quads[quad][p], four);
        }
      }
      UNROLL for (int t = 0; t < kIntTokens; ++t) {
        UNROLL for (int p = 0; p < kIntPanels; ++p) {
          Floats& sum = targets[p * gap + first_target_ + target + t];
          sum = fused(to_floats(dots[t][p] + offsets_[target + t]), error_steps[p] * steps_[target + t], sum);
        }
      }
    }
  }

 private:
  static constexpr int kZero = 64;  // the dot instructions want one unsigned operand

  static INLINE Ints add_products(Ints sum, Words errors, Words shares) {
    if constexpr (Dot<7>::kRun > 1) return Dot<7>::add(sum, errors, shares);  // its sums are 32 bits wide already
    return in_order(sum + Dot<7>::widen(Dot<7>::add(Ints{}, errors, shares)));
  }

  // Writes a panel's errors as a byte each, to every kIntPanels-th vector. Returns each row's step.
  Floats round_errors(const Floats* errors, Words* quads) const {
    Ints magnitudes = (Ints)splat(1e-20f);
    for (Index j = 0; j < length_; ++j) magnitudes = larger_magnitude(magnitudes, errors[j]);
    const Floats steps = (Floats)magnitudes / (kZero - 1), inverse = 1 / steps;
    for (Index j = 0; j < length_; j += 4) {
      Words four{};
      for (int i = 0; i < 4 && j + i < length_; ++i) four |= (Words)(nearest(errors[j + i] * inverse) + kZero) << 8 * i;
      quads[j / 4 * kIntPanels] = four;
    }
    return steps;
  }

  Index begin_, length_, stride_;
  Index first_target_, num_targets_;
  std::unique_ptr<int8_t[]> shares_;  // [targets][stride_]
  std::vector<float> steps_;
  std::vector<int32_t> offsets_;  // what takes kZero off the errors again
};

// One search, cut into tasks.
class TrellisSearch {
 public:
  TrellisSearch(const TrellisProblem& problem, const SearchCode& code)
      : problem_(problem), code_(code), num_inputs_(problem.weights.width) {
    for (int lane = 0; lane < kTrellisLanes; ++lane) {
      starts_[lane + 1] = starts_[lane] + (num_inputs_ + kTrellisLanes - 1 - lane) / kTrellisLanes;
    }
    if (!problem.lower) return;
    rings_.resize(num_inputs_ * kHorizon);
    is_sensitive_.resize(num_inputs_);
    for (int lane = 0; lane < kTrellisLanes; ++lane) {
      arrange_rings(shared(lane), rings_.data() + starts_[lane] * kHorizon);
      mark_sensitive(shared(lane), is_sensitive_.data() + starts_[lane]);
      const Index end = starts_[lane + 1];
      for (Index begin = starts_[lane]; begin < end && end < num_inputs_; begin += FeedbackChunk::kMostLength) {
        chunks_[lane].emplace_back(begin, std::min(FeedbackChunk::kMostLength, end - begin), end, num_inputs_);
      }
    }
  }

  void run(Pool& pool) {
    std::vector<FeedbackChunk*> all;
    for (std::vector<FeedbackChunk>& chunks : chunks_) {
      for (FeedbackChunk& chunk : chunks) all.push_back(&chunk);
    }
    pool.run(all.size(), [&](Index i) { all[i]->round_shares(problem_.lower, num_inputs_); });
    pool.run(ceil_div(problem_.num_rows, kIntPanels * kLanes), [&](Index task) { search_panels(task * kIntPanels); });
  }

 private:
  Lane shared(int lane) const {
    const Index start = starts_[lane], length = starts_[lane + 1] - start;
    if (!problem_.lower) return {length, problem_.variances + start, nullptr, 0, nullptr, nullptr};
    const float* square = problem_.lower + start * (num_inputs_ + 1);
    const float* rings = rings_.data() + start * kHorizon;
    return {length, problem_.variances + start, square, num_inputs_, rings, is_sensitive_.data() + start};
  }

  // Searches kIntPanels panels.
  void search_panels(Index first_panel) const {
    const Index most_steps = starts_[1], gap = num_inputs_ + kIntTokens;
    // By position: the feedback so far, which a lane's errors replace.
    Floats* pending = scratch<Floats, TrellisSearch>(kIntPanels * gap + 3 * most_steps);
    Floats *weights = pending + kIntPanels * gap, *scales = weights + most_steps, *targets = scales + most_steps;
    Ints* symbols = scratch<Ints, TrellisSearch>(most_steps);
    std::fill_n(pending, kIntPanels * gap, Floats{});
    Beam beam(code_, problem_.num_paths, most_steps);

    for (int lane = 0; lane < kTrellisLanes; ++lane) {
      const Lane steps = shared(lane);
      for (Index p = 0; p < kIntPanels && (first_panel + p) * kLanes < problem_.num_rows; ++p) {
        Floats* own = pending + p * gap + starts_[lane];
        read_lane(first_panel + p, lane, weights, scales);
        for (Index step = 0; step < steps.length; ++step) targets[step] = weights[step] + own[step];
        beam.search(steps, {weights, scales, targets, symbols, own});
        write_lane(first_panel + p, lane, symbols);
      }
      for (const FeedbackChunk& chunk : chunks_[lane]) chunk.feed(pending, pending, gap);
    }
  }

  // A panel's weights and scales at each step of a lane. Rows past the end repeat the last.
  void read_lane(Index panel, int lane, Floats* weights, Floats* scales) const {
    const float *weight_rows[kLanes], *scale_rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const Index row = std::min(panel * kLanes + i, problem_.num_rows - 1);
      weight_rows[i] = problem_.weights[row];
      scale_rows[i] = problem_.scales[row];
    }
    for (Index group = 0, k = lane; k < num_inputs_; ++group) {
      Floats group_scales{};
      UNROLL for (int i = 0; i < kLanes; ++i) group_scales[i] = scale_rows[i][group];
      for (; k < std::min(num_inputs_, (group + 1) * problem_.group_size); k += kTrellisLanes, ++weights, ++scales) {
        UNROLL for (int i = 0; i < kLanes; ++i) (*weights)[i] = weight_rows[i][k];
        *scales = group_scales;
      }
    }
  }

  void write_lane(Index panel, int lane, const Ints* symbols) const {
    const Index length = starts_[lane + 1] - starts_[lane];
    for (Index i = 0; i < kLanes && panel * kLanes + i < problem_.num_rows; ++i) {
      uint8_t* row = problem_.symbols + (panel * kLanes + i) * num_inputs_ + lane;
      for (Index step = 0; step < length; ++step) row[step * kTrellisLanes] = symbols[step][i];
    }
  }

  const TrellisProblem problem_;
  const SearchCode& code_;
  const Index num_inputs_;
  Index starts_[kTrellisLanes + 1] = {};  // the first position of each lane
  std::vector<float> rings_;
  std::vector<uint8_t> is_sensitive_;
  std::vector<FeedbackChunk> chunks_[kTrellisLanes];
};

}  // namespace NYBBLE_MODULE
