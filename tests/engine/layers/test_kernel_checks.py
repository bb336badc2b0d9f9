"""Start-up checks: a kernel that is wrong or does not compile is replaced, and one that passed is not checked again."""

import jax
import pytest

from maxdeck.engine import notices
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers import kernel_checks, kernel_registry
from maxdeck.engine.layers.kernel_checks import with_working_kernels
from maxdeck.engine.layers.kernel_registry import name_in_use
from maxdeck.kernels.attention import reference_attention
from maxdeck.kernels.grouped_matmul_tpu import Megablox
from support import TINY, build, maxdeck

CASES = {
    "attention": [(16, 8, None)],
    "ring_attention_kernel": [(16, 16)],
    "expert_kernel": [("wi", 24, 40)],
    "delta_rule_kernel": [(8, 4)],
    "hyper_connection_kernel": [(2, 32)],
}
VMEM = "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem while allocating on stack for %gmm"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_checks, "cache_folder", lambda: tmp_path)


def checked(wanted, *keys):
    said = []
    with notices.listening(said.append):
        chosen = with_working_kernels(wanted, {key: CASES[key] for key in keys})
    return chosen, " ".join(text for text in said if "interpret mode" not in text)


@pytest.mark.parametrize("key", CASES)
def test_each_tpu_kernel_passes_and_is_then_not_run_again(key, monkeypatch):
    wanted = build(attention="splash", expert_kernel="megablox", dtype="bfloat16", context=2)
    chosen, said = checked(wanted, key)
    assert (name_in_use(chosen, key), said) == (name_in_use(wanted, key), "")
    monkeypatch.setattr(kernel_checks, "_fault", lambda *_: "it ran")
    assert checked(wanted, key) == (chosen, "")
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--another_flag")
    assert "it ran" in checked(wanted, key)[1]


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend")
def test_the_paged_kernel_for_gpus_passes_unless_it_is_wrong(monkeypatch):
    key = "paged_attention_kernel"
    wanted = build(paged_attention_kernel="triton")
    assert name_in_use(with_working_kernels(wanted, {key: [(2, 1, 16, None, 64)]}), key) == "triton"
    monkeypatch.setattr("maxdeck.kernels.paged_attention_gpu.triton_paged_attention", lambda q, *_, **__: q)
    assert name_in_use(with_working_kernels(wanted, {key: [(2, 1, 16, 100, 64)]}), key) != "triton"


@pytest.mark.parametrize(
    ("works", "expected"), [((8, None), ("cudnn", 8)), ((None,), ("cudnn", None)), ((), ("xla", 8))]
)
def test_a_cudnn_form_that_gives_wrong_results_is_not_used(works, expected, monkeypatch):
    def stand_in(q, k, v, segments, *, max_segments, is_mapped, **options):
        return reference_attention(q, k, v, segments if max_segments in works else None, **options)

    monkeypatch.setattr(kernel_registry, "cudnn_attention", stand_in)
    wanted = build(attention="cudnn", dtype="bfloat16", max_segments=8)
    monkeypatch.setattr(type(wanted.layout), "platform", "gpu")
    chosen, said = checked(wanted, "attention")
    assert (chosen.attention, chosen.max_segments) == expected
    assert said.count("failed its start-up check") == 2 - len(works)


@pytest.mark.parametrize("factor", [0.97, float("nan")])
def test_a_wrong_gradient_alone_is_found(factor, monkeypatch):
    right = Megablox.weight_gradient
    monkeypatch.setattr(Megablox, "weight_gradient", lambda *arguments: factor * right(*arguments))
    chosen, said = checked(build(expert_kernel="megablox"), "expert_kernel")
    assert chosen.kernels.expert_kernel == "tiles" and "differ from the reference" in said
    assert checked(build(expert_kernel="megablox", check_kernels=False), "expert_kernel")[1] == ""


def test_blocks_that_overflow_vmem_give_way_to_smaller_ones(monkeypatch):
    def limited(self, *arguments, right=Megablox.product, **options):
        if not self.given:
            raise jax.errors.JaxRuntimeError(VMEM)
        return right(self, *arguments, **options)

    monkeypatch.setattr(Megablox, "product", limited)
    chosen, said = checked(build(expert_kernel="megablox"), "expert_kernel")
    assert (chosen.kernels.expert_kernel, chosen.kernels.wo_tile_drhs_mlp_dim) == ("megablox", 512)
    assert "do not fit in VMEM" in said and "Falling back to megablox with tiles of 512" in said


def test_the_other_kernels_stay_when_attention_falls_back(monkeypatch):
    monkeypatch.setattr(kernel_checks, "_fault", lambda build, key, cases: "wrong" if key == "attention" else None)
    chosen, _ = checked(build(attention="splash"), "attention", "delta_rule_kernel")
    assert (chosen.attention, chosen.kernels.delta_rule_kernel) == ("xla", "pallas")


@pytest.mark.parametrize(
    ("key", "name", "needs"),
    [("attention", "cudnn", "NVIDIA GPU"), ("expert_kernel", "hopper", "H100"), ("expert_exchange", "ragged", "TPU")],
)
def test_a_kernel_that_the_chips_cannot_run_is_refused(key, name, needs):
    with pytest.raises(InputError, match=f"{key}={name} needs .*{needs}.* Use {key}=auto"):
        with_working_kernels(build(**{key: name}), {key: []})


def test_a_resume_with_another_attention_chooses_the_other_kernels_again():
    job = ["train", *TINY, "dataset_type=synthetic", "decoder_block=mixtral", "num_experts=4", "base_moe_mlp_dim=32"]
    job += ["base_num_decoder_layers=1", "simulate_devices=1", "run_name=r"]
    assert "megablox experts" in maxdeck(*job, "steps=1", "expert_kernel=megablox", "check_kernels=false").err
    assert "tiles experts" in maxdeck(*job, "steps=2", "attention=reference").err
