"""Adapters for `vllm`, `vllm_ascend` and `sglang`: their objects in, our plans, their objects out.

An adapter keeps the name and arguments of what it replaces, so adopting it is one import or one flag.
It only translates, and imports its framework only when it is used. `TESTED_WITH` gives the versions
that the adapters were tested with. Another version is welcome while its interface is the same; where it
is not, the adapter raises `InterfaceError`.
"""

from eeexec.frameworks._interface import TESTED_WITH, InterfaceError

__all__ = ["TESTED_WITH", "InterfaceError"]
