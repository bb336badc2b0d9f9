"""Writes the model card of a pushed model: its metadata for the hub, its training, and how to load it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from maxdeck.engine.config.architecture import preset_file_of
from maxdeck.engine.convert.convert import Conversion
from maxdeck.engine.convert.destination import modelfile_of
from maxdeck.engine.convert.provenance import Name, Provenance, Training
from maxdeck.engine.formats.huggingface import CONFIG_FILE, VOCABULARY_FILES, is_hub_id
from maxdeck.engine.formats.peft import ADAPTER_FILE, CLASSIFIER
from maxdeck.engine.notices import without_tokens
from maxdeck.engine.storage.files import read_json
from maxdeck.engine.text import count, figure, one_line

_OWNERS_KEYS = ("license", "extra_gated")  # Metadata that starts so is the owner's choice, and outlasts a push.
_GENERATION = "text-generation"
_CLASSIFICATION = "text-classification"


class _Usage(NamedTuple):
    """Describes how a pushed model is loaded."""

    library: str
    task: str
    language: str
    lines: list[str]


def model_card(
    repository: str, folder: Path, conversion: Conversion, provenance: Provenance, earlier: Mapping[str, Any]
) -> str:
    """Returns the README.md for the converted files in a folder. `earlier` is the metadata of the card it replaces."""
    usage = _usage(repository, folder, conversion)
    metadata = {key: value for key, value in earlier.items() if key.startswith(_OWNERS_KEYS)}
    metadata |= _metadata(repository, folder, conversion, provenance, usage)
    blocks = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_code(repository.partition('/')[2])}",
        "\n".join(f"- **{label}:** {text}" for label, text in _overview(conversion, provenance)),
        "## Usage",
        "\n".join([f"```{usage.language}", *usage.lines, "```"]),
        *(_training_blocks(provenance.training) if provenance.training else ()),
    ]
    return without_tokens("\n\n".join(blocks)) + "\n"


def _metadata(
    repository: str, folder: Path, conversion: Conversion, provenance: Provenance, usage: _Usage
) -> dict[str, Any]:
    training = provenance.training
    bases = _hub_ids(provenance.ancestors)[-1:]
    relation = None
    if conversion.to == "peft":
        bases = [*filter(is_hub_id, [read_json(folder / ADAPTER_FILE).get("base_model_name_or_path") or ""])]
        relation = "adapter"
    elif training or conversion.adapted:
        relation = "finetune"  # Also for a GGUF file, which the hub would take for a quantization of the base.
    elif provenance.averaged:
        bases = _hub_ids(provenance.averaged)
        relation = "merge"
    elif conversion.is_quantized:
        relation = "quantized"
    bases = [base for base in bases if base.lower() != repository.lower()]
    tags = {
        "maxdeck": True,
        "lora": conversion.to == "peft",
        "gguf": conversion.to == "gguf",
        "reward-model": usage.task == _CLASSIFICATION,
        "conversational": training and training.reads_conversations and usage.task == _GENERATION,
    }
    metadata = {
        "library_name": usage.library,
        "pipeline_tag": usage.task,
        "base_model": bases[0] if len(bases) == 1 else bases,
        "base_model_relation": bases and relation,
        "datasets": training and _hub_ids(training.data),
        "tags": [*(tag for tag, applies in tags.items() if applies), *([training.kind] if training else ())],
    }
    return {key: value for key, value in metadata.items() if value}


def _hub_ids(names: Iterable[Name]) -> list[str]:
    return [*dict.fromkeys(name.text for name in names if name.is_on_hub)]


def _overview(conversion: Conversion, provenance: Provenance) -> Iterator[tuple[str, str]]:
    export = conversion.export
    training = provenance.training
    yield "Architecture", f"{_code(export.model_spec.family.name)}, with {count(export.manifest.parameters)} parameters"
    formats = {
        "hf": "safetensors",
        "peft": "a LoRA adapter for PEFT",
        "gguf": "GGUF, quantized to Q8_0" if conversion.is_quantized else "GGUF",
    }
    is_merged = export.tensors.adapted and conversion.to != "peft"
    yield "Format", formats[conversion.to] + (", with a LoRA adapter merged in" if is_merged else "")
    if provenance.averaged:
        yield "Average of", _listed(provenance.averaged)
    if provenance.ancestors:
        yield "Base model" if training else "Converted from", _listed(provenance.ancestors, ", which is based on ")
    elif training:
        yield "Base model", "none; it was trained from random weights"
    if training:
        whose = ", for the first of the averaged models" if provenance.averaged else ""
        yield "Job", f"{training.title}, {training.steps:,} steps with maxdeck {_code(training.version)}{whose}"
    if training and training.data:
        yield "Data", _listed(training.data)
    if training and training.evaluation_data:
        yield "Evaluation data", _listed(training.evaluation_data)


def _training_blocks(training: Training) -> Iterator[str]:
    yield "## Settings"
    values = ((key, value if isinstance(value, str) else json.dumps(value)) for key, value in training.settings.items())
    yield _table(("Key", "Value"), ((_code(key), _code(value)) for key, value in values))
    if training.results:
        yield "## Results"
        yield "They were measured before the conversion. A `train/` metric is that of the last batch alone."
        rows = ((_code(metric), f"{steps:,}", figure(value)) for metric, steps, value in training.results)
        yield _table(("Metric", "After steps", "Value"), rows)


def _usage(repository: str, folder: Path, conversion: Conversion) -> _Usage:
    model_spec = conversion.export.model_spec
    if conversion.to == "gguf":
        file = next(folder.glob("*.gguf"))
        lines = [f"hf download {repository} --local-dir model", f"llama-server -m model/{file.name}"]
        lines.append(f"ollama create my-model -f model/{modelfile_of(file).name}")
        return _Usage("gguf", _GENERATION, "sh", lines)
    if not conversion.export.config.is_language_model:
        lines = _python("diffusers", {"pipeline": "DiffusionPipeline"}, repository)
        return _Usage("diffusers", "text-to-video", "python", lines)
    preset_file = preset_file_of(model_spec.config)
    if model_spec.shape.blocks or (preset_file and preset_file.peer):  # transformers cannot decode these.
        return _Usage("maxdeck", _GENERATION, "sh", [f"maxdeck generate {repository} --prompt Hello"])
    task = _GENERATION
    preprocessors = {}
    if model_spec.shape.towers:
        task = "image-text-to-text" if "vision" in dict(model_spec.shape.towers) else "audio-text-to-text"
        preprocessors["processor"] = "AutoProcessor"
    elif any((folder / name).exists() for name in VOCABULARY_FILES):
        preprocessors["tokenizer"] = "AutoTokenizer"
    if conversion.to == "peft":
        return _adapter_usage(repository, read_json(folder / ADAPTER_FILE), task)
    architecture = str((read_json(folder / CONFIG_FILE).get("architectures") or [""])[0])
    model_class = "AutoModelForCausalLM"
    if architecture.endswith(CLASSIFIER):
        task = _CLASSIFICATION
        model_class = "AutoModelForSequenceClassification"
    elif architecture.endswith("ForConditionalGeneration") and architecture.isidentifier():
        model_class = architecture
    lines = _python("transformers", {"model": model_class, **preprocessors}, repository)
    return _Usage("transformers", task, "python", lines)


def _adapter_usage(repository: str, settings: Mapping[str, Any], task: str) -> _Usage:
    model_class = "AutoPeftModelForCausalLM" if settings["task_type"] == "CAUSAL_LM" else "AutoPeftModel"
    arguments = ""
    if settings["task_type"] == "SEQ_CLS":
        task = _CLASSIFICATION
        model_class = "AutoPeftModelForSequenceClassification"
        arguments = ", num_labels=1"
    if settings.get("base_model_name_or_path"):
        lines = _python("peft", {"model": model_class}, repository, arguments)
    else:
        lines = ["from peft import PeftModel", "", "# The base is not on the hub. Load it with transformers as `base`."]
        lines.append(f'model = PeftModel.from_pretrained(base, "{repository}")')
    return _Usage("peft", task, "python", lines)


def _python(library: str, classes: Mapping[str, str], repository: str, arguments: str = "") -> list[str]:
    """Returns the lines that load each variable of `classes` from the repository."""
    loads = (f'{variable} = {name}.from_pretrained("{repository}"{arguments})' for variable, name in classes.items())
    return [f"from {library} import {', '.join(classes.values())}", "", *loads]


def _listed(names: Iterable[Name], separator: str = ", ") -> str:
    return separator.join(_code(name.text) + (f" at {_code(name.commit)}" if name.commit else "") for name in names)


def _code(text: str) -> str:
    """Returns any text as a code span, in which Markdown and HTML have no effect."""
    text = one_line(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (titles, ["---"] * len(titles), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
