"""Makes docs/dashboard.svg from a real run: the quickstart, killed once and resumed. It takes about a minute.

python docs/screenshot.py
"""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.watch import Watch
from maxdeck.tui.app import MaxdeckApp
from maxdeck.tui.dashboard_state import DashboardState
from maxdeck.tui.screens.dashboard import Dashboard
from maxdeck.tui.terminal import DisplayOptions

JOB = [sys.executable, "-P", "-m", "maxdeck", "train", "run_name=quickstart", "eval_interval=75"]
PICTURE = Path(__file__).resolve().with_name("dashboard.svg")


@contextlib.contextmanager
def trained_until(step):
    job, watch = subprocess.Popen(JOB, stderr=subprocess.DEVNULL), Watch(RunFolder(Path("runs/quickstart")))
    try:
        while watch.catch_up().summary.steps_done < step:
            assert job.poll() is None, "the job has ended"
            time.sleep(0.2)
        yield watch
    finally:
        job.kill()
        job.wait()


async def photograph(watch):
    app = MaxdeckApp(lambda: Dashboard(DashboardState([watch], DisplayOptions())), DisplayOptions())
    async with app.run_test(size=(140, 42)) as pilot:
        await pilot.pause(1)
        return app.export_screenshot(title="maxdeck monitor")


def main():
    os.environ["COLORTERM"] = "truecolor"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with trained_until(240):
            pass
        with trained_until(480) as watch:
            picture = asyncio.run(photograph(watch))
    PICTURE.write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))  # It would fetch a font.


if __name__ == "__main__":
    main()
