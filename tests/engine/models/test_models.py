"""The commands, and whole runs, against transformers. test_families.py has the suite that each family gets."""

import numpy as np
import pytest
from references import VOCABULARY, save_reference, torch, transformers

from maxdeck.engine.models.registry import read_model_spec
from support import assert_close, build, maxdeck, metrics, write_jsonl

IDS = np.random.default_rng(0).integers(VOCABULARY, size=(3, 41))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama3", []),
        ("qwen3-windowed", []),
        ("qwen3-windowed", ["scan_layers=true", "simulate_devices=8", "ici_tensor_parallelism=4"]),
        ("gpt2", []),
    ],
)
def test_generate_and_score_give_the_reference(name, keys):
    reference = save_reference(name, "model")
    long = np.random.default_rng(1).integers(VOCABULARY, size=300).tolist()  # More than one prefill chunk.
    prompts = [IDS[0, :1].tolist(), IDS[1, :13].tolist(), long]
    write_jsonl("in.jsonl", ({"input_ids": ids} for ids in prompts))
    common = ["model", "--input", "in.jsonl", "--json", *keys]
    generated = maxdeck("generate", *common, "--max-new-tokens", 12, "--ignore-eos").rows()
    scored = maxdeck("score", *common).rows()
    for ids, output, scores in zip(prompts, generated, scored, strict=True):
        with torch.no_grad():
            logprobs = reference(torch.tensor([ids + output["output_ids"]])).logits[0].log_softmax(-1).numpy()
        assert output == {"output_ids": logprobs[len(ids) - 1 : -1].argmax(-1).tolist(), "text": None}
        assert len(output["output_ids"]) == 12
        np.testing.assert_allclose(scores["token_logprobs"], logprobs[np.arange(len(ids) - 1), ids[1:]], atol=1e-4)


@pytest.mark.parametrize(("name", "z_loss"), [("llama3", 0.0), ("gpt2", 0.01)])
def test_twenty_adamw_steps_follow_pytorch(name, z_loss):
    reference = save_reference(name, "model")
    ids = np.random.default_rng(2).integers(VOCABULARY // 4, size=(20, 4, 17))
    write_jsonl("data.jsonl", ({"input_ids": row} for row in ids.reshape(-1, 17).tolist()))
    maxdeck(
        *("train", "load_parameters_path=model", "dataset_path=data.jsonl", "run_name=r", "steps=20", "dtype=float32"),
        *("global_batch_size=4", "max_target_length=16", "enable_data_shuffling=false", "eval_interval=-1"),
        *("learning_rate=1e-2", "gradient_clipping_threshold=0.5", f"z_loss_multiplier={z_loss}"),
    )
    matrices, vectors = ([p for p in reference.parameters() if p.ndim == rank] for rank in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95))
    schedule = transformers.get_scheduler("cosine_with_min_lr", optimizer, 2, 19, {"min_lr_rate": 0.1})
    losses, norms = [], []
    for batch in torch.tensor(ids):
        output = reference(input_ids=batch, labels=batch)
        loss = output.loss + z_loss * output.logits[:, :-1].logsumexp(-1).square().mean()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 1 and min(norms) > 0.5
    np.testing.assert_allclose(metrics("r"), losses, atol=1e-4)
    np.testing.assert_allclose(metrics("r", "grad_norm"), norms, rtol=1e-3)


def test_bfloat16_stays_close():
    save_reference("qwen3", "model")
    write_jsonl("in.jsonl", [{"input_ids": IDS[0].tolist()}])
    exact, rounded = (
        maxdeck("score", "model", "--input", "in.jsonl", "--json", f"dtype={dtype}").rows()[0]["token_logprobs"]
        for dtype in ("float32", "bfloat16")
    )
    assert exact != rounded
    assert_close(rounded, exact, 0.02)


@pytest.mark.parametrize("name", ["llama2", "qwen3", "gpt2", "qwen3_moe", "deepseek_v2"])
def test_flops_are_what_pytorch_counts(name):
    from torch.utils.flop_counter import FlopCounterMode

    reference = save_reference(name, "model")
    with FlopCounterMode(display=False) as counter:
        reference(torch.tensor(IDS[:1, :40])).logits.sum().backward()
    counts = {str(operation): flops for operation, flops in counter.get_flop_counts()["Global"].items()}
    attention = counts.pop("aten.bmm")  # PyTorch computes the masked half too.
    manifest = read_model_spec(reference.config.to_dict()).manifest(build())
    assert 40 * manifest.training_flops_per_token(40) == pytest.approx(sum(counts.values()) + attention / 2, rel=1e-3)
