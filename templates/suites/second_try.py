"""Defines the environment of the post-training suite, in which a wrong answer may be corrected for half the reward."""


class SecondTry:
    """Asks again after a wrong answer."""

    def reset(self, answer: str) -> None:
        """Starts an episode whose right answer is this digit."""
        self._answer = answer
        self._reward = 1.0

    def step(self, action: str) -> tuple[str, float, bool]:
        """Returns the observation, the reward, and whether the episode has ended."""
        if action.strip().endswith(self._answer):
            return "", self._reward, True
        self._reward /= 2
        return "Again.", 0.0, False
