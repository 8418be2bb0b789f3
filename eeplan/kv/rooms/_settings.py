"""The settings of an SGLang server that the back end cannot carry. It asks at start-up, and `eeplan check` before."""

from collections.abc import Callable, Mapping
from typing import Any

ENGINES = ("mooncake", "mooncake_tcp", "nixl")

# By flag or variable, whether a value is refused.
REFUSES: Mapping[str, Callable[[Any], object]] = {
    "--disaggregation-transfer-backend": lambda engine: engine not in ENGINES,
    "--disaggregation-ib-device": bool,
    "--disaggregation-enable-kv-checksum": bool,
    "--disaggregation-decode-allocation-policy": lambda policy: policy != "early",
    "--disaggregation-decode-host-receive-threshold": lambda share: share < 1,
    "--enable-pd-role-switch": bool,
    "--dcp-size": lambda size: size > 1,
    "--attn-cp-size": lambda size: size > 1,
    "--enable-kv-cache-sharding": bool,
    "--enable-hisparse": bool,
    "--enable-unified-memory": bool,
    "SGLANG_DISAGG_STAGING_BUFFER": bool,
    "SGLANG_RUST_SERVER": bool,
}
