"""Reading images as a viewer shows them, ahead of the model's need."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from mpi.errors import InputError, reading

ImageLike = str | Path | Image.Image | np.ndarray
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
MAX_PIXELS = 500_000_000
SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit would warn about a 9504 px photo
In = TypeVar("In")
Out = TypeVar("Out")


@contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    """The image with only its header read."""
    with reading(path, "an image"), Image.open(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise InputError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels")
        yield image


def image_size(path: Path) -> tuple[int, int]:
    """Width and height once upright."""
    with opened(path) as image:
        # PNG's own getexif would decode the whole image. Pillow turns a TIFF's size itself.
        turn = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return image.size[::-1] if turn in (5, 6, 7, 8) and image.format != "TIFF" else image.size


def read_image(source: ImageLike) -> Image.Image:
    """An upright 8-bit RGB copy."""
    if isinstance(source, str | Path):
        with opened(source) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return to_rgb(image)
    if isinstance(source, Image.Image):
        return to_rgb(ImageOps.exif_transpose(source))
    array = np.asarray(source)
    if array.dtype.kind == "f" and array.size and 0 <= array.min() <= array.max() <= 1:
        array = (255 * array).round().astype(np.uint8)
    if (
        array.dtype != np.uint8
        or array.ndim < 2
        or array.shape[2:] not in [(), (3,), (4,)]
        or not array.size
    ):
        raise InputError(
            "an image array is (H, W), (H, W, 3) or (H, W, 4), of uint8 or of floats from 0 to 1, "
            f"not {array.shape} of {array.dtype}"
        )
    return to_rgb(Image.fromarray(array))


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def find_images(paths: Sequence[Path]) -> list[Path]:
    """Files as given, and the images in folders and their subfolders."""
    found = []
    for path in paths:
        inside = [x for x in path.rglob("[!.]*") if x.suffix.lower() in SUFFIXES]
        if not inside and not path.is_file():
            raise InputError(f"no images at {path}")
        found += sorted(inside) or [path]
    return found


def normalise(tiles: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """(H, W, 3) bytes to the model's (B, 3, H, W)."""
    pixels = torch.from_numpy(np.stack(tiles)).to(device)
    mean, std = torch.tensor([MEAN, STD], device=device)
    return ((pixels - mean) / std).permute(0, 3, 1, 2)


def prefetch(work: Callable[[In], Out], items: Iterable[In], workers: int) -> Iterator[Out]:
    """map(), a few items ahead. Threads are enough, as Pillow decodes without Python's lock."""
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Out]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
