"""Reads how many trials a job asks for."""

from dataclasses import dataclass

from lockstep_services.engine_api.adapter import Job


@dataclass(frozen=True)
class Budget:
    # At most one of these is not 0.
    in_all: int
    for_each_task: int

    @staticmethod
    def of(job: Job) -> "Budget":
        return Budget(int(job.options.get("trials", 0)), int(job.options.get("task-trials", 0)))

    def total(self, tasks: int) -> int:
        return self.in_all or self.for_each_task * tasks
