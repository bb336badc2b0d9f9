"""Defines what scoring returns for tokens and candidates. It needs no JAX."""

from dataclasses import dataclass

DEFAULT_TOP_TOKENS = 10


@dataclass(frozen=True)
class Token:
    """Holds a token and its log-probability at one position."""

    id: int
    text: str | None  # It is None if the model has no tokenizer. Part of a character is written as \xNN.
    logprob: float


@dataclass(frozen=True)
class Candidate:
    """Holds the score of one continuation of a prompt."""

    index: int  # Its place among the candidates as they were given, from 0.
    candidate: str | list[int]  # As it was given.
    logprob: float  # The sum over its tokens.
    probability: float  # Its share of the probability that all the candidates have together.
    is_greedy: bool  # Whether greedy decoding would write it.
    ids: list[int]
    token_logprobs: list[float]
    top_logprobs: list[list[Token]]  # The likeliest tokens in the place of each of its own, if they were asked for.
