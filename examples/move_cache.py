"""Prefill on one layout, move the cache between processes to another, and decode from it.

    python -m examples.move_cache

`transformers` does the arithmetic in this process. Each rank is a process that holds only its shard, in
shuffled pages, and decoding starts from an empty cache that is filled from the decode ranks' pages alone.
"""

import copy
import json

import torch

from eeexec import local
from eeexec.kv import Cache, Receiver, Sender
from eeplan import Layout, Model, kv

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The lighthouse keeper's cat is called Biscuit and the dog is called Admiral. What is the cat called, and why?"
PREFILL = Layout(tp=3, block_size=16)
DECODE = Layout(pp=2, pcp=2, block_size=6, interleave=4, layer_split=(19, 11))
BLOCKS = 32
TIMEOUT = 240  # Seven processes start slowly on a busy machine.


def cells(model, past):
    """Views of a `transformers` cache: for each (group, layer), a [position, head, ...] tensor for each part."""
    found = {}
    for group in model.groups:
        for number in group.layers:
            layer = past.layers[number]
            if group.kind != "state":
                found[group.name, number] = [tensor[0].transpose(0, 1) for tensor in (layer.keys, layer.values)]
                continue
            conv = layer.conv_states[0][..., 1:]  # The oldest input is never read.
            state = layer.recurrent_states[0]
            values = state.shape[1] * state.shape[3]
            keys = (conv.shape[1] - values) // 2
            query, key, value = (part.unflatten(1, (group.heads, -1)) for part in conv.split([keys, keys, values], 1))
            found[group.name, number] = [value, state] if group.name == "state" else [query, key]
    return found


def pairs(cache, table, whole, tokens):
    """Where a rank's shard lies on both sides: (its pages, their slots, its heads of `whole`, their rows)."""
    for (name, layer), pages in cache.tensors.items():
        _, heads, share = cache.layout.shards(cache.model)[name][cache.rank]
        end = 1 if cache.model.group(name).kind == "state" else tokens
        first = end - len(whole[name, layer][0])  # A sliding window has dropped its oldest tokens.
        mine = [token for token in range(first, end) if token // share.interleave % share.ways == share.turn]
        places = [divmod(share.before(token), share.block_size) for token in mine]
        slots = [table[block] * share.block_size + offset for block, offset in places]
        for page, part in zip(pages, whole[name, layer], strict=True):
            view = page.view(-1, len(heads), *part.shape[2:])
            yield view, slots, part[:, heads.start : heads.stop], [token - first for token in mine]


def rank_main(me, transfer, shards):
    """One rank: prefill's come first and get their pages; decode's start empty and return theirs."""
    routes = transfer.routes
    store = me.store()
    if me.rank < routes.prefill.ranks:
        tensors = {key: [torch.from_numpy(page) for page in pages] for key, pages in shards[me.rank].items()}
        with Sender(Cache(routes.model, routes.prefill, me.rank, tensors), timeout=TIMEOUT) as sender:
            store.set(f"sender {me.rank}", json.dumps(sender.address))
            sender.send("request", transfer).wait()
        return None
    cache = Cache.zeros(routes.model, routes.decode, me.rank - routes.prefill.ranks, BLOCKS)
    senders = [json.loads(store.get(f"sender {rank}")) for rank in range(routes.prefill.ranks)]
    with Receiver(cache, timeout=TIMEOUT) as receiver:
        receiver.receive("request", transfer, senders).wait()
    return arrays(cache)


def arrays(cache):
    return {key: [page.numpy() for page in pages] for key, pages in cache.tensors.items()}


def move(routes, past, tokens, *, damaged=False):
    """A copy of `past` that has been through the transfer. `damaged` plans it with decode's table off by one."""
    model = routes.model
    src_table, dst_table = (torch.randperm(BLOCKS).tolist() for _ in range(2))
    transfer = routes.bind(range(tokens), src_table, dst_table[1:] if damaged else dst_table)
    shards = []
    for rank in range(routes.prefill.ranks):
        cache = Cache.zeros(model, routes.prefill, rank, BLOCKS)
        for pages, slots, part, rows in pairs(cache, src_table, cells(model, past), tokens):
            pages[slots] = part[rows]
        shards.append(arrays(cache))
    results = local.run(rank_main, routes.prefill.ranks + routes.decode.ranks, transfer, shards, timeout=TIMEOUT)
    moved = copy.deepcopy(past)
    for parts in cells(model, moved).values():
        for part in parts:
            part.zero_()
    for rank, result in enumerate(results[routes.prefill.ranks :]):
        cache = Cache(model, routes.decode, rank, {key: map(torch.from_numpy, pages) for key, pages in result.items()})
        for pages, slots, part, rows in pairs(cache, dst_table, cells(model, moved), tokens):
            part[rows] = pages[slots]
    return moved


@torch.no_grad()
def compare(network, prompt, prefill, decode, new_tokens=24):
    """Greedy tokens from `transformers` alone, from the moved cache, and from a damaged one."""
    routes = kv.plan_routes(Model.from_hf_config(network.config.to_dict(), dtype="float32"), prefill, decode)
    past = network(prompt[:, :-1], use_cache=True).cache
    tokens = prompt.shape[1] - 1
    caches = {"alone": None, "moved": move(routes, past, tokens), "damaged": move(routes, past, tokens, damaged=True)}
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": new_tokens, "do_sample": False}
    return {
        name: network.generate(prompt, cache=cache, **options)[0, prompt.shape[1] :].tolist()
        for name, cache in caches.items()
    }


def main():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    network = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": PROMPT}], add_generation_prompt=True)
    print(f"{PREFILL} -> {DECODE}")
    outputs = compare(network, torch.tensor([chat["input_ids"]]), PREFILL, DECODE)
    for name, tokens in outputs.items():
        print(f"{name:>8}: {tokenizer.decode(tokens)!r}")
    return 0 if outputs["alone"] == outputs["moved"] != outputs["damaged"] else 1


if __name__ == "__main__":
    raise SystemExit(main())
