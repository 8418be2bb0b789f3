"""The question, and its answer as a plan."""

import math
import numbers
from collections.abc import Iterator
from typing import Any

import attrs

from eeplan._values import MAX_RANKS, brief, instance, one_of, whole
from eeplan.errors import PlanError
from eeplan.fit._candidate import GIB, Candidate
from eeplan.fit._search import LayoutSearch
from eeplan.layout import CONVENTIONS, Convention
from eeplan.views import Drawn, Record, Table, format_bytes
from eeplan.views._text import plural
from eeplan.weights import Checkpoint
from eeplan.weights._sized import Sized, is_float32, sized

MAX_GIB = 2**20
SHOWN = 30
# What is tried for advice, where nothing fits.
_LARGER = tuple(1 << power for power in range(1, 11))
_NEAREST_MISSES = 5


@attrs.frozen(kw_only=True, repr=False)
class Fit(Drawn):
    """`layouts` leave room for a request of `tokens`, the plainest first. `too_large` do not, the nearest first.

    `parameters` is None where only the checkpoint's size is known. `weight_bytes` are the whole model's, without draft
    layers. `notes` say what was assumed. If nothing fits, `devices_needed` is the next power of two that would do, if
    there is one up to 1,024. If no layout is even possible, `refusals` say why.
    """

    name: str
    framework: Convention
    parameters: int | None
    weight_bytes: int
    devices: int
    memory_bytes: int
    usable_bytes: int
    tokens: int
    layouts: tuple[Candidate, ...]
    too_large: tuple[Candidate, ...]
    devices_needed: int | None
    refusals: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether anything fits."""
        return bool(self.layouts)

    def records(self) -> list[Record]:
        """A row for each layout that fits."""
        return [candidate._record() for candidate in self.layouts]

    def __repr__(self) -> str:
        return f"<Fit of {self.name} on {self._devices()}: {plural(len(self.layouts), 'layout')}>"

    def __str__(self) -> str:
        return str(self._table(SHOWN))

    def _repr_html_(self) -> str:
        return self._table(SHOWN)._repr_html_()

    @property
    def nearest_misses(self) -> tuple[Candidate, ...]:
        """The first few of `too_large` that differ in their sizes."""
        misses: dict[tuple[int, int | None], Candidate] = {}
        for candidate in self.too_large:  # The plainest stands for those that miss by as much.
            misses.setdefault((candidate.weight_bytes, candidate.kv_tokens), candidate)
        return tuple(misses.values())[:_NEAREST_MISSES]

    def _table(self, limit: int | None) -> Table:
        return Table.of(map(_row, self.layouts or self.nearest_misses), self._headline(), limit)

    def _headline(self) -> str:
        size = f"{format_bytes(self.weight_bytes)} of weights"
        if self.parameters is not None:
            size = f"{self.parameters / 1e9:,.{1 if self.parameters >= 1e9 else 3}f} B parameters, {size}"
        return "\n".join([f"{self.name} ({size}) on {self._devices()}", self._verdict(), *self._remarks()])

    def _devices(self) -> str:
        return f"{plural(self.devices, 'device')} of {format_bytes(self.memory_bytes)}"

    def _verdict(self) -> str:
        if self.refusals:
            return f"No layout is possible in {self.framework}."
        count = len(self.layouts)
        subject = {0: "No layout has", 1: "1 layout has"}.get(count, f"{count:,} layouts have")
        budget = f"{format_bytes(self.usable_bytes)} of each device for weights and cache"
        return f"{subject} room for a request of {plural(self.tokens, 'token')} in {self.framework}, with {budget}."

    def _remarks(self) -> Iterator[str]:
        if self.devices_needed:
            yield f"It fits on {self.devices_needed:,} such devices."
        yield from (f"Impossible: {cause}." for cause in self.refusals[:_NEAREST_MISSES])
        yield from (f"Note: {note}." for note in self.notes)
        if self.too_large and not self.layouts:
            yield "The nearest misses:"


def _row(candidate: Candidate) -> Record:
    def count(tokens: int | None) -> str | None:
        return None if tokens is None else f"{tokens:,}"

    return {
        **candidate.sizes,
        "weights/rank": format_bytes(candidate.weight_bytes),
        "KV tokens/dp rank": count(candidate.kv_tokens),
        "KV tokens in all": count(candidate.total_kv_tokens),
        "connectors": _connectors(candidate),
    }


def _connectors(candidate: Candidate) -> str:
    def label(name: str) -> str:
        if name not in candidate.decode:
            return f"{name} (prefill)"
        return name if name in candidate.prefill else f"{name} (decode)"

    return ", ".join(map(label, dict.fromkeys(candidate.prefill + candidate.decode))) or "none"


def _positive(name: str, value: Any, most: float) -> float:
    is_a_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_a_number or not 0 < value <= most:
        raise PlanError(f"{name}={brief(value)} is out of range", f"use more than 0, up to {most:,}", field=name)
    return float(value)


def _plainest_first(candidate: Candidate) -> tuple[int, ...]:
    """The least context and pipeline parallelism, then expert parallelism before none, then the least tp."""
    layout = candidate.layout
    return layout.pcp, layout.pp, layout.dcp, candidate.ep == 1, layout.tp


def _notes(checkpoint: Checkpoint, weights: Sized) -> Iterator[str]:
    if checkpoint.guess:
        yield checkpoint.guess
    if checkpoint.precision:
        yield f"the weights are counted as {checkpoint.precision} checkpoints usually are"
    if weights.sketch:
        yield "the weights of this family are not counted: the checkpoint's size is dealt out as in a usual decoder"
    elif weights.scale != 1:
        yield f"the checkpoint is {weights.scale:.2f} times the size that its config gives, so all weights are scaled"
    if weights.model.unmodelled:
        yield f"it has {weights.model.unmodelled}, which eeplan does not model, so only its weights are placed"


def _devices_needed(search: LayoutSearch, devices: int) -> int | None:
    for more in _LARGER:
        if more > devices and more * search.usable_bytes > search.weights.nbytes:
            outcomes = search.outcomes(more)
            if any(isinstance(outcome, Candidate) and search.fits(outcome) for outcome in outcomes):
                return more
    return None


def plan_fit(
    checkpoint: Checkpoint,
    *,
    devices: int,
    memory_gib: float,
    framework: Convention = "vllm",
    tokens: int = 4096,
    dtype: str | None = None,
    utilization: float = 0.9,
    draft: bool = False,
    redundant: int = 0,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    ep: int | None = None,
    pcp: int | None = None,
    dcp: int | None = None,
) -> Fit:
    """The layouts of one instance on exactly `devices`. A parallel size that is given is not varied.

    Weights and cache may use the share `utilization` of a device. The cache is of `dtype`, and is counted in requests
    of `tokens`. `draft` adds the model's draft layers, and `redundant` that many copies of experts to each layer.
    If the weights cannot be counted, the `PlanError` has the field "checkpoint_gib": set `checkpoint.nbytes`.
    """
    devices = whole("devices", devices, 1, MAX_RANKS)
    memory_bytes = math.floor(_positive("memory_gib", memory_gib, MAX_GIB) * GIB)
    sizes = {"tp": tp, "pp": pp, "dp": dp, "ep": ep, "pcp": pcp, "dcp": dcp}
    weights = sized(instance("checkpoint", checkpoint, Checkpoint))
    if dtype is None and is_float32(checkpoint.config):
        dtype = "bfloat16"  # A server halves its cache along with its weights.
    model = checkpoint.model(dtype)
    if whole("redundant", redundant, 0, 2**20) and not model.experts:
        raise PlanError(f"{checkpoint.name} has no experts to copy", "use redundant=0", field="redundant")
    search = LayoutSearch(
        weights=weights,
        model=model,
        framework=one_of("framework", framework, CONVENTIONS),
        usable_bytes=math.floor(memory_bytes * _positive("utilization", utilization, 1)),
        tokens=whole("tokens", tokens, 1, 2**32),
        draft=instance("draft", draft, bool),
        redundant=int(redundant),
        pinned={name: whole(name, size, 1, MAX_RANKS) for name, size in sizes.items() if size is not None},
    )
    outcomes = list(search.outcomes(devices))
    if not outcomes:
        pins = ", ".join(f"{name}={size}" for name, size in search.pinned.items())
        raise PlanError(
            f"no layout of {checkpoint.name} on {plural(devices, 'device')} has {pins} in {framework}",
            "make tp * pp * dp * pcp the number of devices, dcp a divisor of tp, and ep 1 or, with experts, "
            "tp * dp * pcp",
            field=next(iter(search.pinned)),
        )
    candidates = sorted((outcome for outcome in outcomes if isinstance(outcome, Candidate)), key=_plainest_first)
    layouts = tuple(filter(search.fits, candidates))
    too_large = [candidate for candidate in candidates if not search.fits(candidate)]
    causes = dict.fromkeys(outcome.cause for outcome in outcomes if isinstance(outcome, PlanError))
    return Fit(
        name=checkpoint.name,
        framework=framework,
        parameters=checkpoint.parameters,
        weight_bytes=weights.nbytes,
        devices=devices,
        memory_bytes=memory_bytes,
        usable_bytes=search.usable_bytes,
        tokens=search.tokens,
        layouts=layouts,
        too_large=tuple(sorted(too_large, key=lambda each: (-(each.kv_tokens or 0), each.weight_bytes))),
        devices_needed=None if layouts else _devices_needed(search, devices),
        refusals=() if candidates else tuple(causes),
        notes=tuple(_notes(checkpoint, weights)),
    )
