"""Tools, structured output, reasoning, logit_bias and metrics in `maxdeck serve`, as OpenAI's client meets them."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from references import save_chat_model

from api_server import serving, wait_for_warm_up
from chat_templates import published
from support import wait_until
from tool_model import MESSAGES, TOOLS, save_tool_model

openai = pytest.importorskip("openai")
jsonschema = pytest.importorskip("jsonschema")
exposition = pytest.importorskip("prometheus_client.parser")

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


class Place(pydantic.BaseModel):
    city: Literal["Paris", "東京"]
    days: int = pydantic.Field(ge=1, le=9)


class Trip(pydantic.BaseModel):
    stops: list[Place] = pydantic.Field(min_length=1, max_length=2)
    note: str | None = pydantic.Field(max_length=5)


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


WEATHER = openai.pydantic_function_tool(Place, name="weather")
CLOCK = {"type": "function", "function": {"name": "clock"}}
SHORT = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    Trip.model_json_schema(),
    record(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        price={"type": "number", "minimum": -1.5, "maximum": 2},
    ),
    {"type": "array", "prefixItems": [DIGIT, SHORT, {"type": "boolean"}], "items": False, "minItems": 3},
    {"anyOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=SHORT)]},
    Place.model_json_schema(),
    record(name={"type": "string"}, age={"type": "integer"}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(address={"type": "string", "format": "ipv4"}),
    record(step={"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0, "exclusiveMaximum": 100}),
    record(value={"type": ["null", "boolean", "integer"]}),
    record(**{'naïve "key"': SHORT, "": DIGIT}),
    record(matrix={"type": "array", "items": {"type": "array", "items": DIGIT, "maxItems": 2}, "maxItems": 2}),
    record(value=DIGIT, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    record(a=record(b=record(c={"type": "string", "minLength": 3, "maxLength": 4}))),
    {"enum": ["yes", 1.5, None, {"a": [1]}]},
    {"type": "object", "properties": {"a": DIGIT, "b": SHORT}, "additionalProperties": False},
    {"type": "object", "additionalProperties": DIGIT, "minProperties": 1, "maxProperties": 2},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    {"oneOf": [SHORT, DIGIT]},
    {"type": "object"},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    tokenizer = save_chat_model(folder / "model", vocab_size=262)[1]
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.chat_template = published("qwen3")
    tokenizer.save_pretrained(folder / "model")
    with serving(
        folder / "model",
        folder / "log",
        "--name",
        "m",
        "decode_slots=4",
        "max_target_length=2048",
        "kv_cache_tokens=2048",
    ) as running:
        running.tokenizer = tokenizer
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    save_tool_model(folder / "model")
    with serving(folder / "model", folder / "log", "--name", "m", "decode_slots=1", "dtype=float32") as running:
        yield running


def both_ways(server, **options):
    """Returns the choice that `parse` gives, once it is checked against the one that a stream adds up to."""
    options = {"model": "m", "seed": 1, "messages": QUESTION} | options
    (whole,) = server.client.chat.completions.parse(**options).choices
    with server.client.chat.completions.stream(**options) as stream:
        (joined,) = stream.get_final_completion().choices

    def summary(choice):
        message = choice.message
        calls = [(x.function.name, x.function.arguments) for x in message.tool_calls or ()]
        return choice.finish_reason, message.content, message.parsed, getattr(message, "reasoning_content", None), calls

    assert summary(joined) == summary(whole)
    return whole


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_the_tool_loop(server):
    named = {"type": "function", "function": {"name": "weather"}}
    choice = both_ways(server, tools=[WEATHER], tool_choice=named, extra_body=NO_THINKING)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Place)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    answer = server.client.chat.completions.create(
        model="m", messages=[*QUESTION, choice.message, result], tools=[WEATHER], max_tokens=3
    )
    function = {"name": "weather", "arguments": json.loads(call.function.arguments)}
    history = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}, result]
    tool = {
        "type": "function",
        "function": {"name": "weather", "description": "", "parameters": WEATHER["function"]["parameters"]},
    }
    expected = server.tokenizer.apply_chat_template(history, tools=[tool], add_generation_prompt=True)["input_ids"]
    assert answer.usage.prompt_tokens == len(expected)


@pytest.mark.parametrize("streams", [False, True])
def test_a_trained_model_calls_tools_by_its_own_choice(trained, streams):
    def ask(messages):
        options = {"model": "m", "messages": messages, "tools": TOOLS, "temperature": 0}
        if not streams:
            return trained.client.chat.completions.create(**options).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in trained.client.chat.completions.create(stream=True, **options):
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0]

    first = ask(MESSAGES[:1])
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "Hm.\nAsk.")
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "Lima"]
    results = [result | {"tool_call_id": call.id} for result, call in zip(MESSAGES[2:4], calls, strict=True)]
    last = ask([MESSAGES[0], first.message, *results])
    assert (last.finish_reason, last.message.reasoning_content, last.message.content) == (
        "stop",
        "Clear.",
        "Go to Peru.",
    )


def test_several_calls_or_one_or_none(server):
    def calls(**options):
        options |= {"tools": [WEATHER, CLOCK], "reasoning_effort": "none", "max_tokens": 150, "seed": 0}
        with server.client.chat.completions.stream(model="m", messages=QUESTION, **options) as stream:
            chunks = (event.chunk.choices[0].delta for event in stream if event.type == "chunk")
            found = []
            with suppress(openai.LengthFinishReasonError):
                for delta in chunks:
                    found += delta.tool_calls or ()
            return found

    endless = {"tool_choice": "required", "logit_bias": {str(server.tokenizer.eos_token_id): -100}}
    several = calls(**endless)
    assert len(several) > 1 and [x.index for x in several] == [*range(len({x.id for x in several}))]
    assert len(calls(**endless, parallel_tool_calls=False)) == 1
    eager = {"logit_bias": {str(server.tokenizer.convert_tokens_to_ids("<tool_call>")): 100}}
    assert calls(**eager) and not calls(**eager, tool_choice="none")  # A strict tool constrains even "auto".


def test_parse_applies_the_schema_after_the_reasoning(server):
    think, end = server.tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    choice = both_ways(server, response_format=Trip, logit_bias={str(think): 100, str(end): 2})
    assert isinstance(choice.message.parsed, Trip) and choice.message.reasoning_content
    assert choice.finish_reason == "stop"


def count_valid_answers(server, schemas, each):
    def finished(schema):
        question = [{"role": "user", "content": f"Answer in JSON, with this schema: {json.dumps(schema)}"}]
        options = {
            "n": each,
            "seed": 0,
            "max_tokens": 100,
            "reasoning_effort": "none",
            "response_format": as_format(schema),
        }
        choices = server.client.chat.completions.create(model="m", messages=question, **options).choices
        texts = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        return len(texts)

    with ThreadPoolExecutor(4) as threads:
        return sum(threads.map(finished, schemas))


def test_sampled_answers_fit_their_schemas(server):
    assert count_valid_answers(server, SCHEMAS[:4], 3) >= 8
    text = server.client.completions.create(
        model="m", prompt="a", max_tokens=50, extra_body={"response_format": as_format(record(day=DIGIT))}
    )
    jsonschema.validate(json.loads(text.choices[0].text), record(day=DIGIT))
    closing = {str(server.tokenizer.convert_tokens_to_ids("}")): 100}
    options = {"response_format": {"type": "json_object"}, "logit_bias": closing, "reasoning_effort": "none"}
    assert both_ways(server, **options).message.content.strip() == "{}"


def test_logit_bias_forces_and_bans_tokens(server):
    def text(**options):
        return server.client.completions.create(model="m", prompt="a", max_tokens=4, temperature=0, **options).choices[
            0
        ]

    assert text(logit_bias={str(server.tokenizer.convert_tokens_to_ids("Z")): 100}).text == "ZZZZ"


def test_refusals_name_their_cause(server):
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{oops"}}
    unique = {"type": "array", "uniqueItems": True}
    strict = {"type": "function", "function": {"name": "f", "strict": True, "parameters": record(a=unique)}}
    for options, message in [
        ({"response_format": as_format(unique)}, "uniqueItems"),
        ({"response_format": as_format(unique | {"x-guidance": {"lenient": True}})}, "uniqueItems"),
        ({"response_format": as_format({"type": "thing"})}, "thing"),
        ({"response_format": as_format({"$ref": "#/$defs/gone"})}, "gone"),
        ({"response_format": as_format({"type": "integer", "minimum": 2, "maximum": 1})}, "minimum"),
        ({"response_format": as_format({"type": "string", "pattern": "("})}, "regex"),
        ({"response_format": {"type": "json_schema"}}, "lacks its schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "schema is required"),
        ({"response_format": {"type": "json_object"}, "extra_body": {"ignore_eos": True}}, "ignore_eos"),
        ({"tools": [strict]}, "uniqueItems"),
        ({"tools": [CLOCK, CLOCK]}, "same name"),
        ({"tools": [{"type": "custom", "function": {"name": "a"}}]}, "'function'"),
        ({"tool_choice": "required"}, "asks for a tool"),
        ({"tools": [WEATHER], "tool_choice": CLOCK}, "asks for clock"),
        ({"messages": [*QUESTION, {"role": "assistant", "tool_calls": [call]}]}, "JSON object"),
        ({"messages": [*QUESTION, {"role": "tool", "tool_call_id": "a", "content": ""}]}, "earlier call"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"extra_body": {"chat_template_kwargs": {"tokenize": True}}}, "cannot set tokenize"),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            server.client.chat.completions.create(**{"model": "m", "messages": QUESTION, "max_tokens": 1} | options)
        assert message in refusal.value.body["message"]
    lenient = {"type": "function", "function": strict["function"] | {"strict": False}}
    server.client.chat.completions.create(
        model="m", messages=QUESTION, tools=[lenient], tool_choice="required", max_tokens=1
    )


def scrape(server):
    text = server.client.get(f"http://127.0.0.1:{server.port}/metrics", cast_to=str)
    samples = (x for family in exposition.text_string_to_metric_families(text) for x in family.samples)
    return Counter({(x.name.removeprefix("maxdeck_"), *x.labels.values()): x.value for x in samples})


def test_metrics_agree_with_what_clients_saw(server):
    wait_for_warm_up(server)
    before = scrape(server)
    options = {"model": "m", "prompt": "the same long beginning " * 8, "max_tokens": 5}
    usages = [server.client.completions.create(n=n, **options).usage for n in (1, 2)]
    with pytest.raises(openai.BadRequestError):
        server.client.completions.create(model="m", prompt=[])
    gained = scrape(server) - before
    assert [gained["requests_total", "/v1/completions", status] for status in ("200", "400")] == [2, 1]
    assert gained["prompt_tokens_total",] == sum(x.prompt_tokens for x in usages)
    assert gained["generated_tokens_total",] == sum(x.completion_tokens for x in usages)
    assert gained["cached_prompt_tokens_total",] == sum(x.prompt_tokens_details.cached_tokens for x in usages) > 0
    assert gained["time_to_first_token_seconds_count",] == gained["request_duration_seconds_count",] == 2
    assert 0 < gained["time_to_first_token_seconds_sum",] < gained["request_duration_seconds_sum",]
    endless = {"max_tokens": 1800, "n": 60, "stream": True, "extra_body": {"ignore_eos": True}}
    with server.client.completions.create(**options | endless) as stream:
        next(stream)
        busy = scrape(server)
        assert busy["requests_running",] > 0 and busy["requests_waiting",] > 0
    wait_until(lambda: scrape(server)["requests_total", "/v1/completions", "499"], server.process)
    assert scrape(server)["requests_running",] == scrape(server)["requests_waiting",] == 0


def test_metrics_show_a_full_cache_and_preemptions(server):
    before = scrape(server)
    prompts = [[first] * 500 for first in range(4)]  # They fit the cache until they grow.
    server.client.completions.create(model="m", prompt=prompts, max_tokens=40, extra_body={"ignore_eos": True})
    after = scrape(server)
    assert after["preemptions_total",] > before["preemptions_total",] and 0.25 < after["kv_cache_usage_ratio",] <= 1


@pytest.mark.slow
def test_progress_is_shown_and_the_server_listens_before_it_has_compiled(trained):
    wait_until(lambda: "compiled:" in trained.log.read_text(), trained.process)
    assert re.search(r"(?s)loading the weights.*Serving m.*compiled: (\d+) of \1 shapes", trained.log.read_text())


@pytest.mark.slow
@pytest.mark.hub
def test_a_real_model_fills_20_schemas_and_calls_a_tool():
    keys = ("--name", "m", "max_target_length=512", "decode_slots=16")
    with serving("HuggingFaceTB/SmolLM2-135M-Instruct", Path("log"), *keys, HF_HUB_OFFLINE="0", XLA_FLAGS="") as server:
        finished = count_valid_answers(server, SCHEMAS, 10)
        print(f"{finished} of 200 answers finished.")
        assert len(SCHEMAS) == 20 and finished >= 150
        assert both_ways(server, response_format=Place, temperature=0).message.parsed.city == "Paris"
        options = {"tools": [WEATHER], "parallel_tool_calls": False, "temperature": 0}
        message = both_ways(server, tool_choice="required", **options).message
        assert message.tool_calls[0].function.parsed_arguments.city == "Paris"
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "It is snowing."}
        options |= {"messages": [*QUESTION, message, result], "tool_choice": "none", "max_tokens": 20}
        assert server.client.chat.completions.create(model="m", **options).choices[0].message.content
        with pytest.raises(openai.BadRequestError, match="takes no tools"):
            server.client.chat.completions.create(model="m", messages=QUESTION, tools=[WEATHER])
