import os

from tests.model.storage.test_hub import hub  # noqa: F401 (a fixture)
from tests.processes import serving


def test_a_server_keeps_all_that_it_downloads_in_that_folder(hub, tmp_path):  # noqa: F811
    env = dict.fromkeys(name for name in os.environ if name.startswith("HF_"))
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
    with serving("org/model", "--tokenizer", "org/words", "--download-dir", tmp_path / "models", env=env):
        pass
    assert {path.name for path in tmp_path.glob("models/models--*")} == {"models--org--model", "models--org--words"}
    assert not list(tmp_path.glob("home/hub/models--*"))
