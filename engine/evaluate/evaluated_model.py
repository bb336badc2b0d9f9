"""Holds the model under evaluation."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax

from maxdeck.engine.checkpoints.source_model import find_source
from maxdeck.engine.config.architecture import context_length
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.formats.huggingface import GENERATION_FILE
from maxdeck.engine.infer.companion_files import generation_files
from maxdeck.engine.infer.decoding import (
    DEFAULT_LENGTH,
    MAX_DEFAULT_SLOTS,
    length_for,
    load_models,
    scheduler_for,
    turn_ends,
)
from maxdeck.engine.infer.loading import load_arrays, matmul_precision
from maxdeck.engine.infer.on_hosts import require_same_inputs
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest
from maxdeck.engine.infer.scheduler import Scheduler

ProgressCallback = Callable[[str, int, int], None]  # Takes the stage, the items done and the total.


class EvaluatedModel:
    """Runs requests on the model under evaluation. Its KV cache is only as long as the requests need."""

    def __init__(self, config: Config, devices: Sequence[jax.Device], tokenizer: Tokenizer | None) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.progress: ProgressCallback = lambda *_: None
        self.context = config.data.max_target_length or context_length(config.model.architecture) or DEFAULT_LENGTH
        self._models = load_models(config, devices, tokenizer)
        self.vocabulary = self._models[0].model.shape.vocabulary
        self.eos_ids = self._models[0].stop_ids
        self.stop_ids = turn_ends(self.eos_ids, tokenizer)
        self._scheduler: Scheduler | None = None
        self._most_slots = 0

    def generation_config(self) -> dict[str, Any]:
        """Returns the model's generation_config.json, or nothing if it has none."""
        return json.loads(generation_files(find_source(self.config).stored).get(GENERATION_FILE, b"{}"))

    def use_checkpoint(self, path: str) -> None:
        """Loads the weights of another checkpoint of the same run, without recompiling."""
        source = find_source(self.config.updated(load_parameters_path=path))
        arrays = load_arrays(source, self._models[0].model)
        self._models[0] = replace(self._models[0], arrays=arrays)
        if self._scheduler:
            self._scheduler.use_weights(arrays)

    def replies(
        self, what: str, requests: Sequence[GenerationRequest], most_slots: int = MAX_DEFAULT_SLOTS
    ) -> Iterator[GenerationReply]:
        """Yields the replies in the order of the requests, and reports progress under the label `what`."""
        require_same_inputs([each.prompt for each in requests])
        longest = max((len(each.prompt) + each.max_new_tokens - 1 for each in requests), default=1)
        length = length_for(self.config, longest)
        count = max(1, min(most_slots, len(requests)))
        if self._scheduler is None or self._scheduler.slots.length < length or self._most_slots < count:
            # Frees the old KV cache before the new one is allocated.
            self._scheduler = None
            self._most_slots = count
            self._scheduler = scheduler_for(self.config, self._models, self.tokenizer, count, length)
        self.progress(what, 0, len(requests))
        with matmul_precision(self.config):
            for done, reply in enumerate(self._scheduler.run(requests), 1):
                self.progress(what, done, len(requests))
                yield reply
