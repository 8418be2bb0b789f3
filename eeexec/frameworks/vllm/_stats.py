"""The connector's statistics: vLLM carries them from workers and scheduler to its log and to Prometheus."""

import functools
import statistics
from typing import Any

from eeexec.frameworks._interface import need
from eeexec.frameworks.vllm._versions import CONNECTORS

Data = dict[str, list[Any]]

_METRICS = f"{CONNECTORS}.v1.metrics"
_SECONDS_BUCKETS = [0.001 * 2**n for n in range(17)]
_BYTES_BUCKETS = [4**n for n in range(7, 19)]


class Observations:
    """What has happened in this process since vLLM last asked."""

    def __init__(self) -> None:
        self._data: Data = {}

    def fetched(self, seconds: float, size: int) -> None:
        self._data.setdefault("fetch_seconds", []).append(seconds)
        self._data.setdefault("fetch_bytes", []).append(size)

    def failed(self, stage: str, cause: str) -> None:
        """`stage` is "offer", "fetch" or "hold"."""
        self._data.setdefault("failures", []).append([stage, cause])

    def take(self) -> Data:
        data = self._data
        self._data = {}
        return data


class _ConnectorStats:
    data: Data

    def __reduce__(self) -> tuple[Any, ...]:
        return stats_of, (self.data,)

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "_ConnectorStats") -> "_ConnectorStats":
        for name, values in other.data.items():
            self.data.setdefault(name, []).extend(values)
        return self

    def reduce(self) -> dict[str, int | float]:
        """For vLLM's periodic log line. Each rank's part of a request counts as a fetch."""
        seconds = self.data.get("fetch_seconds", [])
        sizes = self.data.get("fetch_bytes", [])
        summary: dict[str, int | float] = {"Fetches": len(seconds)}
        if seconds:
            summary["Mean fetch (ms)"] = round(1000 * statistics.fmean(seconds), 1)
            summary["Longest fetch (ms)"] = round(1000 * max(seconds), 1)
            summary["Fetched (MiB)"] = round(sum(sizes) / 2**20, 1)
        for stage, cause in self.data.get("failures", ()):
            name = f"Failed {stage}s ({cause})"
            summary[name] = summary.get(name, 0) + 1
        return summary


@functools.cache
def _stats_class(base: type) -> type:
    return type("EeplanConnectorStats", (_ConnectorStats, base), {})


def stats_of(data: Data | None) -> Any:
    """A `KVConnectorStats`. Its lists are its own, because the log and Prometheus are given the same data."""
    copied = {name: list(values) for name, values in (data or {}).items()}
    return _stats_class(need("vllm", f"{_METRICS}:KVConnectorStats"))(data=copied)


class PromMetrics:
    """Does what vLLM asks of a `KVConnectorPromMetrics`."""

    def __init__(self, types: dict[type, Any], labels: list[str], label_values: dict[int, list[object]]) -> None:
        by_name = {kind.__name__: make for kind, make in types.items()}
        self._label_values = label_values
        self._histograms = {
            "fetch_seconds": by_name["Histogram"](
                name="vllm:eeplan_fetch_seconds",
                documentation="Time from the start of a rank's KV fetch until it is reported.",
                buckets=_SECONDS_BUCKETS,
                labelnames=labels,
            ),
            "fetch_bytes": by_name["Histogram"](
                name="vllm:eeplan_fetch_bytes",
                documentation="Bytes that a rank's KV fetch moved.",
                buckets=_BYTES_BUCKETS,
                labelnames=labels,
            ),
        }
        self._failures = by_name["Counter"](
            name="vllm:eeplan_failures",
            documentation="Offers that decode refused, and fetches and holds that failed on a rank.",
            labelnames=[*labels, "stage", "cause"],
        )
        for values in label_values.values():  # They read 0 from the start.
            for histogram in self._histograms.values():
                histogram.labels(*values)

    def observe(self, transfer_stats_data: Data, engine_idx: int = 0) -> None:
        labels = self._label_values[engine_idx]
        for name, histogram in self._histograms.items():
            for value in transfer_stats_data.get(name, ()):
                histogram.labels(*labels).observe(value)
        for stage, cause in transfer_stats_data.get("failures", ()):
            self._failures.labels(*labels, stage, cause).inc()
