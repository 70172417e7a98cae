"""A model in stages."""

import os
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from oarlock import _native
from oarlock._errors import InputError
from oarlock._model import Model, Options, Source, Statistics
from oarlock._native import Cancellation, Profile, RunOptions, Scope

_OF_THE_WHOLE_MODEL = frozenset({"carry", "optimize", "overridable", "seed"})


@dataclass(frozen=True, kw_only=True)
class Stage:
    """What one stage of a pipeline takes, for one micro-batch of the sample."""

    instructions: int
    cost: float
    """A rough time in seconds, on one thread. Only ratios matter."""
    weight_bytes: int
    received_bytes: int
    sent_bytes: int
    last_node: str | None
    """The node after which it ends."""


class Pipeline(Model):
    """A model cut into stages, which work on different micro-batches at once. Calls from several threads take turns.

    Args:
        model: As for `Executor`.
        stages: Their number. By default it is one more than the named cuts.
        micro_batches: Into how many parts each batch is split. A model that mixes rows is then refused.
        sample: Inputs whose shapes the stages are balanced for. Other shapes can be run too.
        credits: How many micro-batches a stage may be ahead of the next.
        cut_after: Nodes after which a stage ends. Any other cuts are chosen by cost.
        batch_axes: The axis along which an input is split, if it is not the first, or `None` to give it whole.
        stage_options: By a stage's number from 0, its own `device`, `threads`, `mode` or `memory_limit`.
        options: As for `Executor`, and for each stage.
    """

    def __init__(
        self,
        model: Source,
        *,
        stages: int | None = None,
        micro_batches: int = 1,
        sample: Mapping[str, Any] | None = None,
        credits: int = 4,
        cut_after: Sequence[str] = (),
        batch_axes: Mapping[str, int | None] | None = None,
        stage_options: Mapping[int, Options] | None = None,
        **options: Unpack[Options],
    ) -> None:
        for changes in (stage_options or {}).values():
            if shared := sorted(_OF_THE_WHOLE_MODEL.intersection(changes)):
                raise InputError(f"{shared[0]} is an option of the whole model, and cannot differ for one stage")
        own = {stage: _native.Options(**(options | changes)) for stage, changes in (stage_options or {}).items()}
        common = _native.Options(**options)
        axes = dict(batch_axes or {})
        inputs = dict(sample or {})
        staging = _native.Staging(common, stages, micro_batches, credits, cut_after, axes, own)
        super().__init__(model, lambda source: _native.Engine.staged(source, staging, inputs))
        self._streaming_threads: set[int] = set()

    @property
    def stages(self) -> tuple[Stage, ...]:
        """Each stage's share."""
        return tuple(Stage(**fields) for fields in self._engine().stages)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        scope: Scope | None = None,
        timeout: float | None = None,
        seed: int | None = None,
        cancellation: Cancellation | None = None,
        profile: Profile | None = None,
        check_finite: bool = False,
    ) -> dict[str, Any]:
        """Runs one batch, as `Executor.run` does. The inputs must be on the host."""
        self._check_free()
        options = RunOptions(scope, timeout, seed, cancellation, profile, check_finite)
        return self._named(outputs, self._run(inputs, outputs, options))

    def stream(
        self,
        batches: Iterable[Mapping[str, Any]],
        *,
        outputs: Sequence[str] | None = None,
        scope: Scope | None = None,
        timeout: float | None = None,
        seed: int | None = None,
        cancellation: Cancellation | None = None,
        profile: Profile | None = None,
        check_finite: bool = False,
    ) -> Generator[dict[str, Any], None, None]:
        """Yields each batch's outputs in order, without draining the stages in between.

        `batches` is read on another thread, only as there is room, and each batch is copied. A timeout is for each by
        itself. The pipeline is taken until the generator ends or is closed.
        """
        self._check_free()
        process = os.getpid()
        consumer = threading.get_ident()
        source = iter(batches)
        flow = self._engine().stream(outputs, RunOptions(scope, timeout, seed, cancellation, profile, check_finite))
        failures: list[BaseException] = []

        def feed() -> None:
            self._streaming_threads.add(threading.get_ident())
            try:
                for batch in source:
                    if not flow.feed(self._as_dict(batch)):
                        break
            except BaseException as failure:
                failures.append(failure)
            finally:
                self._streaming_threads.discard(threading.get_ident())
                flow.end()

        try:
            self._streaming_threads.add(consumer)
            threading.Thread(target=feed, name="oarlock-feed", daemon=True).start()
            while (values := flow.take()) is not None:
                yield self._named(outputs, values)
            if failures:
                raise failures.pop()
        finally:
            self._streaming_threads.discard(consumer)
            # A forked child has none of the threads that this waits for.
            if os.getpid() == process:
                flow.close()

    def statistics(self) -> tuple[Statistics, ...]:
        """Each stage's memory and caches now."""
        return tuple(Statistics(**fields) for fields in self._engine().statistics())

    def _check_free(self) -> None:
        if threading.get_ident() in self._streaming_threads:
            raise InputError("a pipeline cannot be run from inside its own stream\n  finish or close that first")

    def _note_fork(self) -> None:
        super()._note_fork()
        self._streaming_threads = set()
