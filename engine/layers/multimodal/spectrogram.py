"""Computes Whisper's log-mel spectrogram, which most audio models take."""

from dataclasses import dataclass

import numpy as np

from maxdeck.engine.weight_maps.hf_config import HfConfig

_HIGHEST_HERTZ = 8000
_DECADES = 8  # The dynamic range that is kept below the loudest value, in powers of ten.
_STEP = np.log(6.4) / 27  # Slaney's mel scale is linear up to 15 mels (1 kHz), and logarithmic with this step above.


@dataclass(frozen=True)
class Spectrogram:
    """Holds the sampling rate, the FFT window and hop in samples, and the number of mel bins."""

    rate: int
    window: int
    hop: int
    bins: int

    @staticmethod
    def read(extractor: HfConfig, bins: int) -> "Spectrogram":
        """Reads a feature extractor's config, which must have the model's number of mel `bins`."""
        extractor.require("feature_size", bins)
        extractor.require("dither", 0)
        sizes = extractor.size("sampling_rate", 16000), extractor.size("n_fft", 400), extractor.size("hop_length", 160)
        return Spectrogram(*sizes, bins)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Returns the features [frames, bins], with one frame for each whole hop, centred on the hop's start."""
        if len(samples) < max(self.window, self.hop):
            raise ValueError(f"it lasts under {max(self.window, self.hop) / self.rate:g} seconds. Give a longer one")
        padded = np.pad(samples, self.window // 2, "reflect")
        taper = np.hanning(self.window + 1)[:-1]
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.window)[:: self.hop][: len(samples) // self.hop]
        filters = self._filters()
        minutes = np.array_split(frames, len(frames) // 6000 + 1)
        power = np.concatenate([np.abs(np.fft.rfft(part * taper)) ** 2 @ filters for part in minutes])
        decades = np.log10(np.maximum(power, 1e-10))
        return (np.maximum(decades, decades.max() - _DECADES) / 4 + 1).astype(np.float32)

    def _filters(self) -> np.ndarray:
        """Returns the mel filter bank [frequencies, bins], whose triangles have equal areas."""
        mels = np.linspace(0, 15 + np.log(_HIGHEST_HERTZ / 1000) / _STEP, self.bins + 2)
        corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * _STEP))
        hertz = np.fft.rfftfreq(self.window, 1 / self.rate)
        triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
        return np.stack([np.interp(hertz, x, [0, 2 / (x[2] - x[0]), 0]) for x in triangles], 1)
