"""Models and their caches, described by hand, by a preset or by a Hugging Face config."""

from eeplan.model._model import CacheGroup, Model, Part

__all__ = ["CacheGroup", "Model", "Part"]
