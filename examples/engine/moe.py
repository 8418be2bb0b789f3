"""The expert-parallel layer: each token visits the ranks that hold its experts, as the step plan says."""

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from eeexec.elastic import Experts
from eeexec.groups import Group
from eeexec.step import current_context
from eeplan import step


class MoE:
    def __init__(self, experts: Experts, group: Group, top_k: int, loads: np.ndarray) -> None:
        self.weights = experts.weights
        self.group = group
        self.top_k = top_k
        self.loads = loads
        placement = experts.placement
        self.width = placement.slots_per_rank
        # Sorted by expert, the slots of all ranks hold expert e's replicas from first[layer, e] on.
        self.slots = torch.tensor(placement.slots).flatten(1).argsort(stable=True)
        self.replicas = torch.tensor(placement.replicas)
        self.first = self.replicas.cumsum(1) - self.replicas

    def __call__(self, layer: int, x: torch.Tensor, router: torch.Tensor) -> torch.Tensor:
        context = current_context()
        logits, chosen = F.linear(x, router).float().topk(self.top_k)
        self.loads[layer] += np.bincount(chosen.flatten(), minlength=len(router))
        turn = torch.arange(len(x))[:, None] + self.group.rank
        slots = self.slots[layer, self.first[layer, chosen] + turn % self.replicas[layer, chosen]]
        rows = torch.cat([x.float(), logits.softmax(1), slots.float()], 1)  # All that an expert's rank needs.
        rows = F.pad(rows, (0, 0, 0, context.plan.padded_tokens - len(x)))
        rows[~context.mc2_mask, -self.top_k :] = -1  # Filler reaches no expert.
        exchange = self._all_to_all if context.plan.moe_comm is step.MoEComm.ALLTOALL else self._all_gather
        return exchange(layer, rows)[: len(x)].to(x.dtype)

    def _all_gather(self, layer: int, rows: torch.Tensor) -> torch.Tensor:
        everyone = rows.new_empty(self.group.size, *rows.shape)
        dist.all_gather(list(everyone), rows, self.group.process_group)
        out = self._run_experts(layer, everyone.flatten(0, 1))
        dist.all_reduce(out, group=self.group.process_group)
        return out.chunk(self.group.size)[self.group.rank]

    def _all_to_all(self, layer: int, rows: torch.Tensor) -> torch.Tensor:
        def swap(tensor: torch.Tensor, receive: list[int], send: list[int]) -> torch.Tensor:
            received = tensor.new_empty(sum(receive), *tensor.shape[1:])
            dist.all_to_all_single(received, tensor, receive, send, self.group.process_group)
            return received

        ranks = rows[:, -self.top_k :].long() // self.width
        wanted = (ranks == torch.arange(self.group.size)[:, None, None]).any(2)  # [rank, token]
        _, tokens = torch.where(wanted)
        one_each = [1] * self.group.size
        send = wanted.sum(1).tolist()
        receive = swap(wanted.sum(1), one_each, one_each).tolist()
        visitors = swap(rows[tokens], receive, send)
        out = swap(self._run_experts(layer, visitors), send, receive)
        return out.new_zeros(len(rows), out.shape[1]).index_add_(0, tokens, out)

    def _run_experts(self, layer: int, rows: torch.Tensor) -> torch.Tensor:
        """This rank's share of each row's result."""
        x, gates, slots = rows.tensor_split([-2 * self.top_k, -self.top_k], 1)
        slots = slots.long() - self.group.rank * self.width
        out = torch.zeros(x.shape)
        for slot in slots[(slots >= 0) & (slots < self.width)].unique().tolist():
            tokens, choice = torch.where(slots == slot)
            into, back = self.weights[layer][slot]
            gate, up = F.linear(x[tokens].to(into.dtype), into).chunk(2, 1)
            out.index_add_(0, tokens, F.linear(F.silu(gate) * up, back) * gates[tokens, choice, None])
        return out
