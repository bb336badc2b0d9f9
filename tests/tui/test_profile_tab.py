"""The dashboard's Profile tab, and the row of tabs."""

from logged_runs import write_run
from traces import HLO, STEP, tpu_planes, write_trace

from maxdeck.engine.runs.watch import Watch
from maxdeck.tui.dashboard_state import DashboardState
from maxdeck.tui.screens import dashboard
from maxdeck.tui.terminal import DisplayOptions
from screens import driven, showing
from support import maxdeck


@driven
async def test_the_tab_follows_the_traces_and_compares_them():
    run = write_run("tuned", steps=20)
    async with showing(lambda: dashboard.Dashboard(DashboardState([Watch(run)], DisplayOptions()))) as user:
        await user.sees("No trace yet", after=["F"])
        write_trace(run.path, 3, tpu_planes(), hlo=HLO.replace("mlp", "[red]\x1b"))
        await user.sees("no summary yet", "--step 3")
        maxdeck("profile", run.path)
        await user.sees("A step takes 100.00 ms", "[red]", "44.0%", "recompute")
        assert "\x1b" not in user.screen and "difference" not in user.screen
        write_trace(run.path, 9, tpu_planes(step=STEP[:-1]))
        maxdeck("profile", run.path)
        await user.sees("from step 9", "difference")
        await user.sees("baseline", "-13.00", after=["d"])
        await user.sees("3 step(s) from step 3", after=["left"])
        await user.sees("baseline", after=["right"])


def test_all_tabs_fit_80_columns():
    for width in (80, 100, 110, 140):
        row = dashboard._tab_row(dashboard.TABS[0], False, width).plain.rstrip()
        assert len(row) <= width and "Prof" in row and ("Checkpoints" in row) == (width > 80)
