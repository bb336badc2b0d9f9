"""Counts how many of the example configs of TRL, Axolotl and LLaMA-Factory `maxdeck config import` translates.

    python benchmarks/importing.py TRL_CHECKOUT AXOLOTL_CHECKOUT LLAMA_FACTORY_CHECKOUT

The examples are the YAML files under each checkout's examples/, and the YAML blocks of TRL's page on its command line.
The rules here, which do not consult the importer, leave one out if it is not a training config, if its model's name is
not of a family that maxdeck has, or if it uses a method that maxdeck lacks. Every other example counts, with no
options.

It passes if the import succeeds, each of its keys has a finding, and the written file loads as a training job on a
preset of its family. Nothing is downloaded, so neither weights nor data are checked. An example that is left out for
its method must be refused.
"""

import argparse
import contextlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from maxdeck.engine.config.importing.report import to_yaml
from maxdeck.engine.config.importing.translate import Imported, import_config
from maxdeck.engine.config.load import load_job
from maxdeck.engine.errors import InputError

# The first pattern that is found in a model's name gives a preset of its family. None marks a look-alike.
FAMILIES = {
    r"vision|qwen2(\.5)?-vl|gemma-3n|gemma-4-12b|qwen1\.5-moe|llava|small-3\.1|small-4|medium-3|small-2509": None,
    r"qwen3-vl": "qwen3-vl-4b",
    r"qwen3\.5": "qwen3.5-35b-a3b",
    r"qwen3-next": "qwen3-next-80b-a3b",
    r"qwen3-\d+b-a\d": "qwen3-30b-a3b",
    r"qwen3|plano-orchestrator": "qwen3-8b",
    r"qwen2|deepcoder|preview-qwen": "qwen2.5-7b",
    r"llama-4": "llama4-17b-16e",
    r"llama|smollm2|yi-34b|orpheus": "llama3.1-8b",
    r"mixtral": "mixtral-8x7b",
    r"mistral-7b|ministral-8b|magistral|devstral": "mistral-7b",
    r"gemma-4": "gemma4-26b",
    r"gemma-3": "gemma3-4b",
    r"gemma-2-": "gemma2-2b",
    r"gemma-7b": "gemma-7b",
    r"gpt-oss": "gpt-oss-20b",
    r"cerebras-gpt": "gpt2",
    r"olmo-3": "olmo3-7b",
    r"deepseek-v2": "deepseek2-16b",
    r"deepseek-v3": "deepseek3-671b",
    r"deepseek-v4": "deepseek4-284b",
}
ABSENT_KEYS = (
    *("qat", "gptq", "use_onebitllms", "process_reward_model", "relora", "lisa_n_layers", "diffusion", "llmcompressor"),
    *("use_galore", "use_apollo", "use_badam", "use_adam_mini", "use_llama_pro", "mixture_of_depths"),
    *("use_dft_loss", "use_asft_loss", "use_eaft_loss", "use_eaft"),
)
ABSENT_VALUES = {"rl": ("ebft", "gdpo"), "stage": ("ppo",), "finetuning_type": ("oft",)}
# bitsandbytes is not here: those examples use QLoRA, which maxdeck has, so they count.
ABSENT_WEIGHTS = r"gptq|awq|aqlm|nvfp4"


def examples(checkout: Path, scratch: Path) -> Iterator[Path]:
    """Yields a checkout's example files. Blocks of TRL's manual are written to `scratch`."""
    yield from sorted(checkout.glob("examples/**/*.y*ml"))
    page = checkout / "docs/source/clis.md"
    for index, block in enumerate(
        re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL) if page.exists() else []
    ):
        path = scratch / f"block{index}.yaml"
        path.write_text(block)
        yield path


def classify(settings: dict[str, Any]) -> tuple[str, str]:
    """Returns why an example is left out, or else a preset of its family."""
    model = str(settings.get("base_model") or settings.get("model_name_or_path") or settings.get("model") or "").lower()
    data_keys = ("datasets", "pretraining_dataset", "dataset", "dataset_name", "train_dataset")
    if not model or not any(settings.get(key) for key in data_keys):
        return "not a training config", ""
    if not (preset := next((preset for pattern, preset in FAMILIES.items() if re.search(pattern, model)), None)):
        return "another family", ""
    methods = [key for key in ABSENT_KEYS if settings.get(key)]
    methods += [settings[key] for key, values in ABSENT_VALUES.items() if settings.get(key) in values]
    methods += re.findall(ABSENT_WEIGHTS, model)
    return (f"method: {methods[0]}", "") if methods else ("", preset)


def checked_import(path: Path, settings: dict[str, Any], preset: str, scratch: Path) -> Imported:
    """Imports an example, and raises an InputError if it loses a key or does not load."""
    imported = import_config(path, {})
    text = to_yaml(imported, path.name)
    reported = {finding.name.partition(".")[0] for finding in imported.findings if finding.name in text}
    if lost := settings.keys() - reported:
        raise InputError(f"Dropped in silence: {lost}.")
    (scratch / "job.yml").write_text(text)
    load_job([str(scratch / "job.yml"), f"model_name={preset}"])
    return imported


def report(checkout: Path, scratch: Path) -> Counter[str]:
    """Prints a checkout's failures and counts, and returns the counts."""
    counts = Counter[str]()
    for path in examples(checkout, scratch):
        settings = yaml.safe_load(path.read_text(encoding="utf-8"))
        reason, preset = classify(settings)
        counts[f"left out, {reason}" if reason else "counted"] += 1
        if reason.startswith("method"):
            with contextlib.suppress(InputError):
                import_config(path, {})
                print(f"NOT REFUSED {path}")
        elif not reason:
            try:
                imported = checked_import(path, settings, preset, scratch)
            except InputError as error:
                print(f"FAILED {path}: {error.problems[0]}")
            else:
                counts["imported"] += 1
                counts["imported with no warning"] += not any(each.changes_result for each in imported.findings)
    print(checkout.name, *(f"\n  {count:4} {name}" for name, count in sorted(counts.items())))
    return counts


def main() -> None:
    """Reports on each checkout, from within it, since the examples name files from there."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", nargs="+", type=Path)
    os.environ["HF_HUB_OFFLINE"] = "1"
    total = Counter[str]()
    for checkout in [path.resolve() for path in parser.parse_args().checkouts]:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(checkout):
            total += report(checkout, Path(scratch))
    print(f"{total['imported']} of {total['counted']} import ({total['imported'] / max(total['counted'], 1):.1%}).")


if __name__ == "__main__":
    main()
