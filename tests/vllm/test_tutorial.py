"""The tutorial's scripts pass `eeplan check`, and its request goes through real servers with their flags."""

import os
import re
import shlex
import subprocess

from eeexec.cli import main
from tests.test_docs import blocks
from tests.vllm.servers import REAL_SERVERS, Server

PAGE = "docs/tutorial.md"


def check(folder, prefill, decode):
    (folder / "prefill.sh").write_text(prefill)
    (folder / "decode.sh").write_text(decode)
    return main(["check", str(folder / "prefill.sh"), str(folder / "decode.sh"), "--model", "smollm2-135m"])


def test_the_scripts_pass_the_check_until_the_heads_are_split_badly(tmp_path):
    prefill, decode = blocks(PAGE, "bash")
    assert check(tmp_path, prefill, decode) == 0
    assert check(tmp_path, prefill.replace("--port", "--tensor-parallel-size 2 --port"), decode) == 1


def start(log, script):
    words = shlex.split(script.replace("\\\n", ""))
    assert words[0] == "EEPLAN=kv"
    return Server(log, os.environ["EEPLAN_VLLM_MODEL"], *words[words.index("--block-size") :], EEPLAN="kv")


class TestOnRealServers:
    pytestmark = REAL_SERVERS

    def test_the_request_is_answered_from_a_fetched_cache(self, tmp_path):
        scripts = blocks(PAGE, "bash")
        with start(tmp_path / "p.log", scripts[0]) as prefill, start(tmp_path / "d.log", scripts[1]) as decode:
            prefill.wait_until_up()
            decode.wait_until_up()
            (code,) = blocks(PAGE, "py")
            code = code.replace("http://127.0.0.1:8100", prefill.url).replace("http://127.0.0.1:8200", decode.url)
            python = os.environ["EEPLAN_VLLM_PYTHON"]
            printed = subprocess.run(
                [python, "-c", code], capture_output=True, text=True, check=True, timeout=600
            ).stdout
        assert printed.startswith("1, 2, 3")
        assert float(re.search(r"vllm:eeplan_fetch_bytes_sum\S* (\S+)", printed)[1]) > 0
        assert "eeplan[" in decode.log.read_text()
