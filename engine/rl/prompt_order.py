"""Goes through RL's prompts, epoch by epoch, from a position that a checkpoint can store."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import grain

from maxdeck.engine.config.resolved import ResolvedConfig
from maxdeck.engine.data.loader.streams import epoch_seed
from maxdeck.engine.rl.config import RlConfig
from maxdeck.engine.rl.prompts import Prompt, Prompts


class PromptOrder:
    """Hands out the prompts in the same order on every host."""

    def __init__(self, config: ResolvedConfig, prompts: Prompts) -> None:
        self._config = config
        self._prompts = prompts
        self._epoch = 0
        self._next = 0
        self._returned: list[int] = []  # The rows whose episodes were under way at the checkpoint.

    def __len__(self) -> int:
        return len(self._pool)

    def follow(self, config: ResolvedConfig) -> None:
        """Continues with a config whose steps or epochs may have changed."""
        self._config = config
        vars(self).pop("_pool", None)

    def take(self, count: int) -> list[Prompt]:
        """Returns the next prompts, which may span two epochs. They are fewer than `count` only at the run's end."""
        found = list[Prompt]()
        while len(found) < count and (row := self._next_row()) is not None:
            found += filter(None, [self._prompts.prompt(row)])
        return found

    def position(self, under_way: Sequence[Prompt]) -> dict[str, Any]:
        """Returns the position, from which the prompts that are `under_way` will be taken again."""
        returned = [prompt.number for prompt in under_way] + self._returned
        return {"epoch": self._epoch, "prompt": self._next} | ({"under_way": returned} if returned else {})

    def restore(self, position: dict[str, Any]) -> None:
        """Continues from a position."""
        self._epoch = position["epoch"]
        self._next = position["prompt"]
        self._returned = [*position.get("under_way", [])]

    def _next_row(self) -> int | None:
        if self._returned:
            return self._returned.pop(0)
        if self._next >= len(self._pool):
            if 0 < self._config.data.num_epoch <= self._epoch + 1:
                return None
            self._epoch += 1
            self._next = 0
        self._next += 1
        return self._pool[self._order(len(self._pool), self._epoch)[self._next - 1]]

    def _order(self, count: int, epoch: int) -> Any:
        order = grain.MapDataset.range(count)
        data = self._config.data
        return order.shuffle(epoch_seed(data, epoch)) if data.enable_data_shuffling else order

    @cached_property
    def _pool(self) -> Sequence[int]:
        """Returns an epoch's rows. As in MaxText, several epochs of `num_batches` repeat the same ones."""
        config = self._config
        settings = config.section(RlConfig)
        count = len(self._prompts)
        batches = settings.num_batches or 0
        epochs = config.data.num_epoch
        if epochs < 2 or config.run.steps != batches * epochs * settings.num_iterations:
            return range(count)
        usable = filter(self._prompts.prompt, map(self._order(count, 0).__getitem__, range(count)))
        return [*itertools.islice(usable, batches * config.batch.global_batch_size // settings.num_generations)]
