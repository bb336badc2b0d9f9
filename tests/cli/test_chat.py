"""`maxdeck chat` from a pipe and in a terminal, and `maxdeck decode`."""

import io
import json
import sys
from pathlib import Path

import pytest
from references import save_chat_model, their_greedy
from rich.console import Console

from maxdeck.tui.render.chat import Tail, side_by_side
from pseudo_terminal import INSTALLED, Terminal
from support import TINY, maxdeck, refused, write_sentences
from tool_model import MESSAGES, TOOLS, save_tool_model

GREEDY = ("--temperature", 0, "--max-new-tokens", 8)


def piped(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def saved(path="talk.jsonl"):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def test_each_of_two_models_answers_its_own_conversation(monkeypatch):
    models = {name: save_chat_model(name, seed) for seed, name in enumerate("ab")}
    piped(monkeypatch, "\ufeffforget\n/new\nHi 🙂\r\n\nwrong\n/undo\nMore\n/save talk.jsonl\n/quit\nunread\n")
    Path("talk.jsonl").write_text('{"mine": 1}')
    assert maxdeck("chat", "a", "b", "--system", "Be brief.", *GREEDY, "dtype=float32").out.startswith("a: ")
    assert saved()[0] == {"mine": 1} and [row["model"] for row in saved()[1:]] == ["a", "b"]
    for row in saved()[1:]:
        (model, tokenizer), messages = models[row["model"]], row["messages"]
        assert [message["content"] for message in [messages[0], *messages[1::2]]] == ["Be brief.", "Hi 🙂", "More"]
        for turn in (2, 4):
            ids = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            assert messages[turn]["content"] == tokenizer.decode(their_greedy(model, ids, 8), skip_special_tokens=True)


def test_json_events_have_the_same_answers_and_a_bad_message_ends_nothing(monkeypatch):
    save_chat_model("model")
    chat = ["chat", "model", *GREEDY, "max_target_length=64"]
    piped(monkeypatch, "Hi\n/new\n" + "long " * 30 + '\n{"message": "Hi"}\n/save talk.jsonl\n')
    result = maxdeck(*chat, "--json")
    events = [event for event in result.rows() if event["type"] != "partial"]
    assert [event["type"] for event in events] == ["ready", "answer", *["ready"] * 3, "answer", "ready", "ready"]
    assert "context of model has 64" in result.err and events[1]["tokens"] == [8]
    assert events[1]["texts"] == events[5]["texts"] == [saved()[0]["messages"][1]["content"]]


def test_a_full_context_drops_old_turns_and_a_message_that_cannot_fit_is_refused(monkeypatch):
    save_chat_model("model")
    piped(monkeypatch, "a fairly long question\n" * 3 + "long " * 30)
    result = maxdeck("chat", "model", *GREEDY, "max_target_length=64", code=2)
    assert "no longer sees the oldest turns" in result.err and "context of model has 64" in result.err
    assert "Two models" in refused("chat", "model", "model", "model")


def test_reasoning_and_calls_are_shown_and_results_continue_the_turn(monkeypatch):
    save_tool_model("model")
    Path("tools.json").write_text(json.dumps(TOOLS))
    chat = ("chat", "model", "--tools", "tools.json", "--temperature", 0, "dtype=float32")
    lines = "Where is it warm?\n/result Snow\n/result Sun\n/save talk.jsonl\n/undo\n/save talk.jsonl\n/result More\n"
    piped(monkeypatch, lines)
    result = maxdeck(*chat, code=2)
    calls = "".join(f'\n```\nweather({{"city": "{city}"}})\n```\n' for city in ("Oslo", "Lima"))
    assert result.out == f"> Hm.\n> Ask.\n{calls}> Clear.\n\nGo to Peru.\n" and "No tool call is waiting" in result.err
    whole, undone = saved()
    assert whole["tools"] == TOOLS and whole["messages"][-1] == MESSAGES[-1] and not undone["messages"]
    assert [x["tool_call_id"] for x in whole["messages"][2:4]] == [x["id"] for x in whole["messages"][1]["tool_calls"]]
    piped(monkeypatch, "Where is it warm?\n")
    (event,) = (event for event in maxdeck(*chat, "--json").rows() if event["type"] == "answer")
    assert event["finish_reasons"] == ["tool_calls"] and event["messages"][0]["reasoning_content"] == "Hm.\nAsk."


def test_bad_tools_are_refused():
    save_chat_model("model")
    for text, cause in [
        ("{", "Invalid JSON"),
        ('[{"name": "a"}]', "at 0.type"),
        (json.dumps(TOOLS * 2), "same name"),
        (json.dumps(TOOLS), "takes no tools"),
    ]:
        Path("tools.json").write_text(text)
        assert cause in refused("chat", "model", "--tools", "tools.json")
    assert "Cannot read" in refused("chat", "model", "--tools", "gone.json")


def test_answers_are_markdown_and_nothing_else():
    console = Console(width=60, height=6, file=io.StringIO(), force_terminal=True, record=True)
    console.print(side_by_side(["[red]a", "b"], ["**bold** <think>\x1b[2J [x]&#x202e;", "<div>\n\n- one"]))
    text = console.export_text()
    assert "**" not in text and "\x1b[2J" not in console.file.getvalue() and "\u202e" not in text
    assert all(part in text for part in ("[red]a", "bold <think>", "[x]", "<div>", "• one"))
    console.print(Tail(side_by_side(["a"], ["\n".join(f"- item {n}" for n in range(20))])))
    assert console.export_text().split()[2::3] == ["16", "17", "18", "19"]


@pytest.mark.slow
def test_in_a_terminal_an_answer_can_be_stopped_and_a_line_recalled():
    save_chat_model("model", eos_token_id=None)
    options = ("--max-new-tokens", 10**5, "max_target_length=60000", "--temperature", 0)
    with Terminal(INSTALLED, "chat", "model", *options) as terminal:
        terminal.expect("Ctrl-C stops an answer")
        terminal.answer("hello\r")
        while "\ufffd" not in terminal.text:
            terminal.expect("\ufffd")
        terminal.type("\x03")
        terminal.expect("tokens, stopped")
        terminal.answer("\x1b[A")
        terminal.expect("> hello")
        terminal.type("\x15/save talk.jsonl\r")
        terminal.expect("Saved to")
        terminal.answer("\x04")
        assert terminal.exit_code() == 0
    assert saved()[0]["messages"][1]["content"]


def test_decode_takes_maxtexts_keys():
    model, tokenizer = save_chat_model("model")
    job = ("decode", "load_parameters_path=model", "prompt=I love to", "max_prefill_predict_length=16")
    job, expected = (*job, "max_target_length=28"), their_greedy(model, tokenizer.encode("I love to"), 12)
    assert maxdeck(*job, "--json").rows()[0]["output_ids"] == expected
    assert maxdeck(*job).out.startswith("Input `I love to` -> `")
    drawn = (*job, "--json", "decode_sampling_temperature=5")
    assert maxdeck(*drawn, "decode_sampling_strategy=weighted").rows()[0]["output_ids"] != expected
    for keys in (("topk", "decode_sampling_top_k=1"), ("nucleus", "decode_sampling_nucleus_p=0")):
        assert maxdeck(*drawn, f"decode_sampling_strategy={keys[0]}", keys[1]).rows()[0]["output_ids"] == expected
    assert "temperature has no effect" in maxdeck(*drawn).err
    assert "needs decode_sampling_top_k" in refused(*job, "decode_sampling_strategy=topk")
    assert "the prompt's 10 tokens" in refused(*job, "max_prefill_predict_length=4")
    assert "no weights" in refused("decode", "model_name=gpt3-52k")


def test_decode_finds_the_run_of_a_jobs_config():
    job = (*TINY, f"dataset_path={write_sentences()}", "run_name=r", "steps=2")
    maxdeck("train", *job)
    expected = maxdeck("generate", "r", "--prompt", "the", "--max-new-tokens", 24, "--json").rows()
    for config in (job, ["runs/r/config.yml"]):
        assert maxdeck("decode", *config, "prompt=the", "max_prefill_predict_length=8", "--json").rows() == expected
