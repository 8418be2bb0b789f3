"""The plugin's entry points under each framework's own loader, each time in a new process."""

import os
import re
import subprocess
import sys

import pytest

from eeexec.frameworks._plugin import parts_of
from eeplan import _parts
from tests import peers

pytestmark = pytest.mark.interface

# The files of a wheel that its loader needs, and the call that a server makes.
LOADERS = {
    "vllm": (["vllm/plugins", "vllm/envs.py"], "from vllm.plugins import load_general_plugins as load"),
    "sglang": (["sglang/srt/plugins", "sglang/srt/environ.py"], "from sglang.srt.plugins import load_plugins as load"),
}
PARTS = """
import sys, types
from eeexec.frameworks._plugin import Patch

def count(module):
    module.patched += 1

def fail(module):
    raise ValueError("it has another interface")

PARTS = {{
    "good": (Patch("{0}.target", "its target", count),),
    "both": (Patch("{0}.target", "its target", count), Patch("{0}.other", "its other", count)),
    "bad": (Patch("{0}.target", "its target", fail),),
    "lost": (Patch("{0}.moved.away", "what is gone", count),),
}}
sys.modules["eeexec.frameworks.{0}._parts"] = types.SimpleNamespace(PARTS=PARTS)
"""


class Framework:
    """A package that has the wheel's plugin loader and two modules to patch."""

    def __init__(self, name, version, folder):
        self.name = name
        self.folder = folder
        files, self.loader = LOADERS[name]
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).symlink_to(peers.wheel(name, version) / file)
        (folder / name / "__init__.py").touch()
        for module in ("target", "other"):
            (folder / name / f"{module}.py").write_text("patched = 0")

    def run(self, code, variable=None, parts=PARTS, **environment):
        inherited = {name: value for name, value in os.environ.items() if not re.match("EEPLAN$|.*_PLUGINS$", name)}
        if variable is not None:
            environment["EEPLAN"] = variable
        script = "\n".join([parts.format(self.name), self.loader, code.format(self.name)])
        command = [sys.executable, "-B", "-c", script]
        return subprocess.run(
            command, cwd=self.folder, env=inherited | environment, capture_output=True, text=True, timeout=120
        )


@pytest.fixture(scope="module", params=LOADERS)
def framework(request, tmp_path_factory):
    return Framework(request.param, peers.versions(request.param)[-1], tmp_path_factory.mktemp(request.param))


def log_lines(done):
    return re.findall(r"^eeplan\[\d+\]: (.*)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("variable", [None, " , "])
def test_without_the_variable_it_imports_and_changes_nothing(framework, variable):
    code = """
import sys
before, finders = set(sys.modules), list(sys.meta_path)
load()
assert sys.meta_path == finders
print(*sorted(name for name in set(sys.modules) - before if name.partition(".")[0] not in sys.stdlib_module_names))
"""
    done = framework.run(code, variable, parts="")
    assert (done.returncode, done.stderr) == (0, "")
    ours = ["eeexec", "eeexec.errors", "eeexec.frameworks", "eeexec.frameworks._interface", "eeexec.frameworks._plugin"]
    assert done.stdout.split() == ours


def test_listing_the_real_parts_imports_nothing_heavy():
    code = """
import sys
from eeexec.frameworks import TESTED_WITH, _plugin
print(*(",".join(sorted(_plugin.parts_of(name))) for name in TESTED_WITH))
assert not {"torch", "numpy", "eeplan", "vllm", "vllm_ascend", "sglang"} & set(sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)
    assert printed.split() == ["elastic,experts,kv", "experts,kv,sleep,step", "experts,kv,step"]


def test_a_patch_waits_for_its_module_or_comes_at_once_and_is_logged(framework):
    code = """
import {0}.target
load()
assert {0}.target.patched == 1 and "{0}.other" not in sys.modules
from {0}.other import patched
assert patched == 1
"""
    done = framework.run(code, "Both")
    assert done.returncode == 0, done.stderr
    assert log_lines(done) == ["both replaces its target", "both replaces its other"]


def test_loading_twice_or_naming_a_patch_twice_applies_it_once(framework):
    code = """
from eeexec.frameworks import _plugin
load()
_plugin.{0}()
import {0}.target
_plugin.{0}()
assert {0}.target.patched == 1
"""
    done = framework.run(code, "good, both good")
    assert done.returncode == 0, done.stderr
    assert log_lines(done) == ["good replaces its target"]


@pytest.mark.parametrize(
    ("variable", "before", "message"),
    [
        ("good,god", "", "'god' of EEPLAN=good,god: .* no part 'god'; choose from good, both, bad, lost"),
        ("lost", "", r"'lost' of EEPLAN=lost: .* no module \w+\.moved\.away"),
        ("bad", "", "'bad' of EEPLAN=bad: it has another interface"),
        ("bad", "import {0}.target", "'bad' of EEPLAN=bad: it has another interface"),
        ("good", "sys.modules['wrapt'] = None", "'good' of EEPLAN=good: .*wrapt"),
    ],
)
def test_a_failure_stops_the_process_even_where_errors_are_swallowed(framework, variable, before, message):
    code = f"""
{before}
try:
    load()
    import {{0}}.target
except Exception:
    pass
print("serving")
"""
    done = framework.run(code, variable)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(f"eeplan cannot apply {message}", done.stderr) and "Traceback" not in done.stderr


def test_vllm_ascends_parts_take_the_place_of_vllms(tmp_path):
    vllm = Framework("vllm", peers.versions("vllm")[-1], tmp_path)
    (tmp_path / "vllm_ascend").mkdir()
    (tmp_path / "vllm_ascend/__init__.py").touch()
    assert "vllm-ascend has no part 'x'; choose from kv, experts, step, sleep" in vllm.run("load()", "x", "").stderr


def test_a_patch_reaches_the_from_imports_of_its_own_framework_alone(framework):
    code = """
from eeexec.frameworks._plugin import replace_everywhere
import {0}.target, {0}.other
stranger = sys.modules["stranger"] = types.ModuleType("stranger")
{0}.target.thing = {0}.other.thing = stranger.thing = theirs = object()
{0}.thing = "another of that name"
replace_everywhere({0}.target, "thing", "ours")
print({0}.target.thing, {0}.other.thing, stranger.thing is theirs, {0}.thing)
"""
    assert framework.run(code).stdout == "ours ours True another of that name\n"


@pytest.mark.parametrize("name", _parts.PARTS)
def test_the_checker_of_launch_scripts_knows_each_part(name):
    assert set(_parts.PARTS[name]) == set(parts_of(name))
