"""CPU, CUDA and NPU behind one small protocol.

A `Backend` builds and frees communicators, captures graphs, synchronises and reads its memory. Nothing else
in `eeexec` needs to know which device it has. `Graphs` keeps a function's graphs by bucket on any of them.
"""

from eeexec.devices._backends import Backend, get
from eeexec.devices._graphs import Graphs

__all__ = ["Backend", "Graphs", "get"]
