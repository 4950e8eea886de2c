"""SmoothQuant (Xiao et al., 2022): shrink an activation's large channels, and enlarge the weights that read them.

The product stays the same in floats. In int8, the other channels no longer round to a few levels.
"""

import numpy as np

_STRENGTH = 0.7  # how much of an outlier moves into the weights. At the paper's 0.5, MiniLM loses more than without


def divisors(activation_peaks: np.ndarray, weight_peaks: np.ndarray) -> np.ndarray:
    """Return what each input channel is divided by, and its weights are multiplied by.

    The arguments are each channel's largest magnitude. A channel that is quiet in the calibration counts as a usual
    one, since enlarging it would make it an outlier on data that wakes it.
    """
    if not activation_peaks.any() or not weight_peaks.any() or not np.isfinite(weight_peaks).all():
        return np.ones(len(activation_peaks), np.float32)
    activations = np.maximum(activation_peaks / np.median(activation_peaks[activation_peaks > 0]), 1)
    weights = np.maximum(weight_peaks / np.median(weight_peaks[weight_peaks > 0]), 0.01)
    return (activations**_STRENGTH / weights ** (1 - _STRENGTH)).astype(np.float32)


class Peaks(dict[str, np.ndarray]):
    """For each activation, the largest finite magnitude that has been seen at each place of its last axis."""

    def add(self, name: str, values: np.ndarray) -> None:
        rows = np.abs(values.reshape(-1, values.shape[-1]))
        self[name] = np.maximum(self.get(name, 0), rows.max(0, initial=0, where=np.isfinite(rows)))
