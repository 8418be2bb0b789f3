"""The parts that the variable `EEPLAN` can switch on in each framework."""

PARTS = {
    "vllm": ("kv", "experts", "elastic"),
    "vllm-ascend": ("kv", "experts", "step", "sleep"),
    "sglang": ("kv", "experts", "step"),
}


def named(text: str) -> list[str]:
    """The names in the variable's value."""
    return text.lower().replace(",", " ").split()
