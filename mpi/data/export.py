"""Finding the annotation files in an export's folder, and the images that each one lists."""

import os
import re
from contextlib import suppress
from pathlib import Path

from mpi.data.dataset import Dataset
from mpi.data.images import image_size
from mpi.errors import InputError

SPLITS = {"train": "train(ing)?", "val": "val(id|idation)?", "test": "test(ing)?"}
NOT_BOXES = re.compile("captions|keypoints|stuff|panoptic|image_info|_wo_ignore", re.IGNORECASE)
GIVE_FILES = "use --annotations FILE --images DIR"


def split_of(path: Path, export: Path) -> str:
    """The split that a file or folder is named for, or "" for none."""
    name = os.path.relpath(path, export).lower()
    named = (s for s, word in SPLITS.items() if re.search(f"(?<![a-z]){word}(?![a-z])", name))
    return next(named, "")


def inside(folder: Path, pattern: str, depth: int) -> list[Path]:
    """What matches in the folder and its subfolders, but nothing hidden."""
    return sorted(x for level in range(depth) for x in folder.glob("[!.]*/" * level + pattern))


def find_files(export: Path) -> dict[str, list[Path]]:
    """COCO files by split. If none is named for training, those named for no split are for it."""
    files: dict[str, list[Path]] = {split: [] for split in [*SPLITS, ""]}
    for path in inside(export, "[!.]*.json", depth=2):
        if not NOT_BOXES.search(str(path.relative_to(export))):
            files[split_of(path, export)].append(path)
    for split, paths in files.items():  # tools leave other JSON files about
        if len(paths) > 1 or (files["train"] and not split):
            files[split] = [p for p in paths if b'"images"' in p.read_bytes().replace(b"\0", b"")]
    return files if files["train"] else files | {"train": files[""], "": []}


def locate(data: Dataset, root: Path, search: bool) -> None:
    """Give the photos their paths and sizes. Their folder is `root`, or with `search` below it: one
    that is named for their split if that has a fair share of them, or else for none, or any."""
    names = [photo.name for photo in data.photos]
    bare = [name.rpartition("/")[2] for name in names]  # a tool may put its own folders in a name
    spellings = [names, bare] if len(set(bare)) == len(set(names)) else [names]
    ways = [
        (sum(os.path.isfile(folder / name) for name in own[:: len(own) // 32 + 1]), folder, own)
        for folder in [root, *inside(root, "[!.]*/", depth=4 * search)]
        for own in spellings
    ]
    likely, most = {split_of(Path(data.name), root): 2, "": 1}, max(way[0] for way in ways)
    merits = [
        (2 * n >= most, likely.get(split_of(x, root)) or 0, y is names, n) for n, x, y in ways
    ]
    best = max(merits)
    (_, folder, names), *rivals = (way for i, way in enumerate(ways) if merits[i] == best)
    for count, other, _ in rivals:
        if count and (other / names[0]).resolve() != (folder / names[0]).resolve():
            raise InputError(f"both {folder} and {other} hold {names[0]}: {GIVE_FILES}")
    if missing := [name for name in names if not os.path.isfile(folder / name)]:
        some = ", ".join(missing[:5])
        raise InputError(f"{len(missing)} of {len(names)} images are missing from {folder}: {some}")

    data.notes.insert(0, f"{data.name}: {len(names)} images in {folder}")
    for photo, name in zip(data.photos, names, strict=True):
        photo.path, stated = folder / name, photo.size
        with suppress(InputError):  # it is named and left out where it is decoded
            photo.size = image_size(photo.path)
        if all(stated) and stated != photo.size:
            sizes = "is {}x{}, but its annotations say {}x{}".format(*photo.size, *stated)
            raise InputError(f"{photo.path} {sizes}")
