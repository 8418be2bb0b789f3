"""The forms that scripts come in."""

import shutil
import subprocess

import pytest

from eeplan import PlanError, deployment
from tests.deployment.scripts import launches, only, pair, report, said


def servers(text, **options):
    return deployment.read_scripts(text if isinstance(text, dict) else {"run.sh": text}, **options).records()


SHELL_FORMS = [
    "vllm serve m \\\n  -tp 4 \\\n  --x 'a b' # don't\n",
    "TP=4; M='a b'\nvllm serve \"$M\" $M -tp ${TP} --port=80$TP 2>&1 >/dev/null </dev/null",
    'export A=2 B=3\nvllm serve m -tp $((A * $B + 1)) -pp ${C:-2} -dp "${A:-9}" ${A:+--x} ${D:=7} $D',
    'ARGS=(\n -tp 4 # four\n --x "a b"\n)\nARGS+=(-pp 2)\nvllm serve m "${ARGS[@]}" ${ARGS[1]}',
    'F="-tp 4"\nF+=" -pp 2"\nF="$F -dp 3"\nE=\nvllm serve m $F $E "$E"',
    'P=9; vllm serve m --j \'{"a": "\'$P\'",\n "b": \'"$P"\'}\' --k "{\\"a\\": $P}"',
    'P=9\nJ=$(cat <<EOF\n{"a": $P}\nEOF\n)\nvllm serve m --j "$J"',
    'P=9\nread -r -d \'\' J <<EOF\n{"a": $P}\nEOF\nvllm serve m --j "$J"',
    'read -r -d \'\' J <<\'EOF\' || true\n{"a": "$P"}\nEOF\nvllm serve m --j "$J"',
    "cat <<EOF >/dev/null\nvllm serve no 'x\nEOF\nvllm serve m",
    'go() {\n local tp=$1; shift\n vllm serve m -tp $tp "$@"\n}\ngo 2 -pp 3\ngo 4',
    'function go {\n vllm serve m -tp ${1:-8} "${@:2}"\n}\ngo 2 -pp 3; go',
    "for i in 0 1; do vllm serve m --port $((8000 + i)); done",
    "for i in {1..2}\ndo\n vllm serve m -tp $i\ndone\nfor i in $(seq 3 4); do vllm serve m -tp $i; done",
    "N=2; for ((i = 0; i < N; i++)); do vllm serve m --port 800$i; done",
    'CMD="vllm serve m --j \'{\\"a\\": 1}\'"\neval "$CMD"\nC="vllm serve m -tp 2"; $C',
    "T=1; (T=2; vllm serve m -tp $T); { T=$((T + 2)); }; vllm serve m -tp $T",
    "echo vllm serve no >/dev/null; true && vllm serve m#1 -tp 2 | cat",
    'R=decode\nif [ "$R" = prefill ]; then T=8; else T=2; fi\nvllm serve m -tp $T',
    "R=d\ncase $R in p|prefill) T=8;; d*) T=2;; *) T=3;; esac\nvllm serve m -tp $T",
    "case a in\n b) vllm serve no ;;\n a)\n vllm serve m | cat ;;\nesac",
    'T=1; [ 1 -gt 2 ] && { T=2; }; [ a = a ] || T=3; [[ a == b || -z "" ]] && P=4; vllm serve m -tp $T -pp $P',
    "T=1; while [[ $# -gt 0 ]]; do case $1 in -t) T=$2; shift 2;; esac; done; vllm serve m -tp $T",
    "T=1; while getopts t: o; do T=$OPTARG; done; N=2; for i in $(seq 0 $((N - 1))); do vllm serve m$i -tp $T; done",
    "H=(a b); for i in ${!H[@]}; do vllm serve ${H[$i]} -dp ${#H[@]}; done",
    'R=x\nif [[ $R == y ]]; then T=8\nelif [ -n "$R" ]; then T=4\nelse T=2\nfi\nvllm serve m -tp $T',
]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("text", SHELL_FORMS)
def test_words_are_those_that_bash_passes(text):
    stub = "exec 3>&1; vllm() { shift; printf '%s\\1' \"$@\" >&3; printf '\\2' >&3; }\n"
    output = subprocess.run([shutil.which("bash"), "-c", stub + text], capture_output=True, text=True, timeout=60)
    expected = [launch.split("\1")[:-1] for launch in output.stdout.split("\2")[:-1]]
    assert expected
    assert [list(launch.arguments) for launch in launches(text)] == expected


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffvllm serve m \\\r\n -tp 4\r\n",
        "vllm serve m \\\r -tp=4\r",
        "vllm serve --model m --tensor_parallel_size=4 --unknown a b",
        "vllm serve m --tensor-parallel 4",
        "vllm serve m -tp 2 --tensor-parallel-size 4",
        "$ nohup env A=1 numactl -N 0 /opt/bin/vllm serve m -tp 4 > log 2>&1 &",
        "exec python3 -u -m vllm.entrypoints.openai.api_server --model m -tp 4",
        "docker run --rm -p 1:1 -e A=1 vllm/vllm-openai:v1 --model m -tp 4",
        "ssh node 'cd /x && vllm serve m -tp 4'",
        'T=4; tmux new -d -s x "vllm serve m -tp $T"',
        "T=4; ssh node bash <<EOF\nvllm serve m -tp $T\nEOF\n",
        "python -m sglang.launch_server --model-path m --tp 4",
        "sglang serve --model m --tensor-parallel-size 4",
        "start() { vllm serve m -tp 4; }\nstart_$1",
    ],
)
def test_spellings_and_wrappers(text):
    assert [server["tp"] for server in servers(text)] == [4]


def test_dotted_flags_build_json():
    text = "vllm serve m --kv_transfer_config.kv_connector=NixlConnector --kv-transfer-config.kv_role kv_consumer"
    assert (servers(text)[0]["connector"], servers(text)[0]["role"]) == ("NixlConnector", "decode")
    assert "keeps only the dotted keys" in only(pair("--kv-transfer-config.kv_port 1"), severity="warning")


def test_a_multi_connector_is_read_as_its_transfer_connector():
    children = [{"kv_connector": "OffloadingConnector"}, {"kv_connector": "NixlConnector"}]
    assert "refuses" in only(pair("--block-size 32", "--block-size 16", "MultiConnector", {"connectors": children}))


def test_only_exported_variables_reach_the_server():
    assert not said("VLLM_PP_LAYER_PARTITION=1,1\nvllm serve m -pp 2")
    assert "adds up to 2" in only("export VLLM_PP_LAYER_PARTITION=1,1\nvllm serve m -pp 2")
    for wrapper in ("sudo", "env -i", "env -u VLLM_PP_LAYER_PARTITION"):
        assert not said(f"export VLLM_PP_LAYER_PARTITION=1,1\n{wrapper} vllm serve m -pp 2")
    assert said("export VLLM_PP_LAYER_PARTITION=1,1\nsudo -E env A=1 vllm serve m -pp 2")
    assert not said("VLLM_PP_LAYER_PARTITION=1,1 true\nvllm serve m -pp 2")
    assert not said("export VLLM_PP_LAYER_PARTITION=1,1\nunset VLLM_PP_LAYER_PARTITION\nvllm serve m -pp 2")


@pytest.mark.parametrize(
    ("before", "value", "name"),
    [
        ("", "$TP", "$TP"),
        ("nvidia-smi && TP=3 || TP=4\n", "$TP", "set under a condition"),
        ("", "<tp_size>", "<tp_size>"),
        ("TP=4\n[ -f x ] && TP=48\n", "$TP", "set under a condition"),
        ("", "$(nproc)", "$(nproc)"),
        ("", "$((N * 2))", "$((N * 2))"),
        ("TP=$2\n", "$TP", "$2"),
        ("declare -A T=([a]=4); TP=${T[a]}\n", "$TP", "--set TP=VALUE"),
        ("if grep -q a b; then TP=3; else TP=4; fi\n", "$TP", "set under a condition"),
        ("TP=3\n[ -f x ] && { TP=4; }\n", "$TP", "set under a condition"),
        ("TP=3\ncase $1 in a) TP=4;; esac\n", "$TP", "set under a condition"),
        ("TP=3\n[ -f x ] && TP=4\n", "$TP", "set under a condition"),
    ],
)
def test_an_unresolved_value_is_named_and_not_guessed(before, value, name):
    found = report(before + pair(f"-tp {value}", "-tp 4", "MooncakeConnectorV1", {
        "prefill": {"tp_size": 4, "dp_size": 1}, "decode": {"tp_size": 4, "dp_size": 1}
    }))  # fmt: skip
    (warning,) = (f for f in found.findings if f.severity != "note")
    assert (warning.severity, warning.kind) == ("warning", "unresolved")
    assert name in warning.message and "--tensor-parallel-size" in warning.message
    assert not found.costs and "some checks did not run" in str(found)


def test_an_unresolved_value_spoils_only_itself():
    text = pair("-tp 3 --served-model-name $NAME", "", "MooncakeConnectorV1", kv_port="PORT")
    text = text.replace('"PORT"', "'$PORT'")
    assert "--tensor-parallel-size 3" in only(text)
    assert only(text, severity="warning").startswith("kv_port in --kv-transfer-config depends on $PORT")


@pytest.mark.parametrize("flags", ["--enforce-eager $MORE", "--seed 1 ${MORE}", "--fast $EXTRA_ARGS", "--config a.yml"])
def test_hidden_flags_stop_defaults_from_being_assumed(flags):
    text = pair(f"--block-size 32 {flags}", "--block-size 16").replace("--block-size 32 ", "")
    assert servers(text)[0]["tp"] is None
    assert flags.split()[-1] in only(text, severity="warning")


@pytest.mark.parametrize(
    "text",
    [
        'C="vllm serve m -tp 4 --fast"; if [ -n "$X" ]; then C="$C -pp 2"; fi; eval "$C"',
        'A=(-tp 4); [ -n "$X" ] && A+=(-pp 2); vllm serve m "${A[@]}"',
    ],
)
def test_flags_added_under_a_condition_leave_the_rest_known(text):
    assert [(s["tp"], s["pp"]) for s in servers(text)] == [(4, None)]
    assert [(s["tp"], s["pp"]) for s in servers(text, variables={"X": "1"})] == [(4, 2)]
    assert [(s["tp"], s["pp"]) for s in servers(text, variables={"X": ""})] == [(4, 1)]


def test_given_variables_fill_in_and_defaults_are_stated():
    text = "vllm serve m -tp ${TP:-2} -pp $1 -dp $N"
    assert [servers(text, variables={"1": "3", "N": "5"})[0][key] for key in ("tp", "pp", "dp")] == [2, 3, 5]
    assert servers(text, variables={"TP": "8"})[0]["tp"] == 8
    assert any("TP=2" in note for note in said(text, severity="note"))
    assert servers('vllm serve m "$@"')[0]["tp"] == 1
    assert servers("N=$(nproc); vllm serve m -tp $N", variables={"N": "2"})[0]["tp"] == 2


def test_a_given_script_can_be_sourced():
    scripts = {"a/env.sh": "TP=4", "run.sh": 'source "$(dirname "$0")/env.sh"\nvllm serve m -tp $TP'}
    assert servers(scripts)[0]["tp"] == 4
    assert not said(scripts, severity="warning")


def test_a_broken_file_stops_only_the_scripts_that_need_it():
    scripts = {"notes.sh": "}", "run.sh": "vllm serve m"}
    assert "it launches no server" in only(scripts, severity="warning")
    with pytest.raises(PlanError, match=r"notes\.sh: line 1"):
        servers(scripts | {"run.sh": ". notes.sh; vllm serve m"})


def test_a_given_script_can_be_run_with_arguments():
    template = "case $1 in p) T=8; R=prefill;; d) T=2; R=decode;; esac\nsglang serve --tp $T --disaggregation-mode $R"
    found = servers(
        {"x/run.sh": f"{template}\nbash run.sh", "all.sh": "chmod +x run.sh; ./run.sh p & ssh b sh run.sh d"}
    )
    assert [(s["where"], s["role"], s["tp"]) for s in found] == [
        ("x/run.sh:2", "prefill", 8),
        ("x/run.sh:2", "decode", 2),
    ]


@pytest.mark.parametrize("break_", [" \n", " \\ \n", " \\\n # -pp 2 \\\n", " \\\n\n"])
def test_a_lost_backslash_is_one_error(break_):
    text = pair("-tp 2", "-tp 2", "MooncakeConnectorV1").replace(" --host", f"{break_} --host", 1)
    assert "--host and what follows are cut off" in only(text)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-tp eight", "--tensor-parallel-size eight cannot be read"),
        ("-tp 0", "from 1 to 4096"),
        ("-tp -2", "--tensor-parallel-size -2"),
        ("-tp 2.0", "whole number"),
        ("-tp", "without a value"),
        ("--port 70000", "from 0 to 65535"),
        ('--kv-transfer-config \'{"kv_role": "kv_both",}\'', "is not JSON"),
        ('--kv-transfer-config {"kv_role":"kv_both"}', "single quotes"),
        ("--kv-transfer-config []", "not an object"),
        ("--kv-transfer-config.kv_role producer", "one of kv_producer"),
        ("--kv-transfer-config.kv_role KV_BOTH", "one of kv_producer"),
    ],
)
def test_a_value_that_cannot_be_read_is_an_error(flags, words):
    assert words in only(f"vllm serve m {flags}")


BOTH = "vllm serve m --kv-transfer-config.kv_connector NixlConnector --kv-transfer-config.kv_role kv_both\n"


@pytest.mark.parametrize(
    ("text", "options", "roles"),
    [
        (BOTH * 2, {}, "prefill decode"),
        (f"# Decode\n{BOTH}# Prefill\n{BOTH}", {}, "decode prefill"),
        (f"echo starting the decoder\n{BOTH}{BOTH}", {}, "decode prefill"),
        (f"{BOTH[:-1]} > decode.log\n{BOTH[:-1]} > prefill.log", {}, "decode prefill"),
        (f"# with speculative decoding\n{BOTH}# no chunked prefill\n{BOTH}", {}, "prefill decode"),
        (f"decode() {{\n{BOTH}}}\nprefill() {{\n{BOTH}}}\ndecode; prefill", {}, "decode prefill"),
        ({"prefill/run_decode.sh": BOTH, "b.sh": BOTH}, {}, "decode prefill"),
        (f"# prefill\n{BOTH}# decode\n{BOTH}", {"roles": ["decode", "prefill"]}, "decode prefill"),
        (f"# prefill\nfor i in 1 2; do\n{BOTH}done\n# decode\n{BOTH}", {}, "prefill prefill decode"),
        (BOTH * 3, {}, "None None None"),
    ],
)
def test_sides(text, options, roles):
    assert " ".join(str(server["role"]) for server in servers(text, **options)) == roles


@pytest.mark.parametrize(
    ("scripts", "options", "words"),
    [
        ({"a": ""}, {}, "found 0 launches in a"),
        ({"a": "x\nvllm serve 'm"}, {}, "a: line 2: the quote ' is never closed"),
        ({"a": 'vllm serve "m\n\n'}, {}, "line 1: the quote"),
        ({"a": "vllm serve $(m"}, {}, "never closed"),
        ({"a": "vllm serve m \u2013tp 4"}, {}, "retype it"),
        ({"a": "\0"}, {}, "not a script"),
        ({"a": "#" * (256 * 1024 + 1)}, {}, "256 KiB"),
        ({"a": "A=xx\n" + "A=$A$A\n" * 64}, {}, "expand too far"),
        ({"a": "f() { f; f; }; f"}, {}, "expand too far"),
        ({"a": "(" * 500}, {}, "a: line 1"),
        ({"a": BOTH * 513}, {}, "more than 512 servers"),
        ({"a": b"vllm serve m"}, {}, "pass a str"),
        ("vllm serve m", {}, "scripts must map"),
        ({"a": BOTH}, {"roles": ["prefill", "decode"]}, "2 sides for 1 launches"),
        ({"a": pair()}, {"roles": ["decode", "prefill"]}, "contradicts kv_role=kv_producer"),
        ({"a": BOTH}, {"device": "h100"}, "device='h100'"),
        ({"a": BOTH}, {"variables": {"TP": 8}}, "pass a str"),
    ],
)
def test_refusals(scripts, options, words):
    with pytest.raises(PlanError) as error:
        deployment.read_scripts(scripts, **options)
    assert words in str(error.value)
