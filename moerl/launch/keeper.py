"""Restarting a sampling server that has died or hung."""

import logging
import time
from collections.abc import Callable

from moerl.config.rollout import RolloutConfig
from moerl.errors import RunError
from moerl.launch.diagnosis import ending_of
from moerl.launch.processes import Child
from moerl.rollout.background import on_loop
from moerl.rollout.vllm_http import Server

log = logging.getLogger(__name__)

_ASK_EVERY_SECONDS = 1.0


class Keeper:
    """It brings a server back empty. Whoever samples from it sees that, and sends the weights."""

    def __init__(self, server: Server, start: Callable[[], Child], config: RolloutConfig) -> None:
        self._server, self._start_process, self._config = server, start, config
        self._restarts, self.has_been_up = 0, False
        self._start()

    @property
    def is_starting(self) -> bool:
        return not self._is_up

    def tend(self, may_start: bool = True) -> None:
        """Call it often. Raises once the server is beyond saving."""
        if self._child.process.poll() is None:
            self._feel_pulse()
            return
        name, limit = self._server.name, self._config.max_restarts
        cause = ending_of(self._child)
        if self._hung:
            cause = f"{name} gave no sign of life for rollout.hang_seconds={self._config.hang_seconds:g}."
        if not self.has_been_up:  # it would fail in the same way again
            raise RunError(cause)
        if self._restarts == limit:
            raise RunError(f"{cause}\nIt has used up rollout.max_restarts={limit}.")
        if may_start:
            self._restarts += 1
            log.warning(f"{cause}\nRestarting {name} ({self._restarts} of {limit}).")
            self._pulse.cancel()
            self._start()

    def _start(self) -> None:
        self._child, self._hung, self._is_up = self._start_process(), False, False
        self._child.will_restart = True
        self._ask()

    def _ask(self) -> None:
        self._pulse, self._asked_at = on_loop(self._server.holds_weights()), time.monotonic()

    def _feel_pulse(self) -> None:
        now = time.monotonic()
        if self._pulse.done() and now > self._asked_at + _ASK_EVERY_SECONDS:
            if self._pulse.result() is not None:
                self._is_up = self.has_been_up = True
                self._last_sign = now
            self._ask()
        if self._is_up and now > self._last_sign + self._config.hang_seconds:
            self._hung = True
            self._child.kill()
