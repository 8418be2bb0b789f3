"""Each refusal is in its framework's source, fires on a small case, and names a cure that works."""

import re
from pathlib import Path

import pytest

from eeexec.frameworks import TESTED_WITH
from eeplan import Model, deployment
from eeplan.deployment._arguments import _table
from eeplan.deployment._flags import OPTIONS
from eeplan.deployment._models import with_model
from eeplan.deployment._refusals import broken
from eeplan.deployment._releases import RELEASES, REMOVED
from eeplan.deployment._rules import RULES
from eeplan.deployment._slips import meant_flag
from tests import peers
from tests.deployment.refusals import CASES, GQA, MLA, OWN, STATE
from tests.deployment.scripts import NIXL, PULL, only, pair, report, said

VLLM_UNDER_ASCEND = {"0.23.0": "0.23.0", "0.35.0rc1": "0.35.0"}


def source(framework, file, release=None):
    if file.startswith(("eeexec/", "eeplan/")):
        return (Path(__file__).parents[2] / file).read_text()
    if framework == "vllm-ascend" and file.startswith("vllm/"):
        return source("vllm", file, VLLM_UNDER_ASCEND[release])
    path = peers.wheel(framework, release) / file
    return path.read_text() if path.exists() else ""


def test_rules_are_for_the_releases_that_the_adapters_are_tested_with():
    for framework, releases in RELEASES.items():
        assert releases == TESTED_WITH[framework][-len(releases) :]


def misplaced(rules, release):
    def is_there(rule):
        texts = [rule.evidence] if isinstance(rule.evidence, str) else rule.evidence
        return any(text in source(rule.source.framework, rule.source.file, release) for text in texts)

    assert rules
    return [rule.evidence for rule in rules if is_there(rule) != (release in rule.releases)]


@pytest.mark.parametrize(("framework", "release"), [(name, each) for name in RELEASES for each in RELEASES[name]])
def test_evidence_is_in_just_the_releases_that_a_rule_is_for(framework, release):
    rules = [rule for rule in RULES if rule.source.framework == framework]
    if (framework, release) == ("vllm-ascend", "0.23.0"):
        rules = [rule for rule in rules if not rule.source.file.startswith("vllm/")]
    assert not misplaced(rules, release)


@pytest.mark.opt_in
def test_evidence_is_in_the_vllm_under_the_older_vllm_ascend():
    assert not misplaced([rule for rule in RULES if rule.source.framework == "vllm-ascend"], "0.23.0")


def test_the_removed_flags_are_those_that_sglang_lists():
    table = source("sglang", "sglang/srt/server_args.py", "1.0.1").partition("REMOVED_FLAGS = {")[2].partition("\n}")[0]
    assert set(re.findall(r'^    "(--[\w-]+)":', table, re.MULTILINE)) == set(REMOVED["sglang", "1.0.1"])


@pytest.mark.parametrize(
    ("framework", "file", "evidence"),
    [
        ("vllm", "vllm/envs.py", f"VLLM_NIXL_SIDE_CHANNEL_PORT: int = {OPTIONS['vllm']['nixl_port'].default}"),
        ("vllm", "vllm/config/kv_transfer.py", f"kv_port: int = {OPTIONS['vllm-ascend']['kv_port'].default}"),
        ("vllm", "vllm/config/cache.py", "DEFAULT_BLOCK_SIZE: ClassVar[int] = 16"),
        ("vllm", "vllm/config/model.py", "if total_num_attention_heads % tensor_parallel_size != 0"),
        ("vllm", "vllm/utils/argparse_utils.py", "processed_args.append(json.dumps(dict_value))"),
        ("vllm", "vllm/model_executor/layers/fused_moe/layer.py", "global_num_experts % ep_size != 0"),
        ("vllm", "vllm/distributed/kv_transfer/kv_connector/v1/nixl/metadata.py", '"model": model_config.model'),
        ("vllm", "vllm/distributed/kv_transfer/kv_connector/v1/nixl/connector.py", 'return "LBHNC"'),
        ("vllm-ascend", "vllm_ascend/utils.py", "Block size is set to 128 if prefix cache or chunked prefill"),
        ("vllm-ascend", "vllm_ascend/utils.py", "config has a conflicting tensor parallel size"),
        ("vllm-ascend", "vllm_ascend/distributed/kv_transfer/utils/utils.py", "MAX_HCCL_REGISTER_REGIONS = 256"),
        ("vllm-ascend", "vllm_ascend/ascend_forward_context.py", "max_num_batched_tokens, dtype=torch.bool"),
        ("vllm-ascend", "vllm_ascend/platform.py", "min(max_num_seqs * decode_query_len, 512)"),
        ("vllm-ascend", "vllm_ascend/eplb/core/eplb_utils.py", "(n_expert + n_redundant) % ep_size must be 0"),
        ("vllm-ascend", RULES[0].source.file, 'assert "dp_size" in decode_parallel_config'),
        ("vllm-ascend", RULES[0].source.file, 'prefill_parallel_config.get("pp_layer_partition")'),
        ("sglang", "sglang/srt/distributed/utils.py", "SGLANG_PP_LAYER_PARTITION"),
        ("sglang", "sglang/srt/layers/moe/fused_moe_triton/layer.py", "_num_global_routed % storage_ep_size == 0"),
    ],
)
def test_other_facts_are_in_the_source(framework, file, evidence):
    assert evidence in source(framework, file)


def refusals(case):
    """The findings that are refusals, by the case's release."""
    found = report(case.text, case.model, versions=case.versions, device=case.device).findings
    return [f for f in found if f.message.startswith("valid, but") and " refuses it (" in f.message]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.connector} {case.needs}")
def test_a_refusal_names_its_release_and_a_cure_that_works(case):
    before = refusals(case)
    (finding,) = (finding for finding in before if case.needs in finding.message.partition(": it needs ")[2])
    assert re.match(r"valid, but ((vllm|vllm-ascend|sglang) \d|eeplan's|EEPLAN)", finding.message)
    for cure in finding.message.rpartition("; use ")[2].split(", or "):
        mended = case.following(cure, finding.where)
        assert not any(case.needs in other.message for other in refusals(mended)), cure
        errors = said(mended.text, case.model, versions=case.versions, device=case.device)
        assert not any(error.startswith("impossible") or "cannot be read" in error for error in errors), cure


def test_every_rule_has_a_case():
    fired = set()
    for case in CASES:
        launched = deployment.read_scripts({"a": case.text}, versions=case.versions, device=case.device)
        model = Model.preset(case.model) if isinstance(case.model, str) else case.model
        p, d = (with_model(server, model) for server in launched._servers)
        fired |= {(rule.source.file, rule.needs) for servers in ((p,), (d,), (p, d)) for rule in broken(*servers)}
    assert not {(rule.source.file, rule.needs) for rule in RULES} - fired


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        ("minimax-m2", "-tp 16", "-tp 24"),
        (GQA, "--block-size 32", ""),
        (GQA, "-tp 8", "-tp 2"),
        (GQA, "", "-pp 2"),
        (STATE, "-pp 2 -tp 2", ""),
        (MLA, "-pcp 3 -dcp 3", "-tp 2 -dcp 2"),
        (MLA, "", "-pcp 2"),
        (GQA, "", "-tp 8 -dcp 2"),
    ],
)
def test_our_own_connector_takes_layouts_that_nixl_refuses(model, prefill, decode):
    assert said(pair(prefill, decode), model)
    assert not said(pair(prefill, decode, **OWN), model)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (pair("-sc.method mtp", "", **OWN), "disagree on draft layers"),
        (pair(extra={"secret": "a"}, **OWN).replace('"a"', '"b"', 1), "disagree on their secret"),
        (pair(extra={"transport": "pigeon"}, **OWN), "pigeon"),
        (pair("EEPLAN=kv,kw : "), "has no part kw"),
        (pair(*["EEPLAN=kv : --enable-hisparse"] * 2, "sglang"), "--enable-hisparse"),
    ],
)
def test_what_our_own_parts_refuse(text, words):
    assert any(words in message for message in said(text, MLA))


def test_our_resize_must_be_on_every_rank():
    rank = "vllm serve m -ep --enable-eplb --enable-elastic-ep --data-parallel-address a"
    first = "".join(f"EEPLAN=elastic {rank} -dp 2 -dpn {n} --port 800{n} &\n" for n in (0, 1))
    joiner = f"VLLM_ELASTIC_EP_SCALE_UP_LAUNCH=1 {rank} -dp 4 -dpn 2 --port 8002"

    def about_instances(text):
        return [f.message for f in report(text).findings if f.kind in ("instance", "refused") and f.severity != "note"]

    assert not about_instances(f"{first}EEPLAN=elastic {joiner}")
    (message,) = about_instances(first + joiner)
    assert message.endswith("use EEPLAN=elastic on every rank")


def test_a_refusal_of_one_release_is_an_error_only_once_that_is_chosen():
    text = pair("-tp 2 -dcp 2", "", PULL)
    assert "unlike 0.35.0rc1 (--version says which you run)" in only(text, MLA, "warning")
    assert "whole blocks" in only(text, MLA, versions={"vllm-ascend": "0.23"})
    assert not said(text, MLA, "warning", versions={"vllm-ascend": "0.36"})


def test_a_flag_that_a_release_lacks():
    text = "sglang serve --model-path m --tp 2 --dp 2 --enable-dp-attention"
    assert not said(text)
    assert any("sglang 0.5.23, as 1.0.1 has no --enable-dp-attention" in note for note in said(text, severity="note"))
    assert "use --attn-dp-size" in only(text, versions={"sglang": "1.0"})
    assert "use --attn-dp-size" in only(f"docker run lmsysorg/sglang:v1.0.1 {text}")


@pytest.mark.parametrize(
    ("connector", "prefill", "decode"),
    [(NIXL, "--block-size 128", "--block-size 32"), ("sglang", "--page-size 16", "--page-size 64")],
)
def test_the_kv_part_lifts_the_refusals_of_what_it_replaces(connector, prefill, decode):
    assert said(pair(prefill, decode, connector))
    assert not said(pair(f"EEPLAN=experts,kv : {prefill}", f"EEPLAN=kv : {decode}", connector))
    assert any("EEPLAN" in message for message in said(pair(f"EEPLAN=kv : {prefill}", prefill, connector)))


def test_a_connector_of_another_module_is_not_judged():
    text = pair("", "-pp 2", kv_connector_module_path="mine")
    assert not said(text)
    assert "what mine.NixlConnector refuses, and its ports, are not checked" in said(text, severity="note")


def real_flags(framework, release):
    """Those that are written out, and those that are made from a dataclass's fields."""
    root = peers.wheel(framework, release) / framework
    if framework == "vllm":
        files = [
            root / "engine/arg_utils.py",
            root / "entrypoints/cli/serve.py",
            *root.glob("entrypoints/*/cli_args.py"),
        ]
    else:
        files = [root / "srt/server_args.py", *root.glob("srt/arg_groups/fields/*.py")]
    text = "\n".join(file.read_text() for file in files)
    fields = re.findall(r"^    ([a-z]\w+): ", text, re.MULTILINE)
    return {*re.findall(r'"(--?[a-z][\w-]*)"', text), *(f"--{field.replace('_', '-')}" for field in fields)}


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
def test_our_flags_are_real_and_no_real_one_is_taken_for_another(framework):
    real = set().union(*(real_flags(framework, release) for release in RELEASES[framework]))
    spellings = [spelling for option in OPTIONS[framework].values() for spelling in option.spellings.split()]
    ours = {spelling.partition(".")[0] for spelling in spellings if spelling.startswith("-")}
    assert ours - real <= {"--num-redundant-experts"}  # Older releases had it.
    assert {flag: meant for flag in real - ours if (meant := meant_flag(framework, flag))} == {}
    assert {
        flag for flag in real - ours if flag.startswith("--") and _table(framework, False).canonical(flag) in ours
    } == set()
