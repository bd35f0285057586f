import functools
import random
import shutil

import pytest
import torch
from helpers import write_vocabulary
from reference import synthetic_weights
from safetensors.torch import save_file

import mpi
from mpi.data.scenes import write_scenes


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The path of full-size stand-in weights, by Swin size and layout."""
    folder = tmp_path_factory.mktemp("weights")
    state = functools.lru_cache(1)(synthetic_weights.make_state_dict)

    @functools.cache
    def write(variant, layout):
        home = folder / f"{variant}-{layout}"
        write_vocabulary(home)
        if layout == "hub":
            save_file(
                synthetic_weights.to_hub_layout(state(variant), variant), home / "model.safetensors"
            )
            return home
        checkpoint = {"meta": {}, "state_dict": state(variant)}
        torch.save(checkpoint, home / "weights.pth", _use_new_zipfile_serialization=False)
        return home / "weights.pth"

    yield write
    shutil.rmtree(folder)  # several gigabytes


@pytest.fixture
def nano():
    return mpi.load("nano")


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), {"train": 8, "val": 3}, seed=9)
