"""What a training run needs beside the recipe: a folder, checkpoints, a log, signals, torchrun."""

import json
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

from mpi.data.batches import Batch, Batches, digest
from mpi.data.coco import Dataset
from mpi.data.geometry import describe
from mpi.data.scenes import write_scenes
from mpi.data.splits import training_splits
from mpi.errors import InputError
from mpi.methods.tunable import Tunable
from mpi.run.checkpoints import DATA_FLAGS, STATE, Checkpoint, stored_tiling
from mpi.run.flags import TrainFlags
from mpi.run.report import compare
from mpi.system import devices
from mpi.system.files import output_folder, replacing
from mpi.weights.tuned import save

DEMO = {"train": 600, "val": 60}  # generated streets
SAVE_EVERY = 300  # seconds
RESULTS = ["log.jsonl", "metrics.json", "detections.json", "tuned.safetensors"]


class Run:
    def __init__(self, flags: TrainFlags) -> None:
        self.flags, self.device = flags, devices.start()
        self.out = devices.on_first(lambda: output_folder(flags.out, flags.name, flags.resume))
        self.log, self.tiling = self.out / "log.jsonl", stored_tiling(self.out)

    def data(self) -> tuple[Dataset, Dataset]:
        """The training and validation splits. With no data given, the demo's streets."""
        f = self.flags
        source = f.data or f.annotations
        source = source or devices.on_first(lambda: write_scenes(self.out / "scenes", DEMO))
        train, val = training_splits(source, f.images, f.val_annotations, f.seed)
        for note in dict.fromkeys(train.notes + val.notes):
            devices.say(note)
        return train, val

    def steps(
        self, model: Tunable, optimizer: Optimizer, batches: Batches, steps: int
    ) -> Iterator[tuple[int, Batch]]:
        """Each step that is left, from 0, with its batch."""
        self.tensors = model.trained()
        trainable, total = (
            sum(x.numel() for x in xs) for xs in (self.tensors.values(), model.parameters())
        )
        devices.say(f"{trainable:,} trainable of {total:,} parameters")
        tiles = f"{len(batches.tiles)} tiles from {len(batches.data.photos)} images"
        devices.say(f"{tiles}; {self.device}; into {self.out}")
        devices.say(describe(batches.tiling, batches.data))

        checkpoint = self.checkpoint(model, optimizer, batches, steps)
        self.step = done = self.restore(checkpoint)
        devices.gather(None)  # every process has read the folder before the first writes to it
        self.keep(checkpoint)
        bar = tqdm(desc="tuning", initial=done, total=steps, unit="step", disable=devices.RANK > 0)
        with stop_requests() as stop, bar:
            clock = time.perf_counter()
            for step, batch in enumerate(
                batches.load(range(done, steps), self.flags.workers), done
            ):
                self.step = step + 1
                yield step, batch

                seconds, clock = time.perf_counter() - clock, time.perf_counter()
                self.record(loss=self.loss, lr=optimizer.param_groups[0]["lr"], seconds=seconds)
                bar.set_postfix(loss=f"{self.loss:.2f}", refresh=False)
                bar.update()
                stopping = any(devices.gather(bool(stop)))
                epoch_over = self.step == steps or self.step % batches.per_epoch == 0
                if stopping or epoch_over or time.monotonic() > self.saved_at + SAVE_EVERY:
                    self.keep(checkpoint)
                if stopping:
                    advice = f"continue with --resume --out {self.out}"
                    raise SystemExit(f"stopped after step {self.step}: {advice}")

    def autocast(self) -> torch.autocast:
        return devices.autocast(self.device, self.flags.precision)

    def add_up(self, losses: list[Tensor]) -> None:
        """Sum the step's loss and gradients over the processes, and stop unless all are finite."""
        loss = sum(losses, torch.zeros((), device=self.device))
        for x in self.tensors.values():  # even a process with no tile must have gradients to add
            x.grad = torch.zeros_like(x) if x.grad is None else x.grad
        gradients: list = [x.grad for x in self.tensors.values()]
        devices.add_up([loss, *gradients])
        if not (loss + torch.nn.utils.get_total_norm(gradients)).isfinite():
            raise InputError(f"the loss is not finite at step {self.step}: try a lower --lr")
        self.loss = loss.item()

    def save(self, model: Tunable) -> None:
        devices.on_first(lambda: save(model, self.out / "tuned.safetensors"))

    def validate(self, model: Tunable, val: Dataset) -> None:
        compare(model, val, self.flags, self.out)

    def checkpoint(
        self, model: Tunable, optimizer: Optimizer, batches: Batches, steps: int
    ) -> Checkpoint:
        f, t = self.flags, model.tuning
        assert t
        fixed = {"method": t.method, "heads": t.heads, "points": t.points, "rank": t.rank}
        fixed |= {"paper": f.paper, "seed": t.seed, "batch-size": f.batch_size}
        fixed |= {"lr": optimizer.defaults["lr"], "precision": f.precision}
        settings = {f"--{name}": value for name, value in fixed.items()}
        settings |= {"--weights": t.fingerprint, "the class list": t.classes}
        settings |= {"the tiling": t.tiling.to_json()}
        settings |= {"the data": digest(batches.data), "the number of steps": steps}
        paths = {name: str(path.resolve()) for name in DATA_FLAGS if (path := getattr(f, name))}
        flags = paths | {"weights": t.base, "micro_batch": f.micro_batch, "workers": f.workers}
        return Checkpoint(self.out / STATE, self.tensors, optimizer, settings, flags)

    def restore(self, checkpoint: Checkpoint) -> int:
        """Returns the number of steps done."""
        if not checkpoint.path.exists():
            if any((self.out / name).exists() for name in RESULTS):
                raise InputError(f"{checkpoint.path} is missing, so there is nothing to resume")
            if self.flags.resume:
                devices.say(f"no checkpoint in {self.out} yet: starting from step 0")
            return 0
        done = checkpoint.restore()
        if devices.RANK == 0 and self.log.exists():  # later steps will be taken again
            with replacing(self.log) as file:
                file.writelines(self.log.read_bytes().splitlines(True)[:done])
        return done

    def keep(self, checkpoint: Checkpoint) -> None:
        if devices.RANK == 0:
            with writing_at(self.step):
                checkpoint.save(self.step)
        self.saved_at = time.monotonic()

    def record(self, **entry: float) -> None:
        if devices.RANK == 0:
            with writing_at(self.step), self.log.open("a") as file:
                print(json.dumps({"step": self.step} | entry), file=file)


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
