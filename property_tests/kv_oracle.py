"""The documented formulas, one cell at a time. A place is (group, layer, head, slot); its content, a token."""

import itertools


def _stage(model, layout, stage):
    split = layout.layer_split
    if split is None:
        split = [model.layers // layout.pp] * layout.pp
        for extra in range(model.layers % layout.pp):
            split[-1 - extra if layout.convention == "sglang" else -2 - extra] += 1
    drafts = model.draft_layers if stage == layout.pp - 1 else 0
    return range(sum(split[:stage]), sum(split[: stage + 1]) + drafts)


def held(model, layout, rank, tables, tokens):
    """place -> token, for all that `rank` holds of `tokens`. A state is token -1; a cell is its last token."""
    (stage, pcp_rank), tp_rank = divmod(rank // layout.tp, layout.pcp), rank % layout.tp
    cp, cp_rank = {
        "vllm-ascend": (layout.pcp * layout.dcp, pcp_rank * layout.dcp + tp_rank % layout.dcp),
        "vllm": (layout.dcp, (tp_rank * layout.pcp + pcp_rank) % layout.dcp),
        "sglang": (layout.dcp, tp_rank % layout.dcp),
    }[layout.convention]
    places = {}
    for group in model.groups:
        tp, index, table = layout.tp, tp_rank, tables[group.name]
        block = layout.block_size if isinstance(layout.block_size, int) else dict(layout.block_size)[group.name]
        if group.kind == "state":
            slots = {table[0]: -1}
        elif group.kind == "ring":
            ring = [table[n] * block + offset for n in range(-(-group.window // block)) for offset in range(block)]
            slots = {ring[t % len(ring)]: t for t in range(tokens.stop)}
        else:
            ratio = group.tokens_per_cell
            stripe, block, slots = -(-(layout.interleave or block) // ratio), -(-block // ratio), {}
            for t in tokens:
                cell = t // ratio
                if t % ratio == ratio - 1 and cell // stripe % cp == cp_rank:
                    p = cell // (stripe * cp) * stripe + cell % stripe
                    slots[table[p // block] * block + p % block] = t
            if layout.convention == "sglang":
                tp, index = tp // cp, index // cp
        each = group.heads // tp
        heads = range(index * each, (index + 1) * each) if each else [index // (tp // group.heads)]
        for layer, head, slot in itertools.product(group.layers, heads, slots):
            if layer in _stage(model, layout, stage):
                places[group.name, layer, head, slot] = slots[slot]
    return places


def wanted(case, rank):
    model, last = case.routes.model, case.request.stop - 1

    def moves(group, token):
        if group.kind == "state":
            return last in case.tokens
        if group.kind == "ring":
            return last in case.tokens and last - token < group.window
        if group.kind == "chunked":
            return token // group.window == last // group.window
        return group.kind == "full" or last - token < group.window

    return {
        place: token
        for place, token in held(model, case.routes.decode, rank, case.dst_blocks, case.tokens).items()
        if moves(model.group(place[0]), token) and (place[1] < model.layers or case.routes.draft)
    }


def cells_of(leg):
    """(source place, destination place) for each cell of a leg."""
    runs = zip(leg.src_slots.tolist(), leg.dst_slots.tolist(), leg.lengths.tolist(), strict=True)
    return [
        ((leg.group, layer, head, src + n), (leg.group, layer, head, dst + n))
        for (src, dst, length), layer, head in itertools.product(runs, leg.layers, leg.heads)
        for n in range(length)
    ]
