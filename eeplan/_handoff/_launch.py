"""What a launch's settings alone decide about the connector. It asks at start-up, and `eeplan check` before."""

from eeplan.errors import PlanError

NAME = "EeplanConnector"
NIXL_NAMES = ("NixlConnector", "NixlPullConnector")


def is_replaced(connector: str | None, module: str | None) -> bool:
    """Whether the part `kv` puts our connector in this one's place. One with a module path stays as it is."""
    return connector in (NAME, *NIXL_NAMES) and module is None


def check_buffer_device(buffer_device: str | None, device: str) -> None:
    if buffer_device == "cpu" and device != "cpu":
        raise PlanError(
            'kv_buffer_device="cpu" asks for a copy in host memory, but eeplan moves the cache from the '
            f"{device} device itself",
            "remove it",
            field="kv_buffer_device",
        )
