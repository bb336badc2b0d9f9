"""Files from the Hugging Face hub. Only data is fetched: never code, never pickles."""

import re
from collections.abc import Sequence
from pathlib import Path

from maxdeck.engine.errors import InputError, first_line


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def download(repository: str, patterns: Sequence[str], token: str = "") -> Path:
    """The cached folder of a repository, holding at least its top-level files that match."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def fetch() -> str:
        return snapshot_download(repository, allow_patterns=list(patterns), token=token or None)

    try:
        if any(pattern.endswith(".safetensors") for pattern in patterns):
            return Path(fetch())
        with disable_progress_bars():  # A bar for each small file is noise.
            return Path(fetch())
    except errors.GatedRepoError as error:
        raise InputError(f"{repository} is gated. Accept its licence on the hub, and set HF_TOKEN.") from error
    except Exception as error:  # The hub client raises its HTTP library's errors as well as its own.
        raise InputError(
            f"{repository} is not a local path, and the Hugging Face hub did not supply it ({first_line(error, 160)}). "
            "Check the name and the network; a private model needs HF_TOKEN."
        ) from error
