"""Describes a tokenizer as GGUF keys. llama.cpp has its rules built in, so they are looked up by what they do."""

import json
import tempfile
from pathlib import Path
from typing import Any

import yaml

from maxdeck import templates
from maxdeck.engine.checkpoints.export.huggingface import side_files
from maxdeck.engine.checkpoints.export.model import Export
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.staging import write_files

_NORMAL = 1
_CONTROL = 3
_USER_DEFINED = 4
_UNUSED = 5
_BYTE = 6
_UNUSED_MERGE = "ÿ ÿ"  # llama.cpp requires a merge. This joins two bytes that UTF-8 never has.
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise InputError(
            f"A GGUF file cannot be written with this tokenizer, which has {what}. "
            "Use --to hf and llama.cpp's convert_hf_to_gguf.py, or name another with tokenizer_path=."
        )


def _steps(rule: dict[str, Any] | None) -> list[dict[str, Any]]:
    if rule and rule["type"] == "Sequence":
        return [step for part in rule.get("normalizers") or rule.get("pretokenizers", []) for step in _steps(part)]
    return [rule] if rule else []


def _known_keys(rules: dict[str, Any]) -> dict[str, Any]:
    steps = [*_steps(rules["normalizer"]), *_steps(rules["pre_tokenizer"]), rules["model"]]
    known = yaml.safe_load((templates.FOLDER / "gguf_tokenizers.yml").read_bytes())
    alike = (kind for kind in known if len(kind["steps"]) == len(steps))
    found = [kind for kind in alike if all(a.items() <= b.items() for a, b in zip(kind["steps"], steps, strict=True))]
    _require(found, f"rules that are not known ({', '.join(step['type'] for step in steps)})")
    if differs := found[0].get("differs"):
        notice(f"llama.cpp may give other tokens than this tokenizer for {differs}.")
    options = ["lstrip", "rstrip", "single_word"]
    if any(step["type"] == "Prepend" for step in steps):
        options.append("normalized")  # Such a token is then found only after a space.
    if any(token[option] for token in rules["added_tokens"] for option in options):
        notice("llama.cpp may give other tokens than this tokenizer around its added tokens.")
    return found[0]["keys"]


def _scores(model: dict[str, Any], tokens: list[str]) -> list[float]:
    """Returns token scores that reproduce the BPE merges.

    llama.cpp joins any two pieces that make a token, best score first. So every such pair must be a merge.
    """
    pieces = model["vocab"]
    merges = {*map(tuple, model["merges"])}
    ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(model["merges"])])}
    pairs = ((token[:at], token[at:]) for token in ranks for at in range(1, len(token)))
    _require(all(pair in merges for pair in pairs if pair[0] in pieces and pair[1] in pieces), "merges of its own kind")
    _require(pieces.keys() >= _BYTE_TOKENS, "no token for some bytes")
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _vocabulary(rules: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    """Returns the text and GGUF type of a token for each row of the embedding."""
    has_pieces = rules["model"]["byte_fallback"]
    vocabulary = rules["model"]["vocab"].items()
    found = {n: (text, _BYTE if has_pieces and text in _BYTE_TOKENS else _NORMAL) for text, n in vocabulary}
    for token in rules["added_tokens"]:  # llama.cpp prints these as they are spelled, which runs of spaces must not be.
        if not (has_pieces and token["id"] in found and set(token["content"]) == {"▁"}):
            found[token["id"]] = token["content"], _CONTROL if token["special"] else _USER_DEFINED
    if max(found) >= size:
        notice(f"The tokenizer's ids from {size} on are dropped, since the model has no rows for them.")
    listed = [found.get(n, (f"[PAD{n}]", _UNUSED)) for n in range(size)]
    return [text for text, _ in listed], [kind for _, kind in listed]


def exported_tokenizer(export: Export) -> HuggingFaceTokenizer:
    """Returns an export's tokenizer as transformers loads it, since its class may override its files."""
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), side_files(export))
        return HuggingFaceTokenizer(Path(folder))


def tokenizer_keys(export: Export, tokenizer: HuggingFaceTokenizer) -> dict[str, Any]:
    """Returns the GGUF keys of the export's tokenizer."""
    inner = tokenizer.inner
    _require(hasattr(inner, "backend_tokenizer"), f"only Python code for rules ({type(inner).__name__})")
    rules = json.loads(inner.backend_tokenizer.to_str())
    keys = _known_keys(rules)
    model = rules["model"]
    tokens, kinds = _vocabulary(rules, export.model_spec.shape.vocabulary)
    if model["byte_fallback"]:
        keys |= {"scores": _scores(model, tokens)}
    else:
        keys |= {"merges": [*map(" ".join, model["merges"])] or [_UNUSED_MERGE]}
    stops = [*dict.fromkeys(n for n in (inner.eos_token_id, *export.stop_ids) if n is not None and n < len(tokens))]
    _require(0 < len(stops) <= 3, f"{len(stops)} stop ids, and not 1 to 3")
    keys |= dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), stops, strict=False))
    start = stops[0] if inner.bos_token_id is None else inner.bos_token_id
    around = inner.encode("")
    adds_start = around[:1] == [inner.bos_token_id]
    _require(around[adds_start:] in ([], stops[:1]), f"the ids {around} around each text")
    keys |= {"bos_token_id": start, "add_bos_token": adds_start, "add_eos_token": len(around) > adds_start}
    optional = {"unknown_token_id": inner.unk_token_id, "padding_token_id": inner.pad_token_id}
    keys |= {name: n for name, n in optional.items() if n is not None and n < len(tokens)}
    keys = {f"tokenizer.ggml.{name}": value for name, value in (keys | {"tokens": tokens, "token_type": kinds}).items()}
    chats = inner.chat_template if isinstance(inner.chat_template, dict) else {"default": inner.chat_template}
    keys |= {f"tokenizer.chat_template.{name}".removesuffix(".default"): text for name, text in chats.items()}
    return {name: value for name, value in keys.items() if value is not None}
