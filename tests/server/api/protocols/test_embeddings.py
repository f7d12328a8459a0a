"""/v1/embeddings on a real server, through the openai client."""

import json

import numpy as np
import openai
import pytest

from tests.embedders import MAX_TOKENS, save_decoder, save_embedder, texts
from tests.processes import serving
from tests.server.api.http.test_openapi import Operation


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its folder, and sentence-transformers' model."""
    folder = tmp_path_factory.mktemp("embedder")
    return folder, save_embedder(save_decoder(tmp_path_factory.mktemp("decoder")), folder)


@pytest.fixture(scope="module")
def server(embedder):
    with serving(embedder[0], "--threads=1", "--dtype=float32", "--max-num-batched-tokens=64") as server:
        yield server


def embed(server, input, **fields):
    reply = server.client.embeddings.create(model=server.name, input=input, **fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data], dtype=np.float32), reply.usage


def test_a_batch_matches_the_library_in_either_encoding(server, embedder):
    theirs, inputs = embedder[1], list(texts())
    ids = theirs.tokenizer(inputs).input_ids
    counted_before = server.metric("vllm:prompt_tokens_total")
    vectors, usage = embed(server, inputs)  # which the client asks for in base64
    np.testing.assert_allclose(vectors, theirs.encode(inputs), atol=1e-4)
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
    assert server.metric("vllm:prompt_tokens_total") - counted_before == usage.prompt_tokens
    assert server.metric("vllm:generation_tokens_total") == 0

    again, usage = embed(server, inputs, encoding_format="float")
    assert (again == vectors).all() and usage.prompt_tokens_details["cached_tokens"] >= 128
    assert (embed(server, inputs[2])[0] == vectors[2]).all()
    assert (embed(server, ids[2])[0] == vectors[2]).all()
    assert (embed(server, ids, extra_body={"own_token_ids": True})[0] == vectors).all()


def test_dimensions_prompts_and_truncation(server, embedder):
    long = texts()[-1] * 3
    extra_body = {"prompt_name": "query", "truncate_prompt_tokens": -1}
    vectors, usage = embed(server, long, dimensions=24, extra_body=extra_body)
    expected = embedder[1].encode_query([long], truncate_dim=24, normalize_embeddings=True)
    np.testing.assert_allclose(vectors, expected, atol=1e-4)
    assert usage.prompt_tokens == MAX_TOKENS == server.client.models.list().data[0].max_model_len
    assert np.linalg.norm(embed(server, "Hello", extra_body={"use_activation": False})[0]) > 2


def test_a_large_body_is_prepared_in_another_process(server):
    inputs = [f"{index % 3} {'word ' * 60}" for index in range(1000)]
    vectors, usage = embed(server, inputs, extra_body={"truncate_prompt_tokens": 3})
    assert usage.prompt_tokens == 3000 and (vectors[3:] == vectors[:-3]).all() and (vectors[0] != vectors[1]).any()
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": [[15339, 1917]]}, "check_embedding_ctx_length=False"),  # as LangChain sends a text
        ({"input": [[5, 6]]}, "check_embedding_ctx_length=False"),
        ({"input": [15339]}, "token id 15339"),
        ({"input": []}, "input is empty"),
        ({"input": ["a", ""]}, r"input\[1\] is empty"),
        ({"input": ["a", 5]}, "input is not valid"),
        ({"input": ["a"] * 2049}, "2048 at most"),
        ({"input": "word " * 200}, "maximum context length is 120 tokens"),
        ({"input": "word " * 2000}, "10000 characters"),
        ({"dimensions": 0}, "dimensions cannot be 0"),
        ({"dimensions": 5000}, "dimensions cannot be 5000"),
        ({"encoding_format": "bytes"}, "encoding_format"),
        ({"prompt_name": "passage"}, "Use one of: query, document"),
        ({"prompt_name": "query", "prompt": "a"}, "both give a prompt"),
        ({"prompt_name": "query", "input": [5]}, "get no prompt"),
        ({"truncate_prompt_tokens": 2}, "no room for text"),
        ({"truncate_prompt_tokens": 121}, "truncate_prompt_tokens cannot be 121"),
        ({"input_type": "query"}, "does not implement input_type"),
        ({"embed_dtype": "float16"}, "does not implement embed_dtype"),
        ({"cache_salt": ""}, "cache_salt"),
    ],
)
def test_a_bad_request_is_told_why(server, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        embed(server, "a", extra_body=fields)


def test_an_embedder_generates_nothing(server):
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        server.client.completions.create(model=server.name, prompt="a")
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        server.client.chat.completions.create(model=server.name, messages=[{"role": "user", "content": "a"}])
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model="text-embedding-3-small", input="a")


def test_requests_and_replies_match_their_schemas(server):
    operation = Operation(json.loads(server.request("/openapi.json")[1]), "/v1/embeddings")
    (example,) = operation.spec["requestBody"]["content"]["application/json"]["schema"]["examples"]
    for body, status in ((example, 200), ({"input": [5], "encoding_format": "base64", "user": "a"}, 200), ({}, 400)):
        assert operation.accepts(body) == (status == 200)
        assert operation.check_reply(*server.request("/v1/embeddings", json.dumps(body).encode())) == status
