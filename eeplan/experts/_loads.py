"""Loads as users give them, and the window of samples that the planners balance."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eeplan._values import Ints, brief
from eeplan.errors import PlanError
from eeplan.experts._slots import EMPTY, Floats, tally

QUIET = 0.1  # Samples count alike, but one with less than this share of the usual traffic counts in proportion.
HALVINGS = 4  # A longer window is pooled into 2**HALVINGS samples.
TELLING = 16  # Samples are told apart by this many experts: those whose load varies the most.


def read_array(name: str, value: Any, kinds: str, ranks: tuple[int, ...], wanted: str) -> NDArray[Any]:
    """`value` as an array that is not empty, of one of the dtype `kinds`, with one of `ranks` axes."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PlanError(f"{name}={brief(value)} is not an array", wanted, field=name) from error
    if array.ndim not in ranks or not array.size or array.dtype.kind not in kinds:
        raise PlanError(f"{name}={brief(value)} has shape {array.shape} of {array.dtype}", wanted, field=name)
    return array


def read_loads(value: ArrayLike) -> Floats:
    """Checked loads, as [sample, layer, expert]. `loads[layer, expert]` is one sample."""
    wanted = "pass numbers shaped [layer, expert] or [sample, layer, expert]"
    loads = read_array("loads", value, "iuf", (2, 3), wanted).astype(np.float64, order="C", copy=False)
    if not (loads.min() >= 0 and loads.max() < np.inf):
        where = np.argwhere(~(np.isfinite(loads) & (loads >= 0)))[0].tolist()
        raise PlanError(f"loads{where}={loads[*where]}", "use a finite load, 0 or more", field="loads")
    return loads.reshape(-1, *loads.shape[-2:])


def sum_by_expert(by_slot: Floats, slots: Ints) -> Floats:
    """[sample, layer, expert], from the load of each of a layer's `slots`. An empty slot's load is dropped."""
    loads = np.zeros((*by_slot.shape[:2], slots.max() + 1))
    for layer, row in enumerate(slots.reshape(len(slots), -1)):
        order = np.argsort(row, kind="stable")[np.count_nonzero(row == EMPTY) :]
        present, starts = np.unique(row[order], return_index=True)
        loads[:, layer, present] = np.add.reduceat(by_slot[:, layer, order], starts, axis=1)
    return loads


def shares(loads: Floats) -> Floats:
    """The last axis scaled to sum to 1. No load at all counts as even."""
    top = loads.max(axis=-1, keepdims=True)
    scaled = np.divide(loads, top, out=np.ones_like(loads), where=top > 0)
    scaled /= scaled.sum(axis=-1, keepdims=True)
    return np.asarray(scaled)


class Window(NamedTuple):
    """Samples of each layer's load. An idle sample has no weight, and an idle layer has none at all."""

    shares: Floats  # [layer, sample, expert], summing to 1 over experts
    weights: Floats  # [layer, sample], summing to 1 over samples

    @classmethod
    def of(cls, loads: Floats) -> "Window":
        """From what `read_loads` returns."""
        busy = np.flatnonzero(loads.any(axis=(1, 2)))
        by_layer = loads.transpose(1, 0, 2).take(busy if busy.size else [0], axis=1)
        top = by_layer.max(axis=(1, 2), keepdims=True)
        by_layer /= np.where(top > 0, top, 1)
        traffic = by_layer.sum(axis=2)
        usual = traffic.sum(axis=1, keepdims=True) / np.maximum(np.count_nonzero(traffic, axis=1), 1)[:, None]
        weights = np.where(usual > 0, shares(np.minimum(traffic, QUIET * usual)), 0)
        return cls(shares(by_layer), weights)

    @property
    def idle(self) -> NDArray[np.bool_]:
        return np.asarray(~self.weights.any(axis=1))

    @property
    def varies(self) -> NDArray[np.bool_]:
        """Whether each layer's samples differ by more than rounding."""
        return np.asarray((np.abs(self.shares - self.mean[:, None]).max(axis=2) * self.weights).max(axis=1) > 1e-9)

    @property
    def mean(self) -> Floats:
        """[layer, expert]. It is even in an idle layer."""
        return shares((self.shares * self.weights[..., None]).sum(axis=1))

    def only(self, layers: Ints | slice) -> "Window":
        return Window(self.shares[layers], self.weights[layers])

    def balance(self, slots: Ints) -> Floats:
        """In each layer, the hottest rank's load over the mean, averaged over the samples. 1 in an idle layer."""
        layers, ranks, _ = slots.shape
        each = self.shares / tally(slots, self.shares.shape[2])[:, None]
        held = each[np.arange(layers)[:, None, None], :, slots]  # [layer, rank, slot, sample]
        held[slots == EMPTY] = 0
        by_sample = held.sum(axis=2).max(axis=1) * ranks
        return np.asarray(np.maximum((by_sample * self.weights).sum(axis=1), 1))

    def pooled(self) -> "Window":
        """A few samples, each the mean of some that are alike. Their noise cancels, and their pattern stays.

        Time is no guide to what is alike: prefill and decode steps may alternate. So every pool is halved, again and
        again, at the median of the expert that varies the most in it.
        """
        samples = self.weights.shape[1]
        if samples <= 2**HALVINGS:
            return self
        starts = _starts(samples, 2**HALVINGS)
        merged = []
        weights = []
        for load, weight in zip(self.shares, self.weights, strict=True):
            order = _alike_together(load, weight)
            merged.append(np.add.reduceat(load[order] * weight[order, None], starts))
            weights.append(np.add.reduceat(weight[order], starts))
        return Window(shares(np.array(merged)), np.array(weights))


def _starts(samples: int, pools: int) -> Ints:
    return np.arange(pools) * samples // pools


def _spread(load: Floats, weight: Floats) -> Floats:
    """Each expert's variance over the samples, times a constant."""
    weighted = load * weight[:, None]
    return np.asarray((weighted * load).sum(axis=0) * weight.sum() - weighted.sum(axis=0) ** 2)


def _alike_together(load: Floats, weight: Floats) -> Ints:
    """An order of one layer's samples in which each pool is a run."""
    telling = load[:, np.argsort(-_spread(load, weight), kind="stable")[:TELLING]]
    order = np.arange(len(load))
    for halving in range(HALVINGS):
        for pool in np.split(order, _starts(len(load), 2**halving)[1:]):
            expert = _spread(telling[pool], weight[pool]).argmax()
            pool[:] = pool[np.argsort(telling[pool, expert], kind="stable")]
    return order
