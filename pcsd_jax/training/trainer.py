"""The three stages of an update: play, score and step. `loop.py` runs them with a run's folder round them."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.console import show_progress
from pcsd_jax.episodes import Episode, ScoredTurn, TokenReport, Turn, turns_of
from pcsd_jax.errors import UserError
from pcsd_jax.hardware.pod import StopRequest
from pcsd_jax.learning.samples import sample_of
from pcsd_jax.learning.scoring import Teacher
from pcsd_jax.model.logprobs import Variables
from pcsd_jax.objective import methods
from pcsd_jax.objective.advantages import with_advantages
from pcsd_jax.rollout.task_source import Job, play_update
from pcsd_jax.runs.checkpoints import Snapshot, moved_average
from pcsd_jax.runs.export import write_export
from pcsd_jax.training.environments import start_player
from pcsd_jax.training.experiment import Experiment, set_up
from pcsd_jax.training.generation import Writer
from pcsd_jax.training.programs import build_programs_for
from pcsd_jax.training.speed import Stopwatch, speed_metrics
from pcsd_jax.training.state import initial_snapshot, load_frozen
from pcsd_jax.user_code import encode_state

Metrics = dict[str, float]


class Trainer:
    """Holds a run's weights, optimiser state and actors. It keeps no run folder.

    with Trainer(config) as trainer:
        for _ in range(20):
            metrics = trainer.step(trainer.score(trainer.play()))
    """

    def __init__(
        self,
        config: ConfigDict | Experiment,
        devices: Sequence[Any] | None = None,
        *,
        snapshot: Snapshot | None = None,
        stop: StopRequest | None = None,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        """`train` gives the keywords: the checkpoint to resume from, and its way to stop at a signal."""
        show_progress()
        self.experiment = experiment = config if isinstance(config, Experiment) else set_up(config, devices)
        self.config, self.method, self.environments = experiment.config, experiment.method, experiment.environments
        plan, chat = experiment.plan, self.environments.chat

        # The snapshot is everything that changes from one update to the next. The frozen weights never do.
        self.snapshot = snapshot or initial_snapshot(plan, self.method, experiment.tensors, experiment.start)
        needs_frozen = self.method.needs_frozen_model(self.config)
        self.frozen = load_frozen(plan, experiment.tensors, experiment.start) if needs_frozen else {}
        self.frozen_teacher = experiment.load_teacher(self.frozen)

        self.programs = build_programs_for(experiment, self.frozen, check_stop)
        skill_texts = self.environments.skill_texts(self.method.student_sees_skills)
        self.teacher = Teacher(self.programs.teacher, chat, skill_texts, self.programs.kept_prefixes)
        self.writer = Writer(plan, chat, stop or StopRequest())
        self.player = start_player(self.environments, self.programs.sampler, stop)

        self.stopwatch = Stopwatch()
        self.token_reports: dict[Turn, TokenReport] = {}  # the gaps and weights that the last step used
        self._update = self.next_update()  # the next update's number, and what a method may use in it
        self._played: tuple[Metrics, str | None] = {}, self.snapshot.task_state  # `play` leaves these for `step`

    def play(self) -> list[Episode]:
        """Draws the next update's tasks, and plays a group of episodes of each."""
        play = functools.partial(self._play, temperature=self.config.rollout.temperature, name="train")
        tasks, source, state = self.environments.tasks("train"), self.experiment.task_source, self.snapshot.task_state
        with self.stopwatch.phase("rollout"):
            episodes, metrics, task_state = play_update(play, tasks, source, state, self.config, self._update.number)
        self._played = metrics, task_state
        return episodes

    def score(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Gives each turn its advantage, and the log-probs of the old policy, the reference and the teacher."""
        with self.stopwatch.phase("scoring"):
            self._check_calls_teach(episodes)
            scored = with_advantages(_without_failures(episodes), self.experiment.advantage, self.config)
            scored = self._with_old_and_reference_logp(scored)
            # The method chooses the teacher's contexts only now, so that it can go by the other scores.
            if contexts := methods.teacher_views(self.method, scored, self._update):
                views = self.teacher.score(self.teacher_weights(), contexts)  # type: ignore[arg-type]
                scored = [x.map_turns(lambda turn: ScoredTurn.of(turn, views=views.get(turn, {}))) for x in scored]
        in_order = iter(scored)
        return [episode if episode.failure else next(in_order) for episode in episodes]

    def step(self, episodes: Sequence[Episode]) -> Metrics:
        """Takes one optimiser step for each mini-batch of the scored turns, and returns the update's metrics."""
        episodes, before, number = _without_failures(episodes), self.snapshot, self._update.number
        turns = turns_of(episodes)
        if not turns or not all(isinstance(turn, ScoredTurn) for turn in turns):
            raise UserError("A step needs scored episodes. Give it those of trainer.score(trainer.play()).")
        with self.stopwatch.phase("scoring"):
            # A method may change the advantages here. PCSD does not.
            credit = methods.checked_credit(self.method, episodes, self._update)
            method_state = encode_state(credit.state, self.config.method) if before.method_state else None

        with self.stopwatch.phase("optimising"):
            samples = {sample_of(turn, credit): turn for turn in turns}
            # The step donates the old state's memory to the new one, so `before.state` is gone after this.
            state, steps = self.programs.learner.optimise(before.state, list(samples), number, self.teacher_weights())
            average = before.average and moved_average(before.average, state.trained, self.config.teacher_decay)

        play_metrics, task_state = self._played
        method_metrics = {f"method/{name}": value for name, value in credit.metrics.items()}
        metrics = self.stopwatch.read({"update": number} | play_metrics | method_metrics | steps.metrics)
        metrics |= speed_metrics(self.experiment.plan, self.method, turns, {"time/rollout": 0.0} | metrics)
        self.snapshot = Snapshot(number, state, average, method_state, metrics, task_state)
        self.token_reports = {samples[sample]: report for sample, report in steps.tokens.items()}
        self._update, self._played = self.next_update(), ({}, task_state)
        return dict(metrics)

    def validate(self) -> tuple[list[Episode], Metrics]:
        """Plays the same validation tasks, with the same random keys, every time."""
        with self.stopwatch.phase("validation"):
            return self._play(self.environments.validation_jobs(), self.config.eval.temperature, "val")

    def weights(self) -> Variables:
        """Returns a copy of the trained weights as NumPy arrays. Under LoRA those are the adapters."""
        return jax.tree.map(np.array, self.snapshot.state.trained)

    def export(self, out: str | Path, dtype: str = "float32") -> None:
        """Writes the policy as it is now into a new Hugging Face folder."""
        prompts, sees_skills = self.environments.prompt_records(), self.method.student_sees_skills
        write_export(out, self.config, self.experiment.tensors, self.weights(), prompts, sees_skills, dtype)

    def close(self) -> None:
        self.player.actors.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def policy(self) -> Variables:
        if self.snapshot.is_overwritten():
            raise UserError("A step was interrupted, and the weights went with it. Make a new Trainer.")
        return self.frozen | self.snapshot.state.trained  # Under LoRA only the adapters are trained.

    def teacher_weights(self) -> Variables:
        if self.snapshot.average:
            return self.frozen | self.snapshot.average
        return self.policy() if self.config.teacher == "live" else self.frozen_teacher

    def next_update(self) -> methods.Update:
        """Returns what the method's `views` and `credit` are given in the next update."""
        number, chat = self.snapshot.update + 1, self.environments.chat
        state = json.loads(self.snapshot.method_state) if self.snapshot.method_state else None
        generate = self.writer.for_update(self.policy(), number)
        skills_for = self.environments.skills_for
        return methods.Update(number, self.config, skills_for, state, generate, chat.text, chat.reply_ids)

    def _play(self, jobs: Sequence[Job], temperature: float, name: str) -> tuple[list[Episode], Metrics]:
        skills = self.environments.skills_for if self.method.student_sees_skills else None
        episodes, statistics = self.player.play(self.policy(), jobs, temperature, skills)
        summarise = self.environments.summarise_training if name == "train" else self.environments.summarise_validation
        summary = summarise(episodes) | {"restarted_episodes": statistics["restarted_episodes"]}
        speed = {f"speed/{key}": x for key, x in statistics.items() if key.endswith("_seconds") and name == "train"}
        return episodes, {f"{name}/{key}": value for key, value in summary.items()} | speed

    def _check_calls_teach(self, episodes: Sequence[Episode]) -> None:
        """The set-up makes this check for other environments, whose texts are known before they are played."""
        if (
            self.player.has_agents
            and self.method.reads_skills
            and not (self.config.teacher_path or self.snapshot.update)
        ):
            calls_have = any(turn.privileged for turn in turns_of(episodes))
            if not (calls_have or self.environments.has_teacher_text(calls_may_have=False)):
                raise UserError(
                    f"The teacher of {self.config.method} would read nothing that the student does not. Give it a text "
                    'in env.privileged or in a call\'s extra_body={"privileged": ...}, or set method=grpo.'
                )

    def _with_old_and_reference_logp(self, episodes: Sequence[Episode]) -> list[Episode]:
        turns, programs = self.method.turns_to_score(turns_of(episodes), self.config), self.programs
        ref_logp = programs.reference.logp(self.frozen, turns) if self.method.needs_reference(self.config) else {}
        # The old log-probs are the sampler's own, unless train.old_logp is "recompute".
        old_logp = programs.old_policy.logp(self.policy(), turns) if programs.old_policy else {}

        def scored(turn: Turn) -> ScoredTurn:
            return ScoredTurn.of(turn, old_logp=old_logp.get(turn, turn.sampler_logp), ref_logp=ref_logp.get(turn))

        return [episode.map_turns(scored) for episode in episodes]


def _without_failures(episodes: Sequence[Episode]) -> list[Episode]:
    """An episode that failed is neither in its group's baseline nor in the loss."""
    return [episode for episode in episodes if not episode.failure]
