"""What a KV connector decides when decode pulls from prefill and a proxy carries the offer between them.

A prefill request ends in an `Offer`: its ranks hold the blocks under a lease. Decode judges the offer against its
own `Instance` and the request's `Prompt`, renews the lease while the request queues, fetches, and so ends the hold.
`Prefill` and `Decode` are the two schedulers' states; each gives its workers their `Orders` once a step.

The samples of a request with `n` above 1 reach a scheduler one by one, and none says how many there are. On prefill
only the last to finish makes an offer. On decode they all read that offer and keep it, and it is released after them.
"""
