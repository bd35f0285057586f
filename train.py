"""Tune Grounding DINO on a COCO-format data set. With no flags: the demo, on generated streets."""

import torch
from torch.utils.checkpoint import checkpoint

import mpi
from mpi import devices
from mpi.data.batches import Batches
from mpi.data.splits import training_splits
from mpi.errors import one_line_errors
from mpi.loss.terms import loss_terms
from mpi.run.flags import train_settings
from mpi.run.folder import STATE, open_state, save_state, with_folder
from mpi.run.report import introduce
from mpi.run.run import SCORE, Run
from mpi.run.scoring import conclude, validate
from mpi.run.step import Plan, Shared, parts
from mpi.settings import TrainSettings
from mpi.tuning import tuning_for


def train(s: TrainSettings, device: torch.device) -> None:
    # Load the detector, freeze it, and insert what the method trains: for MPI, an MHP encoder.
    torch.manual_seed(s.seed)
    model = mpi.load(s.weights, s.out / STATE if s.resume else s.tuned)
    data, val = training_splits(s, model.tuning)
    model.requires_grad_(False)
    model.insert(tuning := tuning_for(model, data, s))
    parameters = list(model.to(device).trained().values())

    batches = Batches(data, tuning.tiling, s.batch_size, s.seed)
    plan = Plan(s, model, batches, val)
    optimizer = torch.optim.AdamW(parameters, weight_decay=1e-4, fused=True)
    open_state(model, optimizer, plan.settings)
    introduce(model, batches, plan)

    with Run(s.out, tuning.step, plan.steps) as run:
        if tuning.step == 0 and 0 in plan.checks:
            run.record({"step": 0, SCORE: validate(model, plan.subset, s)})

        for batch in batches.load(range(tuning.step, plan.steps), s.workers):
            step = tuning.step = tuning.step + 1
            rate = optimizer.param_groups[0]["lr"] = plan.rate(step)
            optimizer.zero_grad()

            # The words and p are the same for every tile. To save memory, `checkpoint` drops the
            # MHP encoder's graph, and builds it again when the gradient comes.
            prompt = model.prompt()
            with devices.autocast(device, s.precision):
                p = checkpoint(model.insertions, batch.size, prompt, use_reentrant=False)
            shared, total = Shared(prompt, p), torch.zeros((), device=device)

            # The tiles go in as many at a time as fit, and their gradients add up.
            for pixels, targets, denoising in parts(batch, model, plan.micro_batch):
                with devices.autocast(device, s.precision):
                    out = model(pixels, shared.prompt, shared.p, denoising)
                loss = loss_terms(out, targets, prompt.class_tokens, denoising, batch.targets).sum()
                loss.backward()
                total += loss.detach()
                del out, loss  # or their graph would lie about while the next is built
            shared.backward()  # on through the MHP encoder and BERT
            del p, shared

            devices.add_up(total, parameters)  # over the GPUs, if there are several
            norm = torch.nn.utils.clip_grad_norm_(parameters, 0.1)
            if finite := (total + norm).isfinite():
                optimizer.step()
            entry = {"step": step, "loss": total.item() if finite else None, "lr": rate}
            entry["seconds"] = run.seconds()

            if step in plan.checks:
                entry[SCORE] = validate(model, plan.subset, s)
            run.record(entry)
            if SCORE in entry and run.best_step() == step:
                mpi.save(model, s.out)
            if run.needs_saving() or plan.saves(step):
                save_state(model, optimizer, plan.settings)
                run.saved()

    batches.reader.report(len(data.photos))
    conclude(model, val, s)


def main(argv: list[str] | None = None, scoring: bool = True) -> None:
    with one_line_errors():
        s = train_settings(argv).model_copy(update={"scoring": scoring})
        device = devices.start(s.device)
        with with_folder(s) as s:
            train(s, device)


if __name__ == "__main__":
    main()
