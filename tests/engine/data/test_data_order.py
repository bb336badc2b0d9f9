"""What is in each batch: packing, shards, mixtures, the ramp and bad rows, on any number of hosts and workers."""

import itertools
import json
import signal
import subprocess
from collections import Counter
from pathlib import Path

import grain
import numpy as np
import psutil
import pytest

from data_files import WRITERS, dataset, numbered, pairs_in, pairs_of, write_ids
from maxdeck.engine import notices
from maxdeck.engine.data.corpus import TextCorpus
from maxdeck.engine.data.loader.positions import merged, to_store
from maxdeck.engine.data.loader.workers import WorkerBatches
from maxdeck.engine.data.tokenizers.tokenizer import ByteTokenizer
from maxdeck.engine.errors import InputError, LoaderError
from support import PROGRAM, TINY, maxdeck, metrics, refused, sentences, wait_until, write_jsonl, write_sentences

ROOMY = "vocab_size=99999"
RAMP = ["enable_rampup_batch_size=true", "global_batch_size_start=1", "global_batch_size_increment=2"]


@pytest.fixture
def a_shard_a_file(monkeypatch):
    monkeypatch.setattr("maxdeck.engine.data.opening.SHARD_BYTES", 1)


def write_shards(folder, documents, count, kind="jsonl"):
    for number in range(count):
        write_ids(f"{folder}/{number}.{kind}", documents[number::count])
    return folder


def stored(position):
    return json.loads(json.dumps(to_store(position)))


def take(batches, count):
    return list(itertools.islice(batches, count))


@pytest.mark.short
@pytest.mark.parametrize("kind", ["first_fit", "best_fit"])
@pytest.mark.parametrize("segments", [3, -1])
def test_rows_and_cursors_are_grains(kind, segments):
    """Stored cursors were Grain's own state, and must keep their meaning."""

    class Cut(grain.experimental.FlatMapTransform):
        def flat_map(self, ids):
            return [{"ids": np.array(ids[:-1][start : start + 32])} for start in range(0, len(ids) - 1, 32)]

    documents = numbered(300, longest=50)
    keys = [f"grain_packing_type={kind}", f"max_segments_per_seq={segments}", "data_streams=4", "data_shuffle_seed=2"]
    data, seed = dataset(write_ids("a.jsonl", documents), ROOMY, *keys), 2 * 1_000_003
    packer = (
        grain.experimental.FirstFitPackIterDataset if kind == "first_fit" else grain.experimental.BestFitPackIterDataset
    )
    pieces = grain.MapDataset.source(documents).shuffle(seed)[1::4].to_iter_dataset(grain.ReadOptions(0, 0))
    options = {"num_packing_bins": 16, "seed": seed + 1, "max_sequences_per_bin": segments if segments > 0 else None}
    rows = iter(packer(grain.experimental.FlatMapIterDataset(pieces, Cut()), length_struct={"ids": 32}, **options))
    position, ours = stored(data.batches().position()), iter(data.batches([1]))
    for step, theirs in enumerate(rows, 1):
        for batch in (next(ours), next(iter(resumed(data, position, [1])))):
            np.testing.assert_equal([batch.tokens[0], batch.segments[0]], [theirs["ids"], theirs["ids_segment_ids"]])
        state = rows.get_state()
        place = [state["parent"]["parent"]["next_index"], state["parent"]["next_index_in_buffer"]]
        position |= {"batches": step, "streams": [[0, *place, state["next_row"], state["counter"]]] * 4}
    assert step > 48 and not next(ours).segments.any()


def resumed(data, position, part=None):
    (batches := data.batches(part)).restore(position)
    return batches


def test_concatenating_leaves_no_padding_and_padding_is_counted():
    def paddings(kind):
        batches = dataset(write_ids("a.jsonl", numbered(200)), ROOMY, f"grain_packing_type={kind}").batches()
        return np.array([(batches.position()["logged"]["padding"], (x.segments == 0).mean()) for x in batches][:-1]).T

    assert not paddings("concat_then_split").any()
    np.testing.assert_allclose(*(found := paddings("first_fit")))
    assert found.mean() > 0.01


def on_two_hosts_then_one_then_two(data, steps):
    """Each host reads its own rows, from the position that the hosts before it stored together."""
    position, seen = stored(data.batches().position()), []
    for parts, count in (([[0, 1], [2, 3]], steps), ([[0, 1, 2, 3]], steps), ([[0], [1, 2, 3]], 10**4)):
        readers = [resumed(data, position, part) for part in parts]
        for pieces in itertools.islice(zip(*readers, strict=True), count):
            if all(reader.position()["has_ended"] for reader in readers):
                return seen
            seen.append(type(pieces[0])(*map(np.concatenate, zip(*pieces, strict=True))))
        position = stored(merged([reader.position() for reader in readers]))
    raise AssertionError("The data did not end.")


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("limit", [-1, 0], ids=["whole", "streamed"])
@pytest.mark.usefixtures("a_shard_a_file")
def test_each_example_once_an_epoch_as_hosts_come_and_go(kind, limit):
    documents = numbered(90)
    keys = [ROOMY, "data_streams=2", "num_epoch=2", "steps=999", f"stream_above_gb={limit}"]
    data = dataset(f"{write_shards('set', documents, 5, kind)}/*", *keys)
    assert len(data.mixture[0][0]) == (1 if limit else 5)
    seen = on_two_hosts_then_one_then_two(data, 11)
    np.testing.assert_equal(seen, list(data.batches()))
    assert pairs_in(seen) == pairs_of(documents * 2)


@pytest.mark.short
@pytest.mark.parametrize(
    "keys",
    [RAMP, ["grain_packing_type=concat_then_split", "bos_at_cuts=false"], ["mixture_weights={9: [0, 1], 15: [1, 1]}"]],
)
@pytest.mark.usefixtures("a_shard_a_file")
def test_every_position_of_a_streamed_mixture_restores(keys):
    web, code = numbered(40), numbered(20, first=50_000)
    path = f"{write_shards('web', web, 3)},3;{write_ids('code.bin', code)},1"
    data = dataset(
        path,
        ROOMY,
        "data_streams=2",
        "num_epoch=2",
        "steps=999",
        "stream_above_gb=0",
        *keys,
        *["global_rampup_samples=30"] * (keys is RAMP),
    )
    batches = data.batches()
    seen, positions = zip(*((batch, stored(batches.position())) for batch in batches), strict=True)
    assert pairs_in(seen) == pairs_of((web + code) * 2)
    np.testing.assert_equal(on_two_hosts_then_one_then_two(data, 6), seen)
    for step, position in enumerate(positions, 1):
        np.testing.assert_equal(take(resumed(data, position), 3), seen[step : step + 3])


def test_resuming_late_reads_no_more_than_resuming_early(monkeypatch):
    data = dataset(write_ids("a.bin", numbered(3000, longest=20)), ROOMY, "steps=2000000", "data_streams=4")
    read, original = [], TextCorpus.__getitem__
    monkeypatch.setattr(TextCorpus, "__getitem__", lambda self, index: read.append(index) or original(self, index))
    for step, cursor in ((10, [0, 0, 0, 10, 10]), (10**6, [4000, 600, 0, 10, 190])):
        read.clear()
        next(iter(resumed(data, stored(data.batches().position()) | {"batches": step, "streams": [cursor] * 4})))
        assert 100 < len(read) < 300


def rows_by_data_set(batches):
    return Counter((row[0] // 30_000).item() for batch in batches for row in batch.tokens)


def test_a_mixture_keeps_its_weights_in_every_stretch():
    paths = [write_ids(f"{n}.jsonl", numbered(50, first=30_000 * n)) for n in range(3)]
    weights = dict(zip(paths, (7, 2, 1), strict=True))
    Path("mix.json").write_text(json.dumps({path: {"path": path, "weight": x} for path, x in weights.items()}))
    Path("job.yml").write_text(json.dumps({"dataset_path": weights}))
    keys = [ROOMY, "steps=200", "mixture_weights={100: [0, 1, 3]}"]
    batches = take(dataset("0.jsonl,0.7;1.jsonl,0.2;2.jsonl,.1", *keys).batches(), 200)
    for start in range(0, 200, 25):
        counts = rows_by_data_set(batches[start : start + 25])
        np.testing.assert_allclose([counts[n] for n in range(3)], (70, 20, 10) if start < 100 else (0, 25, 75), atol=2)
    assert not rows_by_data_set(batches[100:])[0]
    np.testing.assert_equal(
        take(dataset("", "grain_train_mixture_config_path=mix.json", *keys).batches(), 9), batches[:9]
    )
    assert "0.jsonl,7;1.jsonl,2;2.jsonl,1" in maxdeck("config", "show", "job.yml").out
    assert "needs 3 weight(s) at step 5" in refused("train", "job.yml", *TINY, "mixture_weights={5: [1, 2]}")
    assert "Set steps" in refused("train", "job.yml", *TINY, ROOMY)


def test_a_resume_may_change_the_mixture_and_each_data_set_keeps_its_place():
    documents = {name: numbered(60, first=30_000 * n) for n, name in enumerate(("a.jsonl", "b.jsonl", "c.jsonl"))}
    for name, own in documents.items():
        write_ids(name, own)
    position, seen = {"batches": 0}, []
    for path, steps in (
        ("a.jsonl", 5),
        ("c.jsonl,1;b.jsonl,1", 5),
        ("b.jsonl", 3),
        ("c.jsonl,1;a.jsonl,2;b.jsonl,5", 999),
    ):
        batches = resumed(dataset(path, ROOMY, "steps=999", "num_epoch=1", "data_streams=2"), position)
        seen += take(batches, steps)
        position = stored(batches.position())
    assert pairs_in(seen) == pairs_of(itertools.chain(*documents.values()))


def test_the_ramp_is_maxtexts():
    keys = ["global_batch_size=12", "enable_rampup_batch_size=true", "global_rampup_samples=100", "data_streams=4"]
    data = dataset(write_ids("a.jsonl", numbered(300)), ROOMY, *keys)
    sizes = [int(batch.segments.any(1).sum()) for batch in take(data.batches(), 20)]
    assert sizes == [4] * 7 + [6] * 5 + [8] * 4 + [10] * 3 + [12]  # Four stages, of 25 rows or more.
    assert pairs_in(data.batches()) == pairs_of(numbered(300))


def write_with_bad_rows(path, bad):
    write_jsonl(path, ({"text": None if n in bad else text} for n, text in enumerate(sentences(80))))
    return path


def test_bad_rows_are_skipped_up_to_the_budget():
    path, told = write_with_bad_rows("a.jsonl", {3, 40, 79}), []
    with notices.listening(told.append):
        found = pairs_in(dataset(path, "max_bad_rows=3", "num_epoch=3", "steps=999", "data_streams=2").batches())
    assert found == pairs_of(
        [256, *x.encode(), 257] for n, x in enumerate(sentences(80)) if n not in {3, 40, 79} for _ in range(3)
    )
    assert any("Skipping a.jsonl, line 41" in text for text in told)
    with pytest.raises(InputError, match="max_bad_rows"):
        dataset(path, "max_bad_rows=2")


def test_a_run_counts_its_bad_rows_across_resumes_and_stops_at_the_budget():
    write_jsonl("a.jsonl", ({"text": None if n % 100 == 1 else text} for n, text in enumerate(sentences(1000))))
    command = ["train", *TINY, "dataset_path=a.jsonl", "enable_data_shuffling=false", "max_bad_rows=3", "run_name=r"]
    maxdeck(*command, "steps=45")
    assert "line 302" in (err := refused(*command, "steps=300")) and "over max_bad_rows=3" in err
    assert sorted(counts := metrics("r", "bad_rows")) == counts and counts[-1] == 3
    assert all(0 <= share < 0.5 for share in metrics("r", "padding"))


def test_a_loaders_failure_is_not_the_end_of_the_data(monkeypatch):
    calls, original = itertools.count(), TextCorpus.__getitem__

    def failing(self, index):
        return original(self, index) if next(calls) < 400 else next(iter(()))

    monkeypatch.setattr(TextCorpus, "__getitem__", failing)
    err = maxdeck("train", *TINY, f"dataset_path={write_sentences()}", "steps=999", "run_name=r", code=1).err
    assert "Reading the data failed" in err and "StopIteration" in err
    assert Path(f"runs/r/checkpoints/{len(metrics('r')) - 1}").is_dir()


def test_workers_give_the_same_batches_and_tell_of_their_end():
    path = f"{write_with_bad_rows('a.jsonl', {7})},2;{write_sentences()},1"
    data = dataset(path, "data_streams=4", "steps=99", "grain_worker_count=2", "max_bad_rows=1", "eval_interval=9")
    take(alone := data.batches([0, 1, 3]), 5)
    (workers := WorkerBatches(data, ByteTokenizer(), [0, 1, 3])).restore(stored(alone.position()))
    try:
        for theirs, ours in take(zip(alone, batches := iter(workers), strict=True), 1) + take(
            zip(alone, batches, strict=True), 60
        ):
            np.testing.assert_equal(theirs, ours)
        assert json.dumps(workers.position(), sort_keys=True) == json.dumps(alone.position(), sort_keys=True)
        workers._workers[1]._process.kill()
        with pytest.raises(LoaderError, match=r"ended by signal 9 .*ran out of memory"):
            take(batches, 999)
    finally:
        workers.close()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_workers_leave_nothing_behind(number, monkeypatch):
    Path("tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("tmp").resolve()))
    job = ["train", *TINY, f"dataset_path={write_sentences()}", "data_streams=2", "learning_rate_schedule_steps=99999"]
    command = [*PROGRAM, *job, "grain_worker_count=2", "run_name=r", "checkpoint_period=20", "steps=99999"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
    wait_until(Path("runs/r/checkpoints/20").exists, process)
    workers = psutil.Process(process.pid).children()
    assert len(workers) == 2
    for each in (*workers[: 2 * (number == signal.SIGTERM)], process):  # A scheduler tells them all.
        each.send_signal(number)
    assert process.wait() == (143 if number == signal.SIGTERM else -9)
    alive = psutil.wait_procs(workers, 5)[1]
    assert all(x.status() == psutil.STATUS_ZOMBIE for x in alive) and not [*Path("tmp").iterdir()]
    steps = f"steps={len(metrics('r')) + 30}"
    maxdeck(*job, "run_name=r", "grain_worker_count=1", steps)
    maxdeck(*job, "run_name=alone", steps)
    assert metrics("r") == metrics("alone")
