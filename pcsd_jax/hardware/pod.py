"""Joins the hosts of a pod, exchanges values between them, and stops them together."""

import contextlib
import json
import logging
import os
import pickle
import re
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax._src.distributed import global_state  # the only way to the hosts' key-value store
from jax.experimental import multihost_utils

from pcsd_jax.errors import Stopped, UserError, as_user_error

T = TypeVar("T")


def is_leader() -> bool:
    return jax.process_index() == 0


def exchange(value: T) -> list[T]:
    """Every host's value, in the hosts' order. All hosts must call this at the same point."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    # Each size is compiled once, so sizes are rounded up to a power of two. Pickle ignores the padding.
    padded = np.pad(data, (0, 2 ** longest.bit_length() - len(data)))
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


class StopRequest:
    """Turns SIGTERM, SIGHUP and Ctrl-C into a flag, so that the run can stop where nothing is lost."""

    requested = 0  # The number of the signal that came, or 0.

    def check(self) -> None:
        """Raises Stopped on all hosts if any has had a signal. All hosts must call this at the same point."""
        if signal_number := max(exchange(self.requested)):
            raise Stopped(signal_number)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, frame: Any) -> None:
            if self.requested and number == signal.SIGINT:
                raise KeyboardInterrupt  # A second Ctrl-C does not wait for a save.
            self.requested = number

        before = {number: signal.signal(number, note) for number in _stop_signals()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _stop_signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():  # Python lets only that thread handle signals.
        return []
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup, a closed terminal must not stop the run.
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


FAILURE = "pcsd/failure"  # the key under which a host tells the others why it stopped


def join() -> None:
    """Waits for the other hosts, if $PCSD_COORDINATOR says that there are some."""
    place = place_in_pod(os.environ)
    if not place or jax.distributed.is_initialized():
        return
    seconds = place["initialization_timeout"]

    def give_up() -> None:
        advice = "Start the same command on all, check that they reach the coordinator, or raise PCSD_JOIN_SECONDS."
        print(f"error: Not every host joined within {seconds} s. {advice}", file=sys.stderr, flush=True)
        os._exit(UserError.exit_status)

    # JAX's preemption service would swallow SIGTERM, which the run needs in order to stop cleanly.
    jax.config.update("jax_enable_preemption_service", False)
    # JAX's own timeout aborts the process without a useful message, so it is set to come after this one.
    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        jax.distributed.initialize(**place | {"initialization_timeout": seconds + 60})
    except ValueError as error:
        raise UserError(
            f"JAX found no pod here ({error}). Set PCSD_COORDINATOR=HOST:PORT, PCSD_HOSTS and PCSD_HOST_INDEX."
        ) from error
    finally:
        timer.cancel()
    if not is_leader():
        logging.getLogger("pcsd_jax").setLevel(logging.WARNING)


def place_in_pod(variables: Mapping[str, str]) -> dict[str, Any]:
    """The arguments of `jax.distributed.initialize`, from environment variables. A host that is alone gets none."""

    def number(name: str, allowed: range, default: str = "") -> int:
        text = variables.get(name, default)
        if not (re.fullmatch(r"[0-9]{1,9}", text) and int(text) in allowed):
            raise UserError(f"{name} is {text!r}. Make it a whole number from {allowed[0]} to {allowed[-1]}.")
        return int(text)

    address = variables.get("PCSD_COORDINATOR", "")
    if not any(variables.get(name) for name in ("PCSD_COORDINATOR", "PCSD_HOSTS", "PCSD_HOST_INDEX")):
        return {}
    timeout = {"initialization_timeout": number("PCSD_JOIN_SECONDS", range(1, 86_401), "300")}
    if address == "auto":
        return timeout | _gpus_of_task(variables)
    match = re.fullmatch(r"\S+:([0-9]{1,5})", address)
    port = int(match[1]) if match else 0
    if not 0 < port < 2**16:
        raise UserError(f"PCSD_COORDINATOR is {address!r}. Make it host 0's HOST:PORT, or auto on a TPU or Slurm.")
    count = number("PCSD_HOSTS", range(1, 4097))
    index = number("PCSD_HOST_INDEX", range(count))
    if index == 0:
        _check_port(port)
    return timeout | {
        "coordinator_address": address,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def _gpus_of_task(variables: Mapping[str, str]) -> dict[str, Any]:
    """Under Slurm and Open MPI, JAX gives each task one GPU, however many its node has."""
    if "JAX_LOCAL_DEVICE_IDS" in variables:
        return {}
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in variables:
        tasks = float(variables["OMPI_COMM_WORLD_LOCAL_SIZE"])
    elif "SLURM_STEP_NUM_NODES" in variables and "SLURM_NTASKS" in variables:
        tasks = int(variables["SLURM_NTASKS"]) / int(variables["SLURM_STEP_NUM_NODES"])
    else:
        return {}
    if tasks == 1:
        return {"local_device_ids": []}  # An empty list hides no GPU.
    if tasks < (gpus := int(variables.get("SLURM_GPUS_ON_NODE", 0))):
        raise UserError(
            f"{tasks:g} tasks on a node would use only {tasks:g} of its {gpus} GPUs. Start one task for each node, "
            "with srun --ntasks-per-node=1."
        )
    return {}


def _check_port(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise UserError(f"Cannot listen on port {port}: {error}. Give another in PCSD_COORDINATOR.") from error


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Makes an error on one host end every host's process, with the same message and exit status.

    Otherwise the other hosts would wait for it forever in their next collective. The failing host writes its message
    into the coordinator's key-value store, and on every host a thread watches that key.
    """
    store = global_state.client
    if store is None:  # This is not a pod.
        yield
        return
    finished = threading.Event()
    exiting = threading.RLock()  # Whichever thread takes this first prints the host's one message.

    def exit_with(message: str, status: int) -> NoReturn:
        with exiting:
            print(f"error: {message}", file=sys.stderr, flush=True)
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                store.wait_at_barrier(FAILURE, 20_000)  # Gives every host 20 s to print its message.
            if global_state.service:  # The coordinator leaves last, because losing it makes the others abort.
                time.sleep(1)
            os._exit(status)  # The main thread may be stuck in a collective, where no exception reaches it.

    def watch() -> None:
        while not finished.wait(0.5):
            try:
                message, status = json.loads(store.key_value_try_get(FAILURE))
            except jax.errors.JaxRuntimeError:  # The key is absent, so no host has failed.
                continue
            exit_with(message, status)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except Stopped:  # All hosts raise this at the same point, so none is left waiting.
        raise
    except BaseException as error:
        # If the watcher is exiting already, this error only comes from a collective that the first failure broke.
        exiting.acquire()
        if problem := as_user_error(error):
            message, status = str(problem), problem.exit_status
        else:
            traceback.print_exc()
            message, status = repr(error), 1
        report = json.dumps([f"Host {jax.process_index()} stopped: {message}", status])
        store.key_value_set(FAILURE, report, allow_overwrite=True)
        exit_with(message, status)
    finally:
        finished.set()
        watcher.join()
