"""What image processors share. Pixels stay bytes until they are on the device, which keeps batches small."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.weight_maps.hf_config import HfConfig

# Pillow's numbers, which the processors' files hold.
BILINEAR = 2
BICUBIC = 3


@dataclass(frozen=True)
class Pixels:
    resample: int
    gains: tuple[float, ...]  # For red, green and blue: the model reads byte x gain + shift.
    shifts: tuple[float, ...]

    @staticmethod
    def read(processor: HfConfig, resample: int, mean: Any = 0.5, std: Any = 0.5) -> "Pixels":
        """The arguments are the defaults of the family's processor."""
        processor.require("do_resize", True)
        scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
        given = (processor.get(name, None) or usual for name, usual in (("image_mean", mean), ("image_std", std)))
        try:
            mean, std = (np.full(3, x, float) for x in (given if processor.get("do_normalize", True) else (0, 1)))
        except (TypeError, ValueError):
            std = np.zeros(3)
        if not (std > 0).all() or not 0 <= (resample := processor.get("resample", resample)) <= 5:
            raise InputError("The model's image processor has an unusable image_mean, image_std or resample. Mend it.")
        return Pixels(resample, tuple((scale / std).tolist()), tuple((-mean / std).tolist()))

    def resized(self, pixels: np.ndarray, height: int, width: int) -> np.ndarray:
        from PIL import Image

        return np.asarray(Image.fromarray(pixels).resize((width, height), self.resample))

    def arrays(self, units: np.ndarray) -> dict[str, np.ndarray]:
        """Of bytes [units, ..., 3]."""
        return {"pixels": units, "levels": np.tile(np.array([self.gains, self.shifts], np.float32), (len(units), 1, 1))}


def blank_pixels(*shape: int) -> dict[str, np.ndarray]:
    return {"pixels": np.zeros((*shape, 3), np.uint8), "levels": np.zeros((2, 3), np.float32)}


def normalized(inputs: dict[str, Array], dtype: str) -> Array:
    pixels = inputs["pixels"]
    levels = inputs["levels"]
    gains, shifts = (levels[:, :, n].reshape(*pixels.shape[:2], *[1] * (pixels.ndim - 3), 3) for n in range(2))
    return (pixels * gains + shifts).astype(dtype)
