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
from eeplan.kv.exchange._terms import Mode


class Stage(enum.StrEnum):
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


Table = dict[Mode, dict[tuple[Stage, Trigger], Stage]]

SENDING: Table = {
    Mode.WRITE: {
        (Stage.PACKING, Trigger.PACKED): Stage.ASKING,
        (Stage.ASKING, Trigger.GO): Stage.QUEUED,
        (Stage.QUEUED, Trigger.TURN): Stage.COPYING,
        (Stage.COPYING, Trigger.MOVED): Stage.OVER,
    },
    Mode.READ: {
        (Stage.PACKING, Trigger.PACKED): Stage.QUEUED,
        (Stage.QUEUED, Trigger.TURN): Stage.COPYING,
        (Stage.COPYING, Trigger.GO): Stage.OVER,
    },
    Mode.TWO_SIDED: {
        (Stage.PACKING, Trigger.PACKED): Stage.QUEUED,
        (Stage.QUEUED, Trigger.TURN): Stage.COPYING,
        (Stage.COPYING, Trigger.MOVED): Stage.OVER,
    },
}

RECEIVING: Table = {
    Mode.WRITE: {
        (Stage.OFFERED, Trigger.TURN): Stage.UNCONFIRMED,
        (Stage.OFFERED, Trigger.LANDED): Stage.OVER,  # The sender has withdrawn it.
        (Stage.UNCONFIRMED, Trigger.LANDED): Stage.UNPACKING,
    },
    Mode.READ: {
        (Stage.OFFERED, Trigger.TURN): Stage.COPYING,
        (Stage.COPYING, Trigger.MOVED): Stage.UNCONFIRMED,
        (Stage.UNCONFIRMED, Trigger.LANDED): Stage.UNPACKING,
    },
    Mode.TWO_SIDED: {
        (Stage.OFFERED, Trigger.TURN): Stage.COPYING,
        (Stage.OFFERED, Trigger.LANDED): Stage.OFFERED,  # A send may end before its receive has begun,
        (Stage.COPYING, Trigger.LANDED): Stage.COPYING,  # or ended. The pack keeps the news until then.
        (Stage.COPYING, Trigger.MOVED): Stage.UNCONFIRMED,
        (Stage.UNCONFIRMED, Trigger.LANDED): Stage.UNPACKING,
    },
}


def next_stage(table: Table, mode: Mode, stage: Stage, trigger: Trigger) -> Stage:
    if (stage, trigger) not in table[mode]:
        raise PlanError(f"the peer broke the protocol: {trigger} came for a pack that is {stage}")
    return table[mode][stage, trigger]
