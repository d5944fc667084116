"""Builds the C++ parts. The rest of the packaging is in pyproject.toml."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

FOLDERS = [marker.parent for marker in Path().glob("*/py.typed")]
PACKAGES = sorted(
    ".".join(["peerd", *file.parent.parts]) for top in FOLDERS for file in top.rglob("__init__.py")
)
SOURCE = Path("engine/native/src")
# An install goes on without the C++ parts, but a wheel for other machines must not.
OPTIONAL = not os.environ.get("PEERD_REQUIRE_KERNEL")

KERNEL = Extension(
    "peerd.engine.native._kernel",
    sources=sorted(path.as_posix() for path in SOURCE.rglob("*.cpp")),
    depends=sorted(path.as_posix() for path in SOURCE.rglob("*.h")),
    include_dirs=[SOURCE.as_posix()],
    language="c++",
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    extra_compile_args=[
        *("-std=c++17", "-O3", "-g0", "-pthread", "-fvisibility=hidden"),
        # Results are bit-identical only if the compiler neither fuses nor reorders arithmetic.
        *("-fno-fast-math", "-ffp-contract=off"),
    ],
    extra_link_args=["-pthread"],
    optional=OPTIONAL,
)

# A plain library, which the process that runs llama.cpp opens with ctypes.
LLAMACPP_HOOKS = Extension(
    "peerd.engine.llamacpp.inside._hooks",
    sources=sorted(path.as_posix() for path in Path("engine/llamacpp/src").glob("*.cpp")),
    language="c++",
    py_limited_api=True,
    extra_compile_args=["-std=c++17", "-O2", "-g0"],
    optional=OPTIONAL,
)


class BuildIfPossible(build_ext):
    def build_extension(self, ext: Extension) -> None:
        compile_in_turn = self.compiler.compile

        def compile_side_by_side(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_in_turn([source], **options)[0], sources))

        self.compiler.compile = compile_side_by_side
        try:
            super().build_extension(ext)
        except (BaseError, CCompilerError) as error:
            if not ext.optional:
                raise
            print(
                f"peerd: the native kernel could not be built ({error}).\n"
                "peerd: installing without it, so models will run more slowly, through transformers."
                if ext is KERNEL
                else f"peerd: the hooks for llama.cpp could not be built ({error}), so it cannot be used.",
                file=sys.stderr,
            )


setup(
    packages=PACKAGES,
    ext_modules=[KERNEL, LLAMACPP_HOOKS],
    cmdclass={"build_ext": BuildIfPossible},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
