"""Each variant's advantages, loss and gradient, against TRL's trainers on the same tensors."""

import jax
import numpy as np
import pytest
from references import save_chat_model, torch

from maxdeck.engine.data.loader.batches import Batch, BatchWithExtras
from maxdeck.engine.objectives.policy import Policy, Sampled, TokenScores
from maxdeck.engine.rl.advantages import advantages, totals
from maxdeck.engine.rl.config import RlConfig

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

pytestmark = pytest.mark.filterwarnings("ignore")
LONGEST = 7
SCORES = np.array([[1, 0.1], [0, 0.1], [np.nan, np.nan], [1, np.nan], [0.5, 0], [0.5, 0], [0.5, 0], [2, 1]])
CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
CASES = {  # Our keys, and TRL's.
    "grpo": ({"grpo_beta": 0.2}, {"beta": 0.2}),
    "gspo": ({"loss_algo": "gspo"}, {"importance_sampling_level": "sequence"}),
    "dr-grpo": ({"loss_algo": "dr-grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": ({"loss_algo": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "dapo, by sequence": (
        {"loss_algo": "dapo", "loss_agg_mode": "sequence-mean-token-mean"},
        {"loss_type": "grpo", "epsilon_high": 0.28},
    ),
    "off policy": ({"num_iterations": 1, "off_policy_steps": 1}, {}),
    "rloo": ({"loss_algo": "rloo"}, None),
    "entropy": ({"entropy_coef": 0.3, "scale_rewards": "batch"}, {"entropy_coef": 0.3, "scale_rewards": "batch"}),
    **{
        mode: (
            {"sampler_correction": mode, "sampler_correction_cap": 1.2, "num_iterations": 1},
            {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": 1.2},
        )
        for mode in CORRECTIONS
    },
}


def their_trainer(settings):
    model, tokenizer = save_chat_model("model")
    tokenizer.pad_token = tokenizer.eos_token
    functions = [lambda column=column, **_: [None if np.isnan(x) else x for x in column] for column in SCORES.T]
    common = {"output_dir": "out", "use_cpu": True, "bf16": False, "report_to": [], "reward_weights": [1, 0.5]}
    common |= {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": LONGEST, "beta": 0}
    kind, arguments = trl.RLOOTrainer, trl.RLOOConfig(**common)
    if settings is not None:
        defaults = {"loss_type": "grpo", "use_bias_correction_kl": False}
        kind, arguments = trl.GRPOTrainer, trl.GRPOConfig(**common | defaults | settings)
    rows = datasets.Dataset.from_list([{"prompt": "a"}] * 8)
    trainer = kind("model", functions, arguments, rows, processing_class=tokenizer)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer, model, trainer._generate_and_score_completions([*rows])


@pytest.mark.parametrize("name", CASES)
def test_advantages_loss_and_gradients_are_trls(name):
    config = RlConfig(**{"num_iterations": 2} | CASES[name][0])
    trainer, model, inputs = their_trainer(CASES[name][1])
    leads = advantages(totals(SCORES, np.array([1, 0.5])).reshape(2, 4), config.variant).ravel()
    np.testing.assert_allclose(leads, inputs["advantages"], atol=1e-5)

    draw = np.random.default_rng(0)
    new, old, reference, entropies = np.float32(draw.normal(-2, 0.2, (4, 8, LONGEST)))
    mask = np.float32(np.arange(LONGEST) < draw.integers(1, LONGEST + 1, (8, 1)))
    mask[3] *= name == "rloo"  # As for a masked, truncated completion.
    tensors = [torch.tensor(x, requires_grad=True) for x in (new, entropies)]
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (*tensors, None)
    inputs |= {"completion_ids": torch.ones(8, LONGEST).long(), "completion_mask": torch.tensor(mask)}
    inputs |= {"ref_per_token_logps": torch.tensor(reference), "num_items_in_batch": torch.tensor(mask.sum())}
    inputs |= {"old_logps": torch.tensor((old * mask).sum(1)), "old_per_token_logps": torch.tensor(old)}
    if name in CORRECTIONS:
        inputs["sampling_per_token_logps"] = inputs.pop("old_per_token_logps")
        trainer.use_vllm = True
    theirs = trainer._compute_loss(model, inputs) if name != "rloo" else trainer.compute_loss(model, inputs)
    theirs.backward()

    # Each row has two completions.
    def packed(x):
        return np.broadcast_to(x, mask.shape).reshape(4, -1)

    rows = Batch(None, None, None, packed(1 + np.arange(8)[:, None] % 2), packed(mask))
    sampled = Sampled(packed(old * mask), packed(leads[:, None]), {})
    policy = Policy(config, 1.0, LONGEST)

    def loss(logprobs, entropies):
        scores = TokenScores(logprobs, entropies, packed(reference) if config.grpo_beta else None)
        terms, _ = policy.terms(jax.tree.map(lambda x: x * rows.weights, scores), rows, sampled)
        counts = policy.weights(BatchWithExtras(rows, sampled))
        return sum(total / counts[term] for term, total in terms.items())

    ours, gradients = jax.value_and_grad(loss, (0, 1))(packed(new), packed(entropies))
    assert float(ours) == pytest.approx(theirs.item(), abs=1e-6) and np.abs(gradients[0]).max() > 1e-3
    for gradient, tensor in zip(gradients, tensors, strict=True):
        np.testing.assert_allclose(gradient, packed(0 if tensor.grad is None else tensor.grad.numpy()), atol=1e-6)
