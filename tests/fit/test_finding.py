"""A model is found in a folder, in the Hugging Face cache, on a hub, and last by its name."""

import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants, file_download, hf_hub_url

from eeexec import find_checkpoint, load_model
from eeexec.cli import main
from eeplan import Layout, Model, PlanError
from eeplan.weights import Checkpoint, rank_bytes

CONFIG = Checkpoint.preset("llama-3.2-1b").config | {"num_hidden_layers": 3}
COMMIT = "c0ffee" + "0" * 34
NVFP4 = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}
REPOSITORIES = {
    "acme/plain": {"config.json": CONFIG},
    "acme/small": {"config.json": CONFIG, "hf_quant_config.json": NVFP4},
    "acme/mirrored": {"config.json": CONFIG},
    "acme/gguf": {},
}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def safetensors(size):
    header = json.dumps({"__metadata__": {}, "w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(size)


def size(checkpoint):
    return rank_bytes(checkpoint, Layout())


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        status, code, body = 200, "", b""
        if name == "acme/gated":
            status, code = 403, "GatedRepo"
        elif name == "acme/blocked":
            status = 403
        elif name not in REPOSITORIES:
            status, code = 404, "RepoNotFound"
        elif revision not in ("main", COMMIT):
            status, code = 404, "RevisionNotFound"
        elif file not in REPOSITORIES[name]:
            status, code = 404, "" if name == "acme/mirrored" else "EntryNotFound"
        else:
            body = json.dumps(REPOSITORIES[name][file]).encode()
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for key, value in (headers | {"X-Error-Code": code}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """An empty cache, and a hub on loopback. Gives the paths that were asked for."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # Older clients keep a copy.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert hf_hub_url("a/b", "c").startswith(url), "these tests would ask the real hub"
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield server.asked
        server.shutdown()


def cache(tmp_path, name, files, revision="main"):
    repository = tmp_path / "cache" / f"models--{name.replace('/', '--')}"
    write(repository / "refs", {revision: COMMIT.encode()})
    write(repository / "snapshots" / COMMIT, files)


def test_a_folder_comes_before_the_cache_and_the_cache_before_the_name(tmp_path, hub):
    name = "deepseek-ai/DeepSeek-R1"
    assert "shape of deepseek-v3" in find_checkpoint(name).guess and load_model(name) == Model.preset("deepseek-v3")
    cache(tmp_path, name, {"config.json": CONFIG})
    assert not find_checkpoint(name, download=True).guess and load_model(name).layers == 3
    write(tmp_path / name, {"config.json": CONFIG | {"num_hidden_layers": 5}})
    assert find_checkpoint(name).model().layers == load_model(name).layers == 5
    assert hub == []


def test_a_revision_in_the_cache(tmp_path):
    cache(tmp_path, "acme/tuned", {"config.json": CONFIG}, revision="v2")
    assert find_checkpoint("acme/tuned", revision="v2").config == CONFIG
    with pytest.raises(PlanError, match="Hugging Face cache"):
        find_checkpoint("acme/tuned")


def test_nothing_is_downloaded_unasked_and_a_download_stays_in_the_cache(hub):
    with pytest.raises(PlanError, match="--download") as refusal:
        find_checkpoint("acme/small")
    assert refusal.value.field == "model" and hub == []
    small = find_checkpoint("acme/small", download=True)
    assert size(small) < size(find_checkpoint("acme/plain", download=True)) - 2 * 10**8
    hub.clear()
    assert find_checkpoint("acme/small") == small and hub == []


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("acme/gated", None, "gated; accept its licence"),
        ("acme/blocked", None, "403.*HF_ENDPOINT"),
        ("deepseek-ai/DeepSeek-R1", None, "no such model"),
        ("acme/plain", "v9", "no revision v9"),
        ("acme/gguf", None, "has no config.json"),
    ],
)
def test_a_download_that_fails_says_why(name, revision, message):
    with pytest.raises(PlanError, match=message):
        find_checkpoint(name, download=True, revision=revision)


def test_a_mirror_need_not_say_why_a_file_is_missing():
    assert find_checkpoint("acme/mirrored", download=True).config == CONFIG


def test_offline_mode_is_honoured(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(PlanError, match="HF_HUB_OFFLINE"):
        find_checkpoint("acme/plain", download=True)
    assert hub == []


@pytest.mark.parametrize(
    "source", ["", " ", "missing.json", "/no/such/folder", "a/b/c", "a\0b", "x" * 5000, "~nobody/m"]
)
def test_what_is_no_name_on_the_hub_is_not_asked_for(source, hub):
    with pytest.raises(PlanError) as refusal:
        find_checkpoint(source, download=True)
    assert refusal.value.field == "model" and hub == []


@pytest.mark.parametrize(
    ("name", "shape", "precision"),
    [
        ("deepseek-ai/DeepSeek-R1-0528", "deepseek-v3", ""),
        ("/models/DeepSeek-V3.1-Terminus-w8a8-QuaRot/", "deepseek-v3", "w8a8"),
        ("/data/deepseek_v3_2_exp", "deepseek-v3.2", ""),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-32B", "qwen2.5-32b", ""),
        ("nvidia/DeepSeek-R1-0528-FP4", "deepseek-v3", "fp4"),
        ("unsloth/DeepSeek-V3-bf16", "deepseek-v3", "bf16"),
        ("Qwen/Qwen3-235B-A22B-Instruct-2507-FP8", "qwen3-235b-a22b", "fp8"),
        ("Qwen/Qwen3-32B-GPTQ-Int4", "qwen3-32b", "gptq"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama-3.1-8b", ""),
        ("/hub/models--Qwen--Qwen3-8B/snapshots/abc123", "qwen3-8b", ""),
    ],
)
def test_a_name_stands_for_its_family(name, shape, precision):
    found = find_checkpoint(name)
    assert (found.name, found.precision) == (shape, precision) and name in found.guess


@pytest.mark.parametrize(
    "name",
    [
        "deepseek-ai/DeepSeek-V3.5",
        "deepseek-ai/DeepSeek-R1-Distill-Qwen-99B",
        "acme/Qwen3-8B-eagle3",
        "acme/DeepSeek-V3-5layer",
        "zai-org/GLM-4.5-Air",
        "Qwen/Qwen3-80B",
        "cerebras/MiniMax-M2-REAP-162B-A10B",
        "/models/DeepSeek-V3/draft",
    ],
)
def test_a_name_that_may_be_another_network_is_not_guessed(name):
    assert Checkpoint.named(name) is None


def test_a_folder_s_name_gives_a_precision_only_if_all_of_it_is_understood(tmp_path):
    plain = size(Checkpoint.from_hf_config(CONFIG))
    assert size(find_checkpoint(write(tmp_path / "before-fp8", {"config.json": CONFIG}))) == plain
    named = find_checkpoint(write(tmp_path / "Llama-3.2-1B-w8a8", {"config.json": CONFIG}))
    assert size(named) < plain and "w8a8" in named.guess


def test_ascend_s_description_says_which_weights_are_quantised(tmp_path):
    description = {"model.layers.0.mlp.up_proj.weight": "W8A8_DYNAMIC", "model.layers.1.mlp.up_proj.weight": "FLOAT"}
    found = find_checkpoint(write(tmp_path, {"config.json": CONFIG, "quant_model_description.json": description}))
    assert size(Checkpoint.from_hf_config(CONFIG)) - size(found) == 8192 * (2048 - 4)


def test_a_broken_file_beside_the_config_stops_only_what_needs_it(tmp_path):
    write(tmp_path, {"config.json": CONFIG, "hf_quant_config.json": b"{"})
    assert load_model(tmp_path).layers == 3
    assert main(["transfer", f"--model={tmp_path}", "--prefill=tp=1", "--decode=tp=1", "--tokens=9"]) == 0
    with pytest.raises(PlanError, match=r"hf_quant_config\.json is not JSON") as refusal:
        find_checkpoint(tmp_path)
    assert refusal.value.field == "config"


INDEX = {
    "metadata": {"total_size": 1},
    "weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"},
}
SHARDS = {"model.safetensors.index.json": INDEX, "1.safetensors": safetensors(100), "2.safetensors": safetensors(50)}


@pytest.mark.parametrize(
    ("files", "nbytes"),
    [
        ({"model.safetensors": safetensors(100)}, 100),
        (SHARDS, 150),
        (SHARDS | {"consolidated.safetensors": safetensors(150), "consolidated.safetensors.index.json": {}}, 150),
        (SHARDS | {"2.safetensors": safetensors(50)[:-1]}, 0),
        (SHARDS | {"2.safetensors": b"version https://git-lfs.github.com/spec/v1\n"}, 0),
        (SHARDS | {"model.safetensors.index.json": b"<html>"}, 0),
        ({key: SHARDS[key] for key in list(SHARDS)[:2]}, 0),
    ],
    ids=["one file", "shards", "two copies", "cut short", "a pointer", "no index", "a shard missing"],
)
def test_the_size_of_the_files_counts_only_if_all_are_whole(tmp_path, files, nbytes):
    assert find_checkpoint(write(tmp_path, {"config.json": CONFIG, **files})).nbytes == nbytes


def test_commands_take_a_name_and_say_what_they_guessed(capsys):
    flags = ["--prefill=tp=1", "--decode=tp=1", "--tokens=10", "--json"]
    assert main(["transfer", "--model=acme/plain", "--download", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["total_bytes"] == 10 * 3 * 8 * 64 * 4
    assert main(["transfer", "--model=deepseek-ai/DeepSeek-R1", *flags]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["model"] == "deepseek-v3" and "taken from its name" in err
