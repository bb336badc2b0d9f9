"""The mesh wizard: its questions, its ranking and its config, with the real planner in a child process."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from rich.console import Console
from textual.screen import Screen

from maxdeck.engine.plan.ranking import Ranking
from maxdeck.tui.render.meshes import mesh_picture
from maxdeck.tui.screens.mesh_planner import MeshWizard
from screens import Tmux, assert_snapshot, both_sizes, driven, needs_tmux, showing
from support import maxdeck

LLAMA = ["model_name=llama3.1-70b", "max_target_length=8192"]


def ranking_of(*arguments):
    return Ranking.model_validate_json(maxdeck("mesh", *arguments, "--json").out)


@both_sizes
@driven
async def test_each_screen_looks_as_stored(size):
    async with showing(lambda: MeshWizard("llama3.1-70b", "v5p-128"), size) as user:
        await user.sees("4.2", after=["down", *"8192", "down", "down", *"4.2"])
        await assert_snapshot(user, "mesh-questions")
        await user.sees("The first is", after=["ctrl+s"])
        await assert_snapshot(user, "mesh-ranking")
        await user.sees("Write to", after=["enter"])
        await user.sees("Wrote job.yml", after=["ctrl+s"])
        await assert_snapshot(user, "mesh-config")


@driven
async def test_it_goes_back_and_forward_and_writes_the_candidate_that_was_chosen():
    Path("mine.yml").write_text(
        "# Mine.\nmodel_name: llama3.1-70b\nmax_target_length: 8192\nper_device_batch_size: 1\n"
    )
    async with showing(Screen) as user:
        below = user.app.screen
        await user.app.push_screen(MeshWizard("mine.yml", "v5p-128"))
        await user.sees("on v5p-128: 64 rows of 8,192 tokens", after=["ctrl+s"])
        await user.sees("on v5p-256: 128 rows of 4,096 tokens", after="BlC")
        await user.sees("Global batch 128", "v5p-256", "4096", after=["escape"])
        await user.sees("on v5p-256: 128 rows of 4,096 tokens", after=["ctrl+s"])
        second = user.app.screen.ranking.candidates[1]
        await user.sees(f"The keys for {second.mesh}", "mine.yml", after=["down", "enter"])
        await user.sees("Wrote mine.yml", "maxdeck compile mine.yml --hardware v5p-256", after=["ctrl+s"])
        await user.pilot.press("escape", "escape", "escape")
        await user.until(lambda: user.app.screen is below)
    text = Path("mine.yml").read_text()
    assert text.startswith("# Mine.\n") and yaml.safe_load(text)["global_batch_size"] == 128
    again = next(x for x in ranking_of("mine.yml", "--hardware", "v5p-256").candidates if x.axes == second.axes)
    assert not [key for key in again.overrides if not key.startswith("per_device")]
    assert again.step_seconds == second.step_seconds


@driven
async def test_bad_answers_are_explained_and_nothing_is_overwritten():
    Path("other.yml").write_text("steps: 1\n")
    async with showing(MeshWizard) as user:
        await user.sees("Name a model", "nearest are v6e-8", after=["down", *"v6e-12", "ctrl+s"])
        await user.sees("not a positive whole", after=[*"qwen3-0.6b", "down", *"v6e-8", "down", *"[b]", "ctrl+s"])
        await user.sees("Close the quote", after=["8", *["down"] * 4, "'", "ctrl+s"])
        await user.sees("learning_rat", "Did you mean", after=[*"learning_rat=1", "ctrl+s"])
        await user.sees("qwen3-0.6b on v6e-8", after=["ctrl+u", "ctrl+s"])
        await user.sees("Write to", after=["enter"])
        await user.sees("other.yml exists", after=[*"other.yml", "ctrl+s"])
    assert Path("other.yml").read_text() == "steps: 1\n" and not Path("job.yml").exists()


def test_the_picture_has_a_square_for_each_device():
    ranking = ranking_of(*LLAMA, "--hardware", "2xv5p-64")
    for plan in ranking.candidates:
        for width, height in ((200, 100), (78, 8)):
            lines = Console(width=width).render_lines(mesh_picture(ranking, plan, width, height), pad=False)
            text = "\n".join("".join(part.text for part in line) for line in lines)
            is_abridged = "…" in text or "shown" in text
            assert len(lines) <= height and (text.count("■") == 64) != is_abridged, text
            assert not (is_abridged and height == 100), text


def test_the_wizard_imports_no_jax():
    program = "import sys, maxdeck.tui.screens.mesh_planner as m; m.list_presets(); print('jax' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, check=True).stdout
        == "False\n"
    )


@pytest.mark.slow
@needs_tmux
def test_the_command_asks_its_questions_and_opens_the_ranking():
    with Tmux("mesh", "--price", "2") as tmux:
        tmux.expect("Which model?")
        tmux.type("llama3.1-70b")
        tmux.expect("Which hardware?", after=["Enter"])
        tmux.type("v5p-128")
        tmux.expect("on v5p-128: 256 rows", "cost", after=["Enter"])
        tmux.expect("on v5p-128: 128 rows", after=["b"])
        tmux.expect("which config file?", after=["Enter"])
        tmux.expect("Wrote job.yml", after=["Enter"])
    assert yaml.safe_load(Path("job.yml").read_text())["global_batch_size"] == 128


@needs_tmux
def test_a_70b_job_is_planned_by_keys_alone_without_leaving_the_app():
    with Tmux() as tmux:
        tmux.expect("Runs")
        tmux.press(":")
        tmux.type("mesh")
        tmux.expect("Plan a job", after=["Enter"])
        tmux.expect("Pick a model", after=["Enter"])
        tmux.type("llama3.1-70b")
        tmux.expect("Plan a job", "A slice such as", after=["Enter"])
        tmux.type("v5p-128")
        tmux.press("Down", "Down")
        tmux.type("8192")
        tmux.press("Down", "Down")
        tmux.type("4.2")
        tmux.expect("llama3.1-70b on v5p-128: 64 rows of 8,192", "MFU", "cost", "because it", "■", after=["C-s"])
        tmux.expect("on v5p-256: 64 rows", after=["C"])
        tmux.expect("Write to", after=["Enter"])
        tmux.expect("Wrote job.yml", "maxdeck compile job.yml --hardware v5p-256", after=["C-s"])
        tmux.press("Escape", "Escape", "Escape")
        tmux.until(lambda screen: "Runs" in screen and "Plan a job" not in screen)
    best = ranking_of("job.yml", "--hardware", "v5p-256")
    assert (best.model, best.max_target_length, best.global_batch_size) == ("llama3.1-70b", 8192, 64)
    assert best.candidates[0].fits and best.candidates[0].overrides == []
