"""Loads the tools and the environment class of a user's file, and runs each episode's calls in a thread of its own."""

import asyncio
import inspect
import math
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any, NamedTuple

from maxdeck.engine.errors import InputError, first_line, short_list
from maxdeck.engine.infer.chat.syntaxes import ToolCall
from maxdeck.engine.infer.chat.tools import Tool
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.user_code import call_by_name, run_file

_NOT_TOOLS = ("reset", "step", "get_reward", "close")


class Outcome(NamedTuple):
    """Holds what an environment's `step` returned."""

    observation: str
    reward: float | None
    is_done: bool


class ToolResult(NamedTuple):
    """Holds what a tool call gave, or the error that the model is told instead."""

    text: str
    is_error: bool


class EnvironmentFile:
    """Holds what `environment_path` defines: tool functions, an environment class, or both."""

    def __init__(self, path: str) -> None:
        given = f"environment_path={path}"
        module = run_file(local_path(path), given)
        own = [x for name, x in vars(module).items() if name[0] != "_" and _module_of(x) == module.__name__]
        classes = [x for x in own if inspect.isclass(x) and hasattr(x, "reset")]
        if len(classes) > 1:
            names = short_list(each.__name__ for each in classes)
            raise InputError(f"{given} has several classes with `reset`: {names}. Begin the others' names with _.")
        self.factory: Any = classes[0] if classes else None
        functions = [x for x in own if inspect.isfunction(x) and "completions" not in inspect.signature(x).parameters]
        self.functions = {function.__name__: function for function in getattr(module, "TOOLS", functions)}
        members = inspect.getmembers(self.factory, inspect.isfunction) if self.factory else []
        methods = {name: x for name, x in members if name[0] != "_" and name not in _NOT_TOOLS}
        self.tools = [_described(function, given) for function in (self.functions | methods).values()]
        if not self.tools and not self.factory:
            raise InputError(f"{given} defines no function to use as a tool, and no class with a `reset` method.")

    @property
    def has_step(self) -> bool:
        """Returns whether the environment answers the model's plain messages."""
        return hasattr(self.factory, "step")

    @property
    def gives_rewards(self) -> bool:
        """Returns whether the environment scores its episodes."""
        return self.has_step or hasattr(self.factory, "get_reward")

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        """Returns the one event loop for async calls, since an async client is bound to its first."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="async tools", daemon=True).start()
        return loop


def _module_of(value: Any) -> str | None:
    return value.__module__ if inspect.isfunction(value) or inspect.isclass(value) else None


def _described(function: Callable[..., Any], given: str) -> Tool:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return Tool.of(get_json_schema(function)["function"])
    except Exception as error:  # Its exceptions have no common base.
        raise InputError(
            f"In {given}, {function.__name__} cannot be described to the model: {first_line(error)}. A tool needs type "
            "hints, and a docstring with an Args section. If it is no tool, begin its name with _."
        ) from error


class Session:
    """Holds one episode's environment. Its methods run in one thread, as objects such as SQLite's connections need."""

    def __init__(self, file: EnvironmentFile) -> None:
        self.environment: Any = None
        self._file = file
        self._loop = file.loop
        self._work = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        threading.Thread(target=self._serve, name="episode", daemon=True).start()  # A tool may never return.

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        """Starts `work` in the session's thread."""
        future = Future[Any]()
        self._work.put((work, future))
        return future

    def close(self) -> None:
        """Closes the environment and ends the thread, once its current call has returned."""
        if hasattr(self.environment, "close"):
            self.submit(lambda: self._awaited(self.environment.close()))
        self._work.put(None)

    def reset(self, row: Mapping[str, Any]) -> str:
        """Creates the environment, and returns its first observation."""
        if not self._file.factory:
            return ""
        self.environment = self._file.factory()
        result = self._awaited(call_by_name(self.environment.reset, dict(row)))
        observation = result[0] if isinstance(result, tuple) else getattr(result, "observation", result)
        return "" if observation is None else str(observation)

    def call_tools(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        """Makes the calls in order."""
        return [self._call_tool(call) for call in calls]

    def step(self, action: str) -> Outcome:
        """Gives the model's message to the environment. It reads the results of Gym and of OpenEnv."""
        result = self._awaited(self.environment.step(action))
        if not isinstance(result, tuple):
            result = getattr(result, "observation", result), result.reward, result.done
        observation, reward, *endings = result
        is_done = any(ending for ending in endings if not isinstance(ending, dict))
        return Outcome(str(observation), _finite(reward), is_done)

    def final_reward(self) -> float | None:
        """Returns what the environment's `get_reward` gives, if it has one."""
        has_reward = hasattr(self.environment, "get_reward")
        return _finite(self._awaited(self.environment.get_reward())) if has_reward else None

    def _call_tool(self, call: ToolCall) -> ToolResult:
        names = [tool.name for tool in self._file.tools]
        if call.name not in names:
            return ToolResult(f"Error: there is no tool called {call.name}.", True)
        function = getattr(self.environment, call.name, None) or self._file.functions[call.name]
        try:
            return ToolResult(str(self._awaited(function(**call.arguments))), False)
        except (Exception, SystemExit) as error:  # Usually the model's arguments are wrong, and it can try again.
            return ToolResult(f"Error: {type(error).__name__}: {error}", True)

    def _awaited(self, result: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(result, self._loop).result() if inspect.iscoroutine(result) else result

    def _serve(self) -> None:
        for work, future in iter(self._work.get, None):
            try:
                future.set_result(work())
            except Exception as error:  # The user's code raises what it likes.
                future.set_exception(error)


def _finite(reward: Any) -> float | None:
    if reward is not None and not math.isfinite(reward):
        raise ValueError("a reward should be a finite number, or None")
    return None if reward is None else float(reward)
