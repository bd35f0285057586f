"""Reading images as a viewer shows them, ahead of the model's need."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from tqdm import tqdm

from mpi.errors import InputError, reading
from mpi.system.devices import gather, say

ImageLike = str | Path | Image.Image | np.ndarray
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
MAX_PIXELS = 500_000_000
IN_FLIGHT = 100_000_000  # decoded pixels, of 4 bytes each
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
CONVERT = "convert them to JPEG or PNG"
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses twice this, from the header alone
In = TypeVar("In")
Out = TypeVar("Out")


@contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    """The image with only its header read."""
    # Given the path itself, Pillow would map the file, and scramble a turned grey TIFF.
    with reading(path, "an image"), open(path, "rb") as file:
        try:
            yield Image.open(file)
        except UnidentifiedImageError:
            raise ValueError("it is damaged, or of a format that Pillow does not know") from None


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
    if array.ndim < 2 or array.shape[2:] not in [(), (3,), (4,)] or not array.size:
        raise InputError(f"an image array is (H, W), (H, W, 3) or (H, W, 4), not {array.shape}")
    return to_rgb(Image.fromarray(to_bytes(array)))


def to_bytes(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind in "bf" and 0 <= array.min() <= array.max() <= 1:
        return (255 * array).round().astype(np.uint8)
    if array.ndim > 2 and array.dtype.kind != "u":
        kinds = "uint8, uint16 or floats from 0 to 1"
        raise InputError(f"a colour image array is {kinds}, not {array.dtype} to {array.max()}")
    if array.dtype.kind in "iu" and not (array % 257).any():  # 8 bits that were saved as 16
        return (array >> 8).astype(np.uint8)
    # A thermal camera uses a sliver of its range. Stretch that, ignoring a few dead pixels.
    low, high = np.nanpercentile(array, [0.01, 99.99], method="nearest").tolist()
    stretched = (array.astype(np.float32) - low) / (high - low or 1)
    return (255 * np.nan_to_num(stretched).clip(0, 1)).round().astype(np.uint8)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # more than 8 bits: convert() would clip these, not scale them
        image = Image.fromarray(to_bytes(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


class Damaged(set[Path]):
    """The images that could not be decoded. Each is named, and the work goes on without it."""

    def read(self, path: Path) -> Image.Image | None:
        try:
            return None if path in self else read_image(path)
        except InputError as error:
            self.add(path)
            tqdm.write(f"left out: {error}")
            return None

    def report(self, paths: Iterable[Path]) -> None:
        """Say how many of these any process has found damaged."""
        wanted = set(paths)
        count = len(wanted & set().union(*gather(self)))
        if count == len(wanted):
            raise InputError(f"none of the {count} images can be decoded: {CONVERT}")
        if count:
            say(f"{count} of {len(wanted)} images could not be decoded and are left out: {CONVERT}")


def find_images(paths: Sequence[Path]) -> list[Path]:
    """Files as given, and the images in folders and their subfolders."""
    found = []
    for path in paths:
        inside = sorted(x for x in path.rglob("[!.]*") if x.is_file())
        images = [x for x in inside if x.suffix.lower() in SUFFIXES]
        if others := Counter(x.suffix.lower() for x in inside if x.suffix.lower() not in SUFFIXES):
            kinds = ", ".join(f"{n} {suffix or 'unnamed'}" for suffix, n in others.most_common(9))
            say(f"{path}: other files are left out ({kinds}). If they are photos, {CONVERT}")
        if not images and not path.is_file():
            raise InputError(f"no images at {path}")
        found += images or [path]
    return found


def normalise(tiles: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """(H, W, 3) bytes to the model's (B, 3, H, W)."""
    pixels = torch.from_numpy(np.stack(tiles)).to(device)
    mean, std = torch.tensor([MEAN, STD], device=device)
    return ((pixels - mean) / std).permute(0, 3, 1, 2)


def affordable(workers: int, sizes: Iterable[tuple[int, int]]) -> int:
    """Each worker holds a decoded image, so large images get fewer."""
    return max(1, min(workers, IN_FLIGHT // max((w * h for w, h in sizes), default=1)))


def prefetch(work: Callable[[In], Out], items: Iterable[In], workers: int) -> Iterator[Out]:
    """map(), a few items ahead. Threads are enough, as Pillow decodes without Python's lock."""
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Out]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
