"""Wraps a Hugging Face config.json and records which keys were read, so that no key is silently ignored."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from maxdeck.engine.errors import InputError

_REQUIRED: Any = object()
# These keys describe files, generation or other heads, or are training choices that maxdeck's own keys make.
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
    """Gives type-checked access to the keys of a config.json, and tracks the keys that nothing has read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)
        self._read: set[str] = set()
        self._aliases: dict[str, str] = {}

    @property
    def values(self) -> dict[str, Any]:
        """Returns the config, including assumed defaults, and with each per-layer list as long as the model is deep."""
        return self._values

    def assume(self, **defaults: Any) -> None:
        """Sets transformers' defaults for keys that are missing. A key that is present as null stays null."""
        self._read |= defaults.keys() - self._values.keys()
        self._values = defaults | self._values

    def alias(self, **names: str) -> None:
        """Lets shared layers read a key that this config names differently, as in `alias(hidden_size="d_model")`."""
        self._aliases |= names

    def settle(self, **values: Any) -> None:
        """Sets keys that an export must state, so that transformers reads the config as maxdeck did."""
        self._read |= values.keys()
        self._values |= values

    def spelling(self, *names: str) -> str:
        """Returns the first of a setting's alternative names that the config has, or else the first name."""
        self._read.update(names)
        return next((name for name in names if self._values.get(self._aliases.get(name, name)) is not None), names[0])

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        """Returns a key's value, which must have the type of `default`. A null counts as missing.

        Without a default the key is required, and must be a positive integer.
        """
        name = self._aliases.get(name, name)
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

    def size(self, name: str, default: int) -> int:
        """Returns a positive integer, or `default` if the key is missing."""
        return default if self.get(name, None) is None else self.get(name)

    def part(self, name: str) -> "HfConfig":
        """Returns a nested config, which is empty if the key is missing."""
        return HfConfig(self.get(name, {}))

    def number(self, name: str) -> float:
        """Returns a required positive number."""
        if (value := self.get(name, 0.0)) <= 0:
            raise InputError(f"The model's config should have a positive {name}. Set architecture.{name}=.")
        return value

    def optional(self, name: str, kind: type = float) -> Any:
        """Returns a positive number, or None if the setting is missing or 0, which means off."""
        if (value := self.get(name, kind())) < 0:
            raise InputError(f"The model's config has {name}={value!r}, which should not be negative.")
        return value or None

    def per_layer(
        self, name: str, default: Callable[[int], Any] | None, built: Collection[Any] | None = None
    ) -> list[Any]:
        """Returns a list with one value per layer. If the key is missing, `default(index)` gives each value.

        Every value must be in `built`, or must be a number if `built` is None. A list of the wrong length, as after
        setting base_num_decoder_layers, is repeated or truncated.
        """
        count = self.get("num_hidden_layers")
        listed = self.get(name, [])
        if not listed:
            if default is None:
                raise InputError(f"The model's config has no {name}. Add it, or set architecture.{name}=.")
            return [default(index) for index in range(count)]
        for value in listed:
            if not (isinstance(value, int | float) if built is None else value in list(built)):
                raise InputError(f"The model's config has {value!r} in {name}, which is not supported.")
        self._values[name] = [listed[index % len(listed)] for index in range(count)]
        return self._values[name]

    def require(self, name: str, built: Any) -> None:
        """Refuses a setting that changes the maths, unless it is missing or has the one supported value, `built`."""
        if (value := self.get(name, None)) not in (None, built):
            raise InputError(f"The model's config has {name}={value!r}, but this family supports only {built!r}.")

    def ignore(self, *names: str) -> None:
        """Marks keys as read, because they do not affect the model."""
        self._read.update(names)

    def ignore_at(self, **values: Any) -> None:
        """Marks keys as read if they have these values, at which they are redundant."""
        self._read.update(name for name, value in values.items() if self._values.get(name) in (None, value))

    def keys_read(self) -> set[str]:
        """Returns the keys that the family has asked for, without the bookkeeping keys."""
        return self._read - _BOOKKEEPING

    def unread(self) -> list[str]:
        """Returns the keys that are present but that nothing has read, without the bookkeeping keys."""
        return sorted(name for name in self._values.keys() - self._read - _BOOKKEEPING if not name.startswith("_"))
