"""Defines a text-to-video pipeline: the diffusion transformer, which jobs train, and its two frozen encoders."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from flax import nnx

from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.pipelines import SCHEDULER, TEXT_ENCODER, VAE, WAN
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import array_specs
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.models.video import umt5, wan, wan_vae
from maxdeck.engine.notices import notice
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Table, Under


class Encoders(nnx.Module):
    """Holds the frozen VAE and text encoder. Each attribute is named after its folder in a diffusers pipeline."""

    def __init__(self, vae: wan_vae.VaeShape, text: umt5.Umt5Shape, build: Build) -> None:
        plain = Build(build.layout, scan_layers=True)
        self.vae = wan_vae.Vae(vae, plain)  # In float32, as it was published.
        self.text_encoder = umt5.Umt5(text, replace(plain, dtype=build.dtype, weight_dtype=build.dtype))

    def tables(self) -> dict[str, Table]:
        """Returns each encoder's weight table, by its folder's name."""
        own = {VAE: wan_vae.weights(self.vae.shape), TEXT_ENCODER: umt5.WEIGHTS}
        return {part: Table(Under(part, "", *table.rows)) for part, table in own.items()}


@dataclass(frozen=True, kw_only=True)
class Pipeline(ModelSpec):
    """Holds the architectures of a video transformer and of its encoders."""

    shape: wan.WanShape
    vae: wan_vae.VaeShape
    text_encoder: umt5.Umt5Shape

    def build(self, build: Build) -> Decoder:
        """Creates the transformer, which has the parts of `Decoder` that training, checkpoints and the planner use."""
        return cast(Decoder, wan.Wan(self.shape, build))

    def manifest(self, build: Build) -> Manifest:
        """Returns the transformer's manifest, with the number of the encoders' parameters."""
        frozen = sum(spec.struct.size for spec in array_specs(self.encoders(build)).values())
        return replace(super().manifest(build), encoder_parameters=frozen)

    def attention_sizes(self) -> set[tuple[int, int, int | None]]:
        """Returns the transformer's one head size, with no window."""
        dim = self.config["attention_head_dim"]
        return {(dim, dim, None)}

    def encoders(self, build: Build) -> Encoders:
        """Creates the encoders, without values."""
        return Encoders(self.vae, self.text_encoder, build)


def read_pipeline(architecture: Mapping[str, Any]) -> Pipeline:
    """Reads a pipeline's configs, and checks that its transformer fits its encoders."""
    hf = HfConfig(architecture)
    shape = wan.read(hf)
    vae = wan_vae.VaeShape.read(HfConfig(hf.get(VAE, {})))
    text = umt5.Umt5Shape.read(HfConfig(hf.get(TEXT_ENCODER, {})))
    hf.ignore(SCHEDULER)
    if unread := hf.unread():
        notice(f"The {WAN} family has no use for these keys of the model's config: {short_list(unread)}.")
    if (shape.channels, shape.caption_width) != (len(vae.mean), text.norm.size):
        raise InputError(
            f"The transformer takes {shape.channels} channels and captions {shape.caption_width} wide, and its "
            f"encoders give {len(vae.mean)} and {text.norm.size}. Use those that it was made for."
        )
    family = Family(WAN, wan.read, wan.WanBlock, {"hf": wan.WEIGHTS})
    return Pipeline(family, shape=shape, config=hf.values, vae=vae, text_encoder=text)
