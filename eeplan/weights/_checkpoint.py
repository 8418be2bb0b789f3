"""A model as it is published: its whole config, and how sure we are that it is the right one."""

import json
from collections.abc import Mapping
from typing import Any

import attrs

from eeplan._values import brief, instance, one_of, within
from eeplan.errors import PlanError
from eeplan.model import Model
from eeplan.weights import _names, _network, _quantization
from eeplan.weights._formats import PRECISIONS
from eeplan.weights._keys import UnknownSize
from eeplan.weights._known import KNOWN, SHAPES


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)


@attrs.frozen(kw_only=True)
class Checkpoint:
    """Make one with `from_hf_config`, `preset` or `named`, or find one with `eeexec.find_checkpoint`.

    `nbytes` is the size of its weight files, or 0 if that is not known, and `precision` overrides the config's own:
    set them with `attrs.evolve`. `guess` is a sentence for the user if something was taken from the name alone, and
    else empty. A preset's config has only the keys that sizes depend on.
    """

    name: str
    _config: str = attrs.field(repr=False)  # JSON, so that it hashes
    nbytes: int = attrs.field(default=0, validator=within())
    precision: str = ""
    guess: str = ""
    is_preset: bool = False

    def __attrs_post_init__(self) -> None:
        instance("name", self.name, str)
        if self.precision:
            one_of("precision", self.precision, PRECISIONS)

    @classmethod
    def from_hf_config(cls, config: Mapping[str, Any], *, name: str = "", nbytes: int = 0) -> "Checkpoint":
        """Take a parsed `config.json`. If only a well-known `name` says that it is quantised, the name is believed."""
        if not isinstance(config, Mapping):
            raise PlanError(
                f"config={brief(config)} is not a parsed config.json",
                "pass json.load(file) or config.to_dict(), or give the path to eeexec.find_checkpoint",
                field="config",
            )
        try:
            text = json.dumps(dict(config), default=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise PlanError(f"config is not JSON ({error})", "pass a parsed config.json", field="config") from None
        checkpoint = cls(name=name or str(config.get("model_type") or "model"), config=text, nbytes=nbytes)
        precision = _names.precision(name) if _names.known(checkpoint.name) else ""
        is_named_as_quantised = precision and PRECISIONS[precision].experts
        if is_named_as_quantised and not nbytes and _quantization.settings(config) is None:
            guess = f"{name} is taken from its name to be {precision}, although its config does not say so"
            return attrs.evolve(checkpoint, precision=precision, guess=guess)
        return checkpoint

    @classmethod
    def preset(cls, name: str) -> "Checkpoint":
        """A well-known checkpoint, by one of the names in `Checkpoint.presets()`."""
        config = KNOWN[one_of("model", instance("name", name, str).lower(), KNOWN)]
        return cls(name=name.lower(), config=json.dumps(config), is_preset=True)

    @staticmethod
    def presets() -> tuple[str, ...]:
        """They include `Model.presets()`."""
        return tuple(KNOWN)

    @classmethod
    def named(cls, name: str) -> "Checkpoint | None":
        """A guess from a name on the hub or a folder's path. None unless every word of the name is understood."""
        known = _names.known(instance("name", name, str))
        if known is None:
            return None
        precision = _names.precision(name)
        guess = f"{name} is taken from its name to have the shape of {SHAPES[known]}"
        if precision:
            guess += f", in {precision}"
        # What is published in fp8 or mxfp4 is described better by its config than by the word.
        published = (_quantization.settings(KNOWN[known]) or {}).get("quant_method")
        if precision == published and "expert_dtype" not in KNOWN[known]:
            precision = ""
        return attrs.evolve(cls.preset(known), name=SHAPES[known], precision=precision, guess=guess)

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the parsed `config.json`."""
        config: dict[str, Any] = json.loads(self._config)
        return config

    @property
    def parameters(self) -> int | None:
        """As transformers counts them, so without draft layers. None if eeplan cannot count this family."""
        try:
            return _network.count(self.config).parameters
        except UnknownSize:
            return None

    def model(self, dtype: str | None = None, *, indexer_dtype: str | None = None) -> Model:
        """Its layers, caches and experts. The options are `Model.from_hf_config`'s."""
        model = Model.from_hf_config(self.config, dtype=dtype, indexer_dtype=indexer_dtype)
        return attrs.evolve(model, name=self.name) if self.is_preset else model
