"""Translates a Jinja chat template to the Go template that Ollama takes.

The Jinja is not parsed. It renders conversations of placeholders, and the text between those becomes the Go template's
literals. The translation is kept only if these literals also reproduce other conversations.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

Messages = Sequence[Mapping[str, str]]
Render = Callable[[Messages], str]  # It adds the generation prompt, and raises a ValueError if the template refuses.

_ROLES = ("system", "user", "assistant")
_PLACEHOLDER = re.compile(r"(Zq\d+qZ)")
_TEXT = 'It\'s <b>"naïve"</b> & {}\\\n\n東京'  # A template that escapes or edits its messages changes this.
_PADDING = " \n"
_MAX_TURNS = 5
# Ollama's templates have neither a trim function nor arithmetic. `len (slice . 1)` is the index of the last byte.
_TRIM = """\
{{- define "trim" }}
  {{- if not . }}
  {{- else if le (index . 0) 32 }}{{ template "trim" slice . 1 }}
  {{- else if le (index . (len (slice . 1))) 32 }}{{ template "trim" slice . 0 (len (slice . 1)) }}
  {{- else }}{{ . }}
  {{- end }}
{{- end }}"""
_FIND_LAST_USER = """\
{{- $last := 0 }}
{{- range $index, $_ := .Messages }}{{ if eq .Role "user" }}{{ $last = $index }}{{ end }}{{ end }}"""


@dataclass(frozen=True)
class ChatLayout:
    """Holds the text that a chat template puts around the messages of a conversation."""

    before_user: str  # It starts a conversation that has no system message, and so has any default system prompt.
    user_to_assistant: str
    assistant_to_user: str
    generation_prompt: str
    before_system: str
    system_to_user: str
    assistant_to_system: str | None = None  # If set, the system message precedes the last user message, as in Mistral.
    takes_system: bool = True  # If not, the template has no place for one, and it starts the first user message.
    trimmed_roles: frozenset[str] = frozenset()

    def render(self, messages: Messages) -> str:
        """Returns the prompt that `as_go` gives for an optional system message and then alternating turns."""
        texts = [x["content"].strip() if x["role"] in self.trimmed_roles else x["content"] for x in messages]
        system = texts.pop(0) if messages[0]["role"] == "system" else None
        between = (self.assistant_to_user, self.user_to_assistant)
        openings = [self.before_user, *(between[index % 2] for index in range(1, len(texts)))]
        if system is not None and self.assistant_to_system is not None and len(texts) > 1:
            openings[-1] = self.assistant_to_system + system + self.system_to_user
        elif system is not None:
            openings[0] = self.before_system + system + self.system_to_user
        return "".join(opening + text for opening, text in zip(openings, texts, strict=True)) + self.generation_prompt

    def without_prefix(self, prefix: str) -> "ChatLayout":
        """Returns the layout without a text that starts its prompts."""
        return replace(
            self,
            before_user=self.before_user.removeprefix(prefix),
            before_system=self.before_system.removeprefix(prefix),
        )

    def as_go(self) -> str:
        """Returns the Go template.

        Ollama drops a long conversation's oldest messages, so replies before the first user message are skipped.
        """
        system = self._go_text("system", "$.System") + _go(self.system_to_user)
        has_system = "$.System"
        last_turn = []
        if self.assistant_to_system is not None:
            has_system = "and $.System (eq $index $last)"
            last_turn = [f"    {{{{- else if and $previous ({has_system}) }}}}{_go(self.assistant_to_system)}{system}"]
        lines = [
            *([_TRIM] if self.trimmed_roles else []),
            '{{- $previous := "" }}',
            *([_FIND_LAST_USER] if last_turn else []),
            "{{- range $index, $_ := .Messages }}",
            '  {{- if eq .Role "user" }}',
            '    {{- if eq $previous "user" }}' + _go("\n\n"),
            *last_turn,
            "    {{- else if $previous }}" + _go(self.assistant_to_user),
            f"    {{{{- else if {has_system} }}}}{_go(self.before_system)}{system}",
            "    {{- else }}" + _go(self.before_user),
            "    {{- end }}" + self._go_text("user", ".Content") + "{{ $previous = .Role }}",
            '  {{- else if and $previous (eq .Role "assistant") }}',
            '    {{- if eq $previous "user" }}' + _go(self.user_to_assistant),
            "    {{- else }}" + _go("\n\n"),
            "    {{- end }}" + self._go_text("assistant", ".Content") + "{{ $previous = .Role }}",
            "  {{- end }}",
            "{{- end }}",
            '{{- if eq $previous "user" }}' + _go(self.generation_prompt) + "{{ end }}",
        ]
        return "\n".join(lines)

    def _go_text(self, role: str, field: str) -> str:
        return '{{ template "trim" ' + field + " }}" if role in self.trimmed_roles else "{{ " + field + " }}"


def _go(text: str) -> str:
    """Returns an action that prints a text. In a string, neither Go nor the Modelfile's parser can misread it."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "{{ " + "".join(x if x.isprintable() else f"\\U{ord(x):08x}" for x in quoted) + " }}"


def _conversation(turns: int, *, has_system: bool, text: str = "", padding: str = "") -> list[dict[str, str]]:
    """Returns a conversation that ends with its `turns`-th user message. Each message has its own placeholder."""
    roles = [*(["system"] if has_system else []), *["user", "assistant"] * (turns - 1), "user"]
    return [{"role": role, "content": f"{padding}Zq{n}qZ{text}{padding}"} for n, role in enumerate(roles)]


def _literals(render: Render, messages: Messages) -> tuple[list[str], list[int]]:
    """Returns the texts around the placeholders, and the messages' indices in the order in which they are rendered."""
    parts = _PLACEHOLDER.split(render(messages))
    return parts[::2], [int(placeholder[2:-2]) for placeholder in parts[1::2]]


def _with_system(layout: ChatLayout, render: Render) -> ChatLayout:
    try:
        literals, order = _literals(render, _conversation(1, has_system=True))
    except ValueError:
        order = []
    if 0 not in order:
        return replace(layout, takes_system=False)
    layout = replace(layout, before_system=literals[0], system_to_user=literals[1])
    literals, order = _literals(render, _conversation(2, has_system=True))
    return replace(layout, assistant_to_system=literals[2]) if order == [1, 2, 0, 3] else layout


def _trimmed_roles(layout: ChatLayout, render: Render) -> Iterator[str]:
    messages = _conversation(2, has_system=layout.takes_system, padding=_PADDING)
    prompt = render(messages)
    for role in _ROLES:
        if any(message["content"] not in prompt for message in messages if message["role"] == role):
            yield role


def reproduces(layout: ChatLayout, render: Render, *, is_padded: bool = False) -> bool:
    """Returns whether the layout gives the template's prompts. `is_padded` puts whitespace around each message."""
    conversations = (
        _conversation(turns, has_system=has_system, text=_TEXT, padding=_PADDING if is_padded else "")
        for turns in range(1, _MAX_TURNS + 1)
        for has_system in {False, layout.takes_system}
    )
    try:
        return all(layout.render(messages) == render(messages) for messages in conversations)
    except ValueError:
        return False


def chat_layout(render: Render) -> ChatLayout | None:
    """Returns a chat template's layout, or None if fixed texts between the messages cannot express it."""
    try:
        literals, order = _literals(render, _conversation(2, has_system=False))
        if order != [0, 1, 2]:
            return None
        start, to_assistant, to_user, end = literals
        layout = ChatLayout(start, to_assistant, to_user, end, before_system=start, system_to_user="\n\n")
        layout = _with_system(layout, render)
        layout = replace(layout, trimmed_roles=frozenset(_trimmed_roles(layout, render)))
    except ValueError:
        return None
    return layout if reproduces(layout, render) else None
