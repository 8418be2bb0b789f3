"""The tasks of each role in a resize, in their order."""

from eeplan.elastic._world import Resize, Role
from eeplan.elastic.protocol import Task

WHILE_SERVING = {
    Role.EXISTING: (Task.CONNECT, Task.WARM_GROUP, Task.MOVE, Task.MIN_KV_MEMORY),
    Role.NEW: (Task.CONNECT, Task.WARM_GROUP, Task.MOVE, Task.MIN_KV_MEMORY, Task.WARM_UP),
    Role.REMAINING: (Task.CONNECT, Task.WARM_GROUP, Task.MOVE, Task.MIN_KV_MEMORY),
    Role.REMOVING: (Task.CONNECT, Task.MOVE, Task.MIN_KV_MEMORY),
}
_SWITCH = (Task.FINISH_MOVE, Task.SWITCH, Task.MAX_COUNTERS, Task.WARM_GROUP, Task.CAPTURE)
IN_THE_PAUSE = {Role.EXISTING: _SWITCH, Role.NEW: _SWITCH, Role.REMAINING: _SWITCH, Role.REMOVING: (Task.FINISH_MOVE,)}


def tasks_of(member: int, resize: Resize, *, paused: bool) -> tuple[Task, ...]:
    """What `member` does in the pause, or before it."""
    needed = {
        Task.MIN_KV_MEMORY: bool(resize.joining),
        Task.WARM_GROUP: resize.after.warm_in_pause == paused,
        Task.FINISH_MOVE: resize.after.spare is not None,
    }
    table = IN_THE_PAUSE if paused else WHILE_SERVING
    return tuple(task for task in table[resize.role(member)] if needed.get(task, True))
