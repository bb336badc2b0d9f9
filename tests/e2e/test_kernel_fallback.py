"""A kernel that fails on one host of two is replaced on both, and the run has the reference's losses."""

import os
from pathlib import Path

import pytest

from processes import JOB, by_hand
from support import assert_close, maxdeck, metrics, write_sentences

PLANTED = """
import jax
from maxdeck.kernels import attention_tpu, grouped_matmul_tpu

def wrong(kernel):
    return lambda *arguments, **options: 1.1 * kernel(*arguments, **options)

def not_compiling(kernel):
    def call(*arguments, **options):
        y = kernel(*arguments, **options)
        return y + jax.ffi.ffi_call("no_such_kernel", y)()
    return call

attention_tpu.splash_attention = {attention}(attention_tpu.splash_attention)
grouped_matmul_tpu.Megablox.product = {experts}(grouped_matmul_tpu.Megablox.product)
"""
KEYS = ["model_name=mixtral-8x7b", "num_experts=4", "vocab_size=264", "steps=4", "eval_interval=-1"]
CAUSES = {"wrong": "on host1, its results differ", "not_compiling": "on host1, NOT_FOUND"}


@pytest.mark.slow
@pytest.mark.parametrize(("attention", "experts"), [("wrong", "not_compiling"), ("not_compiling", "wrong")])
def test_both_hosts_fall_back(attention, experts, monkeypatch):
    write_sentences(count=40)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    Path("planted").mkdir()
    Path("planted/sitecustomize.py").write_text(PLANTED.format(attention=attention, experts=experts))
    # The cache's key cannot see a planted fault, so that host needs its own, as it would have on a pod.
    environment = os.environ | {"XDG_CACHE_HOME": str(Path("other").absolute())}
    environment["PYTHONPATH"] = os.pathsep.join(["planted", os.environ.get("PYTHONPATH", "")])
    keys = [*KEYS, "attention=splash", "expert_kernel=megablox"]
    codes, errors = by_hand(keys, keys, env=environment)
    assert codes == [0, 0], errors
    said = " ".join(errors[0].split())
    assert f"splash failed its start-up check ({CAUSES[attention]}" in said
    assert f"megablox failed its start-up check ({CAUSES[experts]}" in said
    assert "xla attention, tiles experts" in said
    maxdeck("train", *JOB, *KEYS, "attention=reference", "run_name=plain")
    assert_close(metrics("r"), metrics("plain"), 1e-5)
