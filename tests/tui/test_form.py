"""The form, its pickers, and the list of models that they offer."""

import json
from pathlib import Path

from textual import events
from textual.screen import Screen

from maxdeck.engine.jobs.model_catalog import list_models
from maxdeck.tui.screens.pickers import FileBrowser, Item, ListPicker
from maxdeck.tui.widgets.form import Field, Form
from screens import assert_snapshot, both_sizes, driven, showing

FRUIT = [Item("apple", "red", "Keeps for months."), Item("pear", "green", "Unlike an apple."), Item("[b]fig\x1b[2J")]
FIELDS = [
    Field("size", "size", "How large.", choices={"small": "for one", "medium": "for two", "large": ""}),
    Field("fruit", "fruit", "What goes in.", picker=lambda _: ListPicker("Fruit", FRUIT)),
    Field("file", "recipe", picker=lambda text: FileBrowser("Recipes", text)),
    Field("count", "count", value="12"),
    Field("bake", "Bake", is_button=True),
]


class Order(Screen):
    def compose(self):
        self.form, self.changes, self.pressed = Form(FIELDS), [], []
        yield self.form

    def on_form_changed(self, event):
        self.changes.append((event.name, event.value))

    def on_form_pressed(self, event):
        self.pressed.append((event.name, self.form.values))


def write_recipes():
    Path("book/old").mkdir(parents=True)
    Path("book/pie.txt").write_text("pie")
    Path("book/.secret").write_text("")
    Path("tart.txt").write_text("a tart")


@driven
async def test_a_form_is_filled_by_keys_and_keeps_hidden_values():
    async with showing(Order) as user:
        order = user.app.screen
        await user.sees("How large. medium: for two.", after=["q", "right"])
        await user.sees("apple", "[b]fig\\x1b[2J", "Keeps for months.", after=["l", "enter", "enter"])
        await user.sees("Unlike an apple.", after=[*"apple", "down"])
        await user.sees("fruit  pear", after=["enter"])
        await user.pilot.press("down", "7")
        assert order.changes == [("size", "medium"), ("size", "large"), ("fruit", "pear"), ("count", "7")]
        order.form.set_errors({"count": "Too [few]."})
        await user.sees("! Too [few].")
        await order.form.set_fields([FIELDS[3], FIELDS[4]])
        assert order.form.values == {"count": "7"}
        await order.form.set_fields(FIELDS)
        await user.pilot.press("enter", "enter")
        assert order.pressed == [("bake", {"size": "large", "fruit": "pear", "file": "", "count": "7"})]
        assert [line.split()[0] for line in user.screen.splitlines()[:4]] == ["size", "fruit", "recipe", "count"]
        order.form.set_value("file", "a\x1b[2Jb")
        await user.sees("a?[2Jb")


@driven
async def test_keys_that_are_typed_ahead_reach_their_own_fields():
    async with showing(Order) as user:
        order = user.app.screen
        await user.sees("How large.")
        for key in ["right", "down", *"kiwi", "enter", "x", "enter", "3", "ctrl+s"]:
            user.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await user.until(lambda: order.pressed)
        assert order.pressed == [("bake", {"size": "medium", "fruit": "kiwi", "file": "x", "count": "3"})]


@driven
async def test_the_file_browser_picks_a_file_a_folder_or_a_glob():
    write_recipes()
    async with showing(Order) as user:
        form = user.app.screen.form
        for keys, picked in (
            (["enter"], "tart.txt"),
            ([*"bo", "enter", "enter"], "book/pie.txt"),
            (["down", "down", "enter"], "book"),
            ([*"book/*.txt", "enter"], "book/*.txt"),
            (["escape"], "book/*.txt"),
        ):
            form.focus_field("file")
            await user.sees("Recipes", "up one folder", after=["enter"])
            assert ".secret" not in user.screen
            await user.pilot.press(*keys)
            await user.until(lambda picked=picked: "Recipes" not in user.screen and form.values["file"] == picked)


@both_sizes
@driven
async def test_the_file_browser_looks_as_stored(size):
    write_recipes()
    async with showing(lambda: FileBrowser("Recipes", known=FRUIT[:2]), size) as user:
        await user.sees("tart.txt")
        await assert_snapshot(user, "file-browser")


def test_the_catalog_lists_cached_models_and_presets(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    for name, config, weights in (("a--whole", {"model_type": "llama"}, 9), ("a--shape", {}, 0), ("a--bad", [], 0)):
        snapshot = Path(f"hub/models--{name}/snapshots/c0ffee")
        snapshot.mkdir(parents=True)
        (snapshot / "config.json").write_text(json.dumps(config))
        if weights:
            (snapshot / "model.safetensors").write_bytes(bytes(weights))
            Path(f"hub/models--{name}/refs").mkdir()
            Path(f"hub/models--{name}/refs/main").write_text("c0ffee")
    found = {model.name: model[1:4] for model in list_models()}
    assert [*found][:2] == ["a/shape@c0ffee", "a/whole"] and not any("bad" in name for name in found)
    assert found["a/whole"] == ("hub", "llama", 9) and found["a/shape@c0ffee"] == ("hub", "", None)
    assert found["llama3.1-8b"] == ("preset", "llama", None)
