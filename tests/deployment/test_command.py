"""`eeplan check`."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from eeexec._deployment import MAX_FILE
from eeexec.cli import _check, main
from tests.deployment.scripts import pair

EXAMPLES = Path(__file__).parents[2] / "examples" / "launch"


@pytest.fixture
def check(capsys):
    def run(*words):
        status = main(["check", *map(str, words), "--json"])
        out, error = capsys.readouterr()
        return status, json.loads(out) if out else error

    return run


def kinds(result):
    return sorted(finding["kind"] for finding in result["findings"] if finding["severity"] != "note")


def test_the_examples(check):
    status, result = check(EXAMPLES / "clean.sh", "--device", "a3")
    assert (status, kinds(result), result["costs"][0]["total_bytes"]) == (0, [], 94 * 4 * 4096 * 512)
    status, result = check(EXAMPLES / "mistakes.sh")
    assert (status, kinds(result)) == (1, ["experts", "impossible", "ports", "refused"])


@pytest.mark.parametrize(
    ("script", "model", "expected"),
    [
        ("ascend-mla-context-parallel", "deepseek-v3", []),
        ("ascend-three-mistakes", "qwen3-235b-a22b", ["impossible", "mismatch", "ports"]),
        ("sglang-dp-attention", "qwen3-30b-a3b", []),
        ("vllm-nixl-both-roles", "llama-3.1-70b", []),
    ],
)
def test_operators_scripts(check, shared, script, model, expected):
    status, result = check(shared / "launch" / f"{script}.sh", "--model", shared / "models" / f"{model}.json")
    assert (status, kinds(result), len(result["costs"])) == (int(bool(expected)), expected, int(not expected))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "gbk", "cp1252"])
def test_encodings(check, tmp_path, encoding):
    (tmp_path / "a.sh").write_bytes(f"# \xe9\n{pair('-tp 3')}".replace("\n", "\r\n").encode(encoding))
    assert kinds(check(tmp_path / "a.sh", "--model", "deepseek-v3")[1]) == ["impossible"]


def test_options_reach_the_report(check, tmp_path):
    for name, line in zip("ab", pair(*["-tp $TP --kv-cache-dtype fp8"] * 2).splitlines(), strict=True):
        (tmp_path / name).write_text(line)
    options = shlex.split("--model deepseek-v3 --set TP=2 --tokens 10 --link-gbps 1 --roles prefill,decode")
    (cost,) = check(tmp_path / "a", tmp_path / "b", *options)[1]["costs"]
    assert (cost["total_bytes"], cost["link_gbps"]) == (2 * 61 * 10 * 576, 1)


def test_a_script_is_never_run(check, tmp_path):
    (tmp_path / "a.sh").write_text(
        f"touch {tmp_path}/ran\nvllm serve $(touch {tmp_path}/ran) -tp `touch {tmp_path}/ran`"
    )
    assert check(tmp_path / "a.sh")[0] == 0
    assert not (tmp_path / "ran").exists()


def test_bad_input(check, tmp_path):
    (tmp_path / "big").write_text("#" * 300_000)
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    clean = EXAMPLES / "clean.sh"
    for words, cause in [
        ([tmp_path / "absent"], "cannot read"),
        ([tmp_path], "cannot read"),
        ([tmp_path / "big"], "256 KiB"),
        ([tmp_path / "binary"], "not a script"),
        ([clean, "--model", "nope"], "does not exist"),
        ([clean, "--set", "TP"], "NAME=VALUE"),
        ([clean, "--tokens", "0"], "tokens=0"),
    ]:
        status, error = check(*words)
        assert status == 2 and cause in error


def test_it_reads_standard_input_and_loads_nothing_heavy():
    code = (
        "import sys; from eeexec.cli import main; status = main(['check', '-']);"
        "assert not {'torch', 'matplotlib', 'hypothesis', 'pandas'} & set(sys.modules); sys.exit(status)"
    )
    text = (EXAMPLES / "clean.sh").read_text()
    done = subprocess.run([sys.executable, "-c", code], input=text, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "0 errors" in done.stdout


def test_help_has_examples(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--help"])
    assert "eeplan check launch.sh --model deepseek-v3" in capsys.readouterr().out
    assert f"{MAX_FILE // 1024} KiB" in _check.__doc__


def test_releases_memory_and_several_values_reach_the_report(check, tmp_path):
    script = tmp_path / "a.sh"
    script.write_text("sglang serve --model-path DeepSeek-R1 --tp $TP --disable-cuda-graph")
    assert kinds(check(script, "--set", "TP=16", "--memory-gib", "80", "--tokens", "32k")[1]) == []
    assert kinds(check(script, "--set", "TP=16", "--version", "sglang=1.0")[1]) == ["refused"]
    status, result = check(script, "--each", "TP=4,16", "--memory-gib", "80")
    assert (status, kinds(result), [server["tp"] for server in result["servers"]]) == (1, ["memory"], [4, 16])
