"""Runs transformers as the reference. Only this file needs PyTorch. It never runs code from a model's repository."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maxdeck.engine.errors import InputError, first_line, short_list

try:
    import torch
except ImportError as error:
    raise InputError("Comparing with transformers needs PyTorch. Install it: pip install 'maxdeck[verify]'.") from error
import transformers

_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
BRANCHES = {"attention": r"(\w+_)?(attn|attention)", "mlp": r"mlp|ffn|feed_forward|\w*moe"}
Model = Any


class ModuleCall(NamedTuple):
    """Holds the hidden states that a module received and returned."""

    input: np.ndarray
    output: np.ndarray


@dataclass
class Trace:
    """Holds the activations of one forward pass. Modules are named as transformers names them."""

    logits: np.ndarray
    layer_names: list[str]
    calls: dict[str, ModuleCall] = field(default_factory=dict)  # For the layers, their children and every norm.
    norms: list[str] = field(default_factory=list)
    classes: dict[str, str] = field(default_factory=dict)

    def branch(self, layer: int, which: str) -> str | None:
        """Returns the name of a layer's "attention" or "mlp" module, or None if it has none."""
        pattern = rf"{re.escape(self.layer_names[layer])}\.({BRANCHES[which]})"
        return next((name for name in self.calls if re.fullmatch(pattern, name)), None)

    def stages(self, layer: int) -> dict[str, np.ndarray]:
        """Returns a layer's activations in the order computed, under the names that maxdeck's blocks `show`."""
        found: dict[str, np.ndarray] = {}
        for which in BRANCHES:
            if name := self.branch(layer, which):
                found |= {f"{which} input": self.calls[name].input, which: self.calls[name].output}
        return found | {"output": self.calls[self.layer_names[layer]].output}


@contextmanager
def _quietly() -> Iterator[None]:
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _auto_class(model_type: str, with_towers: bool = False) -> Any:
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} has no model of the type {model_type!r} to compare with, "
            "and code from a repository is never run. Upgrade transformers."
        )
    if model_type == "qwen2_audio":
        return transformers.AutoModelForSeq2SeqLM
    is_causal = transformers.CONFIG_MAPPING[model_type] in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (
        transformers.AutoModelForCausalLM if is_causal and not with_towers else transformers.AutoModelForImageTextToText
    )


def has_text_model(model_type: str) -> bool:
    """Returns whether transformers has a causal LM class for this model type."""
    return _auto_class(model_type) is transformers.AutoModelForCausalLM


def completed_config(config: Mapping[str, Any]) -> Any:
    """Returns transformers' config object, with its defaults filled in."""
    _auto_class(str(config.get("model_type")))
    try:
        with _quietly():
            return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config)))
    except Exception as error:  # Each config class raises its own kinds.
        raise InputError(f"transformers refuses this config: {' '.join(str(error).split())[:300]}") from error


def _meta_model(config: Mapping[str, Any], with_towers: bool = False) -> Model:
    with torch.device("meta"), _quietly():
        return _auto_class(config["model_type"], with_towers).from_config(completed_config(config))


def ignored_on_load(config: Mapping[str, Any], stored: Iterable[str]) -> list[str]:
    """Returns the stored tensors that transformers knowingly ignores on loading."""
    model = _meta_model(config)
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq"]
    computed = {name for name, _ in model.named_buffers()} - model.state_dict().keys()
    return [name for name in stored if name in computed or any(re.search(each, name) for each in patterns)]


def parameter_count(config: Mapping[str, Any], with_towers: bool = False) -> int:
    """Counts the trainable parameters without allocating them. Encoders count only `with_towers`."""
    model = _meta_model(config, with_towers)
    named = model.named_parameters() if with_towers else _text_parameters(model)
    return sum(parameter.numel() for _, parameter in named if parameter.requires_grad)


def parameter_names(config: Mapping[str, Any]) -> set[str]:
    """Returns the names of the text model's parameters, without allocating them."""
    return {name for name, _ in _text_parameters(_meta_model(config))}


def _text_parameters(model: Model) -> Iterator[tuple[str, Any]]:
    return ((name, x) for name, x in model.named_parameters() if not re.search("visual|vision|audio|multi_modal", name))


def randomised(config: Mapping[str, Any], seed: int = 0, with_towers: bool = False) -> Model:
    """Builds a model with every parameter and stored buffer random, since default scales and biases hide mistakes."""
    torch.manual_seed(seed)
    with _quietly():
        kind = _auto_class(config["model_type"], with_towers)
        model = kind.from_config(completed_config(config), dtype="float32", **_EAGER).eval()
    stored = model.state_dict()
    spread = min(0.2, 1.15 / model.get_input_embeddings().weight.shape[1] ** 0.5)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith(("weight", "scale"))
            parameter.normal_(float(is_scale), 0.2 if parameter.ndim == 1 else spread)
        for buffer in (buffer for name, buffer in model.named_buffers() if name in stored):
            if buffer.is_floating_point():
                buffer += 0.2 * torch.randn_like(buffer)
            elif buffer.ndim == 2 and not buffer.any():  # Each token id's experts.
                buffer.copy_(torch.rand(len(buffer), model.config.num_local_experts).argsort()[:, : buffer.shape[1]])
    return model


def save(model: Model, folder: Path, **options: Any) -> None:
    """Saves a model in Hugging Face format, without progress bars or warnings."""
    with _quietly():
        model.save_pretrained(folder, **options)


def load(folder: Path, config: Mapping[str, Any], dtype: str = "float32", with_towers: bool = False) -> Model:
    """Loads a model with eager attention, and raises if any of the text model's weights is missing."""
    options = {"config": completed_config(config), "dtype": dtype, "use_safetensors": True, "output_loading_info": True}
    try:
        with _quietly():
            model, report = _auto_class(config["model_type"], with_towers).from_pretrained(folder, **options, **_EAGER)
    except Exception as error:
        raise InputError(f"transformers could not load {folder}: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"] & dict(_text_parameters(model)).keys()):
        raise InputError(f"transformers finds no weights in {folder} for {short_list(missing, 3)}.")
    return model.eval()


def resize_by_pillow(image_processor: Any) -> None:
    """Makes an image processor without a PIL backend resize with Pillow. torchvision's pixels differ slightly."""
    from PIL import Image

    def resize(_: Any, images: Any, size: Any, resample: Any) -> Any:
        arrays = (Image.fromarray(x).resize((size.width, size.height), resample) for x in images.movedim(1, 3).numpy())
        return torch.tensor(np.stack([*map(np.asarray, arrays)])).movedim(3, 1)

    if image_processor.backend != "pil":
        kind = type(image_processor)
        image_processor.__class__ = type(kind.__name__, (kind,), {"resize": resize})


def _marked(processor: Any, kind: str) -> str:
    """Returns a medium's placeholder token with its start and end tokens, by which some models find it."""
    side = "vision" if kind == "image" else kind
    names = f"{side}_bos_token", f"{kind}_token", f"{side}_eos_token"
    return "".join(getattr(processor, name, "") for name in names)


def with_media(folder: Path, raw: Mapping[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
    """Runs the processor on a prompt with an image, a sound or both. Returns its ids and the other model inputs."""
    try:
        with _quietly():
            processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            media: dict[str, Any] = {}
            if "image" in raw:
                processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
                    folder, backend="pil", trust_remote_code=False
                )
                resize_by_pillow(processor.image_processor)
                media["images"] = [[raw["image"].pixels]]
            if "audio" in raw:
                media["audio"] = [raw["audio"].read(processor.feature_extractor.sampling_rate)]
            text = f"What is in {' and '.join(_marked(processor, kind) for kind in raw)}?"
            inputs = dict(processor(text=[text], **media, return_tensors="pt"))
    except Exception as error:  # Among them a missing torchvision, which some processors need.
        raise InputError(f"transformers could not run the processor of {folder}: {first_line(error)}") from error
    return inputs.pop("input_ids").numpy(), inputs


def in_float64(model: Model) -> Model:
    """Returns a float64 copy of a model."""
    return copy.deepcopy(model).double()


class _NeverFloat32(torch.overrides.TorchFunctionMode):
    """Turns transformers' float32 casts in norms, softmaxes and recurrences into float64, to expose their rounding."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        def widened(x: Any) -> Any:
            return torch.float64 if x is torch.float32 else x

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, arguments), **{name: widened(x) for name, x in (keywords or {}).items()})


def _forward(model: Model, ids: np.ndarray, media: Mapping[str, Any] | None = None) -> Any:
    """Returns the model's logits. `media` holds the processor's outputs other than the ids."""
    more = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in (media or {}).items()}
    with _quietly(), _NeverFloat32() if model.dtype == torch.float64 else nullcontext():
        return model(input_ids=torch.tensor(ids), **more, use_cache=False).logits


def _array(x: Any) -> np.ndarray:
    return x.detach().to(torch.float64 if x.dtype == torch.float64 else torch.float32).numpy().copy()


def weights(model: Model) -> dict[str, np.ndarray]:
    """Returns the model's state dict as NumPy arrays, without the vision encoder."""
    return {name: _array(x) for name, x in model.state_dict().items() if not re.search("visual|vision", name)}


def logits(model: Model, ids: np.ndarray, media: Mapping[str, Any] | None = None) -> np.ndarray:
    """Returns the logits as a NumPy array of [batch, length, vocabulary]."""
    with torch.no_grad():
        return _array(_forward(model, ids, media))


def save_gradients(model: Model, ids: np.ndarray, counts: np.ndarray, folder: Path) -> float:
    """Saves the gradients of the mean loss, with each target weighted by `counts`, and returns the loss.

    They are saved as if they were weights, so that a family's weight table maps them to maxdeck's names.
    """
    model = copy.deepcopy(model)
    logprobs = _forward(model, ids[:, :-1]).log_softmax(-1).gather(-1, torch.tensor(ids[:, 1:, None]))
    loss = -(logprobs[..., 0] * torch.tensor(counts)).sum() / counts.sum()
    loss.backward()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    save(model, folder)
    return loss.item()


def multiplied_weights(model: Model) -> float:
    """Returns how many weights each token is multiplied by, counting only the experts that it is routed to."""
    config = model.config.get_text_config()
    total = model.get_output_embeddings().weight.numel()
    keys = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk")
    chosen = next((getattr(config, key) for key in keys if getattr(config, key, 0)), 0)
    looked_up = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for name, parameter in _text_parameters(model):
        is_added = re.search("bias$|_ape$|norm", name) or parameter is model.get_output_embeddings().weight
        if parameter.ndim > 1 and not is_added and id(parameter) not in looked_up:
            total += parameter.numel() * (chosen / len(parameter) if "experts." in name and parameter.ndim == 3 else 1)
    return total


def trace(model: Model, ids: np.ndarray) -> Trace:
    """Runs one forward pass, and records the inputs and outputs of the layers, their children and all norms."""
    modules = dict(model.named_modules())
    count = model.config.get_text_config().num_hidden_layers
    lists = [name for name, x in modules.items() if isinstance(x, torch.nn.ModuleList) and len(x) == count]
    stack = next((name for name in lists if not re.search("visual|vision|audio", name)), None)
    if not stack:
        raise InputError(f"transformers' {type(model).__name__} has no list of {count} layers to compare one by one.")
    found = Trace(np.empty(0), [f"{stack}.{n}" for n in range(count)])

    def record(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        given = keywords.get("hidden_states", arguments[0] if arguments else None)
        first = output[0] if isinstance(output, tuple) else output
        if torch.is_tensor(given) and torch.is_tensor(first):
            found.calls[name] = ModuleCall(_array(given), _array(first))

    with ExitStack() as hooks:
        for name, module in modules.items():
            is_norm = "norm" in type(module).__name__.lower()
            if is_norm:
                found.norms.append(name)
            found.classes[name] = f"{type(module).__module__}.{type(module).__name__}"
            if is_norm or re.fullmatch(rf"{re.escape(stack)}\.\d+(\.\w+)?", name):
                hook = module.register_forward_hook(lambda _, *call, name=name: record(name, *call), with_kwargs=True)
                hooks.callback(hook.remove)
        found.logits = logits(model, ids)
    return found
