"""Works out which model an imported job starts from, and which of its weights or adapters it trains."""

import re
from pathlib import Path

from maxdeck.engine.config.importing.draft import Draft
from maxdeck.engine.config.importing.source import word
from maxdeck.engine.config.importing.table import table
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.storage.files import read_json

_TARGET_KEYS = ("lora_target_modules", "lora_target_parameters", "lora_target_linear")
_ADAPTER_KEYS = (*_TARGET_KEYS, "lora_dropout", "lora_modules_to_save", "create_new_adapter")
_FREEZE_KEYS = ("freeze_trainable_layers", "freeze_trainable_modules", "freeze_extra_modules")
_TOWER_KEYS = ("freeze_vision_tower", "freeze_mm_modules", "freeze_multi_modal_projector", "freeze_language_model")
_PEFT_DEFAULT_TARGETS = ["q_proj", "v_proj", "c_attn"]  # The last is GPT-2's.
# A multimodal checkpoint has this before its text model's weights, and the text model alone does not.
_LANGUAGE_MODEL = re.compile(r"(model\\?\.)?language_model\\?\.(model\\?\.)?")
_SOME_LAYERS = re.compile(r"(?:model\\?\.)?layers\\?\.([\d\[\]()|+-]+)(?:\\?\.(mlp|self_attn))?(?:\\?\.)?\*?")


def import_model(draft: Draft, *, is_replaced: bool) -> None:
    """Sets the model. `is_replaced` says that the user has named another on the command line."""
    name = draft.text("model_name_or_path")
    if is_replaced:
        draft.irrelevant("The command line names another model.", "model_name_or_path", "model_revision")
        return
    if not name:
        raise InputError(f"{draft.source.path} names no model. Add load_parameters_path=MODEL to this command.")
    if {*re.split(r"[^a-z0-9]+", Path(name).name.lower())} & {*table()["quantized_names"]}:
        raise InputError(
            f"Going by its name, {name} is already quantized, and maxdeck does not read such weights. Add "
            "load_parameters_path=MODEL to this command, with the original model. QLoRA quantizes it as it loads."
        )
    if (revision := draft.text("model_revision", "main")) != "main":
        name = f"{name}@{revision}"
    if draft.is_on("train_from_scratch") or draft.is_on("reinit_weights"):
        draft.map("model_name_or_path", "train_from_scratch", "reinit_weights", model_name=name)
        draft.map("model_revision", load_parameters_path="none")
    else:
        draft.map("model_name_or_path", "model_revision", load_parameters_path=name)
        draft.irrelevant("It is off.", "train_from_scratch", "reinit_weights")
    if draft.is_on("router_aux_loss_coef"):
        weight = draft.number("router_aux_loss_coef")
        draft.map("router_aux_loss_coef", load_balance_loss_weight=weight, load_balance_scope="batch")
    draft.irrelevant("It is off.", "router_aux_loss_coef")


def import_trained_weights(draft: Draft) -> None:
    """Sets LoRA or the mask of trained weights, and the quantization of the frozen ones."""
    switches = ("use_peft", "adapter", "finetuning_type")
    method = next((word(draft.values[name]) for name in switches if draft.is_on(name)), "full")
    if method not in ("true", "lora", "qlora", "full", "freeze"):
        raise InputError(f"The adapter type {method} is not built. Change it to lora, or train all the weights.")
    has_adapter = method not in ("full", "freeze")
    draft.map(*switches, **({"enable_lora": True} if has_adapter else {}))
    if has_adapter:
        _import_adapter(draft)
    elif method == "freeze":
        _import_trained_layers(draft)
    if "unfrozen_parameters" in draft.values:
        _import_unfrozen(draft)
    draft.irrelevant("The job has no adapter.", *_ADAPTER_KEYS, *table()["copied_for_lora"])
    draft.irrelevant("finetuning_type is not freeze.", *_FREEZE_KEYS)
    draft.irrelevant("maxdeck applies only the dropout that its own keys ask for.", "disable_dropout")
    _import_quantization(draft, has_adapter=has_adapter)


def import_towers(draft: Draft) -> None:
    """Sets which parts of a multimodal model are trained. It runs after the data sets, which may hold media."""
    if "processor_type" in draft.values:
        draft.map("processor_type", use_multimodal=True)
    if not draft.settings.get("use_multimodal"):
        draft.irrelevant("The job reads no media.", *_TOWER_KEYS)
        return
    is_axolotl = draft.tool == "axolotl"
    name = "freeze_mm_modules" if is_axolotl else "freeze_vision_tower"
    draft.values.setdefault(name, draft.settings.get("enable_lora", False) or not is_axolotl)
    draft.map(name, freeze_vision_encoder_params=draft.is_on(name))
    if draft.tool == "llama-factory":
        draft.values.setdefault("freeze_multi_modal_projector", True)
    if draft.is_on("freeze_multi_modal_projector") and not draft.settings.get("enable_lora"):
        draft.not_built("freeze_multi_modal_projector", "The projector is trained. See trainable_parameters_mask.")
    if draft.is_on("freeze_language_model"):
        draft.not_built("freeze_language_model", "The text model is trained. See trainable_parameters_mask.")
    draft.map("freeze_multi_modal_projector", "freeze_language_model")


def _import_adapter(draft: Draft) -> None:
    for name, key in table()["copied_for_lora"].items():
        if name in draft.values:
            draft.map(name, **{key: draft.values[name]})
    if draft.is_on("disable_dropout"):
        draft.map("disable_dropout", "lora_dropout", lora_dropout=0.0)
    elif draft.samples and draft.is_on("lora_dropout"):
        draft.not_built("lora_dropout", "A job that samples its completions trains without dropout.")
    else:
        draft.map("lora_dropout", lora_dropout=draft.number("lora_dropout"))
    _import_targets(draft)
    if "lora_modules_to_save" in draft.values:
        _import_mask(draft, "lora_modules_to_save", "These stay frozen")
    if path := draft.text("adapter_name_or_path"):
        if "," in path:
            draft.not_built("adapter_name_or_path", "No adapter is loaded, since there are several. Merge them first.")
        else:
            key = "load_parameters_path" if draft.is_on("create_new_adapter") else "lora_restore_path"
            draft.map("adapter_name_or_path", "create_new_adapter", **{key: path})


def _import_targets(draft: Draft) -> None:
    """Joins the targets into one pattern, since PEFT lets some of them match nothing, and maxdeck does not."""
    given = draft.values.get("lora_target_modules")
    names = draft.names("lora_target_modules")
    parameters = draft.names("lora_target_parameters")
    if tables := [name for name in names if name in table()["modules"]]:
        draft.not_built("lora_target_modules", f"{short_list(tables)} cannot have an adapter, and will stay frozen.")
    if draft.is_on("lora_target_linear") or {"all", "all-linear"} & {*names}:
        draft.map(*_TARGET_KEYS)  # Every projection is adapted by default.
        return
    if not names and not parameters:
        names = draft.values["lora_target_modules"] = _PEFT_DEFAULT_TARGETS
    if isinstance(given, str) and not re.fullmatch(r"[\w., ]+", given):
        patterns = [f"^(?:{_LANGUAGE_MODEL.sub('.*', given)})$"]
    else:
        patterns = [rf"(^|\.)({'|'.join(map(re.escape, names))})$"] if names else []
    for name in parameters:
        if found := re.search(r"experts\.(gate_up|down)_proj$", name):
            patterns.append(rf"\.experts\.({found[1].replace('_', '|')})$")
        else:
            draft.not_built("lora_target_parameters", f"{name} gets no adapter.")
    draft.map(*_TARGET_KEYS, **({"lora_module_path": ["|".join(patterns)]} if patterns else {}))


def _import_mask(draft: Draft, name: str, consequence: str) -> None:
    """Adds whole modules to the trained weights."""
    known = table()["modules"]
    modules = draft.names(name)
    patterns = [*draft.settings.get("trainable_parameters_mask", []), *(known[x] for x in modules if x in known)]
    draft.map(name, **({"trainable_parameters_mask": patterns} if patterns else {}))
    if unknown := [module for module in modules if module not in known]:
        draft.not_built(name, f"{consequence}: {short_list(unknown)}. Name them in trainable_parameters_mask.")


def _import_trained_layers(draft: Draft) -> None:
    """Trains the last layers, or for a negative number the first, as LLaMA-Factory's freeze tuning does."""
    draft.values.setdefault("freeze_trainable_layers", 2)
    count = int(draft.number("freeze_trainable_layers"))
    config = Path(draft.text("model_name_or_path"), "config.json")
    depth = read_json(config).get("num_hidden_layers") if config.is_file() else None
    if count > 0 and not isinstance(depth, int):
        draft.not_built(
            "freeze_trainable_layers",
            "ALL weights are trained, since the model's depth is unknown until it is downloaded. Name the last layers "
            r"in trainable_parameters_mask, such as ^layers\.(30|31)\. for the last two of 32.",
        )
        draft.irrelevant("No layers were chosen.", *_FREEZE_KEYS)
        return
    layers = range(max(depth - count, 0), depth) if depth and count > 0 else range(min(-count, 1000))
    draft.map("freeze_trainable_layers", trainable_parameters_mask=[rf"^layers\.({'|'.join(map(str, layers))})\."])
    if draft.text("freeze_trainable_modules", "all") != "all":
        draft.not_built("freeze_trainable_modules", "Every module of those layers is trained.")
    draft.map("freeze_trainable_modules")
    _import_mask(draft, "freeze_extra_modules", "These stay frozen")


def _import_unfrozen(draft: Draft) -> None:
    """Translates Axolotl's patterns for transformers' names, where they name whole layers, halves of one or tables."""
    patterns = []
    unknown = []
    for given in draft.names("unfrozen_parameters"):
        bare = given.strip("^$")
        inner = _LANGUAGE_MODEL.sub("", bare)
        module = re.sub(r"^model\\?\.|(\\?\.weight|\.?\*)$", "", inner)
        if inner != bare and inner in ("*", ".*"):
            patterns.append(r"^(embed|layer_inputs|layers|final_norm)\.")
        elif module in table()["modules"]:
            patterns.append(table()["modules"][module])
        elif found := _SOME_LAYERS.fullmatch(inner):
            half = {"mlp": r"(mlp|experts)\.", "self_attn": r"attention\."}.get(found[2], "")
            patterns.append(rf"^layers\.({found[1]})\.{half}")
        else:
            unknown.append(given)
    mask = [*draft.settings.get("trainable_parameters_mask", []), *patterns]
    draft.map("unfrozen_parameters", **({"trainable_parameters_mask": mask} if mask else {}))
    if unknown:
        outcome = "stay frozen" if mask else "are ignored, so nothing is frozen by this key"
        reason = f"These {outcome}: {short_list(unknown)}. Put maxdeck's names for them in trainable_parameters_mask."
        draft.not_built("unfrozen_parameters", reason)


def _import_quantization(draft: Draft, *, has_adapter: bool) -> None:
    keys = ("load_in_4bit", "load_in_8bit", "quantization_bit")
    bits = 4 if draft.is_on("load_in_4bit") else 8 if draft.is_on("load_in_8bit") else draft.number("quantization_bit")
    for name in filter(draft.is_on, keys):
        if not has_adapter or bits not in (4, 8):
            draft.not_built(name, "The weights are not quantized. That needs LoRA, and 4 or 8 bits.")
        elif bits == 8:
            draft.map(name, weight_quantization="int8")
        else:
            draft.map(name, "bnb_4bit_quant_type", weight_quantization="nf4")
            if draft.text("bnb_4bit_quant_type", "nf4") != "nf4":
                draft.not_built("bnb_4bit_quant_type", "The 4-bit type is nf4.")
    draft.irrelevant("It is off.", *keys)
    draft.irrelevant("The weights are not held in 4 bits.", "bnb_4bit_quant_type")
