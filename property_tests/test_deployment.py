"""Any text gives findings or a refusal; cures work; and the quick cost equals the planner's."""

import json
import re
import shlex
from pathlib import Path

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from eeexec import read_deployment
from eeplan import Layout, Model, PlanError, deployment, kv
from eeplan.deployment._flags import KNOWN_CONNECTORS, OPTIONS
from tests.deployment import scripts
from tests.deployment.scripts import pair, report

SAMPLES = [path.read_text() for path in sorted((Path(__file__).parents[1] / "examples" / "launch").glob("*.sh"))]
TOKENS = r"""
    vllm serve m sglang -tp --tp 2 0 $ $A ${A} ${A:- ${A[ ${@: $(( )) $( ( ) { } [ ] [[ ]] ' " ` \ ; ;; & && || | < > #
    = == A= A=( A+= A[1]= if then else elif fi for in do done while case esac f() f function export local unset shift
    eval read -d source ssh <<E <<'E' E "$@" $1 * . -- - --config --kv-transfer-config --kv-transfer-config.kv_role
    $(seq {1..3} ((i=0;i<3;i++)) set -a ! -n -z $# ${#A[@]} run.sh getopts -gt
"""
SOUP = st.lists(st.sampled_from([*TOKENS.split(), *" " * 20, *"\n" * 6, "\r", "\\\n", "vllm serve m "]), max_size=40)
MODELS = st.sampled_from([None, *map(Model.preset, Model.presets())])


def answers(text, model=None):
    try:
        found = report(text, model)
    except PlanError as error:
        assert "; " in str(error)
        return
    shown = (
        str(found) + found._repr_html_() + json.dumps([found.records(), found.deployment.records()], ensure_ascii=False)
    )
    assert not re.search("[\ue000-\ue005\x1b]", shown)
    assert all(finding.message for finding in found.findings)


@settings(max_examples=3 * settings().max_examples)
@given(st.one_of(st.text(), SOUP.map("".join), SOUP.map(" ".join)), st.sampled_from(["", "vllm serve m ", pair()]))
def test_any_text_is_answered(text, start):
    answers(start + text)


@given(st.sampled_from(SAMPLES), st.lists(st.tuples(st.integers(0, 1100), st.integers(0, 9), SOUP), max_size=3))
def test_any_damaged_script_is_answered(text, edits):
    for at, length, pieces in edits:
        text = text[:at] + "".join(pieces[:2]) + text[at + length :]
    answers(text)


ODD = ["0", "-1", "4096", "65535", "8k", "x", "''", "$X", "true", "null", "[2,4]", "{}", "1,2", "kv_both", "fp8"]


@st.composite
def launches(draw):
    connector = draw(st.sampled_from([*KNOWN_CONNECTORS, "sglang"]))
    options = OPTIONS["sglang" if connector == "sglang" else "vllm-ascend"].values()
    names = st.sampled_from([s for option in options for s in option.spellings.split()])
    values = st.sampled_from(["1", "2", "3", "4", "8", "128"]) | st.sampled_from(ODD)
    sides = []
    for _ in range(2):
        chosen = draw(st.dictionaries(names, values, max_size=8))
        flags = " ".join(f"{name} {value}" for name, value in chosen.items() if name[0] == "-")
        environment = " ".join(f"{name}={value}" for name, value in chosen.items() if name[0] != "-")
        sides.append(f"{environment} : {draw(st.sampled_from(['', '-ep -dp=4']))} {flags}")
    return pair(*sides, connector, {})


@settings(max_examples=2 * settings().max_examples)
@given(launches(), MODELS)
def test_any_settings_are_answered(text, model):
    answers(text, model)


@given(st.lists(st.text(st.characters(exclude_categories=["Co", "Cs"], exclude_characters="\0")), max_size=5))
def test_quoted_words_come_back(words):
    (launch,) = scripts.launches(f"vllm serve m {shlex.join(words)}")
    assert launch.arguments == ("m", *words)


SIZES = st.fixed_dictionaries(
    {"-tp": st.integers(1, 16), "-pp": st.integers(1, 2), "-dcp": st.sampled_from([1, 1, 2, 3])}
)


@given(SIZES, SIZES, MODELS.filter(bool))
def test_a_cure_removes_its_finding(prefill, decode, model):
    def errors():
        text = pair(*(" ".join(f"{flag} {size}" for flag, size in side.items()) for side in (prefill, decode)))
        return [finding for finding in report(text, model).findings if finding.severity == "error"]

    short = {"tensor": "-tp", "pipeline": "-pp", "decode": "-dcp"}
    for finding in errors()[:1]:
        cure = re.search(r"; use --(\w+)\S+ (\d+)(?: or \d+)?(?: on (\w+))?", finding.message)
        assert cure, finding
        for name, side in (("prefill", prefill), ("decode", decode)):
            if name in (cure[3] or finding.where):
                side[short[cure[1]]] = int(cure[2])
        assert finding.message not in [other.message for other in errors()]


@st.composite
def layouts(draw):
    tp = draw(st.sampled_from([1, 2, 3, 4, 6]))
    return Layout(tp=tp, pp=draw(st.integers(1, 2)), pcp=draw(st.integers(1, 3)), block_size=128)


@settings(max_examples=settings().max_examples // 3)
@given(layouts(), layouts(), st.integers(1, 700))
def test_the_cost_is_the_sum_over_every_leg(prefill, decode, tokens):
    keys = {"num_attention_heads": 12, "head_dim": 8, "sliding_window": 200, "sliding_window_pattern": 2}
    model = Model.from_hf_config({"num_hidden_layers": 3, **keys})
    flags = [f"-tp {s.tp} -pp {s.pp} -pcp {s.pcp} --cp-kv-cache-interleave-size 128" for s in (prefill, decode)]
    launched = deployment.read_scripts({"a": pair(*flags, "MooncakeConnectorV1")})
    (cost,) = deployment.check(launched, model, tokens=tokens).costs
    transfer = kv.plan_routes(model, prefill, decode).bind(range(tokens), range(0, 20, 2), range(0, 20, 2))
    legs = [leg for rank in range(decode.ranks) for leg in transfer.receives(rank)]
    memories = [[kv.Memory.dense(model, side, rank, 20) for rank in range(side.ranks)] for side in (prefill, decode)]
    assert cost.descriptors == sum(len(kv.plan_descriptors(g, memories[0][g.src], memories[1][g.dst])) for g in legs)
    assert cost.total_bytes == transfer.total_bytes
    assert cost.sender_bytes == max(sum(transfer.receivers_of(rank).values()) for rank in range(prefill.ranks))


KEYS = """
    kind data metadata name containers command args env envs envFrom value valueFrom configMapRef image resources limits
    gpu services entrypoint environment modelCommand parallelism tensor backend sglang_config prefill model path config
    templates server_cmd_template dp_size_local base override_a zip_override_b leaderWorkerTemplate size run a.sh a.yaml
"""
LEAVES = [None, True, 0, 2, -1, 1.5, "", "ConfigMap", "sh", "-c", "vllm serve m", "--config", "$(A", "'", "a.yaml"]
DOCUMENTS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*KEYS.split(), 1]), inner, max_size=5),
    max_leaves=20,
)


@given(DOCUMENTS)
def test_any_yaml_is_answered(tmp_path_factory, document):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.safe_dump(document, sort_keys=False))
    try:
        assert str(deployment.check(read_deployment([path])))
    except PlanError as error:
        assert error.cure
