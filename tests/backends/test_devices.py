"""Several devices give one device's weights, however unequally they share the real positions."""

import functools
import os
import subprocess
import sys

import numpy as np
import on_devices
import pytest
from hand_loop import assert_same, only_jax, only_torch

on_one_device = functools.cache(on_devices.results)


def run(folder, *commands, **settings):
    env = os.environ | settings
    start = [sys.executable, on_devices.__file__, folder]
    processes = [subprocess.Popen([*start, *command], env=env) for command in commands]
    try:
        assert [process.wait(600) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.kill()
    return [list(np.load(folder / f"{rank}.npz").values()) for rank in range(len(commands))]


@only_jax
@pytest.mark.parametrize("way", ["data", "model"])
def test_keras_distribution(way, tmp_path):
    (found,) = run(tmp_path, [way], JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    assert_same(found, on_one_device(), 1e-4)


@only_torch
def test_distributed_data_parallel(tmp_path):
    commands = ["processes", "0"], ["processes", "1"]
    first, second = run(tmp_path, *commands, GLOO_SOCKET_IFNAME="lo", KERAS_TORCH_DEVICE="cpu")
    assert (first[0] != second[0]).any()
    for found in (first, second):
        assert_same(found[1:], on_one_device()[1:], 1e-4)
    due = on_devices.budgeted()
    for rank in range(2):
        assert_same(np.load(tmp_path / f"budgeted {rank}.npz").values(), due, 1e-4)
