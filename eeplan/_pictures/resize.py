"""The timeline of a planned resize: what each engine does, and when requests wait."""

from typing import TYPE_CHECKING

from eeplan.elastic import Resize, Role
from eeplan.elastic.protocol import Task, tasks_of
from eeplan.views import format_ranges
from eeplan.views._panels import Axis, Lanes, Row, Span, Tone, key_of
from eeplan.views._shown import draw

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TASK_NAMES = {
    Task.CONNECT: "connect groups",
    Task.WARM_GROUP: "test the new group",
    Task.MOVE: "copy weights",
    Task.MIN_KV_MEMORY: "agree on cache size",
    Task.WARM_UP: "warm up kernels",
    Task.FINISH_MOVE: "copy the last experts",
    Task.SWITCH: "change group",
    Task.MAX_COUNTERS: "align step counts",
    Task.CAPTURE: "capture graphs",
}
_ROLE_NAMES = {Role.EXISTING: "staying", Role.REMAINING: "staying", Role.NEW: "joining", Role.REMOVING: "leaving"}
_KEY: dict[Tone, str] = {
    "good": "serves",
    "soft": "serves, and prepares in the background",
    "main": "prepares, and does not serve yet",
    "accent": "paused: requests wait",
    "muted": "not running",
}
_GAP = 0.02


def of_resize(resize: Resize) -> "Figure":
    """A lane for each role and a column for each task, as the engine's own machine lists them."""
    members: dict[Role, list[int]] = {}
    for member in resize.bridge:
        members.setdefault(resize.role(member), []).append(member)
    examples = [of_role[0] for of_role in members.values()]
    preparation = _columns(resize, examples, paused=False)
    pause = _columns(resize, examples, paused=True)

    spans = []
    for lane, member in enumerate(examples):
        for column, (tone, text) in enumerate(_cells(resize, member, preparation, pause)):
            spans.append(Span(lane, column + _GAP, column + 1 - _GAP, tone, text))
    marks = ["before"] + [""] * len(preparation) + ["commit"] + [""] * len(pause) + ["after"]
    names = [f"{_ROLE_NAMES[role]} {format_ranges(sorted(ids))}" for role, ids in members.items()] or [""]
    x = Axis("order, not duration", len(marks), names=marks)
    lanes = Lanes(spans, x, Axis("", len(names), names=names), lines=2)
    verb = "Regrouping" if resize.regroup else "Resizing"
    title = f"{verb} from {resize.before.size} to {resize.after.size} engines"
    return draw(title, [Row("What each engine does", [lanes], key_of(spans, _KEY))])


def _columns(resize: Resize, members: list[int], *, paused: bool) -> list[Task]:
    """The other roles' tasks are among those of the role that has the most."""
    by_member = [list(tasks_of(member, resize, paused=paused)) for member in members]
    return max(by_member, key=len) if by_member else []


def _cells(resize: Resize, member: int, preparation: list[Task], pause: list[Task]) -> list[tuple[Tone, str]]:
    role = resize.role(member)
    before: Tone
    preparing: Tone
    if role is Role.NEW:
        before = "muted"
        preparing = "main"
    elif resize.regroup:  # Its group has failed.
        before = "accent"
        preparing = "accent"
    else:
        before = "good"
        preparing = "soft"

    cells: list[tuple[Tone, str]] = [(before, "")]
    own = tasks_of(member, resize, paused=False)
    cells += [(preparing, TASK_NAMES[task] if task in own else "") for task in preparation]
    cells.append((preparing, "ready"))
    own = tasks_of(member, resize, paused=True)
    for task in pause:
        cells.append(("accent", TASK_NAMES[task]) if task in own else ("muted", ""))
    cells.append(("muted" if role is Role.REMOVING else "good", ""))
    return cells
