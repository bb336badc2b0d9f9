"""Templates with the habits of published ones: all of a conversation is written, and only its replies are learned."""

import pytest

from maxdeck.engine.errors import InputError
from rows import Job, assistant, call, user

PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
SYSTEM = {"role": "system", "content": "s"}
TWO_TURNS = [user("a"), assistant("b"), user("c"), assistant("d")]
CALLING = [user("a"), assistant("b", tool_calls=[call("f", x="y")]), {"role": "tool", "content": "r"}, assistant("d")]


def template(content="{{ m.content }}", *, end="<|end|>", before="", after=PROMPT):
    return f"{before}{{% for m in messages %}}<|{{{{ m.role }}}}|>{content}{end}{{% endfor %}}{after}"


def rendered(source, messages, keys=None, **fields):
    (text,) = Job(template=source, **keys or {}).read({"messages": messages, **fields}).texts
    return text


def test_a_header_that_always_follows_is_not_learned():
    always = template(after="<|assistant|>").replace("<|{{ m.role }}|>", "<|start|>{{ m.role }}:")
    always = always.replace("<|assistant|>", "<|start|>assistant:")
    assert rendered(always, TWO_TURNS) == (
        "<|start|>user:a<|end|><|start|>assistant:«b<|end|>»<|start|>user:c<|end|>"
        "<|start|>assistant:«d<|end|>»<|start|>assistant:"
    )


def test_when_the_assistant_speaks_first_the_default_system_message_is_not_learned():
    found = rendered(template(before="<|system|>Be kind.<|end|>"), TWO_TURNS[1:])
    assert found == "<|system|>Be kind.<|end|><|assistant|>«b<|end|>»<|user|>c<|end|><|assistant|>«d<|end|>»"


def test_an_end_of_several_tokens_is_learned_whole():
    assert rendered(template(end="</said><|end|>\n"), TWO_TURNS[:2]).endswith("«b</said><|end|>»\n")


def test_words_that_are_written_after_the_result_are_learned_and_the_result_is_not():
    source = (
        "{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>{% for c in m.tool_calls or [] %}"
        "{{ c.function | tojson }}<|result|>{% endfor %}{% if not m.tool_calls or messages[2] %}"
        "{% if m.tool_calls %}{{ messages[2].content }}</result>{% endif %}{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}" + PROMPT
    )
    assert rendered(source, CALLING) == (
        '<|user|>a<|end|><|assistant|>«{"name": "f", "arguments": {"x": "y"}}<|result|>»r</result>«b<|end|>»'
        "<|assistant|>«d<|end|>»"
    )


def test_generation_tags_cannot_leave_a_call_out():
    tagged = "{% generation %}{{ m.content }}{% endgeneration %}{{ m.tool_calls[0].function | tojson if m.tool_calls }}"
    assert "<|user|>a<|end|><|assistant|>«b{" in (found := rendered(template(tagged), CALLING))
    assert "}}<|end|>»<|tool|>r<|end|>" in found


def test_a_template_gets_the_form_that_it_takes():
    parts = template("{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}")
    assert rendered(parts, TWO_TURNS[:2]) == "<|user|>a<|end|><|assistant|>«b<|end|>»"
    as_text = template(
        "{% if m.tool_calls %}{{ m.tool_calls[0].function.name + m.tool_calls[0].function.arguments }}"
        "{% else %}{{ m.content }}{% endif %}"
    )
    assert rendered(as_text, [user("a"), assistant("", tool_calls=[call("f", x=1)])]).endswith('«f{"x": 1}<|end|>»')


@pytest.mark.parametrize(
    ("content", "reply", "kept"),
    [
        ("{{ m.content.split('</think>')[-1] }}", assistant("<think>r</think>b"), "<think>r</think>b"),
        ("{{ m.content }}", assistant("b", reasoning="r"), "<think>\nr\n</think>\n\nb"),
        (
            "{% if loop.last and m.thinking %}[{{ m.thinking }}]{% endif %}{{ m.content }}",
            assistant([{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "b"}]),
            "[r]b",
        ),
        (
            "{% if m.role == 'assistant' %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}",
            assistant("<think>r</think>b"),
            "<think>r</think>b",
        ),
    ],
)
def test_the_reasoning_of_every_learned_reply_is_kept(content, reply, kept):
    messages, turn = [user("a"), reply] * 2, "<|user|>a<|end|><|assistant|>«{}<|end|>»"
    assert rendered(template(content), messages) == turn.format(kept) * 2
    dropped = rendered(template(content), messages, {"drop_reasoning": True})
    assert dropped.replace("<think></think>", "") == turn.format("b") * 2


def test_a_system_message_that_is_written_only_before_a_last_question_is_kept_there():
    late = (
        "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>{% if loop.last and m.role == 'user' and "
        "messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}<|end|>{% endfor %}"
    )
    found = rendered(late + PROMPT, [SYSTEM, *TWO_TURNS])
    assert found == "<|user|>a<|end|><|assistant|>«b<|end|>»<|user|>s c<|end|><|assistant|>«d<|end|>»"


def test_tools_without_a_place_go_into_the_system_message():
    found = rendered(template(), [SYSTEM, *TWO_TURNS[:2]], tools=[{"name": "f"}])
    assert found.startswith('<|system|>s\n\nTools: [{"type": "function", "function": {"name": "f"}}]<|end|><|user|>')


def test_a_template_that_reads_a_message_still_gives_its_replies():
    source = template("{{ 'Hello!' if m.content == 'hi' }}{{ m.content }}")
    found = rendered(source, [user("a"), assistant("b"), user("hi"), assistant("d")])
    assert found == "<|user|>a<|end|><|assistant|>«b<|end|>»<|user|>Hello!hi<|end|><|assistant|>«d<|end|>»"


@pytest.mark.parametrize(
    ("content", "messages", "message"),
    [
        ("{{ m.content if m.role != 'system' }}", [SYSTEM, *TWO_TURNS], "leaves out the system's text, 's'"),
        ("{{ m.content | replace('secret', '') }}", [user("a secret b"), assistant("c")], "the user's text"),
        ("{{ m.content }}", CALLING, "cannot write tool calls"),
        ("{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}", CALLING, "the assistant's text"),
        (
            "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}",
            [user("a"), assistant("", tool_calls=[call("f", count=73)])],
            "arguments of a tool call",
        ),
        ("{{ m.content }}", [SYSTEM, user("<|user|>a<|end|>"), assistant("b")], "already in a chat format"),
    ],
)
def test_text_that_cannot_be_kept_is_refused(content, messages, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        rendered(template(content), messages)


def test_formatted_text_is_not_formatted_again():
    prompt = "<|user|>a<|end|><|assistant|>"
    rows = [{"prompt": prompt, "completion": "b<|end|>"}, {"prompt": prompt, "completion": "b"}]
    rows += [{"prompt": "a", "completion": "b<|end|>"}]
    assert Job().read(rows).texts == [f"{prompt}«b<|end|>»"] * 3
    assert Job().read({"text": f"{prompt}b<|end|>"}).texts == [f"«{prompt}b<|end|>»"]
    opened_by_bos = template().replace("<|{{ m.role }}|>", "{{ bos_token }}{{ m.role }}:").replace(PROMPT, "")
    opened_by_bos += "{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
    row = {"prompt": "<bos>user:a<|end|><bos>assistant:", "completion": "b"}
    assert Job(template=opened_by_bos).read(row).texts == [row["prompt"] + "«b<|end|>»"]
    pair = Job("dpo").read({"prompt": prompt, "chosen": "b", "rejected": "c<|end|>"})
    assert pair.texts == [f"{prompt}«b<|end|>»", f"{prompt}«c<|end|>»"]
    assert Job("rl").read({"prompt": prompt}).texts == [prompt]
