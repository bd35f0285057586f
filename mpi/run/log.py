"""A run's log: one line of JSON for each step, after one for the score at step 0."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpi.system import devices
from mpi.system.files import replacing

SCORE = "val_coco_mAP"


class Log:
    def __init__(self, path: Path, done: int) -> None:
        """Lines after the last step done are dropped, because those steps will be taken again."""
        self.path = path
        self.entries: list[dict[str, Any]] = []
        for line in path.read_bytes().splitlines() if done and path.exists() else []:
            with suppress(ValueError):  # a crash may cut a line short
                self.entries += [entry] if (entry := json.loads(line))["step"] <= done else []
        if devices.RANK == 0:
            with replacing(path) as file:
                file.writelines(f"{json.dumps(entry)}\n".encode() for entry in self.entries)
        self.scores = [entry[SCORE] for entry in self.entries if entry.get(SCORE) is not None]

    def add(self, entry: dict[str, Any]) -> None:
        self.entries.append(entry)
        self.scores += [entry[SCORE]] if entry.get(SCORE) is not None else []
        if devices.RANK == 0:
            with self.path.open("a") as file:
                print(json.dumps(entry), file=file)

    def skipped(self, last: int = 0) -> int:
        """How many steps had no finite loss: of all, or of the last few."""
        return sum(entry.get("loss", 0) is None for entry in self.entries[-last:])

    def latest(self) -> dict[str, str]:
        """For the progress bar."""
        loss = self.entries[-1]["loss"]
        scores = {SCORE: f"{self.scores[-1]:.1f}"} if self.scores else {}
        return {"loss": "skipped" if loss is None else f"{loss:.2f}"} | scores
