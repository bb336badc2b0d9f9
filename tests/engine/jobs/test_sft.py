import json
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from references import save_chat_model, tokenizers, torch, transformers

from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.data.opening import open_corpus
from maxdeck.engine.data.tokenizers.tokenizer import tokenizer_in
from support import TINY, assert_close, maxdeck, metrics, refused, sentences, write_jsonl

PROMPT = "{% if add_generation_prompt %}"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
# Each style's template, and what is learned of a reply, given whether it is the last.
STYLES = {
    "chatml": (CHATML + PROMPT + "<|im_start|>assistant\n{% endif %}", lambda text, _: f"{text}<|im_end|>"),
    "tagged": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}",
        lambda text, _: f"{text}<|im_end|>",
    ),
    "llama3": (
        "<s>{% for m in messages %}<|start|>{{ m.role }}<|end|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
        f"{PROMPT}<|start|>assistant<|end|>\n\n{{% endif %}}",
        lambda text, _: f"{text.strip()}<|eot|>",
    ),
    "gemma": (
        "<s>{% for m in messages %}<|start|>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
        "{{ m.content | trim }}<|end|>\n{% endfor %}" + PROMPT + "<|start|>model\n{% endif %}",
        lambda text, _: f"{text.strip()}<|end|>",
    ),
    "qwen3": (  # Only the last turn keeps its thought.
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
        f"{PROMPT}<|im_start|>assistant\n{{% endif %}}",
        lambda text, is_last: f"{'<think></think>' * is_last}{text}<|im_end|>",
    ),
    "mistral": (  # The system's words move to the last question.
        "<s>{% set asked = messages | selectattr('role', 'eq', 'user') | list %}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST] {% if m is sameas asked[-1] and messages[0].role == 'system' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %} {{ m.content | trim }}</s>{% endif %}{% endfor %}",
        lambda text, _: f" {text.strip()}</s>",
    ),
    "opened thought": (  # The prompt is no prefix of the whole.
        CHATML + PROMPT + "<|im_start|>assistant\n<think>\n{% endif %}",
        lambda text, _: f"{text}<|im_end|>",
    ),
}
MARKERS = ["<|im_start|>", "<|im_end|>", "<|start|>", "<|end|>", "<|eot|>", "<think>", "</think>", "[INST]", "[/INST]"]
SFT = ["sft.yml", *TINY, "vocab_size=320", "max_target_length=256", "enable_data_shuffling=false"]


def talk(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def write_chats(count=24):
    return write_jsonl("chats.jsonl", ({"messages": talk(text[:8], text[:8].upper())} for text in sentences(count)))


def save_tokenizer(template):
    """With merges, so that a token can hold both the end of a prompt and the start of a reply."""
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(["same same user assistant model edged\n\n"] * 2, 290, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner._tokenizer, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained("tokenizer")
    return tokenizer


def documents(*keys):
    """Each one's ids, and the runs of them that are learned."""
    found = {}
    for row in maxdeck("data", "preview", *SFT, "num_epoch=1", *keys, "--json").rows():
        columns = zip(row["segments"], row["tokens"], row["targets"], row["weights"], strict=True)
        for segment, places in groupby(columns, lambda column: column[0]):
            places = [*places]
            runs = [[place[2] for place in run] for weight, run in groupby(places, lambda x: x[3]) if weight]
            assert segment or not runs
            found |= {(places[0][1], *(place[2] for place in places)): runs} if segment else {}
    return found


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("style", STYLES)
def test_the_ids_are_the_templates_and_only_replies_are_learned(style, packing):
    template, learned = STYLES[style]
    tokenizer = save_tokenizer(template)
    chats = [
        talk("same", "same", "same", "same", system="same"),
        talk("a", "z", "b", "é🙂"),
        talk("c", "x ", "d", " y "),
    ]
    write_jsonl("chats.jsonl", ({"messages": chat} for chat in chats))
    found = documents("dataset_path=chats.jsonl", "tokenizer_path=tokenizer", f"packing={packing}")
    assert len(found) == len(chats)
    for chat in chats:
        runs = found[*tokenizer.apply_chat_template(chat, return_dict=False)]
        replies = [learned(turn["content"], turn is chat[-1]) for turn in chat if turn["role"] == "assistant"]
        assert [*map(tokenizer.decode, runs)] == replies


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_of_listed_answers_the_first_is_learned_and_unseen_images_are_refused(kind):
    rows = [{"image": "a.png", "query": "?", "label": label} for label in (["14"], ["[1]", "one"])]
    write_jsonl("charts.jsonl", rows)
    parquet.write_table(pyarrow.Table.from_pylist(rows), "charts.parquet")
    keys = [f"dataset_path=charts.{kind}", "train_data_columns=query,label"]
    assert "ignored_columns=image" in refused("data", "preview", *SFT, *keys)
    keys += ["ignored_columns=image"]
    assert sorted(documents(*keys).values()) == [[[*b" 14", 257]], [[*b" [1]", 257]]]
    told = maxdeck("data", "preview", *SFT, *keys).err
    assert "image" in told.partition("Unused:")[2] and "label after its first" in told


def test_prompts_are_read_as_conversations_are():
    save_tokenizer(CHATML)
    Path("set").mkdir()
    rows = [{"prompt": "a", "system": None}, {"messages": json.dumps(talk("b")), "system": "own"}]
    write_jsonl("set/train.jsonl", rows)
    Path("process.py").write_text("def process_data(x, dataset_name):\n    return x | {'source': dataset_name}")
    keys = {"use_rl": True, "hf_path": "set", "system_prompt": "usual", "dataset_processor_path": "process.py"}
    tokenizer = tokenizer_in(Path("tokenizer"))
    prompts = open_corpus(merge_settings({}, keys), [Path("set/train.jsonl")], tokenizer)
    for index, (system, text) in enumerate([("usual", "a"), ("own", "b")]):
        prompt = prompts.prompt(index)
        assert tokenizer.decode(prompt.ids, keep_special=True) == tokenizer.render(talk(text, system=system))
        assert prompt.row["source"] == "set"


def test_a_template_whose_replies_end_with_the_users_turn():
    tokenizer = save_tokenizer(
        "{% for m in messages %}{% if m.role == 'user' %}<|start|>{% else %}<|end|>{{ '<think>' * loop.last }}</think>"
        "{% endif %}{{ m.content }}{% endfor %}" + PROMPT + "<|end|><think>{% endif %}"
    )
    write_jsonl("chats.jsonl", [{"messages": talk("a", "b", "c", "d")}])
    keys = ["dataset_path=chats.jsonl", "tokenizer_path=tokenizer"]
    assert "<|start|> is added" in maxdeck("data", "preview", *SFT, *keys).err
    (runs,) = documents(*keys).values()
    assert [*map(tokenizer.decode, runs)] == ["</think>b<|start|>", "</think>d<|start|>"]


def test_replies_in_the_prompt_or_without_weight_are_not_learned():
    chat = talk("a", "b", "c", "d")
    chat[1]["weight"] = 0
    rows = [{"messages": chat}, {"prompt": talk("x", "b", "c"), "completion": "d"}]
    first, second = documents(f"dataset_path={write_jsonl('chats.jsonl', rows)}").values()
    assert first == second == [[*b" d", 257]]


def test_tools_read_alike_from_jsonl_json_and_parquet():
    def row(name, argument):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": {argument: 1}}}]}
        tool = {"name": name, "parameters": {"properties": {argument: {"type": "integer"}}}}
        ending = [{"role": "tool", "content": "7"}, {"role": "assistant", "content": "Seven", "reasoning": "so"}]
        return {"messages": [*talk("?"), call, *ending], "tools": [tool]}

    rows = [row("f", "x"), row("g", "y")]
    write_jsonl("a.jsonl", rows)
    Path("a.json").write_text(json.dumps(rows, indent=2), "utf-8-sig")
    parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    found = [documents(f"dataset_path=a.{kind}", "max_target_length=512") for kind in ("jsonl", "json", "parquet")]
    assert found[0] == found[1] == found[2]
    call, answer = b' <call>{"name": "f", "arguments": {"x": 1}}</call>', b" <think>so</think> Seven"
    assert [[*call, 257], [*answer, 257]] in found[0].values()
    save_tokenizer(CHATML)
    assert "cannot write tool calls" in refused("sft", *SFT, "dataset_path=a.jsonl", "tokenizer_path=tokenizer")


def test_cut_and_idle_rows_are_counted():
    idle, late, cut = talk("a"), talk("a" * 50, "b"), talk("a", "b" * 50)
    keys = [*SFT, "max_target_length=32", "dataset_path=chats.jsonl"]
    write_jsonl("chats.jsonl", ({"messages": chat} for chat in (idle, late, cut, talk("a", "b"))))
    shown = maxdeck("data", "preview", *keys, "num_epoch=1")
    assert "4 rows, 2 are cut at max_target_length=32, and 2 have nothing to learn" in shown.err
    assert "      '<bos>User: a\\nAssistant:'\n    + ' b<eos>'\n" in shown.out
    for chat, cause in ((idle, "never replies"), (late, "Raise it")):
        write_jsonl("chats.jsonl", [{"messages": chat}])
        assert cause in refused("sft", *keys)
    Path("chats.jsonl").write_text("\n")
    assert "no conversations" in refused("sft", *keys)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"words": "a"}, "train_data_columns"),
        ({"messages": "a"}, "not JSON"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "wizard"),
        ({"messages": [{"role": "user", "txt": "a"}]}, "no content"),
        ({"messages": talk([{"type": "image"}], "a")}, "Only text"),
        ({"messages": talk("a", "\ud800")}, "Unicode"),
        ({"messages": talk("a", "b"), "tools": [{}]}, "no name"),
    ],
)
def test_a_bad_row_gives_its_line(row, message):
    write_jsonl("chats.jsonl", [{"messages": talk("a", "b")}, row])
    error = refused("sft", *SFT, "dataset_path=chats.jsonl")
    assert "chats.jsonl, line 2" in error and message in error


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("chat_template=mine.jinja", "chat_template_path"),
        ("chat_template={{ messages[0].role }}", "leaves the answer out"),
        ("chat_template={{ messages", "Check the template"),
        ("chat_template_path=chats.jsonl", "Check the template"),
        ("use_sft=false", "maxdeck train"),
    ],
)
def test_bad_keys(key, message):
    assert message in refused("sft", *SFT, f"dataset_path={write_chats()}", key)


@pytest.mark.parametrize("only_replies", [True, False])
def test_the_loss_and_its_gradient_are_pytorchs(only_replies):
    model, tokenizer = save_chat_model("model")
    chats = [talk("one", "1"), talk("two and three", "2", "and?", "3 too"), talk("four", "4444")]
    write_jsonl("chats.jsonl", ({"messages": chat} for chat in chats))
    keys = ["opt_type=sgd", "learning_rate=1", "warmup_steps_fraction=0", "learning_rate_final_fraction=1", "steps=1"]
    keys += ["gradient_clipping_threshold=0", "num_epoch=1", "global_batch_size=8", "max_target_length=128"]
    keys += ["dtype=float32", "eval_interval=-1", "loss_chunk_tokens=8", f"sft_train_on_completion_only={only_replies}"]
    maxdeck("sft", "load_parameters_path=model", "dataset_path=chats.jsonl", "run_name=a", *keys)
    losses = []
    for chat in chats:
        ids = torch.tensor(tokenizer.apply_chat_template(chat, return_dict=False))
        labels = torch.full_like(ids, -100) if only_replies else ids.clone()
        for n in range(1, len(chat), 2):
            end = len(tokenizer.apply_chat_template(chat[: n + 1], return_dict=False))
            start = end - len(chat[n]["content"]) - 1  # A token for each byte, and one that ends the turn.
            labels[start:end] = ids[start:end]
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="none")
        losses.append(each[labels[1:] >= 0])
    (loss := torch.cat(losses).mean()).backward()
    np.testing.assert_allclose(metrics("a"), [loss.item()], rtol=1e-5)
    maxdeck("convert", "a", "exported", "--to", "hf", "--dtype", "float32")
    after = dict(transformers.AutoModelForCausalLM.from_pretrained("exported").named_parameters())
    for name, weight in model.named_parameters():
        assert_close((weight - after[name]).detach(), weight.grad, 1e-3, name)


def test_a_run_resumes_exactly_and_keeps_the_template_that_it_was_given():
    Path("mine.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ '=' if m.role == 'user' else eos_token }}{% endfor %}"
    )
    keys = [*TINY, f"dataset_path={write_chats()}", "chat_template_path=mine.jinja", "learning_rate_schedule_steps=6"]
    maxdeck("sft", *keys, "run_name=whole", "steps=6")
    maxdeck("sft", *keys, "run_name=parts", "steps=3")
    Path("mine.jinja").unlink()
    maxdeck("sft", *keys, "run_name=parts", "steps=6")
    assert metrics("parts") == metrics("whole") and metrics("whole")[-1] < metrics("whole")[0]
    maxdeck("convert", "whole", "exported", "--to", "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    assert tokenizer.apply_chat_template(talk("a", "b"), return_dict=False) == [*b"a=b", 257]
