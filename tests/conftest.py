import functools
import os
import random
import shutil
from unittest import mock

import pytest
import torch
from helpers import train, write_stand_in
from hypothesis import settings

import mpi
from mpi.data.scenes import write_scenes

# Two test processes share the machine, and so do the commands and notebooks that they start.
torch.set_num_threads(max(1, torch.get_num_threads() // 2))
os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def on_the_cpu():
    """Runs repeat bit for bit only there. test_devices.py uses the GPU, if there is one."""
    with mock.patch("mpi.devices.start", return_value=torch.device("cpu")):
        yield


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The path of full-size stand-in weights, by Swin size and layout."""
    folder = tmp_path_factory.mktemp("weights")
    yield functools.cache(lambda *kind: write_stand_in(folder / "-".join(kind), *kind))
    shutil.rmtree(folder)  # several gigabytes


@pytest.fixture
def nano():
    return mpi.load("nano")


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), {"train": 8, "val": 3}, seed=9)


@pytest.fixture(scope="session")
def run(tmp_path_factory, scenes):
    """The folder of a short MPI run on nano."""
    out = tmp_path_factory.mktemp("run")
    train(data=scenes, weights="nano", max_steps=6, batch_size=3, out=out)
    return out
