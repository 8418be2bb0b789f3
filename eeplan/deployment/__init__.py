"""Check a deployment from its launch files, before it takes a cluster.

    deployment = read_scripts({"launch.sh": text})    nothing is run
    report = check(deployment, model)                 findings, and what a request's transfer costs

    any form -> scripts        `_forms`
    script -> launches         `_shell`
    launch -> settings         `_arguments`, by the table in `_flags`
    settings -> servers        `_read`, `_roles`, `_models`
    servers -> findings        `_check`, which runs the rest

A false error is worse than no answer. A value that the files do not settle is a gap (`_gaps`): it gets one finding that
names it, and each check that needs it stands down. What is impossible comes from the planners. What a framework merely
refuses is the table in `_rules`.
"""

from eeplan.deployment._check import Report, check
from eeplan.deployment._cost import Cost
from eeplan.deployment._finding import Finding
from eeplan.deployment._read import Deployment, read_scripts

__all__ = ["Cost", "Deployment", "Finding", "Report", "check", "read_scripts"]
