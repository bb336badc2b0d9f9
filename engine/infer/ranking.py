"""Ranks candidates and finds the likeliest tokens with the scheduler, whose prefix cache reads a prompt once."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from maxdeck.engine.config.block_diffusion import NO_SCORES, read_blocks
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.candidates import Choices
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest, ScoredToken
from maxdeck.engine.infer.sampler import MAX_TOP_LOGPROBS
from maxdeck.engine.infer.scores import Candidate, Token


class Scorer:
    """Makes the requests that score tokens, and reads their replies. It reports the `top` tokens at each position."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None, top: int) -> None:
        if read_blocks(config.model.architecture):
            raise InputError(NO_SCORES)
        if type(top) is not int or not 0 <= top <= MAX_TOP_LOGPROBS:
            raise InputError(f"The number of top tokens should be from 0 to {MAX_TOP_LOGPROBS}, and is {top!r}.")
        self._top = top
        self._text_of: Callable[[int], str | None] = cache(
            lambda token: tokenizer.token_bytes(token).decode(errors="backslashreplace") if tokenizer else None
        )

    def candidate_requests(self, choices: Choices) -> list[GenerationRequest]:
        """Returns a request for each candidate."""
        context = choices.context
        return [
            GenerationRequest([*context, *ids], 0, top_logprobs=self._top, scored_from=len(context))
            for ids in choices.candidates
        ]

    def text_request(self, ids: Sequence[int]) -> GenerationRequest:
        """Returns a request that scores each token but the first, and looks at the next one if there is a `top`."""
        return GenerationRequest(ids, int(self._top > 0), top_logprobs=self._top, scored_from=1)

    def next_token_request(self, ids: Sequence[int]) -> GenerationRequest:
        """Returns a request that only looks at the token after a prompt."""
        return GenerationRequest(ids, 1, top_logprobs=self._top)

    def token(self, token: int, logprob: float) -> Token:
        """Returns a token with its text."""
        return Token(token, self._text_of(token), logprob)

    def top_tokens(self, positions: Sequence[ScoredToken]) -> list[list[Token]]:
        """Returns the likeliest tokens at each position, best first."""
        return [[self.token(*pair) for pair in position.top] for position in positions]

    def ranked(self, given: Sequence[str | list[int]], replies: Sequence[GenerationReply]) -> list[Candidate]:
        """Returns the candidates, likeliest first, from the replies to `candidate_requests`. Ties keep their order."""
        logprobs = [[each.logprob for each in reply.prompt_tokens] for reply in replies]
        totals = np.array([*map(sum, logprobs)])
        shares = np.exp(totals - np.logaddexp.reduce(totals))
        candidates = [
            Candidate(
                index=index,
                candidate=given[index],
                logprob=float(totals[index]),
                probability=float(shares[index]),
                is_greedy=all(each.is_likeliest for each in reply.prompt_tokens),
                ids=[each.token for each in reply.prompt_tokens],
                token_logprobs=logprobs[index],
                top_logprobs=self.top_tokens(reply.prompt_tokens) if self._top else [],
            )
            for index, reply in enumerate(replies)
        ]
        return sorted(candidates, key=lambda each: -each.logprob)


def tokens_needed(requests: Sequence[GenerationRequest]) -> int:
    """Returns the most tokens that the model is fed for any one of the requests."""
    return max((len(each.prompt) + each.max_new_tokens - 1 for each in requests), default=1)
