"""The steps of a sleep or a wake. Each one releases or restores a single named thing."""

from typing import ClassVar

import attrs


@attrs.frozen
class Action:
    """One step. `kind` and `name` say what it acts on."""

    kind: ClassVar[str]
    name: str = ""


class Releasing(Action):
    """Base of the actions after which the thing is no longer held."""

    __slots__ = ()


@attrs.frozen
class FinishSends(Action):
    """Wait for pending pipeline sends: they read memory and use groups."""

    kind = "sends"


@attrs.frozen
class Synchronize(Action):
    """Wait until the device has run all that was queued."""

    kind = "device"


@attrs.frozen
class Unregister(Releasing):
    """Withdraw a transport's regions, whose addresses are about to lose their memory."""

    kind = "regions"


@attrs.frozen
class DropWorkspaces(Releasing):
    """Free the buffers that a set of graphs works in. Capturing makes new ones."""

    kind = "workspaces"


@attrs.frozen
class DropGraphs(Releasing):
    """Forget a set of graphs. They hold addresses and communicators."""

    kind = "graphs"


@attrs.frozen
class DestroyGroup(Releasing):
    """Free a group's communicator. Its handle stays valid."""

    kind = "groups"


@attrs.frozen
class SuspendGroup(Releasing):
    """Free a group's buffers, and keep its communicator."""

    kind = "groups"


@attrs.frozen
class ReleaseMemory(Releasing):
    """Free the memory under a tag, first copying it to the host if `offload`."""

    kind = "memory"
    offload: bool = False


@attrs.frozen
class RestoreGroup(Action):
    """Rebuild a group with its other ranks."""

    kind = "groups"


@attrs.frozen
class ResumeGroup(Action):
    """Give a suspended group its buffers back, at the same addresses."""

    kind = "groups"


@attrs.frozen
class RefreshDispatcher(Action):
    """Have an MoE dispatcher look up its communicator again."""

    kind = "dispatchers"


@attrs.frozen
class RestoreMemory(Action):
    """Allocate the memory under a tag, and copy back what was offloaded."""

    kind = "memory"


@attrs.frozen
class RebuildDerived(Action):
    """Rebuild state that lives in or points into restored memory, such as block tables or KV scales."""

    kind = "derived"


@attrs.frozen
class Register(Action):
    """Register a transport's regions at their new addresses."""

    kind = "regions"


@attrs.frozen
class CaptureGraphs(Action):
    """Capture a set of graphs, with new workspaces."""

    kind = "graphs"
