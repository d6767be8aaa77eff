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
from jax.experimental import multihost_utils

from pcsd_jax.errors import Stopped, UserError, as_user_error, gist
from pcsd_jax.hardware.signals import on_stop_signals

T = TypeVar("T")
FAILURE = "pcsd/failure"  # Under this key a host tells the others why it stopped.


def is_leader() -> bool:
    return jax.process_index() == 0


def exchange(value: T) -> list[T]:
    """Returns every host's value, in the hosts' order. All hosts must call this at the same point."""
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

    def listening(self) -> contextlib.AbstractContextManager:
        def note(number: int) -> None:
            if self.requested and number == signal.SIGINT:
                raise KeyboardInterrupt  # A second Ctrl-C does not wait for a save.
            self.requested = number

        return on_stop_signals(note)


def join() -> None:
    """Waits for the other hosts, if $PCSD_COORDINATOR says that there are some."""
    if jax.distributed.is_initialized() or not (place := place_in_pod(os.environ)):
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
    except RuntimeError as error:
        raise UserError(f"This host cannot join the pod ({gist(error)}). Start the run before you use JAX.") from error
    finally:
        timer.cancel()
    if not is_leader():
        logging.getLogger("pcsd_jax").setLevel(logging.WARNING)


def place_in_pod(variables: Mapping[str, str]) -> dict[str, Any]:
    """Reads the arguments of `jax.distributed.initialize` from environment variables. A lone host gets none."""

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
    if not (match and 0 < int(match[1]) < 2**16):
        raise UserError(f"PCSD_COORDINATOR is {address!r}. Make it host 0's HOST:PORT, or auto on a TPU or Slurm.")
    count = number("PCSD_HOSTS", range(1, 4097))
    index = number("PCSD_HOST_INDEX", range(count))
    # JAX would listen on every interface. The hosts unpickle each other's data, so nobody else may reach the port.
    listens_on = variables.get("JAX_COORDINATOR_BIND_ADDRESS", address)
    if index == 0:
        _check_can_listen(listens_on)
    return timeout | {
        "coordinator_address": address,
        "coordinator_bind_address": listens_on,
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


def _check_can_listen(address: str) -> None:
    """JAX crashes without a message if it cannot."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        raise UserError(
            f"Cannot listen on {address}: {error}. Give an address of host 0 and a free port in PCSD_COORDINATOR."
        ) from error


_watching = threading.Lock()  # The outermost `failing_together` holds this.


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Makes an error on one host end every host's process, with the same message and exit status.

    Otherwise the other hosts would wait for it forever in their next collective. The failing host writes its message
    into the coordinator's key-value store, and on every host a thread watches that key.
    """
    if not jax.distributed.is_initialized() or not _watching.acquire(blocking=False):
        yield
        return
    from jax._src.distributed import global_state  # JAX has no public way to the store, and only a pod needs it.

    store: Any = global_state.client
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
        _watching.release()
