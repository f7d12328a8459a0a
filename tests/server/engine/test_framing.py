from nybble_server.engine.framing import FrameDecoder, frame
from nybble_server.engine.messages import Abort, Request, ToEngine
from nybble_server.engine.sampling_params import SamplingParams


def decode_in_pieces(data, size):
    decoder = FrameDecoder(ToEngine)
    return [message for start in range(0, len(data), size) for message in decoder.feed(data[start : start + size])]


def test_messages_survive_any_split_of_their_bytes():
    messages = [Request(id=1, prompt=[5], params=SamplingParams(seed=2**64 - 1, logit_bias={3: -1.5})), Abort(1)]
    data = b"".join(map(frame, messages))
    for size in range(1, len(data) + 1):
        assert decode_in_pieces(data, size) == messages


def test_a_message_may_be_far_longer_than_one_read():
    messages = [Request(id=1, prompt=list(range(1_000_000)), params=SamplingParams()), Abort(1)]
    assert decode_in_pieces(b"".join(map(frame, messages)), 1 << 16) == messages
