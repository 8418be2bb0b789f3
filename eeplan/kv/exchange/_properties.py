"""What must hold in every run. Cells are worked out from the calls alone, never from a plan."""

from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._cluster import Cell, ExchangeCluster
from eeplan.kv.exchange._machine import Machine
from eeplan.kv.exchange._receiver import ReceiverState
from eeplan.kv.exchange._scenarios import PlannedCall, Scenario
from eeplan.kv.exchange._sender import SenderState
from eeplan.kv.exchange._stages import PackStage

Broken = tuple[str, str] | None


class ExchangeProperties:
    def __init__(self, scenario: Scenario) -> None:
        self.calls = (*scenario.senders, *scenario.receivers)
        self.senders = len(scenario.senders)

    def label(self, node: int) -> str:
        return f"P{node}" if node < self.senders else f"D{node - self.senders}"

    def cells(self, node: int, call: PlannedCall) -> set[Cell]:
        layers = [node] if node < self.senders else range(self.senders)
        return {(n, call.first_block + token) for n in layers if call.layer in (None, n) for token in call.chunk}

    def of_success(self, cluster: ExchangeCluster, node: int, call: PlannedCall) -> Broken:
        """Every cell has landed: on this receiver, or on all those that read this sender."""
        readers = [node] if node >= self.senders else [n for n in self._parties(call) if n >= self.senders]
        for reader in readers:
            for layer, block in sorted(self.cells(node, call)):
                if cluster.nodes[reader].cache.get((layer, block)) != (layer, block):
                    where = f"{self.label(reader)} lacks layer {layer}, block {block}"
                    return "lost cell", f"{call.name!r} succeeded on {self.label(node)}, but {where}"
        return None

    def of_failure(self, cluster: ExchangeCluster, node: int, call: PlannedCall, failure: p.Failure) -> Broken:
        """A use fails only through a fault of its own ranks, or of this or an earlier use of its name."""
        if call.in_vain:
            return None
        hit_uses = [first_block for name, first_block in cluster.hit_calls if name == call.name]
        if cluster.hit_nodes & self._parties(call) or any(first <= call.first_block for first in hit_uses):
            return None
        what = f"{self.label(node)} failed with: {failure.message}"
        if hit_uses:
            return "crossed uses", f"a later use of a name ended an earlier one: {what}"
        if cluster.hit_nodes:
            return "starved", f"a fault of another peer harmed a healthy one: {what}"
        return "false failure", f"nothing went wrong with its request, but {what}"

    def of_write(self, cluster: ExchangeCluster, node: int, cell: Cell) -> Broken:
        """A cell is written only while a request for it is in progress, or has it in quarantine."""
        for number, use in cluster.nodes[node].uses.items():
            if cell in use.quarantined or (not use.ended and cell in self.cells(node, self.calls[node][number])):
                return None
        _, block = cell
        return "late write", f"{self.label(node)}'s block {block} was written after its handle and quarantine ended"

    def at_the_end(self, cluster: ExchangeCluster, number: int, machine: Machine) -> Broken:
        """When nothing more will happen, a rank that is not frozen has ended everything and kept nothing."""
        label = self.label(number)
        node = cluster.nodes[number]
        for use, call in enumerate(self.calls[number]):
            if use not in node.uses or not node.uses[use].ended or node.uses[use].quarantined:
                return "hang", f"the handle or the quarantine of {call.name!r} never ends on {label}"
        assert isinstance(machine, SenderState | ReceiverState)
        # A receiver writes off a slot that a lost peer may still write to, but never more than half of them.
        written_off = [pack for pack in machine.packs.values() if pack.stage is PackStage.LOST]
        if len(machine.packs) > len(written_off) or 2 * len(written_off) > machine.settings.slots or node.retired:
            return "leak", f"{label} keeps staging for good"
        if isinstance(machine, SenderState) and machine.waiting and any(other.frozen for other in cluster.nodes):
            return None  # A frozen receiver's want waits until it thaws or dies. It holds no staging.
        jobs = machine.wants if isinstance(machine, SenderState) else machine.jobs
        if any((jobs, machine.requests, machine.connections, node.links)):
            return "leak", f"{label} keeps a job, a request or a link for good"
        return None

    def _parties(self, call: PlannedCall) -> set[int]:
        return {node for node, calls in enumerate(self.calls) if any(other.name == call.name for other in calls)}
