"""Holds what the image processors share. Pixels stay uint8 until they are on the device, which keeps batches small."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.weight_maps.hf_config import HfConfig

# These are Pillow's resampling codes, which processor configs store.
BILINEAR = 2
BICUBIC = 3


@dataclass(frozen=True)
class PixelProcessor:
    """Holds an image processor's resampling method and normalization."""

    resample: int
    gains: tuple[float, ...]  # For red, green and blue: the model reads byte x gain + shift.
    shifts: tuple[float, ...]

    @staticmethod
    def read(processor: HfConfig, resample: int, mean: Any = 0.5, std: Any = 0.5) -> "PixelProcessor":
        """Reads a processor's config. The other arguments are the defaults of the family's processor."""
        processor.require("do_resize", True)
        scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
        given = (processor.get(name, None) or usual for name, usual in (("image_mean", mean), ("image_std", std)))
        try:
            mean, std = (np.full(3, x, float) for x in (given if processor.get("do_normalize", True) else (0, 1)))
        except (TypeError, ValueError):
            std = np.zeros(3)
        usable = (std > 0).all() and 0 <= processor.get("resample", resample) <= 5
        if not usable:
            raise InputError(
                "The model's image processor has an invalid image_mean, image_std or resample. Fix it in its config."
            )
        resample = processor.get("resample", resample)
        return PixelProcessor(resample, tuple((scale / std).tolist()), tuple((-mean / std).tolist()))

    def resized(self, pixels: np.ndarray, height: int, width: int) -> np.ndarray:
        """Resizes uint8 pixels [height, width, 3] with Pillow."""
        from PIL import Image

        return np.asarray(Image.fromarray(pixels).resize((width, height), self.resample))

    def arrays(self, units: np.ndarray) -> dict[str, np.ndarray]:
        """Returns a tower's inputs for uint8 `units` [units, ..., 3]: the pixels, and each unit's normalization."""
        return {"pixels": units, "levels": np.tile(np.array([self.gains, self.shifts], np.float32), (len(units), 1, 1))}


def blank_pixels(*shape: int) -> dict[str, np.ndarray]:
    """Returns the inputs of one blank unit of this shape."""
    return {"pixels": np.zeros((*shape, 3), np.uint8), "levels": np.zeros((2, 3), np.float32)}


def normalized(inputs: dict[str, Array], dtype: str) -> Array:
    """Converts a tower's uint8 pixels [rows, units, ..., 3] to normalized values in `dtype`."""
    pixels = inputs["pixels"]
    levels = inputs["levels"]
    gains, shifts = (levels[:, :, n].reshape(*pixels.shape[:2], *[1] * (pixels.ndim - 3), 3) for n in range(2))
    return (pixels * gains + shifts).astype(dtype)
