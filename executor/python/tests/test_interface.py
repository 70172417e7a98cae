"""Stubs and docstrings."""

import ast
import inspect
from pathlib import Path

import oarlock
import oarlock.onnxruntime
from oarlock import _native


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_stub_has_what_the_native_module_has():
    stub = ast.parse(Path(oarlock.__file__).with_name("_native.pyi").read_text())
    defined = {node.name: node for node in stub.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    assert {*defined, "VERSION"} == public(_native.__all__)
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
