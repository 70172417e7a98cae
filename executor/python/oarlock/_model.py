"""What executors and pipelines share: loading, the way into a run, and surviving a fork."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from oarlock import _native
from oarlock._signature import Port, Signature

Source = str | os.PathLike[str] | bytes | bytearray | memoryview


class Options(TypedDict, total=False):
    """The keyword arguments of `Executor` and `Pipeline`."""

    threads: int | None
    """The threads that one run may use, the caller's included. By default, all that the process may have."""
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
    """A budget for the weights and all runs in flight, in bytes or as text such as `512MiB`."""
    seed: int
    """The seed of random operators, unless a run has its own: 0 by default."""
    cache_capacity: int
    """How many sets of input shapes keep their plan: 16 by default."""
    carry: dict[str, str]
    """Outputs, each with the input that it becomes in the next run with the same `Scope`."""
    overridable: Sequence[str]
    """Inputs with a default that runs may override. All other defaults are compiled in."""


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
    idle_bytes: int
    """What is kept for later runs."""
    cached_plans: int
    plan_misses: int
    """How often a new plan had to be made."""
    last_miss: str | None
    """Why, the last time that no cached plan fitted."""


def pin(model: Source) -> tuple[str | bytes, str | bytes]:
    """The model as it was named, for messages, and in a form that a later change of folder does not affect."""
    if isinstance(model, bytes | bytearray | memoryview):
        return (content := bytes(model)), content
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"a model is a path, an hf:// address or bytes, and not {type(model).__name__}")
    name = os.fsdecode(model)
    return name, name if name.startswith("hf://") else str(Path(name).absolute())


class Model:
    """A compiled model."""

    def __init__(self, model: Source, load: Callable[[str | bytes], _native.Engine]) -> None:
        named, self._source = pin(model)
        engine = load(named)
        self._load, self._signature, self._metadata = load, Signature(engine), Metadata(**engine.metadata)
        self._ready: _native.Engine | None = engine
        self._inherited: tuple[_native.Engine | None, threading.Lock] = (None, threading.Lock())
        _ALIVE.add(self)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The inputs, in the model's order. One that has a default can be given only if it is `overridable`."""
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The outputs, in the model's order."""
        return self._signature.outputs

    @property
    def metadata(self) -> Metadata:
        """What the model's file says about itself."""
        return self._metadata

    def __repr__(self) -> str:
        inputs = [port.name for port in self.inputs if not port.has_default]
        return f"<oarlock.{type(self).__name__} from {inputs} to {self._signature.output_names}>"

    def _run(self, inputs: Mapping[str, Any], names: Sequence[str] | None, terms: _native.Terms) -> list[Any]:
        engine, signature = self._ready or self._engine(), self._signature
        if signature.is_plain and type(inputs) is dict:
            return engine.run(inputs, None if names is None else signature.positions(names), terms)
        names = signature.output_names if names is None else names
        return signature.unpack(names, engine.run(signature.pack(inputs), signature.positions(names), terms))

    def _named(self, names: Sequence[str] | None, values: list[Any]) -> dict[str, Any]:
        return dict(zip(self._signature.output_names if names is None else names, values))  # noqa: B905

    def _engine(self) -> _native.Engine:
        """In a forked child, the first use starts new threads or, where that cannot be done, loads the model again."""
        inherited, lock = self._inherited
        with lock:
            if self._ready is None:
                self._ready = inherited if inherited and inherited.restart() else self._load(self._source)
            return self._ready

    def _note_fork(self) -> None:
        if self._ready is not None:
            self._ready.inherit()
        self._ready, self._inherited = None, (self._ready or self._inherited[0], threading.Lock())


_ALIVE: weakref.WeakSet[Model] = weakref.WeakSet()


def _note_fork() -> None:
    for model in _ALIVE:
        model._note_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
