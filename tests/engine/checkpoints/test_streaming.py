"""Weights that stream from a mock hub, against the plain read of the same files from a disk."""

import errno
import json
import logging
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from references import CONFIGS, load, save_reference, stored_bits, torch
from safetensors.torch import load_file, save_file

from hub_server import forget_the_hub, model_hub
from maxdeck.engine import notices
from maxdeck.engine.checkpoints import shared_loading
from maxdeck.engine.checkpoints.huggingface import open_tensors
from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.formats.models import find_model
from maxdeck.engine.storage import hub as hub_cache
from maxdeck.engine.storage import hub_file, hub_requests
from support import build, maxdeck, refused, write_jsonl

NAME, WEIGHTS, TOKEN = "owner/model", Path("model/model.safetensors"), "hf_" + "x" * 30
NORM = "model.norm.weight"


@pytest.fixture
def hub():
    with model_hub() as hub:
        yield hub


@pytest.fixture
def published(hub):
    save_reference("llama2", "model")
    hub.publish(NAME, "model")
    return hub


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    for module in (hub_file, hub_requests):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken)))
    monkeypatch.setattr(hub_requests, "_limited_until", 0)
    return taken


def streamed():
    with hub_cache.streaming():
        return open_tensors(find_model(NAME, token=TOKEN))


def assert_streams_as_it_loads(hub, local="model", name=NAME, **options):
    """Every shard has the reference's bits, and each byte of the file is sent about once."""
    hub.publish(NAME, "model")
    expected = load(local, build(**options))[2]
    with hub_cache.streaming():
        found = load(name, build(**options))[2]
    assert found.keys() == expected.keys()
    for key, array in found.items():
        assert (array.dtype, array.sharding) == (expected[key].dtype, expected[key].sharding)
        for ours, theirs in zip(array.addressable_shards, expected[key].addressable_shards, strict=True):
            assert np.asarray(ours.data).tobytes() == np.asarray(theirs.data).tobytes(), key
    assert 0 < hub.weight_bytes / WEIGHTS.stat().st_size < 1.03
    assert not [*Path("home").rglob("*.safetensors")]


@pytest.fixture
def small_slabs(monkeypatch):
    """So that slabs and reads end within shards, layers and heads."""
    for name, value in (("SLAB_BYTES", 2900), ("READ_ELEMENTS", 350), ("AHEAD_BYTES", 9000)):
        monkeypatch.setattr(shared_loading, name, value)


def test_streamed_weights_are_the_plain_reads_bit_for_bit(hub, small_slabs):
    """GPT-2 fuses q, k and v in the file's columns."""
    save_reference("gpt2", "model")
    assert_streams_as_it_loads(hub, data=2, fsdp=2, tensor=2, scan_layers=True, weight_dtype="bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_every_family_streams(name, hub, small_slabs):
    save_reference(name, "model")
    assert_streams_as_it_loads(hub, data=2, fsdp=2, scan_layers=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen3_moe", {"expert": 2, "scan_layers": False}), ("llama2", {"pipeline": 3, "scan_layers": True})],
)
def test_unscanned_and_pipelined_layers_stream(name, options, hub):
    save_reference(name, "model")
    assert_streams_as_it_loads(hub, fsdp=2, **options)


def quantize(method, change):
    tensors = {new: x for name, tensor in load_file(WEIGHTS).items() for new, x in change(name, tensor).items()}
    save_file(tensors, WEIGHTS, {"format": "pt"})
    config = json.loads(Path("model/config.json").read_text())
    settings = {"quant_method": method, "weight_block_size": [20, 24]}
    Path("model/config.json").write_text(json.dumps(config | {"quantization_config": settings}))


@pytest.mark.slow
def test_fp8_streams(hub, small_slabs):
    def to_fp8(name, x):
        if "_proj" not in name:
            return {name: x}
        return {name: x.to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.rand(-(-len(x) // 20), -(-len(x.T) // 24))}

    save_reference("qwen3", "model")
    quantize("fp8", to_fp8)
    assert_streams_as_it_loads(hub, fsdp=4, tensor=2, scan_layers=True)


@pytest.mark.slow
def test_mxfp4_streams(hub, small_slabs):
    def to_mxfp4(name, x):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: x}
        groups = (len(x), x.shape[2], x.shape[1] // 32)
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.randint(118, 130, groups, dtype=torch.uint8)}

    model_type, settings = next(x for x in CONFIGS.values() if x[0] == "gpt_oss")
    save_reference((model_type, settings | {"hidden_size": 64, "intermediate_size": 64}), "model")
    quantize("mxfp4", to_mxfp4)
    assert_streams_as_it_loads(hub, fsdp=2, expert=2, scan_layers=True)


@pytest.mark.slow
def test_an_adapter_is_merged_into_a_streamed_base(hub):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(save_reference("llama2", "model"), settings)
    for folder, base in (("local", "model"), ("remote", NAME)):
        adapted.save_pretrained(folder)
        config = Path(folder, "adapter_config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": base}))
    assert_streams_as_it_loads(hub, "local", "remote", fsdp=2, weight_dtype="bfloat16")


def test_one_host_with_room_fills_the_cache_and_then_needs_no_hub(published, monkeypatch):
    expected = open_tensors(find_model(NAME)).read(NORM)
    assert published.weight_bytes == WEIGHTS.stat().st_size
    forget_the_hub()
    streamed().read(NORM)
    assert published.weight_bytes == WEIGHTS.stat().st_size
    forget_the_hub()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    np.testing.assert_array_equal(open_tensors(find_model(NAME)).read(NORM), expected)


def test_a_host_without_room_streams_and_cannot_offline(published, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=WEIGHTS.stat().st_size))
    with notices.listening((told := []).append):
        open_tensors(find_model(NAME)).read(NORM)
    assert "so it is streamed" in told[0] and published.weight_bytes < WEIGHTS.stat().st_size / 4
    forget_the_hub()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "offline mode" in refused("inspect", NAME)


def test_the_hub_is_asked_once_for_each_signed_url_and_alone_sees_the_token(published):
    tokens = set()
    published.fault = lambda kind, request: tokens.add((kind, request.headers["Authorization"]))
    expected = load_file(WEIGHTS)
    reader = streamed()
    asked = published.requests["resolve"]
    for signature, renewals in (("secret0", 0), ("secret1", 1)):
        published.signature = signature
        for name, values in expected.items():
            np.testing.assert_array_equal(reader.read(name), values)
        assert published.requests["resolve"] == asked + renewals
    assert tokens == {("api", f"Bearer {TOKEN}"), ("resolve", f"Bearer {TOKEN}"), ("cdn", None)}


@pytest.mark.parametrize(
    ("limited", "headers"), [("api", {"RateLimit": '"api";r=0;t=211'}), ("cdn", {"Retry-After": 211})]
)
def test_a_rate_limit_is_waited_out(limited, headers, published, pauses):
    published.fault = lambda kind, _: (429, headers) if kind == limited and not pauses else None
    with notices.listening((told := []).append):
        assert NORM in streamed().list()
    assert pauses == [212] and len(told) == 1 and "Waiting 212 s" in told[0]


@pytest.mark.parametrize("forbidden", ["api", "resolve", "cdn"])
def test_a_403_is_reported_as_one(forbidden, published):
    published.fault = lambda kind, _: (403, {}) if kind == forbidden else None
    message = refused("inspect", NAME)
    assert f"forbids reading {NAME} (403)" in message and "secret" not in message


def test_a_server_error_is_retried_and_then_reported_without_the_signature(published, pauses):
    reader = streamed()
    published.fault = lambda *_: (503, {}) if len(pauses) < 2 else None
    np.testing.assert_array_equal(reader.read(NORM), load_file(WEIGHTS)[NORM])
    published.fault = lambda *_: (503, {})
    with pytest.raises(JobError, match=r"in 8 tries \(.*503.*safetensors") as raised:
        reader.read("lm_head.weight")
    assert "secret" not in str(raised.value)


def test_the_clients_own_retries_log_no_signature(published, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [caplog.handler])
    published.fault = lambda kind, _: (429, {}) if kind == "cdn" and published.requests[kind] == 1 else None
    open_tensors(find_model(NAME))
    assert published.cdn in caplog.text and "secret" not in caplog.text


def test_a_full_disk_and_a_wrong_revision_are_reported_as_such(published, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert "has no revision nope" in refused("inspect", f"{NAME}@nope")
    monkeypatch.setattr("huggingface_hub.file_download.http_get", full)
    assert "is full" in refused("inspect", NAME)


def test_a_mirror_without_ranges_is_downloaded_from_or_refused(published):
    published.has_ranges = False
    with pytest.raises(InputError, match="does not send byte ranges"):
        streamed()
    assert maxdeck("inspect", NAME, "--json").rows()[0]["total_parameters"]


@pytest.mark.parametrize("to", ["hf", pytest.param("maxdeck", marks=pytest.mark.slow)])
def test_a_streamed_conversion_reads_ahead_and_reads_once(to, published, small_blocks):
    published.latency = 0.02
    with hub_cache.streaming():
        maxdeck("convert", NAME, "out", "--to", to)
    assert published.weight_bytes == WEIGHTS.stat().st_size and published.most_in_flight > 1
    maxdeck("convert", "out", "again", "--to", "hf")
    assert stored_bits("again") == stored_bits("model")


@pytest.mark.slow
def test_a_conversion_to_a_bucket_needs_no_disk(published):
    from gcs_server import gcs_server

    with gcs_server():
        maxdeck("convert", NAME, "gs://bucket/model", "--to", "hf", "--verify")
        assert not [*Path("home").rglob("*.safetensors")]
        found, expected = (load(x, build(fsdp=4))[2] for x in ("gs://bucket/model", "model"))
    np.testing.assert_equal(*({name: np.asarray(x) for name, x in each.items()} for each in (found, expected)))


@pytest.mark.slow
def test_a_run_resumes_from_its_commit_after_the_branch_has_moved(published):
    first = published.branches[NAME, "main"]
    job = ["train", f"load_parameters_path={NAME}", "enable_lora=true", "max_target_length=23", "global_batch_size=8"]
    job += [f"dataset_path={write_jsonl('ids.jsonl', [{'input_ids': [*range(n, n + 24)]} for n in range(40)])}"]
    job += ["eval_interval=-1", "learning_rate_schedule_steps=4"]
    maxdeck(*job, "run_name=whole", "steps=4")
    maxdeck(*job, "run_name=r", "steps=2")
    save_reference(("llama", CONFIGS["llama2"][1] | {"rms_norm_eps": 0.1}), "newer", seed=1)
    published.publish(NAME, "newer")
    forget_the_hub()
    assert first in maxdeck(*job, "run_name=r", "steps=4").err
    whole, resumed = (maxdeck("runs", "metrics", name, "--json").rows() for name in ("whole", "r"))
    assert [row["loss"] for row in resumed] == [row["loss"] for row in whole]


@pytest.mark.slow
@pytest.mark.hub
def test_a_published_model_streams_through_the_real_client(monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    expected = load(name, build(fsdp=2, scan_layers=True))[2]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty")
    with hub_cache.streaming():
        found = load(name, build(fsdp=2, scan_layers=True))[2]
    forget_the_hub()
    assert Path("empty").is_dir() and not [*Path("empty").rglob("*.safetensors")]
    assert found.keys() == expected.keys() and all(np.array_equal(found[key], expected[key]) for key in found)


@pytest.mark.slow
def test_a_device_needs_two_slabs_beside_its_shard():
    """Compiles the load of Llama 70B's stacked MLP kernel, of 37 GB."""
    mesh, shape, slab = build(fsdp=8).layout.mesh, (80, 8192, 28672), (1, 28672, 8192)
    sharding = NamedSharding(mesh, PartitionSpec(None, "fsdp"))
    array = jax.ShapeDtypeStruct(shape, "uint16", sharding=sharding)
    rows = jax.ShapeDtypeStruct(slab[1:], "uint16", sharding=NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
    write = shared_loading._slab_writer(sharding, shape, slab, (0, 2, 1))
    memory = write.lower(array, rows, np.zeros(3, np.int32)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == memory.output_size_in_bytes
    assert memory.temp_size_in_bytes <= 2 * shared_loading.SLAB_BYTES
