"""Decode takes only a cache that its own weights would have computed from its own prompt, and that prefill offered."""

import copy
import json
import shutil
import socket
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from eeexec import ExecError
from eeexec.frameworks import _weights
from eeexec.frameworks._weights import fingerprint
from tests.vllm.engine import Settings

pytestmark = pytest.mark.interface
PROMPT = list(range(100, 171))
WEIGHTS = {"embed": torch.arange(4000.0).view(1000, 4), "norm": torch.ones(4)}


def checkpoint(folder, *shards):
    folder.mkdir()
    for number, tensors in enumerate(shards):
        save_file(tensors, folder / f"model-{number}.safetensors", {"saved by": folder.name})
    return str(folder)


def tuned(row):
    embed = WEIGHTS["embed"].clone()
    embed[row, -1] += 1
    return WEIGHTS | {"embed": embed}


def test_a_checkpoint_is_known_by_its_tensors_not_by_its_files(tmp_path):
    whole = fingerprint(checkpoint(tmp_path / "whole", WEIGHTS))
    assert fingerprint(checkpoint(tmp_path / "split", *({key: WEIGHTS[key]} for key in ("norm", "embed")))) == whole
    assert fingerprint(str(tmp_path / "whole/model-0.safetensors")) == whole
    assert fingerprint(checkpoint(tmp_path / "tuned", tuned(500))) != whole


def test_a_large_tensor_is_sampled_to_its_last_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(_weights, "_BUDGET", 1000)
    assert fingerprint(checkpoint(tmp_path / "a", WEIGHTS)) != fingerprint(checkpoint(tmp_path / "b", tuned(-1)))


def test_weights_that_cannot_be_read_are_named(tmp_path):
    with pytest.raises(ExecError, match="has no weight files"):
        fingerprint(str(tmp_path))
    for content in (b"", b"version https://git-lfs.github.com/spec/v1\n", b"\2\0\0\0\0\0\0\0[]"):
        (tmp_path / "model.safetensors").write_bytes(content)
        with pytest.raises(ExecError, match="cannot read the weights"):
            fingerprint(str(tmp_path))


def test_one_checkpoint_at_two_paths_and_under_two_names_pairs(pair, tmp_path):
    here = checkpoint(tmp_path / "here", WEIGHTS)
    there = str(shutil.copytree(here, tmp_path / "there"))
    prefill, decode = pair(
        prefill={"model": {"model": here}}, decode={"model": {"model": there, "served_model_name": "b"}}
    )
    assert decode.serve(PROMPT, prefill.offer(PROMPT)) == 1


def test_other_weights_of_one_shape_and_name_are_refused_and_prefill_frees_at_once(pair, tmp_path, caplog):
    folders = checkpoint(tmp_path / "a", WEIGHTS), checkpoint(tmp_path / "b", tuned(3))
    prefill, decode = pair(("full",) * 4, *({"model": {"model": each}, "hold_timeout": 600} for each in folders))
    assert decode.serve(PROMPT, prefill.offer(PROMPT)) == len(PROMPT)
    assert "disagree on weights: prefill has {}, decode {}".format(*map(fingerprint, folders)) in caplog.text
    prefill.run()


def test_an_offer_that_lies_about_its_weights_fails_at_the_handshake(pair, caplog):
    prefill, decode = pair(prefill={"weights_id": "other"})
    offer = prefill.offer(PROMPT)
    offer["eeplan"]["identity"][0][1] = "dummy"
    assert decode.serve(PROMPT, offer) == len(PROMPT)
    assert "disagree on model_id" in caplog.text


def test_other_rope_settings_are_refused(pair, caplog):
    prefill, decode = pair(prefill={"model": {"hf_text_config": Settings(rope_parameters={"rope_type": "yarn"})}})
    assert decode.serve(PROMPT, prefill.offer(PROMPT)) == len(PROMPT)
    assert 'disagree on rope: prefill has {"rope_type": "yarn"}' in caplog.text


@pytest.mark.parametrize("drafting", ["kv_producer", "kv_consumer"])
def test_a_draft_layer_on_one_side_frees_prefill_at_once_and_its_cure_works(start, caplog, drafting):
    def pair(**cure):
        for role in ("kv_producer", "kv_consumer"):
            kinds, options = (("full", "full", "draft"), cure) if role == drafting else (("full", "full"), {})
            yield start(role, kinds, tp=2, hold_timeout=600, **options)

    prefill, decode = pair()
    assert decode.serve(PROMPT, prefill.offer(PROMPT)) == len(PROMPT)
    assert "disagree on draft layers" in caplog.text and '"draft": false' in caplog.text
    prefill.run()
    prefill, decode = pair(draft=False)
    assert decode.serve(PROMPT, prefill.offer(PROMPT)) == 1


def images(*identifiers):
    places = (SimpleNamespace(offset=20 + 20 * n, length=10) for n in range(len(identifiers)))
    return [
        SimpleNamespace(modality="image", identifier=identifier, mm_position=place)
        for identifier, place in zip(identifiers, places, strict=True)
    ]


def matched(engine, offer, **fields):
    """The tokens that decode would fetch for a request with fields that the toy cannot run."""
    request = SimpleNamespace(
        **{"mm_features": [], "lora_request": None, "prompt_embeds": None} | fields,
        request_id=f"r{id(offer)}", prompt_token_ids=PROMPT, kv_transfer_params=offer, abort_immediately=False,
    )  # fmt: skip
    engine.scheduler.connector.on_new_request(request)
    return engine.scheduler.connector.get_num_new_matched_tokens(request, 0)[0]


def offered(engine, **fields):
    request = SimpleNamespace(
        **{"mm_features": [], "lora_request": None, "prompt_embeds": None} | fields,
        request_id="r", prompt_token_ids=PROMPT, num_prompt_tokens=len(PROMPT),
        kv_transfer_params={"do_remote_decode": True}, status=SimpleNamespace(name="FINISHED_STOPPED"),
    )  # fmt: skip
    engine.scheduler.connector.on_new_request(request)
    return json.loads(json.dumps(engine.scheduler.connector.request_finished(request, [1, 2, 3, 4, 5])[1]))


@pytest.mark.parametrize(
    ("ours", "tokens"), [(("cat", "dog"), 71), (("cat", "fox"), 40), (("dog", "cat"), 20), (("cat",), 40), ((), 20)]
)
def test_only_the_tokens_before_another_image_are_fetched(pair, ours, tokens):
    prefill, decode = pair()
    assert matched(decode, offered(prefill, mm_features=images("cat", "dog")), mm_features=images(*ours)) == tokens


def test_a_decode_that_is_given_no_images_takes_prefills(pair):
    prefill, decode = pair(decode={"model": {"multimodal_config": Settings(language_model_only=True)}})
    assert matched(decode, offered(prefill, mm_features=images("cat"))) == len(PROMPT)


def test_a_prompt_with_embeddings_takes_no_offer(pair):
    prefill, decode = pair()
    assert matched(decode, offered(prefill), prompt_embeds=torch.zeros(71, 4)) == 0


@pytest.mark.parametrize(("weights", "tokens"), [(WEIGHTS, 71), (tuned(0), 0)])
def test_an_adapter_is_known_by_its_weights(pair, tmp_path, weights, tokens):
    prefill, decode = pair()
    theirs, ours = (
        SimpleNamespace(lora_name="a", lora_path=checkpoint(tmp_path / name, tensors), lora_int_id=1)
        for name, tensors in (("theirs", WEIGHTS), ("ours", weights))
    )
    assert matched(decode, offered(prefill, lora_request=theirs), lora_request=ours) == tokens


def floats(value):
    """As a protobuf Struct gives it back."""
    if isinstance(value, dict):
        return {key: floats(each) for key, each in sorted(value.items())}
    if isinstance(value, list):
        return list(map(floats, value))
    return float(value) if type(value) is int else value


def test_with_a_secret_decode_dials_only_what_prefill_signed(start, caplog, monkeypatch):
    monkeypatch.setenv("EEPLAN_SECRET", "sesame")
    prefill, decode = start("kv_producer"), start("kv_consumer", secret="sesame", prefix_caching=False)
    good = prefill.offer(PROMPT)
    assert "sesame" not in json.dumps(good)
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        elsewhere = good | {"eeplan": good["eeplan"] | {"senders": [list(decoy.getsockname())]}}
        unsigned = copy.deepcopy(elsewhere)
        del unsigned["eeplan"]["signature"]
        of_another_model = elsewhere | {"eeplan": elsewhere["eeplan"] | {"identity": []}}
        other_blocks = good | {"remote_block_ids": [[9, 8, 7, 6, 5]]}
        for forged in (elsewhere, unsigned, of_another_model, other_blocks):
            assert decode.serve(PROMPT, forged) == len(PROMPT)
        decoy.settimeout(0.2)
        with pytest.raises(TimeoutError):
            decoy.accept()
    assert caplog.text.count("signature is wrong or missing") == 4
    assert decode.serve(PROMPT, floats(good)) == 1
