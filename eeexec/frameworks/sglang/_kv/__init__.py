"""A KV transfer back end for SGLang's prefill and decode modes.

`eeplan.kv.rooms` decides, and the exchange of `eeexec.kv` moves the bytes. Ranks find each other through SGLang's own
bootstrap server (`_registry`), and talk about rooms over a connection for each pair (`_channel`). The scheduler's
thread and the channel's take turns under the channel's lock.
"""
