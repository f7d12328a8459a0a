"""`nybble serve`."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

from typer import Context, Option
from typer.core import TyperCommand

from nybble.cli.flags import ModelArgument, with_flags
from nybble.cli.serve_options import SETTINGS, ServeOptions
from nybble.locate import draft_locator, locate_served
from nybble.vllm.translation import Translation
from nybble_model.errors import NybbleError
from nybble_model.settings import build_config
from nybble_model.textfiles import read_text
from nybble_server.api.http.api_keys import KeyFile
from nybble_server.api.http.launch import serve as run_server
from nybble_server.api.http.otlp import find_collector
from nybble_server.api.http.tls import create_tls_context
from nybble_server.config import (
    EngineConfig,
    GenerationConfig,
    HttpConfig,
    LoraConfig,
    ModelConfig,
    TlsConfig,
    Torchrun,
)
from nybble_server.logs import configure_http_logging
from nybble_server.text.conventions import check_parser_names
from nybble_server.text.generation_defaults import read_chosen_defaults

log = logging.getLogger(__name__)

_NOTES = "nybble.notes"  # their place in the command's context

# It is here for --help. `ServeOptions` reads the file.
ConfigOption = Annotated[
    str | None, Option("--config", metavar="FILE", help="A YAML file of flags. The command line wins over it.")
]


class ServeCommand(TyperCommand):
    """Takes vLLM's spellings and flags too, and reports every option that cannot be used in one error."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = ServeOptions(args)
        if options.wants_help:
            return super().parse_args(ctx, ["--help"])
        translation = options.translation
        # Typer's own error for a missing model would hide the other problems.
        rest = super().parse_args(ctx, [*options.for_typer(), "--", options.model or "MODEL"])
        if options.model is None and not translation.problems:
            remedy = "Give a folder or a Hub id before the flags: nybble serve MODEL."
            translation.problems.append(NybbleError("MODEL is missing.", remedy))

        settings = {setting.name: setting.accept(ctx.params[setting.name]) for setting in SETTINGS}
        _check_together(translation, options.model, settings)
        if options.model is not None:
            translation.confirm_quantization(options.model, settings)
        translation.raise_problems()
        ctx.meta[_NOTES] = translation.notes
        return rest


def _check_together(translation: Translation, model: str | None, settings: Mapping[str, Any]) -> None:
    """Try the rules between settings and the files that they name, now and not after a long download."""
    checks: list[Callable[[], object]] = [
        lambda: check_parser_names(settings["tool_call_parser"], "auto"),
        lambda: check_parser_names("auto", settings["reasoning_parser"]),
        lambda: settings["chat_template"] and read_text(settings["chat_template"]),
        lambda: settings["api_key_file"] and KeyFile(settings["api_key_file"]),
        lambda: settings["otlp_traces_endpoint"] and find_collector(settings["otlp_traces_endpoint"]),
        lambda: read_chosen_defaults(build_config(GenerationConfig, settings)),
    ]
    if not translation.has_lost_settings:  # without its partner, a flag would be blamed wrongly
        checks += [
            lambda: create_tls_context(build_config(TlsConfig, settings)),
            lambda: build_config(EngineConfig, settings),
            lambda: _http_config(model or "MODEL", settings),
        ]
    for check in checks:
        with translation.noting_problems():
            check()


def _http_config(model: str, settings: Mapping[str, Any]) -> HttpConfig:
    name, *aliases = settings["served_model_name"] or [model]
    config = build_config(HttpConfig, settings, served_model_name=name, served_model_aliases=tuple(aliases))
    if not config.needs_key:
        _refuse_unread_keys()
    _check_adapters(config, build_config(LoraConfig, settings))
    return config


def _check_adapters(http: HttpConfig, lora: LoraConfig) -> None:
    for module in lora.modules:
        if module.name in http.served_model_names:
            raise NybbleError(f"--lora-modules has the model's own name, {module.name!r}.", "Choose another.")
    if http.runtime_lora_dir is not None and not lora.enable_lora:
        raise NybbleError("--runtime-lora-dir applies only with --enable-lora.", "Add that, or leave it out.")
    variable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    if (
        lora.enable_lora
        and http.runtime_lora_dir is None
        and os.environ.get(variable, "").strip().lower() in ("1", "true")
    ):
        cause = f"{variable} is set, but nybble loads adapters at run time only from a folder that you name."
        raise NybbleError(cause, f"Pass --runtime-lora-dir FOLDER, or unset {variable}.")


def _refuse_unread_keys() -> None:
    """Whoever set one of these variables believes that the server asks for a key."""
    for variable in ("VLLM_API_KEY", "NYBBLE_API_KEYS", "NYBBLE_API_KEYS_FILE"):
        if variable in os.environ:
            cause = f"{variable} is set, but nybble does not read it, so the server would be open to anyone."
            remedy = f"Set NYBBLE_API_KEY or NYBBLE_API_KEY_FILE, or unset {variable} to serve without a key."
            raise NybbleError(cause, remedy)


@with_flags(*SETTINGS, from_environment=SETTINGS)
def serve(context: Context, model: ModelArgument, config: ConfigOption = None, **settings: Any) -> None:
    """Serve a model over the OpenAI API.

    Every flag can also be set as NYBBLE_<FLAG>. vLLM's spellings and most of its common flags work too.
    """
    model_config = build_config(ModelConfig, settings)
    engine_config = build_config(EngineConfig, settings, torchrun=Torchrun.from_environment(os.environ))
    http_config = _http_config(model, settings)
    configure_http_logging(http_config)
    for note in context.meta.get(_NOTES, ()):
        log.info("%s", note)
    os.environ.pop("NYBBLE_API_KEY", None)  # the engine and its ranks inherit the environment

    locate = partial(locate_served, model, model_config, engine_config.compute, verify=engine_config.verify)
    locate_draft = draft_locator(model_config, engine_config)
    if engine_config.torchrun and engine_config.torchrun.rank > 0:
        from nybble_server.worker.startup.loader import join_torchrun

        join_torchrun(locate, engine_config, locate_draft)
    else:
        run_server(locate, engine_config, http_config, locate_draft)
