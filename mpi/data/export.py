"""Finding the annotation files in an export's folder, and the images that each one lists."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from mpi.errors import InputError

SPLITS = {"train": "train(ing)?", "val": "val(id|idation)?", "test": "test(ing)?"}
NOT_BOXES = re.compile("captions|keypoints|stuff|panoptic|image_info|_wo_ignore", re.IGNORECASE)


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


def image_folders(export: Path, file: Path) -> list[list[Path]]:
    """Where the file's images may be, likeliest first: in a folder that is named for its split,
    then in one that is named for none, then in any."""
    splits = {x: split_of(x, export) for x in [export, *inside(export, "[!.]*/", depth=4)]}
    likely = [[x for x in splits if splits[x] == split] for split in (split_of(file, export), "")]
    return [*likely, list(splits)]


def locate(names: list[str], choices: Sequence[Sequence[Path]]) -> list[Path]:
    """The files, from the first group of folders in which one has a fair share of them."""
    bare = [name.rpartition("/")[2] for name in names]  # a tool may put its own folders in a name
    spellings = [names, bare] if names != bare and len(set(bare)) == len(set(names)) else [names]

    def held(folder: Path, spelling: list[str]) -> int:
        return sum(os.path.isfile(folder / name) for name in spelling[:: len(names) // 32 + 1])

    ways = [[(held(x, s), x, s) for x in group] for group in choices for s in spellings]
    most = max(count for group in ways for count, _, _ in group)
    group = next(group for group in ways if any(2 * count >= most for count, _, _ in group))
    count, folder, names = max(group, key=lambda way: way[0])
    for also, other, _ in group:
        if also == count > 0 and (other / names[0]).resolve() != (folder / names[0]).resolve():
            raise InputError(
                f"both {folder} and {other} hold images such as {names[0]}: "
                "use --annotations FILE --images DIR"
            )
    if missing := [name for name in names if not os.path.isfile(folder / name)]:
        some = ", ".join(missing[:5])
        raise InputError(f"{len(missing)} of {len(names)} images are missing from {folder}: {some}")
    return [folder / name for name in names]
