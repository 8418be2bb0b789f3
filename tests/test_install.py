"""The package installs outside the checkout, and plans without torch."""

import subprocess
import sys
from pathlib import Path

import pytest

import eeplan

ROOT = Path(__file__).parents[1]
PROBE = """
import importlib.metadata, importlib.resources, importlib.util, eeexec, eeplan
assert "site-packages" in eeplan.__file__ and not importlib.util.find_spec("torch")
assert all((importlib.resources.files(package) / "py.typed").is_file() for package in (eeplan, eeexec))
assert importlib.metadata.version("eeplan") == eeplan.__version__
from eeplan import deployment, elastic, experts, kv, serialize, sleep, step, views
"""


def run(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, timeout=250, **{"check": True} | options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_plans_without_torch(source, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # By way of the source archive.
        (target,) = tmp_path.glob("*.whl")
    programs = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    run(sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-compile", target)
    run(programs / "python", "-c", PROBE, cwd=tmp_path)
    assert run(programs / "eeplan", "--version").stdout == f"eeplan {eeplan.__version__}\n"
    flags = ["--model=kimi-k2", "--prefill=tp=2", "--decode=tp=1", "--tokens=100"]
    assert "6.7 MiB" in run(programs / "eeplan", "transfer", *flags, cwd=tmp_path).stdout
    for words, cure in ((["rehearse"], "torch"), (["transfer", "--plot=plan.png"], "matplotlib")):
        refused = run(programs / "eeplan", *words, *flags, cwd=tmp_path, check=False)
        assert refused.returncode == 2 and "pip install" in refused.stderr and cure in refused.stderr
