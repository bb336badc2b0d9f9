"""Makes docs/deck.svg from real runs of a tiny model, one of which is still training. It takes a few minutes.

python docs/screenshot.py
"""

import asyncio
import contextlib
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

from maxdeck.engine.program import PROGRAM
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.suite.inputs import write_data
from maxdeck.tui.deck_app import DeckApp
from maxdeck.tui.terminal import DisplayOptions

PICTURE = Path(__file__).resolve().with_name("deck.svg")
SHAPE = "base_emb_dim=64 base_mlp_dim=192 base_num_decoder_layers=2 base_num_query_heads=4 base_num_kv_heads=4"
ROWS = "max_target_length=128 global_batch_size=8"
SFT = f"sft load_parameters_path=runs/base dataset_path=data/chats.jsonl {ROWS} eval_interval=100"
COMMANDS = [
    f"train {SHAPE} head_dim=16 vocab_size=264 tokenizer_path=bytes {ROWS} "
    "dataset_path=python-stdlib steps=10 run_name=base",
    f"{SFT} learning_rate=3e-4 steps=600 run_name=sft-low-rate",
    f"{SFT} learning_rate=3e-3 steps=600 run_name=sft",
    "runs annotate sft --tags best",
    "dpo load_parameters_path=runs/sft dataset_path=data/pairs.jsonl max_target_length=64 global_batch_size=16 "
    "learning_rate=3e-4 steps=80 run_name=dpo",
]
LIVE = (
    "rl load_parameters_path=runs/sft dataset_path=data/questions.jsonl eval_dataset_path=data/new-questions.jsonl "
    "max_target_length=40 max_prefill_predict_length=32 batch_size=8 reward_functions=math learning_rate=3e-4 "
    "num_batches=200 eval_interval=25 checkpoint_period=50 run_name=grpo"
)


@contextlib.contextmanager
def training_beyond(step):
    job = subprocess.Popen([*PROGRAM, *LIVE.split()], stderr=subprocess.DEVNULL)
    watch = Watch(RunFolder(Path("runs/grpo")))
    try:
        while watch.catch_up().summary.steps_done < step:
            assert job.poll() is None, "the job has ended"
            time.sleep(0.2)
        yield
    finally:
        job.kill()
        job.wait()


async def photograph():
    app = DeckApp(None, DisplayOptions())
    async with app.run_test(size=(132, 34)) as pilot:
        await pilot.pause(5)
        return app.export_screenshot(title="maxdeck")


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ |= {"COLORTERM": "truecolor", "XDG_CACHE_HOME": f"{folder}/.cache"}
        Path("data").mkdir()
        write_data(Path("data"))
        for command in COMMANDS:
            subprocess.run([*PROGRAM, *command.split()], check=True, capture_output=True)
        with training_beyond(110):
            picture = asyncio.run(photograph())
    PICTURE.write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))  # It would fetch a font.


if __name__ == "__main__":
    main()
