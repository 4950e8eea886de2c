"""Sound files, as a speech model hears them."""

from pathlib import Path
from typing import Any

import torch

from workbench.core import files
from workbench.core.errors import InputError, one_line, require_extra


def is_audio(path: str | Path) -> bool:
    return str(path).lower().endswith((".wav", ".flac", ".ogg", ".mp3"))


def features(path: Path, extractor: Any) -> torch.Tensor:
    """Return the features of a sound, which is mixed down to one channel and resampled to the model's rate.

    A model without a feature extractor gets the samples as they were recorded.
    """
    require_extra("soundfile", "audio")
    import soundfile
    from scipy.signal import resample_poly

    try:
        sound, rate = soundfile.read(files.existing(path), dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise InputError(f"Cannot read {path} as sound: {one_line(str(error))}") from None
    seconds, longest = len(sound) / rate, getattr(extractor, "chunk_length", float("inf"))
    if not 0 < seconds <= longest:
        raise InputError(f"{path.name} lasts {seconds:.1f} s, and the model hears up to {longest:g} s at a time.")
    if extractor is None:
        return torch.from_numpy(sound.mean(1))
    heard = resample_poly(sound.mean(1), extractor.sampling_rate, rate)
    inputs = extractor(heard, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    return inputs["input_features" if "input_features" in inputs else "input_values"][0]
