"""Checks that a model may be pushed to a repository on the Hugging Face hub, and commits it there. It needs no JAX."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from maxdeck.engine.convert.choices import HUB, HUB_TARGETS
from maxdeck.engine.errors import InputError, JobError, short_list
from maxdeck.engine.formats.huggingface import TOKENIZER_FILES, HuggingFaceModel
from maxdeck.engine.formats.models import StoredModel, base_of
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.formats.pipelines import PIPELINE_FILE
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.hub_requests import TIMEOUT_SECONDS, cause_of, status_of, waiting_out_limits

if TYPE_CHECKING:
    from huggingface_hub import HfApi

CARD_FILE = "README.md"
# Left beside a new model, any of these could be loaded in its place or together with it.
_MODEL_FILES = (
    *("*.safetensors", "*.gguf", "*.onnx", "*.h5", "*.msgpack", "*.pth", "*.pt", "*model*.bin", "*.index.json"),
    *("config.json", "adapter_config.json", "generation_config.json", "*processor_config.json", PIPELINE_FILE),
    *("*Modelfile", "spiece.model", "tekken.json", "vocab.txt", *TOKENIZER_FILES),
)
_TOKEN_FIX = "Set HF_TOKEN to a token with write access, or run `hf auth login`."


class RepositoryState(NamedTuple):
    """Holds a repository's newest commit, its files and its model card's metadata."""

    commit: str | None
    files: list[str]
    metadata: dict[str, Any]


@dataclass(frozen=True)
class HubRepository:
    """Refers to the repository that a conversion pushes to, with what the user allowed."""

    name: str  # OWNER/NAME
    is_public: bool
    force: bool
    token: str = field(repr=False)

    @property
    def visibility(self) -> str:
        """Returns "public" or "private"."""
        return "public" if self.is_public else "private"

    @property
    def url(self) -> str:
        """Returns the address of the repository's page."""
        return f"{self._api.endpoint}/{self.name}"

    @property
    def _api(self) -> "HfApi":
        from huggingface_hub import HfApi

        return HfApi(token=self.token)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        """Turns the client's errors into messages. The originals are dropped, since they may quote a credential."""
        try:
            yield
        except Exception as error:  # The client raises its HTTP library's errors as well as its own.
            status = status_of(error)
            cause = _cause(error).replace(self.token, "***")
            if status == 401:
                raise InputError(f"The Hugging Face hub does not accept the token (401). {_TOKEN_FIX}") from None
            if status in (402, 403, 404):
                raise InputError(
                    f"The Hugging Face hub refuses to write to {self.name} ({cause}). Check the owner's name, that the "
                    "token has write access to this repository, and the owner's storage quota."
                ) from None
            fix = "" if status else " Check the network."
            raise JobError(f"A request to the Hugging Face hub for {self.name} failed ({cause}).{fix}") from None

    def require_write_token(self) -> None:
        """Raises if the token is invalid or read-only. A fine-grained token's rights are tested by `create`."""
        with self._explaining_failures():
            account = waiting_out_limits(self._api.whoami)
        if ((account.get("auth") or {}).get("accessToken") or {}).get("role") == "read":
            raise InputError(f"The Hugging Face token of {account.get('name')} is read-only. {_TOKEN_FIX}")

    def checked_state(self) -> RepositoryState | None:
        """Returns the repository's state, or None if it does not exist. Raises if the flags do not allow a push."""
        from huggingface_hub.errors import RepositoryNotFoundError

        with self._explaining_failures():
            try:
                info = waiting_out_limits(lambda: self._api.model_info(self.name, timeout=TIMEOUT_SECONDS))
            except RepositoryNotFoundError:
                return None
        if not info.private and not self.is_public:
            raise InputError(
                f"{HUB}{self.name} exists and is public. Add --public to publish the model there, or name another "
                "repository."
            )
        if info.private and self.is_public:
            raise InputError(
                f"{HUB}{self.name} exists and is private, and maxdeck never changes that. Remove --public, or make "
                "the repository public in its settings on the hub."
            )
        files = [file.rfilename for file in info.siblings or ()]
        taken = [name for name in sorted(files) if name == CARD_FILE or _is_model_file(name)]
        if taken and not self.force:
            raise InputError(
                f"{HUB}{self.name} already has {short_list(taken, 4)}. Name another repository, or add --force to "
                "replace its model and its model card."
            )
        return RepositoryState(info.sha, files, info.card_data.to_dict() if info.card_data else {})

    def create(self) -> None:
        """Creates the repository unless it exists, and raises if the token may not write to it."""
        from huggingface_hub import CommitOperationAdd

        is_new = self.checked_state() is None
        with self._explaining_failures():
            if is_new:
                waiting_out_limits(lambda: self._api.create_repo(self.name, private=not self.is_public, exist_ok=True))
            # For a small file this uploads nothing. It only asks how to, which needs write access.
            self._api.preupload_lfs_files(self.name, [CommitOperationAdd(CARD_FILE, b"\n")])

    def commit(self, folder: Path, state: RepositoryState) -> str:
        """Replaces the model with a folder's files in one commit on top of `state`, and returns the commit's id."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        stale = _stale_files(state.files, files)
        with self._explaining_failures():
            operations: list[Any] = [CommitOperationAdd(name, path) for name, path in files.items()]
            operations += map(CommitOperationDelete, stale)
            # Unlike this, `upload_folder` may make several commits, between which the model would be a mixture.
            commit = waiting_out_limits(
                lambda: self._api.create_commit(
                    self.name, operations, commit_message="Upload the model with maxdeck", parent_commit=state.commit
                )
            ).oid
            info = waiting_out_limits(lambda: self._api.model_info(self.name, revision=commit, timeout=TIMEOUT_SECONDS))
        if stale:
            notice(f"These files of the earlier model were removed, and stay in its commits: {short_list(stale)}.")
        if skipped := sorted(files.keys() - {file.rfilename for file in info.siblings or ()}):
            raise JobError(f"The hub left {short_list(skipped)} out of {self.name}. Edit the repository's .gitignore.")
        return commit


def checked_repository(
    destination: str, sources: Iterable[StoredModel], to: str | None, token: str, *, is_public: bool, force: bool
) -> HubRepository:
    """Returns the repository that an hf:// DST names, after every check that changes nothing on the hub."""
    from huggingface_hub import constants, get_token
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    name = destination.removeprefix(HUB).removesuffix("/")
    if not re.fullmatch(r"[^/@]+/[^/@]+", name) or name.startswith(("datasets/", "spaces/")):
        raise InputError(f"{destination} is not a model repository. Write {HUB}OWNER/NAME, with no file or revision.")
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise InputError(f"{destination} is not a valid name. {error}") from None
    if to not in HUB_TARGETS:
        raise InputError(f"--to {to} cannot be pushed to the hub. Use --to {'|'.join(HUB_TARGETS)}, or name a folder.")
    if name.lower() in {repository.lower() for model in sources for repository in _repositories_of(model)}:
        raise InputError(f"{name} is a source of this conversion, and is never replaced. Name another repository.")
    if constants.HF_HUB_OFFLINE:
        raise InputError(f"Nothing can be pushed to {destination} in offline mode. Unset HF_HUB_OFFLINE.")
    if not (token := token.strip() or get_token() or ""):
        raise InputError(f"Pushing to {destination} needs a Hugging Face token. {_TOKEN_FIX}")
    if not re.fullmatch(r"[!-~]+", token):  # The HTTP library would quote it in its error.
        raise InputError(f"The Hugging Face token has spaces or other characters that no token has. {_TOKEN_FIX}")
    repository = HubRepository(name, is_public, force, token)
    repository.require_write_token()
    repository.checked_state()
    return repository


def _repositories_of(model: StoredModel | None) -> list[str]:
    """Returns the hub repositories that a model's weights are read from."""
    if isinstance(model, HuggingFaceModel):
        return [*([] if model.folder else [model.repository]), *_repositories_of(model.base)]
    return _repositories_of(base_of(model)) if isinstance(model, MaxdeckModel) else []


def _is_model_file(path: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in (path, PurePosixPath(path).name) for pattern in _MODEL_FILES)


def _stale_files(present: Iterable[str], written: Collection[str]) -> list[str]:
    """Returns the earlier model's files in the folders that the new one is loaded from, unless they are replaced."""
    folders = {PurePosixPath(name).parent for name in (*written, *TOKENIZER_FILES)}
    beside = (name for name in present if PurePosixPath(name).parent in folders)
    return [name for name in beside if name not in written and _is_model_file(name)]


def _cause(error: Exception) -> str:
    """Returns the status and the hub's own words, or else the innermost error, which the client may have wrapped."""
    while not getattr(error, "server_message", None) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    if message := getattr(error, "server_message", None):
        return f"{status_of(error)}: {cause_of(Exception(message))}"
    return cause_of(error)
