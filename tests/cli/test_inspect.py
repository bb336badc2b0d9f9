"""`maxdeck inspect`: the listing, the statistics, the diff and the browser."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from textual.widgets import DataTable, Tree

from maxdeck.engine.checkpoints import statistics
from maxdeck.engine.checkpoints.listing import list_model
from maxdeck.engine.formats.models import find_model
from maxdeck.tui.app import MaxdeckApp
from maxdeck.tui.screens.checkpoint_browser import Browser
from maxdeck.tui.terminal import DisplayOptions
from pseudo_terminal import INSTALLED, Terminal
from support import TINY, logprobs, maxdeck, refused

HOSTILE = "[red]x[/]\x1b]0;owned\x07"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    keys = ["dataset_type=synthetic", "steps=2", "run_name=r", "simulate_devices=4", "scan_layers=true"]
    maxdeck("train", *TINY, *keys, f"base_output_directory={folder}")
    for to in ("hf", "maxtext"):
        maxdeck("convert", folder / "r", folder / to, "--to", to)
    return folder


def save_tensors(tensors, folder="model"):
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, f"{folder}/model.safetensors")


def cells(text):
    return [line.split() for line in text.splitlines()]


def test_every_format_gives_the_same_totals(made):
    expected = {"embeddings": 2 * 264 * 32, "attention": 2 * 32 * 8 * 12, "mlp": 2 * 3 * 32 * 48, "norms": 5 * 32}
    for name, kind, step in (("r", "maxdeck", 1), ("hf", "hf", None), ("maxtext", "maxtext", 1)):
        listed = maxdeck("inspect", made / name, "--json").rows()[0]
        assert (listed["format"], listed["step"], listed["total_parameters"]) == (kind, step, sum(expected.values()))
        assert {part: sums["parameters"] for part, sums in listed["parts"].items() if sums["parameters"]} == expected
        assert ("optimizer" in listed["parts"]) == (kind != "hf")


def test_the_tree_shows_the_saved_sharding(made):
    lines = map(" ".join, cells(maxdeck("inspect", made / "r", "--filter", "weights*UP.k").out))
    assert "weights.layers.0-1.mlp.up.kernel (2, 32, 48) float32 12 KiB (-, fsdp=4, -)" in lines
    assert "No key" in refused("inspect", made / "r", "--filter", "nothing")


def test_layers_and_experts_are_folded_whatever_the_family():
    tensors = {f"h.{n}.mlp.w": np.ones((2, 3), np.float32) for n in (0, 1, 2, 11)} | {HOSTILE: np.ones(1, np.int8)}
    tensors |= {f"h.{n}.mlp.experts.{e}.w": np.ones(4, np.float16) for n in range(3, 11) for e in range(5)}
    save_tensors(tensors)
    out = maxdeck("inspect", "model").out
    assert ["h.{0-11}.mlp", "416", "B"] in cells(out) and ["experts", "160", "320", "B"] in cells(out)
    assert ["experts.{0-4}.w", "(4,)", "float16", "x40", "320", "B"] in cells(out)
    flat = maxdeck("inspect", "model/model.safetensors", "--flat").out
    assert flat.index("h.2.") < flat.index("h.10.") and "\x1b" not in out + flat and "[red]x[/]" in out


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16, np.float16, np.int8, np.int64])
def test_statistics_are_numpys(dtype, small_blocks, monkeypatch):
    monkeypatch.setattr(statistics, "_PIECE_ELEMENTS", 300)
    values = np.random.default_rng(0).normal(100, 5, (50, 41)).astype(dtype)
    is_float = not np.issubdtype(dtype, np.integer)
    if is_float:
        values[0, :3] = np.nan, np.inf, -np.inf
    save_tensors({"x": values, "empty": values[:0], "scalar": np.array(values[1, 1])})
    found = {row["key"]: row["stats"] for row in maxdeck("inspect", "model", "--stats", "--json").rows()[0]["tensors"]}
    finite = values.astype(np.float64)[np.isfinite(values.astype(np.float64))]
    expected = {"mean": finite.mean(), "std": finite.std(), "min": finite.min(), "max": finite.max()}
    assert found["x"].pop("histogram") == np.histogram(finite, 32)[0].tolist()
    assert found["x"] == pytest.approx(expected | {"nan": int(is_float), "inf": 2 * is_float}, rel=1e-12)
    assert found["empty"]["mean"] is None and found["scalar"]["std"] == 0
    assert f"{'1' if is_float else 'None'} of these 3 tensors holds a NaN" in maxdeck("inspect", "model", "--stats").out


def test_statistics_of_sharded_chunks(made):
    (row,) = maxdeck("inspect", made / "r", "--stats", "--json", "--filter", "weights.embed").rows()[0]["tensors"]
    table = load_file(made / "hf/model.safetensors")["model.embed_tokens.weight"]
    assert (row["stats"]["std"], row["stats"]["max"]) == pytest.approx((table.std(), table.max()))


def test_a_diff_goes_by_meaning(made):
    assert "All 21 tensors are equal" in maxdeck("inspect", made / "r", "--diff", made / "hf").out
    maxdeck("convert", made / "hf", "model", "--to", "hf", "rope_max_timescale=77")
    tensors = load_file("model/model.safetensors")
    tensors[UP][3, 4] += 0.5
    tensors["model.norm.weight"][0] = np.nan
    save_tensors(tensors)
    found = maxdeck("inspect", made / "maxtext", "--diff", "model", "--json").rows()[0]
    first, second, *rest = found["tensors"]
    assert (first["name"], first["same"], second["name"]) == ("final_norm.scale", False, "layers.1.mlp.up.kernel")
    assert (second["max_abs"], second["relative"]) == pytest.approx((0.5, 0.5 / np.linalg.norm(tensors[UP])), rel=0.05)
    assert max(row["max_abs"] for row in rest) < 1e-7  # The query, which MaxText stores scaled.
    assert found["settings"] == {"rope_max_timescale": [10_000, 77]} and not found["same"]


def test_a_diff_of_structure_and_of_unknown_families():
    save_tensors({"a": np.ones(2), "b": np.ones(3), "c": np.ones(1, np.float16)}, "one")
    save_tensors({"b": np.ones(4), "c": np.ones(1), "d": np.ones(1)}, "other")
    result = maxdeck("inspect", "one", "--diff", "other")
    assert "stored names" in result.err and "3 of 4 tensors differ. 1 hold the same values in another" in result.out
    assert [" ".join(row[3:]) for row in cells(result.out)[1:4]] == [
        "only in the first",
        "(3,) against (4,)",
        "only in the second",
    ]


@pytest.mark.short
def test_a_listing_imports_no_jax(made):
    script = "import sys; from maxdeck.cli.main import run; codes = [run(['inspect', p]) for p in sys.argv[1:]]; "
    script += "sys.exit(sum(codes) or ' '.join({'jax', 'transformers', 'textual'} & set(sys.modules)) or 0)"
    paths = [made / name for name in ("r", "hf", "maxtext")]
    done = subprocess.run([sys.executable, "-P", "-c", script, *paths], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("size", [(80, 24), (250, 70)])
def test_the_browser(size):
    save_tensors(
        {f"layers.{n}.{name}": np.full(8, n, np.float32) for n in range(3) for name in ("up", "down", HOSTILE)}
    )
    differences = [statistics.Difference(name, (8,), (8,), "float32", "float32", 0.25, 0.5) for name in ("up", HOSTILE)]

    async def drive():
        app = MaxdeckApp(lambda: Browser(list_model(find_model("model")), "", differences), DisplayOptions())
        async with app.run_test(size=size) as pilot:

            async def after(*keys):
                await pilot.press(*keys)
                await app.workers.wait_for_complete()
                await pilot.pause()
                return "\n".join(strip.text for strip in app.screen._compositor.render_strips())

            text = await after()
            assert "0.25" in text and "[red]x[/]" in text and "\x1b" not in text
            text = await after("d")
            assert "9 of 9 tensors" in text and "layers.{0-2}" in text and "Press s to read its values" in text
            assert "1, 0.8165" in await after("s")
            assert "3 of 9 tensors" in await after("slash", "u", "p", "enter")
            assert app.screen.query_one(DataTable).row_count == 1 and app.focused is app.screen.query_one(Tree)
            text = await after("down", "enter", "down", "down", "down")
            assert "layers.2.up" in text and "2, 0" in text and "█" in text
            assert "9 of 9 tensors" in await after("escape")
            assert "Read the values" in await after("question_mark")

    asyncio.run(drive())


@pytest.mark.slow
def test_the_browser_and_the_wizard_in_a_terminal(made):
    with Terminal(INSTALLED, "inspect", made / "hf", "--tui") as terminal:
        terminal.expect("21 of 21 tensors")
        terminal.type("q")
        assert terminal.exit_code() == 0
    with Terminal(INSTALLED, "convert", size=(160, 40)) as terminal:
        questions = [("Which model?", made / "r"), ("To which format?", "\x1b[B"), ("bfloat16: 63.3 KiB", "\x1b[B")]
        questions += [("optimizer state?", "\x1b[B"), ("[r-maxtext]", "my out"), ("KiB to my out?", "")]
        for question, answer in questions:
            terminal.expect(question)
            terminal.type(f"{answer}\r")
        assert terminal.exit_code() == 0
        assert "'my out' --to maxtext --dtype bfloat16 --drop-optimizer" in terminal.text
    assert json.loads(Path("my out/config.json").read_text())["dtype"] == "bfloat16"
    np.testing.assert_allclose(logprobs("my out"), logprobs(made / "r"), atol=0.02)
