"""Previews a job that has not started: its first examples with their loss masks, its memory, and its duration."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from maxdeck.engine import notices
from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.config.schema import SECTION_OF, Config
from maxdeck.engine.data.chat.fields import FIELDS_NOTICE
from maxdeck.engine.data.readers.locations import training_data
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.jobs.planning import THIS_HOST, Planner, manifest_of, outline_of, planned_config
from maxdeck.engine.jobs.preview import next_rows, with_vocabulary
from maxdeck.engine.plan import search
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.plan.hardware import Slice
from maxdeck.engine.storage.files import scratch_folder

EXAMPLES = 12
# What the rows of one example are called, by the kind's example_shape.
_SIDES: dict[tuple[int, ...], tuple[str, ...]] = {
    (2,): ("chosen", "rejected"),
    (3,): ("desirable", "undesirable", "mismatched"),
}
_NOT_ABOUT_DATA = ("learning_rate", "run_name", "enable_lora", "lora_rank")  # These are edited most often.
_TOKENIZER_KEYS = ("tokenizer_path", "chat_template", "chat_template_path", "new_tokens", "base_output_directory")
T = TypeVar("T")
Update = dict[str, Any]


class JobPreviewer:
    """Previews one version of a config after another, and repeats only the work that an edit affects."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[str, Any, list[str]]] = {}

    def preview(self, config_text: str, hardware_name: str) -> Iterator[Update]:
        """Yields the parts of the preview as they become known, and a "stage" before each wait.

        An empty `hardware_name` means this host.
        """
        yield {"stage": "reading the model's config"}
        with scratch_folder() as scratch:
            path = Path(scratch, "job.yml")
            path.write_text(config_text, encoding="utf-8")
            config = planned_config([str(path)])
        settings = config.flat()
        model = {key: value for key, value in settings.items() if SECTION_OF[key] == "model"}
        yield {"stage": "estimating memory"}
        manifest = self._reused("manifest", model, lambda: manifest_of(config))
        # A job chooses its own remat policy, but keeps its mesh and batch unless mesh=auto.
        given = search.given_keys(config)
        pinned = given if config.hardware.mesh == "auto" else given | search.OPEN_KEYS - {"remat_policy"}
        planner = Planner(config, outline_of(config, manifest), pinned)
        hardware = planner.hardware(hardware_name or THIS_HOST)
        yield {"plan": _plan(planner, hardware)}
        if not (config.is_language_model and getattr(config.data, config.data.data_key)):
            yield {"data": {"steps": config.run.steps, "examples": []}}
            return
        yield {"stage": "loading the tokenizer"}
        depends_on: list[object] = [config.kind.name, model, [settings[key] for key in _TOKENIZER_KEYS]]
        tokenizer = self._reused("tokenizer", depends_on, lambda: config.kind.load_tokenizer(None))
        yield {"stage": "reading the data"}
        batched = with_vocabulary(with_batch(config, hardware.chip.platform, hardware.all_devices), tokenizer)
        depends_on = [batched.reset(_NOT_ABOUT_DATA).flat(), _file_sizes(config)]
        yield {"data": self._reused("data", depends_on, lambda: _data(batched, tokenizer))}

    def _reused(self, name: str, depends_on: object, work: Callable[[], T]) -> T:
        """Returns the last result of `work`, and gives its notices again, if what it depends on has not changed."""
        identity = json.dumps(depends_on, sort_keys=True)
        if name in self._latest and self._latest[name][0] == identity:
            for text in self._latest[name][2]:
                notices.notice(text)
        else:
            heard: list[str] = []
            with notices.listening(heard.append):
                self._latest[name] = (identity, work(), heard)
        return self._latest[name][1]


def _file_sizes(config: Config) -> list[tuple[str, int]]:
    if config.data.dataset_type == "synthetic":
        return []
    return [(str(path), size) for found in training_data(config, quiet=True) for path, size in found.files.items()]


def _plan(planner: Planner, hardware: Slice) -> dict[str, Any]:
    """Estimates the job's memory and step time. If it does not fit, "fix" has keys with which it should."""
    planned = planner.rank(hardware)[0]
    fix = []
    if not planned.fits:
        best = replace(planner, pinned=search.given_keys(planner.config)).rank(hardware)[0]
        fix = search.overrides(best, planner.config) if best.fits else []
    return {
        "hardware": "this CPU" if hardware.chip.platform == "cpu" else str(hardware),
        "caveat": planner.config.kind.planning_note,
        "is_rough": hardware.chip.platform == "cpu",
        "parameters": planner.outline.manifest.parameters,
        "memory": planned.memory._asdict(),
        "limit_bytes": planned.limit,
        "fits": planned.fits,
        "fix": fix,
        "step_seconds": planned.timing.seconds,
        "rows": planned.config.batch.global_batch_size,
        "length": planned.config.data.max_target_length,
    }


def _data(config: BatchedConfig, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Opens the data as the job would. Returns its steps, how its fields are used, and its first examples."""
    kind = config.kind
    heard: list[str] = []
    with notices.listening(heard.append):
        dataset = kind.open_dataset(config, tokenizer, None)
    headings = [f"{FIELDS_NOTICE}{shards.name}: " for shards, _ in dataset.mixture]
    uses = [text.removeprefix(heading) for heading in headings for text in heard if text.startswith(heading)]
    one_to_a_row = {"packing": False, "max_segments_per_seq": 1, "global_batch_size": EXAMPLES}
    in_order = {"data_streams": 1, "enable_data_shuffling": False, "enable_rampup_batch_size": False, "num_epoch": 1}
    batches = replace(dataset, config=dataset.config.updated(**one_to_a_row, **in_order)).batches()
    sides = _SIDES.get(kind.example_shape, ("",))
    with notices.suppressed():
        rows = next_rows(batches, iter(batches), config, tokenizer)
    examples = [
        _example(document, sides[index % len(sides)], is_prompt=kind.generates_batches)
        for index, row in enumerate(rows)
        for document in row["documents"]
    ]
    return {
        "steps": dataset.config.run.steps,
        "fields": uses[0] if uses else "",
        "examples": examples,
        "learns_completions": kind.generates_batches,
    }


def _example(document: Mapping[str, Any], side: str, *, is_prompt: bool) -> dict[str, Any]:
    text = document["text"] if document["text"] is not None else "(token ids, with no tokenizer to read them)"
    whole = [{"text": text, "tokens": document["targets"] + 1, "learned": not is_prompt}]
    parts = whole if is_prompt else document.get("parts", whole)
    return {"origin": document["origin"] or "", "side": side, "parts": parts}
