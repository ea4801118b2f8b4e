"""Compiles a run's programs in background threads, while it scores, loads, evaluates and takes its first step."""

import concurrent.futures
import logging
import os
from collections.abc import Iterable
from typing import Self

from rpt_jax.algorithms.state import TrainState
from rpt_jax.distributed import hosts, signals
from rpt_jax.model.transformer import Transformer
from rpt_jax.training.metrics import get_peak_flops
from rpt_jax.training.programs import TraceFn
from rpt_jax.training.trainer import StepFn, StepResult

logger = logging.getLogger(__name__)

_MAX_THREADS = 8  # Each compilation of a large model takes gigabytes of host memory.


class Precompiler:
    """JAX caches each executable, so a later call with the same shapes and shardings compiles nothing."""

    def __init__(self, model: Transformer) -> None:
        get_peak_flops(model)  # Caches any measurement, which would be too low while the threads use the cores.
        self._threads = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "compile")
        self._futures: list[concurrent.futures.Future[object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def submit_programs(self, programs: Iterable[TraceFn]) -> None:
        self._futures += [self._threads.submit(_compile_program, trace) for trace in programs]

    def wrap_step_fn(self, run_step: StepFn) -> StepFn:
        """Returns `run_step`, which waits for all programs before its second step."""
        step_count = 0

        def run_after_compilation(state: TrainState, step: int) -> tuple[TrainState, StepResult]:
            nonlocal step_count
            if (step_count := step_count + 1) == 2:
                self.wait_until_finished()
            return run_step(state, step)

        return run_after_compilation

    def wait_until_finished(self) -> None:
        """Every host must call it. A program that fails to compile is no error yet, since no step may need it."""
        if pending_count := sum(not future.done() for future in self._futures):
            logger.info(f"Compiling the last {pending_count} of {len(self._futures)} programs")
        while hosts.all_reduce_max(len(concurrent.futures.wait(self._futures, signals.POLL_SECONDS).not_done)):
            signals.raise_if_signalled()
        if error := next(filter(None, (future.exception() for future in self._futures)), None):
            logger.warning(f"A later step may need a program that does not compile: {error!r:.500}")


def _compile_program(trace: TraceFn) -> object:
    return trace().lower().compile()
