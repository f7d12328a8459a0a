import inspect
import pydoc
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import nybble
from nybble.cli import app
from nybble.cli.flags import with_flags
from nybble_model.errors import NybbleError, check_positive
from nybble_model.settings import build_config, check_settings, setting, settings_of, with_keywords


@dataclass(frozen=True, kw_only=True)
class Oven:
    num_trays: int = setting(2, "Trays that bake at once.", check=check_positive, aliases=("-n",))

    def __post_init__(self):
        check_settings(self)


@dataclass(frozen=True, kw_only=True)
class Bakery:
    oven: Oven
    rest_s: float = setting(1.5, "Seconds of rest.", flag="--rest")
    fan: bool = setting(True, "Blow.")


def test_one_declaration_gives_a_keyword_a_flag_a_variable_and_a_check():
    made = []

    def bake(**settings) -> None:
        made.append(build_config(Bakery, settings))

    function = with_keywords(*settings_of(Bakery))(bake)
    command = typer.Typer()
    command.command()(with_flags(*settings_of(Bakery), from_environment=settings_of(Bakery))(bake))
    function(num_trays=3, rest_s=4, fan=False)
    CliRunner().invoke(command, ["-n", "3", "--rest", "4", "--no-fan"], env={"NYBBLE_REST": "9"})
    CliRunner().invoke(command, env={"NYBBLE_NUM_TRAYS": "3", "NYBBLE_REST": "4", "NYBBLE_FAN": "false"})
    function()
    CliRunner().invoke(command)
    assert made == [Bakery(oven=Oven(num_trays=3), rest_s=4, fan=False)] * 3 + [Bakery(oven=Oven())] * 2

    assert "--num-trays cannot be 0" in str(CliRunner().invoke(command, ["--num-trays", "0"]).exception)
    for make, name in ((function, "^num_trays"), (Oven, "--num-trays")):
        with pytest.raises(NybbleError, match=f"{name} cannot be 0"):
            make(num_trays=0)


def test_the_signature_and_the_help_of_llm_show_each_keyword():
    parameter = inspect.signature(nybble.LLM).parameters["max_num_seqs"]
    assert (parameter.kind, parameter.annotation, parameter.default) == (parameter.KEYWORD_ONLY, int, 64)
    assert "max_num_seqs: Sequences that run at once." in pydoc.render_doc(nybble.LLM)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"max_model_length": 8}, NybbleError, "'max_model_length'. Did you mean 'max_model_len'"),
        ({"port": 8000}, TypeError, r"LLM\(\) got an unexpected keyword argument 'port'. It takes: model, "),
        ({"revision": ""}, NybbleError, "^revision is empty"),
        ({"tokenizer": " "}, NybbleError, "^tokenizer is empty"),
        ({"dtype": "int4"}, NybbleError, "^dtype cannot be 'int4'. Use one of: auto, float16"),
        ({"max_num_seqs": None}, NybbleError, "^max_num_seqs cannot be None"),
        ({"gpu_memory_utilization": "most"}, NybbleError, "cannot be 'most'. Give a number"),
        ({"bits": 1}, NybbleError, "^bits cannot be 1. Use a number from 2 to 8"),
    ],
)
def test_a_wrong_keyword_is_refused_before_the_model_is_looked_for(keywords, error, message):
    with pytest.raises(error, match=message):
        nybble.LLM(Path("absent"), **keywords)


@pytest.mark.parametrize("blank", ["", " \n"])
def test_every_empty_variable_of_serve_is_refused(blank):
    variables = [option.envvar for option in typer.main.get_command(app).commands["serve"].params if option.envvar]
    assert "NYBBLE_API_KEY" in variables
    for variable in [*variables, "NYBBLE_CACHE_DIR"]:
        result = CliRunner().invoke(app, ["serve", "./absent"], env={variable: blank})
        is_bad_number = blank and "Invalid value" in result.output
        assert is_bad_number or f"{variable} is empty" in str(result.exception), variable


def test_every_empty_argument_is_refused():
    required = {name: ["./absent"] for name in ("serve", "chat", "eval")}
    required |= {"quantize": ["./absent", "-o", "out"], "bench": ["--url=none"]}
    for name, arguments in required.items():
        command = typer.main.get_command(app).commands[name]
        flags = [each.opts[0] for each in command.params if each.opts[0].startswith("--") and not each.is_flag]
        for flag in set(flags) - {"--api-key-file", "--plot", "--goal", "--override"}:  # these have words of their own
            result = CliRunner().invoke(app, [name, *arguments, flag, ""])
            refusal = result.output + str(result.exception)
            assert re.search(f"Invalid value|{flag[2:]} is empty|Is a directory", refusal), (
                name,
                flag,
            )
    assert "MODEL is empty" in str(CliRunner().invoke(app, ["serve", ""]).exception)


def test_a_flag_overrules_an_empty_variable(monkeypatch):
    served = []
    monkeypatch.setattr("nybble.cli.serve.run_server", lambda locate, engine, http, _: served.append(http))
    monkeypatch.setattr("nybble.cli.serve.configure_http_logging", lambda config: None)
    CliRunner().invoke(app, ["serve", "m", "--api-key", "k"], env={"NYBBLE_API_KEY": ""})
    assert [config.api_key for config in served] == [("k",)]


def test_a_key_that_was_meant_for_vllm_never_leaves_the_server_open():
    result = CliRunner().invoke(app, ["serve", "./absent"], env={"VLLM_API_KEY": "secret"})
    assert "Set NYBBLE_API_KEY" in str(result.exception) and "secret" not in str(result.exception)


def test_only_serve_reads_its_flags_from_the_environment():
    read = {}
    for name, command in typer.main.get_command(app).commands.items():
        read[name] = {option.opts[0]: option.envvar for option in command.params if option.envvar}
    serve = read.pop("serve")
    assert serve["--step-timeout"] == "NYBBLE_STEP_TIMEOUT" and serve["--verify"] == "NYBBLE_VERIFY"
    assert not any(read.values())


@pytest.mark.parametrize(
    ("command", "function", "only_keywords"),
    [
        ("serve", nybble.LLM, {"progress"}),
        ("quantize", nybble.quantize, {"progress"}),
        ("eval", nybble.evaluate, {"progress"}),
        ("inspect", nybble.inspect, set()),
        ("export", nybble.export, {"progress"}),
    ],
)
def test_each_keyword_is_a_flag_with_the_same_default(command, function, only_keywords):
    flags = {flag.name: flag.default for flag in typer.main.get_command(app).commands[command].params}
    parameters = inspect.signature(function).parameters.values()
    keywords = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert keywords.keys() - flags.keys() == only_keywords
    for name in keywords.keys() & flags.keys():
        assert flags[name] == keywords[name], name


def test_the_command_line_imports_no_heavy_library():
    code = "import sys, nybble.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "triton", "transformers", "pyarrow", "matplotlib", "aiohttp"} & set(loaded)


@pytest.mark.parametrize("wrong", [None, "", 5])
def test_what_is_no_path_is_not_taken_for_the_working_folder_or_a_hub_id(tiny, tmp_path, monkeypatch, wrong):
    monkeypatch.chdir(tmp_path)
    for function in (nybble.LLM, nybble.inspect, nybble.evaluate):
        with pytest.raises(NybbleError, match="model (cannot be|is empty)"):
            function(wrong)
    for function in (nybble.quantize, nybble.export):
        with pytest.raises(NybbleError, match="output (cannot be|is empty)"):
            function(tiny, wrong)
    assert not list(tmp_path.iterdir())
