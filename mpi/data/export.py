"""Finding the annotation files in an export's folder, and the images that each one lists."""

import re
from collections import defaultdict
from contextlib import suppress
from glob import glob
from os.path import isdir, isfile, relpath
from pathlib import Path

from mpi.data.dataset import Dataset, folded
from mpi.data.images import MAX_PIXELS, TOO_LARGE, image_size
from mpi.errors import InputError, refuse

SPLITS = {"train": "train(ing)?", "val": "val(id|idation)?", "test": "test(ing)?"}
NOT_BOXES = re.compile("captions|keypoints|stuff|panoptic|image_info|_wo_ignore", re.IGNORECASE)
GIVE_FILES = "use --annotations FILE --images DIR"


def split_of(path: Path, export: Path) -> str:
    """The split that a file or folder is named for, or else its nearest folder, or "" for none."""
    for name in reversed(Path(relpath(path, export).lower()).parts):
        for split, word in SPLITS.items():
            if re.search(f"(?<![a-z]){word}(?![a-z])", name):
                return split
    return ""


def inside(folder: Path, pattern: str) -> list[Path]:
    """What matches at any depth, but nothing hidden."""
    return sorted(folder / x for x in glob(f"**/{pattern}", root_dir=folder, recursive=True))


def find_files(export: Path) -> dict[str, list[Path]]:
    """COCO files by split. If none is named for training, those named for no split are for it."""
    paths = [x for x in inside(export, "*.json") if not NOT_BOXES.search(relpath(x, export))]
    files = defaultdict[str, list[Path]](list)
    for path in paths:  # a lone file may be in the folder of one split
        files[split_of(path, export if paths[1:] else export.absolute().parent)].append(path)
    for split, own in files.items():
        if len(own) > 1 or (len(files) > 1 and not split):  # tools leave other JSON files about
            texts = ((path, path.read_bytes().replace(b"\0", b"")) for path in own)
            files[split] = [path for path, x in texts if b'"images"' in x and b'"categories"' in x]
    files["train"] = files["train"] or files.pop("", [])
    return files


def locate(data: Dataset, root: Path, search: bool) -> None:
    """Give the photos their paths and sizes. Their folder is `root`, or with `search` below it: one
    that is named for their split if that has a fair share of them, or else for none, or any."""
    paths, spelled = inside(root, "*"), defaultdict(list)
    for path in paths:
        spelled[folded(str(path))].append(path)

    def file(path: Path) -> Path | None:
        alike = [path] if isfile(path) else spelled[folded(str(path))]
        return alike[0] if len(alike) == 1 else None

    names = [photo.name for photo in data.photos]
    bare = [name.rpartition("/")[2] for name in names]  # a tool may put its own folders in a name
    spellings = [names, bare] if len(set(bare)) == len(set(names)) else [names]
    ways = [
        (sum(bool(file(folder / name)) for name in own[:: len(own) // 32 + 1]), folder, own)
        for folder in [root, *filter(isdir, paths if search else [])]
        for own in spellings
    ]
    likely, most = {split_of(Path(data.name), root): 2, "": 1}, max(way[0] for way in ways)
    merits = [(2 * n >= most, likely.get(split_of(x, root), 0), y is names, n) for n, x, y in ways]
    best = max(merits)
    (_, folder, names), *rivals = (way for i, way in enumerate(ways) if merits[i] == best)
    for count, other, _ in rivals:
        twice = count and (other / names[0]).resolve() != (folder / names[0]).resolve()
        refuse(twice, f"both {folder} and {other} hold {names[0]}: {GIVE_FILES}")
    missing = [name for name in names if not file(folder / name)]
    some = ", ".join(missing[:5])
    refuse(missing, f"{len(missing)} of {len(names)} images are missing from {folder}: {some}")

    data.notes.insert(0, f"{data.name}: {len(names)} images in {folder}")
    for photo, name in zip(data.photos, names, strict=True):
        photo.path, stated = file(folder / name) or photo.path, photo.size
        with suppress(InputError):  # it is named and left out where it is decoded
            photo.size = image_size(photo.path)
        refuse(photo.size[0] * photo.size[1] > MAX_PIXELS, f"{photo.path} {TOO_LARGE}")
        sizes = "is {}x{}, but its annotations say {}x{}".format(*photo.size, *stated)
        refuse(all(stated) and stated != photo.size, f"{photo.path} {sizes}")
