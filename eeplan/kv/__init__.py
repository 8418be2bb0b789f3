"""KV transfer between any two layouts.

A request's cache is a box of layers x heads x tokens, and a `Layout` says which part each rank holds. A
transfer is the intersection of prefill's shards with decode's, with one source chosen where there are
replicas. Work is split by how often it changes:

    routes = plan_routes(model, prefill, decode)         once for a pair of layouts
    transfer = routes.bind(tokens, src_table, dst_table)  for each request or chunk
    plan_descriptors(leg, src_memory, dst_memory)         for each leg, where an engine copies by address

Both sides compute the same plan alone, so a receiver knows exactly what to wait for.
"""

from eeplan.kv._check import check
from eeplan.kv._descriptors import Descriptors, Staged, count_descriptors, plan_copy, plan_descriptors
from eeplan.kv._endpoints import Endpoint, plan_endpoints, transfer_timeout_ms
from eeplan.kv._leg import Leg
from eeplan.kv._memory import Buffer, Memory
from eeplan.kv._regions import Extent, Region, Regions, align_up, plan_regions
from eeplan.kv._routes import Routes, plan_routes
from eeplan.kv._transfer import Transfer

__all__ = [
    "Buffer", "Descriptors", "Endpoint", "Extent", "Leg", "Memory", "Region", "Regions", "Routes", "Staged",
    "Transfer", "align_up", "check", "count_descriptors", "plan_copy", "plan_descriptors", "plan_endpoints",
    "plan_regions", "plan_routes", "transfer_timeout_ms",
]  # fmt: skip
