"""Pushes a conversion to the Hugging Face hub: it converts to a local folder, adds a model card, and commits that."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from maxdeck.engine.checkpoints.export.model import as_json
from maxdeck.engine.convert.convert import Conversion
from maxdeck.engine.convert.destination import require_disk_space
from maxdeck.engine.convert.hub_repository import CARD_FILE, HubRepository
from maxdeck.engine.convert.model_card import model_card
from maxdeck.engine.convert.provenance import Provenance, provenance_of
from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.formats.huggingface import is_hub_id
from maxdeck.engine.formats.peft import ADAPTER_FILE
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.files import cache_folder, scratch_folder
from maxdeck.engine.storage.staging import abandon
from maxdeck.engine.train.signals import cleanup_on_signal

_PATH_KEY = re.compile(r"name_or_path$|_file$")
_LOCATION = re.compile(r"[/~]|\w+://")


@dataclass(frozen=True)
class Push:
    """Holds a push in progress. Write the conversion to `destination`, and then call `upload`."""

    conversion: Conversion
    repository: HubRepository
    provenance: Provenance
    folder: Path

    @property
    def destination(self) -> Path:
        """Returns the local folder, or for GGUF the file in it, that the conversion is written to."""
        if self.conversion.to != "gguf":
            return self.folder
        # The hub and llama.cpp read a file's quantization from its name.
        suffix = "-Q8_0" if self.conversion.is_quantized else ""
        stem = re.sub(r"(?i)[-_.]gguf$", "", self.repository.name.partition("/")[2])
        return self.folder / f"{stem.removesuffix(suffix)}{suffix}.gguf"

    def upload(self) -> str:
        """Commits the files with a model card, and returns the commit's id. After a failure the files are kept."""
        kept = cache_folder() / "uploads" / self.repository.name.replace("/", "--")
        _remove_local_paths(self.folder)
        try:
            state = self.repository.checked_state()  # It may have changed during a long conversion.
            if state is None:
                raise JobError(f"{self.repository.name} was deleted from the hub during the conversion.")
            card = model_card(self.repository.name, self.folder, self.conversion, self.provenance, state.metadata)
            (self.folder / CARD_FILE).write_text(card, encoding="utf-8")
            commit = self.repository.commit(self.folder, state)
        except (InputError, JobError) as error:
            abandon(kept)
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.folder, kept)
            raise JobError(
                f"{error} The source is unchanged, and the converted files are kept in {kept} until a push succeeds. "
                "Run the command again to retry."
            ) from None
        abandon(kept)
        return commit


@contextmanager
def pushing(conversion: Conversion, repository: HubRepository) -> Iterator[Push]:
    """Creates the repository, and yields a push whose local files are deleted at the end of the block."""
    fix = "A push is converted there first. Free space, or set XDG_CACHE_HOME to a folder on a larger disk."
    require_disk_space(cache_folder() / "scratch", conversion.bytes, fix)
    provenance = provenance_of(conversion)
    if conversion.to == "peft":
        base = json.loads(conversion.export.companions[ADAPTER_FILE])["base_model_name_or_path"]
        if not is_hub_id(base or ""):
            notice(
                "The adapter's base is not on the hub, so the pushed adapter does not name it. "
                "If the hub has the same weights, name them with adapter_base_path=OWNER/NAME."
            )
    with scratch_folder() as scratch, cleanup_on_signal(partial(abandon, Path(scratch))):
        repository.create()
        yield Push(conversion, repository, provenance, Path(scratch, "model"))


def _remove_local_paths(folder: Path) -> None:
    """Removes the paths that libraries record in configs, which say where on a disk the model once was."""
    for file in folder.rglob("*config.json"):
        settings = json.loads(file.read_bytes())
        if (cleaned := _without_paths(settings)) != settings:
            file.write_bytes(as_json(cleaned))


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    paths = {key for key, inner in value.items() if _PATH_KEY.search(key) and _LOCATION.match(str(inner))}
    return {key: _without_paths(inner) for key, inner in value.items() if key not in paths}
