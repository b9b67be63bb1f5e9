"""`--strategy`. The workers are real processes, which talk to each other on loopback alone."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tiny_job
from example_runs import metrics_in, run

EXAMPLE = tiny_job


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("alone")
    assert run(tiny_job, f"--output_dir={directory}") == 0
    return directory


def assert_same_training(directory, other):
    found, due = (keras.models.load_model(d / "model.keras") for d in (directory, other))
    for a, b in zip(*([*m.weights, *m.optimizer.variables] for m in (found, due)), strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), atol=2e-5, err_msg=a.path)
    histories = (metrics_in(d)["history"] for d in (directory, other))
    for epoch, expected in zip(*histories, strict=True):
        assert epoch | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, rel=1e-5)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextlib.contextmanager
def two_workers(directory, environments):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
    command = [sys.executable, tiny_job.__file__, "--strategy=multi-worker"]
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with contextlib.ExitStack() as stack:
        workers = []
        for index, environment in enumerate(environments):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            worker = subprocess.Popen(
                [*command, f"--output_dir={directory / 'out'}"],
                env={**inherited, **environment, "TF_CONFIG": config},
                stdout=stack.enter_context((directory / f"{index}.log").open("w")),
                stderr=subprocess.STDOUT,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        yield workers


@pytest.mark.slow
def test_two_workers_match_one_process_even_after_one_is_killed(alone, tmp_path):
    log = tmp_path / "0.log"
    with two_workers(tmp_path, [{}, {"DIE_IN_EPOCH": "3"}]) as (chief, other):
        assert other.wait(300) == -signal.SIGKILL, (tmp_path / "1.log").read_text()
        assert chief.wait(300) == 1
    assert "A worker was lost" in log.read_text()
    assert not (tmp_path / "out/metrics.json").exists()

    noise = [tmp_path / f"{index}.npy" for index in range(2)]
    with two_workers(tmp_path, [{"NOISE_FILE": str(path)} for path in noise]) as workers:
        assert [worker.wait(300) for worker in workers] == [0, 0], log.read_text()
    assert "Resuming after epoch 2 of 4" in log.read_text()
    assert_same_training(tmp_path / "out", alone)
    first, second = map(np.load, noise)
    assert first.size == 8 and (first != second).all()


@pytest.mark.slow
def test_two_local_replicas_match_one(alone, tmp_path):
    assert run(tiny_job, f"--output_dir={tmp_path}", "--strategy=Mirrored") == 0
    assert_same_training(tmp_path, alone)
    history = metrics_in(alone)["history"]
    assert history[-1]["loss"] < history[0]["loss"] - 0.1


def test_a_batch_must_divide_among_the_replicas(tmp_path, error_of):
    line = error_of(f"--output_dir={tmp_path}", "--strategy=mirrored", "--batch_size=5")
    assert "--batch_size=5 must be a multiple of the number of replicas, 2" in line


@pytest.mark.parametrize("config", ["", "{", '{"cluster": {"worker": []}, "task": {}}'])
def test_workers_need_their_cluster(config, tmp_path, monkeypatch, error_of):
    monkeypatch.setenv("TF_CONFIG", config)
    assert "in TF_CONFIG" in error_of(f"--output_dir={tmp_path}", "--strategy=multi-worker")


@pytest.mark.parametrize(
    "flags", ["--strategy=tpu", "--strategy=tpu --tpu=", "--strategy=tpu --tpu=name", "--tpu=local"]
)
def test_a_tpu_is_never_looked_for(flags, tmp_path, monkeypatch, error_of):
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", pytest.fail)
    assert "--tpu=" in error_of(f"--output_dir={tmp_path}", *flags.split(), status=2)
