"""A lane for each layout: what fills a device, the tokens that are cached, and the connectors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from eeplan.fit import Candidate, Fit
from eeplan.views import format_bytes
from eeplan.views._panels import Axis, Lanes, Row, Span, Tone, key_of
from eeplan.views._shown import draw, headline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GIB = 2**30
_MAX_LANES = 24
_KEY: dict[Tone, str] = {
    "main": "routed experts",
    "soft": "other weights",
    "good": "KV cache",
    "muted": "kept for activations",
    "bad": "weights past the limit",
    "accent": "accepted",
}


def _memory(candidates: Sequence[Candidate], y: Axis, memory_bytes: int, usable_bytes: int) -> Lanes:
    spans = []
    for lane, candidate in enumerate(candidates):
        experts = min(candidate.expert_bytes, usable_bytes)
        weights = min(candidate.weight_bytes, usable_bytes)
        spans += [
            Span(lane, 0, experts, "main", format_bytes(candidate.expert_bytes)),
            Span(lane, experts, weights, "soft", format_bytes(candidate.weight_bytes - candidate.expert_bytes)),
            Span(lane, weights, usable_bytes, "good", format_bytes(candidate.kv_bytes)),
            Span(lane, max(usable_bytes, candidate.weight_bytes), memory_bytes, "muted"),
            Span(lane, usable_bytes, candidate.weight_bytes, "bad", f"{format_bytes(candidate.weight_bytes)} in all"),
        ]
    spans = [span._replace(start=span.start / _GIB, stop=span.stop / _GIB) for span in spans if span.stop > span.start]
    x = Axis("GiB", max(span.stop for span in spans), unit="number")
    return Lanes(spans, x, y, "the fullest device", weight=2.6)


def _tokens(candidates: Sequence[Candidate], y: Axis) -> Lanes:
    spans = []
    most = max(candidate.total_kv_tokens or 0 for candidate in candidates)
    unit, name = (10**6, "millions") if most >= 10**6 else (10**3, "thousands")
    for lane, candidate in enumerate(candidates):
        if total := candidate.total_kv_tokens:
            spans.append(Span(lane, 0, total / unit, "good", f"{total / unit:,.2f}"))
    return Lanes(
        spans, Axis(name, max(1, 1.03 * most / unit), unit="number"), y, "KV tokens in all", "none", weight=1.2
    )


def _connectors(accepted: Sequence[tuple[str, ...]], names: Sequence[str], y: Axis, title: str) -> Lanes:
    spans = [
        Span(lane, column + 0.2, column + 0.8, "accent")
        for lane, connectors in enumerate(accepted)
        for column, name in enumerate(names)
        if name in connectors
    ]
    numbers = [str(number) for number in range(1, len(names) + 1)]
    return Lanes(spans, Axis(title, len(names), names=numbers), y, ticks="none", weight=max(0.35, 0.12 * len(names)))


def of_fit(fit: Fit) -> "Figure":
    title = headline(fit)
    candidates = fit.layouts or fit.nearest_misses
    if not candidates:
        return draw(title)
    shown = candidates[:_MAX_LANES]
    y = Axis("", len(shown), names=[str(candidate) for candidate in shown])
    panels = [_memory(shown, y, fit.memory_bytes, fit.usable_bytes)]
    if any(candidate.kv_tokens for candidate in shown):
        panels.append(_tokens(shown, y))
    notes = []
    if names := list(dict.fromkeys(name for candidate in shown for name in candidate.prefill + candidate.decode)):
        panels.append(_connectors([candidate.prefill for candidate in shown], names, y, "as prefill"))
        panels.append(_connectors([candidate.decode for candidate in shown], names, y, "as decode"))
        notes.append("Connectors: " + ", ".join(f"{number} {name}" for number, name in enumerate(names, 1)))
    if len(shown) < len(candidates):
        notes.append(
            f"The first {len(shown)} of {len(candidates):,} layouts. Give a size, such as pp=2, to see others."
        )
    key = key_of((span for panel in panels for span in panel.spans), _KEY)
    return draw(title, [Row("", panels, key, notes)])
