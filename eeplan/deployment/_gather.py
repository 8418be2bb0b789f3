"""All the launches of some files, whatever their forms."""

from collections.abc import Mapping, Sequence

import attrs

from eeplan.deployment import _shell
from eeplan.deployment._finding import Finding
from eeplan.deployment._forms import _dp_launcher, _runbook
from eeplan.deployment._forms._data import Document, flags_of
from eeplan.deployment._forms._documents import Documents
from eeplan.deployment._forms._runbook import Block
from eeplan.deployment._gaps import brief
from eeplan.deployment._launch import DP_LAUNCHER, MENTIONS_A_LAUNCH, Launch, Script, check_count, file_name
from eeplan.deployment._shell._outside import beside
from eeplan.errors import PlanError

Source = Script | Block | Document


class Gathering:
    """`launches` in the order of their files. `wanted` has the files that they name, but that were not given."""

    def __init__(self, sources: Sequence[Source], given: _shell.Given) -> None:
        self._given = given
        self._documents = [source for source in sources if isinstance(source, Document)]
        found = Documents(self._documents)
        whole_files = {source.file: source for source in sources if isinstance(source, Script)}
        self._files = _shell.Files(whole_files | found.mounted)
        self.findings: list[Finding] = []
        self.launches: list[Launch] = []

        blocks = _runbook.scripts([source for source in sources if isinstance(source, Block)])
        order = list(dict.fromkeys(source.file for source in sources))
        scripts = sorted([*whole_files.values(), *blocks, *found.scripts], key=lambda s: (order.index(s.file), s.line))
        readings = [(script, self._read(script)) for script in scripts]
        run_by_others = [whole_files[file] for file in self._files.used if file in whole_files]
        readings = [(script, reading) for script, reading in readings if script not in run_by_others]
        self._take(readings)
        self.launches = [self._with_config(launch) for launch in self.launches]

        involved = {launch.file for _, reading in readings for launch in reading.launches} | self._files.used
        for file in order:
            if file not in involved:
                message = "it launches no server, and no other file runs, sources or names it; leave it out"
                self.findings.append(Finding("warning", "script", brief(file), message))

    @property
    def wanted(self) -> set[str]:
        return self._files.wanted

    def _read(self, script: Script, arguments: Mapping[str, str] | None = None) -> _shell.Reading:
        given = self._given
        if arguments:
            given = attrs.evolve(given, values={**given.for_file(script.file), **arguments})
        try:
            return _shell.read(script, self._files, given)
        except PlanError as error:
            if error.field != "work" and len(self._files.scripts) > 1 and not MENTIONS_A_LAUNCH.search(script.text):
                return _shell.Reading([], [])  # If another script needs it, that one fails.
            if not script.place.is_excerpt or error.field == "work":
                raise
            message = f"this block was not checked, as it is not shell ({error.cause}); {error.cure}"
            return _shell.Reading(
                [], [Finding("warning", "unresolved", f"{brief(script.file)}:{script.line}", message)]
            )

    def _take(self, readings: Sequence[tuple[Script, _shell.Reading]]) -> None:
        lines = [launch for _, reading in readings for launch in reading.launches if launch.program == DP_LAUNCHER]
        templates = [
            each for script, reading in readings for each in _dp_launcher.templates_in(script, reading.launches)
        ]
        were_run: set[tuple[str, int]] = set()
        ranks: list[_shell.Reading] = []

        def run_template(template: _dp_launcher.Template, arguments: Mapping[str, str]) -> None:
            were_run.add((template.script.file, template.script.line))
            launches, findings = self._read(template.script, arguments)
            ranks.append(_shell.Reading([each for each in launches if each.line == template.line], findings))
            check_count(len(ranks))

        self.findings += _dp_launcher.run(lines, templates, run_template)
        if not templates:
            self.wanted.update(beside(line.file, _dp_launcher.TEMPLATE) for line in lines)
        for script, reading in readings:
            is_a_template = (script.file, script.line) in were_run
            filled_in = {each.line for each in templates if is_a_template and each.script is script}
            self._add(reading, without_lines=filled_in)
        for reading in ranks:
            self._add(reading, without_lines=set())
        check_count(len(self.launches))

    def _add(self, reading: _shell.Reading, without_lines: set[int]) -> None:
        servers = (launch for launch in reading.launches if launch.program != DP_LAUNCHER)
        self.launches += [launch for launch in servers if launch.line not in without_lines]
        self.findings += reading.findings

    def _with_config(self, launch: Launch) -> Launch:
        """The flags of its `--config` file come first, so that those of the command win."""
        words = []
        for word in launch.arguments:
            words += word.split("=", 1) if word.startswith("--config=") else [word]
        if "--config" not in words[:-1]:
            return launch
        at = words.index("--config")
        path = words[at + 1]
        found = [each for each in self._documents if file_name(each.name) == file_name(path)]
        if len(found) > 1:
            found = [each for each in found if launch.file == each.file or each.name == beside(launch.file, path)]
        if len(found) != 1 or not isinstance(found[0].data, Mapping):
            self.wanted.update((beside(launch.file, path), beside(launch.file, file_name(path))))
            return launch
        self._files.used.add(found[0].file)
        rest = [*words[:at], *words[at + 2 :]]
        model = [] if not rest or rest[0].startswith("-") else ["--model", rest.pop(0)]
        return launch._replace(arguments=(*flags_of(found[0].data, launch.program), *model, *rest))
