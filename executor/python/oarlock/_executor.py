"""A model that is compiled whole."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from oarlock import _native
from oarlock._arrays import Array
from oarlock._model import Model, Options, Source, Statistics
from oarlock._native import Cancellation, Profile, RunOptions, Scope, Tensor


class Executor(Model):
    """A compiled model. Any number of threads may run it at once, and they share its weights.

    `model` is the path of an `.onnx` file, of a Paddle model's `.json` file or its folder, or of an `.oar` file;
    `hf://OWNER/REPO/PATH`; or the bytes of an ONNX model. `Options` describes the keyword arguments: `threads`,
    `device`, `streams`, `graphs`, `precision`, `allow_host`, `optimize`, `mode`, `memory_limit`, `seed`,
    `cache_capacity`, `carry` and `overridable`.
    """

    def __init__(self, model: Source, **options: Unpack[Options]) -> None:
        checked = _native.Options(**options)
        super().__init__(model, lambda source: _native.Engine.whole(source, checked))

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Array] | None = None,
        scope: Scope | None = None,
        timeout: float | None = None,
        seed: int | None = None,
        cancellation: Cancellation | None = None,
        profile: Profile | None = None,
        check_finite: bool = False,
        stream: Any = None,
    ) -> dict[str, Any]:
        """Runs the model, and gives its outputs by name as NumPy arrays, which are the caller's to keep and change.

        Other threads go on meanwhile, and Ctrl-C stops the run.

        Args:
            inputs: NumPy arrays or DLPack tensors of the model's types, which are not copied if they are contiguous,
                or Python's own numbers, strings and lists. A sequence is a list of arrays; an absent value is `None`.
            outputs: The names of those to return. By default, all. What only the others need is not computed.
            out: Contiguous arrays to write outputs into, each of exactly its output's type and shape. They are
                returned too. One may also be an input, and a cache is then appended to in place.
            scope: Where carried inputs and the model's variables are kept. It changes only if the run succeeds.
            timeout: The seconds after which the run raises `TimeLimitError`.
            seed: The seed of random operators. Runs with one seed draw the same values.
            cancellation: A signal with which another thread can stop the run.
            profile: Collects the time of each kernel.
            check_finite: Whether to fail at the first instruction that makes a NaN, and name it.
            stream: A CUDA stream of PyTorch or CuPy, or the handle of one, on which the run takes its turn. It must
                outlive the results. Unstable, as are inputs on a GPU.
        """
        options = RunOptions(scope, timeout, seed, cancellation, profile, check_finite, stream)
        if out:
            return self._run_into(inputs, out, outputs, options)
        return self._named(outputs, self._run(inputs, outputs, options))

    def queue(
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
        stream: Any = None,
    ) -> dict[str, Tensor]:
        """Like `run`, but the outputs stay on the executor's device, and the work may still be queued there.

        So an index that is out of range may be raised only when an output is read.

        An input on the GPU must not be changed before that work ends, other than by later work on `stream`. A sequence
        or an optional value comes back as the plain tensors that it is made of. On a GPU, this is unstable.
        """
        options = RunOptions(scope, timeout, seed, cancellation, profile, check_finite, stream)
        return self._queue(inputs, outputs, options)

    def statistics(self) -> Statistics:
        """Its memory and caches now."""
        return Statistics(**self._engine().statistics()[0])

    def _run_into(
        self, inputs: Mapping[str, Any], out: Mapping[str, Array], names: Sequence[str] | None, options: RunOptions
    ) -> dict[str, Any]:
        if isinstance(names, str):
            raise TypeError("give the names of outputs as a list")
        others = [name for name in (self._output_names if names is None else names) if name not in out]
        values = (self._ready or self._engine()).run_into(self._as_dict(inputs), dict(out), others, options)
        return dict(zip(others, values, strict=True)) | dict(out)

    def _queue(self, inputs: Mapping[str, Any], names: Sequence[str] | None, options: RunOptions) -> dict[str, Tensor]:
        return self._engine().queue(self._as_dict(inputs), names, options)
