"""MaxText's post-training command lines, with only the models' sizes and the paths changed."""

import pytest
from references import save_chat_model

from support import maxdeck, metrics, write_jsonl

pytestmark = pytest.mark.slow
COMMON = (
    "skip_jax_distributed_system=True log_config=False enable_goodput_recording=False profiler=xplane pure_nnx=True "
    "enable_nnx=True pure_nnx_decoder=True hf_access_token= base_output_directory=out run_name=job "
    "simulate_devices=8 dataset_path=rows.jsonl"
)
SMALL_LLAMA = "base_emb_dim=32 base_mlp_dim=48 base_num_decoder_layers=2 head_dim=8 vocab_size=264"
LINES = {
    "sft": "sft sft.yml model_name=gpt3-52k per_device_batch_size=1 ici_fsdp_parallelism=8 max_target_length=1024 "
    "steps=5 eval_interval=-1 gradient_accumulation_steps=1 weight_dtype=float32 tokenizer_path=small "
    "tokenizer_type=huggingface load_parameters_path=theirs/0/items",
    "distill": "distill distillation.yml student_overrides.model_name=gpt3-52k student_overrides.vocab_size=1024 "
    "teacher_overrides.model_name=gpt3-52k teacher_overrides.vocab_size=1024 "
    "teacher_overrides.load_parameters_path=theirs/0/items teacher_overrides.skip_jax_distributed_system=True "
    "tokenizer_path=small steps=5 per_device_batch_size=1 ici_fsdp_parallelism=8",
    "rl": "rl rl.yml model_name=gpt3-52k tokenizer_path=small use_pathways=False chips_per_vm=8 num_batches=2 "
    "rollout_data_parallelism=1 async_scheduling=False rl.loss_algo=gspo-token",
}
LINES["rl-instruct"] = (
    f"{LINES['rl']} model_name=llama3.1-8b-Instruct load_parameters_path=theirs/0/items num_batches=2 {SMALL_LLAMA}"
)


@pytest.mark.parametrize(("job", "steps"), [("sft", 5), ("distill", 5), ("rl", 2), ("rl-instruct", 2)])
def test_it_runs(job, steps):
    save_chat_model("small")
    write_jsonl("rows.jsonl", ({"question": f"{n} + 1?", "answer": n + 1, "text": f"{n} + 1"} for n in range(400)))
    shape = f"model_name=llama3.1-8b {SMALL_LLAMA}" if job == "rl-instruct" else "model_name=gpt3-52k"
    maxdeck("train", *shape.split(), "dataset_type=synthetic", "steps=1", "max_target_length=8", "run_name=a")
    maxdeck("convert", "a", "theirs", "--to", "maxtext", "--drop-optimizer")
    maxdeck(*LINES[job].split(), *COMMON.split())
    assert len(metrics("out/job")) == steps
