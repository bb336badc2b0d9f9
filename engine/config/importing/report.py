"""Writes an imported config as YAML, with comments that say what became of each setting of the original."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable

import yaml

from maxdeck.engine.config.importing.draft import Finding
from maxdeck.engine.config.importing.translate import Imported
from maxdeck.engine.config.schema import SECTION_OF, SECTIONS
from maxdeck.engine.notices import without_tokens
from maxdeck.engine.text import one_line, printable

_WIDTH = 120


class _Dumper(yaml.SafeDumper):
    """Writes a text of several lines in double quotes, where its line breaks can be seen."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        """Returns the node for a scalar, with the style chosen by its text."""
        return super().represent_scalar(tag, value, '"' if "\n" in value else style)


def label(finding: Finding) -> str:
    """Returns a setting's name, marked if the file left it at the tool's default."""
    return f"{finding.name} (default)" if finding.is_default else finding.name


def _comment(text: str, first: str = "# ", later: str = "# ") -> list[str]:
    return textwrap.wrap(
        one_line(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _listed(title: str, findings: Iterable[Finding]) -> list[str]:
    """Returns a block of comments with the settings grouped by their reason, or nothing if there are none."""
    by_reason = defaultdict(list)
    for finding in findings:
        by_reason[finding.reason or "No further key is needed."].append(label(finding))
    items = (_comment(f"{', '.join(names)}: {reason}", "#   ", "#     ") for reason, names in by_reason.items())
    return [f"# {title}", *(line for item in items for line in item), ""] if by_reason else []


def to_yaml(imported: Imported, source_name: str) -> str:
    """Returns the config file. What changes the result comes first, and each key names the settings behind it."""
    findings = imported.findings
    lines = _comment(
        f"Imported from {source_name} ({imported.tool}, {imported.job}). Run it with `maxdeck {imported.command} FILE`."
    )
    lines.append("")
    lines += _listed("NOT BUILT, AND THE RESULT WILL DIFFER:", (each for each in findings if each.changes_result))
    # There is no base_config, since a file of the other tool's that is named like the template would be taken for it.
    order = [*SECTIONS]
    for key in sorted(imported.settings, key=lambda key: order.index(SECTION_OF.get(key, order[-1]))):
        value = imported.settings[key]
        is_printable = printable(shown := yaml.safe_dump(value, allow_unicode=True)) == shown
        style = None if isinstance(value, list) else False
        text = yaml.dump(
            {key: value},
            Dumper=_Dumper,
            allow_unicode=is_printable,
            sort_keys=False,
            default_flow_style=style,
            width=2**20,  # A folded template is hard to read.
        ).rstrip("\n")
        origins = one_line(", ".join(label(each) for each in findings if key in each.keys))
        if origins and "\n" in text:
            lines += [*_comment(f"From {origins}:"), text]
        else:
            lines.append(f"{text:40}  # {origins}" if origins else text)
    lines.append("")
    lines += _listed("Also mapped:", (each for each in findings if each.status == "mapped" and not each.keys))
    extras = (each for each in findings if each.status == "not built" and not each.changes_result)
    lines += _listed("Not built, with no effect on the trained weights:", extras)
    lines += _listed("Irrelevant here:", (each for each in findings if each.status == "irrelevant"))
    return without_tokens("\n".join(lines).rstrip() + "\n")
