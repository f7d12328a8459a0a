"""The OpenAI client and raw sockets against a real server."""

import http.client
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import psutil
import pydantic
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from nybble_server.api.protocols.chat import ChatBody
from nybble_server.api.protocols.completions import CompletionBody
from tests.models import random_ids, transformers_logprobs
from tests.processes import serving, wait_for

CONTEXT = 60_000  # so that an answer can go on for far longer than a test waits
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT - 10, "ignore_eos": True}
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def model(long):
    return long


@pytest.fixture(scope="module")
def server(model):
    with serving(
        model, "--served-model-name", "tiny", "--max-num-seqs", 4, "--device", "cpu", "--dtype", "float32"
    ) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


def post(server, body, path="/v1/completions"):
    status, data = server.request(path, body if isinstance(body, bytes) else json.dumps(body).encode())
    return status, json.loads(data)


def send(server, body):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def test_models_and_probes(server):
    (card,) = server.client.models.list()
    assert (card.id, card.max_model_len) == ("tiny", CONTEXT)
    assert [server.request(path)[0] for path in ("/livez", "/readyz", "/health")] == [200] * 3


def test_the_four_prompt_forms_agree(server, tokenizer):
    texts = ["one thing", "and another"]
    ids = [tokenizer.encode(text) for text in texts]
    replies = [server.client.completions.create(prompt=p, **GREEDY) for p in (texts, ids, texts[1], ids[1])]
    answers = [[choice.text for choice in reply.choices] for reply in replies]
    assert answers[0] == answers[1] and answers[2] == answers[3] == answers[0][1:]
    usage = replies[0].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (sum(map(len, ids)), 2 * 16)


def test_n_samples_are_seeded_apart_and_count_their_prompt_once(server):
    def sample(prompt, **fields):
        return post(server, {"prompt": prompt, "ignore_eos": True, **fields})[1]

    reply = sample([[5, 6], [7]], n=3, seed=10)
    texts = [choice["text"] for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6)) and len(set(texts)) == 6
    assert reply["usage"].items() >= {"prompt_tokens": 3, "completion_tokens": 96, "total_tokens": 99}.items()
    assert sample([7], seed=12)["choices"][0]["text"] == texts[5]
    assert sample([7], seed=-1)["choices"] != sample([7], seed=-1)["choices"]


def test_a_chat_stream_has_the_documented_order_and_the_unstreamed_text(server, tokenizer):
    request = {"messages": HELLO, "max_completion_tokens": 40, "max_tokens": 2, **GREEDY}
    whole = server.client.chat.completions.create(**request)
    first, *middle, last = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert first.choices[0].delta.role == "assistant" and not any(chunk.choices[0].delta.role for chunk in middle)
    assert "".join(chunk.choices[0].delta.content for chunk in middle) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in middle] == [None] * 39 + ["length"]
    assert (last.choices, last.usage, last.id, last.object) == ([], whole.usage, first.id, "chat.completion.chunk")
    assert whole.usage.prompt_tokens == len(
        tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    )


def test_events_are_framed_for_load_tools(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "a", "max_tokens": 3, "ignore_eos": True, "stream": True, "stream_options": options}
    response = send(server, body | {"logprobs": None, "top_p": None, "some_future_field": 1}).getresponse()
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, end = response.read().split(b"\n\n")
    assert (done, end) == (b"data: [DONE]", b"")
    assert [json.loads(e.removeprefix(b"data: "))["usage"]["completion_tokens"] for e in events] == [1, 2, 3, 3]


def test_content_parts_and_the_developer_role(server):
    def answer(role, content):
        messages = [{"role": role, "content": "Be brief"}, {"role": "user", "content": content}]
        return server.client.chat.completions.create(messages=messages, max_tokens=9, **GREEDY).choices[0].message

    assert answer("developer", [{"type": "text", "text": "Hello"}]) == answer("system", "Hello")


def test_no_part_of_a_stop_string_leaks_and_a_near_miss_is_released(server, tokenizer):
    words = {id_: 100 for id_ in range(300, 390) if tokenizer.decode(id_).isascii()}
    request = {"prompt": "a", "max_tokens": 20, "logit_bias": words, "logprobs": 0, **GREEDY}
    plain = server.client.completions.create(**request).choices[0]
    stop = "".join(plain.logprobs.tokens[6:9])[1:-1]
    for stop, text, reason in [(stop, plain.text.partition(stop)[0], "stop"), (stop[:-1] + "§", plain.text, "length")]:  # noqa: B020
        chunks = [chunk.choices[0] for chunk in server.client.completions.create(**request, stop=stop, stream=True)]
        whole = server.client.completions.create(**request, stop=["§§", stop]).choices[0]
        assert "".join(chunk.text for chunk in chunks) == whole.text == text
        assert chunks[-1].finish_reason == whole.finish_reason == reason


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_a_plain_forward_pass_does(server, model, max_tokens):
    ids = random_ids(150)  # more than one step's worth of logits
    logprobs = (
        server.client.completions.create(prompt=ids, echo=True, logprobs=1, max_tokens=max_tokens, **GREEDY)
        .choices[0]
        .logprobs
    )
    expected = transformers_logprobs(model, ids)
    assert len(logprobs.tokens) == len(logprobs.text_offset) == 150 + max_tokens
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0], logprobs.text_offset[0]) == (None, None, 0)
    assert logprobs.token_logprobs[1:150] == pytest.approx(expected[range(149), ids[1:]].tolist(), abs=1e-3)
    best = [max(top.values()) for top in logprobs.top_logprobs[1:]]
    assert best == pytest.approx(expected.amax(-1)[: len(best)].tolist(), abs=1e-3)
    assert not max_tokens or logprobs.token_logprobs[-1] == best[-1]


def test_echo_starts_with_the_prompt_and_offsets_point_into_the_text(server):
    choice = server.client.completions.create(
        prompt="the old road", echo=True, logprobs=0, max_tokens=0, **GREEDY
    ).choices[0]
    assert choice.text == "the old road"
    assert all(map(choice.text.startswith, choice.logprobs.tokens, choice.logprobs.text_offset))


@pytest.mark.parametrize("alternatives", [None, 5])
def test_chat_logprobs_carry_the_bytes_of_partial_characters(server, tokenizer, alternatives):
    bias = dict.fromkeys(tokenizer.encode("é漢"), 100)
    request = {"messages": HELLO, "max_tokens": 60, "logit_bias": bias, "logprobs": True, "top_logprobs": alternatives}
    choice = server.client.chat.completions.create(model="tiny", seed=0, temperature=2, **request).choices[0]
    entries = choice.logprobs.content
    assert [len(entry.top_logprobs) for entry in entries] == [alternatives or 0] * 60
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == choice.message.content
    assert "é" in choice.message.content


class Order(pydantic.BaseModel):
    class Item(pydantic.BaseModel):
        size: Literal["small", "large"]
        count: int = pydantic.Field(ge=1, le=9)

    items: list[Item] = pydantic.Field(max_length=2)
    note: str = pydantic.Field(max_length=5)
    paid: bool | None


def test_a_random_model_that_loves_white_space_still_fills_a_schema(server, tokenizer):
    ask = {"model": "tiny", "messages": HELLO, "max_tokens": 200, "n": 4, "seed": 0}
    ask["logit_bias"] = dict.fromkeys(tokenizer.convert_tokens_to_ids(["Ġ", "Ċ", "ĉ"]), 100)
    reply = server.client.chat.completions.parse(**ask, response_format=Order)
    assert all(isinstance(choice.message.parsed, Order) for choice in reply.choices)
    loose = {"type": "json_schema", "json_schema": {"name": "order", "schema": Order.model_json_schema()}}
    for choice in server.client.chat.completions.create(**ask, response_format=loose).choices:
        assert json.loads(choice.message.content) == Order.model_validate_json(choice.message.content).model_dump()

    ask["logit_bias"] = dict.fromkeys(tokenizer.convert_tokens_to_ids(['"', "}"]), 10)
    for choice in server.client.chat.completions.create(**ask, response_format={"type": "json_object"}).choices:
        assert isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "Order"}}])
def test_a_random_model_makes_a_valid_call_when_forced(server, tool_choice):
    ask = {"model": "tiny", "messages": HELLO, "max_tokens": 2000, "n": 3, "seed": 0, "tool_choice": tool_choice}
    with server.client.chat.completions.stream(**ask, tools=[openai.pydantic_function_tool(Order)]) as stream:
        for choice in stream.get_final_completion().choices:
            assert {type(call.function.parsed_arguments) for call in choice.message.tool_calls} == {Order}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"choice": ["yes", 'n"é']}}, 'yes|n"é'),
        ({"guided_regex": r"[0-9]{2}/[a-c]"}, r"\d\d/[a-c]"),
        ({"guided_json": '{"enum": [7]}'}, "7"),
        ({"structured_outputs": {"grammar": 'root ::= "a" [bc]'}}, "a[bc]"),
    ],
)
def test_vllms_own_formats(server, fields, pattern):
    assert re.fullmatch(pattern, post(server, {"prompt": "a"} | fields)[1]["choices"][0]["text"])


def test_a_schema_that_cannot_be_enforced_is_refused_before_the_stream(server):
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "a", "strict": True, "schema": {"type": "array", "uniqueItems": True}},
    }
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.client.chat.completions.create(model="tiny", messages=HELLO, response_format=wanted, stream=True)


def test_a_repeated_prompt_reports_cached_tokens_unless_its_salt_differs(server):
    def num_cached(salt):
        usage = post(server, {"prompt": random_ids(70, 99), "n": 2, "max_tokens": 1, "cache_salt": salt})[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [num_cached(salt) for salt in "aab"] == [0, 64, 0]


def test_the_tokenizer_routes_agree_with_transformers_and_with_generation(server, tokenizer):
    text = "Grüße <|end|>"
    reply = post(server, {"prompt": text, "return_token_strs": True}, "/tokenize")[1]
    ids = tokenizer.encode(text)
    assert reply == {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids, "token_strs": tokenizer.tokenize(text)}
    assert post(server, {"tokens": ids}, "/detokenize") == (200, {"prompt": text})
    assert (
        post(server, {"tokens": [400]}, "/detokenize")[0]
        == post(server, {"prompt": "a" * 3_000_000}, "/tokenize")[0]
        == 400
    )
    info = json.loads(server.request("/tokenizer_info")[1])
    assert (info["eos_token"], info["bos_token"], info["chat_template"]) == ("<|end|>", None, tokenizer.chat_template)

    chat = post(server, {"messages": HELLO, "max_tokens": 5, "return_token_ids": True}, "/v1/chat/completions")[1]
    assert chat["prompt_token_ids"] == post(server, {"messages": HELLO}, "/tokenize")[1]["tokens"]
    (choice,) = chat["choices"]
    assert tokenizer.decode(choice["token_ids"], skip_special_tokens=True) == choice["message"]["content"]


def test_many_clients_get_the_answers_that_they_get_alone(server):
    def ask(seed):
        return post(server, {"prompt": random_ids(5 + 40 * seed, seed), "seed": seed, "logprobs": 1})[1]["choices"]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == [ask(seed) for seed in range(16)]


def test_the_answer_is_cut_at_the_end_of_the_context(tiny):
    with serving(tiny, "--max-model-len", 32) as small:
        reply = post(small, {"prompt": [5] * 30, "max_tokens": 32000, "ignore_eos": True})[1]
        assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (32, "length")
        assert post(small, {"prompt": [5] * 99, "truncate_prompt_tokens": 8})[1]["usage"]["prompt_tokens"] == 8
        with pytest.raises(openai.BadRequestError, match=r"maximum context length is 32 tokens.*has \d+ tokens"):
            small.client.chat.completions.create(model=small.name, messages=HELLO * 20, stream=True)


BAD = [
    *(({"prompt": prompt}, "prompt") for prompt in ("", [""], [], [[]], [400], [-1], [1.5], ["a", 3], None)),
    ({"prompt": [5] * CONTEXT}, "prompt"),
    ({"prompt": "a" * 4_000_000}, "prompt"),
    ({"prompt": ["a"] * 600, "n": 2}, "prompt"),
    *(({"max_tokens": value}, "max_tokens") for value in (0, -1, 10**30, "many")),
    *(({"temperature": value}, "temperature") for value in (-0.1, 2.1, float("nan"))),
    *(({"logit_bias": value}, "logit_bias") for value in ({"400": 1}, {"a": 1}, {"1": float("nan")})),
    *(({"stop": value}, "stop") for value in ("", ["a"] * 65, "a" * 2000)),
    *(({name: 10**30}, name) for name in ("n", "seed", "top_k", "top_p", "min_p", "logprobs", "min_tokens", "best_of")),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"stop_token_ids": [10**30]}, "stop_token_ids"),
    ({"stream_options": {"include_usage": True}}, "stream_options"),
    ({"suffix": "b"}, "suffix"),
    ({"priority": 10**30}, "priority"),
    ({"cache_salt": ""}, "cache_salt"),
    ({"unknown": json.loads("[" * 64 + "]" * 64)}, None),
    ({"unknown": [[]] * 500_000}, None),
]
BAD_CHATS = [
    *(({"messages": value}, "messages") for value in ([], "hi", [{"role": "user"}], [{"role": "x", "content": "a"}])),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages"),
    ({"top_logprobs": 2}, "top_logprobs"),
    *(({"response_format": value}, "response_format") for value in ({"type": "xml"}, {"type": "json_schema"}, "json")),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "a" * 300_000}}}},
        "response_format",
    ),
    ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "structured_outputs"),
    *(({"tools": [{"function": {"name": name}} for name in names]}, "tools") for names in ("aa", ['"'], ["f"] * 513)),
    *(({"tool_choice": value}, "tool_choice") for value in ("required", "any", {"function": {"name": "absent"}})),
    ({"sanitize_control_tokens": False}, "sanitize_control_tokens"),
    ({"messages": HELLO * 10_001}, "messages"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
]


def test_bad_requests_get_a_4xx_and_disturb_no_stream(server):
    stream = send(server, ENDLESS | {"stream": True}).getresponse()
    for path, good, cases in [
        ("/v1/completions", {"prompt": "a"}, BAD),
        ("/v1/chat/completions", {"messages": HELLO}, BAD_CHATS),
    ]:
        for fields, param in cases:
            status, reply = post(server, good | fields, path)
            assert (status, reply["error"]["param"], reply["error"]["type"]) == (400, param, "invalid_request_error")
    for body in (b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud80"}', b'{"prompt":' + b"[" * 9999):
        assert post(server, body)[0] == 400
    assert post(server, {"prompt": [5] * 9000, "n": 1000})[0] == 413
    assert post(server, {"prompt": "a"}, "/v1/nothing")[1]["error"]["message"].startswith("Not Found")
    with pytest.raises(openai.NotFoundError, match="Use 'tiny'"):
        server.client.completions.create(model="other", prompt="a")
    assert server.metric("nybble_requests_running") == 1 and b"choices" in stream.readline()
    stream.close()


def test_a_body_past_the_limit_is_refused_before_it_has_arrived(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 999999999\r\n\r\n{")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_header_without_end_is_refused(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /livez HTTP/1.1\r\nX: " + b"a" * (1 << 20))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 30) | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "7"]), inner),
    max_leaves=4,
)


@settings(max_examples=300)
@given(
    st.booleans(),
    st.dictionaries(st.sampled_from(sorted(ChatBody.model_fields | CompletionBody.model_fields)), VALUES, max_size=3),
)
def test_no_value_of_any_field_gives_a_500(server, chat, fields):
    lengths = {name: 2 for name in ("max_tokens", "max_completion_tokens") if fields.get(name) is None}
    body = {"prompt": "a", "messages": HELLO} | fields | lengths
    assert server.request("/v1/chat/completions" if chat else "/v1/completions", json.dumps(body).encode())[0] < 500


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_frees_the_blocks_whether_running_or_queued(server, stream):
    server.wait_until_idle()
    aborted = server.metric("nybble_requests_total", finish_reason="abort")
    connections = [send(server, ENDLESS | {"stream": stream}) for _ in range(6)]
    wait_for(lambda: (server.metric("nybble_requests_running"), server.metric("nybble_requests_waiting")) == (4, 2))
    assert server.metric("nybble_kv_cache_usage_ratio") > 0
    for connection in connections:
        connection.close()
    server.wait_until_idle()
    assert server.metric("nybble_requests_total", finish_reason="abort") == aborted + 6
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 6
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "gpu_cache_usage_perc"):
        assert server.metric(f"vllm:{name}", model_name="tiny", engine="0") == 0
    for kind in ("prompt", "generation"):
        assert server.metric(f"vllm:request_{kind}_tokens_sum") == server.metric(f"vllm:{kind}_tokens_total") > 0


def test_metrics_count_one_request_exactly(server):
    expected = {
        "nybble_time_to_first_token_seconds_count": 1,
        "nybble_inter_token_latency_seconds_count": 6,
        "nybble_request_queue_time_seconds_count": 1,
        "nybble_e2e_request_latency_seconds_count": 1,
        "nybble_prompt_tokens_total": 3,
        "nybble_generation_tokens_total": 7,
        "nybble_requests_total": 1,
        **{f"vllm:{name}_seconds_count": 1 for name in ("time_to_first_token", "e2e_request_latency")},
        **{f"vllm:request_{phase}_time_seconds_count": 1 for phase in ("queue", "inference", "prefill", "decode")},
        **{f"vllm:{name}_seconds_count": 6 for name in ("inter_token_latency", "time_per_output_token")},
        "vllm:request_time_per_output_token_seconds_count": 1,
        "vllm:request_params_max_tokens_sum": 7,
        "vllm:request_params_n_sum": 1,
        "vllm:prefix_cache_queries_total": 3,
        "vllm:request_success_total": 1,
    }
    server.wait_until_idle()
    before = server.metrics(expected)
    server.client.completions.create(prompt=[5, 6, 7], max_tokens=7, **GREEDY)
    assert {name: value - before[name] for name, value in server.metrics(expected).items()} == expected
    assert server.metric("nybble_info", backend="cpu", model_name="tiny") == 1
    assert server.metric("vllm:cache_config_info", block_size="16") == 1
    assert server.metric("vllm:iteration_tokens_total_sum") >= server.metric("vllm:iteration_tokens_total_count") > 0


def test_memory_adds_up_to_what_the_os_reports(server, model):
    server.wait_until_idle()
    labels = {"rank": "0", "device": "cpu"}
    uses = {use: server.metric("nybble_memory_bytes", use=use, **labels) for use in ("weights", "kv", "other")}
    engine_bytes = max(child.memory_info().rss for child in psutil.Process(server.process.pid).children())
    assert min(uses.values()) > 0 and sum(uses.values()) == pytest.approx(engine_bytes, rel=0.02)
    assert server.metric("nybble_memory_peak_bytes", **labels) >= sum(uses.values())
    assert uses["weights"] == pytest.approx((model / "model.safetensors").stat().st_size, rel=0.35)


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's memory map")
def test_the_http_process_has_not_loaded_torch(server):
    assert not any("libtorch" in region.path for region in psutil.Process(server.process.pid).memory_maps())
