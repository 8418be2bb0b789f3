"""A tiny model of each family decodes alike from a cache that moved, and otherwise from a damaged one."""

import copy
import functools

import pytest
import torch

from eeexec.kv import Cache
from eeplan import Layout, Model, kv
from tests.models import oracle, tiny

BLOCKS = 80
NEW_TOKENS = 5  # Enough to complete a pool of 4, whichever token of it the prompt ends in.
PREFILL = Layout(tp=2, pp=2, block_size=16)
DECODE = Layout(tp=4, pcp=2, block_size=4)
OTHERS = [family for family in tiny.FAMILIES if family != "deepseek_v4"]

network_of = functools.lru_cache(1)(tiny.network)


def slots(model, layout, rank, name, table, positions):
    """position -> slot, for those of `positions` that `rank` holds."""
    group = model.group(name)
    turn, ways, stripe, size = layout.shards(model)[name][rank].share
    found = {}
    for position in positions:
        if position // stripe % ways == turn:
            entry, offset = divmod(position // (stripe * ways) * stripe + position % stripe, size)
            if group.kind == "ring":
                entry %= -(-group.window // size)
            found[position] = table[entry] * size + offset
    return found


def pairs(cache, table, past, tokens):
    """(pages, their slots, the same cells in `past`, their rows) for all that `cache`'s rank holds."""
    model = cache.model
    shards = cache.layout.shards(model)
    for (name, layer), views in oracle.views(model, past, tokens).items():
        if (name, layer) not in cache.tensors:
            continue
        group, heads = model.group(name), shards[name][cache.rank].heads
        end = 1 if group.kind == "state" else tokens // group.tokens_per_cell
        for part, whole, first in views:
            mine = slots(model, cache.layout, cache.rank, name, table, range(max(first, 0), end))
            pages = cache.tensors[name, layer][part].view(-1, len(heads), *whole.shape[2:])
            yield pages, list(mine.values()), whole[:, heads.start : heads.stop], [at - first for at in mine]


def move(model, past, tokens, layouts=(PREFILL, DECODE), *, lost=()):
    """A copy of `past` that holds only what two chunks brought to decode. The groups in `lost` never arrive."""
    routes = kv.plan_routes(model, *layouts)
    tables = [torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(side)).tolist() for side in range(2)]
    sources, targets = ([Cache.zeros(model, side, rank, BLOCKS) for rank in range(side.ranks)] for side in layouts)
    for cache in sources:
        for pages, at, whole, rows in pairs(cache, tables[0], past, tokens):
            pages[at] = whole[rows]
    for chunk in (range(tokens * 2 // 3), range(tokens * 2 // 3, tokens)):
        transfer = routes.bind(chunk, *tables, request=range(tokens))
        for leg in (leg for target in targets for leg in transfer.receives(target.rank) if leg.group not in lost):
            buffer = torch.empty(leg.total_bytes, dtype=torch.uint8)
            sources[leg.src].pack(leg, buffer)
            targets[leg.dst].unpack(leg, buffer)
    moved = copy.deepcopy(past)
    for tensor in oracle.tensors(moved):
        tensor.zero_()
    for cache in targets:
        for pages, at, whole, rows in pairs(cache, tables[1], moved, tokens):
            whole[rows] = pages[at]
    return moved


def scores(network, ids, past=None):
    output = network(input_ids=ids, cache=past, use_cache=True)
    if "logits" in output:
        return output.logits[0, -1], output.cache
    return network.get_input_embeddings().weight.flip(0) @ output.last_hidden_state[0, -1], output.cache


def decode(network, token, past):
    """The scores of each greedy step."""
    steps = []
    for _ in range(NEW_TOKENS):
        steps.append(scores(network, token.view(1, 1), past)[0])
        token = steps[-1].argmax()
    return torch.stack(steps)


def prefill(network, tokens):
    prompt = torch.randint(3, 128, (1, tokens + 1), generator=torch.Generator().manual_seed(tokens))
    _, past = scores(network, prompt[:, :-1])
    return Model.from_hf_config(network.config.to_dict(), dtype="float32"), past, prompt[0, -1]


@torch.no_grad()
def check_moves(network, tokens, layouts=(PREFILL, DECODE)):
    model, past, token = prefill(network, tokens)
    moved = move(model, past, tokens, layouts)
    assert torch.equal(decode(network, token, moved), decode(network, token, past))
    # An indexer's fault may change no choice for a while. It shows in the cells that decoding added.
    for tensor, right in zip(oracle.tensors(moved), oracle.tensors(past), strict=True):
        assert torch.equal(tensor, right)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_moved_cache_decodes_alike(family):
    check_moves(network_of(family), 31)


@pytest.mark.parametrize("tokens", [3, 8, 16, 17])
@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next_text"])
def test_on_and_off_the_boundaries_of_cells_windows_and_rings(family, tokens):
    check_moves(network_of(family), tokens)


@pytest.mark.opt_in
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_length_in_both_directions(family):
    for tokens in range(1, 35):
        check_moves(network_of(family), tokens, (PREFILL, DECODE) if tokens % 3 else (DECODE, PREFILL))


@pytest.mark.opt_in
@pytest.mark.parametrize("tokens", [127, 128, 129, 255, 256, 257])
def test_deepseek_v4_with_its_real_ratios_and_window(tokens):
    network = tiny.network("deepseek_v4", compress_rates=None, sliding_window=128)
    check_moves(network, tokens, (Layout(tp=2, pp=2, block_size=256), Layout(tp=4, dcp=2, block_size=128)))


def damage(network, tokens, lost):
    """The scores without and with the loss of those cache groups."""
    model, past, token = prefill(network, tokens)
    damaged = move(model, past, tokens, (Layout(), Layout()), lost=lost)
    return decode(network, token, past), decode(network, token, damaged)


@torch.no_grad()
@pytest.mark.parametrize("family", ["deepseek_v4", *(pytest.param(f, marks=pytest.mark.opt_in) for f in OTHERS)])
def test_a_damaged_transfer_decodes_otherwise(family):
    network = network_of(family)
    names = [group.name for group in Model.from_hf_config(network.config.to_dict()).groups]
    lengths = range(31, 10, -4)
    assert any(not torch.equal(*(it.argmax(1) for it in damage(network, tokens, names))) for tokens in lengths)
    for name in names:  # Each group matters, though a lost indexer need not change every prompt's choices.
        assert any(not torch.equal(*damage(network, tokens, [name])) for tokens in lengths), name
