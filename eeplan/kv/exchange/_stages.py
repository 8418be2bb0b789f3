"""The life of a pack on each side, as a table for each mode.

    write                       read                        two-sided
    sender      receiver        sender      receiver        sender      receiver
           <- Want                     <- Want                     <- Want
    pack                        pack                        pack
           Ready ->                    Ready ->                    Ready ->
           <- Go                            read            send        receive
    write                              <- Go
           Landed ->                   Landed ->                   Landed ->
                unpack                      unpack                      unpack
           <- Done                     <- Done                     <- Done

Want and Done come once for a job, and the rest for each of its packs. Every Ready is followed by a Landed, even if
the job has stopped meanwhile: that is how a receiver learns that nothing more will land.
"""

import enum

from eeplan.errors import PlanError
from eeplan.kv.exchange._terms import CopyMode


class PackStage(enum.StrEnum):
    PACKING = "packing"
    ASKING = "asking"  # for the receiver's slot
    QUEUED = "queued"  # for the link, which copies one pack at a time
    OFFERED = "offered"  # The receiver has no slot for it yet.
    COPYING = "copying"
    UNCONFIRMED = "unconfirmed"  # The receiver waits for Landed.
    UNPACKING = "unpacking"
    LOST = "lost"  # The peer is gone, and bytes may still land.
    OVER = "over"


class Trigger(enum.StrEnum):
    PACKED = "packed"
    TURN = "its turn"  # on the link, or for a slot
    GO = "Go"
    MOVED = "moved"
    LANDED = "Landed"


Transitions = dict[CopyMode, dict[tuple[PackStage, Trigger], PackStage]]

SENDING: Transitions = {
    CopyMode.WRITE: {
        (PackStage.PACKING, Trigger.PACKED): PackStage.ASKING,
        (PackStage.ASKING, Trigger.GO): PackStage.QUEUED,
        (PackStage.QUEUED, Trigger.TURN): PackStage.COPYING,
        (PackStage.COPYING, Trigger.MOVED): PackStage.OVER,
    },
    CopyMode.READ: {
        (PackStage.PACKING, Trigger.PACKED): PackStage.QUEUED,
        (PackStage.QUEUED, Trigger.TURN): PackStage.COPYING,
        (PackStage.COPYING, Trigger.GO): PackStage.OVER,
    },
    CopyMode.TWO_SIDED: {
        (PackStage.PACKING, Trigger.PACKED): PackStage.QUEUED,
        (PackStage.QUEUED, Trigger.TURN): PackStage.COPYING,
        (PackStage.COPYING, Trigger.MOVED): PackStage.OVER,
    },
}

RECEIVING: Transitions = {
    CopyMode.WRITE: {
        (PackStage.OFFERED, Trigger.TURN): PackStage.UNCONFIRMED,
        (PackStage.OFFERED, Trigger.LANDED): PackStage.OVER,  # The sender has withdrawn it.
        (PackStage.UNCONFIRMED, Trigger.LANDED): PackStage.UNPACKING,
    },
    CopyMode.READ: {
        (PackStage.OFFERED, Trigger.TURN): PackStage.COPYING,
        (PackStage.COPYING, Trigger.MOVED): PackStage.UNCONFIRMED,
        (PackStage.UNCONFIRMED, Trigger.LANDED): PackStage.UNPACKING,
    },
    CopyMode.TWO_SIDED: {
        (PackStage.OFFERED, Trigger.TURN): PackStage.COPYING,
        (PackStage.OFFERED, Trigger.LANDED): PackStage.OFFERED,  # A send may end before its receive has begun,
        (PackStage.COPYING, Trigger.LANDED): PackStage.COPYING,  # or ended. The pack keeps the news until then.
        (PackStage.COPYING, Trigger.MOVED): PackStage.UNCONFIRMED,
        (PackStage.UNCONFIRMED, Trigger.LANDED): PackStage.UNPACKING,
    },
}


def next_stage(table: Transitions, mode: CopyMode, stage: PackStage, trigger: Trigger) -> PackStage:
    if (stage, trigger) not in table[mode]:
        raise PlanError(f"the peer broke the protocol: {trigger} came for a pack that is {stage}")
    return table[mode][stage, trigger]
