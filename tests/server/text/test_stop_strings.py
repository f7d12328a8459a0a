from hypothesis import given
from hypothesis import strategies as st

from nybble_server.text.stop_strings import StopScanner


@given(
    st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5), max_size=3), st.booleans()
)
def test_any_split_of_a_text_stops_where_the_whole_does(pieces, stops, include):
    text = expected = "".join(pieces)
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include else end - max(lengths)]

    scanner, sent = StopScanner(tuple(stops), include_stop=include), ""
    for piece in pieces:
        safe, stop = scanner.feed(piece)
        sent += safe
        if stop:
            break
    assert sent + scanner.flush() == expected


def test_text_that_cannot_become_a_stop_is_not_held():
    scanner = StopScanner(("END",), include_stop=False)
    assert [scanner.feed(piece)[0] for piece in ("a E", "N", "x", "y")] == ["a ", "", "ENx", "y"]


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=4))
def test_exactly_the_longest_beginning_of_a_stop_is_held(pieces, stops):
    scanner, text = StopScanner(tuple(stops), include_stop=False), "".join(pieces)
    for piece in pieces:
        scanner.feed(piece, armed=False)
    beginnings = [stop[:length] for stop in stops for length in range(len(stop))]
    assert scanner.flush() == max(filter(text.endswith, beginnings), key=len)
