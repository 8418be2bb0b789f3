"""The shell reader against bash itself, on scripts that this test generates, with a stub for the server.

Whatever bash launches, the reader must have found, each word right or marked as unknown. Where a script has only
constructs that the reader follows, the two must agree exactly.
"""

import itertools
import random
import re
import shutil
import subprocess

import pytest
from hypothesis import settings

from eeplan.deployment._gaps import MARK, UNKNOWN, gaps
from tests.deployment.scripts import launches

BASH = shutil.which("bash")
pytestmark = pytest.mark.skipif(not BASH, reason="needs bash")

# To the reader, `coin` and `opaque` are programs. With an empty PATH, bash can run nothing but these.
STUBS = r"""
exec 3>&1 >/dev/null
vllm() { shift; printf '%s\1' "$@" "${E-none}" >&3; printf '\2' >&3; }
coin() { _n=$((_n + 1)); return $(( (COINS >> (_n % 16)) & 1 )); }
opaque() { echo 5; }
seq() { for ((_i = 1; _i <= $1; _i++)); do echo $_i; done; }
"""
START = "A=1 B=2 C=3 F= L=(4 5); export E=0; set -- 6 7; vllm serve first\n"

# In a template, «v» is a variable, «d» a digit, «x» a value, «t» a test and «s» some statements.
VALUES = [
    "«d»", "$«v»", '"${«v»}"', "$((«v» + «d»))", "$(( ($«v» * 2) % 5 ))", "${«v»:-«d»}", "${N:-«d»}", "${#L[@]}",
    "${L[0]}", "$#", '"${1:-9}"', "$((«v» > «d» && «v» != 2))", "$((«v»++))", "'«d»'", "${«v»:+«d»}",
]  # fmt: skip
OPEN_VALUES = ["$U", "$(opaque)", "`opaque`", '"$(echo $«v»)"', "${«v»/1/2}", "${#«v»}", "$((U + 1))", "$((«v» << 1))"]
TESTS = [
    '[ "$«v»" -lt «d» ]', "[[ $«v» == «d» ]]", "(( «v» > «d» ))", "true", "false", '[ -n "$F" ]', "[[ -z $F ]]",
    "[[ $«v» != «d» && ( $«v» -ge 1 || $«v» == 0* ) ]]", '[ "$«v»" = «d» -o "$«v»" != «d» ]', '! [ "$«v»" -eq «d» ]',
    '{ [ "$«v»" -gt 0 ] && [ $# -ge 2 ]; }', 'test "$«v»" -ne «d»',
]  # fmt: skip
OPEN_TESTS = ["coin", "! coin", '[ "$U" = «d» ]', "[[ $«v» =~ ^[12]$ ]]", "[ -d / ]", "coin || coin", "echo | coin"]
COMMANDS = [
    "«v»=«x»", "«v»=«x» «v»=«x»", "E=«x»", "export «v»=«x»", "«v»+=«d»; «v»=1", "L+=(«x»)", "L=(«x» «x»)", "L[1]=«x»",
    'F="$F --a «d»"', 'F+=" --b"', 'eval "«v»=«d»"', "((«v» *= 2))", "set -- «x» «x»", "shift",
    "«t» && «v»=«x»", "«t» || «v»=«x»", "«t» && «v»=«x» || «v»=«x»", ": ${N:=«d»}", "«v»=«d» true", "«v»=«d» | :",
    "IFS=, read -ra L <<< «d»,«d»", "declare «v»=«x»",
]  # fmt: skip
OPEN_COMMANDS = [
    "let «v»+=1",
    "trap '«v»=«d»' ERR; false", "printf -v «v» %s «d»",
    "declare -i «v»; «v»+=1", "read «v» <<< «d»", "mapfile -t L <<< «d»", "unset 'L[1]'",
    'eval "$(echo «v»=«d»)"', "((«v» = «d», «v»++))", "declare -A M=([k]=«d»); «v»=${M[k]}", "L[5]=«d»", "L=([2]=«d»)",
    "declare -n R=«v»; R=«d»", "L=($(echo 1 2 3))", "set -- $(echo 1 2 3)", "n=«v»; export $n=«d»", "L=({1,2} «d»)",
    "n=«v»; «v»=${!n}", "getopts 1 «v» -1", 'n=$(echo «v»); printf -v "$n" «d»',
]  # fmt: skip
LAUNCHES = [
    'vllm serve -a "$A" -b "$B" -c "$C"', 'vllm serve m "${L[@]}" -n ${#L[@]} -x "${L[1]}"', "vllm serve m $F",
    'E=«x» vllm serve m "$@" -y «x»', 'eval "vllm serve m -a $A$F"', 'vllm serve -1 "$1" -2 "$2"',
]  # fmt: skip
BLOCKS = [
    "if «t»; then «s»; fi", "if «t»; then «s»; else «s»; fi", "if «t»\nthen «s»\nelif «t»; then «s»\nelse «s»; fi",
    "case «x» in 0|1) «s»;; 2) «s»;& 3*) «s»;; *) «s»;; esac", "case $«v» in (1) «s» ;;& [12]) «s»\nesac",
    "{ «s»; }", "«t» && { «s»; }", "«t» || { «s»; }",
]  # fmt: skip
LOOPS = [
    "for «v» in «d» «x»; do «s»; done", "for «v» in {1..2}; do «s»; done", 'for «v» in "${L[@]}"; do «s»; done',
    "for ((I = 0; I < 2; I++)); do «s»; done", "I=0; while [ $I -lt 2 ]; do I=$((I + 1)); «s»; done",
    "I=0; until ((I >= 2)); do ((I++)); «s»; done", "for «v» in $(seq 2); do «s»; done",
]  # fmt: skip
OPEN_LOOPS = ["for «v» in $(echo 1 2); do «s»; done", "I=0; while ((I++ < 3)) && coin; do «s»; done"]
FUNCTIONS = ["G() { «s»; }; G «x» «x»", "function G { local «v»=«x»; «s»; «t»; }\nif G «d»; then «v»=«d»; fi"]


def generate(random, *, is_open):
    """An open script also has constructs that the reader need not follow."""

    def some(followed, others):
        return followed + others * is_open

    parts = {"v": "ABC", "d": "0123", "x": some(VALUES, OPEN_VALUES), "t": some(TESTS, OPEN_TESTS * 2)}

    def fill(templates, depth=0, jumps=()):
        """Each depth has a counter and a function of its own, so that every script ends."""
        template = re.sub(r"\b[IG]\b", rf"\g<0>{depth}", random.choice(templates))
        return re.sub("«(.)»", lambda m: body(depth - 1, jumps) if m[1] == "s" else fill(parts[m[1]]), template)

    def statement(depth, jumps):
        in_loop = [*jumps, "break", "continue", *["break 2", "continue 2"] * ("break" in jumps)]
        simple = [(some(COMMANDS, OPEN_COMMANDS), ())] * 3 + [
            (LAUNCHES, ()),
            ([f"«t» && {jump}" for jump in jumps], ()),
        ]
        compound = [
            (BLOCKS, jumps),
            (BLOCKS, jumps),
            (["( «s» )"], ["exit"]),
            (some(LOOPS, OPEN_LOOPS * 2), in_loop),
            (FUNCTIONS, ["exit 1", "return 0", "return 1", "return 1"]),
        ]
        templates, inner_jumps = random.choice(simple + compound * bool(depth))
        return fill(templates, depth, inner_jumps)

    def body(depth, jumps):
        return "\n".join(statement(depth, jumps) for _ in range(random.randint(1, 3)))

    return START + "\n".join([body(2, ["exit"]), body(1, ["exit"]), *LAUNCHES[:3]])


def scripts(*, is_open):
    """As many as the hypothesis profile asks for. To draw each choice from it would take ten times as long as bash."""
    return (generate(random.Random(seed), is_open=is_open) for seed in range(settings().max_examples))


def by_bash(script, coins=0):
    environment = {"PATH": "", "COINS": str(coins), "U": str(coins % 4)}
    done = subprocess.run([BASH, "-c", STUBS + script], env=environment, capture_output=True, text=True, timeout=60)
    return [launch.split("\1")[:-1] for launch in done.stdout.split("\2")[:-1]]


def by_reader(script):
    return [[*launch.arguments, launch.environment.get("E", "none")] for launch in launches(script)]


def allows(read, real):
    """A gap stands for part of one word, or for any number of words if it says so."""
    pattern = ""
    for word in read:
        pieces = [re.escape(text) for text in MARK.split(word)[::2]]
        if any(gap.is_many for gap in gaps(word)):
            pattern += ".*".join(pieces) + "\1?"
        else:
            pattern += "[^\1]*".join(pieces) + "\1"
    return re.fullmatch(pattern, "".join(f"{word}\1" for word in real), re.DOTALL)


def test_what_is_followed_is_exact():
    for script in scripts(is_open=False):
        read = by_reader(script)
        assert UNKNOWN not in "".join(itertools.chain(*read)), script
        assert read == by_bash(script), script


def test_nothing_else_is_misread():
    for script in scripts(is_open=True):
        read = by_reader(script)
        coins = random.Random(script).getrandbits(16)
        for real in by_bash(script, coins) + by_bash(script, 2**16 - 1 - coins):
            assert any(allows(words, real) for words in read), (script, real)


def test_the_comparison_sees_a_misreading():
    (read,) = by_reader("vllm serve -a $U -b 2 $(more)")
    assert allows(read, ["-a", "1", "-b", "2", "none"]) and allows(read, ["-a", "1", "-b", "2", "-c", "3", "none"])
    assert not allows(read, ["-a", "1", "-b", "3", "none"]) and not allows(read, ["-a", "1", "1", "-b", "2", "none"])
