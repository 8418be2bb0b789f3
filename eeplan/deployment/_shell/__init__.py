"""Finds the launches in a shell script. Nothing is run.

    _parser     text to a tree (`_tree`)
    _flow       walks the tree; where a condition is not known it walks each branch, and joins their `State`s
    _commands   one simple command: a function, a builtin (`_builtins`), a wrapper (`_wrappers`) or a launch
    _words      expansions, with `_arithmetic`; `_conditions` has the tests
    _readings   walks a script again for each rank or side that it branches on

This is not bash, and must not become it. A construct is either followed exactly, or whatever it could change becomes a
`Gap`. A property test holds the reader to that, against bash itself.

Three things are taken on trust: a value from outside is one word; a program changes no variable of the shell that runs
it; and no failure ends the script unless the script says `exit`.
"""

from eeplan.deployment._shell._outside import Files, Given
from eeplan.deployment._shell._readings import Reading, read

__all__ = ["Files", "Given", "Reading", "read"]
