"""A run as it goes: its log, its best step, and when it must save or stop."""

import json
import signal
import time
from pathlib import Path
from typing import Any, Self

from mpi.devices import gather, once, progress, say
from mpi.errors import InputError, NotFinite
from mpi.results.pictures import draw_curves
from mpi.run.report import describe_step

SCORE = "val_coco_mAP"
SAVE_EVERY = 300  # seconds
PATIENCE = 5  # steps in a row that are not finite
STOPS = signal.SIGINT, signal.SIGTERM


class Run:
    """While it is entered, Ctrl-C and SIGTERM let the step finish and be saved."""

    def __init__(self, out: Path, done: int, steps: int) -> None:
        self.out, self.stopping, self.file = out, False, (out / "log.jsonl").open("ab", 0)
        # A crash may cut the last line short. Steps after the last one done will be taken again.
        lines = (out / "log.jsonl").read_bytes().split(b"\n")[:-1]
        self.log = [entry for entry in map(json.loads, lines) if done and entry["step"] <= done]
        once(self.file.truncate)(sum(len(line) + 1 for line in lines[: len(self.log)]))
        self.bar, self.shown = progress("tuning", None, steps, "step", done), dict[str, Any]()
        self.clock = self.saved_at = time.perf_counter()

    def __enter__(self) -> Self:
        self.handlers = [signal.signal(stop, self.ask_to_stop) for stop in STOPS]
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.bar.close()
        self.file.close()
        for stop, handler in zip(STOPS, self.handlers, strict=True):
            signal.signal(stop, handler)
        if isinstance(error, InputError | OSError) and not isinstance(error, NotFinite):
            raise InputError(f"{error}. Mend that, then --resume --out {self.out}") from error
        if skipped := sum(entry.get("loss", 0) is None for entry in self.log):
            say(f"{skipped} step(s) were skipped, because their loss was not finite")

    def ask_to_stop(self, *ignored: object) -> None:
        self.stopping = True
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C stops at once

    def seconds(self) -> float:
        """Since the last step was recorded."""
        return time.perf_counter() - self.clock

    def record(self, entry: dict[str, Any]) -> None:
        """A step's line in the log. One that was skipped has None for its loss."""
        self.log.append(entry)
        once(self.file.write)(f"{json.dumps(entry)}\n".encode())
        self.shown |= {name: entry[name] for name in ("loss", SCORE) if name in entry}
        self.bar.set_postfix(self.shown, refresh=False)
        self.bar.update() if entry["step"] else self.bar.reset()  # step 0 is not in the estimate
        if SCORE in entry:
            once(draw_curves)(self.log, SCORE, self.out / "loss.png")
        if [line.get("loss", 0) for line in self.log[-PATIENCE:]] == [None] * PATIENCE:
            raise NotFinite(
                f"the loss is not finite at step {entry['step']}, nor at the {PATIENCE - 1} before "
                f"it. {describe_step(self.out)}: start from it with --tuned and a lower --lr"
            )
        self.clock = time.perf_counter()

    def best_step(self) -> int:
        """The earliest of equals. A check that scored nothing chooses nothing."""
        scored = [entry for entry in self.log if entry.get(SCORE) is not None]
        return max(scored, key=lambda entry: entry[SCORE])["step"] if scored else 0

    def needs_saving(self) -> bool:
        return any(gather(self.stopping or self.clock > self.saved_at + SAVE_EVERY))

    def saved(self) -> None:
        """Now it is safe to stop, if that was asked for."""
        if any(gather(self.stopping)):
            advice = f"continue with --resume --out {self.out}. {describe_step(self.out)}"
            raise SystemExit(f"stopped after step {self.log[-1]['step']}: {advice}")
        self.clock = self.saved_at = time.perf_counter()
