"""Agreement among processes, over the key-value store of `jax.distributed`.

In a vote each process stores a ballot. The last to arrive reads them all, decides, and stores the
verdict; whoever passes its deadline first stores who was absent instead. The store refuses a key
that is set twice, so there is one verdict, and a latecomer reads it too. A vote costs a process
three to six requests, however many processes there are.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_overlap._base.compat import jax_backends

# A blocking request ignores Ctrl-C.
_LONGEST_REQUEST_S = 2.0


class Absent(Exception):
    """These processes did not vote in time."""

    def __init__(self, processes: list[int]) -> None:
        super().__init__(processes)
        self.processes = processes


class Rendezvous:
    """One set-up as its `processes` see it. Values are JSON, and never None."""

    def __init__(
        self, attempt: int, process: int, processes: Sequence[int], part: str = ""
    ) -> None:
        self.attempt, self.process, self.processes, self._part = attempt, process, processes, part

    def apart(self, name: str) -> Rendezvous:
        """The same processes, with topics and votes of their own."""
        return Rendezvous(self.attempt, self.process, self.processes, f"{name}/")

    @property
    def _store(self) -> Any:
        # Never kept: JAX could not shut down a client that we hold.
        if (client := jax_backends.key_value_client()) is None:
            raise jax.errors.JaxRuntimeError("jax.distributed is not running")
        return client

    def _key(self, name: str) -> str:
        return f"jax_overlap/{self.attempt}/{self._part}{name}"

    def post(self, topic: str, value: Any) -> None:
        if len(self.processes) > 1:
            self._store.key_value_set(self._key(f"{topic}/{self.process}"), json.dumps(value))

    def read(self, topic: str, process: int, seconds: float) -> Any:
        """What `process` posted, or None if it does not in time."""
        return self._wait_for(self._key(f"{topic}/{process}"), seconds)

    def vote(
        self, step: str, ballot: Any, decide: Callable[[list[Any]], Any], seconds: float
    ) -> Any:
        """What `decide` makes of all ballots, in process order. It runs on one process."""
        if len(self.processes) == 1:
            return decide([ballot])
        self.post(f"{step}/ballots", ballot)
        last = self._store.key_value_increment(self._key(f"{step}/count"), 1) == len(self.processes)
        outcome = None if last else self._wait_for(self._key(f"{step}/outcome"), seconds)
        outcome = outcome or self._conclude(step, decide)
        if "absent" in outcome:
            raise Absent(outcome["absent"])
        return outcome["verdict"]

    def _conclude(self, step: str, decide: Callable[[list[Any]], Any]) -> Any:
        folder, key = self._key(f"{step}/ballots"), self._key(f"{step}/outcome")
        ballots = {
            int(name.rpartition("/")[2]): json.loads(text)
            for name, text in self._store.key_value_dir_get(folder)
        }
        if absent := [process for process in self.processes if process not in ballots]:
            outcome = json.dumps({"absent": absent})
        else:
            outcome = json.dumps({"verdict": decide([ballots[p] for p in self.processes])})
        try:
            self._store.key_value_set(key, outcome)
        except jax.errors.JaxRuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
            outcome = self._store.key_value_try_get(key)
        self._store.key_value_delete(folder)
        return json.loads(outcome)

    def _wait_for(self, key: str, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while True:
            left = min(deadline - time.monotonic(), _LONGEST_REQUEST_S)
            try:
                if left <= 0:
                    return json.loads(self._store.key_value_try_get(key))
                return json.loads(self._store.blocking_key_value_get(key, math.ceil(1000 * left)))
            except jax.errors.JaxRuntimeError as error:
                if "NOT_FOUND" in str(error):
                    return None
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
