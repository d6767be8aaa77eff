"""The stages of an update. Each takes values and returns new ones; `loop.py` puts them in order."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.episodes import Episode, ScoredTurn, TokenReport, Turn, summarise, turns_of
from pcsd_jax.hardware.pod import StopRequest
from pcsd_jax.learning.packing import Row
from pcsd_jax.learning.samples import sample_of
from pcsd_jax.learning.scoring import Scorer, Teacher
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.objective import methods
from pcsd_jax.objective.methods import Credit, Update
from pcsd_jax.rollout.player import Player
from pcsd_jax.rollout.task_source import Job, Played, play_update, validation_jobs
from pcsd_jax.runs.checkpoints import Snapshot, moved_average
from pcsd_jax.training.experiment import Experiment
from pcsd_jax.training.generation import Writer
from pcsd_jax.training.playing import open_player
from pcsd_jax.training.programs import Programs

Metrics = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Trainer:
    experiment: Experiment
    programs: Programs
    player: Player
    teacher: Teacher
    writer: Writer
    frozen: Variables  # The initial model, which is the KL reference and LoRA's base. Empty if nothing needs it.
    frozen_teacher: Variables  # Used with teacher=frozen.

    @property
    def config(self) -> ConfigDict:
        return self.experiment.config

    def play(self, snapshot: Snapshot) -> Played:
        """Draws the next update's tasks, and plays a group of episodes of each."""
        play = functools.partial(self._play, snapshot, temperature=self.config.rollout.temperature, name="train")
        tasks, source = self.experiment.tasks("train"), self.experiment.task_source
        return play_update(play, tasks, source, snapshot.task_state, self.config, snapshot.update + 1)

    def begin(self, snapshot: Snapshot) -> Update:
        """What the method is given in the next update."""
        number, chat = snapshot.update + 1, self.experiment.chat
        state = json.loads(snapshot.method_state) if snapshot.method_state else None
        generate = self.writer.for_update(self.policy(snapshot), number)
        return Update(number, self.config, self.experiment.skills_for, state, generate, chat.text, chat.reply_ids)

    def score(self, snapshot: Snapshot, episodes: Sequence[Episode], update: Update) -> list[Episode]:
        """Adds advantages, and the old policy's, the reference's and the teacher's log-probs."""
        episodes = methods.with_advantages(episodes, self.experiment.advantage, self.config)
        turns, old_policy = turns_of(episodes), self.programs.old_policy
        needs_reference = self.experiment.method.needs_reference(self.config)
        ref_logp = _logp(self.programs.reference, self.frozen, turns) if needs_reference else {}
        old_logp = _logp(old_policy, self.policy(snapshot), turns) if old_policy else {x: x.sampler_logp for x in turns}

        def with_logp(turn: Turn) -> ScoredTurn:
            return ScoredTurn.of(turn, old_logp=old_logp[turn], ref_logp=ref_logp.get(turn))

        # The method chooses the teacher's contexts only now, so that it can go by the other scores.
        episodes = [episode.map_turns(with_logp) for episode in episodes]
        contexts = methods.teacher_views(self.experiment.method, episodes, update)
        if not contexts:
            return episodes
        views = self.teacher.score(self.teacher_weights(snapshot), contexts)  # type: ignore[arg-type]
        return [x.map_turns(lambda turn: dataclasses.replace(turn, views=views.get(turn, {}))) for x in episodes]

    def credit(self, episodes: Sequence[Episode], update: Update) -> Credit:
        """What the method makes of whole scored episodes. PCSD leaves them as they are."""
        return methods.checked_credit(self.experiment.method, episodes, update)

    def step(
        self, snapshot: Snapshot, episodes: Sequence[Episode], credit: Credit
    ) -> tuple[Snapshot, dict[Turn, TokenReport]]:
        """One optimiser step for each mini-batch. The next snapshot reuses the memory of `snapshot`."""
        # Encoding can fail, so it comes first, while `snapshot` can still be saved.
        method_state = methods.encode_state(credit.state, self.config) if snapshot.method_state else None
        turns = {sample_of(turn, credit): turn for turn in turns_of(episodes)}
        update, teacher = snapshot.update + 1, self.teacher_weights(snapshot)
        state, steps = self.programs.learner.optimise(snapshot.state, list(turns), update, teacher)
        average = (
            moved_average(snapshot.average, state.trained, self.config.teacher_decay) if snapshot.average else None
        )
        metrics = {f"method/{name}": value for name, value in credit.metrics.items()} | steps.metrics
        after = Snapshot(update, state, average, method_state, metrics)
        return after, {turns[sample]: report for sample, report in steps.tokens.items()}

    def validate(self, snapshot: Snapshot) -> tuple[list[Episode], Metrics]:
        """Plays the same validation tasks, with the same random keys, every time."""
        tasks = self.experiment.tasks(self.experiment.validation_split)
        jobs = validation_jobs(tasks, self.config.seed, self.config.eval.episodes)
        return self._play(snapshot, jobs, self.config.eval.temperature, "val")

    def policy(self, snapshot: Snapshot) -> Variables:
        return self.frozen | snapshot.state.trained  # Under LoRA only the adapters are trained.

    def teacher_weights(self, snapshot: Snapshot) -> Variables:
        if snapshot.average:
            return self.frozen | snapshot.average
        return self.policy(snapshot) if self.config.teacher == "live" else self.frozen_teacher

    def _play(
        self, snapshot: Snapshot, jobs: Sequence[Job], temperature: float, name: str
    ) -> tuple[list[Episode], Metrics]:
        skills = self.experiment.skills_for if self.experiment.method.student_sees_skills else None
        episodes, statistics = self.player.play(self.policy(snapshot), jobs, temperature, skills)
        summary = summarise(episodes, self.experiment.environment.type_labels)
        summary["restarted_episodes"] = statistics["restarted_episodes"]
        speed = {f"speed/{key}": x for key, x in statistics.items() if key.endswith("_seconds") and name == "train"}
        return episodes, {f"{name}/{key}": value for key, value in summary.items()} | speed


def _logp(scorer: Scorer, variables: Variables, turns: Sequence[Turn]) -> dict[Turn, np.ndarray]:
    rows = {Row(turn.prompt_ids, turn.response_ids): turn for turn in turns}
    scores = scorer.score(scorer.prepare(variables), list(rows))
    return {turn: scores[row].logp for row, turn in rows.items()}


@contextlib.contextmanager
def open_trainer(
    experiment: Experiment, stop: StopRequest | None = None, check_stop: Callable[[], None] = lambda: None
) -> Iterator[Trainer]:
    """Loads the frozen weights and starts the actors. Nothing here touches a run's folder."""
    config, stop = experiment.config, stop or StopRequest()
    frozen = experiment.load_frozen() if experiment.method.needs_frozen_model(config) else {}
    programs = experiment.programs(frozen, check_stop)
    teacher = Teacher(programs.teacher, experiment.chat, experiment.skill_texts, programs.kept_prefixes)
    writer = Writer(experiment.plan, experiment.chat, stop)
    with open_player(experiment, programs.sampler, stop) as player:
        yield Trainer(experiment, programs, player, teacher, writer, frozen, experiment.load_teacher(frozen))
