"""The manual against the code: its generated pages, its links, and its commands."""

import importlib.util
import io
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pyarrow
import pytest
import typer

from maxdeck.cli.main import app
from maxdeck.engine.config import load, maxtext, show
from maxdeck.engine.config.schema import FIELDS, Config
from maxdeck.engine.config.sources import split_arguments
from support import TESTS, TINY, maxdeck, sentences, write_jsonl, write_sentences

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```.*?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def words_of(line):
    """Without what a synopsis marks as optional or left out, or the rest of a pipeline."""
    return shlex.split(re.sub(r" \[[^\]]*\]| \.\.\.| \| .*", "", line), comments=True)[1:]


def commands_in(page):
    code = "".join(BLOCK.findall(page.read_text(encoding="utf-8"))).replace("\\\n", " ")
    return [words_of(line) for line in re.findall(r"^(?:\$ | *)(maxdeck(?: .*)?)$", code, re.MULTILINE)]


def test_the_references_are_fresh():
    pages = runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run: python docs/generate.py"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert len(links) > 100 and not broken


def parse(tree, words, *, is_whole):
    command, rest = tree, words
    while rest and hasattr(command, "commands") and not rest[0].startswith("-"):
        command, rest = command.commands[rest[0]], rest[1:]
    if is_whole:
        given = command.make_context("maxdeck", [*rest]).params
        settings = [x for name in ("arguments", "overrides") for x in given.get(name) or () if "=" in x]
    else:  # Prose leaves out what a command needs.
        options = {"--help", "--debug", *(name for each in command.params for name in each.opts)}
        assert {x.partition("=")[0] for x in rest if x.startswith("--")} <= options
        settings = [x for x in rest if re.match(r"[\w.]+=", x) and x != "key=value"]
    if words[:1] != ["suite"]:  # It has variables of its own.
        check_settings(split_arguments(settings)[1])


def check_settings(settings):
    given = {name: value for name, value in load._translated(settings).items() if "architecture." not in name}
    for name, value in given.items():
        facts = show.explain(name)
        assert facts["status"] != "refused" or not maxtext.check({name: value}, {}, Config.from_flat({}))
        assert facts["key"] not in FIELDS or not load.validate({facts["key"]: value})[1]


def test_commands_parse():
    tree, wrong = typer.main.get_command(app), []
    lines = [(page, words, True) for page in PAGES for words in commands_in(page)]
    for page in PAGES:
        lines += [(page, words_of(x), False) for x in re.findall(r"`(maxdeck [^`|]+)`", prose(page))]
    for page, words, is_whole in lines:
        try:
            parse(tree, words, is_whole=is_whole)
        except Exception as error:
            wrong.append(f"{page.name}: maxdeck {shlex.join(words)}: {error!r}")
    assert len(lines) > 100 and not wrong, "\n".join(wrong)


NOT_RUN = {
    "^serve": "It never ends. test_serve.py starts it.",
    "^runs (save|profile|stop|set)": "They need a live run, as in test_watching.py.",
    "^runs fork .*-fix": "It is the output for a planted fault. test_planted_faults.py runs such fixes.",
    "^launch (logs|stop)": "They need a launched job, as in test_launch.py.",
    "^runs delete": "The later lines need the run. test_managing_runs.py deletes some.",
    "^convert .* hf://": "It pushes to the hub. test_push.py pushes to a mock.",
    "^config import": "It needs another trainer's file, as in test_importing.py.",
    "^eval .*--tasks": "The tasks are data sets on the hub.",
    "^suite .*(report|--rerun-failed)": "They need a suite that has run, as in test_suite.py.",
    **({} if importlib.util.find_spec("libtpu") else {"^compile (?!.*--lower-only)": "It needs libtpu."}),
    "^compile .*h100-8$": "It needs JAX's CUDA plugin, as in test_gpu_compiler.py.",
}
SHORT = "steps=2 global_batch_size=8 max_target_length=64 eval_steps=1"
SHORT_RL = "steps=1 batch_size=1 max_target_length=72 max_prefill_predict_length=64 eval_steps=1"
SMALL_LLAMA = "base_emb_dim=32 base_mlp_dim=48 base_num_decoder_layers=8 head_dim=8 vocab_size=264"
# A line's stand-in: each of these replaces what it matches. No bucket is reached, since a dry launch opens none.
EDITS = {
    "gs://bucket/": "",
    " --dashboard": "",
    "=151669": "=257",
    r"\bRUN\b": "mine",
    "^init .*": r"\g<0> --yes --force --job finetune --model MODEL --data some.txt",
    "^monitor.*": r"\g<0> --once",
    "^(train|sft|dpo|kto|reward|distill|launch local)(?!.*(Wan|--dry-run| rl |--on-policy)).*": rf"\g<0> {SHORT}",
    "^train .*profiler=xplane.*": r"\g<0> steps=4",
    "^sweep (?!.*--dry-run).*": rf"\g<0> {SHORT}",
    r"^(runs explain .*--step) \d+": r"\1 1",
    "^((launch local .*)?rl|distill --on-policy) .*": rf"\g<0> {SHORT_RL}",
    "^rl .*environment_path.*": r"\g<0> max_target_length=800 max_prefill_predict_length=790",
    "^train .*Wan.*": r"\g<0> steps=1 global_batch_size=8",
    "^(train|generate) .*Wan.*": r"\g<0> video_frames=9 video_height=32 video_width=48 max_caption_length=12",
    "^(train|convert|verify) .*llama3.1-8b.*": rf"\g<0> {SMALL_LLAMA}",
    "^distill model_name=gpt2 .*": r"\g<0> base_emb_dim=48 head_dim=4 base_num_decoder_layers=2 vocab_size=264",
    "^bench .*": rf"\g<0> {SMALL_LLAMA} base_num_decoder_layers=1 max_target_length=128 --repeats 1",
    "^chat .*": r"\g<0> --max-new-tokens 4",
    "^launch (?!local|list).*": r"\g<0> base_output_directory=gs://bucket/runs --dry-run",
    "^launch local .*": r"\g<0> --yes",
    "^compile (?!.*--lower-only).*": r"\g<0> --quick",
    "^suite run .*": r"\g<0> --dry-run",
}


def write_stand_ins(text):
    """A folder wins over the hub's model of that name."""
    from references import save_chat_model, save_reference

    layers = 28 if "trainable_parameters_mask" in text else 2  # It names late layers.
    _, tokenizer = save_chat_model("MODEL", max_position_embeddings=2048, num_hidden_layers=layers)
    for name in {
        *re.findall(r"\b(?:TEACHER|(?:openai-community|HuggingFaceTB|meta-llama)/[\w.-]+|Qwen/Qwen3-0.6B)", text)
    }:
        shutil.copytree("MODEL", name)
    for name in ("some.txt", "other.txt", "notes.txt"):
        Path(name).write_text("\n\n".join(sentences(400)))
    for name in ("texts.jsonl", "held-out.jsonl"):
        write_sentences(name)
    for folder in map(Path, ("data", "corpus")):
        folder.mkdir()
        (folder / "a.jsonl.zst").write_bytes(pyarrow.compress(Path("texts.jsonl").read_bytes(), "zstd", True))
    write_jsonl("chats.jsonl", ({"prompt": f"{n}?", "completion": "Yes"} for n in range(40)))
    write_jsonl("pairs.jsonl", ({"prompt": f"{n}?", "chosen": "Yes", "rejected": "No"} for n in range(40)))
    write_jsonl("labelled.jsonl", ({"prompt": f"{n}?", "completion": "Yes", "label": n % 2} for n in range(40)))
    write_jsonl("questions.jsonl", ({"question": f"{n} + 1?", "answer": n + 1} for n in range(40)))
    Path("chatml.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
    )
    tiny = [x for x in TINY if "batch" not in x and "length" not in x] + ["dataset_path=some.txt"]
    Path("job.yml").write_text("\n".join(x.replace("=", ": ") for x in [*tiny, "max_target_length=128"]))
    if re.search(r"\b(mine|RUN)\b", text) and "run_name=mine" not in text:
        start = ["load_parameters_path=MODEL", "dataset_path=some.txt", *SHORT.split()]
        maxdeck("train", *start, "steps=100", "run_name=mine")
    if "tools.py" in text:
        Path("tools.py").write_text(
            (TESTS.parent / "docs/environments.md").read_text().split("```python")[1].split("```")[0]
        )
    if "rollouts solver" in text:
        Path("rewards.py").write_text("def size(completions):\n    return [*map(len, completions)]")
        maxdeck(
            "rl", "load_parameters_path=MODEL", "dataset_path=questions.jsonl", *SHORT_RL.split(), "run_name=solver"
        )
    if "profile traced" in text and "run_name=traced" not in text:
        maxdeck("train", "job.yml", "run_name=traced", "steps=4", "profiler=xplane")
    if "maxtext-run" in text:
        job = ["model_name=llama3.1-8b", *SMALL_LLAMA.split(), "dataset_type=synthetic", *SHORT.split()]
        maxdeck("train", *job, "run_name=theirs")
        maxdeck("convert", "theirs", "maxtext-run", "--to", "maxtext")
        maxdeck("convert", "theirs", "meta-llama/Llama-3.1-8B", "--to", "hf", "--force")
    if "pythia" in text:
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        save_reference(("gpt_neox", sizes | {"vocab_size": 258}), "EleutherAI/pythia-70m")
        tokenizer.save_pretrained("EleutherAI/pythia-70m")
    if "Qwen3-VL" in text:
        from media_models import save_image, save_media_model

        save_media_model("qwen3_vl", "Qwen/Qwen3-VL-2B-Instruct")
        save_image("cat.jpg", 24, 24)
    if "Wan" in text:
        from video_support import write_clips, write_tiny

        write_tiny("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
        write_clips(Path(), 8, 9, 32, 48)


def runnable(page):
    return [x for x in map(shlex.join, commands_in(page)) if not any(re.search(pattern, x) for pattern in NOT_RUN)]


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if runnable(x)], ids=lambda page: page.stem)
def test_commands_run(page, monkeypatch):
    write_stand_ins("\n".join(runnable(page)))
    for line in runnable(page):
        for pattern, replacement in EDITS.items():
            line = re.sub(pattern, replacement, line)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
        print("maxdeck", line)
        if line.startswith(("train", "sft", "dpo", "kto", "reward", "distill", "rl")):  # A preset would be large.
            assert maxdeck(*shlex.split(line), "--dry-run", "--json").rows()[0]["parameters"] < 1e7
        maxdeck(*shlex.split(line))
