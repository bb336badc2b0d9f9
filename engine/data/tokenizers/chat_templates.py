"""Gives a tokenizer another chat template, or new tokens. They then travel with the tokenizer's files."""

import json
import re
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from shutil import rmtree

from maxdeck import templates
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.tokenizers.tokenizer import (
    SETTINGS_FILE,
    HuggingFaceTokenizer,
    Tokenizer,
    as_huggingface_files,
    load_tokenizer,
    tokenizer_of,
)
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.files import local_path, read_json, read_text
from maxdeck.engine.storage.staging import write_file

MAX_TEMPLATE_BYTES = 2**20
_MARKER = re.compile(r"<\|[\w/]{1,40}\|>")


def load_chat_tokenizer(
    config: Config, fallback: StoredModel | None, *, needs_template: bool = False
) -> Tokenizer | None:
    """Loads the tokenizer with the config's chat template. With `needs_template`, it falls back to a plain one."""
    if (tokenizer := load_tokenizer(config, fallback)) is None:
        return None
    tokenizer = _with_tokens(tokenizer, config.data.new_tokens)
    if template := config.data.chat_template or _stored_template(config):
        if "messages" not in template:
            raise InputError(
                "The chat template never reads `messages`. chat_template is the Jinja text itself, and "
                "chat_template_path a file or a model that has one."
            )
        tokenizer = _with_template(tokenizer, template)
        split = [marker for marker in dict.fromkeys(_MARKER.findall(template)) if len(tokenizer.encode(marker)) > 1]
        if split and needs_template and config.kind.is_next_token:
            notice(
                f"The template's {short_list(split)} are several tokens each. new_tokens would make each of them one."
            )
        return tokenizer
    if needs_template and not tokenizer.has_chat_template:
        notice("The tokenizer has no chat template, so it is given a plain one. chat_template_path names another.")
        return _with_template(tokenizer, (templates.FOLDER / "plain_chat.jinja").read_text())
    return tokenizer


def _stored_template(config: Config) -> str:
    if not (name := config.data.chat_template_path):
        return ""
    found: object
    if "://" in name or not local_path(name).is_file():
        holder = tokenizer_of(stored_model(config, name, "chat_template_path"))
        found = isinstance(holder, HuggingFaceTokenizer) and holder.has_chat_template and holder.template()
    else:
        path = local_path(name)
        is_json = path.suffix.lower() == ".json"
        found = read_json(path).get("chat_template") if is_json else read_text(path, MAX_TEMPLATE_BYTES)
    if not found or not isinstance(found, str):
        raise InputError(
            f"chat_template_path={name} holds no chat template. Give a Jinja file, a JSON file whose chat_template is "
            "text, or a model that has one."
        )
    return found


def _with_template(tokenizer: Tokenizer, template: str) -> HuggingFaceTokenizer:
    files = _files(tokenizer)
    settings = json.loads(files[SETTINGS_FILE])
    settings.pop("chat_template", None)
    files = {name: content for name, content in files.items() if "chat_template" not in name}
    files |= {SETTINGS_FILE: json.dumps(settings, indent=2).encode(), "chat_template.jinja": template.encode()}
    return _from_files(files)


def _with_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> Tokenizer:
    """Adds tokens to a tokenizer. Those of the form <|name|> are special, and so left out of decoded text."""
    known = tokenizer.special_tokens() if isinstance(tokenizer, HuggingFaceTokenizer) else []
    if not (new := [token for token in dict.fromkeys(tokens) if token not in known]):
        return tokenizer
    from tokenizers import AddedToken

    longer = _from_files(_files(tokenizer))
    longer.inner.add_tokens([AddedToken(x, normalized=False, special=bool(_MARKER.fullmatch(x))) for x in new])
    return _from_files(longer.files())


def _files(tokenizer: Tokenizer) -> dict[str, bytes]:
    files = as_huggingface_files(tokenizer)
    settings = json.loads(files[SETTINGS_FILE]) | {"split_special_tokens": False}  # A template spells them out.
    return files | {SETTINGS_FILE: json.dumps(settings, indent=2).encode()}


def _from_files(files: Mapping[str, bytes]) -> HuggingFaceTokenizer:
    folder = Path(tempfile.mkdtemp())
    for name, content in files.items():
        write_file(folder / name, [content])
    changed = HuggingFaceTokenizer(folder)
    weakref.finalize(changed, rmtree, folder, ignore_errors=True)
    return changed
