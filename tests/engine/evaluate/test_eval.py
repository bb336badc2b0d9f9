"""`maxdeck eval`, against lm-evaluation-harness's own `hf` back end and against transformers."""

import json
import math
import os
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml
from references import save_chat_model, their_greedy, their_logprobs

from maxdeck.engine.errors import InputError
from maxdeck.engine.evaluate.evaluated_model import EvaluatedModel
from maxdeck.engine.infer.loading import required_tokenizer
from maxdeck.engine.infer.model_config import inference_config
from maxdeck.engine.notices import listening
from maxdeck.engine.runs.folder import find_run
from maxdeck.engine.runs.watch import read_summary
from pseudo_terminal import INSTALLED, Terminal
from support import PROGRAM, TINY, in_a_process, maxdeck, refused, sentences, wait_until, write_jsonl, write_sentences

lm_eval = pytest.importorskip("lm_eval")

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima", "Norway": "Oslo", "Mali": "Bamako"}
CAPITALS |= {
    "Bhutan": "Thimphu",
    "Australia": "Canberra",
    "Iceland": "Reykjavík",
    "Turkey": "Ankara",
    "Laos": "Vientiane",
}
CAPITALS |= {"Brazil": "Brasília", "Canada": "Ottawa", "Nigeria": "Abuja", "Morocco": "Rabat", "Belize": "Belmopan"}
QUESTION = "Question: What is the capital of {{country}}?\nAnswer:"
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": name} for name in ("acc", "acc_norm", "brier_score")],
    },
    "written": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "ignore_case": True}, {"metric": "chrf"}],
        "filter_list": [{"name": "trimmed", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
    },
    "likely": {"output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}]},
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{ (country + ' has the capital ' + capital + '. ') * 9 }}",
        "num_fewshot": 0,
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


@pytest.fixture(autouse=True)
def tasks(in_a_scratch_folder, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("datasets").resolve())
    cities, rows = [*CAPITALS.values()] * 2, []
    for n, (country, capital) in enumerate(CAPITALS.items()):
        choices = np.roll(cities[n : n + 4], n % 4).tolist()
        rows.append({"country": country, "capital": capital, "choices": choices, "label": n % 4})
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(write_jsonl("capitals.jsonl", rows))}}
    common = {**data, "test_split": "train", "doc_to_text": QUESTION, "doc_to_target": "capital"}
    Path("tasks").mkdir()
    for name, task in TASKS.items():
        Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump({"task": name, **common, **task}))


def assert_the_harness_agrees(ours, model, names, context=None, **options):
    manager = pytest.importorskip("lm_eval.tasks").TaskManager(include_path="tasks", include_defaults=False)
    settings = {"pretrained": model, "dtype": "float32", "max_length": context}
    results = lm_eval.simple_evaluate("hf", settings, names, device="cpu", task_manager=manager, **options)["results"]
    assert ours.keys() == results.keys()
    for task, metrics in results.items():
        scores = {name.removesuffix(",none"): x for name, x in metrics.items() if "," in name and "stderr" not in name}
        assert {name: ours[task][name] for name in scores} == pytest.approx(scores, rel=1e-4)


@pytest.mark.parametrize("in_chat", [False, True])
def test_scores_are_those_of_the_harness(in_chat, monkeypatch):
    """The context is short, so prompts are cut and texts take several windows."""
    monkeypatch.setattr("lm_eval.api.metrics.stderr_for_metric", lambda **_: None)  # A bootstrap takes a minute.
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    model, tokenizer = save_chat_model("model")
    rows = [json.loads(line) for line in Path("capitals.jsonl").read_text().splitlines()]
    for row in rows[:2]:  # A random model is right only where its own answer is the target.
        ids = tokenizer.encode(QUESTION.replace("{{country}}", row["country"]))
        row["capital"] = tokenizer.decode(their_greedy(model, ids, 12)).split("\n")[0].split(".")[0].strip()
    write_jsonl("capitals.jsonl", rows)
    flags = ("--num-fewshot", 2, "--apply-chat-template") if in_chat else ()
    found = maxdeck(
        "eval", "model", "--tasks", ",".join(TASKS), "--include-path", "tasks", "--limit", 6, *flags, "--json",
        "max_target_length=150",
    )  # fmt: skip
    ours, options = found.rows()[0]["results"], {"num_fewshot": 2, "apply_chat_template": True} if in_chat else {}
    assert_the_harness_agrees(ours, "model", [*TASKS], 150, limit=6, **options)
    assert "lose their beginnings" in found.err if in_chat else ours["written"]["exact_match,trimmed"] == 2 / 6


def our_back_end(context):
    from maxdeck.engine.evaluate.harness_model import HarnessModel

    config = inference_config("model", {"max_target_length": context}, ["max_target_length"])
    model = EvaluatedModel(config, jax.devices()[:1], required_tokenizer(config))
    return lambda: HarnessModel(model)


def answers(back_end, prompts, **generation_kwargs):
    from lm_eval.api.instance import Instance

    requests = [Instance("generate_until", {}, (prompt, generation_kwargs), n) for n, prompt in enumerate(prompts)]
    return back_end.generate_until(requests)


def set_generation_config(**settings):
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": 257, "do_sample": True} | settings))


def their_back_end():
    return pytest.importorskip("lm_eval.models.huggingface").HFLM("model", device="cpu", dtype="float32")


def test_generation_config_changes_answers_as_it_does_in_the_harness():
    model, tokenizer = save_chat_model("model")
    prompts = [QUESTION.replace("{{country}}", country) for country in ("Peru", "Japan")]
    greedy = their_greedy(model, tokenizer.encode(prompts[0]), 3)
    set_generation_config(temperature=5.0)  # Only a task can turn sampling on.
    ours = our_back_end(128)
    plain = answers(their_back_end(), prompts, max_gen_toks=40)
    assert answers(ours(), prompts, max_gen_toks=40) == plain
    for of_model, of_task, is_plain in [
        ({"repetition_penalty": 3.0}, {}, False),
        ({"repetition_penalty": 3.0}, {"repetition_penalty": 1.0}, True),
        ({"top_k": 1}, {"temperature": 5.0}, True),
        ({"top_p": 0.001}, {"temperature": 5.0}, True),
        ({"min_p": 1.0}, {"temperature": 5.0}, True),
        ({"max_new_tokens": 50}, {}, False),
        ({"no_repeat_ngram_size": 1}, {}, False),
        ({"no_repeat_ngram_size": 2}, {}, False),
        ({"suppress_tokens": greedy[1:]}, {}, False),
        ({"begin_suppress_tokens": greedy}, {}, False),
        ({"bad_words_ids": [greedy[1:], [257]]}, {}, False),
        ({"eos_token_id": [257, greedy[1]], "min_new_tokens": 2}, {}, False),
        ({"eos_token_id": [257, greedy[1]], "min_new_tokens": 1}, {}, False),
        ({"eos_token_id": [257, greedy[1]], "min_length": len(prompts[0]) + 3}, {}, False),
    ]:
        set_generation_config(**of_model)
        back_end = our_back_end(128) if "eos_token_id" in of_model else ours
        theirs = answers(their_back_end(), prompts, max_gen_toks=40, **of_task)
        assert answers(back_end(), prompts, max_gen_toks=40, **of_task) == theirs, of_model
        assert (theirs == plain) == is_plain, of_model


def test_sampling_keeps_the_harness_s_50_likeliest_tokens_and_unused_settings_are_named():
    model, tokenizer = save_chat_model("model")
    set_generation_config(num_beams=2, typical_p=1.0, use_cache=True)
    ours = our_back_end(128)
    likeliest = model(**tokenizer("a", return_tensors="pt")).logits[0, -1].topk(50).indices
    allowed = {tokenizer.decode([token], skip_special_tokens=True) for token in likeliest}
    with listening((notices := []).append):
        assert {*answers(ours(), ["a"] * 64, max_gen_toks=1, temperature=100.0)} <= allowed
    assert {*notices} == {"These settings in the model's generation_config.json have no effect: num_beams."}
    assert {*answers(ours(), ["a"] * 64, max_gen_toks=1, temperature=100.0, top_k=None)} - allowed
    set_generation_config(top_p="high")
    with pytest.raises(InputError, match=r"generation_config\.json has top_p='high'"):
        answers(ours(), ["a"], max_gen_toks=1)


@pytest.mark.slow
@pytest.mark.parametrize("in_chat", [False, True])
@pytest.mark.hub
def test_scores_of_a_real_model_are_those_of_the_harness(in_chat):
    name, online = "HuggingFaceTB/SmolLM2-135M-Instruct", os.environ | {"HF_HUB_OFFLINE": "0", "XLA_FLAGS": ""}
    flags = (
        "--tasks",
        "tasks/choice.yaml,tasks/written.yaml",
        "--num-fewshot",
        2,
        *["--apply-chat-template"] * in_chat,
    )
    ours = in_a_process("eval", name, *flags, "--json", env=online).rows()[0]["results"]
    assert_the_harness_agrees(ours, name, ["choice", "written"], num_fewshot=2, apply_chat_template=in_chat)
    assert 0 < ours["written"]["exact_match,trimmed"] < 1 and ours["choice"]["acc"] > 0.25


def test_padding_and_masked_labels_are_not_scored():
    model, ids = save_chat_model("model")[0], [5, 6, 7, 8, 9]
    row = {"input_ids": [0, 0, *ids], "attention_mask": [0, 0] + [1] * 5, "labels": [-100] * 5 + ids[3:]}
    expected = their_logprobs(model, ids)
    result = maxdeck("eval", "model", "--perplexity", write_jsonl("rows.jsonl", [row]), "--json").rows()[0]["results"]
    assert (result["rows.jsonl"]["tokens"], result["rows.jsonl"]["loss"]) == (2, pytest.approx(-expected[2:].mean()))
    scored = maxdeck("score", "model", "--input", "rows.jsonl", "--json").rows()[0]["token_logprobs"]
    assert scored == pytest.approx(expected, abs=1e-4)


def test_perplexity_is_that_of_transformers():
    (model, tokenizer), texts = save_chat_model("model"), [*sentences(5), "東京 🙂 " * 9]
    write_jsonl("rows.jsonl", [{"text": ""}, *({"text": text} for text in texts)])
    Path("whole.txt").write_bytes("\r\n".join(texts).encode("utf-16"))
    files = ("--perplexity", "rows.jsonl", "--perplexity", "whole.txt")
    results = maxdeck("eval", "model", *files, "--json", "max_target_length=40").rows()[0]["results"]
    for name, documents in (("rows.jsonl", texts), ("whole.txt", ["\n".join(texts)])):
        windows = [ids[n : n + 41] for ids in tokenizer(documents).input_ids for n in range(0, len(ids) - 1, 40)]
        scores = np.concatenate([their_logprobs(model, ids) for ids in windows])
        expected = {"loss": -scores.mean(), "perplexity": math.exp(-scores.mean()), "tokens": len(scores), "window": 40}
        assert results[name] == pytest.approx(expected, rel=1e-4)


def test_bad_requests():
    save_chat_model("model")
    Path("empty.txt").touch()
    Path("broken.yaml").write_text(Path("tasks/choice.yaml").read_text().replace("capitals", "nowhere"))
    Path("unsafe.yaml").write_text(Path("tasks/choice.yaml").read_text() + "unsafe_code: true\n")
    Path("tabs.yaml").write_text("task: tabs\ndataset_kwargs:\n\tdata_files: capitals.jsonl\n")
    Path("unasked.yaml").write_text(Path("tasks/likely.yaml").read_text().replace("doc_to_text", "description"))
    for arguments, message in [
        ((), "--tasks NAME, or --perplexity FILE"),
        (("--perplexity", "empty.txt"), "nothing to score"),
        (("--perplexity", "capitals.jsonl"), "train_data_columns"),
        (("--tasks", "gone.yaml"), "gone.yaml was not found"),
        (("--tasks", "broken.yaml"), "Cannot load broken.yaml"),
        (("--tasks", "tabs.yaml"), "line 3 of"),
        (("--tasks", "unasked.yaml"), "doc_to_text is missing"),
        (("--tasks", "unsafe.yaml"), "--confirm-run-unsafe-code"),
        (("--tasks", "tasks/choice.yaml", "--apply-chat-template", "tokenizer_path=bytes"), "a model that has one"),
        (("--tasks", "tasks/written.yaml", "max_target_length=12"), "fill the context"),
        (("--watch", "--perplexity", "empty.txt"), "No run at model"),
    ]:
        assert message in refused("eval", "model", *arguments)


@pytest.mark.slow
def test_built_in_tasks_are_found_by_name():
    save_chat_model("model")
    assert "Did you mean hellaswag?" in refused("eval", "model", "--tasks", "helaswag")


@pytest.mark.slow
def test_watching_scores_each_checkpoint_once_and_the_dashboard_charts_them():
    job = ("train", *TINY, f"dataset_path={write_sentences()}", "run_name=r", "num_epoch=100000", "steps=1000000")
    asked = ("--perplexity", write_sentences("held.jsonl", 4), "--json")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([*PROGRAM, *job, "log_period=1000000"], **options) as training:
        try:
            wait_until(lambda: Path("runs/r/events").is_dir() and read_summary(find_run("r")).steps_done, training)
            with subprocess.Popen([*PROGRAM, "eval", "--watch", "r", *asked], **options) as watching:
                maxdeck("runs", "save", "r", "--wait")
                first = watching.stdout.readline()
                maxdeck("runs", "stop", "r", "--wait")
                rows = [json.loads(line) for line in [first, *watching.stdout]]
        finally:
            training.kill()
    saved = sorted(int(folder.name) for folder in Path("runs/r/checkpoints").iterdir() if folder.name.isdecimal())
    assert watching.returncode == 0 and [row["checkpoint"] for row in rows] == saved and len(saved) >= 2
    assert maxdeck("eval", "r", "--watch", *asked).rows() == []
    (last,) = maxdeck("eval", "r", *asked).rows()
    assert last["results"]["held.jsonl"] == pytest.approx(rows[-1]["results"]["held.jsonl"]) != rows[0]["results"]
    losses = [row["results"]["held.jsonl"]["loss"] for row in rows]
    logged = maxdeck("runs", "metrics", "r", "--scores", "--json").rows()
    assert [row["step"] - 1 for row in logged] == saved and len(set(losses)) == len(saved)
    assert [row["held.jsonl/loss"] for row in logged] == pytest.approx(losses)
    assert [x.mean for x in read_summary(find_run("r")).series["score/held.jsonl/loss"].spans] == pytest.approx(losses)
    with Terminal(INSTALLED, "monitor", "r", size=(120, 30)) as terminal:
        terminal.expect("Metrics")
        terminal.answer("2")
        terminal.expect("score/held.jsonl/loss")
    shutil.rmtree(f"runs/r/checkpoints/{saved[0]}/items")
    again = maxdeck("eval", "r", "--watch", *asked, "--limit", 2)
    assert "Skipping" in again.err and [row["checkpoint"] for row in again.rows()] == saved[1:]
