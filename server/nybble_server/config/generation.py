"""The settings that give a request's defaults."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from nybble_model.settings import check_settings, number, setting
from nybble_model.spellings import parse_object


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationConfig:
    """What applies to a request that leaves it unset."""

    seed: int | None = setting(
        None,
        "Seeds the requests that have no seed, in their order of arrival.",
        check=number(lambda seed: 0 <= seed < 2**64, "Use a whole number from 0 to 2**64 - 1."),
    )
    generation_config: str = setting(
        "auto",
        "Sampling defaults. auto: the model's. vllm: neutral ones. Or a folder with a generation_config.json.",
        convert=str,
        metavar="auto|vllm|FOLDER",
    )
    override_generation_config: dict[str, Any] | None = setting(
        None,
        "Sampling defaults to replace, as a JSON object.",
        convert=partial(parse_object, "--override-generation-config", example='{"temperature": 0.6}'),
        metavar="JSON",
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None,
        "The chat template's variables, as a JSON object.",
        convert=partial(parse_object, "--default-chat-template-kwargs", example='{"enable_thinking": false}'),
        metavar="JSON",
    )

    def __post_init__(self) -> None:
        check_settings(self)
