"""Defines reward modelling: a model with a score head learns to score chosen answers above rejected ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from maxdeck.engine.config.fields import Amount, Section, Tag, key
from maxdeck.engine.jobs.example_kind import ExampleKind

if TYPE_CHECKING:
    from maxdeck.engine.data.corpus import Corpus
    from maxdeck.engine.data.readers.paths import DataFile
    from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
    from maxdeck.engine.layers.decoder import Decoder
    from maxdeck.engine.objectives.objective import Objective


class RewardConfig(Section):
    """Holds the keys of reward modelling."""

    defines_result = True

    use_reward: bool = key(
        False, "Train a reward model on preference pairs. `maxdeck reward` sets it.", Tag.DATA_ORDER, Tag.IN_STEP
    )
    center_rewards_coefficient: Amount = key(
        0.0, "The weight of a penalty on the squared sum of a pair's scores, which keeps their mean near 0."
    )


class Reward(ExampleKind):
    """Replaces a model's output projection with a head that has one output, and trains it on pairs."""

    name = "reward"
    title = "Reward modelling"
    switch = "use_reward"
    section = RewardConfig
    headline_metrics = ("loss", "accuracy", "margin")
    generates_text = False
    takes_custom_objective = False
    example_shape = (2,)

    @property
    def settings(self) -> RewardConfig:
        """Returns this kind's keys."""
        return self.config.section(RewardConfig)

    @property
    def is_selected(self) -> bool:
        """Returns whether use_reward is set."""
        return self.settings.use_reward

    def problems(self) -> Iterator[str]:
        """Refuses columns that cannot hold a pair, and a sample from a model that writes none."""
        yield from self.pair_column_problems()
        if self.config.run.final_sample_tokens:
            yield "A reward model generates no text. Remove final_sample_tokens."

    def adapt_architecture(self, architecture: dict[str, Any]) -> dict[str, Any]:
        """Returns the architecture with a score head."""
        from maxdeck.engine.config.architecture import as_reward_model, is_reward_model

        return architecture if is_reward_model(architecture) else as_reward_model(architecture)

    def next_command(self, run_path: str) -> str:
        """Returns a command that uses the model's scores as rewards."""
        return f"rl reward_model_path={run_path} load_parameters_path=MODEL dataset_path=PROMPTS.jsonl"

    def open_corpus(self, paths: Sequence[DataFile], tokenizer: Tokenizer | None, min_pieces: int) -> Corpus:
        """Opens files of preference pairs."""
        from maxdeck.engine.data.chat.preference_corpus import ScoredPairCorpus
        from maxdeck.engine.data.chat.sft_corpus import require_chat_tokenizer

        return ScoredPairCorpus(paths, self.columns, self.config, require_chat_tokenizer(tokenizer))

    def make_objective(self, model: Decoder, tokenizer_size: int | None) -> Objective:
        """Returns the Bradley-Terry loss."""
        from maxdeck.engine.objectives.preference import BradleyTerry

        return BradleyTerry(self.settings.center_rewards_coefficient)


KIND = Reward
