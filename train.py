"""Tune Grounding DINO on a COCO-format data set. With no flags: the demo, on generated streets."""

from argparse import Namespace

from mpi.options import run_command, train_flags


def main(argv: list[str] | None = None) -> None:
    run_command(train, train_flags(argv))


def train(args: Namespace) -> None:
    # These take seconds to import, so they wait until the flags are known to be good.
    import time
    from dataclasses import asdict
    from pathlib import Path

    import torch
    from tqdm import tqdm

    from mpi import devices
    from mpi.checkpoints import FIXED_FLAGS, Checkpoints, stop_requests
    from mpi.data.batches import Batches, digest
    from mpi.data.scenes import write_scenes
    from mpi.data.splits import training_splits
    from mpi.detection import tiling_for
    from mpi.errors import InputError
    from mpi.files import output_folder
    from mpi.mhp import select_points
    from mpi.report import compare
    from mpi.sources import is_local
    from mpi.training import backward, cosine, default_rate
    from mpi.tuning import Tuning
    from mpi.weights import adapt, fingerprint, load, save_tuned, trained

    device = devices.start()
    torch.manual_seed(args.seed)
    points = select_points(args.points)
    name = "demo" if args.demo else args.method
    out = devices.on_first(lambda: output_folder(args.out, name, args.resume))

    # The data, and the frozen detector.
    if args.demo:
        args.data = devices.on_first(
            lambda: write_scenes(out / "scenes", {"train": 600, "val": 150})
        )
    data, val = training_splits(args)
    for note in dict.fromkeys(data.notes + val.notes):
        devices.say(note)
    model = load(args.weights)
    tiling = tiling_for(model, args.tile, args.overlap, args.enlarge, args.paper)
    batches = Batches(data, tiling, args.batch_size, args.seed)
    steps = args.max_steps or args.epochs * batches.per_epoch

    # The method: MPI adds an MHP encoder and trains nothing else.
    base = str(Path(args.weights).resolve()) if is_local(args.weights) else args.weights
    tuning = Tuning(
        args.method, args.heads, points, data.classes, tiling, args.seed, base, fingerprint(model)
    )
    adapt(model.to(device), tuning)
    prompt = model.prompt(data.classes)
    parameters = trained(model)
    trainable = sum(x.numel() for x in parameters.values())
    total = sum(x.numel() for x in model.parameters())
    devices.say(f"{trainable:,} trainable of {total:,} parameters")
    devices.say(f"{len(batches.tiles)} tiles from {len(data.photos)} images; {device}; into {out}")

    # The optimiser, and where a stopped run left it.
    rate = args.lr or default_rate(args.method, model.config.width)
    optimizer = torch.optim.AdamW(parameters.values(), rate, weight_decay=1e-4, fused=True)
    micro_batch = args.micro_batch or devices.micro_batch(model, tiling.size)
    flags = vars(args) | asdict(tiling) | {"points": points, "lr": rate}
    settings = {f"--{flag.replace('_', '-')}": flags[flag] for flag in FIXED_FLAGS}
    settings |= {"--weights": tuning.fingerprint, "the class list": data.classes}
    settings |= {"the data": digest(data), "the number of steps": steps}
    checkpoints = Checkpoints(out, settings, parameters, optimizer)
    done = checkpoints.restore() if args.resume else 0
    checkpoints.save(done)

    gradients = [torch.zeros_like(x) for x in parameters.values()]  # so that none is ever None
    for x, gradient in zip(parameters.values(), gradients, strict=True):
        x.grad = gradient
    bar = tqdm(desc="tuning", initial=done, total=steps, unit="step", disable=devices.RANK > 0)
    with stop_requests() as stop, bar:
        clock = time.perf_counter()
        for step, batch in enumerate(batches.load(range(done, steps), args.workers), done + 1):
            optimizer.param_groups[0]["lr"] = lr = rate * cosine(step - 1, steps)
            if args.method == "full":  # BERT is learning too
                prompt = model.prompt(data.classes)
            optimizer.zero_grad(set_to_none=False)
            loss = backward(model, batch, prompt, micro_batch, args.precision)
            devices.add_up([loss, *gradients])
            norm = torch.nn.utils.clip_grad_norm_(parameters.values(), 0.1)
            if not (loss + norm).isfinite():
                raise InputError(f"the loss is not finite at step {step}: try a lower --lr")
            optimizer.step()

            seconds, clock = time.perf_counter() - clock, time.perf_counter()
            checkpoints.log(step=step, loss=loss.item(), lr=lr, seconds=seconds)
            bar.set_postfix(loss=f"{loss:.2f}", refresh=False)
            bar.update()
            stopping = any(devices.gather(bool(stop)))
            if stopping or step == steps or step % batches.per_epoch == 0 or checkpoints.due():
                checkpoints.save(step)
            if stopping:
                raise SystemExit(
                    f"stopped after step {step}: repeat the command with --resume --out {out}"
                )

    devices.on_first(lambda: save_tuned(out / "tuned.safetensors", model, tuning))
    compare(model, tuning, val, args, out, trainable)


if __name__ == "__main__":
    main()
