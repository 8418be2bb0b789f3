"""The frameworks' own code, read from their published wheels, as oracles and benchmark peers."""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from eeexec.frameworks import TESTED_WITH

CACHE = Path(os.environ.get("EEPLAN_PEERS") or Path(__file__).parents[2] / ".cache" / "peers")
VERSIONS = {"vllm-ascend": "0.23.0", "vllm": "0.33.0", "sglang": "0.5.23"}
PLATFORMS = ("manylinux_2_34_x86_64", "manylinux_2_28_x86_64")


def versions(name):
    """The versions that interface tests run against: the tested ones, or under `make test-newest` the newest."""
    if not os.environ.get("EEPLAN_NEWEST"):
        return TESTED_WITH[name]
    variable = f"EEPLAN_NEWEST_{name.replace('-', '_')}"  # for child processes, which may have no network
    if variable not in os.environ:
        os.environ[variable] = _newest(name)
    return (os.environ[variable],)


def _newest(name):
    command = [sys.executable, "-m", "pip", "index", "versions", "--json", name]
    if name == "vllm-ascend":  # It follows vLLM with release candidates alone.
        command.append("--pre")
    return json.loads(subprocess.run(command, check=True, capture_output=True, timeout=120).stdout)["latest"]


def wheel(name, version=None):
    """The folder that holds the Python files of a wheel, downloaded on first use and never installed."""
    version = version or VERSIONS[name]
    root = CACHE / f"{name}-{version}"
    if not root.exists():
        _download(name, version, root)
    return root


def metadata(name, version):
    """The text of a wheel's METADATA."""
    root = wheel(name, version)
    if not (root / "METADATA").exists():  # An older checkout filled the cache.
        _download(name, version, root)
    return (root / "METADATA").read_text(encoding="utf-8")


def _download(name, version, root):
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        download = ["download", "-q", "--no-deps", "--only-binary", ":all:", "--python-version", "3.11"]
        download += [f"--platform={platform}" for platform in PLATFORMS]
        command = [sys.executable, "-m", "pip", *download, "-d", scratch, f"{name}=={version}"]
        subprocess.run(command, check=True, timeout=280)
        (path,) = Path(scratch).glob("*.whl")
        files = Path(scratch, "files")
        with zipfile.ZipFile(path) as archive:
            archive.extractall(files, [n for n in archive.namelist() if n.endswith((".py", ".pyi"))])
            (own,) = (n for n in archive.namelist() if n.endswith(".dist-info/METADATA") and n.count("/") == 1)
            (files / "METADATA").write_bytes(archive.read(own))
        try:
            files.rename(root)
        except OSError:  # Another process was quicker.
            (files / "METADATA").replace(root / "METADATA")
