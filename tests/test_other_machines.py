"""What a first run needs on machines that we lack: other weights, Windows and GPUs."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import compare
import pytest
import torch
from helpers import CLASSES, close, evaluate, selecting, train, train_only, write_coco
from reference.synthetic_weights import make_batch
from transformers import BertModel, GroundingDinoForObjectDetection

import mpi
from mpi import devices
from mpi.devices import start  # the real one: conftest replaces devices.start
from mpi.gdino.config import BASE, LARGE, TINY
from mpi.weights.sources import NANO


@pytest.mark.parametrize("variant", ["t", "b"])
@torch.no_grad()
def test_the_original_models_equal_transformers(stand_in, variant):
    folder = stand_in(variant, "original")
    peer, info = GroundingDinoForObjectDetection.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    model, pixels = mpi.load(folder), make_batch([(384, 416)], [3])[0]
    prompt = model.prompt(CLASSES)
    with selecting() as seen:
        ours = model(pixels, prompt)
    with selecting(seen[0][1]):
        theirs = peer(pixels, prompt.ids[None], attention_mask=torch.ones_like(prompt.ids)[None])
    close(ours.logits[-1] / 16, theirs.logits[..., : len(prompt.ids)] / 16, 1e-4)  # as if divided
    close(ours.boxes[-1], theirs.pred_boxes, 2e-5)


@pytest.mark.parametrize("method", ["mpi", "full"])
def test_an_original_model_tunes_saves_and_reloads(stand_in, tmp_path, method):
    model = mpi.load(stand_in("t", "original"))
    mpi.adapt(model, CLASSES, method, tile=96)
    pixels, trained = torch.randn(1, 3, 96, 96), model.trained().values()
    before = model(pixels, model.prompt()).logits
    before.mean().backward()
    torch.optim.SGD(trained, lr=1e-4).step()
    mpi.save(model, tmp_path)
    with torch.no_grad():
        now, again = (x(pixels, x.prompt()).logits for x in (model, mpi.load(tuned=tmp_path)))
    assert not torch.equal(before, now)
    close(again, now, 1e-3)
    shutil.rmtree(tmp_path)


def test_the_comparison_finds_agreement_and_would_find_a_fault(stand_in, scenes):
    flags = [str(scenes / "images/val-1.png"), "people. vehicle.", "--weights"]
    flags += [str(stand_in("t", "hub"))]
    small = mock.patch("mpi.weights.base.TINY", replace(TINY, tile=256, long_side=448))
    with small:
        score, box = compare.main(flags)
        assert score < 1e-3 and box < 0.1
        with mock.patch("mpi.data.images.MEAN", (0, 0, 0)):
            assert compare.main(flags)[1] > 1


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="Linux lists the mapped files")
@pytest.mark.parametrize("method", ["mpi", "full"])
def test_no_mapped_file_is_replaced(tmp_path, method):
    """Windows would refuse that."""
    rename = Path.replace

    def as_on_windows(partial, path):
        assert str(path) not in Path("/proc/self/maps").read_text()
        return rename(partial, path)

    data = write_coco(tmp_path / "data/a.json", [[(0, 9, 9, 40, 40)]] * 5).parent
    with mock.patch.object(Path, "replace", as_on_windows):
        train(data=data, weights="nano", method=method, max_steps=1, out=tmp_path / "run")
        train("--resume", out=tmp_path / "run")


def test_weights_may_be_a_link_into_the_hubs_cache(scenes, tmp_path):
    (link := tmp_path / "model.safetensors").symlink_to(shutil.copy(NANO, tmp_path / "0a1b2c"))
    train_only(data=scenes, weights=link, max_steps=1, batch_size=1, out=tmp_path / "run")
    assert mpi.load(tuned=tmp_path / "run").tuning.base == str(link)


@pytest.mark.parametrize("there", [True, False])
def test_an_apple_gpu_can_be_asked_for(there, tmp_path):
    with (
        mock.patch("mpi.devices.start", start),
        mock.patch("torch.backends.mps.is_available", return_value=there),
        mock.patch("train.train") as trained,
        nullcontext() if there else pytest.raises(SystemExit, match="no Apple GPU"),
    ):
        train(device="mps", out=tmp_path / "out")
        assert trained.call_args.args[1].type == "mps"


# The GB that one tile of 1333x800 needs, as in docs/speed.md: for bf16, and for fp32
NEEDS = [
    (TINY, False, 1.8, 2.4),
    (TINY, True, 3.7, 5.8),
    (BASE, True, 6.0, 8.8),
    (LARGE, False, 8.7, 12.1),
    (LARGE, True, 13.8, 20.8),
]


@pytest.mark.parametrize(("config", "swin_trains", "bf16", "fp32"), NEEDS)
def test_the_micro_batch_fits_the_card(config, swin_trains, bf16, fp32):
    swin = torch.nn.Linear(1, 1).requires_grad_(swin_trains)
    model = SimpleNamespace(device=torch.device("cuda"), config=config, swin=swin)

    def tiles(gigabytes, precision, words=28):
        card = SimpleNamespace(total_memory=gigabytes * 1e9)
        with (
            mock.patch("torch.cuda.get_device_properties", return_value=card),
            mock.patch("torch.cuda.is_bf16_supported", return_value=precision == "bf16"),
        ):
            return devices.micro_batch(model, (1333, 800), words, None)

    assert tiles(16, "fp32") == 1 or tiles(16, "fp32") * fp32 < 0.7 * 16
    assert 0.2 * 80 < tiles(80, "bf16") * bf16 < 0.7 * 80
    assert tiles(800, "fp32") < tiles(800, "bf16", words=256) < tiles(800, "bf16")


def test_a_run_says_where_it_computes(scenes, tmp_path, capsys):
    train_only(data=scenes, weights="nano", max_steps=1, batch_size=1, out=tmp_path)
    assert "on cpu in fp32, with --micro-batch 47" in capsys.readouterr().out


def test_bert_has_one_precision(scenes, tmp_path):
    forward, reduced = BertModel.forward, []

    def spy(*args, **kwargs):
        reduced.append(torch.is_autocast_enabled("cpu"))
        return forward(*args, **kwargs)

    flags = {"data": scenes, "weights": "nano", "precision": "bf16", "tile": 128}
    with mock.patch.object(BertModel, "forward", spy):
        train_only(**flags, max_steps=1, batch_size=1, out=tmp_path / "run")
        evaluate(**flags, subset=1, out=tmp_path / "score")
    assert reduced and not any(reduced)
