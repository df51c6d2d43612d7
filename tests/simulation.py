"""Drives the real timing loop and gate with simulated backends and a fake clock."""

from types import SimpleNamespace

import numpy as np

from lockstep._config.specs import CaseSpec
from lockstep._runner.scenarios.turns import Turns
from lockstep._schema.measurements import Round
from lockstep._schema.report import Result
from lockstep._stats.gates import slowdown_gate
from lockstep._stats.ratios import Pairing


class Machine:
    """Under `bursts`, other load doubles every time for 50 to 500 ms, and then rests for 50 to 1,000 ms."""

    def __init__(self, seed, *, bursts=False):
        self.random, self.now_s = np.random.default_rng(seed), 0.0
        self._bursts, self._is_busy, self._until_s = bursts, False, 0.0

    def work(self, ms):
        began, left_s = self.now_s, ms / 1000
        while self._bursts and self.now_s + left_s * (1 + self._is_busy) > self._until_s:
            left_s -= max(self._until_s - self.now_s, 0) / (1 + self._is_busy)
            self.now_s, self._is_busy = max(self._until_s, self.now_s), not self._is_busy
            self._until_s = self.now_s + self.random.uniform(0.05, 0.5 if self._is_busy else 1)
        self.now_s += left_s * (1 + self._is_busy)
        return (self.now_s - began) * 1000


class Backend:
    """`spread` is that of the ratio between two processes. Every tenth call takes `tenth` times as long."""

    engine, is_running, renewal_s = "e", True, 0.3
    has_long_calls = False

    def __init__(self, machine, label, call_ms, *, spread=0.03, tenth=1):
        self.label, self.rounds, self.first_run_ms = label, [], call_ms
        self._machine, self._spread, self._tenth, self._calls = machine, spread / 2**0.5, tenth, 0
        self._offset = machine.random.normal(0, self._spread)

    def time(self, samples, calls_per_sample, discard, inputs=None):
        times = self.first_run_ms * np.exp(self._offset + self._machine.random.normal(0, 0.03, samples + discard))
        times[(self._calls + np.arange(len(times))) % 10 == 9] *= self._tenth
        self._calls += len(times)
        return Round(process=0, calls_per_sample=1, samples_ms=[*map(self._machine.work, times)][discard:])

    def renew(self):
        self._offset = self._machine.random.normal(0, self._spread)
        self._machine.work(1000 * self.renewal_s + self.first_run_ms)


def renew_in_turn(backends):
    for backend in backends:
        backend.renew()


def simulate(seed, call_ms, factor=1.0, *, spread=0.03, tenth=1, bursts=False, **fields):
    """Gives the ratio, the gate's findings and diagnostics, and the seconds taken. `fields` are those of a case."""
    machine, spec = Machine(seed, bursts=bursts), CaseSpec().updated(seed=seed, **fields)
    old = Backend(machine, "old", call_ms, spread=spread)
    new = Backend(machine, "new", call_ms * factor, spread=spread, tenth=tenth)
    rounds = {one.label: one.rounds for one in (old, new)}
    Turns([old, new], rounds, spec, lambda *_: None, lambda: machine.now_s, renew_in_turn).run()
    ratio, timing = Pairing(new.rounds, old.rounds).median(), spec.timing
    results = [Result(label=x.label, backend="e", status="ok", rounds=x.rounds, vs_reference=ratio) for x in (old, new)]
    gate = [*slowdown_gate(results, timing.max_slowdown, timing.comparisons)]
    findings = [one for one in gate if one.severity == "finding"]
    return SimpleNamespace(ratio=ratio, findings=findings, gate=gate, seconds=machine.now_s)
