"""`InferenceSession`."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import oarlock
from oarlock import _native
from oarlock._model import Source, native_source
from oarlock.onnxruntime import _providers
from oarlock.onnxruntime._binding import IOBinding
from oarlock.onnxruntime._environment import DEFAULTS
from oarlock.onnxruntime._errors import Fail, InvalidArgument, translate
from oarlock.onnxruntime._options import RunOptions, SessionOptions
from oarlock.onnxruntime._types import type_text
from oarlock.onnxruntime._value import OrtValue


@dataclass(kw_only=True)
class NodeArg:
    """An input or an output."""

    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[int | str | None]
    """Each axis's length, or else its name if it has one. It is empty if the rank is not known."""


@dataclass(kw_only=True)
class ModelMetadata:
    """What a model's file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A compiled model, from a path or from bytes. Any number of threads may run it at once.

    It runs on the first of `providers` that is available, with a warning for each that is not, or else on the CPU.
    Other keyword arguments, such as `disabled_optimizers`, only tune ONNX Runtime and have no effect.

    `CUDAExecutionProvider` is unstable: it has not yet run on a GPU.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: _providers.Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        named = native_source(path_or_bytes)
        # Libraries such as Optimum read these three.
        self._model_path = named if isinstance(named, str) else None
        self._model_bytes = named if isinstance(named, bytes) else None
        self._sess_options = options = sess_options or SessionOptions()

        followed = options._settings()
        self._options: oarlock.Options = {"threads": followed.threads, "optimize": followed.optimizes}
        self._allows_host = followed.allows_host
        self._sizes = dict(options._sizes)
        self._loading = threading.Lock()
        # As in ONNX Runtime, each run draws new random values.
        self._seeds = itertools.count(DEFAULTS.seed % 2**31 << 32)
        self._profiler = _native.SessionProfile(options.profile_file_prefix) if options.enable_profiling else None
        self._profile = self._profiler.collector() if self._profiler else None

        settings = _providers.choose(providers, provider_options)
        try:
            files = named if isinstance(named, _native.Files) else followed.open(named)
        except oarlock.Error as error:
            raise translate(error) from None
        self._compile(files, settings, frozenset())
        self._use_providers(settings)
        self._files = self._executor._files
        self._scalars = [port.name for port in self._executor.inputs if port.shape == () and not port.is_sequence]
        if self._compiled_in:
            # A later run may have to compile it again. Without room for a copy, the files that it holds open must do.
            with contextlib.suppress(oarlock.ModelError):
                self._files = self._files.snapshot()
        if options.optimized_model_filepath:
            try:
                self._files.copy_to(options.optimized_model_filepath)
            except oarlock.Error as error:
                raise Fail(str(error)) from None
        if self._profiler:
            self._profiler.note_ready()
        _native.announce_session(self._files)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Gives the named outputs, or all of them, as arrays. Inputs may be arrays, lists or `OrtValue`s."""
        inputs = self._prepare(input_feed)
        try:
            return self._executor._run(inputs, output_names or None, self._native_options(run_options))
        except oarlock.Error as error:
            raise translate(error) from None

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Runs as `run` does, and gives each output as an `OrtValue`."""
        return [OrtValue(value) for value in self.run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a new thread, which calls `callback(outputs, user_data, message)`. No message means success."""
        inputs = dict(input_feed)

        def run() -> None:
            try:
                outputs, message = self.run(output_names, inputs, run_options), ""
            except Exception as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=run, name="oarlock-run").start()

    def io_binding(self) -> IOBinding:
        """A binding with nothing bound."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Runs on what is bound, and leaves the outputs in the binding."""
        names = list(iobinding._targets)
        if not names:
            raise InvalidArgument("no output is bound")
        is_on_gpu = _providers.CUDA in self._provider_options
        if not is_on_gpu and (arrays := iobinding._arrays()):
            inputs = self._prepare(iobinding._inputs)
            try:
                values = self._executor._run_into(inputs, arrays, names, self._native_options(run_options))
            except oarlock.Error as error:
                raise translate(error) from None
            iobinding._store(values)
            return
        if not is_on_gpu or not iobinding._wants_gpu():
            iobinding._store(dict(zip(names, self.run(names, iobinding._inputs, run_options), strict=True)))
            return
        inputs = self._prepare(iobinding._inputs)
        try:
            tensors = self._executor._queue(inputs, names, self._native_options(run_options))
            for tensor in tensors.values():
                tensor.wait()
        except oarlock.Error as error:
            raise translate(error) from None
        if list(tensors) != names:
            raise InvalidArgument("sequences and optional values cannot be bound along with outputs on a GPU")
        iobinding._store(tensors)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no default."""
        return [self._describe(port) for port in self._executor.inputs if not port.has_default]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default. The first run that gives one compiles the model again."""
        return [self._describe(port) for port in self._executor.inputs if port.has_default]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs."""
        return [self._describe(port) for port in self._executor.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        """What the model's file says about itself."""
        own = self._executor.metadata
        return ModelMetadata(
            producer_name=own.producer,
            graph_name=own.graph_name,
            domain=own.domain,
            description=own.documentation,
            graph_description=own.graph_documentation,
            version=_native.NO_MODEL_VERSION if own.version is None else own.version,
            custom_metadata_map=dict(own.properties),
        )

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The providers in use, with the preferred one first."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options that each provider in use was given."""
        return {name: dict(options) for name, options in self._provider_options.items()}

    def set_providers(
        self, providers: _providers.Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Compiles the model again, if these providers or their options mean another device."""
        settings = _providers.choose(providers, provider_options)
        with self._loading:
            if self._device_options(settings) != self._device_options(self._provider_options):
                self._compile(self._files, settings, self._overridden)
            self._use_providers(settings)

    def disable_fallback(self) -> None:
        """Does nothing: a run that fails is never tried on another device."""

    def enable_fallback(self) -> None:
        """Does nothing: a run that fails is never tried on another device."""

    def end_profiling(self) -> str:
        """Writes the profile in ONNX Runtime's layout, and gives the file's name if profiling was on."""
        if self._profiler is None or self._profile is None:
            return ""
        self._profile = None
        return str(self._profiler.save())

    def get_profiling_start_time_ns(self) -> int:
        """When profiling began, in nanoseconds since 1970."""
        return self._profiler.start_nanoseconds if self._profiler else 0

    def _use_providers(self, settings: _providers.Settings) -> None:
        # Libraries such as InsightFace read these two.
        self._providers = list(settings)
        self._provider_options = settings
        self._stream = _providers.stream(settings)

    def _device_options(self, settings: _providers.Settings) -> oarlock.Options:
        return _providers.device_options(settings, self._allows_host)

    def _compile(self, source: Source, settings: _providers.Settings, overridden: frozenset[str]) -> None:
        options = self._options | self._device_options(settings)
        options["overridable"] = list(overridden)
        try:
            self._executor = oarlock.Executor(source, **options)
        except oarlock.Error as error:
            raise translate(error) from None
        self._overridden = overridden
        # This comes last: a run that finds its inputs are not among these must find the new executor.
        self._compiled_in = frozenset(port.name for port in self._executor.inputs if port.has_default) - overridden

    def _prepare(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs as an executor takes them. If one overrides a compiled-in initialiser, this compiles again."""
        inputs = dict(feed)
        for name, value in feed.items():
            if type(value) is OrtValue:
                inputs[name] = value._value
        # ONNX Runtime checks no shape against a scalar's, and programs give such as `[1]`.
        for name in self._scalars:
            if isinstance(given_array := inputs.get(name), np.ndarray) and given_array.size == 1:
                inputs[name] = given_array.reshape(())
        if self._compiled_in and not self._compiled_in.isdisjoint(inputs):
            with self._loading:
                if given := self._compiled_in.intersection(inputs):
                    self._compile(self._files, self._provider_options, self._overridden | given)
        return inputs

    def _native_options(self, run_options: RunOptions | None) -> _native.RunOptions:
        cancellation = run_options._cancellation if run_options else None
        return _native.RunOptions(None, None, next(self._seeds), cancellation, self._profile, False, self._stream)

    def _describe(self, port: oarlock.Port) -> NodeArg:
        shape = [self._sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in port.shape or ()]
        kind = type_text(port.dtype, port.is_sequence, port.is_optional, port.key_dtype)
        return NodeArg(name=port.name, type=kind, shape=[] if port.is_sequence else shape)
