"""What a framework refuses although the layout is valid: one row for each refusal in its source.

`holds` takes one server, or prefill and decode. `blames` lists the settings that could change; the value to use is
searched for, so a row needs no cure of its own. `evidence` is text that a test finds in `file` of each release that the
row is for, and in no other.
"""

from eeplan.deployment._rules import _ascend, _sglang, _vllm
from eeplan.deployment._rules._rule import Rule, sure_of_blocks

__all__ = ["RULES", "Rule", "sure_of_blocks"]

RULES = (*_ascend.RULES, *_vllm.RULES, *_sglang.RULES)
