"""A run knows its inputs by content: in its derived name, at a resume, and while it reads them."""

import functools
import itertools
import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pyarrow
import pytest
from pyarrow import parquet

import maxdeck as api
from data_files import as_ids, dataset, pairs_in, pairs_of
from maxdeck.engine.config.load import load_job
from maxdeck.engine.data.dataset import open_dataset
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.code_digest import code_digest
from maxdeck.engine.jobs.run_names import run_folder
from maxdeck.engine.notices import listening
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.storage import digests
from maxdeck.objectives import TokenLoss
from support import HELPERS, TESTS, TINY, maxdeck, metrics, refused, sentences, write_jsonl, write_sentences

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
SCHEDULE = ["learning_rate_schedule_steps=99", "eval_interval=-1", "enable_tensorboard=false"]
JOB = [*TINY, *SCHEDULE, "dataset_path=data.jsonl"]
TUNING = [*JOB, "load_parameters_path=model", "tokenizer_path=tokenizer", "chat_template_path=chat.jinja"]
TUNING += ["model_file=family.py"]
FAMILY = "from maxdeck.engine.models.llama import FAMILY\n"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A base run, its export, and a finished run without run_name that has an input of each kind."""
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_sentences()
        Path("chat.jinja").write_text(TEMPLATE)
        Path("family.py").write_text(FAMILY)
        maxdeck("train", *JOB, "run_name=base", "steps=3", "checkpoint_period=1")
        maxdeck("convert", "runs/base", "model", "--to", "hf")
        shutil.copytree("model", "tokenizer")
        (facts,) = maxdeck("train", *TUNING, "steps=2", "--json").rows()
    return folder, Path(facts["path"]).name


@pytest.fixture
def name(trained):
    shutil.copytree(trained[0], ".", dirs_exist_ok=True)  # With new inodes, as a user's copy has.
    return trained[1]


def derived(*keys):
    return run_folder(load_job(keys)).path.name


def replace_in(path, old, new):
    content = Path(path).read_bytes()
    assert old in content
    Path(path).write_bytes(content.replace(old, new, 1))


def flip_a_weight(folder="model"):
    content = bytearray(Path(folder, "model.safetensors").read_bytes())
    content[-4] ^= 1
    Path(folder, "model.safetensors").write_bytes(content)


EDITS = {
    "data": (lambda: replace_in("data.jsonl", b"cat", b"dog"), "other inputs than this command's: data"),
    "weights": (flip_a_weight, "does not have the weights that this run began with"),
    "tokenizer": (lambda: replace_in("tokenizer/tokenizer.json", b"<eos>", b"<end>"), "tokenizer in tokenizer has"),
    "template": (lambda: replace_in("chat.jinja", b"}}", b"}} "), "chat template in chat.jinja has changed"),
    "model_file": (lambda: Path("family.py").write_text(FAMILY + "SCALE = 2\n"), "is another model"),
}


@pytest.mark.parametrize(("edit", "message"), EDITS.values(), ids=EDITS)
def test_an_edited_input_gives_a_new_name_and_a_named_run_refuses_it(name, edit, message):
    assert derived(*TUNING) == name
    edit()
    assert derived(*TUNING) != name
    assert message in refused("train", *TUNING, "steps=2", f"run_name={name}")


def test_touching_or_moving_an_input_is_no_change(name):
    for path in Path().rglob("*"):
        os.utime(path)
    assert "already finished" in maxdeck("train", *TUNING, "steps=2").err
    moved = {"dataset_path": "data.jsonl", "load_parameters_path": "model", "tokenizer_path": "tokenizer"}
    moved |= {"chat_template_path": "chat.jinja", "model_file": "family.py"}
    keys = [f"{key}={Path(path).rename(f'new-{path}')}" for key, path in moved.items()]
    assert "already finished" in maxdeck("train", *TUNING, *keys, "steps=2", f"run_name={name}").err


def test_a_resume_never_names_weights_or_settings_that_it_did_not_use(name):
    before = Path(f"runs/{name}/config.yml").read_text()
    named = ["train", *TUNING, f"run_name={name}"]
    assert "began with" in refused(*named, "steps=4", "load_parameters_path=runs/base/checkpoints/1")
    assert "learning_rate" in refused(*named, "steps=2", "learning_rate=0.5")
    assert "did not begin with" in refused("train", *JOB, "run_name=base", "load_parameters_path=model")
    assert Path(f"runs/{name}/config.yml").read_text() == before


def test_a_base_run_that_has_trained_further_is_other_weights(name):
    keys = [*JOB, "load_parameters_path=runs/base"]
    Path("runs/base/checkpoints/2").rename("newest")
    first = derived(*keys)
    maxdeck("train", *keys, "steps=1")
    Path("newest").rename("runs/base/checkpoints/2")
    assert derived(*keys) != first
    assert "load_parameters_path" in refused("train", *keys, "steps=1", f"run_name={first}")
    assert "continues from those it began with" in maxdeck("train", *keys, "steps=2", f"run_name={first}").err
    assert "base/checkpoints/1" in Path(f"runs/{first}/config.yml").read_text()


def test_a_run_that_a_bad_row_stopped_resumes_exactly_once_that_is_fixed():
    rows = [{"text": text} for text in sentences(1000)]
    write_jsonl("data.jsonl", [*rows[:203], {"text": 7}, *rows[204:]])
    job = ["train", *JOB, "enable_data_shuffling=false", "data_streams=1", "steps=80"]
    assert "line 204" in refused(*job)
    write_jsonl("data.jsonl", rows)
    err = maxdeck(*job).err
    assert "Resuming at step" in err and "continues where it was" in err
    (run,) = Path("runs").iterdir()
    assert "already finished" in maxdeck(*job).err
    maxdeck(*job, "run_name=whole")
    assert metrics(run) == metrics("whole")


def resumed_on(texts, *keys):
    """Reads four batches of 400 sentences, and the rest of the pass after the file has been given `texts`."""
    write_sentences(count=400)
    batches = dataset("data.jsonl", "steps=999", "num_epoch=1", *keys).batches()
    assert len([*itertools.islice(batches, 4)]) == 4
    position = json.loads(json.dumps(batches.position()))
    write_jsonl("data.jsonl", ({"text": text} for text in texts))
    later, told = dataset("data.jsonl", "steps=999", "num_epoch=1", *keys).batches(), []
    with listening(told.append):
        later.restore(position)
    return [*later], " ".join(told)


@pytest.mark.parametrize("texts", [sentences(400)[::-1], sentences(400)[1:]], ids=["reordered", "one removed"])
@pytest.mark.parametrize("keys", [[], ["enable_data_shuffling=false"]])
def test_a_pass_over_reordered_data_starts_again_and_misses_no_document(texts, keys):
    later, told = resumed_on(texts, *keys)
    assert "starts again from the beginning" in told and pairs_in(later) == pairs_of(as_ids(texts))


def test_a_pass_in_order_continues_into_appended_rows():
    later, told = resumed_on(sentences(450), "enable_data_shuffling=false")
    whole = [*dataset("data.jsonl", "steps=999", "num_epoch=1", "enable_data_shuffling=false").batches()]
    assert "continues where it was" in told and pairs_in(later) == pairs_in(whole[4:])


@pytest.mark.parametrize("is_in_place", [True, False])
def test_a_file_that_changes_while_it_is_read_stops_the_reader_and_a_touched_one_does_not(is_in_place):
    corpus = dataset(write_sentences(), "steps=9").train
    before = corpus[5].tolist()
    shutil.copy("data.jsonl", "copy.jsonl")
    Path("copy.jsonl").rename("data.jsonl")
    assert corpus[5].tolist() == before
    Path("data.jsonl" if is_in_place else "new.jsonl").write_text(Path("data.jsonl").read_text().replace("cat", "dog"))
    if is_in_place:
        os.utime("data.jsonl", (1, 1))
    else:
        Path("new.jsonl").rename("data.jsonl")
    with pytest.raises(InputError, match="changed while it was being read"):
        corpus[5]


def test_a_streamed_shard_that_changes_before_its_turn_stops_the_reader(monkeypatch):
    monkeypatch.setattr("maxdeck.engine.data.opening.SHARD_BYTES", 1)
    for number in range(3):
        write_sentences(f"{number}.jsonl")
    shards = dataset("*.jsonl", "stream_above_gb=0", "steps=9").mixture[0][0]
    replace_in("2.jsonl", b"cat", b"dog")
    assert len(shards[1]) == 60
    with pytest.raises(InputError, match=r"2\.jsonl changed"):
        shards[2]


def test_large_local_data_is_sampled():
    with Path("large").open("wb") as file:
        file.truncate(2**40)
    before = digests.file_digests([Path("large")])
    with Path("large").open("r+b") as file:
        file.write(b"x")
    assert digests.file_digests([Path("large")]) != before


def test_prepared_parts_follow_their_source_and_a_lost_or_altered_one_is_refused(monkeypatch):
    monkeypatch.setattr("maxdeck.engine.data.prepare.PART_BYTES", 1000)
    Path("texts").mkdir()
    for number in range(3):
        write_jsonl(f"texts/{number}.jsonl", ({"text": text} for text in sentences(30, seed=number)))
    command = ["data", "prepare", *TINY, "dataset_path=texts", "-o", "tokens", "--workers", 1, "--json"]

    def prepare():
        (found,) = maxdeck(*command).rows()
        assert pairs_in(dataset("tokens").batches()) == pairs_in(dataset("texts").batches())
        return found["parts_written"]

    assert prepare() == 3
    replace_in("texts/1.jsonl", b"cat", b"dog")
    os.utime("texts/0.jsonl")
    assert prepare() == 1
    part = Path("tokens/part-00001.bin")
    for spoil in (part.with_suffix(".idx").unlink, lambda: replace_in(part, b"d\0o\0g", b"c\0o\0w")):
        spoil()
        assert "part-00001" in refused("train", *TINY, "dataset_path=tokens")
        assert prepare() == 1
    Path("texts/2.jsonl").unlink()
    assert prepare() == 0


def test_a_run_and_a_prepared_folder_without_digests_still_open():
    shutil.copytree(TESTS / "stored_runs/format-1", ".", dirs_exist_ok=True)
    Path("runs/stored").rename("runs/llama-04e7d4d7")  # The name that was derived from its settings alone.
    assert "already finished" in maxdeck("train", "job.yml", "run_name=", "steps=4").err
    assert derived("job.yml", "run_name=", f"model_file={HELPERS / 'odd_family.py'}") != "llama-04e7d4d7"
    write_sentences(count=9)
    assert "other inputs" in refused("train", "job.yml", "run_name=", "steps=4")

    maxdeck("data", "prepare", *TINY, "dataset_path=data.jsonl", "-o", "tokens")
    note = json.loads(Path("tokens/prepared.info").read_text())
    counts = {key: note["parts"]["part-00000"][key] for key in ("documents", "tokens", "bad_rows")}
    old = {key: value for key, value in note.items() if key not in ("vocabulary", "dataset_path", "row_template")}
    Path("tokens/prepared.info").write_text(json.dumps(old | {"parts": {"part-00000": counts}}))
    assert pairs_in(dataset("tokens").batches()) == pairs_in(dataset("data.jsonl").batches())


def scaled(factor, logprobs):
    return -factor * logprobs


class Weighted:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, logprobs):
        return scaled(self.weight, logprobs)


@pytest.mark.parametrize(
    "make",
    [
        lambda factor: lambda logprobs: scaled(factor, logprobs),
        lambda factor: jax.jit(lambda logprobs: scaled(factor, logprobs)),
        lambda factor: functools.partial(scaled, jnp.float32(factor)),
        lambda factor: eval("lambda logprobs: FACTOR * logprobs", {"FACTOR": factor}),
        lambda factor: eval(f"lambda logprobs: {factor} * logprobs"),
        Weighted,
    ],
    ids=["closure", "jit", "partial", "global", "constant", "attribute"],
)
def test_an_objective_is_known_by_its_code_and_the_values_that_it_uses(make):
    assert code_digest(TokenLoss(make(1))) == code_digest(TokenLoss(make(1))) != code_digest(TokenLoss(make(2)))


def test_a_run_refuses_another_loss_function():
    write_sentences()
    keys = dict(key.split("=") for key in JOB) | {"run_name": "r", "progress": False}
    api.train(steps=1, objective=TokenLoss(Weighted(1)), **keys)
    assert api.train(steps=1, objective=TokenLoss(Weighted(1)), **keys).state == "done"
    with pytest.raises(InputError, match="other code or values"):
        api.train(steps=2, objective=TokenLoss(Weighted(2)), **keys)


def test_an_edited_reward_is_refused_unless_it_had_stopped_the_run():
    write_jsonl("prompts.jsonl", ({"prompt": "Hi", "number": number} for number in range(40)))
    Path("rewards.py").write_text(
        "def share(completions, number):\n    return [1 / (n // 2 * 3 - 3) for n in number]\n"
    )
    job = ["rl", *TINY, *SCHEDULE, "dataset_path=prompts.jsonl", "reward_functions_path=rewards.py", "run_name=r"]
    job += ["num_generations=2", "max_prefill_predict_length=28", "enable_data_shuffling=false"]
    assert "line 3" in refused(*job, "steps=2")
    replace_in("rewards.py", b"- 3", b"+ 3")
    assert "From step 1 on, the run uses other content" in maxdeck(*job, "steps=2").err
    replace_in("rewards.py", b"+ 3", b"+ 4")
    assert "rewards.py has been edited" in refused(*job, "steps=3")


def test_a_position_without_a_digest_keeps_its_place_in_a_table_of_conversations():
    rows = [{"prompt": text, "completion": "yes", "number": 1} for text in sentences(200)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "chats.parquet")
    config = with_batch(load_job(["sft", *TINY, "dataset_path=chats.parquet", "max_target_length=128"]), "cpu", 1)
    chats = open_dataset(config, config.kind.load_tokenizer(None))
    batches, resumed = chats.batches(), chats.batches()
    next(remaining := iter(batches))
    position = {key: batches.position()[key] for key in ("batches", "path", "streams")}
    resumed.restore(position | {"fingerprint": 1})
    assert pairs_in(resumed) == pairs_in(remaining)


def test_prepare_refuses_rows_with_masked_labels():
    write_jsonl("ids.jsonl", [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}])
    assert "line 1: its labels" in refused("data", "prepare", *TINY, "dataset_path=ids.jsonl", "-o", "tokens")
