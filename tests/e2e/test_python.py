"""The Python interface: it does what the commands do, and a loss of the user's own is the one that trains."""

import logging
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import maxdeck as md
from maxdeck.objectives import NextToken, TokenLoss
from support import IDS, ONE_PLAIN_STEP, TESTS, TINY, assert_close, maxdeck, metrics, refused, write_sentences

KEYS = dict(x.split("=") for x in TINY) | {"dataset_path": Path("data.jsonl"), "progress": False}
EXAMPLES = re.findall(r"```python\n(.*?)```", (TESTS.parent / "docs/python.md").read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def data(in_a_scratch_folder):
    write_sentences()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    keys = KEYS | {"dataset_path": write_sentences(folder / "data.jsonl"), "base_output_directory": folder}
    return md.train(**keys, steps=np.int64(8), eval_interval=4, prompt=None)


@pytest.fixture(scope="module")
def model(trained):
    return md.load(trained)


@pytest.mark.short
def test_a_call_trains_the_run_that_the_command_would(trained):
    folder = Path(trained).parent
    job = ["train", *TINY, f"dataset_path={folder}/data.jsonl", "steps=8", "eval_interval=4", "--json"]
    (theirs,) = maxdeck(*job).rows()
    assert theirs["name"] == Path(trained).name and trained.state == "done"
    assert [step["loss"] for step in trained.metrics()] == metrics(theirs["name"])
    assert [row["step"] for row in trained.evaluations()] == [0, 4, 8]


def test_generating_and_scoring_give_what_the_commands_give(trained, model):
    flags = "--max-new-tokens", 6, "--temperature", 0.8, "--top-k", 9, "--seed", 3, "--ignore-eos", "--logprobs"
    (theirs,) = maxdeck("generate", trained.path, "--prompt", "the cat", *flags, "--json").rows()
    options = {"max_new_tokens": 6, "temperature": 0.8, "top_k": 9, "seed": 3, "ignore_eos": True}
    one = md.generate(model, "the cat", **options)
    assert (one.ids, one.text, one.finish_reason) == (theirs["output_ids"], theirs["text"], "length")
    ids = model.encode("the cat")
    assert_close(model.score(ids + one.ids)[-6:], theirs["token_logprobs"], 1e-5)
    assert_close(one.logprobs, theirs["token_logprobs"], 1e-5)
    many = md.generate(model, [np.array(ids), "the cat", "a" * 300], **options)
    assert many[0].ids == one.ids != many[1].ids and len(many[2].ids) == 6
    assert md.generate(model, []) == [] and model.architecture["hidden_size"] == 32


def test_messages_are_a_prompt_and_notices_are_logged(model, caplog):
    messages = [{"role": "user", "content": "Hi"}]
    with caplog.at_level(logging.WARNING, "maxdeck"):
        first, second = md.generate(model, [messages, messages], max_new_tokens=3, top_k=2)
    assert first.ids == second.ids and bytes(model.encode(messages)) == b"User: Hi\nAssistant:"
    assert len(caplog.messages) == 2 and "temperature=0" in caplog.text and "no chat template" in caplog.text


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: md.generate(model, [999]), "outside the model's vocabulary"),
        (lambda model: md.generate(model, None), "Expected text"),
        (lambda model: md.generate(model, [[]]), "prompt is empty"),
        (lambda model: md.generate(model, [{"role": "user"}]), "a role and a content"),
        (lambda model: md.generate(model, "a", temperature=float("nan")), "temperature"),
        (lambda model: md.generate(model, "a", max_tokens=3), "max_tokens"),
        (lambda model: md.load("./absent"), "absent"),
        (lambda model: md.train(**KEYS, stpes=3), "Did you mean steps"),
        (lambda model: md.train(**KEYS, objective=jnp.negative), "TokenLoss"),
        (lambda model: md.train(**KEYS, objective=NextToken()), "Set run_name"),
        (lambda model: md.train(**KEYS, objective=NextToken(), run_name="r", mtp_num_layers=1), "mtp_num_layers"),
        (lambda model: md.train(**KEYS, objective=TokenLoss(jnp.mean), run_name="r"), "for each token"),
    ],
)
def test_bad_input_is_refused_by_name(model, call, cause):
    with pytest.raises(md.InputError, match=cause):
        call(model)


def test_a_loss_of_ones_own_has_pytorchs_value_and_gradient():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, initializer_range=0.5, **sizes))
    theirs.save_pretrained("start")
    documents = [IDS[:9], IDS[9:13], IDS[5:22]]  # Of unequal lengths, so that a mean of means would show.
    Path("ids.jsonl").write_text("".join(f'{{"text": {ids}}}\n' for ids in documents))
    chosen = [
        theirs(ids[None]).logits[0, :-1].softmax(-1).gather(1, ids[1:, None]) for ids in map(torch.tensor, documents)
    ]
    loss = (-((1 - torch.cat(chosen)) ** 2) * torch.cat(chosen).log()).mean()
    loss.backward()

    keys = dict(x.split("=") for x in ONE_PLAIN_STEP) | {"max_target_length": 16, "global_batch_size": 4}
    keys |= {"gradient_accumulation_steps": 2, "simulate_devices": 2, "add_bos": False, "add_eos": False}
    focal = TokenLoss(lambda logprobs: -(jnp.expm1(logprobs) ** 2) * logprobs)
    run = md.train(
        load_parameters_path="start",
        dataset_path="ids.jsonl",
        run_name="r",
        objective=focal,
        dtype="float32",
        data_streams=1,
        **keys,
    )
    maxdeck("convert", "r", "end", "--to", "hf", "--dtype", "float32")
    after = transformers.LlamaForCausalLM.from_pretrained("end").state_dict()
    (step,) = run.metrics()
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, weight in theirs.named_parameters():
        assert_close((weight.detach() - after[name]) / step["learning_rate"], weight.grad, 1e-4, name)


def test_ctrl_c_saves_and_the_run_resumes_only_with_its_own_objective():
    def interrupt(event):
        if event["type"] == "step" and event["step"] == 0:
            os.kill(os.getpid(), signal.SIGINT)

    keys = KEYS | {"steps": 6, "run_name": "r", "objective": TokenLoss(jnp.negative)}
    with pytest.raises(KeyboardInterrupt):
        md.train(**keys, on_event=interrupt)
    assert md.Run("r").state == "stopped" and 0 < len(md.Run("r").metrics()) < 6
    assert "trained with TokenLoss" in refused("train", "runs/r")
    events = []
    assert len(md.train(**keys, on_event=events.append).metrics()) == 6
    assert next(event["step"] for event in events if event["type"] == "start") > 0


def test_ctrl_c_is_answered_once_while_a_long_step_goes_on():
    answers, answered = [], threading.Event()

    def hold_a_step(event):
        if event["type"] == "notice" and "Another Ctrl-C" in event["text"]:
            answers.append(event)
            answered.set()
        elif event["type"] == "step" and event["step"] == 0:
            os.kill(os.getpid(), signal.SIGINT)
            assert answered.wait(60)

    with pytest.raises(KeyboardInterrupt):
        md.train(**KEYS, steps=6, run_name="r", on_event=hold_a_step)
    assert len(answers) == 1 and md.Run("r").state == "stopped"


@pytest.mark.short
def test_the_package_starts_no_jax_until_a_call_needs_it():
    code = "import sys, maxdeck; assert 'pydantic' not in sys.modules\n"
    code += "assert all(getattr(maxdeck, name) for name in maxdeck.__all__) and 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


@pytest.mark.parametrize(("before", "told"), [("", "4"), ("jax.numpy.ones(1)", "Use a new process")])
def test_devices_are_simulated_after_jax_is_imported_until_it_has_started(before, told):
    code = f"import jax, maxdeck.engine.parallel.devices as d; {before}\n"
    code += "print(len(d.open_devices(d.HardwareConfig(simulate_devices=4))))"
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=False)
    assert told in (done.stderr if before else done.stdout)


@pytest.mark.slow
def test_the_manuals_examples_run():
    *script, family = EXAMPLES
    Path("mine.py").write_text(family)
    done = subprocess.run([sys.executable, "-c", "\n".join(script)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for name in ("first", "focal", "quiet"):
        assert metrics(name)[-1] < 0.7 * metrics(name)[0]
    assert metrics("quiet", "state_size")[0] == pytest.approx(1, abs=0.05)  # What a norm leaves.
    assert md.load("first", model_file="mine.py").score("import os") == md.load("first").score("import os")
