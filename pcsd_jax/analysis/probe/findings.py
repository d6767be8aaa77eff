"""What a probe found, and the statistics that are drawn from its episodes."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from ml_collections import ConfigDict

from pcsd_jax.analysis.intervals import Estimate, as_json, mean_interval, success_estimate
from pcsd_jax.analysis.probe.gradients import POLICY, Gradient
from pcsd_jax.episodes import TEACHER, Episode, groups_of, turns_of
from pcsd_jax.learning.samples import gap_statistics

STUDENT, MISMATCHED = "student", "mismatched"
PLAYERS = STUDENT, TEACHER, MISMATCHED
PAIRS = (TEACHER, STUDENT), (MISMATCHED, STUDENT), (TEACHER, MISMATCHED)

# What the teacher reads.
Reading = Literal["no teacher", "after the episode", "nothing", "the same for every task", "by task"]


@dataclasses.dataclass(frozen=True)
class Findings:
    config: ConfigDict
    reading: Reading
    episodes: Mapping[str, Sequence[Episode]]  # By player, all from the same jobs. The student's are scored.
    gradients: Mapping[str, Gradient]  # by term
    steps: int  # the mini-batches behind them
    distillation: str | None  # the name of that term
    follows_coef: bool  # whether it is proportional to pcsd.coef

    @property
    def tasks(self) -> int:
        return len(groups_of(self.episodes[STUDENT]))

    @property
    def mixed_groups(self) -> int:
        return sum(len({episode.reward for episode in group}) > 1 for group in groups_of(self.episodes[STUDENT]))

    def success(self, player: str) -> Estimate:
        return success_estimate(self._outcomes(player, "won"))

    def score(self, player: str) -> float:
        return float(self._outcomes(player, "score").mean())

    def differences(self) -> dict[tuple[str, str], Estimate]:
        """In what the reward counts, which is wins or scores. They are paired by task."""
        by_task = {x: self._outcomes(x, self.config.reward.signal).mean(axis=1) for x in self.episodes}
        return {(a, b): mean_interval(by_task[a] - by_task[b]) for a, b in PAIRS if {a, b} <= by_task.keys()}

    def gaps(self) -> dict[str, dict[str, float]]:
        """Statistics of the tokens that the teacher scored, in the student's won, lost and all episodes."""
        scored = self.episodes[STUDENT]
        parts = {"won": [x for x in scored if x.won], "lost": [x for x in scored if not x.won], "all": scored}
        by_part = {name: _gaps(episodes) for name, episodes in parts.items()}
        return {name: {"tokens": sum(map(len, x))} | gap_statistics(x) for name, x in by_part.items() if x}

    def gap_difference(self) -> Estimate | None:
        """The mean gap on a task's won episodes minus that on its lost ones. A task's difficulty drops out."""
        differences = []
        for group in groups_of(self.episodes[STUDENT]):
            won, lost = _gaps([x for x in group if x.won]), _gaps([x for x in group if not x.won])
            if won and lost:
                differences.append(np.concatenate(won).mean() - np.concatenate(lost).mean())
        return mean_interval(differences) if differences else None

    def equalising_factor(self) -> float | None:
        """What distillation would have to be multiplied by, for its gradient to be as large as the policy's."""
        if self.distillation is None or POLICY not in self.gradients:
            return None
        policy, distillation = self.gradients[POLICY].norm, self.gradients[self.distillation].norm
        return policy / distillation if 0 < policy < np.inf and 0 < distillation < np.inf else None

    def equalising_coef(self) -> float | None:
        factor = self.equalising_factor()
        return factor * self.config.pcsd.coef if factor and self.follows_coef else None

    def as_json(self) -> dict[str, Any]:
        """What was not measured, or is not finite, is null."""

        def by_player(measure: Any) -> dict[str, Any]:
            return {player: measure(player) if player in self.episodes else None for player in PLAYERS}

        gap_difference = self.gap_difference()
        content = {
            "method": self.config.method,
            "context": self.reading,
            "tasks": self.tasks,
            "mixed_groups": self.mixed_groups,
            "success": by_player(lambda player: self.success(player).mean),
            "intervals": by_player(lambda player: self.success(player)[1:]),
            "score": by_player(self.score),
            "differences": as_json({f"{a} - {b}": x for (a, b), x in self.differences().items()}),
            "gap": self.gaps(),
            "gap_difference": as_json(gap_difference) if gap_difference else None,
            "gradients": {name: gradient._asdict() for name, gradient in self.gradients.items()},
            "equalising_factor": self.equalising_factor(),
            "equalising_coef": self.equalising_coef(),
        }
        return json.loads(json.dumps(content), parse_constant=lambda _: None)

    def _outcomes(self, player: str, field: str) -> np.ndarray:
        """[tasks, episodes of each]"""
        return np.array([[getattr(x, field) for x in group] for group in groups_of(self.episodes[player])], float)


def _gaps(episodes: Sequence[Episode]) -> list[np.ndarray]:
    return [turn.teacher_logp - turn.old_logp for turn in turns_of(episodes) if TEACHER in turn.views]
