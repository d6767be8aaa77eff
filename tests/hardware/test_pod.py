"""Two real processes with two CPU devices each, against one process with four."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from chat_models import write_chat_model
from tiny import ROOT, reproducible

from pcsd_jax.errors import UserError
from pcsd_jax.hardware.pod import place_in_pod
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.metrics import read_metrics


def start_pod(commands, hosts=None, seconds=120):
    """A process with two CPU devices for each list of arguments to Python."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "PCSD_COORDINATOR": address,
        "PCSD_HOSTS": str(hosts or len(commands)),
        "PCSD_JOIN_SECONDS": str(seconds),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return [
        subprocess.Popen([sys.executable, *map(str, command)], env=env | {"PCSD_HOST_INDEX": str(index)}, **pipes)
        for index, command in enumerate(commands)
    ]


def finish(processes, timeout=600):
    try:
        outputs = [process.communicate(timeout=timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [subprocess.CompletedProcess(x.args, x.returncode, *out) for x, out in zip(processes, outputs, strict=True)]


@pytest.fixture
def train(tiny_model):
    """Gives a run's command. The two hosts get unequal shares of its 3 tasks and 7 validation episodes."""
    command = [ROOT / "launch/train.py", f"--config={ROOT}/tests/corridor/config.py", "--config.eval.episodes=7"]
    return lambda workdir, *flags: [*command, f"--config.model.path={tiny_model}", f"--workdir={workdir}", *flags]


def run_alone(command):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    result = subprocess.run([sys.executable, *command], env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_same_metrics(first, second):
    for ours, theirs in zip(read_metrics(Workdir(first)), read_metrics(Workdir(second)), strict=True):
        names = [name for name in ours | theirs if not name.startswith(("time/", "speed/", "hardware/"))]
        assert {x: ours[x] for x in names} == pytest.approx({x: theirs[x] for x in names}, rel=1e-3, abs=1e-5)


def assert_all_say(results, words):
    for result in results:
        assert result.returncode == 2, result.stderr
        assert words in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["pmap", "fsdp"])
def test_two_hosts_train_as_one_does_and_one_resumes_their_run(train, tmp_path, parallel):
    layout, longer = f"--config.parallel={parallel}", "--config.train.updates=3"
    leader, other = finish(start_pod([train(tmp_path / "pod", layout)] * 2))
    assert (leader.returncode, other.returncode) == (0, 0), leader.stderr + other.stderr
    assert "4 × cpu" in leader.stdout and "update 2/2" in leader.stdout and "update" not in other.stdout
    assert "Resuming after update 2" in run_alone(train(tmp_path / "pod", layout, longer))

    run_alone(train(tmp_path / "alone", layout, longer))
    assert all(row["grad_norm"] > 0 for row in read_metrics(Workdir(tmp_path / "alone"))[1:])
    assert_same_metrics(tmp_path / "pod", tmp_path / "alone")


@pytest.mark.slow
def test_two_hosts_distil_the_whole_distribution_of_a_live_teacher_as_one_does(train, tmp_path):
    flags = "--config.method=sdft", "--config.teacher=live"
    leader, other = finish(start_pod([train(tmp_path / "pod", *flags)] * 2))
    assert (leader.returncode, other.returncode) == (0, 0), leader.stderr + other.stderr
    run_alone(train(tmp_path / "alone", *flags))
    assert read_metrics(Workdir(tmp_path / "pod"))[-1]["loss/distillation"] > 0
    assert_same_metrics(tmp_path / "pod", tmp_path / "alone")


@pytest.mark.slow
def test_two_hosts_resume_their_own_run(train, tmp_path, monkeypatch):
    """With JAX 0.12.1 this hangs if host 0 may load the programs that it compiled the first time."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    for updates in (1, 2):
        leader, other = finish(start_pod([train(tmp_path / "run", f"--config.train.updates={updates}")] * 2))
        assert (leader.returncode, other.returncode) == (0, 0), leader.stderr + other.stderr
    assert "Resuming after update 1" in leader.stdout
    assert [row["update"] for row in read_metrics(Workdir(tmp_path / "run"))] == [0, 1, 2]
    assert not list(tmp_path.glob("compiled/*"))


@pytest.mark.slow
def test_two_hosts_resume_refilling_and_a_curriculum_exactly(train, tmp_path):
    def metrics_after_training(workdir):
        source = f"--config.rollout.task_source={ROOT}/docs/examples/curriculum.py:Curriculum"
        flags = ["--config.rollout.refill_rounds=2", "--config.train.updates=5", "--config.checkpoint.keep=5"]
        leader, other = finish(start_pod([train(workdir, source, *flags)] * 2))
        assert (leader.returncode, other.returncode) == (0, 0), leader.stderr + other.stderr
        return leader.stdout, [reproducible(row) for row in read_metrics(Workdir(workdir))]

    _, whole = metrics_after_training(tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    for update in "345":
        shutil.rmtree(tmp_path / "cut/checkpoints" / update)
    printed, resumed = metrics_after_training(tmp_path / "cut")
    assert "Resuming after update 2" in printed and resumed == whole
    assert whole[3]["tasks/seen"] > 3 and sum(row["refill/extra_episodes"] for row in whole[3:]) > 0


@pytest.mark.slow
def test_sigterm_to_one_host_stops_both_with_a_checkpoint(train, tmp_path):
    processes = start_pod([train(tmp_path, "--config.train.updates=500", "--config.checkpoint.every=0")] * 2)
    for line in processes[0].stdout:
        if line.startswith("update 1/"):
            processes[1].send_signal(signal.SIGTERM)
            break
    results = finish(processes)
    assert [result.returncode for result in results] == [128 + signal.SIGTERM] * 2, results
    (saved,) = (tmp_path / "checkpoints").glob("[0-9]*")
    assert f"Stopped after update {saved.name}." in results[0].stdout


@pytest.mark.slow
def test_a_missing_host_gives_a_message(train, tmp_path):
    assert_all_say(finish(start_pod([train(tmp_path)] * 2, hosts=3, seconds=5)), "Not every host joined within 5 s")


@pytest.mark.slow
def test_an_error_on_the_leader_alone_stops_the_other_host(train, tmp_path):
    with Workdir(tmp_path).claim():
        results = finish(start_pod([train(tmp_path)] * 2))
    assert_all_say(results, "Another run is using")
    assert "Host 0 stopped" in results[1].stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "flags", "words"), [("b", [], "Host 1 does not see"), ("a", ["--config.seed=1"], "differ in: seed")]
)
def test_hosts_with_other_workdirs_or_settings_are_caught_at_the_start(train, tmp_path, folder, flags, words):
    assert_all_say(finish(start_pod([train(tmp_path / "a"), train(tmp_path / folder, *flags)])), words)
    assert not list(tmp_path.glob("*/config.json"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PCSD_COORDINATOR", ""),
        ("PCSD_COORDINATOR", "localhost"),
        ("PCSD_COORDINATOR", "localhost:70000"),
        ("PCSD_HOSTS", "two"),
        ("PCSD_HOST_INDEX", "2"),
        ("PCSD_JOIN_SECONDS", "0"),
    ],
)
def test_a_bad_place_in_the_pod_is_named(name, value):
    good = {"PCSD_COORDINATOR": "localhost:1234", "PCSD_HOSTS": "2", "PCSD_HOST_INDEX": "1"}
    assert place_in_pod(good)["cluster_detection_method"] == "deactivate"
    with pytest.raises(UserError, match=f"{name} is"):
        place_in_pod(good | {name: value})


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(UserError, match="Cannot listen"):
        address = f"127.0.0.1:{server.getsockname()[1]}"
        place_in_pod({"PCSD_COORDINATOR": address, "PCSD_HOSTS": "2", "PCSD_HOST_INDEX": "0"})


LISTENS = """
import os, jax, psutil
from pcsd_jax.hardware import pod
pod.join()
pod.join()
with pod.failing_together(), pod.failing_together():
    print({x.laddr.ip.removeprefix("::ffff:") for x in psutil.Process().net_connections() if x.status == "LISTEN"})
"""


def test_the_coordinator_listens_only_on_the_address_given():
    (result,) = finish(start_pod([["-c", LISTENS]]))
    assert result.stdout == "{'127.0.0.1'}\n", result.stderr


def slurm(tasks, nodes):
    step = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "PROCID": 0, "LOCALID": 0, "GPUS_ON_NODE": 8}
    step |= {"NTASKS": tasks, "STEP_NUM_NODES": nodes}
    return {"PCSD_COORDINATOR": "auto"} | {f"SLURM_{name}": str(value) for name, value in step.items()}


def test_jax_hides_no_gpu_from_the_only_task_of_a_slurm_node():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    loopback = {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    source = (
        "import jax, pcsd_jax.hardware.pod as pod; pod.join(); print(jax.config.values['jax_cuda_visible_devices'])"
    )
    env = os.environ | slurm(1, 1) | loopback
    done = subprocess.run([sys.executable, "-c", source], env=env, capture_output=True, text=True, timeout=120)
    assert done.stdout == "all\n", done.stderr


def test_slurms_tasks_use_every_gpu_or_are_refused():
    assert place_in_pod(slurm(2, 2))["local_device_ids"] == []
    assert place_in_pod({"PCSD_COORDINATOR": "auto", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"})["local_device_ids"] == []
    assert "local_device_ids" not in place_in_pod(slurm(16, 2))  # JAX gives each task its own.
    assert "local_device_ids" not in place_in_pod(slurm(4, 2) | {"JAX_LOCAL_DEVICE_IDS": "0,1,2,3"})
    with pytest.raises(UserError, match=r"only 2 of its 8 GPUs.*ntasks-per-node=1"):
        place_in_pod(slurm(4, 2))


@pytest.mark.slow
def test_two_hosts_train_an_agent_as_one_does(tmp_path):
    model, rows = write_chat_model(tmp_path / "model"), tmp_path / "rows.csv"
    rows.write_text("question,answer\n" + "".join(f"{n}+{n}?,{2 * n}\n" for n in range(10)))
    fields = f"""model.path={model} env.train_data={rows} env.agent={ROOT}/tests/plain_agents.py:three_calls
        rollout.tasks=3 rollout.group_size=4 rollout.slots=2 rollout.max_prompt_tokens=160 rollout.max_response_tokens=6
        train.updates=1 train.micro_tokens=256 train.length_step=64 eval.episodes=3 eval.temperature=1 env.actors=1"""
    command = [ROOT / "launch/train.py", "--config=agent", *(f"--config.{field}" for field in fields.split())]
    leader, other = finish(start_pod([[*command, f"--workdir={tmp_path / 'pod'}"]] * 2))
    assert (leader.returncode, other.returncode) == (0, 0), leader.stderr + other.stderr
    run_alone([*command, f"--workdir={tmp_path / 'alone'}"])
    assert read_metrics(Workdir(tmp_path / "pod"))[-1]["train/turns"] == 3
    assert_same_metrics(tmp_path / "pod", tmp_path / "alone")
