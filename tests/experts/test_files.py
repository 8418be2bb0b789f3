"""Each file format, against the framework's own writer or reader from its wheel."""

import base64
import io
import json
import pickle
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from eeexec.expert_files import FORMATS, read_loads, read_placement, write_placement
from eeplan import PlanError
from eeplan.experts import Placement, place
from tests import peers
from tests.peers import source

LOADS = np.random.default_rng(0).poisson(50, (3, 2, 8)) * 12  # Any count of replicas divides them.
PLACEMENT = place(LOADS[0] ** 3, 4, 3)
FLAT = PLACEMENT.slots.reshape(2, 12)
BY_SLOT = np.take_along_axis(LOADS // PLACEMENT.replicas, FLAT[None], 2)

interface = pytest.mark.interface
sglang_versions = pytest.mark.parametrize("version", peers.versions("sglang")[-2:])


def theirs(framework, version, file, *names, **scope):
    path = peers.wheel(framework, version) / framework.replace("-", "_") / file
    if not path.exists():
        pytest.skip(f"{framework} {version} has no {file}")
    return SimpleNamespace(**source.definitions(path, names, {"torch": torch, "json": json, "Path": Path, **scope}))


def recorder(version, folder):
    """SGLang's accumulators, on a base that keeps no utilisation."""

    class Base:
        def append(self, *args): ...

    envs = SimpleNamespace(SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR=SimpleNamespace(get=lambda: folder))
    names = "_StatAccumulator", "_DetailAccumulator", "_dump_to_file", "_convert_global_physical_count_to_logical_count"
    scope = {"_UtilizationRateAccumulatorMixin": Base, "envs": envs, "time": time, "logger": mock.Mock()}
    return theirs("sglang", version, "srt/eplb/expert_distribution.py", *names, **scope)


def accumulator(kind, **fields):
    made = object.__new__(kind)
    metadata = SimpleNamespace(num_layers=2, num_logical_experts=8, physical_to_logical_map=torch.tensor(FLAT))
    vars(made).update(_expert_location_metadata=metadata, **fields)
    return made


@interface
@sglang_versions
def test_sglangs_statistics(version, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_reduce", mock.Mock())
    accumulator(
        recorder(version, tmp_path)._StatAccumulator,
        _global_physical_count_of_buffered_step=SimpleNamespace(get_all=lambda: torch.tensor(BY_SLOT)),
        _first_dump=False,
        _communication_group=None,
        _rank=0,
        _enable=False,
    ).dump("file")
    assert read_loads(*tmp_path.glob("*.pt")).tolist() == LOADS.tolist()


@interface
@sglang_versions
def test_sglangs_passes_are_added_over_ranks(version, tmp_path):
    for rank, part in enumerate([BY_SLOT // 3, BY_SLOT - BY_SLOT // 3, []]):
        made = accumulator(recorder(version, tmp_path)._DetailAccumulator, _records=[], _rank=rank)
        for step, counts in enumerate(part, 7):
            made.append(step, "primary", {"global_physical_count": torch.tensor(counts)}, {})
        made.dump("file")
    window = read_loads(*tmp_path.glob("*.pt"))
    assert window[window.any(axis=(1, 2))].tolist() == LOADS.tolist()


@interface
@sglang_versions
def test_sglang_loads_our_placement(version, tmp_path):
    write_placement(PLACEMENT, path := tmp_path / "placement.json", "sglang")
    settings = SimpleNamespace(init_expert_location=str(path))
    metadata = SimpleNamespace(
        init_by_mapping=lambda config, physical_to_logical_map, moe_ep_rank: physical_to_logical_map
    )
    scope = {"ExpertLocationMetadata": metadata, "logger": mock.Mock(), "get_exec": lambda: mock.Mock(moe=settings)}
    reader = theirs(
        "sglang", version, "srt/eplb/expert_location.py", "compute_initial_expert_location_metadata", **scope
    )
    assert reader.compute_initial_expert_location_metadata(model_config=None, moe_ep_rank=0) == FLAT.tolist()


@interface
def test_vllm_ascend_loads_our_snapshot_and_we_load_its_own(tmp_path):
    path = peers.wheel("vllm-ascend", peers.versions("vllm-ascend")[-1]) / "vllm_ascend/distributed/eplb/placement.py"
    stand_ins = [source.module("vllm.distributed.eplb", eplb_state=None), source.module("vllm.logger", logger=None)]
    with source.installed([*source.with_packages(stand_ins), wheel := source.module("placement")]):
        source.run_file(wheel, path)
    write_placement(PLACEMENT, ours := tmp_path / "ours.json", "vllm-ascend")
    ranks = SimpleNamespace(rank=lambda: 0, size=lambda: 4)
    snapshot = wheel.read_static_placement_snapshot(ours, SimpleNamespace(rank=lambda: 0, size=lambda: 1))
    model = SimpleNamespace(moe_layers=[0, 1], num_logical_experts=8, num_redundant_experts=4)
    assert wheel.slice_static_role_rows(snapshot, "target", model, ranks) == FLAT.tolist()
    wheel.write_placement_snapshot(tmp_path / "theirs.json", snapshot | {"draft": snapshot["target"]})
    assert read_placement(tmp_path / "theirs.json") == PLACEMENT


def expert_maps():
    """vllm-ascend 0.23's own table of the placement."""
    worker = theirs("vllm-ascend", "0.23.0", "eplb/core/eplb_worker.py", "local2global")
    return worker.local2global(None, torch.tensor(PLACEMENT.slots))


@interface
def test_the_older_vllm_ascend_loads_our_map_and_we_load_its_own(tmp_path):
    write_placement(PLACEMENT, ours := tmp_path / "ours.json", "vllm-ascend-0.23")
    reader = theirs("vllm-ascend", "0.23.0", "eplb/core/eplb_utils.py", "expert_file_to_tensor")
    assert [reader.expert_file_to_tensor(ours, layer)[0].tolist() for layer in (0, 1)] == PLACEMENT.slots.tolist()
    writer = theirs("vllm-ascend", "0.23.0", "eplb/adaptor/vllm_adaptor.py", "_export_tensor_to_file")
    writer._export_tensor_to_file(SimpleNamespace(rank_id=0), expert_maps(), tmp_path / "theirs.json")
    assert json.loads(ours.read_text()) == json.loads((tmp_path / "theirs.json").read_text())
    assert read_placement(tmp_path / "theirs.json") == PLACEMENT


@interface
@pytest.mark.parametrize("samples", [slice(None), 0])
def test_the_older_vllm_ascends_loads(tmp_path, samples):
    shared = {"moe_load": torch.tensor(BY_SLOT).view(3, 2, 4, 3)[samples], "expert_maps": expert_maps()}
    torch.save(shared, tmp_path / "shared.pt")
    assert read_loads(tmp_path / "shared.pt").tolist() == LOADS[samples].reshape(-1, 2, 8).tolist()


def test_vllms_windows_are_summed_by_expert_and_over_ranks(tmp_path):
    for rank, part in enumerate([BY_SLOT // 3, BY_SLOT - BY_SLOT // 3]):
        state = {"expert_load_window": torch.tensor(part), "physical_to_logical_map": torch.tensor(FLAT)}
        torch.save(state, tmp_path / f"{rank}.pt")
    assert read_loads(*tmp_path.glob("*.pt")).tolist() == LOADS.tolist()


@interface
@pytest.mark.parametrize(
    ("routed", "counts"),
    [
        ([[[0, 0], [0, 3]], [[0, 0], [3, 1]], [[0, 0], [0, 0]]], [[0, 0, 0, 0, 0], [1, 1, 0, 2, 0]]),
        ([[[0], [0]], [[0], [2]]], [[0, 0, 0, 0, 0], [1, 0, 1, 0, 0]]),
    ],
    ids=["top 2", "top 1"],
)
def test_vllms_responses_with_a_dense_first_layer(tmp_path, routed, counts):
    scope = {"io": io, "np": np, "pybase64": base64}
    encode = theirs("vllm", peers.versions("vllm")[-1], "utils/serial_utils.py", "numpy2base64", **scope).numpy2base64
    response = {"choices": [{"routed_experts": encode(np.array(routed, np.uint8))}, {"routed_experts": None}]}
    (one := tmp_path / "one.json").write_text(json.dumps(response))
    (two := tmp_path / "two.jsonl").write_text(f"\ufeff{json.dumps(response)}\r\n\r\n{json.dumps(response)}\r\n")
    assert read_loads(one, two, experts=5).tolist() == [counts, (np.array(counts) * 2).tolist()]
    for experts, message in ((None, "how many experts"), (2, "below 2")):
        with pytest.raises(PlanError, match=message):
            read_loads(one, experts=experts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_arrays_and_json_as_editors_save_it(tmp_path, encoding):
    text = json.dumps({"logical_count": LOADS[0].tolist()}, indent=1)
    (tmp_path / "a.json").write_text(text, encoding, newline="\r\n")
    (tmp_path / "b.JSON").write_text(json.dumps(LOADS[1].tolist()))
    np.save(tmp_path / "c.npy", LOADS[2:])
    assert read_loads(*sorted(tmp_path.iterdir())).tolist() == LOADS.tolist()


@pytest.mark.parametrize("form", FORMATS)
def test_what_is_written_is_read_back(tmp_path, form):
    write_placement(PLACEMENT, path := tmp_path / "placement.json", form)
    assert read_placement(path, ranks=4) == read_placement(str(path), slots_per_rank=3) == PLACEMENT
    with pytest.raises(PlanError, match="5"):
        read_placement(path, ranks=5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b"", "is not JSON"),
        ("a.json", b'{"logical_count": [[1, 2], [3', "is not JSON"),
        ("a.json", b'{"logical_count": [[1, 2], [3]]}', "not an array"),
        ("a.json", b'{"logical_count": [[1, NaN]]}', "finite"),
        ("a.json", b'{"physical_to_logical_map": [[0]]}', r"no loads among its keys \(physical"),
        ("a.json", b'{"expert_load_window": [[1]]}', "'physical_to_logical_map' is missing"),
        ("a.json", b'{"expert_load_window": [[1]], "physical_to_logical_map": [[0, 1]]}', "same time"),
        ("a.json", b'{"records": [1], "last_physical_to_logical_map": [[0]]}', "'global_physical_count' is missing"),
        ("a.json", b'{"choices": [{"text": "hi"}]}', "--enable-return-routed-experts"),
        ("a.json", b'{"choices": [{"routed_experts": "abcd"}]}', "damaged"),
        ("a.json", b'[{"logical_count": [[1]]}, {"logical_count": [[1, 2]]}]', r"\[1, 1\] and \[1, 2\]"),
        ("a.jsonl", b"{}\n{", "JSON lines"),
        ("a.npy", b"[[1]]", "not an array"),
        ("a.pt", b"", "plain tensors"),
        ("a.pt", b"PK\x03\x04", "plain tensors"),
        ("a.pt", pickle.dumps(Path("an object"), 2), "plain tensors"),
    ],
)
def test_a_bad_file_of_loads_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PlanError, match=f"{name}.*{message}"):
        read_loads(tmp_path / name, experts=8)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"logical_count": [[1]]}, "no placement"),
        ({"physical_to_logical_map": [[0, 1]]}, "how many ranks"),
        ({"physical_to_logical_map": [[0, 2, 2]]}, "lacks expert 1"),
        ({"version": 2, "target": {}}, "version=2"),
        ({"layer_list": [{"device_list": [{"device_expert": [0]}, {"device_expert": [1, 2]}]}]}, "not an array"),
    ],
)
def test_a_bad_placement_is_named(tmp_path, document, message):
    (tmp_path / "a.json").write_text(json.dumps(document))
    with pytest.raises(PlanError, match=f"a.json.*{message}"):
        read_placement(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("slots", "name", "form", "message"),
    [
        ([[[0, 0], [1, 0]]], "a.json", "vllm-ascend", "rank 0 has expert 0 twice"),
        ([[[0, -1]]], "a.json", "sglang", "empty slots"),
        ([[[0]]], "a.txt", "sglang", r"\.json"),
        ([[[0]]], "a.json", "vllm", "loads no placement"),
        ([[[0]]], "missing/a.json", "eeplan", "cannot write"),
    ],
)
def test_what_would_not_load_is_not_written(tmp_path, slots, name, form, message):
    with pytest.raises(PlanError, match=message):
        write_placement(Placement(slots), tmp_path / name, form)
    assert not list(tmp_path.iterdir())
