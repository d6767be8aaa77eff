"""Two hosts with different amounts of work stay in step, and sample what one host would."""

import json
import os
import socket
import subprocess
import sys

import pytest
from tiny import ROOT

HOST = """
import dataclasses, json, sys
import jax, numpy as np
port, host, hosts = map(int, sys.argv[1:])
if hosts > 1:
    jax.distributed.initialize(
        f"127.0.0.1:{port}", hosts, host,
        cluster_detection_method="deactivate", coordinator_bind_address=f"127.0.0.1:{port}",
    )
from tiny import noisy_params, sample, tiny_spec
from pcsd_jax.hardware.layout import Layout
from pcsd_jax.hardware.compiling import compile_all
from pcsd_jax.hardware.devices import CHOICES
from pcsd_jax.model.layers import Compute
from pcsd_jax.model.logprobs import LanguageModel
from pcsd_jax.sampling.sampler import Request, Sampler, SamplerShape

CHOICES["cpu"] = dataclasses.replace(CHOICES["cpu"], launch_blocks=hosts > 1)  # as on a pod of GPUs
spec = dataclasses.replace(tiny_spec(), vocab=400)
layout, variables = Layout(jax.devices(), "fsdp"), {"params": noisy_params(spec)}
targets = layout.sharded_shapes(variables)
place = lambda x, target: jax.make_array_from_callback(x.shape, target.sharding, x.__getitem__)
variables = jax.tree.map(place, variables, targets)
model = LanguageModel(spec, Compute(), 400)
sampler = Sampler(model, (), SamplerShape(2, 60, 20, 3), layout, Layout(jax.local_devices()))
compile_all(sampler.calls(targets))
tags = range(9) if hosts == 1 else [range(2), range(2, 9)][host]
requests = [Request(tag, np.arange(50, dtype=np.int32) + tag // 2, (tag,), 4 + 2 * tag) for tag in tags]
print(json.dumps([response.ids.tolist() for response in sample(sampler, variables, requests, 1.0)[0]]))
"""


@pytest.mark.slow
def test_two_hosts_sample_what_one_does():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def start(host, hosts):
        path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
        env = os.environ | {"JAX_NUM_CPU_DEVICES": str(hosts), "PYTHONPATH": path}
        command = [sys.executable, "-c", HOST, str(port), str(host), str(hosts)]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)

    processes = [start(0, 2), start(1, 2), start(0, 1)]
    try:
        first, second, alone = (json.loads(x.communicate(timeout=400)[0].splitlines()[-1]) for x in processes)
    finally:
        for process in processes:
            process.kill()
    assert first + second == alone and len(alone) == 9
