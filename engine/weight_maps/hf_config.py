"""A Hugging Face config.json that remembers what was read, so that no key is dropped in silence."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from maxdeck.engine.errors import InputError

_REQUIRED: Any = object()
# These describe files, generation or other heads, or are training choices that our own keys make.
_BOOKKEEPING = {
    "architectures",
    "attention_dropout",
    "aux_loss_alpha",
    "auto_map",
    "bos_token_id",
    "cache_implementation",
    "chunk_size_feed_forward",
    "dtype",
    "eos_token_id",
    "ep_size",
    "id2label",
    "is_decoder",
    "is_encoder_decoder",
    "label2id",
    "max_position_embeddings",
    "model_type",
    "mtp_num_hidden_layers",
    "mtp_use_dedicated_embeddings",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "pad_token_id",
    "pretraining_tp",
    "problem_type",
    "return_dict",
    "router_aux_loss_coef",
    "seq_aux",
    "task_specific_params",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "transformers_weights",
    "use_cache",
}


class HfConfig:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)
        self._read: set[str] = set()
        self._aliases: dict[str, str] = {}

    @property
    def values(self) -> dict[str, Any]:
        """With what was assumed, and each list as long as the layers are many."""
        return self._values

    def assume(self, **defaults: Any) -> None:
        """What transformers takes for keys that are left out. A key that is there as null keeps that."""
        self._read |= defaults.keys() - self._values.keys()
        self._values = defaults | self._values

    def alias(self, **names: str) -> None:
        """`alias(hidden_size="d_model")` lets the shared blocks read a config that spells a key otherwise."""
        self._aliases |= names

    def settle(self, **values: Any) -> None:
        """What an export must say, for transformers to read it as it was read here."""
        self._read |= values.keys()
        self._values |= values

    def spelling(self, *names: str) -> str:
        """The first of a setting's names that is there."""
        self._read.update(names)
        return next((name for name in names if self._values.get(self._aliases.get(name, name)) is not None), names[0])

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        """A null counts as absent. A value must be of its default's type; one without a default is a size."""
        self._read.add(name := self._aliases.get(name, name))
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

    def size(self, name: str, default: int) -> int:
        """A positive whole number that may be left out."""
        return default if self.get(name, None) is None else self.get(name)

    def part(self, name: str) -> "HfConfig":
        """A config within this one. It may be absent."""
        return HfConfig(self.get(name, {}))

    def number(self, name: str) -> float:
        if (value := self.get(name, 0.0)) <= 0:
            raise InputError(f"The model's config should have a positive {name}. Set architecture.{name}=.")
        return value

    def optional(self, name: str, kind: type = float) -> Any:
        """A positive number, or None for a setting that is off."""
        if (value := self.get(name, kind())) < 0:
            raise InputError(f"The model's config has {name}={value!r}, which should not be negative.")
        return value or None

    def per_layer(
        self, name: str, default: Callable[[int], Any] | None, built: Collection[Any] | None = None
    ) -> list[Any]:
        """A list that is too short or too long, as after base_num_decoder_layers=, is repeated or cut."""
        count = self.get("num_hidden_layers")
        listed = self.get(name, [])
        if not listed:
            if default is None:
                raise InputError(f"The model's config has no {name}. Add it, or set architecture.{name}=.")
            return [default(index) for index in range(count)]
        for value in listed:
            if not (isinstance(value, int | float) if built is None else value in list(built)):
                raise InputError(f"The model's config has {value!r} in {name}, which is not built.")
        self._values[name] = [listed[index % len(listed)] for index in range(count)]
        return self._values[name]

    def require(self, name: str, built: Any) -> None:
        """Refuses a setting that changes the maths, unless it has the one value that is built."""
        if (value := self.get(name, None)) not in (None, built):
            raise InputError(f"The model's config has {name}={value!r}, and this family is built for {built!r} only.")

    def ignore(self, *names: str) -> None:
        self._read.update(names)

    def ignore_at(self, **values: Any) -> None:
        """Keys that say nothing new while they have these values."""
        self._read.update(name for name, value in values.items() if self._values.get(name) in (None, value))

    def keys_read(self) -> set[str]:
        return self._read - _BOOKKEEPING

    def unread(self) -> list[str]:
        return sorted(name for name in self._values.keys() - self._read - _BOOKKEEPING if not name.startswith("_"))
