"""What executors and pipelines share: loading, the way into a run, and surviving a fork."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from oarlock import _native
from oarlock._errors import InputError

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | _native.Files
NativeSource = str | bytes | _native.Files


class Options(TypedDict, total=False):
    """The keyword arguments of `Executor` and `Pipeline`."""

    threads: int | _native.ThreadPool | None
    """The threads that one run may use, the caller's included, or a pool that other executors may use too. By default,
    all that the process may have."""
    device: str
    """`cpu`, which is the default; `sim`, a simulated device that checks for races; or `cuda:N`, which is unstable."""
    streams: int
    """Over how many of a device's streams independent branches are spread: 1 by default."""
    graphs: bool
    """Whether a plan that repeats on a device is replayed as a graph. It is by default. Unstable."""
    precision: Literal["f32", "tf32"]
    """With `tf32`, which is unstable, products on CUDA may round their operands to 11 bits."""
    allow_host: bool
    """Whether the host runs what the device has no kernel for. By default that is refused. Unstable."""
    optimize: bool
    """Whether nodes are folded and fused. They are by default."""
    mode: Literal["auto", "trace", "parallel"]
    """One instruction at a time, or independent branches at once. Every mode gives the same bits."""
    memory_limit: int | str | None
    """A budget for the weights, all runs in flight and the caches in scopes, in bytes or as text such as `512MiB`."""
    seed: int
    """The seed of random operators, unless a run has its own: 0 by default."""
    cache_capacity: int
    """How many sets of input shapes keep their plan: 16 by default."""
    carry: dict[str, str]
    """Outputs, each with the input that it becomes in the next run with the same `Scope`."""
    overridable: Sequence[str]
    """Inputs with a default that runs may override. All other defaults are compiled in."""


@dataclass(frozen=True, kw_only=True)
class Port:
    """An input or an output of a model."""

    name: str
    dtype: str
    """NumPy's name for the element type, such as `float32`. It is `str` for strings."""
    shape: tuple[int | str | None, ...] | None
    """Each axis's length if it is fixed, or else its name if it has one. `None` if even the rank may vary."""
    is_sequence: bool = False
    """Whether it is a list of such tensors, or of such maps."""
    key_dtype: str | None = None
    """For a map, which is a dictionary, the type of its keys: `int64` or `str`. Its values have `dtype`."""
    is_optional: bool = False
    """Whether it may be `None`."""
    has_default: bool = False
    """Whether it is an input that may be left out."""


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """What an ONNX file says about itself. Other formats leave it empty."""

    producer: str
    domain: str
    version: int | None
    documentation: str
    graph_name: str
    graph_documentation: str
    properties: dict[str, str]
    """Keys and values, which often hold labels or a vocabulary."""


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """An executor's memory and caches at one moment."""

    weight_bytes: int
    live_bytes: int
    """What runs in flight hold."""
    state_bytes: int
    """The caches that its runs have left in scopes, with their room to grow."""
    idle_bytes: int
    """What is kept for later runs."""
    cached_plans: int
    plan_misses: int
    """How often a new plan had to be made."""
    last_miss: str | None
    """Why, the last time that no cached plan fitted."""
    device: Mapping[str, int] = field(default_factory=dict, hash=False)
    """By name, how many graphs were captured or failed, and how many instructions take each slower way. Unstable."""


def native_source(model: Source) -> NativeSource:
    """A model in one of the forms that the native module takes."""
    if isinstance(model, _native.Files):
        return model
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"a model is a path, an hf:// address or bytes, and not {type(model).__name__}")
    return os.fsdecode(model)


class Model:
    """A compiled model."""

    def __init__(self, model: Source, load: Callable[[NativeSource], _native.Engine]) -> None:
        engine = load(native_source(model))
        self._load = load
        # Whatever compiles the model again starts from these, and never from its name.
        self._files = engine.files
        self._inputs = tuple(Port(**fields) for fields in engine.inputs)
        self._outputs = tuple(Port(**fields) for fields in engine.outputs)
        self._output_names = [port.name for port in self._outputs]
        self._metadata = Metadata(**engine.metadata)
        # A fork moves the engine from `_ready` to `_inherited`, since the child has none of its threads.
        self._ready: _native.Engine | None = engine
        self._inherited: _native.Engine | None = None
        self._restarting = threading.Lock()
        _ALIVE.add(self)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The inputs, in the model's order. One that has a default can be given only if it is `overridable`."""
        return self._inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The outputs, in the model's order."""
        return self._outputs

    @property
    def metadata(self) -> Metadata:
        """What the model's file says about itself."""
        return self._metadata

    def __repr__(self) -> str:
        return f"<oarlock.{type(self).__name__} from {self._required_names()} to {self._output_names}>"

    def _required_names(self) -> list[str]:
        return [port.name for port in self.inputs if not port.has_default]

    def _as_dict(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if type(inputs) is dict:
            return inputs
        if not hasattr(inputs, "keys"):
            raise InputError(f"give the inputs by name, as a dict with the keys {self._required_names()}")
        return dict(inputs)

    def _run(self, inputs: Mapping[str, Any], names: Sequence[str] | None, options: _native.RunOptions) -> list[Any]:
        return (self._ready or self._engine()).run(self._as_dict(inputs), names, options)

    def _named(self, names: Sequence[str] | None, values: list[Any]) -> dict[str, Any]:
        return dict(zip(self._output_names if names is None else names, values))  # noqa: B905

    def _engine(self) -> _native.Engine:
        """In a forked child, the first use starts new threads or, where that cannot be done, compiles again."""
        with self._restarting:
            if self._ready is None:
                if self._inherited is not None and self._inherited.restart():
                    self._ready = self._inherited
                else:
                    self._ready = self._load(self._files)
            return self._ready

    def _note_fork(self) -> None:
        if self._ready is not None:
            self._ready.inherit()
            self._inherited = self._ready
            self._ready = None
        self._restarting = threading.Lock()


_ALIVE: weakref.WeakSet[Model] = weakref.WeakSet()


def _note_fork() -> None:
    for model in _ALIVE:
        model._note_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
