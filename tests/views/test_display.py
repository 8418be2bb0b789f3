"""Plans in Jupyter and on the command line."""

import base64
import io
import json
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter

from eeexec.cli import main
from eeplan import CacheGroup, Layout, Model, Part, elastic, experts, kv, sleep, step

COMMAND = ["transfer", "--model", "kimi-k2", "--prefill", "tp=2,dcp=2", "--decode", "tp=1", "--tokens", "100"]
NAME = r'<b x="1">$\nope{$ & a_b^c'


def transfer(name="model"):
    model = Model(1, [CacheGroup(name, [0], 2, [Part("key", 8)], kind="sliding", window=8)], name=name)
    return kv.plan_routes(model, Layout(tp=2), Layout()).bind(range(20), [0, 1], [3, 2])


def shown(plan):
    return DisplayFormatter().format(plan)[0]


def plans():
    """A plan of each kind, and whether it has a picture."""
    config, placement = step.Config(experts=4), experts.place([[1, 2]], 2, 1)
    resize = elastic.plan_resize(elastic.World.of(1, experts=1, slots_per_rank=1), 2)
    drawn = [transfer(), transfer().routes, kv.plan_regions([kv.Extent(0, 0, 1)]), step.comm_ranges(config)]
    drawn += [placement, experts.plan_moves(placement, experts.Placement([[[0, 1]]])), resize]
    drawn += [elastic.explore((1, 1), faults=0).example]
    plain = [step.plan_forward(config, 1), sleep.plan_sleep(sleep.Worker(groups=("tp",))), resize.after]
    return [pytest.param(plan, plan in drawn, id=type(plan).__name__) for plan in drawn + plain]


@pytest.mark.parametrize(("plan", "drawn"), plans())
def test_every_plan_shows_itself_and_gives_records(plan, drawn):
    bundle, records = shown(plan), plan.records()
    assert "<table>" in bundle["text/html"]
    assert ("image/png" in bundle) == drawn == ("<img" in bundle["text/html"])
    assert json.loads(json.dumps(records)) == records and len(pd.DataFrame(records)) == len(records) > 0


def test_jupyter_shows_the_figure_itself_and_no_global_state_changes():
    settings, plan = repr(matplotlib.rcParams), transfer()
    assert base64.b64decode(shown(plan)["image/png"]) == shown(plan.figure())["image/png"]
    assert repr(matplotlib.rcParams) == settings


@pytest.mark.filterwarnings("error")
def test_users_text_stays_text():
    plan, file = transfer(NAME + "\x1b\ud800"), io.BytesIO()
    html = shown(plan)["text/html"]
    assert "<b x" not in html and html.count("&lt;b x=&quot;1&quot;&gt;$") >= 3 and "mathjax_ignore" in html
    assert (html + str(plan).replace("\n", "")).isprintable()
    with matplotlib.rc_context({"svg.fonttype": "none", "text.usetex": True, "figure.constrained_layout.use": True}):
        plan.figure().savefig(file, format="svg")
    assert sum(NAME + r"\x1b\ud800" in text for text in ElementTree.fromstring(file.getvalue()).itertext()) == 3


def test_a_very_long_name_does_not_stretch_the_page():
    assert transfer("long\n" * 10**5).figure().get_figheight() < 12


def test_a_plan_too_large_to_draw_says_so():
    sides = Layout(tp=2048, dcp=2048, interleave=1), Layout(tp=2048, dcp=2048, block_size=2048)
    bundle = shown(kv.plan_routes(Model.preset("kimi-k2"), *sides))
    assert "image/png" not in bundle and "too many to list or draw" in bundle["text/html"]


def test_without_matplotlib_the_table_is_shown_and_the_cure_is_named(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    bundle = shown(transfer())
    assert "image/png" not in bundle and "<table>" in bundle["text/html"]
    with pytest.raises(ImportError, match="pip install matplotlib"):
        transfer().figure()
    assert main([*COMMAND, "--plot", str(tmp_path / "plan.png")]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "start"), [("a b.PNG", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")])
def test_plot_saves_a_picture_and_still_prints_the_plan(name, start, tmp_path, capsys):
    assert main([*COMMAND, "--json", "--plot", str(tmp_path / name)]) == 0
    assert (tmp_path / name).read_bytes().startswith(start)
    assert json.loads(capsys.readouterr().out)["tokens"] == 100


@pytest.mark.parametrize(
    ("name", "message"),
    [("plan.gif", ".png, .svg"), ("plan", ".png, .svg"), ("no/plan.png", "cannot write"), ("dir.svg", "cannot write")],
)
def test_plot_refuses_a_bad_path(name, message, tmp_path, capsys):
    (tmp_path / "dir.svg").mkdir()
    assert main([*COMMAND, "--plot", str(tmp_path / name)]) == 2
    out, err = capsys.readouterr()
    assert message in err and name in err and not out
    assert [path.name for path in tmp_path.iterdir()] == ["dir.svg"]


def test_matplotlib_loads_only_for_a_plot_and_pyplot_never(tmp_path):
    code = f"""if True:
        import sys
        from eeexec.cli import main
        from eeplan import elastic, experts, step
        assert main({COMMAND}) == 0 and "matplotlib" not in sys.modules
        assert main({COMMAND} + ["--plot", sys.argv[1]]) == 0 and "matplotlib.pyplot" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "plan.png"], check=True, capture_output=True, timeout=200)
