"""Plays episodes: the model answers a prompt and, with tools or an environment, goes on for several turns.

A batch's episodes take their turns in rounds. So the sampler's calls do not depend on how long any tool takes, and a
resumed run samples exactly the same tokens.
"""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.chat.messages import Message
from maxdeck.engine.data.media.placeholders import MediaReader
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.infer.chat.chat_format import ChatFormat, ChatOptions, ChatTurn
from maxdeck.engine.infer.chat.continuation import next_turn, with_calls
from maxdeck.engine.infer.chat.reply_parser import ReplyParser
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest
from maxdeck.engine.infer.sampler import Sampling
from maxdeck.engine.rl.config import RlConfig
from maxdeck.engine.rl.environments import EnvironmentFile, Session
from maxdeck.engine.rl.prompts import Prompt

Complete = Callable[[Sequence[GenerationRequest]], Iterable[GenerationReply]]


@dataclass
class Episode:
    """Holds what followed one prompt."""

    prompt: Prompt
    text: str = ""  # The model's last turn.
    tokens: list[int] = field(default_factory=list)  # The model's, with those of observations between its turns.
    logprobs: list[float | None] = field(default_factory=list)  # The sampler's, or None for an observation's token.
    messages: list[Message] = field(default_factory=list)  # The turns after the prompt.
    ending: Literal["stop", "length", "turns", "failed"] = "stop"
    error: str = ""  # Why it failed, or why a reward function failed on it. It then teaches nothing.
    tool_calls: int = 0
    tool_errors: int = 0
    environment: Any = None
    environment_reward: float | None = None
    routes: np.ndarray | None = None

    @property
    def is_truncated(self) -> bool:
        """Returns whether it was ended by the limit on tokens or on turns."""
        return self.ending in ("length", "turns")

    def add_reward(self, reward: float | None) -> None:
        """Adds to the environment's reward."""
        if reward is not None:
            self.environment_reward = (self.environment_reward or 0.0) + reward


class _Call(NamedTuple):
    what: str
    future: Future[Any]
    deadline: float


class _CallFailedError(Exception):
    pass


_Turns = Generator[GenerationRequest | _Call, Any, None]  # It is sent each request's reply, and each call's result.


class Player:
    """Plays episodes with the job's tools and environment, if it has any."""

    def __init__(self, config: Config, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
        self._settings = config.section(RlConfig)
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._length = config.data.max_target_length or 0
        self._most_tokens = self._length - config.decode.max_prefill_predict_length
        path = self._settings.environment_path
        self.file = EnvironmentFile(path) if path else None
        if path and not tokenizer.has_chat_template:
            raise InputError("environment_path needs a chat template, and the model has none. Set chat_template_path.")
        self._chat = ChatFormat(MediaReader.of(config, tokenizer), stop_ids)
        self._sessions: list[Session] = []

    def play(self, prompts: Sequence[Prompt], sampling: Sampling, seed: int, complete: Complete) -> list[Episode]:
        """Returns an episode for each prompt. Their environments stay open for the rewards, until `close`."""
        episodes = [Episode(prompt) for prompt in prompts]
        blank = GenerationRequest([], 0, sampling, self._stop_ids, seed=seed)
        play = self._with_environment if self.file else self._single_turn
        running = {n: play(episode, replace(blank, stream=n)) for n, episode in enumerate(episodes)}
        awaited: dict[int, Any] = {}

        def resume(number: int, result: Any) -> None:
            try:
                awaited[number] = running[number].send(result)
            except StopIteration:
                awaited.pop(number, None)

        for number in running:
            resume(number, None)
        while awaited:
            calls = {number: each for number, each in awaited.items() if isinstance(each, _Call)}
            for number, call in calls.items():
                try:
                    resume(number, self._result_of(call))
                except _CallFailedError as error:
                    episodes[number].ending = "failed"
                    episodes[number].error = str(error)
                    del awaited[number]
            if not calls:
                for number, reply in zip([*awaited], complete([*awaited.values()]), strict=True):
                    resume(number, reply)
        return episodes

    def close(self) -> None:
        """Closes the environments of the episodes that have been played."""
        while self._sessions:
            self._sessions.pop().close()

    def _single_turn(self, episode: Episode, blank: GenerationRequest) -> _Turns:
        yield from self._sample(episode, blank)
        episode.messages.append({"role": "assistant", "content": episode.text})

    def _with_environment(self, episode: Episode, blank: GenerationRequest) -> _Turns:
        assert self.file is not None
        session = Session(self.file)
        self._sessions.append(session)
        observation = yield self._start("reset", session, partial(session.reset, episode.prompt.row))
        episode.environment = session.environment
        options = ChatOptions(self.file.tools, needs_call=True, template_variables=episode.prompt.variables or {})
        turn = self._chat.turn(_with_observation(episode.prompt.messages, observation), options)
        episode.prompt = episode.prompt._replace(ids=turn.prompt.ids)
        if self._room(episode) < 1:
            episode.ending = "failed"
            episode.error = f"with its tools and observation, the prompt fills max_target_length={self._length}"
            return
        for turns_left in reversed(range(self._settings.max_turns)):
            reply = yield from self._sample(episode, replace(blank, stop_ids=turn.stop_ids))
            observations = yield from self._respond(episode, session, self._parsed(reply, turn), turns_left > 0)
            if not observations:
                break
            turn = next_turn(self._chat, options, episode.messages[-1], observations)
            if not turns_left or len(turn.prompt.ids) >= self._room(episode):
                episode.ending = "length" if turns_left else "turns"
                break
            episode.messages += observations
            episode.tokens += turn.prompt.ids
            episode.logprobs += [None] * len(turn.prompt.ids)
        episode.add_reward((yield self._start("get_reward", session, session.final_reward)))

    def _sample(self, episode: Episode, blank: GenerationRequest) -> Generator[GenerationRequest, Any, GenerationReply]:
        prompt = episode.prompt.ids + episode.tokens
        reply: GenerationReply = yield replace(blank, prompt=prompt, max_new_tokens=self._room(episode))
        has_stopped = reply.finish_reason == "stop"
        episode.text = self._tokenizer.decode(reply.ids[: -1 if has_stopped else None])
        episode.tokens += reply.ids
        episode.logprobs += [token.tempered_logprob for token in reply.tokens]
        episode.routes = reply.routes
        episode.ending = "stop" if has_stopped else "length"
        return reply

    def _parsed(self, reply: GenerationReply, turn: ChatTurn) -> ReplyParser:
        form = turn.reply_format
        hidden = {*(form.hidden_ids or ()), *turn.stop_ids}
        shown = [token for token in reply.ids if token not in hidden]
        parser = ReplyParser(form)
        parser.add(self._tokenizer.decode(shown, keep_special=form.hidden_ids is not None), is_last=True)
        return parser

    def _respond(
        self, episode: Episode, session: Session, reply: ReplyParser, has_turns_left: bool
    ) -> Generator[_Call, Any, list[Message]]:
        """Adds the model's message to the episode, and returns what answers it. No answer ends the episode."""
        assert self.file is not None
        message = with_calls(reply.content, reply.calls, episode.tool_calls)
        episode.messages.append(message | ({"reasoning_content": reply.reasoning} if reply.reasoning else {}))
        if episode.ending == "length":
            return []
        if reply.calls and not has_turns_left:
            episode.ending = "turns"
            return []
        if reply.calls:
            results = yield self._start("a tool", session, partial(session.call_tools, reply.calls))
            episode.tool_calls += len(results)
            episode.tool_errors += sum(result.is_error for result in results)
            return [
                {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": result.text}
                for call, result in zip(message["tool_calls"], results, strict=True)
            ]
        if not self.file.has_step:
            return []
        outcome = yield self._start("step", session, partial(session.step, reply.content))
        episode.add_reward(outcome.reward)
        return [] if outcome.is_done else [{"role": "user", "content": outcome.observation}]

    def _room(self, episode: Episode) -> int:
        return min(self._most_tokens, self._length - len(episode.prompt.ids)) - len(episode.tokens)

    def _start(self, what: str, session: Session, work: Callable[[], Any]) -> _Call:
        return _Call(what, session.submit(work), time.monotonic() + self._settings.tool_timeout_seconds)

    def _result_of(self, call: _Call) -> Any:
        if not wait([call.future], max(0, call.deadline - time.monotonic())).done:
            raise _CallFailedError(
                f"{call.what} took over tool_timeout_seconds={self._settings.tool_timeout_seconds:g}"
            )
        if error := call.future.exception():
            raise _CallFailedError(f"{call.what} raised {type(error).__name__}: {first_line(error)}")
        return call.future.result()


def _with_observation(messages: Sequence[Message], observation: str) -> list[Message]:
    """Appends an environment's first observation to the user's last message, as TRL does."""
    *earlier, last = messages
    return [*earlier, last | {"content": last["content"] + observation}] if observation else [*messages]
