"""The `step` part of the plugin: our DP sync in the place of SGLang's."""

from types import ModuleType

from eeexec.frameworks._plugin import Patch, replace_everywhere


def _replace_dp_sync(attn: ModuleType) -> None:
    from eeexec.frameworks.sglang import _dp_attn, _dp_host

    _dp_host.check_replaceable(attn, _dp_attn.prepare_mlp_sync_batch_raw)
    replace_everywhere(attn, "prepare_mlp_sync_batch_raw", _dp_attn.prepare_mlp_sync_batch_raw)
    attn.SchedulerDPAttnAdapter.maybe_convert_decode_to_extend = _dp_attn.maybe_convert_decode_to_extend


PATCHES: tuple[Patch, ...] = (
    Patch(
        "sglang.srt.managers.scheduler_components.dp_attn",
        "prepare_mlp_sync_batch_raw and SchedulerDPAttnAdapter.maybe_convert_decode_to_extend",
        _replace_dp_sync,
    ),
)
