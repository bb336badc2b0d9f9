"""`maxdeck serve` in a process of its own, on loopback, as OpenAI's client and as rougher ones meet it."""

import asyncio
import http.client
import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from references import save_chat_model, their_greedy, their_logprobs

from api_server import KEY, serving, wait_for_warm_up
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest
from maxdeck.engine.serve.inbox import Inbox
from maxdeck.engine.serve.request_bodies import ApiError
from maxdeck.engine.serve.worker import DecodeWorker
from support import refused, wait_until

openai = pytest.importorskip("openai")

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.
SLOTS, QUEUE, CONTEXT = 4, 76, 4096
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "東京 🙂?"}]
ENDLESS = {"prompt": "on and on", "max_tokens": CONTEXT - 10, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    model, tokenizer = save_chat_model(folder / "model")
    options = ("--name", "m", "--max-queue", QUEUE, "--max-body-bytes", 50_000)
    keys = (f"decode_slots={SLOTS}", f"max_target_length={CONTEXT}")
    with serving(folder / "model", folder / "log", *options, *keys, MAXDECK_API_KEY=KEY) as running:
        running.model, running.tokenizer = model, tokenizer
        yield running
        assert "Traceback" not in running.log.read_text() and KEY not in running.log.read_text()


def sent(server, body, path="/v1/completions", method="POST", key=KEY):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=300)
    connection.request(
        method, path, json.dumps(body) if isinstance(body, dict) else body, {"Authorization": f"Bearer {key}"}
    )
    return closing(connection)


def asked(server, body, **options):
    with sent(server, body, **options) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_for_load(server, count):
    wait_until(
        lambda: asked(server, None, path="/health", method="GET", key="")[1]["requests"] == count, server.process
    )


def test_completions_are_transformers_with_their_log_probabilities(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("m").id] == ["m"]
    prompts, options = ["Hello there", "naïve 東京"], {"model": "m", "temperature": 0, "max_tokens": 12}
    answer = server.client.completions.create(prompt=prompts, logprobs=2, echo=True, **options)
    for choice, ids in zip(answer.choices, server.tokenizer(prompts).input_ids, strict=True):
        ids, scores = ids + their_greedy(server.model, ids, 12), choice.logprobs
        assert (choice.text, choice.finish_reason) == (server.tokenizer.decode(ids), "length")
        np.testing.assert_allclose(scores.token_logprobs[1:], their_logprobs(server.model, ids), atol=1e-4)
        assert scores.token_logprobs[0] is None and scores.text_offset[:3] == [0, 3, 4]
        assert (
            len(scores.top_logprobs[-1]) == 2
            and scores.top_logprobs[-1][scores.tokens[-1]] == scores.token_logprobs[-1]
        )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (26, 24, 50)
    by_ids = server.client.completions.create(prompt=server.tokenizer.encode(prompts[0]), **options).choices[0]
    assert "<s>Hello there" + by_ids.text == answer.choices[0].text and by_ids.logprobs is None
    only_scores = server.client.completions.create(model="m", prompt=prompts[0], max_tokens=0, echo=True, logprobs=0)
    assert only_scores.choices[0].logprobs.tokens == ["<s>", *prompts[0]]


def test_chat_uses_the_template(server):
    wait_for_warm_up(server)
    ids = server.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    expected, options = (
        their_greedy(server.model, ids, 20),
        {"model": "m", "temperature": 0, "max_completion_tokens": 20},
    )
    answer = server.client.chat.completions.create(messages=MESSAGES, logprobs=True, top_logprobs=3, **options)
    (choice,), text = answer.choices, server.tokenizer.decode(expected, skip_special_tokens=True)
    assert (choice.message.role, choice.message.content, answer.usage.prompt_tokens) == ("assistant", text, len(ids))
    assert bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode(errors="replace") == text
    assert all(
        each.top_logprobs[0].token == each.token and len(each.top_logprobs) == 3 for each in choice.logprobs.content
    )
    in_parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, MESSAGES[1]]
    stopped = server.client.chat.completions.create(messages=in_parts, stop=text[6:9], tools=[], user="u", **options)
    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == (text.split(text[6:9])[0], "stop")
    assert stopped.usage.prompt_tokens_details.cached_tokens == len(ids) - 1


def test_a_stream_adds_up_to_the_whole_answer(server):
    options = {"model": "m", "seed": -5, "n": 2, "temperature": 1.5, "max_tokens": 200, "presence_penalty": 0.5}
    whole = server.client.chat.completions.create(messages=MESSAGES, logprobs=True, **options)
    with server.client.chat.completions.stream(
        messages=MESSAGES, logprobs=True, stream_options={"include_usage": True}, **options
    ) as stream:
        chunks, joined = [event.chunk for event in stream if event.type == "chunk"], stream.current_completion_snapshot
    assert len(chunks) > 4 and not chunks[-1].choices and joined.usage.total_tokens == whole.usage.total_tokens
    for ours, theirs in zip(sorted(joined.choices, key=lambda x: x.index), whole.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (theirs.message.content, theirs.finish_reason)
    assert whole.choices[0].message.content != whole.choices[1].message.content
    options |= {"prompt": "東京", "n": 1, "echo": True, "logprobs": 1}
    pieces = [chunk.choices[0] for chunk in server.client.completions.create(stream=True, **options)]
    (whole,) = server.client.completions.create(**options).choices
    assert "".join(piece.text for piece in pieces) == whole.text and pieces[-1].finish_reason == whole.finish_reason
    assert [offset for piece in pieces for offset in piece.logprobs.text_offset] == whole.logprobs.text_offset


def test_refusals_have_openais_shape(server):
    chat, image = {"path": "/v1/chat/completions"}, {"role": "user", "content": [{"type": "image_url"}]}
    for body, options, status, message in [
        (b'{"prompt": ', {}, 400, "Invalid JSON"),
        (b"[" * 9000, {}, 400, "Invalid JSON"),
        (b'{"prompt": "\xff"}', {}, 400, "Invalid JSON"),
        (b'{"prompt": "\\ud800"}', {}, 400, "Invalid JSON"),
        (b"[]", {}, 400, "object"),
        (b'{"prompt": "a", "temperature": NaN}', {}, 400, "temperature"),
        ({}, {}, 400, "prompt"),
        ({"prompt": []}, {}, 400, "empty"),
        ({"prompt": [[1], [258]]}, {}, 400, "vocabulary"),
        ({"prompt": [-1]}, {}, 400, "vocabulary"),
        ({"prompt": "a", "max_tokens": -1}, {}, 400, "max_tokens"),
        ({"prompt": "a", "max_tokens": CONTEXT}, {}, 400, "maximum context length is 4096"),
        ({"prompt": "a", "logit_bias": {"258": 5}}, {}, 400, "from 0 to 257"),
        ({"prompt": "a", "logit_bias": {"-1": 5}}, {}, 400, "token ids"),
        ({"prompt": "a", "logit_bias": {"1": 101}}, {}, 400, "100"),
        ({"prompt": "a", "suffix": "b"}, {}, 400, "suffix is not supported"),
        ({"prompt": "a", "n": 100}, {}, 400, "holds 80"),
        ({"prompt": ["a", "b"], "n": 100}, {}, 400, "128 choices"),
        ({"messages": []}, chat, 400, "messages"),
        ({"messages": [image]}, chat, 400, "only text"),
        ({"messages": MESSAGES, "top_logprobs": 2}, chat, 400, "needs logprobs"),
        ({"prompt": "a"}, {"key": "wrong"}, 401, "API key"),
        (None, {"path": "/v1/models", "method": "GET", "key": "é"}, 401, "API key"),
        ({"prompt": "a", "model": "other"}, {}, 404, "has only m"),
        ({}, {"path": "/v1/embeddings"}, 404, "/v1/chat/completions"),
        (None, {"method": "GET"}, 405, "POST"),
        ({"prompt": "a" * 50_000}, {}, 413, "50000 bytes"),
    ]:
        found, answer = asked(server, body, **options)
        assert found == status and message in answer["error"]["message"], answer
        assert answer["error"].keys() == {"message", "type", "param", "code"}
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "a" * 5000}], stream=True
        )
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(server, streams):
    with sent(server, ENDLESS | {"n": SLOTS + QUEUE - 1}), sent(server, ENDLESS | {"stream": streams}):
        wait_for_load(server, SLOTS + QUEUE)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(model="m", prompt="a")
    wait_for_load(server, 0)
    assert asked(server, {"prompt": "a"})[0] == 200
    new_tokens = re.findall(r"left .* \+ (\d+) tokens", server.log.read_text())[-2:]
    assert len(new_tokens) == 2 and sum(map(int, new_tokens)) < SLOTS * 2 * CONTEXT


def test_64_clients_some_of_them_rough(server):
    def body(number):
        return {"prompt": f"client {number} " * (1 + number % 9), "max_tokens": 5 + number % 20, "temperature": 0}

    def client(number):
        together.wait()
        match number % 8:
            case 0:
                with sent(server, ENDLESS | {"stream": True}) as connection:
                    assert connection.getresponse().read(6) == b"data: "
            case 1 if number % 16 == 1:
                with socket.create_connection(("127.0.0.1", server.port)) as half:
                    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
                    half.sendall(f"{head}Content-Length: 99\r\n\r\n{{".encode())
            case 1:
                sent(server, ENDLESS).thing.close()
            case 2:
                assert asked(server, b"{nope")[0] == 400
            case 3:
                assert asked(server, {"prompt": "long " * 2000})[1]["error"]["code"] == "context_length_exceeded"
            case 4:
                chunks = server.client.completions.create(model="m", stream=True, **body(number))
                assert "".join(chunk.choices[0].text for chunk in chunks) == expected[number]
            case _:
                assert server.client.completions.create(model="m", **body(number)).choices[0].text == expected[number]

    expected = {n: asked(server, body(n))[1]["choices"][0]["text"] for n in range(64) if n % 8 > 3}
    together, memory = threading.Barrier(64), []
    with ThreadPoolExecutor(64) as threads:
        for _ in range(12):
            list(threads.map(client, range(64)))
            wait_for_load(server, 0)
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
    assert np.median(np.diff(memory)) < 2**18  # A leak grows in every round; a lone step of some MB is none.


def test_a_failure_of_the_decoder_reaches_those_who_wait():
    def step():
        raise MemoryError

    async def ask():
        with worker.ticket([GenerationRequest([1], 1)]) as ticket:
            while True:
                await worker.progress(ticket)

    def submit(request):
        broken.is_busy = True
        return GenerationReply(request)

    broken = SimpleNamespace(slots=SimpleNamespace(count=1), is_busy=False, submit=submit, step=step)
    broken.warm_up = lambda: iter(())
    worker, has_told = DecodeWorker(broken, Inbox(), 0, nullcontext()), threading.Event()
    worker.on_failure = has_told.set
    with pytest.raises(ApiError) as error:
        asyncio.run(ask())
    assert error.value.status == 500 and has_told.wait(60) and isinstance(worker.failure, MemoryError)


def test_bad_arguments_are_told_before_the_model_loads():
    save_chat_model("model")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refused("serve", "model", "--port", taken.getsockname()[1])
    assert "not empty" in refused("serve", "model", "--api-key", "")
    assert "--host is empty" in refused("serve", "model", "--host", "")
    assert "a name and a model" in refused("serve", "model", "--adapter", "model")
    assert "Two models are called model" in refused("serve", "model", "--adapter", "model=model")


@pytest.mark.slow
def test_without_a_key_or_a_template_and_until_a_signal(tmp_path):
    save_chat_model("model")
    with serving("model", tmp_path / "log", "tokenizer_path=bytes", "decode_slots=1") as server:
        assert "no API key" in server.log.read_text() and "no chat template" in server.log.read_text()
        stream = server.client.chat.completions.create(model="model", messages=MESSAGES, stream=True, seed=1)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason and server.process.wait(60) == 143
