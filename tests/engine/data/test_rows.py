"""The layouts of rows, and what becomes of each field."""

import json
import random
import re
from pathlib import Path

import pytest
from references import save_chat_model

from data_files import WRITERS, dataset
from maxdeck.engine.data.chat import layouts
from maxdeck.engine.errors import InputError
from rows import FULL_TEMPLATE, Job, assistant, call, user
from support import TINY, maxdeck, refused, write_jsonl


@pytest.fixture(scope="module")
def sft():
    return Job()


@pytest.fixture(scope="module")
def dpo():
    return Job("dpo")


@pytest.fixture(scope="module")
def rl():
    return Job("rl", max_prefill_predict_length=500)


def exchange(question, answer, before=""):
    return f"{before}<|user|>{question}<|end|><|assistant|>«{answer}<|end|>»"


def text(value, kind="text"):
    return {"type": kind, "text": value}


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]},
        {"Messages": [{"Role": "USER", "Content": "a\n\nb"}, {"role": "assistant", "text": "c"}]},
        {"prompt": "a\n\nb", "completion": "c"},
        {"prompt": [user("a\n\nb")], "completion": [assistant("c")]},
        {"prompt": json.dumps([user("a\n\nb")]), "completion": json.dumps([assistant("c")])},
        {"messages": repr([user("a\n\nb"), assistant("c")])},
        {"messages": repr([user("a\n\nb"), assistant("c")]).replace("}, {", "}\n {")},
        {"messages": [user("a\n\nb")], "response": "c"},
        {"instruction": "a", "input": "b", "output": "c", "text": "Below is a task. a b c"},
        {"instruction": "a", "input": "b", "output": "c", "prompt": "Below is a task. a b c"},
        {"INSTRUCTION": "a\n\nb", "input": float("nan"), "RESPONSE": "c"},
        {"instruction": "a", "context": "b", "response": "c", "category": "closed question and answer"},
        {"instruction": "a", "input": "b", "response": "c"},
        {"question": "a", "context": "b", "answers": {"text": ["c", "d"], "answer_start": [0, 1]}},
        {"Question ": "a", "Passage": "b", "Answer": "c"},
        {"input": "a\n\nb", "output": "c"},
        {"article": "a\n\nb", "highlights": "c"},
        {"problem": "a\n\nb", "solution": "c", "answer": 7},
        {"messages": [user([text("a\n\n", "input_text"), "b"]), assistant([text("c", "output_text")])]},
        {"contents": [{"role": "user", "parts": [{"text": "a\n\nb"}]}, {"role": "model", "parts": [{"text": "c"}]}]},
        {"conversations": ["a\n\nb", "c"]},
        {"conversation": [{"input": "a\n\nb", "output": "c"}]},
        {"input": [user("a\n\nb")], "output": "c", "reasoning": "off"},
        {"texts": [{"user": "a\n\nb", "assistant": "c"}]},
        {"prompt": [text("a\n\nb")], "completion": [text("c")]},
        {"prompt": "a\n\nb", "completion": "c", "label": True},
    ],
)
def test_the_known_layouts(row, sft):
    assert sft.read(row).texts == [exchange("a\n\nb", "c")]


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"choices": ["x", "y"], "answer": 1}, "B. y"),
        ({"options": '["x", "y"]', "label": "0"}, "A. x"),
        ({"choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}, "B"),
        ({"A": "x", "B": "y", "answer": "A"}, "A"),
    ],
)
def test_choices_are_listed_in_the_prompt(fields, answer, sft):
    assert sft.read({"question": "q"} | fields).texts == [exchange("q\n\nA. x\nB. y", answer)]


def test_what_goes_beside_the_messages(sft):
    row = {"system_prompt": "s", "history": [["h", "i"]], "question": "q", "Complex_CoT": "r", "Response": "a"}
    earlier = "<|system|>s<|end|><|user|>h<|end|><|assistant|>i<|end|>"
    found = sft.read(row | {"id": 3, "note": "short"})
    assert found.texts == [exchange("q", "<think>r</think>a", earlier)]
    assert "system_prompt → system message, history → history, question → prompt" in found.notices
    assert "Complex_CoT → reasoning, Response → reply. Unused: id, note." in found.notices


def test_an_answer_that_is_json_stays_text(sft):
    answer = '[{"from": "Oslo", "value": 3}]'
    assert sft.read({"prompt": "q", "completion": answer}).texts == [exchange("q", answer)]


@pytest.mark.parametrize(
    ("calling", "result", "tools"),
    [
        ([assistant(None, tool_calls=[call("f", x=1)])], {"role": "tool", "content": "7"}, "tools"),
        (
            [assistant(None, function_call={"name": "f", "arguments": '{"x": 1}'})],
            {"role": "function", "content": "7"},
            "functions",
        ),
        (
            [{"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'}],
            {"from": "observation", "value": 7},
            "tools",
        ),
        (
            [assistant([{"type": "tool_use", "name": "f", "input": {"x": 1}}])],
            user([{"type": "tool_result", "content": [text("7")]}]),
            "tools",
        ),
        (
            [{"type": "function_call", "name": "f", "arguments": '{"x": 1}'}],
            {"type": "function_call_output", "output": "7"},
            "tools",
        ),
        (
            [{"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"x": 1}}}]}],
            {"role": "user", "parts": [{"functionResponse": {"response": 7}}]},
            "tools",
        ),
    ],
)
def test_every_spelling_of_a_tool_call(calling, result, tools, sft):
    row = {"messages": [user("q"), *calling, result, assistant("a")], tools: '[{"name": "f"}]'}
    offered = '<|tools|>[{"type": "function", "function": {"name": "f"}}]'
    asked = exchange("q", '<call>{"name": "f", "arguments": {"x": 1}}</call>', offered)
    assert sft.read(row).texts == [asked + "<|tool|>7<|end|><|assistant|>«a<|end|>»"]


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"train": False}, {"training": "false"}, {"loss": False}, {"masked": True}, {"loss_scale": 0}],
)
def test_a_reply_that_is_marked_is_not_learned(mark, sft):
    row = {"messages": [user("a"), assistant("bad", **mark), user("b"), assistant("c")]}
    assert sft.read(row).texts == [exchange("b", "c", "<|user|>a<|end|><|assistant|>bad<|end|>")]


def test_marks_on_a_row_and_on_part_of_a_reply(sft):
    rows = [
        {"prompt": "a", "completion": "bad", "label": False},
        {"messages": [user("a"), assistant("bad")], "kto_tag": False},
        {"messages": [user("a"), assistant([text("bad") | {"train": False}, text(" good")])]},
        {"messages": [user("a"), assistant("x bad", train_detail=[{"begin_offset": 2, "end_offset": 4, "train": 0}])]},
        {"segments": [{"text": "bad ", "label": False}, {"text": "good", "label": True}]},
    ]
    asked = "<|user|>a<|end|><|assistant|>"
    assert sft.read(rows).texts == ["", "", f"{asked}bad« good<|end|>»", f"{asked}«x »bad«<|end|>»", "bad «good<eos>»"]
    row = {"messages": [user("a"), assistant("bad", weight=0)]}
    assert Job(sft_train_on_completion_only=False).read(row).texts == [f"«{asked}»bad«<|end|>»"]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_labels_and_the_attention_mask_are_honoured(kind, sft):
    ids = [*b"_abcd__"]
    row = {"input_ids": ids, "attention_mask": [0, 1, 1, 1, 1, 0, 0], "labels": [-100] * 3 + ids[3:]}
    WRITERS[kind](path := f"ids.{kind}", [row])
    assert sft.read(path).texts == ["ab«cd»"]
    assert dataset(path).train[0].tolist() == [[97, 0], [98, 0], [99, 1], [100, 1]]
    assert dataset(path, "ignored_columns=labels").train[0].tolist() == [*b"abcd"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "q", "answer": ""}, "the answer in answer is empty"),
        ({"instruction": "q", "output": float("nan"), "text": "q"}, "the answer in output is empty"),
        ({"instruction": "q", "output": None, "text": "q"}, "expected messages, or a prompt and its answer"),
        ({"question": " ", "answer": "a"}, "the prompt in question is empty"),
        ({"messages": [user("q"), assistant(" ")]}, "message 2, a reply, is empty"),
        ({"question": "q", "background": "It rained all day.", "answer": "a"}, "ignored_columns=background"),
        ({"question": "q", "背景": "昨日は一日中雨が降った", "answer": "a"}, "ignored_columns=背景"),
        ({"messages": [user("q"), assistant("a")], "context": "It rained all day."}, "ignored_columns=context"),
        ({"question": "q", "answer": "a", "image": "a.png"}, "use_multimodal=true"),
        ({"role": "prompter", "text": "q"}, "a single message"),
        ({"question": "q", "answer": "a", "x y": "b c d", "z": "e f g"}, "set 'ignored_columns=x y,z'"),
        ({"question": "q", "output": ["x", "y"]}, "lists several answers"),
        ({"question": "q", "choices": ["x", "y"], "answer": 2}, "no index, from 0"),
        ({"question": "q", "choices": ["1", "2"], "answer": "1"}, "may be an index or the text"),
        ({"question": "q", "answer": "a", "label": 0}, "may mark a bad answer"),
        ({"messages": [user("q"), assistant("a", weight=0.5)]}, "weight should be true or false"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "without a shift"),
    ],
)
def test_what_would_be_misread_is_a_bad_row(row, message, sft):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 2: .*{re.escape(message)}"):
        sft.read([{"prompt": "a", "completion": "b"}, row])


@pytest.mark.parametrize(
    ("keys", "question", "unused"),
    [
        ({"ignored_columns": "my notes"}, "q", "My notes"),
        ({"train_data_columns": "question,answer"}, "q", "My notes"),
        ({"train_data_columns": "my_notes,question,answer"}, "It rained all day.\n\nq", "none"),
        ({"row_template": {"prompt": "{{ row['My notes'] }} {{ Question }}"}}, "It rained all day. q", "none"),
        ({"row_template": '{context: "{{ my_notes }}{% if absent %}!{% endif %}"}'}, "q\n\nIt rained all day.", "none"),
        ({"row_template": '{"prompt": {{ my_notes | tojson }}}'}, "It rained all day.", "question"),
    ],
)
def test_the_keys_that_use_or_ignore_a_field(keys, question, unused):
    found = Job(**keys).read({"question": "q", "My notes": "It rained all day.", "answer": "a"})
    assert found.texts == [exchange(question, "a")] and f"Unused: {unused}." in found.notices


def test_row_template_in_pretraining_and_its_faults():
    write_jsonl("a.jsonl", [{"title": "t", "body": "b"}])
    assert dataset("a.jsonl", "row_template={{ title }}: {{ body }}").train[0].tolist() == [256, *b"t: b", 257]
    for template, message in (
        ("{{ titel }}", "line 1: row_template failed ('titel' is undefined). The row's fields are title, body"),
        ("{{ title", "not valid Jinja"),
        ("{{ title.__class__.__mro__ }}", "unsafe"),
    ):
        assert message in refused("train", *TINY, "dataset_path=a.jsonl", f"row_template={template}")


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "a", "input": "b", "chosen": "y", "rejected": "n"},
        {"Prompt": "a\n\nb", "Chosen": "y", "Rejected": "n"},
        {"query": "a", "context": "b", "chosen_response": "y", "rejected_response": "n"},
        {"conversation": [user("a\n\nb")], "chosen": {"from": "gpt", "value": "y"}, "rejected": assistant("n")},
        {"prompt": "a", "chosen": [user("a\n\nb"), assistant("y")], "rejected": [user("a\n\nb"), assistant("n")]},
        {
            "input": {"messages": [user("a\n\nb")]},
            "preferred_output": [assistant("y")],
            "non_preferred_output": [assistant("n")],
        },
        {"messages": [user("a\n\nb"), assistant("y")], "chosen": "y", "rejected": "n"},
        {"prompt": "a\n\nb", "response_0": "n", "response_1": "y", "better_response_id": 1},
        {"context": [user("a\n\nb")], "response1": "y", "response2": "n", "overall_preference": -2},
    ],
)
def test_the_layouts_of_preferences(row, dpo):
    assert dpo.read(row).texts == [exchange("a\n\nb", "y"), exchange("a\n\nb", "n")]


def test_a_pair_has_a_prompt_or_is_refused(dpo):
    row = {"a": "x", "b": "z", "good": "y", "bad": "n"}
    assert Job("dpo", train_data_columns="a,b,good,bad").read(row).texts == [exchange("x\n\nz", x) for x in "yn"]
    assert dpo.read({"chosen": "Sky: blue", "rejected": "Sky: red"}).texts[0] == "<bos>Sky: «blue<eos>»"
    for row, message in (
        ({"ask": "Colour?", "chosen": "It is blue", "rejected": "It is red"}, "ignored_columns=ask"),
        ({"prompt": "", "chosen": "It is blue", "rejected": "It is red"}, "the prompt in prompt is empty"),
        ({"chosen": [user("a"), assistant("y")], "rejected": [user("b"), assistant("n")]}, "different prompts"),
        ({"chosen": "Blue", "rejected": "Red"}, "expected a prompt"),
        ({"chosen": [assistant("Blue")], "rejected": [assistant("Red")]}, "expected a prompt"),
        ({"prompt": "Colour?", "chosen": "Blue", "rejected": ""}, "the answer in rejected is empty"),
    ):
        with pytest.raises(InputError, match=message):
            dpo.read(row)


@pytest.mark.parametrize(
    ("row", "asked", "answer"),
    [
        ({"Question": "a", "context": "b", "Answer": 3, "solution": "Add one and two."}, "a\n\nb", 3),
        ({"prompt": [user("a")], "reward_model": {"ground_truth": "3"}, "extra_info": {"x": "1 a b c"}}, "a", "3"),
        ({"messages": [user("a"), assistant("3")]}, "a", "3"),
        ({"problem": "a", "choices": ["x", "y"], "answer": 1}, "a\n\nA. x\nB. y", "B"),
    ],
)
def test_the_layouts_of_prompts(row, asked, answer, rl):
    assert rl.read(row).texts == [f"<|user|>{asked}<|end|><|assistant|>"]
    assert rl.corpus(row).prompt(0).answer == answer


def test_a_field_for_the_rewards_stays_out_of_a_complete_prompt():
    Path("rewards.py").write_text("def passes(completions, input, **row):\n    return row['tests']")
    job, row = Job("rl", reward_functions_path="rewards.py"), {"prompt": "a", "input": "b", "tests": "run it all now"}
    found = job.read(row)
    assert found.texts == ["<|user|>a<|end|><|assistant|>"] and "input → rewards, tests → rewards" in found.notices
    with pytest.raises(InputError, match="ignored_columns=hint"):
        job.read(row | {"hint": "Think of the tide."})


def test_init_reads_rows_as_the_job_does():
    save_chat_model("model")
    Path("pairs.csv").write_text("Query,Chosen,Rejected\nq,y,n\nq,y,\n")
    asked = ["init", "--job", "dpo", "--model", "model", "--data", "pairs.csv", "--yes"]
    assert "line 3: the answer in Rejected is empty" in refused(*asked)
    Path("pairs.csv").write_text("Query,Chosen,Rejected\nq,y,n\n")
    assert "Wrote" in maxdeck(*asked).out


_TEMPLATES = [
    FULL_TEMPLATE,
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] | trim }}<|end|>"
    "{% endfor %}<|assistant|>",
    "{% for m in messages if m.role != 'system' %}{{ m.role }}: {% if loop.last %}{{ m.reasoning_content }} {% endif %}"
    "{{ m.content }}{{ eos_token }}{% endfor %}",
]


def _random_row(rng, kind):
    """With a unique word in each field. Also the field of each word, and whether that must not be learned."""
    planted = {}

    def words(field, *, is_prompt=True):
        planted[word := f"{chr(ord('A') + len(planted))}zq"] = field, is_prompt
        return rng.choice(["{}", "it is {} here", " {}\n"]).format(word)

    def reply(field):
        is_marked = rng.random() < 0.15
        message = assistant(words(field, is_prompt=is_marked), **({"train": False} if is_marked else {}))
        extra = rng.choice(["reasoning", "tool_calls", "mood", "", "", ""])
        if extra == "tool_calls":
            return message | {extra: [call("f", x=words(field, is_prompt=is_marked))]}
        shown = "a message's reasoning_content" if extra == "reasoning" else f"a message's {extra}"
        return message | ({extra: words(shown, is_prompt=is_marked)} if extra else {})

    def spelled(name):
        return rng.choice([name, name, name.title(), name.upper()])

    row = {}
    if kind == "sft" and rng.random() < 0.5:
        name = spelled(rng.choice(layouts.CONVERSATION[:3]))
        turns = [each for _ in range(rng.randint(1, 2)) for each in (user(words(name)), reply(name))]
        row[name] = json.dumps(turns) if rng.random() < 0.3 else turns
    groups = [(layouts.PROMPT, 0.2 if row else 0.95), (layouts.PROMPT, 0.1), (layouts.CONTEXT, 0.3)]
    groups += [(layouts.SYSTEM, 0.3), (layouts.METADATA, 0.3), (("notes", "hint", "text"), 0.2)]
    for names, chance in groups:
        if rng.random() < chance and (name := spelled(rng.choice(names))) not in row:
            row[name] = words(
                name,
            )
    if rng.random() < 0.15:
        row["choices"] = [words("choices"), words("choices")]
    answers = {"sft": [(layouts.ANSWER, 0.9), (layouts.ANSWER, 0.1), (layouts.REASONING, 0.2)], "rl": []}
    for names, chance in answers.get(kind, [(["chosen"], 1), (["rejected"], 1)]):
        if rng.random() < chance and (name := spelled(rng.choice(names))) not in row:
            row[name] = words(name, is_prompt=False)
    return dict(rng.sample(sorted(row.items(), key=lambda item: item[0]), len(row))), planted


@pytest.mark.parametrize("kind", ["sft", "dpo", "rl"])
@pytest.mark.parametrize("template", range(len(_TEMPLATES)))
def test_every_word_is_learned_or_in_the_prompt_or_listed_or_refused(kind, template):
    rng, job = random.Random(f"{kind}{template}"), Job(kind, _TEMPLATES[template], max_prefill_predict_length=999)
    accepted = 0
    for _ in range(150):
        row, planted = _random_row(rng, kind)
        try:
            texts, notices = job.read(row)
        except InputError as error:
            assert re.search("ignored_columns=|train_data_columns|chat_template_path", str(error)), row
            continue
        accepted += 1
        learned = " ".join(re.findall("«(.*?)»", " ".join(texts), re.DOTALL))
        unused = re.search(r"Unused: (.*)\.", notices)[1].split(", ")
        for word, (field, is_prompt) in planted.items():
            assert word in " ".join(texts) or field in unused, (word, row, texts, notices)
            if word in " ".join(texts) and field.lower() != "text":  # That is a prompt, or a text to learn.
                assert (word in learned) != is_prompt, (word, row, texts)
    assert accepted > 50
