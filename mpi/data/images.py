"""Reading images as a viewer shows them, ahead of the model's need."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from scipy.ndimage import median_filter

from mpi.data.dataset import Photo
from mpi.devices import gather, say
from mpi.errors import InputError, reading, refuse
from mpi.settings import Protocol

MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
MAX_PIXELS = 500_000_000
IN_FLIGHT = 32  # the weight of the photos that are read ahead
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
CONVERT = "convert them to JPEG or PNG"
TOO_LARGE = f"is over the limit of {MAX_PIXELS} pixels"
LIFTING = Lock()
NO_DATA = -1e30
STUCK = np.array([0, 65_535, NO_DATA], np.float32)  # what a dead pixel reads


@contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    """The image with only its header read."""
    # Given the path itself, Pillow would map the file, and scramble a turned grey TIFF.
    with open(path, "rb") as file, reading(path, "an image"), ExitStack() as lifted:
        # Pillow's limit is lower than ours, and the whole program's. We lift it while we must.
        lifted.enter_context(LIFTING)
        lifted.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = None
        image = Image.open(file)
        if image.width * image.height < MAX_PIXELS / 8:
            lifted.close()
        yield image


def image_size(path: Path) -> tuple[int, int]:
    """Width and height once upright."""
    with opened(path) as image:
        # PNG's own getexif would decode the whole image. Pillow turns a TIFF's size itself.
        turn = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return image.size[::-1] if turn in (5, 6, 7, 8) and image.format != "TIFF" else image.size


def read_image(source: str | Path | Image.Image | np.ndarray) -> Image.Image:
    """An upright 8-bit RGB copy."""
    if isinstance(source, str | Path):
        with opened(source) as image:
            refuse(image.width * image.height > MAX_PIXELS, f"{source} {TOO_LARGE}")
            ImageOps.exif_transpose(image, in_place=True)
    elif isinstance(source, Image.Image):
        image = ImageOps.exif_transpose(source)
    else:
        image = Image.fromarray(to_bytes(np.asarray(source)))
    if image.mode[0] in "IF":  # more than 8 bits: convert() would clip these, not scale them
        image = Image.fromarray(to_bytes(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


class Reader:
    """Names each photo that cannot be decoded, and lets the work go on without it. By default a
    file that cannot be opened stops the work, because its drive may be gone."""

    def __init__(self, painting: Protocol | None = None, excused: Any = InputError) -> None:
        self.painting, self.excused, self.damaged = painting, excused, set[Any]()

    def read(self, photo: Photo) -> Image.Image | None:
        try:
            image = None if photo.id in self.damaged else read_image(photo.path)
        except self.excused as error:
            self.damaged.add(photo.id)
            return say(f"left out: {error}")
        if image and self.painting:
            # Paint over what must not be taught as background, sparing the objects within it.
            hidden = photo.ignored if self.painting.crowds else photo.labels < 0
            boxes = np.hstack([np.floor(photo.boxes[:, :2]), np.ceil(photo.boxes[:, 2:])])
            boxes = boxes.clip(0, image.size * 2).astype(int)
            spared = [(image.crop(box), box) for box in boxes[~hidden & hidden.any()].tolist()]
            for paint, box in [(self.painting.blank, x) for x in boxes[hidden].tolist()] + spared:
                image.paste(paint, box)
        return image

    def report(self, total: int) -> None:
        if count := len(set().union(*gather(self.damaged))):
            refuse(count == total, f"none of the {count} images can be decoded: {CONVERT}")
            say(f"{count} of {total} images could not be decoded and are left out: {CONVERT}")


def find_images(path: Path) -> list[Photo]:
    """A file, or the images in a folder and its subfolders."""
    inside = sorted(x for x in path.rglob("[!.]*") if x.is_file())
    images = [x for x in inside if x.suffix.lower() in SUFFIXES]
    if others := Counter(x.suffix.lower() for x in inside if x.suffix.lower() not in SUFFIXES):
        kinds = ", ".join(f"{n} {suffix or 'unnamed'}" for suffix, n in others.most_common(9))
        say(f"{path}: other files are left out ({kinds}). If they are photos, {CONVERT}")
    refuse(not images and not path.is_file(), f"no images at {path}")
    return [Photo(str(x), x) for x in images or [path]]


def normalise(tiles: Sequence[np.ndarray], device: torch.device) -> torch.Tensor:
    """(H, W, 3) bytes to the model's (B, 3, H, W)."""
    mean, std = torch.tensor([MEAN, STD], device=device)
    return ((torch.from_numpy(np.stack(tiles)).to(device) - mean) / std).permute(0, 3, 1, 2)


def prefetch(work: Callable, items: Iterable, workers: int, weigh: Any = None) -> Iterator[Any]:
    """map(), a few items ahead, or as many as fit in memory by each one's weight.
    Threads are enough, as Pillow decodes without Python's lock."""
    with ThreadPoolExecutor(workers) as pool:
        pending = deque[Any]()
        for item in items:
            pending.append((pool.submit(work, item), weigh(item) if weigh else IN_FLIGHT / workers))
            while len(pending) > 1 and sum(weight for _, weight in pending) > IN_FLIGHT:
                yield pending.popleft()[0].result()
        yield from (future.result() for future, _ in pending)


def to_bytes(array: np.ndarray) -> np.ndarray:
    if array.ndim < 2 or array.shape[2:] not in [(), (3,), (4,)] or not array.size:
        raise InputError(f"an image array is (H, W), (H, W, 3) or (H, W, 4), not {array.shape}")
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind in "bf" and 0 <= array.min() <= array.max() <= 1:
        return (255 * array).round().astype(np.uint8)
    if array.ndim > 2 and array.dtype.kind != "u":
        raise InputError("a colour image array is uint8, uint16 or floats from 0 to 1")
    if array.dtype.kind in "iu" and not (array % 257).any():  # 8 bits that were saved as 16
        return (array >> 8).astype(np.uint8)

    # Stretch from the scene's darkest value to its brightest, whatever the sensor's defects.
    x = np.where(np.isfinite(array), array, NO_DATA).astype(np.float32)
    # A median along each axis removes dead pixels and lines, and keeps a hot target of 2x2 px.
    smooth = median_filter(median_filter(x, 3, mode="mirror", axes=[0]), 3, mode="mirror", axes=[1])
    # Wider defects are stuck at a limit, or are a border that has the image's extreme value.
    edges = np.concatenate([smooth[0], smooth[-1], smooth[:, 0], smooth[:, -1]])
    scene = smooth[~np.isin(smooth, [*STUCK, *np.intersect1d(edges, [x.min(), x.max()])])]
    low, high = (scene.min(), scene.max()) if scene.size and np.ptp(scene) else (x.min(), x.max())
    sound = (x >= low - (high - low) / 4) & (x <= high + (high - low) / 4)
    low, high = x[sound].min(), x[sound].max()
    x = np.where(~sound & np.isin(x, STUCK), smooth, x).clip(low, high)
    return ((x - low) / (high - low or 1) * 255).round().astype(np.uint8)
