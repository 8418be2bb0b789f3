"""`eeplan doctor --device`, on the CPU. Mooncake and torchrun listen on every interface, so there is only loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

from eeexec import ExecError
from eeexec.cli import _device_checks, _device_runs, _doctor, main
from eeexec.kv import Cache
from tests.transports import isolated


def _report(me, ranks):
    words = ["-m", "eeexec.cli", "doctor", "--device=cpu", "--json"]
    if ranks:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        torchrun = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
        words = [*torchrun.split(), *words]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *words], env=environment, stdout=subprocess.PIPE, timeout=550)
    return done.returncode, done.stdout


@pytest.mark.timeout(700)
@pytest.mark.parametrize("ranks", [None, pytest.param(3, marks=pytest.mark.opt_in)], ids=["alone", "torchrun"])
def test_every_check_passes(ranks):
    if reason := isolated.obstacle("mooncake") or isolated.obstacle("nixl"):
        pytest.skip(reason)
    ((status, report),) = isolated.run("mooncake", _report, 1, ranks, timeout=570)
    findings = {finding["subject"]: finding for finding in json.loads(report)["findings"]}
    assert [findings[f"cpu {name}"]["status"] for name in _doctor._CHECKS] == ["ok"] * 8, findings
    assert status == 0 and "torch " in findings["versions"]["found"]
    assert findings["cpu resize"]["found"].startswith(f"{ranks or 2} to ")


def test_a_check_that_misses_its_deadline_is_an_error_with_a_cure(monkeypatch, capsys):
    monkeypatch.setattr(_doctor, "_environment", lambda timeout: [])
    assert main(["doctor", "--device=cpu", "--only=step", "--timeout=0.001"]) == 1
    out = capsys.readouterr().out
    assert "error    cpu step" in out and "--only step" in out and "cpu pack" not in out


def test_wrong_bytes_fail_the_check(monkeypatch):
    monkeypatch.setattr(Cache, "unpack", lambda cache, leg, buffer: None)
    with pytest.raises(ExecError, match="bytes that arrived are wrong"):
        _device_checks.pack(_device_checks.CheckRank(0, 1, "cpu", "", ("", 0), timeout=1, blocks=1))


def test_one_device_runs_what_it_can(monkeypatch):
    monkeypatch.setattr(_device_runs, "_device_count", lambda kind: 1)
    monkeypatch.setattr(_device_runs.Launcher, "_run", lambda launcher, name: ("", "ran"))
    found = {finding.subject: finding.found for finding in _device_runs.Launcher("npu", 1).run(_doctor._CHECKS)}
    assert found["npu pack"] == found["npu sleep"] == "ran" and found["npu nixl"].startswith("not run")
    for name in ("torch", "step", "resize", "killed-peer"):
        assert found[f"npu {name}"] == "not run: it needs 2 devices"


def test_bad_input_is_refused(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for flag, cure in (("--device=cuda", "use --device cpu"), ("--only=pack", "add --device")):
        assert main(["doctor", flag]) == 2
        assert cure in capsys.readouterr().err
