"""Works through a sweep's runs in one process. Several processes may share the same runs."""

import contextlib
import gc
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax

from pcsd_jax.analysis.report import write_report
from pcsd_jax.analysis.robustness import write_analyses
from pcsd_jax.analysis.stored_runs import SWEEP_FILE
from pcsd_jax.analysis.sweeps import PlannedRun
from pcsd_jax.errors import UserError
from pcsd_jax.hardware import pod
from pcsd_jax.model.folder import find_folder, read_spec
from pcsd_jax.model.weights import TensorFiles
from pcsd_jax.rollout.environments import Environments
from pcsd_jax.runs.folder import Busy, Workdir
from pcsd_jax.runs.identity import check_unchanged, code_fingerprints, record
from pcsd_jax.runs.metrics import last_update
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
    code = {str(run.workdir.path): code_fingerprints(run.config) for runs in by_config for run in runs}
    failures = []
    for runs in by_config:
        failed = work_through(of_seeds(runs, seeds), code)
        if not failed:
            conclude(runs)
        failures += failed
    return failures


def of_seeds(runs: Sequence[PlannedRun], seeds: Sequence[int]) -> list[PlannedRun]:
    return [run for run in runs if not seeds or run.config.seed in seeds]


def check(runs: Sequence[PlannedRun], in_full: bool) -> None:
    """Finds now what would stop a later run. Only `in_full` needs the data, the model and the hardware."""
    for run in runs:
        try:
            _check_folder(run)
            if run.config.seed == runs[0].config.seed:  # The rest is the same for all seeds.
                _check_method(run)
                if in_full:
                    _check_inputs(run, [other.workdir for other in runs if other.name == run.name])
        except UserError as error:
            raise type(error)(f"In the setting {run.name!r}: {error}") from error


def is_finished(run: PlannedRun) -> bool:
    """Whether the run has been evaluated after its last update, in the way that the sweep now asks for."""
    if not (run.workdir.path / SWEEP_FILE).exists():
        return False
    noted = run.workdir.read_json(SWEEP_FILE)
    # The first release noted neither splits nor repeats, and played every split once.
    evaluated = noted["finished_update"], tuple(noted.get("splits", ())), noted.get("repeats", 1)
    return evaluated == (run.update, run.splits, run.repeats)


def describe(run: PlannedRun, fields: Iterable[str]) -> str:
    """A dry run's line: how far the run is, its folder, and its values of `fields`."""
    if is_finished(run):
        state = "finished"
    elif run.workdir.path.exists():
        state = "begun"
    else:
        state = "new"
    values = " ".join(f"{name}={run.config[name]}" for name in fields)
    return f"{state:9}{run.workdir.path}  {values if run.trains else '(untrained)'}"


def work_through(runs: Sequence[PlannedRun], code: Mapping[str, Mapping[str, str]] | None = None) -> list[str]:
    """Finishes every run that no other process holds. One failure stops no other run; their messages are returned.

    `runs` are those of one config. `code` holds the user's Python files as they were when the sweep began.
    """
    failures: dict[str, str] = {}
    for _ in range(2):  # The second pass takes over the runs of a process that has died meanwhile.
        for number, run in enumerate(runs, 1):
            path = str(run.workdir.path)
            if path in failures:
                continue
            with _claimed(run.workdir) as claimed:
                if not _as_leader_decides(claimed and not is_finished(run)):
                    continue
                log.info("\n=== Run %d of %d: %s, seed %d ===", number, len(runs), run.name, run.config.seed)
                try:
                    _check_not_edited(run, code or {})
                    _finish(run)
                except UserError as error:
                    if jax.process_count() > 1:  # The other hosts may be in the middle of this run.
                        raise
                    log.warning("%s failed: %s", path, error)
                    failures[path] = str(error)
            _free_memory()
    return [f"{path}: {message}" for path, message in failures.items()]


def conclude(runs: Sequence[PlannedRun]) -> None:
    """Writes the report and the analyses, once all runs have finished."""
    folder = runs[0].workdir.path.parent
    out = Workdir(folder / "report")
    all_finished = pod.is_leader() and all(is_finished(run) for run in runs)
    with _claimed(out) if all_finished else contextlib.nullcontext(False) as claimed:
        if not _as_leader_decides(claimed):
            log.info("Other processes have work left in %s. The one that ends last reports.", folder)
            return
        if pod.is_leader():
            for run in runs:  # The sweep's order or baselines may have been edited since a run finished.
                _note(run, run.update)
            log.info("\n%s", write_report([str(folder)], out))
        analyzed = [run.workdir for run in runs if run.is_analyzed]
        if analyzed:  # The analyses score episodes, which takes all of a pod's hosts.
            log.info("%s", write_analyses(analyzed, out))
        log.info("The tables and figures are in %s", out.path)


def _check_folder(run: PlannedRun) -> None:
    check_unchanged(run.workdir, run.config, {})
    if run.trains and (reached := last_update(run.workdir)) > run.update:
        raise UserError(f"{run.workdir.path} has reached update {reached}. Raise train.updates to that.")


def _check_method(run: PlannedRun) -> None:
    config = run.config
    method = load_method(config)
    load_advantage(config)
    saves_gaps = run.trains and method.has_teacher and config.log.groups > 0
    if run.is_analyzed and not saves_gaps:
        raise UserError(
            "It saves no gaps to analyze. Let the sweep's `analyze` name a setting that trains with a teacher, and "
            "keep log.groups above 0."
        )


def _check_not_edited(run: PlannedRun, code: Mapping[str, Mapping[str, str]]) -> None:
    if code[str(run.workdir.path)] != code_fingerprints(run.config):
        raise UserError("The run's code was edited while the sweep ran. Undo that, and run the same command again.")


def _check_inputs(run: PlannedRun, seeds: Sequence[Workdir]) -> None:
    environments = Environments(run.config)
    for split in run.splits or environments.environment.validation_splits:
        for task in environments.tasks(split):
            if any(run.skills) or load_method(run.config).student_sees_skills:
                environments.skills_for(task)
    fingerprints = _fingerprints(run)
    for workdir in seeds:
        if workdir.is_started:
            check_unchanged(workdir, workdir.config(), fingerprints)


def _fingerprints(run: PlannedRun) -> dict[str, str]:
    if run.trains:
        return set_up(run.config, workdir=run.workdir).fingerprints()
    tensors = TensorFiles(find_folder(run.config.model.path), read_spec(run.config.model.path))
    sees_skills = load_method(run.config).student_sees_skills
    return Environments(run.config).fingerprints(sees_skills) | {"model": tensors.fingerprint()}


def _finish(run: PlannedRun) -> None:
    """Trains the run, or the rest of it, and evaluates it."""
    _note(run, None)
    if run.trains:
        train(run.config, str(run.workdir.path))
        _free_memory()
    elif pod.is_leader():
        record(run.workdir, run.config, _fingerprints(run), "")
    evaluate(run.workdir.path, run.splits, update=run.update, repeats=run.repeats, skills=run.skills, config=run.config)
    _note(run, run.update)


def _note(run: PlannedRun, finished_update: int | None) -> None:
    """Writes the run's place in the sweep, which the report reads, and the update after which it was evaluated."""
    facts = {
        "name": run.name,
        "place": run.place,
        "trains": run.trains,
        "is_baseline": run.is_baseline,
        "compared_with": run.compared_with,
        "splits": run.splits,
        "repeats": run.repeats,
        "finished_update": finished_update,
    }
    if pod.is_leader():
        run.workdir.write_json(SWEEP_FILE, facts)


def _free_memory() -> None:
    """Without this, JAX's caches would keep every run's compiled programs, and reference cycles its arrays."""
    jax.clear_caches()
    gc.collect()


def _as_leader_decides(decision: bool) -> bool:
    """Host 0's decision, on every host."""
    return pod.exchange(decision)[0]


@contextlib.contextmanager
def _claimed(workdir: Workdir) -> Iterator[bool]:
    """Whether this process got the folder. On a pod only host 0 tries.

    Training takes the folder's own lock, so the sweep holds the lock of a folder inside it.
    """
    if not pod.is_leader():
        yield False
        return
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(Workdir(workdir.path / ".sweep").claim())
            with workdir.claim():  # The train command may be at work there.
                claimed = True
        except Busy:
            claimed = False
        yield claimed
