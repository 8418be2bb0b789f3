from eeplan import CacheGroup, Model, Part, kv


def attention(heads, layers=2, **options):
    """A model with one cache group. One head stands for MLA."""
    group = CacheGroup("attention", range(layers + options.get("draft_layers", 0)), heads, [Part("k", 4), Part("v", 4)])
    return Model(layers, [group], **options)


MLA = attention(1)


def bind(model, prefill, decode, tokens, **options):
    """A checked transfer in which prefill's blocks are 100, 101, ... and decode's 200, 201, ..."""
    tokens = range(tokens) if isinstance(tokens, int) else tokens
    routes = kv.plan_routes(model, prefill, decode, draft=options.pop("draft", False))
    transfer = routes.bind(tokens, range(100, 10**6), range(200, 10**6), **options)
    kv.check(transfer)
    return transfer


def runs(leg):
    return list(zip(leg.src_slots.tolist(), leg.dst_slots.tolist(), leg.lengths.tolist(), strict=True))
