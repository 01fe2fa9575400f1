"""When a run has shown enough."""

from __future__ import annotations

from gradlint.record.observation import Progress

PASSES_PER_STEP = 40  # the budget of backward passes is this many times `--steps`


class StopRule:
    """Enough is `steps` steps of every optimizer, or a whole budget of passes in which the slowest took none."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.budget = steps * PASSES_PER_STEP
        self.out_of_budget = False
        self._slowest = 0
        self._waiting_since = 0

    def reached(self, progress: Progress) -> bool:
        slowest = min(progress.optimizer_steps, default=0)
        if slowest != self._slowest:
            self._slowest, self._waiting_since = slowest, progress.backward_passes
        # Some warm-up schedules step an optimizer before there is any gradient.
        if slowest >= (self.steps if progress.backward_passes else self.budget) and not progress.in_step:
            return True
        # One LBFGS step may hold hundreds of passes, and only its end shows that the optimizer is not idle.
        budget = self.budget * (10 if progress.in_step else 1)
        self.out_of_budget = progress.backward_passes - self._waiting_since >= budget
        return self.out_of_budget
