"""The part `elastic`: `eeplan.elastic`'s machines in the place of vLLM's `ElasticEPScalingState`.

Each data-parallel rank is a server of its own: a front end, an engine core and its workers. vLLM still builds the
groups and moves the weights. The machines say when, and what follows a failure.

    _front_end, _http   any rank's front end passes a request to the scaler, and turns requests away as its rank drains
    _scaler             in rank 0's front end: the coordinator. It holds each resize until the leavers have drained
    _core               each engine core is a member, which votes in the steps where vLLM syncs its ranks
    _attempt, _joiner   the tasks of one resize, on a rank that serves and on one that is starting
    _worker             preparation in a worker's thread, which can be abandoned

They meet in two stores (`_stores`). The one that vLLM makes at start holds the ledger, and the scaler's requests
and answers. Each attempt has a new one, where vLLM's new groups meet.
"""
