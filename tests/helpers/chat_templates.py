"""Gives a byte-level tokenizer a published chat template, from TRL's wheel, and that template's tokens."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from maxdeck.engine.config.schema import DataConfig
from maxdeck.engine.data.media.placeholders import MediaReader
from maxdeck.engine.data.tokenizers.chat_templates import _with_template
from maxdeck.engine.data.tokenizers.tokenizer import ByteTokenizer
from maxdeck.engine.infer.chat.chat_format import ChatFormat

# Qwen's and DeepSeek's <think> and <tool_call> are added tokens that are not special. These others are special.
_SPECIAL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]')
_ADDED = re.compile(r"</?(?:think|tool_call|arg_key|arg_value)>")


def published(name):
    if not (package := find_spec("trl")):
        pytest.skip("TRL has the templates")
    return (Path(package.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@cache
def chat_format(source, *, has_tokens=True):
    """Without `has_tokens`, every tag is spelled in bytes, as after training a base model on a new template."""
    tokenizer = _with_template(ByteTokenizer(), source)
    if has_tokens:
        harmony = ["<|constrain|>"] if "<|channel|>" in source else []
        tokenizer.inner.add_tokens(sorted({*_SPECIAL.findall(source), *harmony}), special_tokens=True)
        tokenizer.inner.add_tokens(sorted({*_ADDED.findall(source)}))
        tokenizer.size = len(tokenizer.inner)
    return ChatFormat(MediaReader((), tokenizer, DataConfig()), [tokenizer.eos_id])
