"""The real HTTP server in a thread, before an engine that says what the test tells it to.

No small model calls tools or reasons reliably. `allows` tries a text against the request's grammar.
"""

import asyncio
import contextlib
import socket
import threading
import time

import anthropic
import llguidance
import openai
import transformers
import uvicorn

from nybble_model.settings import settings_of
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.api.http.lifecycle import ServerState
from nybble_server.api.http.uvicorn_server import uvicorn_config
from nybble_server.config import HttpConfig
from nybble_server.engine import messages as m
from nybble_server.engine.framing import FrameDecoder, frame
from nybble_server.engine.plan import Limits, Memory, PoolSize, Score
from tests.models import save_tokenizer
from tests.processes import request, wait_for
from tests.server.text import templates

# Each has what its family's templates have: the markers, the shape of the history, and what they refuse.
_TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n@{{ m.content }}@<|end|>\n{% endfor %}"
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
_ASK = "{% if add_generation_prompt %}<|start|>assistant\n@{% endif %}"


def _template(calls="", *, thought="", opening=""):
    before, content, after = _TURNS.split("@")
    loop = "{% for c in m.tool_calls or [] %}" + calls + "{% endfor %}"
    return _TOOLS + before + thought + content + loop + after + _ASK.replace("@", opening)


TEMPLATES = {
    "qwen3": _template(
        "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
        thought="{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}",
        opening="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    "llama3": _template(
        "{{ raise_exception('One call a turn') if not loop.first }}{{ '<|python_tag|>' if builtin_tools }}"
        "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}"
    ),
    "mistral": _template(
        "{{ raise_exception('Bad id') if c.id | length != 9 }}[TOOL_CALLS][{{ c.function | tojson }}]"
    ),
    "mistral_args": _template("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"),
    "xml": _template("<tool_call><function={{ c.function.name }}></function></tool_call>"),
    "r1": (_TURNS.replace("@", "") + _ASK.replace("@", "<think>\n")),
    **templates.TEMPLATES,
}
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
_MEMORY = Memory(rank=0, device="cpu", weights_bytes=5_000_000, kv_bytes=0, other_bytes=3_000_000, peak_bytes=0)


def save_folder(folder, template, markers):
    """`markers` says what they are to the tokenizer: special tokens, added tokens or plain text."""
    save_tokenizer(folder, TEMPLATES[template])
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if markers != "text":
        tokenizer.add_tokens(MARKERS + templates.TOKENS.get(template, []), special_tokens=markers == "special")
    if template == "openai":  # whose <|end|> only closes a message
        tokenizer.eos_token = "<|return|>"
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    return folder


def _requests_in(messages):
    for message in messages:
        if isinstance(message, m.Siblings):
            yield from message.requests()
        elif isinstance(message, m.Request):
            yield message


def _score(num_alternatives):
    return Score(-1.0, [(id_, -2.0) for id_ in range(num_alternatives)], 1)


class Scripted:
    def __init__(self, folder, url, api_key, uvicorn_server):
        self.url, self.tokenizer, self.uvicorn = url, Tokenizer(folder), uvicorn_server
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "unused", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=api_key or "unused", max_retries=0)
        self._guide = llguidance.LLTokenizer(self.tokenizer.to_json(), eos_token=self.tokenizer.eos_token_id)
        self.ready = None  # what the engine said of itself
        self.states = None  # its slots of recurrent state
        self.request = None  # the latest
        self.is_busy = False  # requests then stay in the queue
        self.say("")

    def say(self, text, *, ending="stop", pause_s=0):
        """`ending` may also be "error", or None for an answer that never ends."""
        self._script = self.tokenizer.encode(text), ending, pause_s

    @property
    def prompt(self):
        return self.tokenizer.decode(self.request.prompt)

    def allows(self, text):
        """Whether the latest request's grammar takes this as a whole answer."""
        matcher = llguidance.LLMatcher(self._guide, self.request.params.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        ids = self.tokenizer.encode(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def play(self, link, folder):
        def update(outputs=(), started=()):
            fields = {"outputs": list(outputs), "started": list(started), "memory": [_MEMORY]}
            link.sendall(frame(m.Update(load=m.Load(kv_usage=0.25), **fields)))

        sizes = {"max_num_seqs": 4, "max_tokens_per_step": 1, "max_logits_per_step": 1}
        limits = Limits(max_model_len=4096, pools=[PoolSize(100)], block_size=16, states=self.states, **sizes)
        labels = {"kv_cache_dtype": "float16", "revision": "", "bits_per_weight": "4.25", "fingerprint": "f" * 16}
        ready = m.Ready(limits=limits, vocab_size=self._guide.vocab_size, labels=labels)
        self.ready, self.link = ready, link
        link.sendall(frame(m.Located(str(folder))))
        update()
        link.sendall(frame(ready))
        decoder = FrameDecoder(m.ToEngine | m.Vocabulary)
        with contextlib.suppress(ConnectionError):
            while data := link.recv(1 << 16):
                for asked in _requests_in(decoder.feed(data)):
                    self.request = asked
                    if self.is_busy:
                        continue
                    update(started=[asked.id])
                    for output in self.outputs(asked):
                        time.sleep(self._script[2])
                        update([output])

    def outputs(self, asked):
        """The script, as the answer to one request."""
        ids, ending, _ = self._script
        most = asked.params.max_tokens
        outputs = [m.Output(id=asked.id, token_id=id_) for id_ in ids[:most]]
        if len(ids) >= most:
            outputs[-1].finish_reason = "length"
        elif ending == "stop":
            outputs.append(m.Output(id=asked.id, token_id=self.tokenizer.eos_token_id, finish_reason="stop"))
        elif ending == "error":
            failure = m.Failure("numerics", "Not <b>finite</b>.", "Sorry.")
            outputs.append(m.Output(id=asked.id, finish_reason="error", failure=failure))
        if asked.params.logprobs is not None:
            for output in outputs:
                output.score = _score(asked.params.logprobs)
        if asked.params.prompt_logprobs is not None:
            outputs[0].prompt_scores = [_score(asked.params.prompt_logprobs)] * (len(asked.prompt) - 1)
        return outputs


@contextlib.contextmanager
def scripted(folder, template, markers="added", states=None, **settings):
    save_folder(folder, template, markers)
    ours, theirs = socket.socketpair()
    with socket.create_server(("127.0.0.1", 0)) as listener, theirs:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        given = {
            each.name: each.accept(settings[each.name]) for each in settings_of(HttpConfig) if each.name in settings
        }
        state = ServerState(HttpConfig(**{"served_model_name": "m"} | settings | given), url)
        server = uvicorn.Server(uvicorn_config(state))
        model = Scripted(folder, url, settings.get("api_key"), server)
        model.state = state
        model.states = states

        async def main():
            following = asyncio.create_task(state.follow(ours))
            await server.serve([listener])
            following.cancel()

        threads = [
            threading.Thread(target=model.play, args=(theirs, folder), daemon=True),
            threading.Thread(target=asyncio.run, args=(main(),), daemon=True),
        ]
        for thread in threads:
            thread.start()
        try:
            wait_for(lambda: request(f"{url}/readyz")[0] == 200)
            yield model
        finally:
            server.should_exit = True
            for thread in threads:
                thread.join(30)
