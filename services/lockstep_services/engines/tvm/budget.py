"""Reads how many trials a job asks for."""

import math
from dataclasses import dataclass

from lockstep_services.engine_api.adapter import Job

_TRIAL_TIMEOUT_S = 20


@dataclass(frozen=True)
class Budget:
    # At most one of these is not 0.
    in_all: int
    for_each_task: int
    # A task is given up after this many trials without a gain.
    patience: float
    trial_timeout_s: int

    @staticmethod
    def of(job: Job) -> "Budget":
        return Budget(
            in_all=int(job.options.get("trials", 0)),
            for_each_task=int(job.options.get("task-trials", 0)),
            patience=int(job.options.get("early-stopping", 0)) or math.inf,
            trial_timeout_s=int(job.options.get("trial-timeout", _TRIAL_TIMEOUT_S)),
        )

    def total(self, tasks: int) -> int:
        return self.in_all or self.for_each_task * tasks
