"""The stages of an update. Each takes values and returns new ones; `loop.py` puts them in order."""

import dataclasses
import json
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.episodes import Episode, groups_of, summarise
from pcsd_jax.learning.episode_scoring import EpisodeScorer
from pcsd_jax.learning.learner import Learner
from pcsd_jax.learning.step_metrics import StepMetrics
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.objective import on_host
from pcsd_jax.objective.interface import Update
from pcsd_jax.rollout.player import Player
from pcsd_jax.rollout.tasks import Job, training_jobs, validation_jobs
from pcsd_jax.runs.snapshot import Snapshot, moved_average
from pcsd_jax.setup.inputs import Inputs
from pcsd_jax.training.generation import Writer

Metrics = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Trainer:
    config: ConfigDict
    inputs: Inputs
    player: Player
    scorer: EpisodeScorer
    learner: Learner
    writer: Writer
    base: Variables  # The frozen weights under LoRA's adapters. Empty if every weight is trained.
    fixed_teacher: Variables  # Used with teacher=frozen.

    def play(self, snapshot: Snapshot) -> tuple[list[Episode], Metrics]:
        """Draws the next update's tasks, and plays a group of episodes of each."""
        config, rollout = self.config, self.config.rollout
        jobs = training_jobs(
            self.inputs.tasks("train"), config.seed, snapshot.update + 1, rollout.tasks, rollout.group_size
        )
        episodes, metrics = self._play(snapshot, jobs, rollout.temperature, "train")
        is_mixed = [len({episode.reward for episode in group}) > 1 for group in groups_of(episodes)]
        return episodes, metrics | {"train/mixed_groups": float(np.mean(is_mixed))} | self._rollout_metrics()

    def begin(self, snapshot: Snapshot) -> Update:
        """What the method is given in the next update."""
        number, chat = snapshot.update + 1, self.writer.chat
        state = json.loads(snapshot.method_state) if snapshot.method_state else None
        generate = self.writer.for_update(self.policy(snapshot), number)
        return Update(number, self.config, self.inputs.skills_for, state, generate, chat.text, chat.reply_ids)

    def score(self, snapshot: Snapshot, episodes: Sequence[Episode], update: Update) -> list[Episode]:
        """Adds advantages, and the old policy's, the reference's and the teacher's log-probs."""
        return self.scorer.score(episodes, self.policy(snapshot), self.teacher(snapshot), update)

    def weigh(self, episodes: Sequence[Episode], update: Update) -> on_host.Weighed:
        """Lets the method turn scored episodes into training samples."""
        return on_host.weigh(self.inputs.method, episodes, update)

    def step(self, snapshot: Snapshot, weighed: on_host.Weighed) -> tuple[Snapshot, StepMetrics]:
        """One optimiser step for each mini-batch. The next snapshot reuses the memory of `snapshot`."""
        # Encoding can fail, so it comes first, while `snapshot` can still be saved.
        method_state = on_host.encode_state(weighed.state, self.config) if snapshot.method_state else None
        state, report = self.learner.optimise(snapshot.state, weighed.samples, snapshot.update + 1)
        average = (
            moved_average(snapshot.average, state.trained, self.config.teacher_decay) if snapshot.average else None
        )
        return Snapshot(snapshot.update + 1, state, average, method_state, weighed.metrics | report.metrics), report

    def validate(self, snapshot: Snapshot) -> tuple[list[Episode], Metrics]:
        """Plays the same validation tasks, with the same random keys, every time."""
        tasks = self.inputs.tasks(self.inputs.validation_split)
        jobs = validation_jobs(tasks, self.config.seed, self.config.eval.episodes)
        return self._play(snapshot, jobs, self.config.eval.temperature, "val")

    def policy(self, snapshot: Snapshot) -> Variables:
        return self.base | snapshot.state.trained

    def teacher(self, snapshot: Snapshot) -> Variables:
        if snapshot.average:
            return self.base | snapshot.average
        return self.policy(snapshot) if self.config.teacher == "live" else self.fixed_teacher

    def _play(
        self, snapshot: Snapshot, jobs: Sequence[Job], temperature: float, name: str
    ) -> tuple[list[Episode], Metrics]:
        skills = self.inputs.skills_for if self.inputs.method.student_sees_skills else None
        episodes = self.player.play(self.policy(snapshot), jobs, temperature, skills)
        summary = summarise(episodes, self.inputs.environment.type_labels)
        summary["restarted_episodes"] = self.player.statistics["restarted_episodes"]
        return episodes, {f"{name}/{key}": value for key, value in summary.items()}

    def _rollout_metrics(self) -> Metrics:
        statistics = self.player.statistics
        return {
            "speed/prefill_seconds": statistics["prefill_seconds"],
            "speed/decode_seconds": statistics["decode_seconds"],
            "speed/waiting_seconds": statistics["actor_seconds"],
        }
