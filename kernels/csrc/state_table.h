// Where the sequences of a step read and store their recurrent states. batch.py explains the fields.
#pragma once
#include "vectors.h"

namespace NYBBLE_MODULE {

constexpr Index kNoSlot = -1;  // NO_SLOT in batch.py

// One sequence's part of a step.
struct StateEntry {
  Index begin, first_draft, end;  // its rows
  Index source, num_accepted, slot;
};

struct StateTable {
  const int32_t *starts, *sources, *slots, *num_accepted, *num_drafts;

  // The number of entries before any padding.
  Index size(Index num_tokens) const {
    Index count = 0;
    while (starts[count] < num_tokens && slots[count] != kNoSlot) ++count;
    return count;
  }

  StateEntry operator[](Index i) const {
    return {starts[i], starts[i + 1] - num_drafts[i], starts[i + 1], sources[i], num_accepted[i], slots[i]};
  }
};

}  // namespace NYBBLE_MODULE
