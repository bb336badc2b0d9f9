"""The Modelfile beside a GGUF file, and with `ollama` on PATH the prompts that Ollama makes from it."""

import json
import os
import shutil
import socket
import subprocess
import urllib.request
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import transformers
from references import save_chat_model

from chat_templates import published
from maxdeck import templates
from maxdeck.engine.convert.ollama_template import chat_layout
from maxdeck.engine.data.tokenizers.chat_templates import _with_template
from maxdeck.engine.data.tokenizers.tokenizer import ByteTokenizer
from support import maxdeck, refused, wait_until

pytest.importorskip("gguf")

TO_GGUF = ("convert", "model", "my model.gguf", "--to", "gguf")
MODELFILE = Path("my model.Modelfile")
PUBLISHED = (
    *("smollm2", "qwen2_5", "qwen3", "qwen3_thinking_2507", "llama3", "llama3_1", "llama3_2", "gemma", "gemma3"),
    *("mistral", "mistral_7b_v0_3", "mistral_nemo", "tinyllama", "deepseek_r1_distill"),
)
OWN = {
    "plain": (templates.FOLDER / "plain_chat.jinja").read_text(),
    # What Go's and the Modelfile's parsers would take for their own syntax, or drop.
    "awkward": r"""{% for m in messages %}{{ ' {{ .X }} \"\"\"\n#\\\t\u00a0\u200d😀' ~ m.role ~ m.content }}"""
    r"""{% endfor %}{{ '\"\"\"\n ' }}""",
}
EACH = "{% for m in messages %}{{ m.role }}: EACH</s>{% endfor %}"


def source(name):
    return OWN.get(name) or published(name)


def convert_with(template):
    Path("template.jinja").write_text(template)
    return maxdeck(*TO_GGUF, "chat_template_path=template.jinja", "--force")


def layout_of(template):
    return chat_layout(partial(_with_template(ByteTokenizer(), template).render, add_generation_prompt=True))


def test_the_modelfile_has_the_models_template_and_stop_tokens():
    save_chat_model("model", eos_token_id=[257, 256])
    result = maxdeck(*TO_GGUF)
    lines = MODELFILE.read_text().splitlines()
    assert "-f '" in result.out and not result.err
    assert lines[0] == "FROM ./my model.gguf" and lines[-2:] == ['PARAMETER stop "</s>"', 'PARAMETER stop "<s>"']
    template = "\n".join(lines[1:-2])
    assert '{{ "system: " }}{{ $.System }}{{ "</s>user: " }}' in template
    assert "<s>" not in template  # Ollama adds it.
    assert template.endswith('{{ "</s>assistant: " }}{{ end }}"""')
    maxdeck(*TO_GGUF, "tokenizer_path=bytes", "--force")
    assert 'TEMPLATE """{{ .Prompt }}"""' in MODELFILE.read_text()


def test_a_modelfile_is_not_replaced_without_force():
    save_chat_model("model")
    MODELFILE.write_text("mine")
    assert "Modelfile exists" in refused(*TO_GGUF) and MODELFILE.read_text() == "mine"
    assert "control characters" in refused("convert", "model", "a\nb.gguf", "--to", "gguf")


def test_each_difference_from_the_template_gets_a_notice():
    save_chat_model("model")
    for template, message in [
        (published("llama3_2"), "today's date"),
        (published("gemma"), "no system message"),
        (published("tinyllama"), "starts each prompt with <s>"),
        ("<s>" + EACH.replace("EACH", "{{ m.content.lstrip() }}"), "whitespace"),
        (EACH.replace("EACH", "{{ loop.index }} {{ m.content }}"), "has no TEMPLATE"),
    ]:
        notices = convert_with(template).err.splitlines()
        assert len(notices) == 1 and message in notices[0]
    assert "\nTEMPLATE" not in MODELFILE.read_text() and "PARAMETER stop" in MODELFILE.read_text()


@pytest.mark.parametrize(
    "each",
    [
        "{{ m.content | tojson }}",
        "{{ m.content | e }}",
        "{{ m.content }}{{ m.content }}",
        "{{ m.content if loop.revindex < 6 }}",
        "{{ m.content }}{{ raise_exception('One turn only') if loop.index > 2 }}",
    ],
)
def test_a_template_that_does_more_than_frame_its_messages_is_not_translated(each):
    assert layout_of(EACH.replace("EACH", "{{ m.content }}")) and not layout_of(EACH.replace("EACH", each))


def test_published_templates_are_translated():
    layouts = {name: layout_of(source(name)) for name in PUBLISHED}
    assert [name for name, layout in layouts.items() if not layout] == []
    assert "named SmolLM" in layouts["smollm2"].before_user and not layouts["smollm2"].trimmed_roles
    assert layouts["gemma3"].trimmed_roles == {"user", "assistant"}
    assert layouts["mistral_nemo"].assistant_to_system == "<eos>[INST]"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Yields a function that creates a model from the Modelfile, and returns a way to chat with it."""
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on PATH")
    home = tmp_path_factory.mktemp("ollama")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    variables = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    variables |= {"PATH": os.environ["PATH"], "OLLAMA_GO_TEMPLATE": "1"}  # Newer versions may prefer the file's Jinja.

    def ask(path, **body):
        request = urllib.request.Request(f"http://{host}/api/{path}", json.dumps(body).encode() if body else None)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
            return json.load(reply)

    def is_up():
        with suppress(OSError):
            return ask("version")

    def create():
        subprocess.run(["ollama", "create", "mine", "-f", MODELFILE], env=variables, check=True, capture_output=True)
        return partial(ask, "chat", model="mine", stream=False, options={"num_predict": 1, "num_thread": 1})

    with (home / "log").open("w") as log:
        server = subprocess.Popen(["ollama", "serve"], env=variables, stdout=log, stderr=log)
        try:
            wait_until(is_up, server)
            yield create
        finally:
            server.terminate()  # It then stops its runners.
            server.wait()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PUBLISHED, *OWN])
def test_ollama_prompts_as_the_chat_template_does(ollama, name):
    save_chat_model("model", max_position_embeddings=2048)
    convert_with(source(name))
    chat = ollama()
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    render = partial(tokenizer.apply_chat_template, chat_template=source(name), tokenize=False)
    texts = [' Say "hi" {{ .X }}\n', "\n\nÇa va 東京 ", "1 < 2", " x", "\tBye\n\n"]
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    systems = [[], *([] if name == "gemma" else [[{"role": "system", "content": " Be brief.\n"}]])]

    def prompt(messages):
        return chat(messages=messages, _debug_render_only=True)["_debug_info"]["rendered_template"]

    for messages in (system + turns[:count] for system in systems for count in (1, 3, 5)):
        expected = render(messages, add_generation_prompt=True).removeprefix("<s>")
        assert prompt(messages) == expected
    assert chat(messages=messages)["prompt_eval_count"] == len(tokenizer.encode(expected))  # With one BOS.
    assert prompt(turns[1:]) == prompt(turns[2:])  # As after Ollama has cut a long conversation.
    assert prompt(turns[:4]).endswith("x")  # A last reply is continued.
