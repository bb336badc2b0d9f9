"""Any two settings work together, or are refused before the job starts and listed in docs/combinations.md."""

import math
import random
import re
from itertools import combinations, product
from pathlib import Path

import jax
import pytest
from references import CONFIGS, save_reference, their_logprobs

from maxdeck.engine.checkpoints.native import GroupReader
from maxdeck.engine.formats.native import WEIGHTS, Checkpoint, read_record, slot_group
from maxdeck.engine.jobs.trainer import OPTIMIZERS
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.plan.layer_runs import longest_run, split_into_runs
from maxdeck.engine.train.step import Trainer
from support import TESTS, maxdeck, metrics, refused, write_jsonl

SEED, LENGTH, VOCABULARY, EOS = 0, 32, 264, 257
QUESTION, ANSWER = "Who? ", "The cat."  # Two fit in a row, and the second crosses its middle.
IDS = [*(QUESTION + ANSWER).encode(), EOS]
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token * (m.role == 'assistant') }}{% endfor %}"
REWARD = "def spread(completions):\n    return [sum(map(ord, text)) % 101 for text in completions]\n"
COMMON = [
    *("load_parameters_path=model", "tokenizer_path=bytes", "run_name=job", f"max_target_length={LENGTH}"),
    *("steps=2", "global_batch_size=4", "checkpoint_period=1", "eval_interval=-1", "warmup_steps_fraction=0"),
    *("learning_rate=1e-3", "save_checkpoint_on_start=true", "weight_decay_roles=[]"),  # Only gradients move weights.
]
CHAT = "chat_template_path=chat.jinja"
JOBS = {
    "train": ["train", "dataset_path=texts.jsonl"],
    "sft": ["sft", "dataset_path=chats.jsonl", CHAT],
    "dpo": ["dpo", "dataset_path=pairs.jsonl", CHAT],
    "distill": ["distill", "dataset_path=texts.jsonl", "teacher_overrides.load_parameters_path=model"],
    "rl": [
        *("rl", "dataset_path=prompts.jsonl", "reward_functions_path=rewards.py"),
        *("num_generations=2", "max_prefill_predict_length=24"),
    ],
    "block_diffusion": [
        *("train", "dataset_path=texts.jsonl", "training_objective=block_diffusion"),
        *("causal_block_size=4", f"block_diffusion_mask_id={VOCABULARY - 1}"),
    ],
}
LORA = {"off": [], "on": ["enable_lora=true"], "qlora": ["enable_lora=true", "weight_quantization=nf4"]}
PRECISIONS = {name: [f"dtype={name}"] for name in ("float32", "bfloat16")}
PRECISIONS |= {name: ["dtype=bfloat16", f"quantization={name}"] for name in ("int8", "fp8")}
FACTORS = {
    "family": [*CONFIGS],
    "mesh": ["none", "fsdp", "tensor", "expert", "context", "sequence", "pipeline", "diloco"],
    "job": [*JOBS],
    "optimizer": ["adamw", "muon", "adafactor", "sgd"],
    "precision": [*PRECISIONS],
    "lora": [*LORA],
    "scan": ["false", "true"],
    "packing": ["false", "true"],
}
PLAIN = {factor: values[0] for factor, values in FACTORS.items()} | {"family": "llama3"}
FOR_EVERY_FAMILY = PLAIN | {"mesh": "fsdp", "lora": "on", "scan": "true", "packing": "true"}
QUICKEST = {"job": "train", "optimizer": "sgd", "precision": "float32", "lora": "off", "scan": "true"}
PAGE = (TESTS.parent / "docs/combinations.md").read_text()


def listed_refusals():
    """Each pair of the page's table, with its message. A cell is a factor and some of its values."""
    rows = re.findall(r"^\| (\w+): (.+?) \| (\w+): (.+?) \| (.+) \|$", PAGE, re.MULTILINE)
    return {
        frozenset({(first, one), (second, other)}): message.replace("`", "")
        for first, ones, second, others, message in rows
        for one, other in product(re.findall("`(.+?)`", ones), re.findall("`(.+?)`", others))
    }


def pairs_in(case):
    return {frozenset(pair) for pair in combinations(case.items(), 2)}


def pairs_among(factors):
    return {
        frozenset({(first, one), (second, other)})
        for first, second in combinations(factors, 2)
        for one, other in product(FACTORS[first], FACTORS[second])
    }


def covering(wanted, earlier, **fixed):
    """Cases for the `wanted` pairs that the `earlier` ones lack. None has a refused pair, which would hide the rest."""
    unseen, cases = (wanted - REFUSED.keys()).difference(*map(pairs_in, earlier)), []
    draw = random.Random(SEED)

    def gain(case, setting):
        new = {frozenset({setting, other}) for other in case.items()}
        return not new & REFUSED.keys(), len(new & unseen), setting in QUICKEST.items(), draw.random()

    ordered = sorted(map(sorted, unseen))
    draw.shuffle(ordered)
    for pair in sorted(ordered, key=lambda pair: -math.prod(len(FACTORS[factor]) for factor, _ in pair)):
        if frozenset(pair) in unseen:
            case = dict(pair) | fixed
            for factor in (factor for factor in FACTORS if factor not in case):
                case[factor] = max(FACTORS[factor], key=lambda value: gain(case, (factor, value)))
            unseen -= pairs_in(case)
            cases.append(case)
    return cases


REFUSED = listed_refusals()
EVERY_FAMILY = [FOR_EVERY_FAMILY | {"family": name} for name in CONFIGS]
# This family has experts for that axis to divide, takes every job, and compiles quickly.
TRAINED = EVERY_FAMILY + covering(pairs_among(FACTORS.keys() - {"family"}), EVERY_FAMILY, family="granitemoe")
TRACED = covering(pairs_among(FACTORS), TRAINED)


def label(case):
    switches = [factor for factor in ("scan", "packing") if case[factor] == "true"]
    lora = {"off": [], "on": ["lora"], "qlora": ["qlora"]}[case["lora"]]
    return "-".join(
        [*(case[factor] for factor in ("family", "job", "mesh", "optimizer", "precision")), *lora, *switches]
    )


def repeating(model_type, settings):
    """For each place in the longest pattern, the layers there."""
    return longest_run(split_into_runs(read_model_spec({"model_type": model_type, **settings}).shape.layers))


def architecture(case):
    """With room for bytes. It is made deeper for a pipeline, or if there would be nothing to scan."""
    model_type, settings = CONFIGS[case["family"]]
    settings = settings | {key: VOCABULARY for key in settings if key.startswith("vocab_size")}
    if case["mesh"] == "pipeline" or (case["scan"] == "true" and len(repeating(model_type, settings)[0]) == 1):
        depth = settings[depth_key := "n_layer" if "n_layer" in settings else "num_hidden_layers"]
        by_layer = {key: x for key, x in settings.items() if isinstance(x, list) and len(x) == depth}
        settings |= {key: x + x + x[:1] for key, x in by_layer.items()} | {depth_key: 2 * depth + 1}
    return model_type, settings


def mesh_keys(case):
    """Two devices, or as few as can share the experts."""
    if case["mesh"] == "none":
        return []
    (model_type, settings), size, keys = architecture(case), 2, []
    if case["mesh"] == "expert":
        experts = settings.get("num_experts", settings.get("num_local_experts", 2))
        size = next(n for n in range(2, 9) if experts % n == 0)
    if case["mesh"] == "pipeline" and (even := len((run := repeating(model_type, settings))[0]) // 2 * 2):
        keys = [f"pipeline_parallel_layers={even * len(run)}"]
    return [f"simulate_devices={size}", f"ici_{case['mesh']}_parallelism={size}", *keys]


def command(case):
    packing = "pack_completions" if case["job"] == "rl" else "packing"
    return [
        *(*JOBS[case["job"]], *COMMON, *mesh_keys(case), *LORA[case["lora"]], *PRECISIONS[case["precision"]]),
        *(f"opt_type={case['optimizer']}", f"scan_layers={case['scan']}", f"{packing}={case['packing']}"),
    ]


def prepare(case):
    """Every document is the same, so the first loss does not depend on how they are batched."""
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    rows = {"texts": {"text": IDS}, "chats": {"messages": messages}, "prompts": {"prompt": QUESTION}}
    for name, row in (rows | {"pairs": {"prompt": QUESTION, "chosen": ANSWER, "rejected": "A dog."}}).items():
        write_jsonl(f"{name}.jsonl", [row] * 16)
    Path("chat.jinja").write_text(TEMPLATE)
    Path("rewards.py").write_text(REWARD)
    return save_reference(architecture(case), "model")


def known_at_the_start(case, theirs):
    """What the first step must log. The teacher and the reference are the model itself."""
    if case["precision"] != "float32":
        return {}
    known = {"dpo": {"loss": math.log(2)}, "rl": {"sampler_gap": 0}}
    if case["lora"] != "qlora":
        losses = -their_logprobs(theirs, IDS)
        known |= {"train": {"loss": losses.mean()}, "sft": {"loss": losses[len(QUESTION) - 1 :].mean()}}
        known["distill"] = {"hard_loss": losses.mean(), "soft_loss": 0}
    return known.get(case["job"], {})


def checksums(step):
    arrays = read_record(Path(f"runs/job/checkpoints/{step}"))["arrays"][WEIGHTS]
    return {name: checksum for entry in arrays.values() for name, checksum in entry["checksums"]}


def layers_of(names):
    return {found[1] for name in names if (found := re.match(r"layers\.(\d+)\.", name))}


def test_the_cases_hold_every_pair_that_is_not_refused():
    def held(cases, first, second):
        return {(case[first], case[second]) for case in cases}

    for first, second in combinations(FACTORS, 2):
        everything = product(FACTORS[first], FACTORS[second])
        allowed = {(a, b) for a, b in everything if frozenset({(first, a), (second, b)}) not in REFUSED}
        assert held(TRAINED + TRACED, first, second) == allowed
        assert first == "family" or held(TRAINED, first, second) == allowed
    assert REFUSED.keys() <= pairs_among(FACTORS)


def test_the_page_names_every_value_but_the_families():
    for factor in FACTORS.keys() - {"family"}:
        row = re.search(rf"^\| {factor} \| (.+?) \|", PAGE, re.MULTILINE)
        assert re.findall("`(.+?)`", row[1]) == FACTORS[factor]


def marked(cases, is_quick):
    return [pytest.param(x, id=label(x), marks=[] if is_quick(x) else [pytest.mark.slow]) for x in cases]


@pytest.mark.parametrize(
    "case",
    marked(
        [PLAIN | dict(pair) for pair in sorted(map(sorted, REFUSED))],
        lambda case: case["family"] in ("llama3", "mistral"),
    ),
)
def test_a_listed_pair_is_refused_before_the_job_starts(case):
    (message,) = (REFUSED[pair] for pair in pairs_in(case) & REFUSED.keys())
    prepare(case)
    assert message in " ".join(refused(*command(case)).split())
    assert not Path("runs/job/events").exists()  # The log opens before the step is compiled.


@pytest.mark.parametrize("case", marked(TRAINED, lambda case: case == FOR_EVERY_FAMILY))
def test_it_trains(case):
    theirs = prepare(case)
    maxdeck(*command(case))
    steps = maxdeck("runs", "metrics", "job", "--json").rows()
    assert len(steps) == 2 and all(math.isfinite(x["loss"]) and 0 < x["grad_norm"] < math.inf for x in steps)
    before, after = checksums(0), checksums(1)
    assert layers_of(name for name in after if after[name] != before[name]) == layers_of(after) != set()
    known = known_at_the_start(case, theirs)
    assert {name: steps[0][name] for name in known} == pytest.approx(known, abs=1e-4)


@pytest.mark.parametrize("case", marked(TRACED, lambda case: False))
def test_its_step_is_lowered_with_the_settings_that_were_asked_for(case, monkeypatch):
    lowered, lower = [], Trainer.lower_train_step
    monkeypatch.setattr(Trainer, "lower_train_step", lambda *given: lowered.append((given[0], lower(*given))))
    prepare(case)
    (facts,) = maxdeck(*command(case), "--dry-run", "--json").rows()
    ((trainer, step),) = lowered
    assert [axis for axis, size in facts["mesh"].items() if size > 1] == [*{case["mesh"]} - {"none"}]
    assert facts["scan_layers"] == (case["scan"] == "true")
    assert facts["kernels"].get("matmuls", facts["dtype"]) == case["precision"]
    assert type(trainer.optimizer) is OPTIMIZERS[case["optimizer"]]
    roles = {spec.role for spec in trainer.optimizer.specs.values()}
    assert roles == {"adapter"} if case["lora"] != "off" else "matrix" in roles
    assert trainer.packing == ("nf4" if case["lora"] == "qlora" else "")
    new_state, logged = step.out_info
    assert jax.tree.structure(new_state) == jax.tree.structure(trainer.abstract_state())
    assert {"loss", "grad_norm"} <= {*logged.names}


@pytest.mark.slow
def test_a_teacher_of_another_depth_goes_through_the_students_pipeline():
    case = PLAIN | {"job": "distill", "mesh": "pipeline"}
    prepare(case)
    save_reference(architecture(PLAIN), "shallow", seed=1)
    teacher = "teacher_overrides.load_parameters_path=shallow"
    maxdeck(*command(case), teacher, "num_pipeline_repeats=3")
    maxdeck(*command(case | {"mesh": "none"}), teacher, "run_name=alone")
    assert metrics("job") == pytest.approx(metrics("alone"), rel=1e-4)


@pytest.mark.slow
def test_the_samplers_routes_are_replayed_in_a_pipeline():
    case = PLAIN | {"family": "qwen3_moe", "job": "rl", "mesh": "pipeline"}
    prepare(case)
    maxdeck(*command(case), "router_replay=true", "num_pipeline_repeats=3")
    assert metrics("job", "rerouted") == [0, 0] and max(metrics("job", "sampler_gap")) < 1e-4


@pytest.mark.slow
def test_each_replica_gets_completions_when_they_fill_few_rows():
    case = PLAIN | {"job": "rl", "mesh": "diloco", "packing": "true"}
    prepare(case)
    maxdeck(*command(case))  # Two rows of the four hold them all.
    checkpoint = Checkpoint(Path("runs/job/checkpoints/0"))
    drift = GroupReader(checkpoint, slot_group("drift")).read("final_norm.scale")
    assert len(drift) == 2 and drift.any(1).all()
