"""llama.cpp's C functions. The package declares llama's, and here are ggml's and our own."""

import ctypes
import importlib.util
from collections import deque
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint8, c_void_p
from typing import Any

import llama_cpp

from peerd.engine.llamacpp.installation import HOOKS

_ERROR_LEVEL = 4


class LlamaError(Exception):
    """A call failed. The library's own words about it are added."""

    def __init__(self, what: str) -> None:
        super().__init__("; ".join([what, *_errors]))
        _errors.clear()


class Tensor(ctypes.Structure):
    """The start of a ggml_tensor."""


Tensor._fields_ = [
    ("type", c_int32),
    ("buffer", c_void_p),
    ("lengths", c_int64 * 4),
    ("strides", c_size_t * 4),
    ("op", c_int32),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("sources", POINTER(Tensor) * 10),
    ("view_source", c_void_p),
    ("view_offset", c_size_t),
    ("data", c_void_p),
    ("name", ctypes.c_char * 64),
]
COMPUTE_FLAG = 16


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("quantized", c_bool),
        ("to_float", CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


class BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


Fill = CFUNCTYPE(c_int64, c_void_p, c_int64, c_int64)


def _declare(library: ctypes.CDLL, **signatures: tuple[Any, ...]) -> Any:
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


# The package ships each library under three names, as copies. Only llama's handle leads to those in use.
ggml = _declare(
    llama_cpp.llama_cpp._lib,
    ggml_get_type_traits=(POINTER(TypeTraits), c_int),
    ggml_op_name=(c_char_p, c_int),
    ggml_backend_dev_count=(c_size_t,),
    ggml_backend_dev_get=(c_void_p, c_size_t),
    ggml_backend_dev_name=(c_char_p, c_void_p),
    ggml_backend_dev_description=(c_char_p, c_void_p),
    ggml_backend_dev_type=(c_int, c_void_p),
    ggml_backend_dev_memory=(None, c_void_p, POINTER(c_size_t), POINTER(c_size_t)),
    ggml_backend_dev_buffer_type=(c_void_p, c_void_p),
    ggml_backend_cpu_buffer_type=(c_void_p,),
    ggml_backend_buft_alloc_buffer=(c_void_p, c_void_p, c_size_t),
    ggml_backend_buffer_clear=(None, c_void_p, c_uint8),
    ggml_backend_buffer_free=(None, c_void_p),
)

_spec = importlib.util.find_spec(HOOKS)
assert _spec and _spec.origin, "`unavailable` has checked"
hooks = _declare(
    ctypes.CDLL(_spec.origin),
    gate_new=(c_void_p, c_void_p, c_void_p),
    gate_free=(None, c_void_p),
    gate_open=(None, c_void_p, c_char_p, c_char_p, c_bool, c_void_p, c_size_t),
    gate_passed=(c_bool, c_void_p),
    stream_open=(c_void_p, Fill, c_int64, c_size_t),
    stream_close=(None, c_void_p),
)

_errors: deque[str] = deque(maxlen=2)


def _note(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip()[:200])


_on_log = llama_cpp.llama_log_callback(_note)
llama_cpp.llama_log_set(_on_log, None)
llama_cpp.llama_backend_init()
