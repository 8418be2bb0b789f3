import re

import nbformat
import pytest

from tests.peers import wheel
from tests.views import notebooks

# What each notebook's prose says of its outputs.
CLAIMS = {
    "collective": [r"ALLTOALL: the step exceeds", r"fits the MC2 capacity of 4096"],
    "decode_layout": [r"tp=8, ep=8 +11\.5 +62 ", r"dcp=2 +5\.7 +31 ", r"Impossible: tp=12", r"fits on 4 such"],
    "expert_loads": [
        r"for the sum +1\.[12]\d .* 3\d% ",
        r"for the window +1\.0\d +1\.0\d +4\d% ",
        r"minimum is 11 slots",
    ],
    "own_connector": [r"decode: +Layout\(tp=1, pcp=2\)", r"returned: .*\(1, 1, 0, 1\)", r"eeplan: .*\(1, 1, 0, 0\)"],
    "resize": [r"old placement +3\d\d ", r"afresh +\d{3,4} ", r"member 1 enters a step that member 0 will skip"],
}
each = pytest.mark.parametrize("path", notebooks.PATHS, ids=lambda path: path.stem)


def text_of(notebook):
    found = notebooks.outputs(notebook)
    parts = [part for o in found for kind, part in o.get("data", {}).items() if kind.startswith("text/")]
    return "\n".join([*parts, *(o.get("text", "") for o in found)])


def pictures(notebook):
    return [any("image/png" in o.get("data", ()) for o in cell.get("outputs", ())) for cell in notebook.cells]


def test_every_notebook_has_claims():
    assert [path.stem for path in notebooks.PATHS] == sorted(CLAIMS)


@each
def test_a_notebook_runs_and_shows_what_it_says(path):
    wheel("vllm-ascend")
    stored, notebook = nbformat.read(path, 4), nbformat.read(path, 4)
    sliders = any("@interact" in cell.source for cell in stored.cells)
    if sliders:
        notebook.cells.append(nbformat.v4.new_code_cell("show.widget.children[0].value = 16"))
    notebooks.execute(notebook)
    assert not [o for o in notebooks.outputs(notebook) if o.output_type == "error" or o.get("name") == "stderr"]
    assert pictures(notebook)[: len(stored.cells)] == pictures(stored)
    for claim in CLAIMS[path.stem] + [r"-> Layout\(tp=16, dcp=2"] * sliders:
        assert re.search(claim, text_of(notebook)), claim


@each
def test_a_stored_notebook_reads_without_running(path):
    raw, notebook = path.read_text(), nbformat.read(path, 4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert any(pictures(notebook)) and len(raw) < 300_000
    assert "widget-view" not in raw and not re.search(r"\d\d:\d\d:\d\d|site-packages| at 0x", raw)
    assert not any(cell.metadata for cell in notebook.cells)
