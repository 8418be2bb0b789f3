"""The protocol that moves a KV cache, as two pure machines, and a search that proves them.

One machine for each rank sees all its peers. `advance(state, event)` gives the next state and the effects to apply;
their results and deadlines come back as events. `eeexec.kv` drives the machines, and `explore` runs the same
ones through every interleaving of a small case. `_stages.py` shows the messages and holds the transition tables.
"""

from eeplan.kv.exchange._explore import ExchangeExploration, ExchangeViolation, explore
from eeplan.kv.exchange._machine import advance
from eeplan.kv.exchange._scenarios import COPIES, SCENARIOS

__all__ = ["COPIES", "SCENARIOS", "ExchangeExploration", "ExchangeViolation", "advance", "explore"]
