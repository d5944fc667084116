"""Plants a bug in the source of a running function."""

import inspect
import sys
import textwrap


def plant(monkeypatch, function, right, wrong):
    source = textwrap.dedent(inspect.getsource(function)).removeprefix("@property\n")
    assert source.count(right) == 1, "the code has changed; plant this bug anew"
    namespace = dict(vars(sys.modules[function.__module__]))
    exec(source.replace(right, wrong), namespace)
    monkeypatch.setattr(function, "__code__", namespace[function.__name__].__code__)
