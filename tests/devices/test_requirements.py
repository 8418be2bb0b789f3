"""Installing eeplan, with any extra, keeps what a framework has pinned."""

import tomllib
from pathlib import Path

import pytest
from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from eeexec.cli._findings import _OLDEST_TORCH
from eeexec.frameworks import TESTED_WITH
from tests import peers

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
OURS = [Requirement(line) for lines in (PROJECT["dependencies"], *EXTRAS.values()) for line in lines]


def _floor(requirement):
    """Ours have nothing but a floor, so the newest version that a framework allows decides."""
    (clause,) = requirement.specifier
    assert clause.operator == ">="
    return clause.version


def conflicts(ours, theirs):
    found = []
    for mine in ours:
        for other in theirs:
            if not mine.specifier or canonicalize_name(mine.name) != canonicalize_name(other.name):
                continue
            for clause in other.specifier:
                is_cap = clause.operator in ("==", "~=", "<", "<=")
                names_a_version_of_ours = clause.operator != "<" and clause.version.removesuffix(".*") in mine.specifier
                if is_cap and not names_a_version_of_ours and _floor(mine) not in SpecifierSet(str(clause)):
                    found.append(f"{mine} against {other}")
    return found


def _wheels():
    for name in TESTED_WITH:
        for version in peers.versions(name):
            is_extra_download = (name, version) == ("vllm", "0.32.0")
            yield pytest.param(name, version, marks=[pytest.mark.opt_in] if is_extra_download else [])


@pytest.mark.interface
@pytest.mark.parametrize(("name", "version"), list(_wheels()))
def test_our_requirements_admit_the_frameworks(name, version):
    fields, _ = parse_email(peers.metadata(name, version))
    required = map(Requirement, fields["requires_dist"])
    theirs = [r for r in required if r.marker is None or r.marker.evaluate({"extra": "", "sys_platform": "linux"})]
    assert "torch" in {requirement.name for requirement in theirs}
    assert conflicts(OURS, theirs) == []


@pytest.mark.parametrize(
    ("theirs", "conflict"),
    [
        ("==2.10.0", True),
        ("<2.11", True),
        ("~=2.10.0", True),
        ("==2.13.*", False),
        (">=2.4,<3", False),
        ("~=2.9", False),
    ],
)
def test_a_floor_above_a_pin_is_a_conflict(theirs, conflict):
    assert bool(conflicts([Requirement("torch>=2.11")], [Requirement(f"Torch{theirs}")])) == conflict


def test_each_build_of_mooncake_has_an_extra_and_the_doctor_knows_the_floor():
    for build in ("", "-cuda13", "-npu", "-non-cuda"):
        assert f"mooncake-transfer-engine{build}" in EXTRAS[f"mooncake{build}"]
    assert EXTRAS["exec"] == ["torch>={}.{}".format(*_OLDEST_TORCH)]
