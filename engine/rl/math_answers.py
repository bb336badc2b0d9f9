"""Implements the `math` reward, which finds a completion's final answer and compares it with the reference.

Every pattern here takes linear time. What is not a plain number or word is compared by math-verify.
"""

import re
from decimal import Decimal
from typing import Any

from maxdeck.engine.rl.math_process import are_equivalent

ANSWER_OPEN = "<answer>"
ANSWER_CLOSE = "</answer>"
_WORDS_IN_A_SOLUTION = 5  # A reference with so many is searched for its answer, as a completion is.
_DECIMAL = r"(?:\d++(?:,\d{3}(?!\d))*+(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d{1,3}(?!\d))?"
_PLAIN_NUMBER = re.compile(rf"[-+]?{_DECIMAL}")
_NUMBER = re.compile(
    rf"(?:(?<![\w)])-\$?)?(?:\d*+\\[dt]?frac\{{\d++\}}\{{\d++\}}|{_DECIMAL}(?: ?\\?%|(?: \d++)?/\d++)?)"
)
_FORMULA_OR_NUMBER = re.compile(
    rf"\$\$?(?P<dollars>[^\s$](?:[^$\n]{{0,200}}[^\s$])?)\$(?!\d)|\\[(\[](?P<brackets>.{{1,200}}?)\\[)\]]|{_NUMBER.pattern}",
    re.DOTALL,
)
_EUROPEAN_NUMBER = re.compile(r"-?(?:\d{1,3}(?:[\s.]\d{3})++|\d++),(?!\d{3}$)\d++|-?\d{1,3}(?:\s\d{3})++")
_MIXED_NUMBER = re.compile(r"(?<![\d.])(\d++) (\d++)/(\d++)")
_WORD = re.compile(r"(?<![\\^\w])[^\W\d_]{2,}")
_NUMBER_WORD = re.compile(
    r"\b(?:pi|sqrt|root|squared|cubed|hundred|thousand|[mb]illion|not)\b|[\\^<>]|\d[a-z]\b", re.IGNORECASE
)
_STATED_ANSWER = re.compile(r"answer(?: is\b:?|:)[ *]*+([^\d\n.]{1,30}+)(?:\.|$)", re.IGNORECASE | re.MULTILINE)
_WRAPPED_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*+)\}|\(([A-Za-z])\)")


def _in_last_box(text: str) -> str | None:
    _, opening, rest = text.rpartition("\\boxed{")
    depth = 0
    for brace in re.finditer("[{}]", rest) if opening else ():
        depth += 1 if brace[0] == "{" else -1
        if depth < 0:
            return rest[: brace.start()]
    return rest if opening else None


def _after_hashes(text: str) -> str | None:
    """Returns the answer after GSM8K's ####. A line of words with more text below it is a Markdown heading instead."""
    _, hashes, rest = text.rpartition("####")
    line, _, below = rest.strip().partition("\n")
    return line if hashes and not (below.strip() and _WORD.search(line)) else None


def _marked(text: str) -> str | None:
    if ANSWER_OPEN in text:
        tagged = text.rpartition(ANSWER_OPEN)[2].partition(ANSWER_CLOSE)[0]
        return _in_last_box(tagged) or tagged
    return _in_last_box(text) or _after_hashes(text)


def _unmarked(text: str) -> str:
    stated = [*_STATED_ANSWER.finditer(text)][-1:]
    last = [*_FORMULA_OR_NUMBER.finditer(text)][-1:]
    if stated and (not last or stated[0].start() > last[0].start()):
        return stated[0][1]
    if not last:
        return text
    return last[0]["dollars"] or last[0]["brackets"] or last[0][0]


def final_answer(text: str, *, is_whole: bool = False) -> Decimal | str:
    """Returns a text's answer: what is in its last answer tags or box, or after ####.

    Without such a mark it is the last formula or number. A text that `is_whole` is itself the answer, unless it is long
    enough to be a worked solution.
    """
    text = text.replace("\N{MINUS SIGN}", "-")
    text = text.rpartition("</think>")[2].strip() or text
    if (found := _marked(text)) is None:
        is_worked_solution = len(_WORD.findall(text)) >= _WORDS_IN_A_SOLUTION
        found = text if is_whole and not is_worked_solution else _unmarked(text)
    found = (
        found.replace("\\$", "").replace("$", "").replace("{,}", ",").strip(" \t\r\n*`").removesuffix(".").strip("* ")
    )
    if wrapped := _WRAPPED_TEXT.fullmatch(found):
        found = (wrapped[1] or wrapped[2] or "").strip()
    numbers = _NUMBER.findall(found)
    if len(numbers) == 1 and _WORD.search(_NUMBER.sub(" ", found)) and not _NUMBER_WORD.search(_NUMBER.sub("0", found)):
        found = numbers[0]  # A number with its unit, or in a sentence.
    found = _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", found)
    return Decimal(found.replace(",", "")) if _PLAIN_NUMBER.fullmatch(found) else " ".join(found.split())


def is_right(completion: str, reference: Any) -> bool:
    """Returns whether a completion's final answer equals the reference. A list of references holds alternatives."""
    if isinstance(reference, list):
        return any(is_right(completion, each) for each in reference)
    expected = final_answer(str(reference), is_whole=True)
    given = final_answer(completion)
    if written := _EUROPEAN_NUMBER.fullmatch(str(reference).strip()):  # It may also be a list, such as 1,2.
        number = re.sub(r"[\s.]", "", written[0]).replace(",", ".")
        if given == Decimal(number):
            return True
    if isinstance(expected, Decimal) and isinstance(given, Decimal):
        return expected == given
    texts = [format(x, "f") if isinstance(x, Decimal) else x for x in (expected, given)]
    if texts[0].casefold() == texts[1].casefold():
        return True
    is_words = any(len(text) > 2 and re.fullmatch(r"[^\W\d]++(?:[ ,'-]++[^\W\d]{2,}+)*+", text) for text in texts)
    return not is_words and bool(texts[1]) and are_equivalent(*texts)  # As formulas, anagrams would be equal.
