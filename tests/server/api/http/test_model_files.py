"""A server reads a model's files once, at start-up."""

import shutil

from tests.processes import serving


def test_a_server_needs_none_of_its_files_once_it_is_ready(tiny_copy):
    with serving(tiny_copy) as server:
        shutil.rmtree(tiny_copy)
        messages = [{"role": "user", "content": "Hello"}]
        reply = server.client.chat.completions.create(
            model=server.name, messages=messages, extra_body={"guided_choice": ["yes", "no"]}
        )
        assert reply.choices[0].message.content in ("yes", "no")
