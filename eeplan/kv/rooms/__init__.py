"""A request's way from prefill to decode when both servers get it at once, and meet in a numbered room, as in SGLang.

    decode  -> Open   I have pages for these tokens of this prompt
    prefill -> Chunk  these tokens are computed, in these pages
    prefill -> Aux    the first token and its logprobs
    either  -> Abort  the request has failed

With an Open and a Chunk, both sides plan the same transfer alone, and hand it to the exchange under the same name.
Windows and recurrent states have tables of their own, which are known only when the whole prompt is computed. They
come with the last chunk, and move in a second transfer.

Each rank has one immutable room for each request. A room's methods are its events; they return the next room and
the effects to apply. Everything here is private, and may change from release to release.
"""
