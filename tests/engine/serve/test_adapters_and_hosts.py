"""A server with several LoRA adapters, and a server on two hosts, judged by PEFT and transformers."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from references import save_chat_model, their_greedy, transformers

from api_server import openai, serving
from lora_adapters import peft, save_adapter
from processes import free_port, place, started
from support import refused

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MESSAGES = [{"role": "user", "content": "Hello there"}]
SMALL = ("--name", "m", "decode_slots=4", "max_target_length=1024")


def answer(server, name="m", **options):
    options = {"messages": MESSAGES, "temperature": 0, "max_tokens": 12} | options
    return server.client.chat.completions.create(model=name, **options)


def their_answer(model, tokenizer):
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(their_greedy(model, ids, 12), skip_special_tokens=True)


def with_adapter(folder):
    return peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("model"), folder)


def test_each_adapter_in_a_mixed_batch_gives_its_own_answer():
    base, tokenizer = save_chat_model("model")
    save_adapter("first", target_modules=["q_proj", "v_proj"], r=2)
    save_adapter("second", target_modules="all-linear")
    expected = {"m": their_answer(base, tokenizer), "a": their_answer(with_adapter("first"), tokenizer)}
    tokenizer.chat_template = tokenizer.chat_template.replace("assistant: ", "poet says: ")
    tokenizer.save_pretrained("second")
    expected["b"] = their_answer(with_adapter("second"), tokenizer)
    assert len({*expected.values()}) == 3

    with serving("model", Path("log"), "--adapter", "a=first", "--adapter", "b=second", *SMALL) as server:
        assert {each.id: each.parent for each in server.client.models.list()} == {"m": None, "a": "m", "b": "m"}
        with ThreadPoolExecutor(6) as threads:
            answers = [*threads.map(lambda name: answer(server, name), "mabbam")]
        assert [(each.model, each.choices[0].message.content) for each in answers] == [
            (name, expected[name]) for name in "mabbam"
        ]
        with pytest.raises(openai.NotFoundError, match="has only m, a, b"):
            answer(server, "c")
    assert "no LoRA adapter" in refused("serve", "model", "--port", 0, "--adapter", "a=model")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["host0 is told to stop", "host1 is told to stop", "host1 is killed"])
def test_a_server_on_two_hosts(ending):
    model, tokenizer = save_chat_model("model")
    port = free_port()
    keys = (*SMALL, "jax_distributed_heartbeat_timeout=20")
    with (
        started("serve", "model", *keys, *place(1, port)) as second,
        serving("model", Path("log"), *keys, *place(0, port)) as server,
    ):
        endless = {"max_tokens": 900, "extra_body": {"ignore_eos": True}, "stream": True}
        with answer(server, **endless) as abandoned:
            next(abandoned)
            assert answer(server).choices[0].message.content == their_answer(model, tokenizer)
        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["yes", "no", "maybe"]}}}
        sampled = answer(server, temperature=2, n=6, response_format=schema)
        assert {json.loads(choice.message.content) for choice in sampled.choices} <= {"yes", "no", "maybe"}

        if ending == "host1 is killed":
            second.kill()
            assert server.process.wait(120) != 0
            return
        last = answer(server, **endless | {"max_tokens": 40})
        told, other = (server.process, second) if ending == "host0 is told to stop" else (second, server.process)
        told.terminate()
        assert [*last][-1].choices[0].finish_reason == "length"
        assert (told.wait(120), other.wait(120)) == (128 + signal.SIGTERM, 0)
        assert "Traceback" not in server.log.read_text() + second.communicate()[1]
