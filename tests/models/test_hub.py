"""Download errors, against mocks and a local server in place of Hugging Face."""

import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError

from wsi_stain import ModelError, stain_slide
from wsi_stain.models.hub import fetch_file, resolve_encoder_path
from wsi_stain.pipeline.model_handle import resolve_model
from wsi_stain.settings import InferenceSettings

COMMIT = "a" * 40


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(self.server.status_code)
            for name, value in {"X-Repo-Commit": COMMIT, "ETag": '"abc"', "Content-Length": "0"}.items():
                self.send_header(name, value)
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        download = partial(
            huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}", token=False
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub, "get_token", lambda: None)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()


def get_error_message():
    with pytest.raises(ModelError) as caught:
        fetch_file("owner/name", "model.safetensors", "model")
    assert caught.value.parameter == "model"
    assert "network" not in caught.value.message
    return caught.value.message


@pytest.mark.parametrize("status_code", [401, 403])
def test_denied_access_names_the_login(server, status_code):
    server.status_code = status_code
    assert "hf auth login" in get_error_message()


def test_local_encoder_is_not_requested_from_the_hub(server):
    server.status_code = 200
    with pytest.raises(ModelError, match="local directory, lab-vit") as caught:
        resolve_encoder_path(SimpleNamespace(hub_id="lab-vit", weights_file="model.safetensors"))
    assert caught.value.parameter == "encoder_weights"


def test_unwritable_cache_is_named(server, tmp_path):
    server.status_code = 200
    (tmp_path / "cache").write_text("a file in place of the directory")
    assert str(tmp_path / "cache") in get_error_message()


def test_cached_file_is_found_in_any_letter_case(server, tmp_path):
    repository = tmp_path / "cache/models--MahmoodLab--uni"
    for name, content in (("refs/main", COMMIT), (f"snapshots/{COMMIT}/pytorch_model.bin", "weights")):
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(content)
    assert fetch_file("MahmoodLab/UNI", "pytorch_model.bin", download=False).read_text() == "weights"


@pytest.mark.parametrize(
    ("failure", "token", "expected_text"),
    [
        ("gated", None, "hf auth login"),
        ("gated", "a token", "https://huggingface.co/MahmoodLab/UNI"),
        ("offline", None, "https://huggingface.co/MahmoodLab/UNI"),
        ("offline", None, "wsi-stain models download"),
    ],
)
def test_missing_weights_are_reported_before_the_slide_is_read(monkeypatch, tmp_path, failure, token, expected_text):
    def raise_download_error(*_):
        response = SimpleNamespace(headers={}, request=None)
        raise GatedRepoError("403", response=response) if failure == "gated" else ConnectionError()

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_download_error)
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: token)
    (tmp_path / "not-a-slide.svs").write_text("never read")
    with pytest.raises(ModelError) as caught:
        stain_slide(tmp_path / "not-a-slide.svs", tmp_path / "out.tif", markers="HER2")
    assert expected_text in str(caught.value)


def test_cached_published_weights_need_no_network(monkeypatch, tmp_path):
    paths = [tmp_path / "mist_multistain_last.ckpt", tmp_path / "pytorch_model.bin"]
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, file_name: str(tmp_path / file_name))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None, raising=False)
    assert resolve_model("mist", InferenceSettings()).resolve_files() == paths
