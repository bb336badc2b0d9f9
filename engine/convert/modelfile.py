"""Writes the instructions of the Modelfile that makes Ollama prompt and stop a GGUF file's model as maxdeck does."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from maxdeck.engine.convert.ollama_template import chat_layout, reproduces
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer
from maxdeck.engine.notices import notice

_PREFIX = "tokenizer.ggml."
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


def modelfile_instructions(tokenizer: HuggingFaceTokenizer, gguf_keys: Mapping[str, Any]) -> str:
    """Returns all of a Modelfile but its FROM line. `gguf_keys` are the tokenizer's keys in the GGUF file."""
    keys = {name.removeprefix(_PREFIX): value for name, value in gguf_keys.items()}
    added_bos = tokenizer.decode([keys["bos_token_id"]], keep_special=True) if keys["add_bos_token"] else ""
    template = _go_template(tokenizer, added_bos) if tokenizer.has_chat_template else "{{ .Prompt }}"
    lines = [f'TEMPLATE """{template}"""' if template else "# The chat template could not be translated to a TEMPLATE."]
    stops = (tokenizer.decode([keys[name]], keep_special=True) for name in _STOP_KEYS if name in keys)
    # A Modelfile has no escapes. A token that it cannot spell still stops the model, by its id in the GGUF file.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop]
    return "".join(f"{line}\n" for line in lines)


def _go_template(tokenizer: HuggingFaceTokenizer, added_bos: str) -> str | None:
    """Returns the chat template in Go, without the BOS that Ollama adds itself. Each difference gets a notice."""
    render = partial(tokenizer.render, add_generation_prompt=True)
    layout = chat_layout(render)
    if layout is None:
        notice(
            "The chat template cannot be translated for Ollama, so the Modelfile has no TEMPLATE. Write one there, "
            "or Ollama may prompt the model wrongly. llama.cpp reads the original from the GGUF file."
        )
        return None
    if not layout.takes_system:
        notice("The chat template takes no system message. In Ollama, one is put at the start of the first user turn.")
    if not reproduces(layout, render, is_padded=True):
        notice("In Ollama, whitespace at the ends of a message may differ from the chat template's.")
    if not reproduces(layout, partial(render, strftime_now=lambda pattern: "another day")):
        notice("The chat template states today's date. In the Modelfile, that stays the day of this export.")
    if not layout.before_user.startswith(added_bos):
        notice(f"Ollama starts each prompt with {added_bos}, as the tokenizer asks, and the chat template does not.")
    return layout.without_prefix(added_bos).as_go()
