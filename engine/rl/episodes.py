"""Plays episodes: the model answers a prompt and, with tools or an environment, goes on for several turns.

In a synchronous run, a batch's episodes take their turns in rounds. So the sampler's calls do not depend on how long
any tool takes, and a resumed run samples exactly the same tokens. In an asynchronous run, an episode goes on as soon as
its call has returned.
"""

import base64
import io
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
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


@dataclass(eq=False)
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
    reward_model_score: float | None = None
    routes: np.ndarray | None = None

    @property
    def turns(self) -> list[Message]:
        """Returns the messages after the prompt. An episode that was made up has only its text."""
        return self.messages or [{"role": "assistant", "content": self.text}]

    @property
    def is_truncated(self) -> bool:
        """Returns whether it was ended by the limit on tokens or on turns."""
        return self.ending in ("length", "turns")

    def add_reward(self, reward: float | None) -> None:
        """Adds to the environment's reward."""
        if reward is not None:
            self.environment_reward = (self.environment_reward or 0.0) + reward

    def to_json(self) -> dict[str, Any]:
        """Returns what another host needs of a scored episode. It has the prompt, but an environment may add to it."""
        routes = io.BytesIO()
        if self.routes is not None:
            np.save(routes, self.routes)
        return vars(self) | {
            "prompt": self.prompt.ids,
            "environment": None,
            "routes": base64.b64encode(routes.getvalue()).decode(),
        }

    @staticmethod
    def from_json(prompt: Prompt, fields: dict[str, Any]) -> "Episode":
        """Reverses `to_json`."""
        routes = np.load(io.BytesIO(base64.b64decode(fields["routes"]))) if fields["routes"] else None
        return replace(Episode(**fields), prompt=prompt._replace(ids=fields["prompt"]), routes=routes)


class _Call(NamedTuple):
    what: str
    future: Future[Any]
    deadline: float

    @property
    def seconds_left(self) -> float:
        return 0 if self.future.done() else max(0, self.deadline - time.monotonic())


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
        self._sessions: dict[Episode, Session] = {}
        self._turns: dict[Episode, _Turns] = {}
        self._awaited: dict[Episode, GenerationRequest | _Call] = {}

    def start(self, prompt: Prompt, sampling: Sampling, seed: int, stream: int) -> Episode:
        """Starts an episode, which one of the methods that finish episodes then plays."""
        episode = Episode(prompt)
        blank = GenerationRequest([], 0, sampling, self._stop_ids, seed=seed, stream=stream, media=prompt.media)
        self._turns[episode] = (self._with_environment if self.file else self._single_turn)(episode, blank)
        self._resume(episode, None)
        return episode

    def finish_in_rounds(self, episodes: Sequence[Episode], complete: Complete) -> None:
        """Plays these episodes to their end. All wait for their calls, and then all sample."""
        while running := [episode for episode in episodes if episode in self._awaited]:
            if calls := self._calls(running):
                for episode, call in calls.items():
                    wait([call.future], call.seconds_left)
                    self._end_call(episode, call)
            else:
                self._sample_turns(running, complete)

    def finish_asynchronously(self, episodes: Sequence[Episode], complete: Complete) -> None:
        """Plays all started episodes, until these have ended and all others wait for a call."""
        while True:
            calls = self._calls(self._awaited)
            if ended := {episode: call for episode, call in calls.items() if not call.seconds_left}:
                for episode, call in ended.items():
                    self._end_call(episode, call)
            elif sampling := [episode for episode in self._awaited if episode not in calls]:
                self._sample_turns(sampling, complete)
            elif any(episode in calls for episode in episodes):
                seconds = min(call.seconds_left for call in calls.values())
                wait([call.future for call in calls.values()], seconds, FIRST_COMPLETED)
            else:
                return

    def close(self, episodes: Iterable[Episode] | None = None) -> None:
        """Closes the environments of these episodes, or of all. They stay open until then, for the rewards."""
        for episode in [*self._turns] if episodes is None else episodes:
            self._turns.pop(episode, None)
            self._awaited.pop(episode, None)
            if session := self._sessions.pop(episode, None):
                session.close()

    def _calls(self, episodes: Iterable[Episode]) -> dict[Episode, _Call]:
        return {episode: call for episode in episodes if isinstance(call := self._awaited[episode], _Call)}

    def _resume(self, episode: Episode, result: Any) -> None:
        try:
            self._awaited[episode] = self._turns[episode].send(result)
        except StopIteration:
            self._awaited.pop(episode, None)

    def _sample_turns(self, episodes: Sequence[Episode], complete: Complete) -> None:
        requests: list[Any] = [self._awaited[episode] for episode in episodes]
        for episode, reply in zip(episodes, complete(requests), strict=True):
            self._resume(episode, reply)

    def _end_call(self, episode: Episode, call: _Call) -> None:
        """Gives the episode its call's result. It fails instead if the call has raised, or is still running."""
        if not call.future.done():
            episode.error = f"{call.what} took over tool_timeout_seconds={self._settings.tool_timeout_seconds:g}"
        elif error := call.future.exception():
            episode.error = f"{call.what} raised {type(error).__name__}: {first_line(error)}"
        else:
            self._resume(episode, call.future.result())
            return
        episode.ending = "failed"
        del self._awaited[episode]

    def _single_turn(self, episode: Episode, blank: GenerationRequest) -> _Turns:
        yield from self._sample(episode, blank)
        episode.messages.append({"role": "assistant", "content": episode.text})

    def _with_environment(self, episode: Episode, blank: GenerationRequest) -> _Turns:
        assert self.file is not None
        session = self._sessions[episode] = Session(self.file)
        observation = yield self._call("reset", session, partial(session.reset, episode.prompt.row))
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
        episode.add_reward((yield self._call("get_reward", session, session.final_reward)))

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
            results = yield self._call("a tool", session, partial(session.call_tools, reply.calls))
            episode.tool_calls += len(results)
            episode.tool_errors += sum(result.is_error for result in results)
            return [
                {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": result.text}
                for call, result in zip(message["tool_calls"], results, strict=True)
            ]
        if not self.file.has_step:
            return []
        outcome = yield self._call("step", session, partial(session.step, reply.content))
        episode.add_reward(outcome.reward)
        return [] if outcome.is_done else [{"role": "user", "content": outcome.observation}]

    def _room(self, episode: Episode) -> int:
        return min(self._most_tokens, self._length - len(episode.prompt.ids)) - len(episode.tokens)

    def _call(self, what: str, session: Session, work: Callable[[], Any]) -> _Call:
        return _Call(what, session.submit(work), time.monotonic() + self._settings.tool_timeout_seconds)


def _with_observation(messages: Sequence[Message], observation: str) -> list[Message]:
    """Appends an environment's first observation to the user's last message, as TRL does."""
    *earlier, last = messages
    return [*earlier, last | {"content": last["content"] + observation}] if observation else [*messages]
