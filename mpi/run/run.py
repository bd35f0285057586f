"""What a training run needs beside the recipe: a folder, checkpoints, a log, signals, torchrun."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

from mpi.data.batches import Batch, Batches, digest
from mpi.data.classes import for_scoring, for_training
from mpi.data.coco import Dataset, HoldOut
from mpi.data.scenes import write_scenes
from mpi.data.splits import training_splits
from mpi.data.tiles import Tiling
from mpi.errors import InputError, NotFinite, printable, reading
from mpi.methods.tunable import Tunable
from mpi.results.pictures import draw_batch, draw_curves
from mpi.run.checkpoints import DATA_FLAGS, STATE, Checkpoint, stored_about
from mpi.run.flags import TrainFlags
from mpi.run.log import SCORE, Log
from mpi.run.report import describe_step, introduce
from mpi.run.validation import Validation
from mpi.system import devices
from mpi.system.files import output_folder, write_json
from mpi.weights.tuned import TUNED

DEMO = {"train": 600, "val": 60}  # generated streets
SAVE_EVERY = 300  # seconds
PATIENCE = 5  # steps in a row that are not finite
RESULTS = ["log.jsonl", "metrics.json", "detections.json", TUNED]


@contextmanager
def start(flags: TrainFlags, validate: bool = True) -> Iterator["Run"]:
    """Without `validate`, the run scores nothing and keeps its last step."""
    device = devices.start()
    with output_folder(flags.out, flags.name, flags.resume) as out:
        yield Run(flags, device, out, validate)


class Run:
    def __init__(self, flags: TrainFlags, device: torch.device, out: Path, validate: bool) -> None:
        self.flags, self.device, self.out, self.validate = flags, device, out, validate
        self.stored = stored_about(out).get("settings", {})  # a resumed run's
        with reading(out / STATE, "training state"):
            self.tiling = Tiling.from_json(self.stored["the tiling"]) if self.stored else None
        self.keep_best = validate and self.stored.get("keeping the best", not flags.paper)
        self.loss: float | None = None
        self.saved_at = time.monotonic()

    def data(self, model: Tunable) -> Dataset:
        """The training split; the run keeps the other. With no data given, the demo's streets."""
        f, tuning = self.flags, model.tuning
        source = f.data or f.annotations
        source = source or devices.on_first(lambda: write_scenes(self.out / "scenes", DEMO))
        held = tuning.held_out if tuning else HoldOut(f.seed, self.stored.get("the cut-off"))
        train, val = training_splits(source, f.images, f.val_annotations, f.val_images, held)
        train = for_training(train, f.classes, tuning.wording if tuning else {})
        self.val = for_scoring(val, None, train.words)
        for note in dict.fromkeys(train.notes + self.val.notes):
            devices.say(printable(note))
        return train

    def warm_up(self, steps: int) -> int:
        """The number of steps over which the rate rises."""
        return self.stored.get("the warm-up", 1 if self.flags.paper else max(1, steps // 10))

    def steps(
        self, model: Tunable, optimizer: Optimizer, batches: Batches, steps: int
    ) -> Iterator[tuple[int, Batch]]:
        """Each step that is left, from 0, with its batch. Between them, it validates and saves."""
        introduce(model, batches, self.out)
        self.tensors, tiles = model.trained(), steps * len(batches.tiles) // batches.per_epoch
        self.validation = Validation(model, self.val, self.flags, self.out, steps, tiles)
        self.checkpoint = self.describe(model, optimizer, batches, steps)
        self.step = done = self.restore()

        bar = tqdm(desc="tuning", initial=done, total=steps, unit="step", disable=devices.RANK > 0)
        with stop_requests() as stop, bar:
            if not done:
                self.record({}, save=True)
            clock = time.perf_counter()
            loaded = batches.load(range(done, steps), self.flags.workers)
            for step, batch in enumerate(loaded, done):
                self.step = step + 1
                if not step and self.validate and devices.RANK == 0:
                    draw_batch(batch, batches.data.classes, self.out / "batch.png")
                yield step, batch

                entry = {"loss": self.loss, "lr": optimizer.param_groups[0]["lr"]}
                entry["seconds"] = time.perf_counter() - clock
                stopping = any(devices.gather(bool(stop)))
                epoch_over = self.step == steps or self.step % batches.per_epoch == 0
                self.record(entry, save=stopping or epoch_over)
                bar.set_postfix(self.log.latest(), refresh=False)
                bar.update()
                if stopping:
                    advice = f"continue with --resume --out {self.out}"
                    raise SystemExit(f"stopped after step {self.step}: {advice}. {self.kept()}")
                clock = time.perf_counter()
        batches.damaged.report(photo.path for photo in batches.data.photos)

    def autocast(self) -> torch.autocast:
        return devices.autocast(self.device, self.flags.precision)

    def add_up(self, losses: list[Tensor]) -> bool:
        """Sum the step's loss and gradients over the processes. Returns whether all are finite."""
        loss = sum(losses, torch.zeros((), device=self.device))
        for x in self.tensors.values():  # even a process with no tile must have gradients to add
            x.grad = torch.zeros_like(x) if x.grad is None else x.grad
        gradients: list = [x.grad for x in self.tensors.values()]
        devices.add_up([loss, *gradients])
        finite = bool((loss + torch.nn.utils.get_total_norm(gradients)).isfinite())
        if not finite and self.log.skipped(last=PATIENCE - 1) == PATIENCE - 1:
            raise NotFinite(
                f"the loss is not finite at step {self.step}, nor at the {PATIENCE - 1} before it. "
                f"{self.kept()}: start from it with --tuned {self.out} and a lower --lr"
            )
        self.loss = loss.item() if finite else None
        return finite

    def finish(self) -> None:
        if skipped := self.log.skipped():
            devices.say(f"{skipped} step(s) were skipped, because their loss was not finite")
        if not self.keep_best:
            self.validation.save(self.step, best=False)
        if self.validate:
            self.validation.conclude(self.keep_best)
            devices.say(f"{self.kept()}\nresults are in {self.out}")

    def kept(self) -> str:
        return describe_step(self.out / TUNED)

    def record(self, entry: dict, save: bool) -> None:
        """Validate if that is due, and log. The checkpoint comes last: a crash repeats the rest."""
        checking = self.validate and self.step in self.validation.due
        score = {SCORE: self.validation.check()} if checking else {}
        overdue = devices.on_first(lambda: time.monotonic() > self.saved_at + SAVE_EVERY)
        with writing_at(self.step):
            if entry or score:
                self.log.add({"step": self.step} | entry | score)
            if not (save or checking or overdue):
                return
            if not self.keep_best or (checking and score[SCORE] == max(self.log.scores, default=0)):
                self.validation.save(self.step, self.keep_best)
            if devices.RANK == 0:
                self.checkpoint.save(self.step)
                if checking or overdue:
                    draw_curves(self.log.entries, SCORE, self.out / "loss.png")
        self.saved_at = time.monotonic()

    def describe(
        self, model: Tunable, optimizer: Optimizer, batches: Batches, steps: int
    ) -> Checkpoint:
        f, t = self.flags, model.tuning
        assert t
        fixed = {"method": t.method, "heads": t.heads, "points": t.points, "rank": t.rank}
        fixed |= {"paper": f.paper, "seed": f.seed, "batch-size": f.batch_size}
        fixed |= {"lr": optimizer.defaults["lr"], "precision": f.precision}
        fixed |= {"weights": t.fingerprint, "classes": t.wording}
        settings = {f"--{name}": value for name, value in fixed.items()}
        settings |= {"the class list": t.classes, "the tiling": t.tiling.to_json()}
        settings |= {
            "the data": digest(batches.data),
            "the cut-off": self.stored.get("the cut-off", t.cutoff),
        }
        settings |= {"the number of steps": steps, "the warm-up": self.warm_up(steps)}
        settings |= {"keeping the best": self.keep_best}
        if self.stored and self.stored["the data"] == digest(batches.data, lengths=True):
            del self.stored["the data"]
        paths = {name: getattr(f, name) for name in [*DATA_FLAGS, "tuned"]}
        flags = {name: str(Path(path).resolve()) for name, path in paths.items() if path}
        flags |= {"weights": t.base} if f.weights or not f.tuned else {}
        more = {"micro_batch": f.micro_batch, "workers": f.workers}
        return Checkpoint(self.out / STATE, self.tensors, optimizer, settings, flags | more)

    def restore(self) -> int:
        """Returns the number of steps done."""
        checkpoint = self.checkpoint
        if not self.stored and any((self.out / name).exists() for name in RESULTS):
            raise InputError(f"{checkpoint.path} is missing, so there is nothing to resume")
        if not self.stored and self.flags.resume:
            devices.say(f"no checkpoint in {self.out} yet: starting from step 0")
        done = checkpoint.restore(self.stored) if self.stored else 0
        devices.gather(None)  # every process has read the folder before the first writes to it
        if devices.RANK == 0:
            with writing_at(done):
                checkpoint.save(done)
                write_json(self.out / "settings.json", checkpoint.settings | checkpoint.flags)
        self.log = Log(self.out / "log.jsonl", done)
        return done


@contextmanager
def writing_at(step: int) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"stopped at step {step}: {error}. Mend that, then --resume") from error


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM only add to this list, so that the step can finish and be saved."""
    requests: list[int] = []
    stops = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(stop, lambda number, _: requests.append(number)) for stop in stops]
    try:
        yield requests
    finally:
        for stop, handler in zip(stops, before, strict=True):
            signal.signal(stop, handler)
