"""The chat page's Markdown is safe whatever a model writes, and the same however it is cut into requests."""

import json
from html.parser import HTMLParser

from hypothesis import given
from hypothesis import strategies as st

from nybble_server.api.http.markdown import MAX_BYTES, render
from tests.processes import request
from tests.server.api.scripted import scripted

_BLOCKS = ["\n", "\n", "\n\n", "- ", "1. ", "2", ". ", "> ", "# ", "    ", "```", "---", "a|b\n-|-\n", "[a]: http://b"]
_INLINE = ["word", " ", "*", "`", "[a]", "![a]", "(http://b)", "(javascript:c)", "(/d)", "<script>", "<img src=a>"]
texts = st.lists(st.sampled_from(_BLOCKS + _INLINE), max_size=40).map("".join)


def html_of(text):
    rendering = render(text)
    return rendering["settled"] + rendering["rest"]


@given(texts)
def test_no_text_gives_an_element_that_runs_or_loads_anything(text):
    class Checker(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag not in ("script", "img")
            for name, value in attributes:
                assert name in ("start", "rel", "target") or (name, value) == ("href", "http://b")

    Checker().feed(html_of(text))


@given(texts, texts)
def test_what_has_settled_stays_as_it_is_whatever_follows(start, more):
    first = render(start)
    unsettled = start.split("\n", first["num_settled_lines"])[-1]
    assert first["settled"] + html_of(unsettled + more) == html_of(start + more)


def test_html_stays_text():
    assert html_of("List<int> <b>a</b>") == "<p>List&lt;int&gt; &lt;b&gt;a&lt;/b&gt;</p>\n"


def test_the_route_needs_the_key_and_has_limits(tmp_path, monkeypatch):
    with scripted(tmp_path, "qwen3", api_key="k") as model:
        url, key = f"{model.url}/markdown", {"x-api-key": "k"}
        assert json.loads(request(url, b"*a*\xff", key)[1])["rest"] == "<p><em>a</em>\ufffd</p>\n"
        assert request(url, b"a")[0] == 401
        assert [request(url, b"a" * size, key)[0] for size in (MAX_BYTES, MAX_BYTES + 1)] == [200, 413]
        assert json.loads(request(url, b"*a*\n\n" * 1000, key)[1]) == render("*a*\n\n" * 1000)
        monkeypatch.setattr("nybble_server.api.http.markdown._MAX_WAITING", 0)
        assert request(url, b"a", key)[0] == 429
