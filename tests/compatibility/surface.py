"""Lists what programs and scripts may rely on, one line for each fact, so that lists compare."""

import inspect
from importlib import import_module
from typing import Literal, get_args, get_origin

from tests.compatibility import user

_MODULES = ("shardbag", "shardbag.torch", "shardbag.testing")
_PROTOS = ("embeddings", "model", "shards", "stream")
_CONTEXT = "__enter__ __exit__"
# The documented methods. Users never construct a class whose `__init__` is not listed.
_METHODS = {
    "Client": f"__init__ lookup model status close {_CONTEXT}",
    "AsyncClient": "__init__ lookup model status close __aenter__ __aexit__",
    "JaggedBatch": "__init__ split",
    "Pooled": "__getitem__ __contains__",
    "Tls": "__init__",
    "Publisher": f"__init__ publish close {_CONTEXT}",
    "RemoteEmbeddingBagCollection": "forward embedding_bag_configs is_weighted",
    "RemoteEmbeddingCollection": (
        "forward embedding_configs embedding_dim embedding_names_by_table need_indices"
    ),
}


def python_api():
    facts = []
    for module in map(import_module, _MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                facts += _class(path, value, _METHODS.get(name, "").split())
            elif callable(value):
                facts += _function(path, value)
    return facts


def _class(path, kind, methods):
    yield f"{path} is a class"
    for base in kind.__mro__[1:]:
        if base.__name__ in ("Error", "Exception", "Module"):
            yield f"{path} derives from {base.__name__}"
    for name in methods:
        yield from _function(f"{path}.{name}", getattr(kind, name))


def _function(path, function):
    needed, optional = [], []
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path} takes {each.kind.description} arguments"
        elif each.name != "self":
            place = "by keyword" if each.kind is each.KEYWORD_ONLY else f"at {at}"
            place += " only" if each.kind is each.POSITIONAL_ONLY else ""
            if each.default is each.empty:
                needed.append(each.name)
            else:
                optional.append(each.name)
                yield f"{path} takes {each.name}={each.default!r} {place}"
            yield f"{path} takes {each.name} {place}"
    kind = "coroutine" if inspect.iscoroutinefunction(function) else "function"
    # A caller may go on giving an argument that is no longer needed.
    for count in range(len(optional) + 1):
        yield f"{path} is a {kind} that needs {needed + optional[:count]}"


def command_line():
    root = user.command_line()
    commands = {f"shardbag {name}": command for name, command in root.commands.items()}
    return [
        fact
        for name, command in {"shardbag": root, **commands}.items()
        for fact in _command(name, command.params)
    ]


def _command(name, parameters):
    arguments = [each for each in parameters if each.param_type_name == "argument"]
    needed = []
    for each in parameters:
        is_argument = each.param_type_name == "argument"
        flags = [f"argument {arguments.index(each)}"] if is_argument else each.opts
        needed += flags[:1] if each.required else []
        for flag in [*flags, *each.secondary_opts]:
            takes = "is a switch" if getattr(each, "is_flag", False) else "takes a value"
            if is_argument and each.nargs == -1:
                yield f"{name} {flag} {takes}"  # One value is still enough.
            takes += ", many times" if each.multiple or each.nargs == -1 else ""
            takes += "" if each.default is None else f", by default {each.default}"
            yield f"{name} {flag} {takes}" + (f", or ${each.envvar}" if each.envvar else "")
            yield from (
                f"{name} {flag} may be {c}" for c in _choices(each.type_descriptor.annotation)
            )
    optional = [f"argument {at}" for at, each in enumerate(arguments) if not each.required]
    for count in range(len(optional) + 1):
        yield f"{name} needs {sorted(needed + optional[:count])}"


def _choices(kind):
    return get_args(kind) if get_origin(kind) is Literal else ()


def protos():
    facts = []
    for name in _PROTOS:
        file = import_module(f"shardbag.v1.{name}_pb2").DESCRIPTOR
        facts += _types(file.message_types_by_name, file.enum_types_by_name)
        for service in file.services_by_name.values():
            facts += [
                f"{each.full_name} takes {'many ' * each.client_streaming}{each.input_type.name}, "
                f"gives {'many ' * each.server_streaming}{each.output_type.name}"
                for each in service.methods
            ]
    return facts


def _types(messages, enums):
    for enum in enums.values():
        yield from (f"{enum.full_name}.{each.name} = {each.number}" for each in enum.values)
    for message in messages.values():
        for each in message.fields:
            kind = getattr(each.message_type or each.enum_type, "name", f"type {each.type}")
            count = "repeated " if each.is_repeated else "optional " if each.has_presence else ""
            yield f"{each.full_name} = {each.number}, {count}{kind}"
        yield from _types(message.nested_types_by_name, message.enum_types_by_name)


PARTS = {part.__name__: part for part in (python_api, command_line, protos)}
