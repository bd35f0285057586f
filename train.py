"""Tune Grounding DINO on a COCO-format data set. With no flags: the demo, on generated streets."""

import math
from typing import TYPE_CHECKING

import mpi
from mpi.errors import one_line_errors
from mpi.run.flags import TrainFlags, train_flags

if TYPE_CHECKING:
    from mpi.run.run import Run


def train(f: TrainFlags, run: "Run") -> None:
    """`run` has the plumbing: the folder, checkpoints, the log, validation, Ctrl-C and torchrun."""
    # These take seconds to import, and --help should not wait for them.
    import torch

    from mpi.data.batches import Batches
    from mpi.loss.terms import loss_terms
    from mpi.methods.table import default_rate
    from mpi.methods.tiling import tiling_for
    from mpi.run.step import parts, shared_inputs

    # Load the detector, freeze it, and insert what the method trains: for MPI, an MHP encoder.
    torch.manual_seed(f.seed)
    model = mpi.load(f.weights, f.tuned)
    data = run.data(model)
    tiling = tiling_for(model, data, f.tile, f.overlap, f.enlarge, f.paper, run.tiling)
    mpi.adapt(model, data, f.method, f.heads, f.points, f.rank, tiling)
    parameters = list(model.to(run.device).trained().values())

    batches = Batches(data, tiling, f.batch_size, f.seed)
    steps = f.max_steps or f.epochs * batches.per_epoch
    rate = f.lr or default_rate(f.method, model.config.width, steps)
    optimizer = torch.optim.AdamW(parameters, rate, weight_decay=1e-4, fused=True)

    for step, batch in run.steps(model, optimizer, batches, steps):
        rise = min(1, (step + 1) / run.warm_up(steps))
        fall = (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = rate * rise * fall
        optimizer.zero_grad()
        losses = []
        # The words and p are the same for every tile. The tiles go in as many at a time as fit.
        with shared_inputs(batch, model, f.precision) as (prompt, p):
            for pixels, targets, denoising in parts(batch, model, f.micro_batch):
                with run.autocast():
                    out = model(pixels, prompt, p, denoising)
                loss = loss_terms(out, targets, prompt.class_tokens, denoising, batch.targets).sum()
                loss.backward()
                losses.append(loss.detach())
                del out, loss  # or their graph would lie about while the next is built
        if run.add_up(losses):  # a step that is not finite is skipped
            torch.nn.utils.clip_grad_norm_(parameters, 0.1)
            optimizer.step()

    run.finish()


def main(argv: list[str] | None = None, validate: bool = True) -> None:
    with one_line_errors():
        f = train_flags(argv)
        from mpi.run.run import start

        with start(f, validate) as run:
            train(f, run)


if __name__ == "__main__":
    main()
