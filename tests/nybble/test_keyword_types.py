import inspect
from pathlib import Path

import numpy as np
import pytest

import nybble
from nybble_model.errors import NybbleError
from nybble_model.settings import settings_of, with_keywords
from nybble_server.config import EngineConfig, ModelConfig

CALLS = {
    nybble.LLM: [],
    nybble.quantize: ["out"],
    nybble.evaluate: [],
    nybble.inspect: [],
    nybble.export: ["out"],
    nybble.sensitivity: [],
    nybble.compare: [],
    nybble.push: ["owner/repo"],
}


def wrong_values(annotation):
    yield from (object(), 2j)
    if annotation in (int, float, int | None, float | None):
        yield from (True, np.True_, "many", [4], np.array([4, 4]))
    if annotation in (int, int | None):
        yield 4.5
    if annotation in (bool, bool | None):
        yield from ("false", 1)
    if annotation in (str, str | None, Path | None):
        yield from (5, True, b"bytes")


@pytest.mark.parametrize("function", CALLS)
def test_every_wrong_type_is_refused_by_its_keyword(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parameters = inspect.signature(function).parameters.values()
    for keyword in [each for each in parameters if each.kind is each.KEYWORD_ONLY]:
        for value in wrong_values(keyword.annotation):
            with pytest.raises(NybbleError, match=rf"(?<![-\w]){keyword.name}\b"):
                function("./absent", *CALLS[function], **{keyword.name: value})


def test_numpy_scalars_arrive_as_pythons_own():
    given = {
        "max_num_seqs": np.int64(4),
        "gpu_memory_utilization": np.float32(0.5),
        "verify": np.False_,
        "device": np.str_("cpu"),
        "bits": np.int8(4),
    }
    taken = with_keywords(*settings_of(EngineConfig), *settings_of(ModelConfig))(lambda **settings: settings)(**given)
    assert [repr(taken[name]) for name in given] == ["4", "0.5", "False", "'cpu'", "4.0"]
