"""Defines the Models view."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rich.text import Text

from maxdeck.engine.errors import InputError
from maxdeck.engine.text import count, size
from maxdeck.tui.actions import model_actions
from maxdeck.tui.background import in_background
from maxdeck.tui.render.table import FactGrid
from maxdeck.tui.views.view import Action, Column, Panel, View, text_panel, value_text

if TYPE_CHECKING:
    from maxdeck.engine.jobs.model_catalog import CatalogModel
    from maxdeck.tui.deck_app import DeckApp

_COLUMNS: list[Column["CatalogModel"]] = [
    Column("name", lambda model: model.name, least_width=20),
    Column("source", lambda model: "downloaded" if model.source == "hub" else model.source, priority=1),
    Column("type", lambda model: model.model_type or None, priority=2, least_width=12),
    Column(
        "parameters",
        lambda model: model.parameters,
        lambda model: count(model.parameters) if model.parameters else "-",
        priority=1,
        is_number=True,
    ),
    Column(
        "weights",
        lambda model: model.bytes,
        lambda model: size(model.bytes) if model.bytes else "-",
        priority=3,
        is_number=True,
    ),
]
_SIZES = {  # The keys of config.json that say the most, by their labels.
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "KV heads": "num_key_value_heads",
    "vocabulary": "vocab_size",
    "context": "max_position_embeddings",
}


class ModelsView(View["CatalogModel"]):
    """Lists the models in the Hugging Face cache, and the presets."""

    TITLE = "Models"
    SUMMARY = "Downloaded models and presets"
    IF_EMPTY = "There are no models."

    def __init__(self, app: "DeckApp") -> None:
        super().__init__(app)
        self._presets: list[CatalogModel] = []
        self._models: list[CatalogModel] = []
        self._configs: dict[str, dict[str, Any]] = {}

    @property
    def status(self) -> str:
        """Says that the list has not been read yet."""
        return "" if self._models else "reading"

    def rows(self) -> Sequence["CatalogModel"]:
        """Returns the downloaded models, and then the presets."""
        return self._models

    def key(self, row: "CatalogModel") -> object:
        """Returns the model's name and source."""
        return row.name, row.source

    def columns(self) -> Sequence[Column["CatalogModel"]]:
        """Returns the columns."""
        return _COLUMNS

    async def follow(self, selected: "CatalogModel | None") -> None:
        """Lists the cache again."""
        models = await in_background(self._list)
        if models != self._models:
            self._models = models

    def _list(self) -> list["CatalogModel"]:
        from maxdeck.engine.jobs.model_catalog import list_cached_models, list_presets

        self._presets = self._presets or list_presets()
        return [*list_cached_models(), *self._presets]

    async def load_details(self, row: "CatalogModel") -> None:
        """Reads the model's config.json."""
        from maxdeck.engine.jobs.model_catalog import catalog_config

        try:
            self._configs[row.name] = await in_background(partial(catalog_config, row))
        except (InputError, OSError) as error:
            self._configs[row.name] = {"cannot be read": str(error)}

    def panels(self, row: "CatalogModel | None") -> Sequence[Panel]:
        """Returns the model's main sizes, and its whole config."""
        if row is None:
            return [text_panel("", "")]
        config = self._configs.get(row.name)
        text_config = (config or {}).get("text_config") or config or {}
        weights = "none: a preset is only a shape" if row.source == "preset" else "not downloaded yet"
        facts = {"weights": size(row.bytes) if row.bytes else weights}
        facts |= {
            label: f"{text_config[key]:,}" for label, key in _SIZES.items() if isinstance(text_config.get(key), int)
        }
        others = {key: value_text(value) for key, value in text_config.items() if key not in _SIZES.values()}
        whole = FactGrid(others) if config is not None else Text("Reading...", "dim")
        return [text_panel(row.name, FactGrid(facts)), text_panel("config.json", whole)]

    def actions(self, row: "CatalogModel | None", marked: Sequence["CatalogModel"]) -> Sequence[Action]:
        """Returns the actions on a model. Those that need weights are not offered for a preset."""
        app = self.app
        if row is None:
            return []
        plan = Action("m", "plan mesh", "Plan a mesh for it", partial(app.open_wizard, "mesh", model=row.name))
        if row.source == "preset":
            return [plan._replace(key="enter"), model_actions.new_job(app, row.name)]
        bring_up = partial(app.open_wizard, "bringup", model=row.name)
        return [
            model_actions.inspect(app, row.name),
            model_actions.new_job(app, row.name),
            *model_actions.for_model(app, row.name),
            plan,
            Action("b", "bring up", "Add its architecture to maxdeck", bring_up, writes=True),
        ]
