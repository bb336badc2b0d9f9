"""Adds the deck's actions to the dashboard, for the run that it shows."""

import inspect
from functools import partial
from typing import TYPE_CHECKING, cast

from textual.binding import Binding

from maxdeck.engine.runs.index import RunEntry, RunIndex
from maxdeck.engine.runs.recent import full_name
from maxdeck.tui.actions import run_actions
from maxdeck.tui.run_catalog import ListedRun
from maxdeck.tui.screens.dashboard import TABS, Dashboard
from maxdeck.tui.views.checkpoints import CheckpointsView
from maxdeck.tui.views.view import Action
from maxdeck.tui.widgets.compare import Compare
from maxdeck.tui.widgets.pages import Checkpoints

if TYPE_CHECKING:
    from maxdeck.tui.deck_app import DeckApp


class RunDashboard(Dashboard):
    """Shows the dashboard, where the keys of the Runs view act on the current run."""

    BINDINGS = [
        Binding("R", "act('R')", "resume", tooltip="Resume the run, or extend it"),
        Binding("C", "act('C')", "clone", tooltip="Start a new run from its settings"),
        Binding("c", "act('c')", "chat", tooltip="Chat with the run's model"),
        Binding("e", "act('e')", "export", tooltip="Convert the model to another format"),
        Binding("E", "act('E')", "evaluate", show=False, tooltip="Score the model on benchmarks or by perplexity"),
        Binding("T", "act('T')", "tag", show=False, tooltip="Edit the run's tags and its note"),
        Binding("K", "act('K')", "checkpoints", show=False, tooltip="List its checkpoints, to act on one"),
        Binding("enter", "checkpoints", "act on a checkpoint"),
    ]

    def on_mount(self) -> None:
        """Starts on the Compare tab if there are several runs."""
        if len(self.state.runs) > 1 and self in self.app.screen_stack[2:]:
            self.call_later(self.action_tab, TABS.index(Compare))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Offers an action only if it applies to the run's state."""
        if action == "checkpoints":
            return isinstance(self.pane, Checkpoints) and self.check_action("act", ("K",))
        if action != "act" or not parameters:
            return super().check_action(action, parameters)
        watch = self.state.current.watch
        saves = [{"step": saved.step} for saved in watch.summary.saves[-1:]]
        entry = RunEntry(watch.run.path.name, state=watch.state, is_live=watch.is_live, checkpoints=saves)
        return parameters[0] in self._actions(ListedRun(cast("DeckApp", self.app).catalog.own, entry))

    def _actions(self, run: ListedRun) -> dict[str, Action]:
        app = cast("DeckApp", self.app)
        actions = run_actions.for_run(app, run)
        if run.entry.checkpoints:
            actions.append(Action("K", "", "", lambda: app.drill_down(CheckpointsView(app, run))))
        return {action.key: action for action in actions if not (action.writes and app.display_options.is_readonly)}

    async def action_checkpoints(self) -> None:
        """Lists the run's checkpoints."""
        await self.action_act("K")

    async def action_act(self, key: str) -> None:
        """Reads the run's settings and checkpoints, and then runs one of its actions."""
        path = self.state.current.watch.run.path.absolute()

        async def act(run: ListedRun) -> None:
            action = self._actions(run).get(key)
            if action and inspect.isawaitable(result := action.run()):
                await result

        read = partial(_listed, full_name(path.parent), path.name)
        await cast("DeckApp", self.app).wait_for(["config", "show", str(path)], read, act)


def _listed(location: str, name: str) -> ListedRun:
    index = RunIndex(location)
    return ListedRun(index, index.read(name))
