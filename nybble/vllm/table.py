"""What becomes of each of vLLM's options that is not a setting of nybble's own. docs/vllm.md lists them for users."""

import re
from typing import Any

from nybble.vllm.rules import (
    Outcome,
    Rule,
    already,
    always_off,
    always_on,
    any_value,
    either_way,
    only,
    opposite_of,
    refused,
    renamed,
    unsupported,
)
from nybble_model.errors import NybbleError
from nybble_model.spellings import parse_object
from nybble_server.engine.sampling_params import MAX_LOGPROBS

_LEAVE_OUT = "Leave it out."
_TEXT_ONLY = "nybble serves only text. Leave it out."
_RUNNERS = {"auto": "auto", "generate": "generate", "embed": "pooling", "embedding": "pooling"}  # by --task
_NO_EXPERTS = "nybble has no expert parallelism or settings for experts. --tensor-parallel-size splits every expert."
_OTHER_LORA = "Leave it out. Adapters take --enable-lora, --lora-modules, --max-loras and --max-lora-rank."
_NO_OFFLOAD = "To fit a larger model, use --bits 4, `nybble quantize --fit`, or --pipeline-parallel-size."
_NO_PLUGINS = "nybble loads no plug-ins. Leave it out."
_NO_COMPILER = "nybble has its own kernels and no torch.compile. Leave it out; --enforce-eager turns CUDA graphs off."
_REPLICAS = "Run one server for each replica, behind a load balancer."
_TORCHRUN = "For several machines, start nybble under torchrun."
_HF_FILES = "Use a repository with config.json and tokenizer.json, and leave it out."
_FORMAT_IS_READ = "the format is read from the checkpoint"
_PROBES = {"/health", "/ping", "/livez", "/readyz", "/metrics", "/v1/models", "/version"}


def _remote_code(flag: str, is_trusted: bool) -> Outcome:
    return already(flag, "a model's own code is never run") if is_trusted else Outcome()


def _quantization(flag: str, name: Any) -> Outcome:
    if str(name).lower() in ("none", "auto"):
        return already(f"{flag} {name}", _FORMAT_IS_READ)
    return Outcome(quantization=name)


def _load_format(flag: str, name: Any) -> Outcome:
    if name in ("bitsandbytes", "gguf"):  # to vLLM, this implies the quantization of that name
        return Outcome(quantization=name, note=already(f"{flag} {name}", _FORMAT_IS_READ).note)
    return only(["auto", "hf", "safetensors"], _FORMAT_IS_READ).apply(flag, name)


def _task(flag: str, name: Any) -> Outcome:
    if str(name) not in _RUNNERS:
        raise unsupported(f"{flag} {name}", "nybble generates and embeds text. Serve such a model elsewhere.")
    return Outcome(settings={"runner": _RUNNERS[str(name)]})


def _rope_scaling(flag: str, value: Any) -> Outcome:
    scaling = parse_object(flag, value, '{"rope_type": "yarn", "factor": 4.0}')
    return Outcome(settings={"hf_overrides": {"rope_scaling": scaling}})


def _rope_theta(flag: str, value: Any) -> Outcome:
    try:
        return Outcome(settings={"hf_overrides": {"rope_theta": float(value)}})
    except (TypeError, ValueError):
        raise NybbleError(f"{flag} cannot be {value!r}.", "Give a number.") from None


def _media_limits(flag: str, value: Any) -> Outcome:
    if any(parse_object(flag, value, '{"image": 0}').values()):
        raise unsupported(f"{flag} above 0", _TEXT_ONLY)
    return already(flag, "nybble serves only text")


def _structured_outputs(flag: str, value: Any) -> Outcome:
    fields = parse_object(flag, value, '{"backend": "guidance"}')
    settings = {name: fields.pop(name) for name in ["reasoning_parser"] if name in fields}
    if fields.pop("backend", "auto") not in ("auto", "guidance") or fields:
        raise unsupported(f"This {flag}", "Structured output is always on, through llguidance. Leave it out.")
    return Outcome(settings=settings, note=f"{flag}: structured output uses llguidance.")


def _quiet_endpoints(flag: str, value: Any) -> Outcome:
    if not {path.strip() for path in str(value).split(",")} <= _PROBES:
        raise unsupported(
            f"{flag} {value}", "Probes and scrapes are not logged. --disable-log-requests stops the rest."
        )
    return already(flag, "probes and scrapes are not logged")


# The options that vLLM's `LLM` takes too.
ENGINE_RULES: dict[str, Rule] = {
    # The model and its files
    "--trust-remote-code": Rule(_remote_code, is_switch=True),
    "--rope-scaling": Rule(_rope_scaling),
    "--rope-theta": Rule(_rope_theta),
    "--load-format": Rule(_load_format),
    "--quantization": Rule(_quantization),
    "--config-format": only(["auto", "hf"], "nybble reads Hugging Face's files", _HF_FILES),
    "--tokenizer-mode": only(["auto", "hf"], "nybble reads Hugging Face's files", _HF_FILES),
    "--model-impl": only(["auto", "vllm"], "models run on nybble's own decoder"),
    "--task": Rule(_task),
    "--override-pooler-config": renamed("pooler_config"),
    "--hf-token": refused("Set HF_TOKEN, or run `hf auth login`."),
    "--tokenizer-revision": refused(
        "--revision covers the model's tokenizer. Give another as a folder in --tokenizer."
    ),
    "--code-revision": refused("A model's own code is never run. Leave it out."),
    "--skip-tokenizer-init": always_off("Leave it out: prompts may be token ids all the same."),
    "--disable-sliding-window": always_off("Leave it out, and limit the context with --max-model-len."),
    "--language-model-only": either_way("nybble serves only text"),
    "--limit-mm-per-prompt": Rule(_media_limits),
    "--mm-processor-cache-gb": any_value("nybble serves only text, and keeps no such cache"),
    # LoRA
    "--lora-dtype": only(["auto"], "the back end chooses the type of adapters"),
    "--fully-sharded-loras": always_off("Leave it out: an adapter is cut as its matrix is."),
    # Scheduling and memory
    "--enable-chunked-prefill": always_on(
        "prefill is always chunked", "Raise --max-num-batched-tokens for larger chunks."
    ),
    "--async-scheduling": always_off(_LEAVE_OUT),
    "--scheduling-policy": only(["fcfs", "priority"], "requests start by priority, and then by age"),
    "--num-scheduler-steps": only([1], "the scheduler plans one step at a time"),
    "--block-size": only([16], "the KV cache has blocks of 16 tokens"),
    "--swap-space": any_value("a preempted sequence is recomputed, so nothing is swapped"),
    "--cpu-offload-gb": only([0], "weights stay on their device", _NO_OFFLOAD),
    "--num-gpu-blocks-override": refused("Use --kv-cache-memory-bytes."),
    "--device-memory-utilization": renamed("gpu_memory_utilization"),
    "--enable-sleep-mode": always_off("Stop the server to free its memory."),
    "--disable-cascade-attn": either_way("nybble has no cascade attention"),
    # Sampling
    "--structured-outputs-config": Rule(_structured_outputs),
    "--guided-decoding-backend": only(["auto", "guidance"], "structured output always uses llguidance"),
    "--enable-reasoning": always_on("reasoning is detected from the chat template", "Use --reasoning-parser none."),
    "--max-logprobs": only([MAX_LOGPROBS], f"a request may ask for up to {MAX_LOGPROBS} log-probabilities"),
    "--logprobs-mode": only(["raw_logprobs"], "log-probabilities are from before sampling's changes"),
    # Several devices
    "--distributed-executor-backend": only(["mp", "uni"], "ranks are plain processes", f"Leave it out. {_TORCHRUN}"),
    "--disable-custom-all-reduce": either_way("GPUs always reduce through NCCL"),
    "--data-parallel-size": only([1], "a server holds one copy of the model", _REPLICAS),
    "--nnodes": only([1], "this flag joins no machines", _TORCHRUN),
    "--enable-expert-parallel": always_off(_NO_EXPERTS),
    "--device-ids": refused("Set CUDA_VISIBLE_DEVICES."),
    # The log
    "--disable-log-stats": either_way("statistics are in /metrics, and never in the log"),
}

# The options of vLLM's HTTP server.
SERVER_RULES: dict[str, Rule] = {
    "--enable-auto-tool-choice": always_on("tool calls are always parsed", "Use --tool-call-parser none."),
    "--chat-template-content-format": only(["auto", "string"], "a template gets each message's content as a string"),
    "--response-role": only(["assistant"], "answers have the role assistant"),
    "--exclude-tools-when-tool-choice-none": always_on("with tool_choice none, the prompt has no tools"),
    "--enable-prompt-tokens-details": either_way("usage always has cached_tokens"),
    "--enable-request-id-headers": either_way("every reply has x-request-id"),
    "--enable-tokenizer-info-endpoint": always_on("/tokenizer_info is always served", "Guard it with --api-key."),
    "--enable-offline-docs": either_way("/docs loads nothing from the internet"),
    "--disable-fastapi-docs": always_off("Block /docs and /openapi.json at a proxy."),
    "--enable-force-include-usage": always_off("Send stream_options.include_usage in the request."),
    "--enable-server-load-tracking": always_off("Read the running and waiting requests from /metrics."),
    "--api-server-count": only([1], "a server has one HTTP process", _REPLICAS),
    "--uds": refused("Use --host 127.0.0.1 and --port."),
    "--enable-ssl-refresh": always_off("Restart the server when its certificate changes."),
    "--max-num-queued-reqs": refused("Use --max-queued-requests, which counts only the requests that wait."),
    "--timeout-keep-alive": renamed("keep_alive_timeout_s"),  # uvicorn's name
    "--http-timeout-keep-alive": renamed("keep_alive_timeout_s"),  # after vLLM's variable
    "--disable-log-requests": opposite_of("enable_log_requests"),
    "--disable-uvicorn-access-log": opposite_of("enable_log_requests"),
    "--disable-access-log-for-endpoints": Rule(_quiet_endpoints),
    "--max-log-len": any_value("prompts and answers are never logged"),
    "--enable-log-outputs": always_off("Prompts and answers are never logged. Leave it out."),
    "--log-config-file": refused("Use --log-level and --log-format."),
    "--logging-config": refused("Use --log-level and --log-format."),
}

# vLLM has hundreds of further options. These patterns give the advice for whole families of them.
_FAMILIES = {
    r"\bloras?\b": _OTHER_LORA,
    r"\b(mm|media|video)\b": _TEXT_ONLY,
    r"\b(experts?|moe|ep|eplb|all2all|dbo)\b": _NO_EXPERTS,
    r"^--data-parallel-": _REPLICAS,
    r"^--(node-rank|master-addr|master-port|headless)$|\bray\b": _TORCHRUN,
    r"\bcontext-parallel\b": "Use --tensor-parallel-size or --pipeline-parallel-size.",
    r"^--kv-(transfer|events|offloading)-": "The KV cache stays in one server's memory. Leave it out.",
    r"^--(cpu-)?offload-": _NO_OFFLOAD,
    r"^--(spec|speculative|ngram)-": "Give --speculative-config a method, a model and num_speculative_tokens.",
    r"\b(compilation|cudagraph|cuda-graph|optimization-level|seq-len-to-capture)\b": _NO_COMPILER,
    r"^--(attention|linear|kernel)-(backend|config)$|\bflashinfer\b": "nybble chooses its own kernels. Leave it out.",
    r"\bmamba\b": "Hybrid models are cached by default, within --prefix-cache-snapshots. Leave it out.",
    r"\b(plugin|cls|middleware|logits-processors?|tool-server)$": _NO_PLUGINS,
}

SHORT_FLAGS = {
    "-q": "--quantization",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    **{f"-O{level}": "--optimization-level" for level in ("", 0, 1, 2, 3)},
}


def family_rule(flag: str) -> Rule | None:
    """The refusal for a flag that belongs to a family of features that nybble lacks."""
    for pattern, instead in _FAMILIES.items():
        if re.search(pattern, flag):
            return always_off(instead) if flag.startswith("--enable-") else refused(instead)
    return None
