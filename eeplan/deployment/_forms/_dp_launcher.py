"""vllm-ascend's `launch_online_dp.py` runs `./run_dp_template.sh` once for each data-parallel rank of its machine.

Each machine has its own template under that one name, so the files rarely say which goes with which line. A comment
that names the template decides, then a template of that name in the line's folder. Otherwise a line goes to the side
that its comment names, or whose sizes it has, or that is left; and the lines of a side go to its templates in order.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from eeplan.deployment._arguments import Arguments
from eeplan.deployment._finding import Finding, placed, unresolved
from eeplan.deployment._gaps import UNKNOWN, brief, from_outside, with_gaps
from eeplan.deployment._launch import DP_LAUNCHER, MAX_SERVERS, SIDES, Launch, Script, file_name, folder_name

TEMPLATE = "run_dp_template.sh"

_DEFAULTS = {
    "dp-size": "",
    "tp-size": "1",
    "dp-size-local": "-1",
    "dp-rank-start": "0",
    "dp-address": "",
    "dp-rpc-port": "12345",
    "vllm-start-port": "9000",
}
_TEXTS = ("dp-address", "dp-rpc-port")
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}


class Template(NamedTuple):
    """The launch on `line` of `script`. `sizes` are the dp and tp that its connector's JSON gives its own side."""

    script: Script
    line: int
    side: str
    sizes: tuple[str, str]


class Line(NamedTuple):
    launch: Launch
    values: Mapping[str, str]

    @property
    def where(self) -> str:
        return f"{brief(self.launch.file)}:{self.launch.line}"

    @property
    def leader(self) -> str:
        return self.values["dp-address"]

    @property
    def sizes(self) -> tuple[str, str]:
        return self.values["dp-size"], self.values["tp-size"]

    def arguments(self) -> Iterator[dict[str, str]]:
        """The template's, for each rank."""
        dp, tp = map(int, self.sizes)
        first_rank = int(self.values["dp-rank-start"])
        first_port = int(self.values["vllm-start-port"])
        local_ranks = int(self.values["dp-size-local"])
        if local_ranks == -1:
            local_ranks = dp
        for n in range(min(local_ranks, MAX_SERVERS + 1)):
            devices = ",".join(map(str, range(n * tp, (n + 1) * tp)))
            words = [devices, first_port + n, dp, first_rank + n, self.leader, self.values["dp-rpc-port"], tp]
            yield {str(position): str(word) for position, word in enumerate(words, 1)}


def templates_in(script: Script, launches: Sequence[Launch]) -> Iterator[Template]:
    """A launch is one if it takes the size from `$3`, or the rank from `$4`. Pasted together, a script has several."""
    marks = {from_outside(position).mark for position in "34"}
    for launch in launches:
        if launch.program != DP_LAUNCHER and marks & set(launch.arguments):
            settings = {name: setting.value for name, setting in Arguments(launch, "vllm-ascend").settings.items()}
            side = _ROLES.get(settings["role"] or "", "")
            sizes = (str(settings.get(f"{side}.dp")), str(settings.get(f"{side}.tp")))
            yield Template(script, launch.line, side, sizes)


def _line(launch: Launch) -> Line | Finding:
    words = []
    for word in launch.arguments:
        words += word.split("=", 1) if word.startswith("--") else [word]
    given = {flag.removeprefix("--"): value for flag, value in zip(words[::2], words[1::2], strict=False)}
    line = Line(launch, _DEFAULTS | {name: given[name] for name in _DEFAULTS if name in given})
    if others := [name for name in given if name not in _DEFAULTS]:
        message = f"the usual launcher has no --{brief(others[0])}, so this one was not followed; "
        return Finding("warning", "unresolved", line.where, message + "call the template with its arguments instead")
    for name, value in line.values.items():
        value = with_gaps(value)
        if name not in _TEXTS and UNKNOWN in value:
            return placed(unresolved(f"--{name}", value, "so its servers were not checked"), line.where)
        if name not in _TEXTS and not re.fullmatch("-1|[0-9]{1,5}" if name == "dp-size-local" else "[0-9]{1,5}", value):
            return Finding("error", "script", line.where, f"--{name} {brief(value)} cannot be read; use a whole number")
    return line


def _named(line: Line, templates: Sequence[Template]) -> Template | None:
    own_folder = folder_name(line.launch.file) + TEMPLATE
    words = set(re.findall(r"[\w./-]*\w", line.launch.comment))
    for fits in (lambda file: file in words or file_name(file) in words, lambda file: file == own_folder):
        if len(found := [template for template in templates if fits(template.script.file)]) == 1:
            return None if found[0].script.place.is_excerpt else found[0]
    return None


def _stated_side(line: Line, templates: Sequence[Template]) -> str | None:
    """The side that its comment names, or the only one that has its sizes, or the only one there is."""
    present = {template.side for template in templates}
    if line.launch.hint in present:
        return line.launch.hint
    fitting = {template.side for template in templates if template.sizes == line.sizes}
    return next((sides.pop() for sides in (fitting, present) if len(sides) == 1), None)


def _sides(lines: Sequence[Line], templates: Sequence[Template]) -> list[str | None]:
    """A line that states no side shares its leader's. The leaders that are left take the sides that are left."""
    stated = [_stated_side(line, templates) for line in lines]
    by_leader = {line.leader: side for line, side in zip(lines, stated, strict=True) if side is not None}
    leaders = [leader for leader in dict.fromkeys(line.leader for line in lines) if leader not in by_leader]
    left = [side for side in SIDES if side not in stated and any(template.side == side for template in templates)]
    if len(left) == 1:
        by_leader |= dict.fromkeys(leaders, left[0])
    elif len(left) == len(leaders):
        by_leader |= dict(zip(leaders, left, strict=True))
    return [by_leader.get(line.leader) if side is None else side for line, side in zip(lines, stated, strict=True)]


def _pairings(lines: Sequence[Line], templates: Sequence[Template]) -> Iterator[tuple[Line, Template | None, bool]]:
    """Each line with its template, and whether the files said so."""
    named = [(line, _named(line, templates)) for line in lines]
    yield from ((line, template, True) for line, template in named if template)
    lines = [line for line, template in named if template is None]
    templates = [each for each in templates if all(each is not template for _, template in named)] or templates
    sides = _sides(lines, templates)
    yield from ((line, None, False) for line, side in zip(lines, sides, strict=True) if side is None)
    for side in dict.fromkeys(side for side in sides if side is not None):
        own_lines = [line for line, each in zip(lines, sides, strict=True) if each == side]
        own = [template for template in templates if template.side == side]
        for line, template in _by_sizes(own_lines, own):
            yield line, template, False


def _by_sizes(lines: Sequence[Line], templates: Sequence[Template]) -> Iterator[tuple[Line, Template]]:
    """Lines and templates that state the same sizes go together, and so do those that are left."""
    shared = [
        sizes for sizes in dict.fromkeys(line.sizes for line in lines) if any(t.sizes == sizes for t in templates)
    ]
    for sizes in shared:
        yield from _in_order(
            [each for each in lines if each.sizes == sizes], [t for t in templates if t.sizes == sizes]
        )
    lines_left = [line for line in lines if line.sizes not in shared]
    templates_left = [template for template in templates if template.sizes not in shared]
    if lines_left or templates_left:
        yield from _in_order(lines_left or lines, templates_left or templates)


def _in_order(lines: Sequence[Line], templates: Sequence[Template]) -> Iterator[tuple[Line, Template]]:
    if len(templates) > len(lines):  # Variants of one deployment share its lines.
        return zip(itertools.cycle(lines), templates)
    return ((line, templates[number * len(templates) // len(lines)]) for number, line in enumerate(lines))


def _batches(
    launches: Sequence[Launch], templates: Sequence[Template]
) -> Iterator[tuple[list[Launch], list[Template]]]:
    """On a page, lines go with the templates that were shown since the lines before them."""
    by_templates: dict[tuple[int, ...], list[Launch]] = {}
    shown: tuple[int, ...] = ()
    previous: Launch | None = None
    for launch in launches:
        on_page = [(n, t.line) for n, t in enumerate(templates) if t.script.file == launch.file]
        if launch.place.is_excerpt and on_page:
            start = previous.line if previous and previous.file == launch.file else 0
            new = tuple(n for n, line in on_page if start < line < launch.line)
            if new or not start:
                shown = new
        else:
            shown = ()
        by_templates.setdefault(shown or tuple(range(len(templates))), []).append(launch)
        previous = launch
    return ((own, [templates[n] for n in numbers]) for numbers, own in by_templates.items())


def run(
    launches: Sequence[Launch], templates: Sequence[Template], read: Callable[[Template, Mapping[str, str]], None]
) -> Iterator[Finding]:
    """Calls `read` with each template and the arguments of each rank."""
    for batch, own in _batches(launches, templates):
        parsed = [_line(launch) for launch in batch]
        yield from (each for each in parsed if isinstance(each, Finding))
        for line, template, is_said in _pairings([each for each in parsed if isinstance(each, Line)], own):
            if template is None:
                message = "its template is not known, so its servers were not checked; pass it, and name its file in "
                yield Finding("warning", "unresolved", line.where, message + "a comment on this line")
                continue
            script = template.script
            if not is_said:
                message = (
                    f"taken to run {brief(script.file)}:{template.line}; a comment that names a file says otherwise"
                )
                yield Finding("note", "script", line.where, message)
            machine = f"{line.launch.place.run} {line.launch.place.number} {script.file}:{template.line}"
            for arguments in line.arguments():
                place = script.place._replace(machine=machine, run=f"{machine} {arguments['4']}", is_background=True)
                read(template._replace(script=script._replace(place=place)), arguments)
