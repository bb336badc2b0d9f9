"""Several adapters in one batch, judged by PEFT and by each adapter on its own."""

import jax
import numpy as np
import pytest

from lora_adapters import save_adapter, save_base, train
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.decoding import open_decoder
from maxdeck.engine.infer.model_config import found_model, inference_config
from maxdeck.engine.infer.requests import GenerationRequest
from support import IDS, logprobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


def scheduler(model, *adapters, devices=1, **keys):
    config = inference_config(model, keys)
    stored = [found_model(name, {}) for name in adapters]
    return open_decoder(config, jax.devices()[:devices], None, most_slots=4, length=64, adapters=stored).scheduler


def scores(reply):
    return [token.logprob for token in reply.prompt_tokens]


@pytest.mark.parametrize(
    ("base", "second", "keys"),
    [
        ("llama3", {"target_modules": "all-linear"}, {}),
        pytest.param("mixtral", {"target_modules": ["k_proj"]} | EXPERTS, {}, marks=pytest.mark.slow),
        pytest.param(
            "mixtral",
            {"target_modules": ["k_proj"]} | EXPERTS,
            {"devices": 4, "ici_fsdp_parallelism": 2, "ici_tensor_parallelism": 2, "scan_layers": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_each_adapter_in_a_batch_gives_pefts_log_probabilities(base, second, keys):
    save_base(base)
    expected = [
        logprobs("model"),
        save_adapter("first", target_modules=["q_proj", "v_proj"], layers_to_transform=[1], r=2),
        save_adapter("second", **second),
    ]
    shared = scheduler("model", "first", "second", **keys)
    for reply in shared.run(GenerationRequest(IDS, 1, scored_from=1, adapter=n % 3) for n in range(6)):
        np.testing.assert_allclose(scores(reply), expected[reply.request.adapter], atol=2e-4)
    assert min(np.abs(np.subtract(expected[n], expected[n - 1])).max() for n in range(3)) > 0.05


def test_only_requests_for_the_same_adapter_share_a_prefix():
    save_base("llama3")
    save_adapter(target_modules="all-linear")
    shared = scheduler("model", "adapter")
    replies = [*shared.run(GenerationRequest(IDS, 8, adapter=n) for n in (0, 1, 1, 0))]
    assert [reply.shared_tokens for reply in replies] == [0, 0, len(IDS) - 1, len(IDS) - 1]
    alone = next(scheduler("adapter").run([GenerationRequest(IDS, 8)]))
    assert replies[1].ids == replies[2].ids == alone.ids != replies[0].ids == replies[3].ids


@pytest.mark.slow
@pytest.mark.parametrize("base", ["deepseek_v32", "deepseek_v4", "gemma4-experts", "gpt_oss", "qwen3_next"])
def test_a_trained_run_gives_its_own_answer_beside_its_base(base):
    save_base(base)
    train()
    requests = [GenerationRequest(IDS[:12], 8, scored_from=1, adapter=n) for n in (0, 1)]
    together = [*scheduler("model", "tuned").run(requests)]
    for reply, name in zip(together, ("model", "tuned"), strict=True):
        alone = next(scheduler(name).run(requests[:1]))
        assert reply.ids == alone.ids
        np.testing.assert_allclose(scores(reply), scores(alone), atol=1e-3)
    assert np.abs(np.subtract(*map(scores, together))).max() > 0.05


def test_what_a_batch_cannot_hold_is_refused():
    save_base("llama2")
    save_adapter("head", target_modules=["q_proj"], modules_to_save=["lm_head"])
    with pytest.raises(InputError, match=r"also changes unembed\.table\. Serve it on its own"):
        scheduler("model", "head")
    with pytest.raises(InputError, match="is a whole model"):
        scheduler("model", "model")
