import json
import os

import huggingface_hub
import pytest

from quantir.frontend.checkpoint_files import locate
from test.processes import in_new_python

COMMIT = "1" * 40
NEEDED = ["config.json", "model.safetensors", "tokenizer.json"]


def downloaded(cache):
    """A model as huggingface_hub leaves it."""
    repository = cache / "models--someone--tiny"
    for part in ("refs", "trees", f"snapshots/{COMMIT}"):
        (repository / part).mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    files = {name: {"size": 0, "blob_id": "0" * 40} for name in (*NEEDED, "README.md", "onnx/config.json")}
    (repository / "trees" / f"{COMMIT}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    for name in NEEDED:
        (repository / "snapshots" / COMMIT / name).touch()
    return repository


@pytest.mark.parametrize(
    ("variable", "below"), [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")]
)
def test_a_downloaded_model_is_where_the_hubs_client_finds_it_and_needs_no_import(tmp_path, variable, below):
    downloaded(tmp_path / below)
    code = """if True:
        import sys
        from quantir.frontend.checkpoint_files import locate
        ours = str(locate("someone/tiny"))
        print({"huggingface_hub", "torch", "transformers"} & sys.modules.keys())
        import huggingface_hub
        assert ours + "/config.json" == huggingface_hub.try_to_load_from_cache("someone/tiny", "config.json")
    """
    usual = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    assert in_new_python(code, env=usual | {variable: str(tmp_path), "HF_HUB_OFFLINE": "1"}) == "set()"


@pytest.mark.parametrize("lost", [f"snapshots/{COMMIT}/tokenizer.json", f"trees/{COMMIT}.json", "refs/main"])
def test_a_download_that_may_be_incomplete_is_left_to_the_hubs_client(tmp_path, monkeypatch, lost):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(tmp_path / "fetched"))
    repository = downloaded(tmp_path)
    assert locate("someone/tiny").name == COMMIT
    (repository / lost).unlink()
    assert locate("someone/tiny").name == "fetched"
