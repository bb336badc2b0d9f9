"""Tool calls and reasoning in each family's syntax, judged by its published chat template and by jsonschema."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from chat_templates import chat_format, published
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.chat.chat_format import ChatOptions
from maxdeck.engine.infer.chat.grammars import GrammarCompiler
from maxdeck.engine.infer.chat.history import for_templates
from maxdeck.engine.infer.chat.reply_parser import ParsedReply, ReplyParser
from maxdeck.engine.infer.chat.tools import Tool
from maxdeck.engine.infer.detokenizer import Detokenizer
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest, ScoredToken

jsonschema = pytest.importorskip("jsonschema")

SYNTAXES = {
    "qwen2_5": "Hermes",
    "qwen3": "Hermes",
    "qwen3_thinking_2507": "Hermes",
    "qwen3_coder": "Qwen XML",
    "qwen3_coder_v2": "Qwen XML",
    "qwen3_5_think": "Qwen XML",
    "qwen3_5_nothink": "Qwen XML",
    "qwen3_6": "Qwen XML",
    "llama3_1": "Llama",
    "llama3_2": "Llama",
    "mistral_7b_v0_3": "Mistral list",
    "mistral_nemo": "Mistral list",
    "mistral_medium_3_5": "Mistral",
    "gemma4": "Gemma",
    "gemma4_v10": "Gemma",
    "gemma4_v5": "Gemma",
    "gptoss": "Harmony",
    "deepseekv3_v2": "DeepSeek V3",
    "deepseekv3_v6": "DeepSeek V3.1",
    "deepseekv4_1_flash": "DeepSeek DSML",
    "glm4moe": "GLM",
    "glm4_7": "GLM",
}
ONE_OF_EACH = [*{syntax: name for name, syntax in SYNTAXES.items()}.values()]
PLACE = {
    "type": "object",
    "properties": {"lat": {"type": "number", "minimum": -90, "maximum": 90}, "tag": {"type": ["string", "null"]}},
    "required": ["lat"],
    "additionalProperties": False,
}
PROPERTIES = {
    "city": {"type": "string", "maxLength": 60},
    "code": {"type": "string", "minLength": 2},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "exact": {"type": "boolean"},
    "stops": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
    "unit": {"type": "string", "enum": ["C", "Celsius"]},
}
PARAMETERS = {
    "type": "object",
    "properties": {key: schema | {"description": key} for key, schema in PROPERTIES.items()},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"place": PLACE},
}
TOOLS = [Tool("get_weather", "Forecasts.", PARAMETERS, is_strict=True), Tool.of({"name": "get", "strict": True})]
ARGUMENTS = {
    "city": ' 東京 🙂 "a" \\n {x: [1]},\n\n<b>two</b> ',
    "code": "123",
    "days": 3,
    "exact": False,
    "stops": [{"lat": -1.5, "tag": None}, {"lat": 2, "tag": "true"}],
    "unit": "Celsius",
}
CALLS = [("get_weather", ARGUMENTS), ("get", {})]
QUESTION = [{"role": "user", "content": "Weather?"}]


def calling(calls, **fields):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    listed = [{"id": f"call_{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "content": "", **({"tool_calls": listed} if calls else {}), **fields}


def written_reply(chat, message, options):
    """Returns the turn, and what the template writes for the message after the prompt, without its last token."""
    turn = chat.turn(QUESTION, options)
    tokenizer = chat.reader.tokenizer
    variables = {"tools": [tool.definition() for tool in options.tools], **options.template_variables}
    whole = chat._form.render(for_templates([*QUESTION, message]), variables).partition("Weather?")[2]
    prompt = tokenizer.decode(turn.prompt.ids, keep_special=True).partition("Weather?")[2]
    assert whole.startswith(prompt)
    reply = whole.removeprefix(prompt).rstrip()
    for ending in [*chat._form.turn_ends, chat.call_syntax.turn_end]:
        reply = reply.removesuffix(ending)
    return turn, reply


def parsed(form, *pieces):
    parser = ReplyParser(form)
    for piece in pieces:
        parser.add(piece)
    parser.add("", is_last=True)
    return parser.reasoning, parser.content, parser.calls


def decoded(chat, turn, ids):
    """Returns the message that is read from a reply which grows as the decoder's does."""
    tokenizer = chat.reader.tokenizer
    reply = GenerationReply(GenerationRequest(turn.prompt.ids, len(ids), stop_ids=turn.stop_ids))
    text, reader = Detokenizer(tokenizer, turn.prompt.ids[-4:]), ParsedReply(reply, turn.reply_format, tokenizer)
    for token in ids:
        text.add(token, is_last=token in turn.stop_ids)
        reply.tokens.append(ScoredToken(token, 0, True, []))
        reply.text = text.text
        reader.message()
    reply.finish_reason = "stop"
    return reader.message()


def calls_in(message):
    return [(x["function"]["name"], json.loads(x["function"]["arguments"])) for x in message.get("tool_calls", ())]


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little"))


def is_accepted(grammar, chat, turn, text):
    matcher = grammar()
    for token in chat.reader.tokenizer.encode(text):
        if token not in allowed(matcher):
            return False
        matcher.accept(token)
    return turn.stop_ids[0] in allowed(matcher)


def assert_round_trip(chat):
    options = ChatOptions(TOOLS, template_variables={"enable_thinking": True})
    calls = CALLS if chat.call_syntax.is_parallel else CALLS[:1]
    turn, text = written_reply(chat, calling(calls, reasoning_content="Hm, <so>."), options)
    expected = ("Hm, <so>." if "Hm" in text else "", "", calls)
    assert all(parsed(turn.reply_format, text[:cut], text[cut:]) == expected for cut in range(len(text)))
    assert parsed(turn.reply_format, *text) == expected
    message = decoded(chat, turn, [*chat.reader.tokenizer.encode(text), turn.stop_ids[-1]])
    assert (message.get("reasoning_content", ""), message["content"], calls_in(message)) == expected


@pytest.mark.parametrize("name", SYNTAXES)
def test_calls_survive_a_round_trip_at_every_cut(name):
    chat = chat_format(published(name))
    assert chat.call_syntax.name == SYNTAXES[name]
    assert_round_trip(chat)


@pytest.mark.parametrize("name", SYNTAXES)
def test_the_template_gets_the_tools_and_their_history(name):
    chat = chat_format(published(name))
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"result{n}"} for n in range(2)]
    turn = chat.turn([*QUESTION, calling(CALLS, reasoning_content="Hm."), *results], ChatOptions(TOOLS))
    before, _, after = chat.reader.tokenizer.decode(turn.prompt.ids, keep_special=True).partition("Weather?")
    assert "Forecasts." in before and "result0" in after and "result1" in after
    assert after.count("get") - after.count("get_weather") > 0 and "東京" in after and '\\"days' not in after


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_6", "gptoss", "gemma4_v5", "mistral_medium_3_5", "glm4_7", "llama3_1"]
)
def test_reasoning_is_apart_from_an_answer_that_fits_a_schema(name):
    chat = chat_format(published(name))
    answer = '{"lat": 1.5}'
    turn, text = written_reply(chat, calling([], content=answer, reasoning_content="Hm."), ChatOptions(TOOLS))
    assert parsed(turn.reply_format, *text) == ("" if name == "llama3_1" else "Hm.", answer, [])
    grammar = GrammarCompiler(chat.reader.tokenizer).compile(turn.reply_format, turn.stop_ids, PLACE)
    assert is_accepted(grammar, chat, turn, text) and not is_accepted(grammar, chat, turn, text.replace("1.5", "91"))


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_whatever_a_forced_grammar_allows_is_a_valid_call(name, has_tokens):
    chat = chat_format(published(name), has_tokens=has_tokens)
    tokenizer = chat.reader.tokenizer
    turn = chat.turn(QUESTION, ChatOptions(TOOLS, needs_call=True))
    grammar = GrammarCompiler(tokenizer).compile(turn.reply_format, turn.stop_ids, forced=TOOLS)
    endings = [
        turn.reply_format.reasoning.closing,
        "\n</parameter>",
        "</arg_value>",
        '<|"|>',
        "</｜DSML｜ parameter>",
        '"',
    ]
    random = np.random.default_rng(0)
    names = set()
    for _ in range(8):
        matcher, ids, planned = grammar(), [], []
        while not ids or ids[-1] not in turn.stop_ids:
            assert len(ids) < 5000, tokenizer.inner.decode(ids[:500])
            options = allowed(matcher)
            if len(options) > 100 and not planned:  # Free text would never end by chance.
                planned = tokenizer.encode(random.choice(["a", "é "]) + random.choice(endings))
            planned = planned if planned and planned[0] in options else [int(random.choice(options))]
            ids.append(planned.pop(0))
            matcher.accept(ids[-1])
        message = decoded(chat, turn, ids)
        assert calls_in(message) and not message["content"] and not grammar.failure, tokenizer.inner.decode(ids)
        for called, arguments in calls_in(message):
            names.add(called)
            jsonschema.validate(arguments, turn.reply_format.tools[called].parameters)
    assert names == {"get", "get_weather"}


# GPT-OSS's template orders a call's tags otherwise than its model and the grammar do.
@pytest.mark.parametrize("name", [*(x for x in ONE_OF_EACH if x != "gptoss"), "mistral_7b_v0_3"])
def test_a_strict_grammar_allows_text_and_what_the_template_writes(name):
    chat = chat_format(published(name))
    syntax = chat.call_syntax
    calls = CALLS if syntax.is_parallel else CALLS[:1]
    content = "One moment." if syntax.follows_text and name != "gemma4_v5" else ""
    turn, text = written_reply(chat, calling(calls, reasoning_content="Hm.", content=content), ChatOptions(TOOLS))
    text = text.replace(', "id": "' + for_templates([calling(calls)])[0]["tool_calls"][0]["id"] + '"', "")
    text = text.replace(', "id": "' + for_templates([calling(calls)])[0]["tool_calls"][-1]["id"] + '"', "")
    grammar = GrammarCompiler(chat.reader.tokenizer).compile(turn.reply_format, turn.stop_ids)
    assert is_accepted(grammar, chat, turn, text)
    assert not is_accepted(grammar, chat, turn, text.replace("Celsius", "Kelvin"))
    assert is_accepted(grammar, chat, turn, "</think>" * (turn.reply_format.thinking == "begun") + "No need.")


def test_a_broken_call_is_content_and_text_around_calls_is_kept():
    form = chat_format(published("qwen2_5")).turn(QUESTION, ChatOptions(TOOLS)).reply_format
    good = '<tool_call>\n{"arguments": {}, "name": "get"}\n</tool_call>'
    broken = '<tool_call>\n{"name": "get", "arguments": {oops}}\n</tool_call>'
    assert parsed(form, *f"Let me see.\n{good}\n") == ("", "Let me see.", [("get", {})])
    assert parsed(form, *broken) == ("", broken, [])
    assert parsed(form, *f"{broken}{good}")[2] == [("get", {})]
    assert parsed(form, *" a <tool <think> b\n") == ("", " a <tool <think> b\n", [])
    assert parsed(form, *"<think>\nnever closed <") == ("never closed <", "", [])
    single = chat_format(published("qwen2_5")).turn(QUESTION, ChatOptions(TOOLS, is_parallel=False)).reply_format
    assert parsed(single, good * 2) == ("", "", [("get", {})])


def test_the_spellings_that_models_use_and_templates_do_not_write():
    """These follow OpenAI's guide to harmony, Meta's prompt format, and Mistral Small 3.2's template."""
    harmony = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.get <|constrain|>json<|message|>{}"
    )
    for name, text, expected in [
        ("gptoss", harmony, ("Hm.", "Wait.", [("get", {})])),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "get", "parameters": {}}', ("", "", [("get", {})])),
        ("llama3_1", '{"name": "Ann", "parameters": {}}', ("", '{"name": "Ann", "parameters": {}}', [])),
        ("mistral_medium_3_5", "[TOOL_CALLS]get[CALL_ID]abcdefghi[ARGS]{}", ("", "", [("get", {})])),
    ]:
        form = chat_format(published(name)).turn(QUESTION, ChatOptions(TOOLS)).reply_format
        assert parsed(form, *text) == parsed(form, text) == expected


def test_template_variables_and_reasoning_effort():
    def prompt(name, **options):
        chat = chat_format(published(name))
        turn = chat.turn(QUESTION, ChatOptions(**options))
        return chat.reader.tokenizer.decode(turn.prompt.ids, keep_special=True), turn.reply_format.thinking

    assert "Reasoning: high" in prompt("gptoss", reasoning_effort="high")[0]
    assert prompt("qwen3", reasoning_effort="none") == prompt("qwen3", template_variables={"enable_thinking": False})
    assert [prompt("qwen3", reasoning_effort=x)[1] for x in ("none", "low")] == ["unexpected", "expected"]
    assert [prompt("deepseekv3_v6", reasoning_effort=x)[1] for x in ("none", "low")] == ["unexpected", "begun"]
    for name, options, message in [
        ("qwen2_5", {"reasoning_effort": "low"}, "no setting for reasoning_effort"),
        ("qwen3", {"template_variables": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ("gemma3", {"tools": TOOLS}, "takes no tools"),
        ("olmo3_instruct", {"tools": TOOLS}, "unknown syntax"),
    ]:
        with pytest.raises(InputError, match=message):
            prompt(name, **options)
    assert "Forecasts." in prompt("gemma", tools=TOOLS, needs_call=True)[0]


@pytest.mark.skipif("MAXDECK_TEST_TEMPLATES" not in os.environ, reason="It names a folder of more .jinja files")
def test_calls_survive_a_round_trip_through_other_templates():
    paths = sorted(Path(os.environ["MAXDECK_TEST_TEMPLATES"]).glob("*.jinja"))
    assert paths
    for path in paths:
        assert_round_trip(chat_format(path.read_text()))
