"""`nybble serve`."""

import os
from functools import partial
from typing import Annotated

from typer import Option

from nybble.cli import options
from nybble.locate import locate_model
from nybble_model.compute import ComputeConfig
from nybble_model.textfiles import read_text
from nybble_server.api.http.launch import serve as run_server
from nybble_server.config import EngineConfig, HttpConfig, LogFormat, Torchrun
from nybble_server.logs import configure_logging


def serve(
    model: options.Model,
    host: Annotated[str, Option(help="0.0.0.0 accepts other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free one.")] = 8000,
    served_model_name: Annotated[str | None, Option(help="The name that clients use. Default: MODEL.")] = None,
    api_key: Annotated[str | None, Option(help="Clients must send it. NYBBLE_API_KEY keeps it out of ps.")] = None,
    revision: options.Revision = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    tool_call_parser: Annotated[str, Option(help="How the model writes tool calls. auto: by its template.")] = "auto",
    reasoning_parser: Annotated[str, Option(help="How the model marks reasoning. auto: by its template.")] = "auto",
    bits: options.Bits = "none",
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    dtype: options.Dtype = "auto",
    kv_cache_dtype: options.KvCacheDtype = "auto",
    activations: options.Activations = "auto",
    threads: options.Threads = None,
    max_model_len: options.MaxModelLen = None,
    max_num_seqs: Annotated[int, Option(help="Sequences that run at once. More wait in a queue.")] = 64,
    max_num_batched_tokens: Annotated[
        int | None, Option(help="Tokens in a step. Default: 512, or 2048 on a GPU.")
    ] = None,
    gpu_memory_utilization: Annotated[
        float, Option(help="The share of a GPU, or of a CPU's free memory, to use.")
    ] = 0.9,
    kv_cache_memory_bytes: Annotated[int | None, Option(help="The most that each rank's KV cache takes.")] = None,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse what earlier requests began with.")] = True,
    prefix_cache_tokens: Annotated[
        int | None, Option(help="Tokens kept for that. Default: 16384, or all that fit on a GPU.")
    ] = None,
    num_speculative_tokens: Annotated[
        int, Option(help="The most tokens guessed from the context in a step. 0: none.")
    ] = 7,
    step_timeout: Annotated[float, Option(help="Seconds without a step after which the server fails.")] = 300,
    max_queued_requests: Annotated[int, Option(help="Requests that may wait. More are refused.")] = 256,
    queue_timeout: Annotated[float, Option(help="Seconds that a request may wait before it is refused.")] = 60,
    shutdown_timeout: Annotated[float, Option(help="Seconds for open requests to finish after SIGTERM.")] = 25,
    log_format: Annotated[LogFormat, Option(help="json: one object a line.")] = "text",
    tensor_parallel_size: options.TensorSize = None,
    pipeline_parallel_size: options.PipelineSize = None,
    verify: options.Verify = True,
) -> None:
    """Serve a model over the OpenAI API. Every flag can also be set as NYBBLE_<FLAG>."""
    configure_logging(log_format)
    os.environ.pop("NYBBLE_API_KEY", None)  # the engine and its ranks inherit the environment
    engine = EngineConfig(
        compute=ComputeConfig(
            device=device,
            backend=backend,
            dtype=dtype,
            kv_cache_dtype=kv_cache_dtype,
            activations=activations,
            threads=threads,
        ),
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        gpu_memory_utilization=gpu_memory_utilization,
        kv_cache_memory_bytes=kv_cache_memory_bytes,
        enable_prefix_caching=enable_prefix_caching,
        prefix_cache_tokens=prefix_cache_tokens,
        num_speculative_tokens=num_speculative_tokens,
        tokenizer=tokenizer,
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        verify=verify,
        torchrun=Torchrun.from_environment(os.environ),
        log_format=log_format,
    )
    http = HttpConfig(
        served_model_name=served_model_name or model,
        host=host,
        port=port,
        tokenizer=tokenizer,
        chat_template=chat_template,
        step_timeout_s=step_timeout,
        api_key=api_key,
        max_queued_requests=max_queued_requests,
        queue_timeout_s=queue_timeout,
        shutdown_timeout_s=shutdown_timeout,
        log_format=log_format,
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
    )
    if chat_template:
        read_text(chat_template)  # a wrong path is reported now, and not after a long download
    locate = partial(locate_model, model, revision, options.parse_bits(bits), engine.compute, tokenizer)
    if engine.torchrun and engine.torchrun.rank > 0:
        from nybble_server.worker.startup.loader import join_torchrun

        join_torchrun(locate(), engine)
    else:
        run_server(locate, engine, http)
