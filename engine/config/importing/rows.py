"""Works out how an imported job reads a row: its fields, its template, and which of its tokens are in the loss."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from maxdeck.engine.config.importing.data_sets import DataSet
from maxdeck.engine.config.importing.draft import Draft
from maxdeck.engine.config.importing.table import table
from maxdeck.engine.errors import InputError

LAYOUTS = ("messages", "prompt-messages", "prompt-text", "text")
_PEEK_CHARACTERS = 2**22
_MEDIA = ("images", "videos", "audios")
# Values that maxdeck's reader recognizes by itself, for the keys that name a message's parts and its speakers.
_USUAL_WORDS = {
    "role",
    "from",
    "content",
    "value",
    "user",
    "human",
    "assistant",
    "gpt",
    "system",
    "observation",
    "tool",
}
_USUAL_WORDS |= {"function_call", "thinking", "reasoning_content", "tools", "chosen", "rejected", "turn"}
_MESSAGE_KEYS = (
    *("message_property_mappings", "message_field_role", "message_field_content", "roles", "tags", "roles_to_train"),
    *("field_thinking", "template_thinking_key", "field_tools", "field_chosen", "field_rejected"),
    *("train_on_eos", "train_on_eot"),
)
# LLaMA-Factory's name for each part of a row, and the fields that maxdeck takes for it. The first is its default.
_COLUMNS = {
    "prompt": ("instruction", "prompt", "question"),
    "query": ("input", "context"),
    "response": ("output", "response", "completion"),
    "messages": ("conversations", "messages"),
    "kto_tag": ("kto_tag", "label"),
}
# The keys of an instruction type that an Axolotl user defines, with their defaults.
_CUSTOM_FORMAT = {
    "system_prompt": "",
    "system_format": "{system}",
    "field_system": "system",
    "field_instruction": "instruction",
    "field_input": "input",
    "field_output": "output",
    "format": "{instruction} {input} ",
    "no_input_format": "{instruction} ",
}


def import_rows(draft: Draft, data_sets: Sequence[DataSet], layout: str | None) -> None:
    """Sets the keys for the rows' layout. `layout` is what the user has said that TRL's rows hold."""
    if layout and (layout not in LAYOUTS or draft.tool != "trl"):
        raise InputError(f"--rows is for TRL's files, and takes one of: {', '.join(LAYOUTS)}.")
    if template := draft.text("chat_template_jinja"):
        draft.map("chat_template_jinja", **{"chat_template" if "{" in template else "chat_template_path": template})
    if draft.is_on("add_tokens") and draft.job in ("sft", "pretrain"):
        draft.map("add_tokens", new_tokens=draft.names("add_tokens"))
    elif draft.is_on("add_tokens"):
        draft.not_built("add_tokens", "No tokens are added. Only SFT and pre-training can learn new ones.")
    if draft.tool == "trl":
        _import_trl_rows(draft, layout or _layout_of(draft))
        return
    if draft.job == "pretrain" and draft.tool == "llama-factory" and draft.is_on("packing"):
        draft.map("packing", packing=True, grain_packing_type="concat_then_split")
    read = _axolotl_keys if draft.tool == "axolotl" else _llama_factory_keys
    wanted = [read(draft, data.prefix) for data in data_sets]
    for data, keys in zip(data_sets, wanted, strict=True):
        _check_message_keys(draft, data.prefix)
        owner = f"{data.prefix}.{'type' if draft.tool == 'axolotl' else 'columns'}"
        if all(keys == others for others in wanted):
            draft.map(owner, **keys)
        elif keys:
            draft.not_built(
                owner, "One layout applies to all data sets, so these rows are read by their fields' names."
            )
        draft.map(owner)


def _first_row(path: Path) -> Any:
    """Returns the first row of a local JSON or Parquet file, or of a folder's file for training. Otherwise None."""
    if path.is_dir():
        files = sorted(each for pattern in ("*.*", "*/*.*") for each in path.glob(pattern))
        files = [each for each in files if each.suffix in (".json", ".jsonl", ".parquet")]
        path = next((each for each in files if "train" in each.name), files[0] if files else path)
    with suppress(OSError, ValueError, StopIteration, RecursionError):
        if path.suffix == ".parquet":
            from pyarrow.parquet import ParquetFile

            return next(ParquetFile(path).iter_batches(1)).to_pylist()[0]
        if path.is_file():
            with path.open(encoding="utf-8-sig") as file:
                return json.JSONDecoder().raw_decode(file.read(_PEEK_CHARACTERS).lstrip("[ \t\r\n"))[0]
    return None


def _layout_of(draft: Draft) -> str | None:
    path = str(draft.settings.get("dataset_path", ""))
    row = _first_row(Path(path.partition(",")[0] if ";" in path else path)) if path else None
    if not isinstance(row, dict):
        return None
    if "prompt" in row and not (draft.job == "sft" and "completion" not in row):
        return "prompt-text" if isinstance(row["prompt"], str) else "prompt-messages"
    return "messages" if any(isinstance(value, list) for value in row.values()) else "text"


def _import_trl_rows(draft: Draft, layout: str | None) -> None:
    """Follows TRL, which chooses the loss mask by the rows' layout, and applies no chat template to plain strings."""
    if draft.text("dataset_text_field", "text") != "text" and layout in ("text", None):
        draft.map("dataset_text_field", row_template={"text": _field(draft.text("dataset_text_field"))})
        layout = "text"
    draft.irrelevant("The field is found by its name.", "dataset_text_field")
    if draft.job == "sft":
        has_prompt = layout in ("prompt-messages", "prompt-text")
        draft.values.setdefault("completion_only_loss", has_prompt)
        masks_prompt = draft.is_on("completion_only_loss") or draft.is_on("assistant_only_loss")
        draft.map("completion_only_loss", "assistant_only_loss", sft_train_on_completion_only=masks_prompt)
        if layout == "prompt-text":
            draft.map("completion_only_loss", row_template=_segments("{{ prompt }}", "{{ completion }}", masks_prompt))
    elif layout == "prompt-text" and draft.job in ("dpo", "reward") and not _needs_answer_lengths(draft):
        # Whole texts get no template, and the tokens that they share cancel in the loss.
        texts = {"chosen": "{{ prompt }}{{ chosen }}", "rejected": "{{ prompt }}{{ rejected }}"}
        draft.settings |= {"row_template": texts, "train_data_columns": [*texts]}
    elif layout == "prompt-text":
        draft.not_built("rows", "TRL joins plain strings as they are, and this job applies the chat template to them.")
    if layout is None and draft.job != "pretrain":
        draft.not_built(
            "rows",
            "TRL treats a row by its layout, and these rows cannot be read from here, so they are taken to be "
            f"conversations. Confirm or change that with --rows {'|'.join(LAYOUTS)}.",
        )


def _needs_answer_lengths(draft: Draft) -> bool:
    return draft.settings.get("dpo_algo") == "ipo" or "dpo_sft_weight" in draft.settings or draft.is_on("cpo_alpha")


def _field(name: object) -> str:
    return f"{{{{ row[{json.dumps(str(name), ensure_ascii=False)}] }}}}"


def _segments(prompt: str, answer: str, masks_prompt: bool) -> dict[str, Any]:
    return {"segments": [{"text": prompt, "label": not masks_prompt}, {"text": answer, "label": True}]}


def _axolotl_keys(draft: Draft, prefix: str) -> dict[str, Any]:
    """Returns the keys that read an entry of Axolotl's datasets as its `type` does."""
    kind = draft.values.get(f"{prefix}.type")
    masks_prompt = not draft.is_on("train_on_prompt")
    if draft.job == "pretrain":
        draft.map(f"{prefix}.field", f"{prefix}.text_column")
        column = draft.text(f"{prefix}.field") or draft.text(f"{prefix}.text_column", "text")
        return {} if column == "text" else {"train_data_columns": [column]}
    if kind == "alpaca":
        return {"row_template": _segments(table()["alpaca_prompt"], "{{ output }}", masks_prompt)}
    if isinstance(kind, dict) and draft.job == "sft" and {*kind} <= {*_CUSTOM_FORMAT}:
        return {"row_template": _custom_format(kind, masks_prompt)}
    if kind not in (None, "input_output") and "chat_template" not in str(kind):
        draft.not_built(
            f"{prefix}.type",
            "Its prompt format is not applied. The rows are read by their fields' names, and go through the chat "
            "template. Check them with `maxdeck data preview`, and see row_template.",
        )
        return {}
    column = draft.text(f"{prefix}.field_messages", "messages")
    if column in ("messages", "conversations", "conversation"):
        draft.map(f"{prefix}.field_messages")
    elif draft.job == "sft":
        draft.map(f"{prefix}.field_messages")
        return {"train_data_columns": [column]}
    return {}


def _custom_format(given: dict[str, Any], masks_prompt: bool) -> dict[str, Any]:
    """Turns the format strings of an instruction type that the user has defined into Jinja."""
    kind = _CUSTOM_FORMAT | {key: str(value) for key, value in given.items() if value is not None}

    def literal(text: str) -> str:
        return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""

    def filled(key: str, **fields: str) -> str:
        pieces = re.split(r"\{(system|instruction|input)\}", kind[key])
        return "".join(fields.get(x, "") if index % 2 else literal(x) for index, x in enumerate(pieces))

    def either(field: str, present: str, absent: str) -> str:
        return f"{{% if row.get({json.dumps(kind[field])}) %}}{present}{{% else %}}{absent}{{% endif %}}"

    fields = {part: _field(kind[f"field_{part}"]) for part in ("system", "instruction", "input")}
    fixed_system = filled("system_format", system=literal(kind["system_prompt"])) if kind["system_prompt"] else ""
    prompt = either("field_system", filled("system_format", **fields), fixed_system)
    prompt += either("field_input", filled("format", **fields), filled("no_input_format", **fields))
    return _segments(prompt, _field(kind["field_output"]), masks_prompt)


def _llama_factory_keys(draft: Draft, prefix: str) -> dict[str, Any]:
    """Returns the keys that read the `columns` of an entry of dataset_info.json."""
    given = draft.values.get(f"{prefix}.columns")
    columns = {part: str(name) for part, name in given.items() if name} if isinstance(given, dict) else {}
    if media := [part for part in _MEDIA if part in columns]:
        placeholders = {f"{part[:-1]}_placeholder": f"<{part[:-1]}>" for part in media}
        draft.map(f"{prefix}.columns", use_multimodal=True, **placeholders)
    if draft.job == "pretrain":
        return {"train_data_columns": [columns.get("prompt", "instruction")]}
    unusual = {part for part, name in columns.items() if name not in _COLUMNS.get(part, (part,))}
    if not unusual:
        return {}
    if unusual <= {"prompt", "query", "response", "messages", "chosen", "rejected"} and draft.job != "kto":
        prompt = [columns["messages"]] if "messages" in columns else [columns.get("prompt", "instruction")]
        prompt += [columns["query"]] if "query" in columns else []
        pair = [columns[side] for side in ("chosen", "rejected") if side in columns]
        if extras := sorted(columns.keys() - {*_COLUMNS, "chosen", "rejected"}):
            draft.not_built(f"{prefix}.columns", f"With renamed columns, these are not read: {', '.join(extras)}.")
        answer = pair or ([] if "messages" in columns else [columns.get("response", "output")])
        return {"train_data_columns": [*prompt, *answer]}
    draft.not_built(f"{prefix}.columns", "The fields are found by their usual names. Rename them with row_template.")
    return {}


def _check_message_keys(draft: Draft, prefix: str) -> None:
    """Accepts the keys that describe messages, where they say what the reader would find by itself."""
    for key in _MESSAGE_KEYS:
        name = f"{prefix}.{key}"
        words = {each for value in draft.names(name) for each in re.findall(r"\w+", value)}
        if words <= ({"assistant", "gpt"} if key == "roles_to_train" else _USUAL_WORDS):
            draft.map(name)
        else:
            draft.not_built(name, "Messages are read by their usual names, and each reply is learned with its end.")
