"""What several hosts send to a bucket and fetch from it, counted on the wire."""

import os
import shutil
from unittest import mock

import numpy as np
import pytest

from delay_proxy import delay_proxy
from maxdeck.engine.storage.buckets import any_path, file_sizes
from processes import JOB
from s3_server import s3_server
from support import in_a_process, maxdeck, metrics, write_sentences

pytestmark = pytest.mark.slow
WIDE = [*JOB, "base_emb_dim=512", "base_mlp_dim=2048", "base_num_decoder_layers=4", "scan_layers=true"]
IN_THE_BUCKET = "base_output_directory=s3://bucket/x"


@pytest.fixture
def on_two_hosts(tmp_path_factory):
    """Runs a job through a proxy, and returns its errors and its traffic."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    write_sentences()
    with s3_server(tmp_path_factory.mktemp("s3")), delay_proxy(os.environ["AWS_ENDPOINT_URL"], 0) as (address, traffic):

        def run(*keys):
            with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=address):
                return in_a_process("launch", "local", *WIDE, *keys, timeout=900).err, traffic.take()

        yield run


def size_of(folder):
    return sum(file_sizes(any_path(folder)).values())


def test_replicated_state_is_written_once_by_both_hosts_and_read_once(on_two_hosts):
    replicated = [IN_THE_BUCKET, "ici_data_parallelism=2", "ici_fsdp_parallelism=1"]
    on_two_hosts(*replicated, "steps=2")
    checkpoint = "s3://bucket/x/r/checkpoints/1"
    whole = size_of(checkpoint)
    assert whole < 1.01 * 12 * maxdeck("inspect", checkpoint, "--json").rows()[0]["total_parameters"]
    assert all(0.4 < size_of(f"{checkpoint}/items/ocdbt.process_{host}") / whole < 0.6 for host in (0, 1))
    errors, traffic = on_two_hosts(*replicated, "steps=4")
    assert "Resuming at step 2" in errors and whole < traffic["downloaded"] < 1.1 * whole
    maxdeck("train", *WIDE, "steps=4")
    np.testing.assert_allclose(metrics("s3://bucket/x/r"), metrics("r"), atol=1e-4)


def test_a_converted_model_is_read_once_by_hosts_that_shard_its_columns(on_two_hosts):
    maxdeck("train", *WIDE, "steps=1", "run_name=first")
    maxdeck("convert", "first", "s3://bucket/model", "--to", "maxdeck", "--drop-optimizer", "--dtype", "bfloat16")
    tuning = ["load_parameters_path=s3://bucket/model", "steps=2", "eval_interval=-1"]
    _, traffic = on_two_hosts(*tuning, "ici_fsdp_parallelism=1", "ici_tensor_parallelism=2")
    assert size_of("s3://bucket/model") < traffic["downloaded"] < 1.3 * size_of("s3://bucket/model")
    maxdeck("train", *WIDE, *tuning, "run_name=alone")
    np.testing.assert_allclose(metrics("r"), metrics("alone"), atol=1e-4)
