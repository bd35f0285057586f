"""Tune Grounding DINO on a COCO-format data set. With no flags: the demo, on generated streets."""

from argparse import Namespace

from mpi.options import run_command, train_flags


def main(argv: list[str] | None = None) -> None:
    run_command(train, train_flags(argv))


def train(args: Namespace, report: bool = True) -> None:
    # These take seconds to import, so they wait until the flags are known to be good.
    import time

    import torch
    from tqdm import tqdm

    from mpi import devices
    from mpi.checkpoints import Checkpoints, saved_rate, settings, stop_requests
    from mpi.data.batches import Batches
    from mpi.data.scenes import write_scenes
    from mpi.data.splits import training_splits
    from mpi.detection import tiling_for
    from mpi.errors import InputError
    from mpi.files import output_folder
    from mpi.lora import default_rank
    from mpi.mhp import select_points
    from mpi.report import compare
    from mpi.sources import lasting_name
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
        counts = {"train": 600, "val": 150}
        args.data = devices.on_first(lambda: write_scenes(out / "scenes", counts))
    data, val = training_splits(args)
    for note in dict.fromkeys(data.notes + val.notes):
        devices.say(note)
    model = load(args.weights)
    tiling = tiling_for(model, args.tile, args.overlap, args.enlarge, args.paper)
    batches = Batches(data, tiling, args.batch_size, args.seed)
    steps = args.max_steps or args.epochs * batches.per_epoch

    # The method: MPI adds an MHP encoder and trains nothing else.
    tuning = Tuning(
        method=args.method,
        heads=args.heads,
        points=points,
        rank=args.rank or default_rank(args.method, model.config.width),
        classes=data.classes,
        tiling=tiling,
        seed=args.seed,
        base=lasting_name(args.weights),
        fingerprint=fingerprint(model),
    )
    adapt(model, tuning)
    prompt = model.to(device).prompt(data.classes)
    parameters = trained(model)
    trainable = sum(x.numel() for x in parameters.values())
    total = sum(x.numel() for x in model.parameters())
    devices.say(f"{trainable:,} trainable of {total:,} parameters")
    devices.say(f"{len(batches.tiles)} tiles from {len(data.photos)} images; {device}; into {out}")

    # The optimiser, and where a stopped run left it.
    rate = args.lr or saved_rate(out) or default_rate(args.method, model.config.width)
    optimizer = torch.optim.AdamW(parameters.values(), rate, weight_decay=1e-4, fused=True)
    micro_batch = args.micro_batch or devices.micro_batch(model, tiling.size)
    checkpoints = Checkpoints(out, settings(args, tuning, data, steps, rate), parameters, optimizer)
    done = checkpoints.restore() if args.resume else 0
    checkpoints.save(done)

    for x in parameters.values():  # even a process with no tile must have gradients to add up
        x.grad = torch.zeros_like(x)
    bar = tqdm(desc="tuning", initial=done, total=steps, unit="step", disable=devices.RANK > 0)
    with stop_requests() as stop, bar:
        clock = time.perf_counter()
        for step, batch in enumerate(batches.load(range(done, steps), args.workers), done + 1):
            optimizer.param_groups[0]["lr"] = lr = rate * cosine(step - 1, steps)
            if prompt.text.requires_grad:  # under CoOp or full tuning
                prompt = model.prompt(data.classes)
            optimizer.zero_grad(set_to_none=False)
            loss = backward(model, batch, prompt, micro_batch, args.precision)
            devices.add_up([loss, *(x.grad for x in parameters.values())])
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
    if report:
        compare(model, tuning, val, args, out, trainable)


if __name__ == "__main__":
    main()
