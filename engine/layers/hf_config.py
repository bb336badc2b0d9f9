"""A Hugging Face config.json that remembers what was read, so that no key is dropped in silence."""

from collections.abc import Mapping
from typing import Any

from maxdeck.engine.errors import InputError

_REQUIRED: Any = object()
# These describe files, generation or other heads, or are training choices that our own keys make.
_BOOKKEEPING = {
    "architectures",
    "attention_dropout",
    "auto_map",
    "bos_token_id",
    "chunk_size_feed_forward",
    "dtype",
    "eos_token_id",
    "id2label",
    "label2id",
    "max_position_embeddings",
    "model_type",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "problem_type",
    "return_dict",
    "task_specific_params",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "use_cache",
}


class HfConfig:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._read: set[str] = set()

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        """A null counts as absent. A value must be of its default's type; one without a default is a size."""
        self._read.add(name)
        value = self._values.get(name)
        if value is None:
            if default is _REQUIRED:
                raise InputError(f"The model's config has no {name}. Add it, or set architecture.{name}=.")
            return default
        kind = int if default is _REQUIRED else type(default)
        fits = default is None or type(value) is kind or (kind is float and type(value) is int)
        if not fits or (default is _REQUIRED and value <= 0):
            expected = "a positive whole number" if default is _REQUIRED else f"of type {kind.__name__}"
            raise InputError(f"The model's config has {name}={value!r}, which should be {expected}.")
        return value

    def require(self, name: str, built: Any) -> None:
        """Refuses a setting that changes the maths, unless it has the one value that is built."""
        if (value := self.get(name, None)) not in (None, built):
            raise InputError(f"The model's config has {name}={value!r}, and this family is built for {built!r} only.")

    def ignore(self, *names: str) -> None:
        self._read.update(names)

    def unread(self) -> list[str]:
        return sorted(name for name in self._values.keys() - self._read - _BOOKKEEPING if not name.startswith("_"))
