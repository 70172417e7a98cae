"""The snapshot of the public interface, stubs and docstrings."""

import ast
import dataclasses
import enum
import inspect
import os
import typing
from pathlib import Path

import oarlock
import oarlock.onnxruntime
from oarlock import _native
from oarlock.onnxruntime import backend, capi

SNAPSHOT = Path(__file__).parents[3] / "docs/interface/python.txt"
MODULES = [oarlock, oarlock.onnxruntime, backend, *(getattr(capi, name) for name in capi.__all__)]
PROTOCOLS = {
    "__array__",
    "__contains__",
    "__delitem__",
    "__dlpack__",
    "__dlpack_device__",
    "__getitem__",
    "__setitem__",
}


def public(names):
    return {name for name in names if not name.startswith("_")}


def parameters(function):
    """Without annotations, whose text changes with the versions of Python and NumPy."""
    given = inspect.signature(function).parameters.values()
    return inspect.Signature([one.replace(annotation=one.empty) for one in given if one.name != "self"])


def describe_class(name, kind):
    if issubclass(kind, enum.Enum):
        return [f"{name}.{key} = {member.value}" for key, member in kind.__members__.items()]
    if typing.is_typeddict(kind):
        return [f"{name}[{key!r}]" for key in kind.__annotations__]
    if issubclass(kind, Exception):
        return [f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2]]
    has_constructor = kind.__init__ is not object.__init__ or kind.__text_signature__
    lines = [f"{name}{parameters(kind) if has_constructor else ''}"]
    members = {key for base in kind.__mro__ if base.__module__.startswith("oarlock") for key in vars(base)}
    members |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for key in sorted(public(members)):
        member = getattr(kind, key, None)
        lines.append(f"{name}.{key}{parameters(member) if callable(member) else ''}")
    return lines + [f"{name}.{key}" for key in sorted(members & PROTOCOLS)]


def describe_modules():
    lines, seen = [], {}
    for module in MODULES:
        for key in sorted(module.__all__):
            name, item = f"{module.__name__}.{key}", getattr(module, key)
            if seen.setdefault(item, name) != name:
                lines.append(f"{name} = {seen[item]}")
            elif inspect.isclass(item):
                lines += describe_class(name, item)
            else:
                lines.append(f"{name}{parameters(item) if callable(item) else ''}")
    return lines


def test_the_interface_is_that_of_the_snapshot():
    lines = describe_modules()
    if os.environ.get("OARLOCK_BLESS") == "1":
        SNAPSHOT.write_text("".join(f"{line}\n" for line in lines), newline="\n")
    assert lines == SNAPSHOT.read_text().splitlines(), "if no user's program breaks, run this with OARLOCK_BLESS=1"


def test_the_packages_show_only_what_they_export():
    for package in (oarlock, oarlock.onnxruntime):
        assert all(inspect.ismodule(vars(package)[name]) for name in public(vars(package)) - {*package.__all__})


def test_the_stub_has_what_the_native_module_has():
    stub = ast.parse(Path(oarlock.__file__).with_name("_native.pyi").read_text())
    defined = {node.name: node for node in stub.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    assert {*defined, "NO_MODEL_VERSION", "ONNXRUNTIME_VERSION", "VERSION"} == public(_native.__all__)
    for name, node in defined.items():
        if isinstance(node, ast.ClassDef):
            members = (member.name for member in node.body if isinstance(member, ast.FunctionDef))
            assert public(members) == public(vars(getattr(_native, name))), name
        else:
            assert [argument.arg for argument in node.args.args] == [*inspect.signature(vars(_native)[name]).parameters]


def test_everything_public_has_a_docstring():
    for module in (oarlock, oarlock.onnxruntime):
        for item in (getattr(module, name) for name in module.__all__):
            assert item.__doc__, item
            if inspect.isclass(item):
                for member in (vars(item)[name] for name in public(vars(item))):
                    assert member.__doc__ or inspect.ismemberdescriptor(member) or not hasattr(member, "__get__"), (
                        member
                    )
