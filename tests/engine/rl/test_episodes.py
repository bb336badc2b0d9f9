"""Episodes with a scripted model. Their tokens are judged by the published chat templates."""

import json
from pathlib import Path

import pytest

from chat_templates import chat_format, published
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.chat.chat_format import ChatOptions
from maxdeck.engine.infer.requests import GenerationReply, ScoredToken
from maxdeck.engine.infer.sampler import Sampling
from maxdeck.engine.rl.environments import EnvironmentFile
from maxdeck.engine.rl.episodes import Player
from maxdeck.engine.rl.prompts import Prompt

QUESTION = [{"role": "user", "content": "Which city?"}]
TOOLS = '''
import asyncio, sqlite3, threading

_meeting = threading.Barrier(3)

async def city(code: str) -> str:
    """Finds a city.

    Args:
        code: Its airport's code.
    """
    await asyncio.sleep(3600 if code == "slow" else 0)
    return {"OSL": "Oslo 東京"}[code]

class Notes:
    def reset(self, number):
        self._table = sqlite3.connect(":memory:")  # It refuses any other thread.
        self.number = 6 // number
        return " Be brief."

    def meet(self) -> int:
        """Waits for two other episodes."""
        _meeting.wait(60)
        return self._table.execute("select 7").fetchone()[0]

    def get_reward(self):
        return self.number
'''
GAME = """
from types import SimpleNamespace

class Game:
    def reset(self, **row):
        return SimpleNamespace(observation=None)

    def step(self, action):
        if action == "gym":
            return "Once more.", 0.5, False, False, {"steps": 1}
        return SimpleNamespace(observation="No.", reward=2, done=action == "end")
"""


def played(template, source, scripts, numbers=None, stop="<|im_end|>", awaited=None, **keys):
    """Each script has the texts of one episode's turns. Returns the episodes, the chat format and the player."""
    chat = chat_format(published(template))
    tokenizer = chat.reader.tokenizer
    tokenizer.inner.add_tokens([stop], special_tokens=True)
    tokenizer.size = len(tokenizer.inner)
    Path("environment.py").write_text(source)
    keys = {"use_rl": True, "environment_path": "environment.py", "max_target_length": 9000} | keys
    player = Player(merge_settings({}, keys), tokenizer, tokenizer.encode(stop))
    turns = [iter(script) for script in scripts]

    def complete(requests):
        for request in requests:
            ids = tokenizer.encode(next(turns[request.stream]))[: request.max_new_tokens]
            tokens = [ScoredToken(token, -1, True, [], -1) for token in ids]
            yield GenerationReply(request, tokens, finish_reason="stop" if ids[-1] in request.stop_ids else "length")

    prompts = [Prompt("here", [], "", {"number": n}, None, QUESTION) for n in numbers or [1] * len(scripts)]
    episodes = [player.start(prompt, Sampling(), 0, stream) for stream, prompt in enumerate(prompts)]
    if awaited is None:
        player.finish_in_rounds(episodes, complete)
    else:
        player.finish_asynchronously([episodes[awaited]], complete)
    return episodes, chat, player


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call><|im_end|>"


@pytest.mark.parametrize(
    ("template", "first", "last"),
    [
        ("qwen2_5", call("city", code="OSL"), "Oslo<|im_end|>"),
        ("llama3_1", '{"name": "city", "parameters": {"code": "OSL"}}<|eot_id|>', "Oslo<|eot_id|>"),
        ("mistral_medium_3_5", '[TOOL_CALLS]city[ARGS]{"code": "OSL"}<eos>', "Oslo<eos>"),
        (
            "gptoss",
            ' to=functions.city<|channel|>commentary json<|message|>{"code": "OSL"}<|call|>',
            "<|channel|>final<|message|>Oslo<|return|>",
        ),
    ],
)
def test_an_episodes_tokens_are_what_the_template_writes(template, first, last):
    (episode,), chat, player = played(template, TOOLS, [[first, last]], stop=last[last.rindex("<") :])
    assert [message["content"] for message in episode.messages] == ["", "Oslo 東京", "Oslo"]
    asked, result = episode.messages[:2]
    asked["tool_calls"][0]["function"]["arguments"] = '{"code": "OSL"}'
    conversation = [{"role": "user", "content": "Which city? Be brief."}, asked, result]
    tokenizer = chat.reader.tokenizer
    expected = chat.turn(conversation, ChatOptions(player.file.tools)).prompt.ids + tokenizer.encode(last)
    assert episode.prompt.ids + episode.tokens == expected
    learned = [token for token, logprob in zip(episode.tokens, episode.logprobs, strict=True) if logprob is not None]
    assert learned == tokenizer.encode(first) + tokenizer.encode(last)
    assert (episode.ending, episode.environment_reward) == ("stop", 6)


def test_episodes_run_together_and_a_fault_costs_only_its_own():
    end = "Done<|im_end|>"
    scripts = [[call("meet"), end]] * 3 + [[call("city", code="slow")], [call("city", code="?"), call("no"), end], []]
    episodes, _, _ = played("qwen2_5", TOOLS, scripts, [1, 2, 3, 1, 1, 0], tool_timeout_seconds=3)
    assert [each.environment_reward for each in episodes] == [6, 3, 2, None, 6, None]
    assert [each.messages[1]["content"] for each in episodes[:3]] == ["7"] * 3
    assert "a tool took over tool_timeout_seconds=3" in episodes[3].error
    assert episodes[4].messages[1]["content"] == "Error: KeyError: '?'"
    assert (episodes[4].tool_calls, episodes[4].tool_errors, episodes[4].error) == (2, 2, "")
    assert "reset raised ZeroDivisionError" in episodes[5].error


def test_an_asynchronous_episode_does_not_wait_for_anothers_tool():
    end = "Done<|im_end|>"
    scripts = [[call("city", code="slow")], [call("city", code="OSL"), call("city", code="OSL"), end]]
    (waiting, finished), _, _ = played("qwen2_5", TOOLS, scripts, awaited=1, tool_timeout_seconds=120)
    assert (finished.text, finished.tool_calls, finished.environment_reward) == ("Done", 2, 6)
    assert (len(waiting.messages), waiting.error) == (1, "")
    (waiting,), _, _ = played("qwen2_5", TOOLS, scripts[:1], awaited=0, tool_timeout_seconds=1)
    assert "a tool took over" in waiting.error


def test_steps_and_the_limits_on_turns_and_tokens():
    scripts = [
        [f"{text}<|im_end|>" for text in texts] for texts in (["gym", "end"], ["a"] * 3, ["a" * 140], ["a" * 200])
    ]
    keys = {"max_turns": 3, "max_target_length": 1150, "max_prefill_predict_length": 1000}
    episodes, chat, _ = played("qwen2_5", GAME, scripts, **keys)
    endings = [(each.ending, each.environment_reward) for each in episodes]
    assert endings == [("stop", 2.5), ("turns", 6), ("length", 2), ("length", None)]
    assert chat.reader.tokenizer.decode(episodes[0].tokens, keep_special=True) == (
        "gym<|im_end|>\n<|im_start|>user\nOnce more.<|im_end|>\n<|im_start|>assistant\nend<|im_end|>"
    )
    assert [len(each.tokens) for each in episodes[2:]] == [141, 150]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def f(x): ...", "f cannot be described to the model"),
        ("x = 1", "defines no function"),
        ("class A:\n    def reset(self): ...\nclass B(A): ...", "several classes with `reset`: A, B"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(source, words):
    Path("environment.py").write_text(source)
    with pytest.raises(InputError, match=words):
        EnvironmentFile("environment.py")
