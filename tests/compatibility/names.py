"""Lists the public Python names of the installation that runs it, as JSON.

A function or class has the list of its parameters. A property, attribute or field has null, and a string
constant its value. `A.b.c` is field `c` of the structs in `A.b`, and `A < B` says that A is a subclass of B.
"""

import dis
import importlib
import inspect
import json
import typing

import msgspec

MODULES = ["peerd.client", "peerd.daemon", "peerd.research"]
PROTOCOLS = {"__enter__", "__exit__", "__aiter__", "__anext__", "__len__", "__getitem__"}


def parameters(function):
    """As they are written, without the annotations: `a`, `b=1`, `*`, `**rest`."""
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    words = [str(each) for each in bare]
    kinds = [each.kind for each in bare]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        words.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    return words


def fields(path, annotation):
    if inspect.isclass(annotation) and issubclass(annotation, msgspec.Struct):
        for field in msgspec.structs.fields(annotation):
            yield f"{path}.{field.name}", None
            yield from fields(f"{path}.{field.name}", field.type)
    for argument in typing.get_args(annotation):
        yield from fields(path, argument)


def members(path, kind):
    for base in reversed(kind.__mro__):
        if base not in (kind, object) and not base.__name__.startswith("_"):
            yield f"{path} < {base.__name__}", None
        if not base.__module__.startswith("peerd."):
            continue
        for name, member in vars(base).items():
            if name == "__init__":
                stored = [each.argval for each in dis.get_instructions(member) if each.opname == "STORE_ATTR"]
                yield from ((f"{path}.{each}", None) for each in stored if not each.startswith("_"))
            elif name in PROTOCOLS or not name.startswith("_"):
                yield from described(f"{path}.{name}", getattr(kind, name))


def described(path, value):
    if inspect.isclass(value):
        is_struct = issubclass(value, msgspec.Struct)
        yield path, parameters(value) if is_struct else parameters(value.__init__)[1:]
        yield from members(path, value)
        yield from fields(path, value)
    elif callable(value):
        yield path, parameters(value)
    else:
        yield path, value if isinstance(value, str) else None


def public_names():
    listing = dict(
        described("peerd.engine.native.variants", importlib.import_module("peerd.engine.native").variants)
    )
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            listing.update(described(f"{module.__name__}.{name}", getattr(module, name)))
    return listing


if __name__ == "__main__":
    print(json.dumps(public_names()))
