"""What a script takes from outside: variables and other files. Each notes what was asked of it."""

import re
from collections.abc import Mapping

import attrs

from eeplan.deployment._gaps import MARK, PLACEHOLDER
from eeplan.deployment._launch import Script, file_name, folder_name
from eeplan.errors import PlanError

_MAX_WORK = 4_000_000
_RANK = re.compile(
    r"((NODE|MACHINE|GROUP|WORKER|POD|HOST|PMI|OMPI_COMM_WORLD)_?)?RANK|SLURM_(PROCID|NODEID)|(NODE|WORKER)_ID"
    r"|(\w+_)?(NODE|WORKER|POD|GROUP|TASK|COMPLETION)_(INDEX|IDX)|(POD_)?ORDINAL",
    re.IGNORECASE,
)
_SIDE_NAMES = (
    ("prefill", "decode"),
    ("Prefill", "Decode"),
    ("PREFILL", "DECODE"),
    ("prefiller", "decoder"),
    ("producer", "consumer"),
    ("kv_producer", "kv_consumer"),
    ("P", "D"),
)


@attrs.frozen
class Given:
    """The user's variables. A name may be "FILE:NAME". `each` has those to try several values of."""

    values: Mapping[str, str] = attrs.Factory(dict)
    each: Mapping[str, tuple[str, ...]] = attrs.Factory(dict)

    def for_file(self, file: str) -> dict[str, str]:
        values = {}
        for key in sorted(self.values, key=lambda key: ":" in key):
            scope, _, name = key.rpartition(":")
            if scope in ("", file, file_name(file)):
                values[name] = self.values[key]
        return values


@attrs.define
class Files:
    """The `scripts` that others may run or source. Those that were are `used`; those that were missing are `wanted`.

    Loops, calls and variables that double themselves all draw on one budget of work.
    """

    scripts: dict[str, Script]
    used: set[str] = attrs.Factory(set)
    wanted: set[str] = attrs.Factory(set)
    _work: int = 0

    def find(self, path: str, caller: str) -> str | None:
        """A key of `scripts`, by its last name; of several, the one beside the `caller`."""
        found = [name for name in self.scripts if file_name(name) == file_name(path)]
        if len(found) > 1:
            found = [name for name in found if name in (path.removeprefix("./"), beside(caller, path))]
        return found[0] if len(found) == 1 else None

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise too_far()


def too_far() -> PlanError:
    return PlanError(
        "loops, functions or variables expand too far", "pass the launch commands themselves", field="work"
    )


def beside(caller: str, path: str) -> str:
    """Where `path` is if the unknown folder that it starts with, or else the working folder, is the caller's."""
    if found := MARK.match(path):
        path = path[found.end() :].removeprefix("/")
    return path if path.startswith(("/", "~")) else folder_name(caller) + path.removeprefix("./")


@attrs.define
class Outside:
    """The variables of one reading. `forced` ones also replace a constant that the script assigns.

    A variable that is named like a node's rank reads as `rank`. If the reading `assumes`, a script has no arguments but
    those given, and a variable with a default is not set.
    """

    given: Mapping[str, str]
    forced: frozenset[str] = frozenset()
    rank: int = 0
    assumes: bool = True

    assumed: dict[str, str] = attrs.Factory(dict)
    overruled: dict[str, str] = attrs.Factory(dict)
    rank_names: dict[str, None] = attrs.Factory(dict)
    compared_ranks: set[int] = attrs.Factory(set)
    side_names: dict[str, tuple[str, ...]] = attrs.Factory(dict)

    def value(self, name: str) -> str | None:
        """For a variable that the script does not settle."""
        if name in self.given:
            return self.given[name]
        if _RANK.fullmatch(name):
            self.rank_names[name] = None
            return str(self.rank)
        return None

    def constant(self, name: str, text: str) -> str:
        """The value of a variable to which the script assigns `text`."""
        if name in self.forced:
            return self.given[name]
        is_left_open = not text or PLACEHOLDER.fullmatch(text) or MARK.search(text)
        if self.given.get(name, text) != text and not is_left_open:
            self.overruled[name] = text
        return text

    def note_word(self, variable: str, word: str) -> None:
        """`variable` is compared with `word`, or defaults to it. If that names a side, it is worth trying both."""
        for names in _SIDE_NAMES:
            if variable and word in names:
                self.side_names.setdefault(variable, names)

    def note_numbers(self, *texts: str) -> None:
        """These are compared. If one is this reading's rank, the others say where the branches part."""
        if self.rank_names and str(self.rank) in texts:
            self.compared_ranks.update(int(text) for text in texts if re.fullmatch("[0-9]{1,2}", text))
