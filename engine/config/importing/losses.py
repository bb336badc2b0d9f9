"""Works out the settings of preference losses, of rewards and of distillation."""

from maxdeck.engine.config.importing.draft import Draft
from maxdeck.engine.config.importing.source import word
from maxdeck.engine.config.values import typed
from maxdeck.engine.errors import InputError, short_list

_BUILT_IN_REWARDS = {"accuracy_reward": "math", "reasoning_accuracy_reward": "math"}


def import_loss(draft: Draft) -> None:
    """Sets the parts of the method's loss that take more than a copy."""
    draft.map(
        "stage", "rl", "reward_model", "pref_loss", **{key: x for key, x in draft.settings.items() if "use_" in key}
    )
    if draft.job == "dpo":
        _import_dpo_terms(draft)
    elif draft.job in ("grpo", "rloo"):
        _import_rewards(draft)
    elif draft.job == "distillation":
        share = draft.number("beta")
        divergence = "forward" if share == 0 else "reverse" if share == 1 else "jsd"
        draft.map("beta", distill_divergence=divergence, **({"distill_jsd_beta": share} if divergence == "jsd" else {}))


def _import_dpo_terms(draft: Draft) -> None:
    """Reads TRL's list of losses, of which maxdeck has one preference term with an optional SFT term."""
    terms = [word(term) for term in draft.names("loss_type")] or ["sigmoid"]
    weights = [typed(weight) for weight in draft.names("loss_weights")] or [1.0] * len(terms)
    if len(weights) != len(terms) or not all(isinstance(weight, int | float) for weight in weights):
        raise InputError(f"In {draft.source.path}, loss_weights should have one number for each loss_type.")
    by_term = dict(zip(terms, weights, strict=True))
    if "sft" in by_term:
        draft.map("loss_type", "loss_weights", dpo_sft_weight=by_term.pop("sft"))
    if [*by_term] not in (["sigmoid"], ["ipo"]):
        raise InputError(f"The preference loss {short_list(terms)} is not built. Set loss_type to sigmoid or ipo.")
    draft.map("loss_type", "loss_weights", dpo_algo="ipo" if "ipo" in by_term else "dpo")
    if [*by_term.values()] != [1]:
        draft.not_built("loss_weights", "The preference term has a weight of 1.")


def _import_rewards(draft: Draft) -> None:
    """Names the reward functions. Theirs are import paths, and maxdeck's are the functions of one file."""
    functions = []
    files = set()
    for name in draft.names("reward_funcs"):
        module, _, function = name.rpartition(".")
        if name in _BUILT_IN_REWARDS:
            functions.append(_BUILT_IN_REWARDS[name])
            draft.not_built(
                "reward_funcs", f"maxdeck's math reward stands in for {name}, and accepts more answer forms."
            )
        elif module and "/" not in name and not module.startswith("trl."):
            functions.append(function)
            files.add(f"{module.replace('.', '/')}.py")
        else:
            functions.append(function if module.startswith("trl.") else name)
            files.add("rewards.py")
            draft.not_built("reward_funcs", f"{name} is not built in. Define or import it in reward_functions_path.")
    if functions:
        draft.map(
            "reward_funcs", reward_functions=functions, **({"reward_functions_path": min(files)} if files else {})
        )
    elif "reward_model_name_or_path" not in draft.values:
        draft.not_built("reward_funcs", "The file names no reward, so math and format are used. See reward_functions.")
    if len(files) > 1:
        draft.not_built("reward_funcs", f"One file must hold them all. Import the others in {min(files)}.")
