"""Defines Whisper's encoder (arXiv:2212.04356), and Qwen2-Audio, which uses it as its audio tower.

Whisper pads each sound to 30 seconds. Qwen2-Audio masks that padding in attention, so here it is never computed.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import ACTIVATIONS
from maxdeck.engine.layers.multimodal.encoder import HF_QKV, EncoderShape, hf_linear, hf_norm, plain_layer
from maxdeck.engine.layers.multimodal.spectrogram import Spectrogram
from maxdeck.engine.layers.multimodal.towers import SEGMENTS, MediaItem, Sound
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.models import qwen2
from maxdeck.engine.models.common.family import MediaFamily
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, Row, Table, Under

gelu = ACTIVATIONS["gelu"]


def sinusoids(positions: int, width: int) -> np.ndarray:
    """Returns Whisper's sinusoidal position embeddings, [positions, width]."""
    angles = np.arange(positions)[:, None] * 10_000 ** -np.linspace(0, 1, width // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], 1).astype(np.float32)


def _sinusoid_table(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.asarray(sinusoids(*shape))


def read_layers(audio: HfConfig, key_bias: bool) -> EncoderShape:
    """Reads the transformer layers of a Whisper-style encoder."""
    norm = NormShape(audio.size("d_model", 1280), 1e-5, centered=True)
    mlp = audio.size("encoder_ffn_dim", 5120), audio.get("activation_function", "gelu")
    layer = plain_layer(norm, audio.size("encoder_attention_heads", 20), *mlp)
    layer = replace(layer, attention=replace(layer.attention, key_bias=key_bias))
    return EncoderShape(layer, audio.size("encoder_layers", 32))


@dataclass(frozen=True)
class WhisperShape:
    """Describes Whisper's encoder. Its unit is two positions, with the seven frames that their convolutions read."""

    encoder: EncoderShape
    spectrogram: Spectrogram
    positions: int

    @staticmethod
    def read(audio: HfConfig, extractor: HfConfig) -> "WhisperShape":
        """Reads the encoder's config and its feature extractor's."""
        spectrogram = Spectrogram.read(extractor, audio.size("num_mel_bins", 128))
        return WhisperShape(read_layers(audio, key_bias=False), spectrogram, audio.size("max_source_positions", 1500))

    def units(self, samples: np.ndarray, *, with_padding: bool) -> dict[str, np.ndarray]:
        """Converts samples to units: their spectrogram frames, and their positions, which are -1 for padding."""
        hop = self.spectrogram.hop
        max_samples = 2 * self.positions * self.spectrogram.hop
        if len(samples) > max_samples:
            raise ValueError(
                f"this model hears up to {max_samples / self.spectrogram.rate:g} seconds at a time. Cut it"
            )
        frames = np.pad(self.spectrogram(np.pad(samples, (0, max_samples - len(samples)))), ((2, 3), (0, 0)))
        count = self.positions if with_padding else -(-len(samples) // (2 * hop))
        places = np.arange(count + count % 2, dtype=np.int32).reshape(-1, 2)
        return {"frames": frames[2 * places[:, :1] + np.arange(7)], "places": np.where(places < count, places, -1)}


class Whisper(nnx.Module):
    """Encodes spectrogram frames with two convolutions and a transformer."""

    def __init__(self, shape: WhisperShape, build: Build) -> None:
        self.shape = shape
        self.dtype = build.dtype
        norm = shape.encoder.layer.norm
        self.first = Linear({"tap": 3, "bin": shape.spectrogram.bins}, {"embed": norm.size}, build, bias=True)
        self.second = Linear({"tap": 3, "channel": norm.size}, {"embed": norm.size}, build, bias=True)
        self.positions = build.buffer(_sinusoid_table, positions=shape.positions, embed=norm.size)
        self.layers = shape.encoder.make(build)
        self.final_norm = Norm(norm, build)

    def encoded(self, inputs: dict[str, Array]) -> Array:
        """Returns the hidden states [rows, 2 * units, embed], before the final norm."""

        def convolved(linear: Linear, x: Array, stride: int) -> Array:
            taps = x[:, :, np.arange(0, x.shape[2] - 2, stride)[:, None] + np.arange(3)]
            return gelu(linear(taps.reshape(len(x), -1, *taps.shape[3:]))).reshape(*taps.shape[:3], -1)

        places = inputs["places"]
        x = convolved(self.first, inputs["frames"].astype(self.dtype), 1)
        is_before_start = (places[:, :, :1] == 0) & (np.arange(5) == 0)
        x = convolved(self.second, x * ~is_before_start[..., None], 2)
        x += self.positions[...][places].astype(self.dtype)
        segments = (inputs[SEGMENTS][..., None] * (places >= 0)).reshape(len(x), -1)
        return self.shape.encoder.run(self.layers, x.reshape(*segments.shape, -1), segments)[0]


@dataclass(frozen=True)
class Qwen2AudioShape:
    """Describes Qwen2-Audio's tower, in which the mean of a unit's two positions becomes one token."""

    whisper: WhisperShape
    out_width: int
    token: int
    kinds: ClassVar = ("audio",)
    unit_tokens: ClassVar = 1
    unit_positions: ClassVar = 2

    def blank(self) -> dict[str, np.ndarray]:
        """Returns the inputs of one silent unit."""
        return {"frames": np.zeros((7, self.whisper.spectrogram.bins), np.float32), "places": np.zeros(2, np.int32)}

    def prepare(self, raw: Sound, most_tokens: int | None) -> MediaItem:
        """Converts a sound to units, without Whisper's padding."""
        arrays = self.whisper.units(raw.read(self.whisper.spectrogram.rate), with_padding=False)
        count = int((arrays["places"][:, 1] > 0).sum())
        if not count:
            raise ValueError("it is too short for a single token. Give a longer one")
        return MediaItem(arrays, ["<|audio_bos|>", *[self.token] * count, "<|audio_eos|>"], self.token)

    def make(self, build: Build) -> "Qwen2AudioTower":
        """Creates the tower, without values."""
        return Qwen2AudioTower(self, build)


class Qwen2AudioTower(Whisper):
    """Average-pools pairs of Whisper's outputs, and projects them to the text model's width."""

    def __init__(self, shape: Qwen2AudioShape, build: Build) -> None:
        super().__init__(shape.whisper, build)
        self.projector = Linear({"pooled": self.final_norm.shape.size}, {"embed": shape.out_width}, build, bias=True)

    def __call__(self, inputs: dict[str, Array]) -> Array:
        x = self.encoded(inputs)
        return self.projector(self.final_norm((x[:, ::2] + x[:, 1::2]) / 2))[None]


def read(hf: HfConfig, text: DecoderShape) -> DecoderShape:
    """Adds the audio tower to the text model's shape."""
    whisper = WhisperShape.read(hf.part("audio_config"), hf.part("processor").part("feature_extractor"))
    return replace(
        text, towers=(("audio", Qwen2AudioShape(whisper, text.norm.size, hf.get("audio_token_index", 151646))),)
    )


HF_LAYERS = Under(
    "layers.{n}",
    "layers.{n}",
    HF_QKV,
    hf_linear("attention.out", "self_attn.out_proj", FROM_HEADS),
    hf_linear("mlp.{up,down}", "fc{1,2}"),
    hf_norm("{attention,mlp}_norm", "{self_attn,final}_layer_norm"),
)
HF_ENCODER = (
    hf_linear("{first,second}", "conv{1,2}", "embed inputs tap -> tap inputs embed"),
    Row("positions", "embed_positions.weight"),
    HF_LAYERS,
    hf_norm("final_norm", "layer_norm"),
)
HF_WEIGHTS = Table(
    Under("towers.audio", "model.audio_tower", *HF_ENCODER),
    hf_linear("towers.audio.projector", "model.multi_modal_projector.linear"),
)
FAMILY = MediaFamily("qwen2_audio", qwen2.FAMILY, read, HF_WEIGHTS, ((r"^(audio_tower|multi_modal)", r"model.\1"),))
