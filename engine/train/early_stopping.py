"""Decides from a run's evaluation losses whether it has a new best, and whether it should finish early."""

import math
from dataclasses import asdict, dataclass

from maxdeck.engine.config.schema import RunConfig


@dataclass
class LossHistory:
    """Holds what early stopping remembers of the scheduled evaluations. Each checkpoint's record stores it."""

    latest: float | None = None
    lowest: float | None = None
    waited: int = 0  # The evaluations since the last one that improved on the lowest loss by the threshold.

    def add(self, loss: float, threshold: float) -> bool:
        """Records an evaluation, and returns whether it is the best so far. A NaN is no improvement."""
        gain = (math.inf if self.lowest is None else self.lowest) - loss
        self.waited = 0 if gain > threshold else self.waited + 1
        self.latest = loss if math.isfinite(loss) else None
        if gain > 0:
            self.lowest = loss
        return gain > 0

    def key_that_stops(self, config: RunConfig) -> str | None:
        """Returns the key whose condition for finishing holds, if one does."""
        if config.target_eval_loss and self.latest is not None and self.latest <= config.target_eval_loss:
            return "target_eval_loss"
        return "early_stopping_patience" if 0 < config.early_stopping_patience <= self.waited else None

    def record(self) -> dict[str, dict[str, float | None]]:
        """Returns its entry in a checkpoint's record."""
        return {"loss_history": asdict(self)}
