"""How close `maxdeck mesh` comes: to the TPU and GPU compilers' memory, and to the speed of published runs.

    python -P benchmarks/planning.py              from the compiler's answers in planning.json
    python -P benchmarks/planning.py --compile    first asks the installed compilers for those that are missing

A compilation takes about a minute. After a change to the step, delete its platform's answers from planning.json.
"""

import json
import sys
from pathlib import Path

from maxdeck.engine.aot.compile import compile_step, compiler_package
from maxdeck.engine.config.axes import divisors
from maxdeck.engine.config.load import load_job
from maxdeck.engine.jobs.planning import manifest_of
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.plan.hardware import find_slice
from maxdeck.engine.plan.per_device import ModelOutline
from maxdeck.engine.plan.search import POLICIES, evaluate, overrides, rank

ANSWERS = Path(__file__).with_suffix(".json")
INPUT = "remat_policy=custom decoder_layer_input=offload"
QKV = f"{INPUT} query_proj=offload key_proj=offload value_proj=offload"
# Each is a preset, the hardware, rows a device x their length, and keys. Remat is full unless it says otherwise.
FITTED = [
    "llama3.1-8b v6e-8 1x8192",
    "llama3.1-8b v6e-8 4x8192",
    "qwen3-next-80b-a3b v6e-256 1x2048",
    "llama3.1-70b v5p-128 1x8192",
    "deepseek3-671b v5p-1024 1x4096",
    "qwen3-0.6b v5e-8 1x2048 remat_policy=none",
    "mixtral-8x7b v5p-64 2x4096 ici_expert_parallelism=4 ragged_buffer_factor=-1",
    "qwen3-4b v5e-16 2x2048 ici_tensor_sequence_parallelism=4 remat_policy=minimal_with_context",
    "llama2-7b v5e-32 2x2048 ici_pipeline_parallelism=4 num_pipeline_microbatches=8",
    f"llama2-7b v5e-16 4x2048 {INPUT} optimizer_memory_host_offload=true",
    "qwen3-1.7b v5e-8 4x2048 ici_data_parallelism=4 shard_optimizer_over_data=true gradient_accumulation_steps=2",
    "qwen3-30b-a3b v5e-64 2x4096",
]
HELD_OUT = [
    "gemma3-12b v5e-64 1x8192",
    "mistral-7b v5e-16 0.25x32768 ici_context_parallelism=4",
    "qwen3-32b v4-128 2x4096 remat_policy=save_dot_except_mlp",
    "gpt-oss-20b v5p-32 4x4096",
    "llama2-13b 2xv5e-32 2x4096",
    "qwen3-14b v6e-32 1x4096 ici_tensor_parallelism=2 gradient_accumulation_steps=4",
    "llama3.1-405b v5p-512 1x8192",
    "llama3.1-70b tpu7x-128 2x8192 remat_policy=save_qkv_proj",
    "deepseek2-16b v5e-64 2x4096",
    "gemma2-2b v5e-4 1x1024 remat_policy=minimal",
]
LORA = "enable_lora=true lora_rank=16"
GPU_FITTED = [
    "llama3.1-8b h100-8 1x8192",
    "llama3.1-70b h100-64 2x4096 dcn_fsdp_parallelism=8 remat_policy=save_qkv_proj",
    "qwen3-1.7b h100-1 2x4096 remat_policy=none",
    "qwen3-14b h100-8 1x4096 ici_tensor_parallelism=2 gradient_accumulation_steps=4 remat_policy=minimal_with_context",
    f"llama3.1-8b h100-1 4x4096 {LORA}",
    "qwen3-4b h100-8 2x2048 use_dpo=true",
    "llama3.1-8b h100-8 1x32768",
    "gemma3-12b h100-16 2x4096 remat_policy=save_dot_with_context_except_mlp",
    "qwen3-30b-a3b h100-16 2x4096 dcn_fsdp_parallelism=2 ici_expert_parallelism=8",
    "deepseek2-16b h100-8 2x4096",
]
GPU_HELD_OUT = [
    "mistral-7b h100-8 4x4096 remat_policy=save_dot_with_context_except_mlp",
    "qwen3-32b h100-32 2x4096 dcn_fsdp_parallelism=4",
    "llama3.2-3b h100-4 2x2048 remat_policy=none",
    "llama2-13b h100-8 2x4096 ici_tensor_sequence_parallelism=2 gradient_accumulation_steps=2",
    f"qwen3-32b h100-4 2x4096 {LORA}",
    "llama3.1-8b h100-8 1x4096 use_dpo=true remat_policy=save_qkv_proj",
    "qwen3-8b h100-8 1x32768",
    "mistral-7b h100-8 0.25x32768 ici_context_parallelism=4 context_parallel_strategy=ulysses",
    "mixtral-8x7b h100-32 1x4096 dcn_fsdp_parallelism=4 ici_expert_parallelism=8",
    "qwen3-30b-a3b h100-16 1x8192 dcn_fsdp_parallelism=2",
]
# Here `mesh` chooses. Also held out: its first choice, and on that mesh the smallest setting that it rejects.
QUESTIONS = [
    "llama3.1-8b v6e-8 4x8192",
    "llama3.1-70b v6e-64 2x4096",
    "qwen3-8b v5e-32 4x2048",
    "gemma3-4b v5e-8 2x4096",
    "mixtral-8x7b v5p-32 8x4096 ragged_buffer_factor=-1",
    "qwen3-30b-a3b v6e-32 2x4096",
    "gemma2-27b v4-64 2x4096",
    "llama2-70b tpu7x-32 4x4096",
]
# MaxText's runs, in tokens a second for each chip, from AI-Hypercomputer/tpu-recipes.
PUBLISHED = {
    f"llama3.1-8b v6e-8 3x8192 {QKV} out_proj=offload": 7139,
    "llama3.1-8b v6e-256 4x8192": 7207,
    f"llama3.1-70b v6e-32 2x8192 {QKV}": 921,
    f"llama3.1-70b v6e-256 5x8192 {QKV}": 960,
    f"llama3.1-405b 2xv6e-256 1x8192 {INPUT} dcn_fsdp_parallelism=2": 149,
    "gemma3-12b v6e-256 1x32768": 4478,
    "gemma3-12b 2xv6e-256 1x32768": 4205,
    "gemma3-12b 4xv6e-256 1x32768": 3906,
    f"mixtral-8x7b v6e-256 12x4096 {QKV} out_proj=offload": 3645,
    "llama3.1-405b v5p-1024 2x8192 remat_policy=custom out_proj=offload mlpwo=offload": 125,
    f"deepseek3-671b v5p-1024 6x8192 {INPUT} out_proj=offload": 542,
    "llama3.1-70b tpu7x-128 2x8192 remat_policy=save_dot_with_context_except_mlp": 2687,
    "llama3.1-70b tpu7x-512 0.125x131072 ici_context_parallelism=8": 963,
    f"deepseek3-671b tpu7x-256 8x4096 {INPUT}": 2426,
    f"qwen3-235b-a22b tpu7x-512 16x4096 {INPUT}": 4246,
}


def planned(case):
    model, name, batch, *keys = case.split()
    (rows, length), hardware = batch.split("x"), find_slice(name)
    sizes = [f"per_device_batch_size={rows}", f"max_target_length={length}"]
    config = load_job([f"model_name={model}", "remat_policy=full", *sizes, *keys], lambda _: ())
    config = with_batch(config, hardware.chip.platform, hardware.all_devices)
    return evaluate(ModelOutline(manifest_of(config)), config, hardware), hardware


def choice_and_rejection(question):
    given, hardware = planned(question)
    first = rank(ModelOutline(manifest_of(given.config)), given.config, hardware)[0]
    (model, name, batch, *fixed), steps = question.split(), first.config.batch.gradient_accumulation_steps
    (rows, length), open_keys = batch.split("x"), (*POLICIES[0], "gradient_accumulation_steps", "per_device_batch_size")
    mesh = [word for word in overrides(first, given.config) if not word.startswith((*open_keys, "dcn", "ici_fsdp"))]

    def case(policy, steps):
        keys = [f"{key}={str(value).lower()}" for key, value in policy.items()]
        keys += [f"gradient_accumulation_steps={steps}"] * (steps > 1)
        return " ".join([model, name, f"{int(rows) / steps:g}x{length}", *fixed, *mesh, *keys])

    chosen = next(x for x in POLICIES if x.items() <= first.config.flat().items())
    others = {each: planned(each)[0] for each in (case(x, n) for x in POLICIES for n in divisors(int(rows)))}
    rejected = [each for each in others if not others[each].fits]
    return case(chosen, steps), min(rejected, key=lambda each: others[each].memory.total)


def compiler_answers(cases):
    answers = json.loads(ANSWERS.read_text()) if ANSWERS.exists() else {}
    for case in (case for case in cases if case not in answers and "--compile" in sys.argv):
        candidate, hardware = planned(case)
        if not compiler_package(hardware.chip.platform):
            continue
        report = compile_step(
            candidate.config, hardware, lambda phase, case=case: print(case, phase, flush=True), is_quick=True
        )
        answers[case] = {key: report[key] for key in ("fits", "bytes_per_device", "rematerializations")}
        ANSWERS.write_text(json.dumps({x: answers[x] for x in cases if x in answers}, indent=1) + "\n")
    return answers


def main():
    choices, rejections = zip(*map(choice_and_rejection, QUESTIONS), strict=True)
    groups = {"Fitted": FITTED, "Held out": HELD_OUT, "First choices": choices, "Nearest rejections": rejections}
    groups |= {"Fitted, on GPUs": GPU_FITTED, "Held out, on GPUs": GPU_HELD_OUT}
    answers = compiler_answers([case for cases in groups.values() for case in cases])
    print("GiB by the compiler and by the estimate, the error, the share of the chip, and whether each says it fits")
    for title, cases in groups.items():
        print(title)
        for case in cases:
            if case not in answers:
                print(f"{'needs --compile':>27} {case}")
                continue
            candidate, found = planned(case)[0], answers[case]["bytes_per_device"]
            ours, verdicts = candidate.memory.total, f"{answers[case]['fits']:d}{candidate.fits:d}"
            sizes = f"{found / 2**30:6.1f} {ours / 2**30:6.1f} {ours / found - 1:+5.0%} {found / candidate.limit:4.0%}"
            print(sizes, verdicts, case)
    print("Tokens a second a chip: published, estimate, error of the step's time")
    for case, published in PUBLISHED.items():
        candidate, hardware = planned(case)
        ours = candidate.tokens_per_second / hardware.chips / hardware.slices
        print(f"{published:6} {ours:6.0f} {published / ours - 1:+5.0%} {case}")


if __name__ == "__main__":
    main()
