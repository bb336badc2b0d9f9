"""Rows through the readers of a job, without a model."""

from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.data.opening import open_corpus
from maxdeck.engine.notices import listening
from support import write_jsonl

# It writes reasoning, calls and tools. A test may use it with any tokenizer.
FULL_TEMPLATE = (
    "{% if tools %}<|tools|>{{ tools | tojson }}{% endif %}{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


class Read(NamedTuple):
    texts: list[str]  # Each document, or each side of a pair, with what is learned in «».
    notices: str


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


class Job:
    def __init__(self, kind="sft", template=FULL_TEMPLATE, **keys):
        usual = {"tokenizer_path": "bytes", "max_target_length": 2000, "chat_template": template, f"use_{kind}": True}
        self.config = merge_settings({}, usual | keys)
        self.tokenizer = self.config.kind.load_tokenizer(None)

    def corpus(self, source):
        """From a row, a list of them, or a file."""
        if not isinstance(source, str):
            source = write_jsonl("rows.jsonl", source if isinstance(source, list) else [source])
        return open_corpus(self.config, [Path(source)], self.tokenizer)

    def read(self, source):
        told = []
        with listening(told.append):
            corpus = self.corpus(source)
            corpus.report("rows")
            texts = [text for index in range(len(corpus)) for text in self._shown(corpus[index])]
        return Read(texts, "\n".join(told))

    def _shown(self, document):
        if document.ndim == 1:
            return [self.tokenizer.decode(document.tolist(), keep_special=True)]
        if document.ndim == 3:
            return [text for side in document.transpose(1, 0, 2) for text in self._shown(side[side[:, 1] >= 0])]
        runs = groupby(document.tolist(), lambda token: token[1])
        texts = [(weight, self.tokenizer.decode([x for x, _ in run], keep_special=True)) for weight, run in runs]
        return ["".join(f"«{text}»" if weight else text for weight, text in texts)]
