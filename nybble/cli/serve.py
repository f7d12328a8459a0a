"""`nybble serve`."""

import os
from functools import partial
from typing import Any

from nybble.cli.flags import ModelArgument, with_flags
from nybble.locate import locate_model
from nybble_model.errors import NybbleError
from nybble_model.settings import build_config, settings_of
from nybble_model.textfiles import read_text
from nybble_server.api.http.launch import serve as run_server
from nybble_server.config import EngineConfig, HttpConfig, ModelConfig, Torchrun
from nybble_server.logs import configure_logging

_SETTINGS = [*settings_of(HttpConfig), *settings_of(ModelConfig), *settings_of(EngineConfig)]


@with_flags(*_SETTINGS, from_environment=_SETTINGS)
def serve(model: ModelArgument, **settings: Any) -> None:
    """Serve a model over the OpenAI API. Every flag can also be set as NYBBLE_<FLAG>."""
    model_config = build_config(ModelConfig, settings)
    engine_config = build_config(EngineConfig, settings, torchrun=Torchrun.from_environment(os.environ))
    http_config = build_config(HttpConfig, settings, served_model_name=settings["served_model_name"] or model)
    if http_config.api_key is None and "VLLM_API_KEY" in os.environ:
        cause = "VLLM_API_KEY is set, but nybble does not read it, so the server would be open to anyone."
        raise NybbleError(cause, "Set NYBBLE_API_KEY, or unset VLLM_API_KEY to serve without a key.")
    configure_logging(http_config.log_format)
    os.environ.pop("NYBBLE_API_KEY", None)  # the engine and its ranks inherit the environment
    if model_config.chat_template:
        read_text(model_config.chat_template)  # a wrong path is reported now, and not after a long download

    locate = partial(locate_model, model, model_config, engine_config.compute, verify=engine_config.verify)
    if engine_config.torchrun and engine_config.torchrun.rank > 0:
        from nybble_server.worker.startup.loader import join_torchrun

        join_torchrun(locate, engine_config)
    else:
        run_server(locate, engine_config, http_config)
