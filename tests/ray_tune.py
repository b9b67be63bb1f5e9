"""The manual's Ray Tune snippet. `make test-ray` runs it, with no network but loopback."""

import os
import socket

import ray
from snippets import python_of


def test_ray_stops_the_poor_trial(tmp_path, monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run it with `make test-ray`."
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    ray.init(address="local", num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        namespace = {"__name__": "__main__"}
        exec(python_of("docs/insight.md", titles=("", "ray_tune")), namespace)
    finally:
        ray.shutdown()
    epochs = {
        r.config["learning_rate"]: r.metrics["training_iteration"] for r in namespace["results"]
    }
    assert epochs == {0.03: 6, 1e-6: 1}
