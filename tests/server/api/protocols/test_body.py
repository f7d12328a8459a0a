"""Decoding a request's body."""

import json

from hypothesis import given
from hypothesis import strategies as st

from nybble_server.api.protocols.body import read_json

PIECES = ["\ud83d", "\ude00", "😀", "\\", "ud83d", "\\ude00", '"', "é"]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_half_a_surrogate_pair_becomes_a_replacement_character(text):
    mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert read_json(bytearray(json.dumps({text: [text]}).encode())) == {mended: [mended]}
