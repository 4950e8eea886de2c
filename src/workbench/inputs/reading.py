"""Inputs from files, pictures and text."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from workbench.core import files, memory, trees
from workbench.core.errors import InputError, WorkbenchError, one_line
from workbench.core.signature import Inputs
from workbench.loaders import load
from workbench.loaders.tasks import transformers_config

FILE_KINDS = (
    "Use .npy, .npz, .safetensors, .pt, .txt or pictures for one call. A dataset is a table (.csv, .tsv, .jsonl, "
    ".parquet or .xlsx), CoNLL (.conll, .iob or .bio), SQuAD or COCO .json, .txt, or a folder of pictures or sounds."
)


def from_file(path: files.PathLike, model: Any = None) -> Any:
    """Read .npy, .npz, .safetensors, .pt (tensors only), a picture, a folder of pictures, or .txt (a text a line)."""
    path = files.existing(path)
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            found = [x for x in sorted(path.iterdir()) if is_picture(x) and not x.name.startswith(".")]
            if not found:
                raise InputError(f"There are no pictures in {path}.")
            return pictures(found, model)
        if is_picture(path):
            return pictures([path], model)
        if suffix == ".txt":
            return text(lines_of(path), model)
        if suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        if suffix in (".pt", ".pth"):
            return torch.load(path, map_location="cpu", weights_only=True)
        if suffix == ".npy":
            return _read_array(np.load(path, mmap_mode="r"), path)
        if suffix == ".npz":
            with np.load(path) as archive:
                memory.require(sum(member.file_size for member in archive.zip.infolist()), path.name)
                return _positional_if_unnamed({name: _read_array(archive[name], path) for name in archive.files})
    except WorkbenchError:
        raise
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged or holds more than tensors, which could run code: save only the tensors again."
        ) from None
    except Exception as error:
        if suffix == ".txt" or path.is_dir() or is_picture(path):
            raise InputError(f"Cannot read inputs from {path}: {one_line(error)}") from error
        # NumPy's own message advises allow_pickle, which would let the file run code.
        advice = "it is damaged or holds more than arrays of numbers, so save it again"
        raise InputError(f"Cannot read inputs from {path}: {advice}.") from None
    raise InputError(f"Cannot read inputs from {path.name}. {FILE_KINDS}")


def text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def lines_of(path: Path) -> list[str]:
    return [line.strip() for line in text_of(path).splitlines() if line.strip()]


def _read_array(array: np.ndarray, path: Path) -> Any:
    memory.require(array.nbytes, path.name)
    # float64 stays an array: only the model can say whether it should become float32.
    return np.array(array) if array.dtype == np.float64 else trees.as_tensor(array)


def _positional_if_unnamed(named: dict[str, Any]) -> Any:
    """`np.savez(file, a, b)` calls its arrays arr_0 and arr_1: those are positional."""
    positional = [f"arr_{index}" for index in range(len(named))]
    return tuple(named[name] for name in positional) if set(named) == set(positional) else named


def is_picture(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in (*files.PICTURE_FORMATS, "MPO")


def pictures(sources: Iterable[Any], model: Any = None) -> torch.Tensor:
    """Make a batch from picture files, PIL pictures or arrays, through the model's own preprocessing.

    For a model that has none, pixels are scaled to 0..1 and resized to the shape that it declares.
    """
    model = None if model is None else load(model)
    batch = [pixels(source, model) for source in sources]
    if len({item.shape for item in batch}) != 1:
        raise InputError(
            "The pictures differ in size, or there are none, and the model does not say what size it needs."
        )
    return torch.stack(batch)


def pixels(source: Any, model: Any, *, crop: bool = True) -> torch.Tensor:
    """Prepare one item of a batch. A picture of other proportions than the model's is cropped, or else stretched."""
    picture = upright_rgb(source)
    return model.preprocess(picture) if model and model.preprocess else _plain_pixels(picture, model, crop)


def picture_sizes(inputs: Any) -> list[tuple[int, int]]:
    """Return the height and width of each picture in a call's inputs, without padding."""
    tensors = trees.tensors(inputs)
    if (mask := tensors.get("pixel_mask")) is not None:
        return [(int(x.any(1).sum()), int(x.any(0).sum())) for x in mask]
    batch = next((x for x in tensors.values() if x.ndim == 4), [x for x in tensors.values() if x.ndim == 3])
    return [(x.shape[0], x.shape[1]) if _has_channels_last(x.shape) else (x.shape[1], x.shape[2]) for x in batch]


def _has_channels_last(shape: Sequence[Any]) -> bool:
    return shape[-1] in (1, 3) and shape[-3] not in (1, 3)


def upright_rgb(source: Any) -> Image.Image:
    if isinstance(source, np.ndarray):
        picture = Image.fromarray(_eight_bits(source, "An array"))
    elif isinstance(source, Image.Image):
        picture = ImageOps.exif_transpose(source)
    else:
        try:
            with Image.open(files.existing(source)) as opened:
                picture = ImageOps.exif_transpose(opened)
        except (OSError, Image.DecompressionBombError) as error:
            raise InputError(f"Cannot read the picture {source}: {error}") from None
    if picture.mode.startswith(("I", "F")):  # `convert` would clip these rather than scale them
        picture = Image.fromarray(_eight_bits(np.asarray(picture), f"The picture {source}"))
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")


def _eight_bits(pixels: np.ndarray, name: str) -> np.ndarray:
    """Floats and 32-bit integers have no fixed white, so it is the end of the first usual range that holds them."""
    if pixels.dtype.itemsize == 1 and pixels.dtype.kind != "i":
        return pixels
    floats, low, high = pixels.dtype.kind == "f", pixels.min(), pixels.max()
    whites = [65535] if pixels.dtype.name == "uint16" else [1, 255] if floats else [255, 65535]
    # Resampling overshoots 1 a little; against a white of 255, such a picture would be black.
    white = next((x for x in whites if high <= x * (1.05 if floats else 1)), None)
    undershoot = 0.05 if floats else 0
    if white is None or not low >= -undershoot * white or (floats and white == 255 and high < 16):
        raise InputError(
            f"{name} has {8 * pixels.itemsize}-bit {'float' if floats else 'integer'} values from {low:g} to {high:g}, "
            "so it is not clear which is white. Scale it to 0..1 or save it with 8 bits, or pass it as a tensor."
        )
    return (pixels.astype(np.float64) * 255 / white).round().clip(0, 255).astype(np.uint8)


def _plain_pixels(picture: Image.Image, model: Any, crop: bool) -> torch.Tensor:
    specs = list(model.signature.specs.values()) if model and model.signature else []
    shape = specs[0].shape if specs and specs[0].shape and len(specs[0].shape) == 4 else ("?", 3, "?", "?")
    channels, height, width = (shape[3], *shape[1:3]) if _has_channels_last(shape) else shape[1:]
    if isinstance(height, int) and isinstance(width, int):
        picture = ImageOps.fit(picture, (width, height)) if crop else picture.resize((width, height))
    values = torch.from_numpy(np.atleast_3d(np.array(picture.convert("L" if channels == 1 else "RGB"))))
    values = values if specs and specs[0].dtype == torch.uint8 else values / 255
    return values if _has_channels_last(shape) else values.permute(2, 0, 1)


def text(sentences: str | Sequence[Any], model: Any) -> Inputs:
    """Make a padded batch of token ids and masks with the model's tokenizer. An entry may be a pair of texts."""
    model = None if model is None else load(model)
    if model is None or model.tokenizer is None:
        raise InputError("Text needs a model with a tokenizer: load it from hf://owner/name, or set model.tokenizer.")
    sentences = [sentences] if isinstance(sentences, str) else list(sentences)
    if not sentences:
        raise InputError("There is no text to tokenize.")
    texts = [model.prompt + x if isinstance(x, str) else tuple(x) for x in sentences]
    fixed = fixed_length(model)
    return padded(model.tokenizer(texts, truncation=True, **{"max_length": fixed} if fixed else {}), model)


def fixed_length(model: Any) -> int | None:
    """Return the number of tokens, for a model file that takes only one."""
    shapes = [spec.shape for spec in model.signature.specs.values() if spec.shape] if model.signature else []
    return next((shape[1] for shape in shapes if len(shape) == 2 and isinstance(shape[1], int)), None)


def padded(rows: Any, model: Any) -> Inputs:
    """Make the model's inputs from what its tokenizer gave for some texts."""
    fixed = fixed_length(model)
    with _with_padding_token(model):
        filled = model.tokenizer.pad(rows, padding="max_length" if fixed else "longest", max_length=fixed)
    batch = {name: torch.tensor(values, dtype=torch.int64) for name, values in filled.items()}
    ids = batch["input_ids"]
    if "decoder_input_ids" in model.hints:
        batch["decoder_input_ids"] = ids
    if not model.signature:
        return {name: value for name, value in batch.items() if name in model.names}
    usual = {"token_type_ids": torch.zeros_like(ids), "position_ids": torch.arange(ids.shape[1]).expand_as(ids)} | batch
    return {name: usual[name].to(spec.dtype) for name, spec in model.signature.specs.items() if name in usual}


@contextmanager
def _with_padding_token(model: Any) -> Iterator[None]:
    """Lend a padding token to a tokenizer that has none, like GPT-2's: the model's own, or else the end token."""
    tokenizer = model.tokenizer
    if tokenizer.pad_token_id is not None:
        yield
        return
    choices = getattr(transformers_config(model), "pad_token_id", None), tokenizer.eos_token_id, 0
    tokenizer.pad_token_id = next(x for x in choices if x is not None and 0 <= x < len(tokenizer))
    try:
        yield
    finally:
        tokenizer.pad_token = None
