"""The Hugging Face cache and hub, through the hub's own client. It loads only when a name is looked for."""

import re
from collections.abc import Iterable
from pathlib import Path

from eeplan import PlanError

_PART = r"\w([\w.-]{0,94}\w)?"


def is_name(text: str) -> bool:
    """Whether the hub could have a model of that name. A JSON file that is missing is not looked for there."""
    return bool(re.fullmatch(f"({_PART}/)?{_PART}", text, re.ASCII)) and not re.search(r"--|\.\.|\.(json|git)$", text)


def cached(name: str, file: str, revision: str | None) -> Path | None:
    import huggingface_hub

    try:
        path = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    except (OSError, ValueError) as error:
        cure = "repair it, or pass the model's config.json"
        raise PlanError(f"cannot read {name} in the Hugging Face cache ({error})", cure, field="config") from None
    return Path(path) if isinstance(path, str) else None


def _fetch(name: str, file: str, revision: str | None) -> Path | None:
    """None if there is no such file. A mirror may say so with a bare 404, which the client does not tell apart."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except errors.GatedRepoError:
        cause = "it is gated"
        cure = "accept its licence and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        cause = "the hub has no such model, or it is private"
        cure = "check the name, or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision}"
        cure = "check the revision"
    except Exception as error:  # The client lets through the errors of its HTTP library, which differs by version.
        reason = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(reason, errors.HfHubHTTPError) and reason.response.status_code == 404:
            return None
        cause = str(reason).strip().partition("\n")[0]
        cure = "check the network, HF_ENDPOINT and HF_HUB_OFFLINE"
    raise PlanError(f"cannot download {name}: {cause}", f"{cure}, or pass the model's config.json", field="model")


def download(name: str, file: str, revision: str | None, beside: Iterable[str]) -> Path:
    """Fetch `file` into the cache, after those `beside` it that the model has, so that it is never without them."""
    for other in beside:
        _fetch(name, other, revision)
    path = _fetch(name, file, revision)
    if path is None:
        raise PlanError(
            f"the hub has no {file} of {name}", "check the name, or pass the model's config.json", field="model"
        )
    return path
