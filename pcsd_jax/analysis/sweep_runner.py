"""Works through a sweep's runs in one process. Several processes may share the same runs."""

import contextlib
import gc
import logging
from collections.abc import Iterator, Sequence

import jax

from pcsd_jax.analysis.report import write_report
from pcsd_jax.analysis.robustness import write_analyses
from pcsd_jax.analysis.stored_runs import SWEEP_FILE
from pcsd_jax.analysis.sweeps import PlannedRun
from pcsd_jax.errors import UserError
from pcsd_jax.hardware import pod
from pcsd_jax.model.folder import find_folder, read_spec
from pcsd_jax.model.weights import TensorFiles
from pcsd_jax.runs import identity
from pcsd_jax.runs.folder import Workdir
from pcsd_jax.runs.lease import Busy
from pcsd_jax.runs.metrics import last_update
from pcsd_jax.training.environments import Environments
from pcsd_jax.training.evaluation import evaluate
from pcsd_jax.training.experiment import load_advantage, load_method, set_up
from pcsd_jax.training.loop import train

log = logging.getLogger(__name__)


def run_all(by_config: Sequence[Sequence[PlannedRun]], seeds: Sequence[int] = ()) -> list[str]:
    """Checks every setting, then finishes and reports each config's runs. Returns a message for each failed run.

    With `seeds`, the other seeds' runs are left to other processes, and the report waits for them.
    """
    for runs in by_config:
        check(runs, in_full=True)
    failures = []
    for runs in by_config:
        if failed := work_through([run for run in runs if not seeds or run.config.seed in seeds]):
            failures += failed
        else:
            conclude(runs)
    return failures


def check(runs: Sequence[PlannedRun], in_full: bool) -> None:
    """Finds now what would stop a later run. Only `in_full` needs the data, the model and the hardware."""
    fingerprints: dict[tuple[str, bool], dict[str, str]] = {}
    for run in runs:
        try:
            identity.check_unchanged(run.workdir, run.config, {})
            if run.trains and (reached := last_update(run.workdir)) > run.update:
                raise UserError(f"{run.workdir.path} has reached update {reached}. Raise train.updates to that.")
            # These checks are the same for all seeds, except that an earlier release may have held out other tasks.
            if (key := (run.name, run.workdir.is_started and identity.is_old(run.workdir))) not in fingerprints:
                _check_method(run)
                fingerprints[key] = _checked_inputs(run) if in_full else {}
            identity.check_unchanged(run.workdir, run.config, fingerprints[key])
        except UserError as error:
            raise type(error)(f"In the setting {run.name!r}: {error}") from error


def is_finished(run: PlannedRun) -> bool:
    """Whether the run has been evaluated after its last update, in the way that the sweep now asks for."""
    if not (run.workdir.path / SWEEP_FILE).exists():
        return False
    noted = run.workdir.read_json(SWEEP_FILE)
    # The first release noted neither splits nor repeats, and played every split once.
    evaluated = noted["finished_update"], noted.get("splits", []), noted.get("repeats", 1)
    return evaluated == (run.update, list(run.sweep.splits), run.sweep.repeats)


def describe(run: PlannedRun) -> str:
    """A dry run's line: how far the run is, its folder, and the fields that its row sets."""
    state = "finished" if is_finished(run) else "begun" if run.workdir.path.exists() else "new"
    values = " ".join(f"{name}={run.config[name]}" for name in run.sweep.settings.get(run.name, ()))
    return f"{state:9}{run.workdir.path}  {values if run.trains else '(untrained)'}"


def work_through(runs: Sequence[PlannedRun]) -> list[str]:
    """Finishes every run that no other process holds. One failure stops no other run; their messages are returned."""
    failures: dict[int, str] = {}
    for number, run in [*enumerate(runs, 1)] * 2:  # The second pass takes over from a process that has died meanwhile.
        if number in failures:
            continue
        with _claimed(run.workdir) as claimed:
            if not pod.exchange(claimed and not is_finished(run))[0]:
                continue
            log.info("\n=== Run %d of %d: %s, seed %d ===", number, len(runs), run.name, run.config.seed)
            try:
                _finish(run)
            except UserError as error:
                if jax.process_count() > 1:  # The other hosts may be in the middle of this run.
                    raise
                failures[number] = f"{run.workdir.path}: {error}"
                log.warning("%s failed: %s", run.workdir.path, error)
        _free_memory()
    return list(failures.values())


def conclude(runs: Sequence[PlannedRun]) -> None:
    """Writes the report and the analyses, once all runs have finished."""
    folder = runs[0].workdir.path.parent
    out = Workdir(folder / "report")
    all_finished = pod.is_leader() and all(is_finished(run) for run in runs)
    with _claimed(out) if all_finished else contextlib.nullcontext(False) as claimed:
        if not pod.exchange(claimed)[0]:
            log.info("Others have work left in %s. The last reports; if one was killed, run this again.", folder)
            return
        if pod.is_leader():
            for run in runs:  # The sweep's order or baselines may have been edited since a run finished.
                _note(run, run.update)
            log.info("\n%s", write_report([str(folder)], out))
        if analyzed := [run.workdir for run in runs if run.name == run.sweep.analyze]:
            log.info("%s", write_analyses(analyzed, out))  # They score episodes, which takes all of a pod's hosts.
        log.info("The tables and figures are in %s", out.path)


def _check_method(run: PlannedRun) -> None:
    load_advantage(run.config)
    saves_gaps = load_method(run.config).has_teacher and run.trains and run.config.log.groups > 0
    if run.name == run.sweep.analyze and not saves_gaps:
        raise UserError(
            "It saves no gaps to analyze. Let the sweep's `analyze` name a setting that trains with a teacher, and "
            "keep log.groups above 0."
        )


def _checked_inputs(run: PlannedRun) -> dict[str, str]:
    """Loads all that the run will train and be evaluated on, and returns its fingerprints."""
    config, sees_skills = run.config, load_method(run.config).student_sees_skills
    if run.trains:
        experiment = set_up(config, workdir=run.workdir)
        environments, fingerprints = experiment.environments, experiment.fingerprints()
    else:
        environments = Environments(config, run.workdir)
        tensors = TensorFiles(find_folder(config.model.path), read_spec(config.model.path))
        fingerprints = environments.fingerprints(sees_skills) | {"model": tensors.fingerprint()}
    for split in run.sweep.splits or environments.validation_splits:
        environments.split_fingerprints(split, run.sweep.untrained.get(run.name, sees_skills))
    return fingerprints


def _finish(run: PlannedRun) -> None:
    """Trains the run, or the rest of it, and evaluates it."""
    if run.code != identity.code_fingerprints(run.config):
        raise UserError("The run's code was edited while the sweep ran. Undo that, and run the same command again.")
    _note(run, None)
    if run.trains:
        train(run.config, str(run.workdir.path))
        _free_memory()
    elif pod.is_leader():
        identity.record(run.workdir, run.config, _checked_inputs(run), "")
    sweep, skills = run.sweep, () if run.trains else [run.sweep.untrained[run.name]]
    evaluate(
        str(run.workdir.path), sweep.splits, update=run.update, repeats=sweep.repeats, skills=skills, config=run.config
    )
    _note(run, run.update)


def _note(run: PlannedRun, finished_update: int | None) -> None:
    """Writes the run's place in the sweep, which the report reads, and the update after which it was evaluated."""
    facts = {
        "name": run.name,
        "place": run.sweep.rows.index(run.name),
        "trains": run.trains,
        "is_baseline": run.name in run.sweep.against,
        "compared_with": [second for first, second in run.sweep.comparisons if first == run.name],
        "splits": list(run.sweep.splits),
        "repeats": run.sweep.repeats,
        "finished_update": finished_update,
    }
    if pod.is_leader():
        run.workdir.write_json(SWEEP_FILE, facts)


def _free_memory() -> None:
    """Without this, JAX's caches would keep every run's compiled programs, and reference cycles its arrays."""
    jax.clear_caches()
    gc.collect()


@contextlib.contextmanager
def _claimed(workdir: Workdir) -> Iterator[bool]:
    """Whether this process got the folder. On a pod only host 0 tries, and the others follow its answer.

    Training takes the folder's own lock, so the sweep holds the lock of a folder inside it.
    """
    with contextlib.ExitStack() as stack:
        claimed = False
        if pod.is_leader():
            with contextlib.suppress(Busy):
                stack.enter_context(Workdir(workdir.path / ".sweep").claim())
                with workdir.claim():  # The train command may be at work there.
                    claimed = True
        yield claimed
