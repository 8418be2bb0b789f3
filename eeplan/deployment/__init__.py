"""Check a deployment from its launch scripts, before it takes a cluster.

    deployment = read_scripts({"launch.sh": text})    shell -> words -> settings -> servers; nothing is run
    report = check(deployment, model)                 findings, and what a request's transfer costs

A value that the scripts do not settle gets one finding that names it, and each check that needs it stands down.
What is impossible comes from the planners. What a framework merely refuses is the table in `_rules`.
"""

from eeplan.deployment._check import Report, check
from eeplan.deployment._cost import Cost
from eeplan.deployment._finding import Finding
from eeplan.deployment._read import Deployment, read_scripts

__all__ = ["Cost", "Deployment", "Finding", "Report", "check", "read_scripts"]
