"""Streamed chats for Locust. "first token" and "whole answer" are the rows to read: the POST's ends at the headers."""

import argparse
import json
import random
import time
from collections.abc import Iterable

from locust import HttpUser, between, events, task
from requests import RequestException


@events.init_command_line_parser.add_listener
def add_flags(parser: argparse.ArgumentParser) -> None:
    """The key is a flag of this run, and stays out of the web form, in which the host can be changed."""
    parser.add_argument("--api-key", default="", include_in_web_ui=False, help="The key of the server at --host.")


class ChatUser(HttpUser):
    """A user who asks for a short story, reads the whole stream, and pauses."""

    wait_time = between(0.1, 1)

    def on_start(self) -> None:
        key = self.environment.parsed_options.api_key
        if key:
            self.client.headers["Authorization"] = f"Bearer {key}"

    @task
    def chat(self) -> None:
        question = f"Tell a story about the number {random.randrange(10**6)}."
        body = {"messages": [{"role": "user", "content": question}], "max_tokens": 64, "stream": True}
        start_s = time.perf_counter()
        with self.client.post(
            "/v1/chat/completions", json=body, stream=True, timeout=300, catch_response=True
        ) as reply:
            try:
                reply.raise_for_status()
                first_s = read_answer(reply.iter_lines(chunk_size=None))
            except (RequestException, ValueError) as error:
                reply.failure(error)
                return
        for name, moment_s in (("first token", first_s), ("whole answer", time.perf_counter())):
            self.environment.events.request.fire(
                request_type="stream", name=name, response_time=1000 * (moment_s - start_s), response_length=0
            )


def read_answer(lines: Iterable[bytes]) -> float:
    """When the first text came. Raises unless the stream is whole."""
    first_s = None
    is_whole = False
    for line in lines:
        if line == b"data: [DONE]":
            is_whole = True
        elif line.startswith(b"data: "):
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise ValueError(chunk["error"]["message"])
            deltas = [choice["delta"] for choice in chunk["choices"]]
            if first_s is None and any(delta.get("content") or delta.get("reasoning") for delta in deltas):
                first_s = time.perf_counter()
    if first_s is None or not is_whole:
        raise ValueError("The stream was empty or cut short.")
    return first_s
