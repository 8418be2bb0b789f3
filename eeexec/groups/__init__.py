"""Process groups that stand apart from torch's default group, and can be destroyed and rebuilt.

A `Group` is a handle that outlives its communicator. Its ranks find each other at a store, and agree there on
whether each attempt to build the group has worked, so that either all of them have it or none has.
"""

from eeexec.groups._group import Group
from eeexec.groups._store import connect_store, serve_store
from eeexec.groups._store import listen as listen

__all__ = ["Group", "connect_store", "serve_store"]
