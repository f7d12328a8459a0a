"""Adds draft tokens to the works of a step, in the room that the step has left."""

from nybble_server.engine.drafts import Drafter, DraftRequest, Stream
from nybble_server.engine.messages import Load


def add_drafts(
    drafter: Drafter, streams: list[Stream], *, room: int, max_draft_tokens: int, cost: float, has_workers: bool
) -> None:
    """Draft at most `room` tokens in all. Nothing is preempted for a draft.

    `cost` is what the step's tokens take, over its fixed part. With `has_workers`, no prompt and no other step
    waits for the workers, so the drafter may use them.
    """
    requests = []
    for stream in streams:
        sequence = stream.sequence
        num_left = sequence.request.params.max_tokens - sequence.num_generated - 1
        max_tokens = min(room, max_draft_tokens, num_left)
        requests.append(DraftRequest(sequence.request.id, sequence.tokens, max_tokens, stream if has_workers else None))
    # A draft token pays if its chance times the mean cost of a token in this step is more than its own cost.
    # So a lone stream drafts boldly, and a full batch, which is bound by arithmetic, hardly at all.
    drafts = drafter.propose(requests, min_chance=cost / (1 + cost))
    for stream, proposed in zip(streams, drafts, strict=True):
        draft = proposed[:room]
        if draft and stream.reserve(len(draft)):
            room -= stream.sequence.add_draft(stream.work, draft)


def count_draft(totals: Load, num_drafted: int, num_accepted: int) -> None:
    """Add a draft that has been checked to the counters."""
    totals.num_drafts += 1
    totals.num_draft_tokens += num_drafted
    totals.num_accepted_tokens += num_accepted
    counts = totals.num_accepted_by_position
    counts += (0,) * (num_drafted - len(counts))
    totals.num_accepted_by_position = tuple(count + (position < num_accepted) for position, count in enumerate(counts))
