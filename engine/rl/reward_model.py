"""Scores episodes with a reward model: a decoder with a linear head, as in transformers' ForSequenceClassification."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.checkpoints.source_model import find_source
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.config.schema import Config, HardwareConfig
from maxdeck.engine.data.chat.preference_corpus import scored_ids
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.generate import bucket, check_length
from maxdeck.engine.infer.loading import load_model, required_tokenizer
from maxdeck.engine.infer.score import BATCH_TOKENS
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.state import Arrays, bind
from maxdeck.engine.parallel.mesh import Layout, make_mesh
from maxdeck.engine.rl.config import RlConfig
from maxdeck.engine.rl.episodes import Episode

_SHORTEST_ROW = 64


class RewardModel:
    """Holds the model that `reward_model_path` names, sharded over some of this host's devices."""

    def __init__(self, job_config: Config, devices: Sequence[jax.Device]) -> None:
        path = job_config.section(RlConfig).reward_model_path
        token = job_config.model.hf_access_token.get_secret_value()
        keys = {"load_parameters_path": path, "hf_access_token": token, "dtype": job_config.compute.dtype}
        keys["base_output_directory"] = job_config.run.base_output_directory
        config = merge_settings({}, keys)
        source = find_source(config)
        if not source.model_spec.shape.has_score:
            raise InputError(
                f"reward_model_path={path} has no score head. Name a run of `maxdeck reward` or a Hugging Face model "
                "for sequence classification, or call yours from reward_functions_path."
            )
        loaded = load_model(config, devices, Layout(make_mesh(HardwareConfig(), devices)))
        self._model = loaded.model
        self._arrays = loaded.arrays
        self._tokenizer = required_tokenizer(config)
        self._pad_id = config.model.architecture.get("pad_token_id")
        self._compiled = jax.jit(self.reward_model_scores, out_shardings=self._model.build.layout.replicated)

    def reward_model_scores(self, arrays: Arrays, tokens: Array, last: Array) -> Array:
        """Returns each row's score at its `last` token. The causal mask hides the padding after it."""
        ctx = Context(tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape), jnp.ones_like(tokens))
        model = bind(self._model, arrays)
        return model.scores(model(ctx).hidden[jnp.arange(len(tokens)), last])

    def __call__(self, episodes: Sequence[Episode]) -> list[float]:
        """Returns each episode's score. Texts of similar length are batched together."""
        rows = [self._ids(episode) for episode in episodes]
        by_length = defaultdict(list)
        for number, row in enumerate(rows):
            check_length(self._model, len(row))
            by_length[max(_SHORTEST_ROW, bucket(len(row)))].append(number)
        scores = np.zeros(len(rows))
        layout = self._model.build.layout
        for length, numbers in by_length.items():
            size = layout.ways("batch") * (1 if layout.platform == "cpu" else max(1, BATCH_TOKENS // length))
            for first in range(0, len(numbers), size):
                batch = numbers[first : first + size]
                tokens = np.zeros((size, length), np.int32)
                last = np.zeros(size, np.int32)
                for slot, number in enumerate(batch):
                    tokens[slot, : len(rows[number])] = rows[number]
                    last[slot] = len(rows[number]) - 1
                scores[batch] = np.asarray(self._compiled(self._arrays, tokens, last))[: len(batch)]
        return scores.tolist()

    def _ids(self, episode: Episode) -> list[int]:
        """Returns the conversation's tokens, up to the one at which the score is read."""
        messages = [*episode.prompt.given_messages, *episode.turns]
        tokenizer: Any = self._tokenizer
        try:
            text = (
                tokenizer.render(messages) if tokenizer.has_chat_template else "".join(x["content"] for x in messages)
            )
        except ValueError as error:
            raise InputError(f"{episode.prompt.where}: in the reward model, {error}. Use another one.") from error
        return scored_ids(tokenizer.encode(text), self._pad_id)
