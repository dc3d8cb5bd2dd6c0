"""An exported library, through ctypes."""

import ctypes as c

import numpy as np

import quantir
from quantir.runtime.tensors import numpy_dtype

USAGE, WEIGHTS, CPU, MEMORY, INPUT, OUTPUT = range(1, 7)


class Options(c.Structure):
    _fields_ = (("threads", c.c_int), ("arena", c.c_void_p), ("arena_bytes", c.c_size_t))


class Tensor(c.Structure):
    _fields_ = (("data", c.c_void_p), ("bytes", c.c_size_t), ("rank", c.c_int), ("dims", c.c_int64 * 64))


class Info(c.Structure):
    _fields_ = (
        *((name, c.c_char_p) for name in ("name", "dtype", "type")),
        ("element_bytes", c.c_size_t),
        ("rank", c.c_int),
        ("dims", c.POINTER(c.c_int64)),
        ("bytes", c.c_int64),
        ("access", c.c_int),
    )


class Signature(c.Structure):
    pass


Signature._fields_ = (
    ("name", c.c_char_p),
    *((name, c.c_size_t) for name in ("input_count", "output_count")),
    *((name, c.POINTER(Info)) for name in ("inputs", "outputs")),
    ("next", c.POINTER(Signature)),
)


class Refusal(Exception):
    def __str__(self):
        return "{}: {}".format(*self.args)


def tensor(array, shape=None):
    shape = array.shape if shape is None else shape
    return Tensor(array.ctypes.data, array.nbytes, len(shape), shape)


class Library:
    def __init__(self, model, folder):
        quantir.export(model, folder)
        self.weights, self.code = folder / "model.weights", c.CDLL(folder / "libmodel.so")
        self.code.model_describe.restype = c.POINTER(Signature)
        self.code.model_arena_bytes.restype = c.c_size_t

    def describe(self, name=None):
        return self.code.model_describe(name)[0]

    def create(self, source=None, **options):
        """From a path, or from the memory of an array."""
        context, rest = c.c_void_p(1), c.byref(Options(**options))
        if isinstance(source, np.ndarray):
            arguments = c.c_void_p(source.ctypes.data), c.c_size_t(source.nbytes)
            self._call("create_from_memory", *arguments, rest, c.byref(context))
        else:
            self._call("create", bytes(source or self.weights), rest, c.byref(context))
        return context

    def run_tensors(self, context, inputs, outputs, entry_point=None):
        """Returns the tensors as the call left them."""
        inputs, outputs = ((Tensor * len(each))(*each) for each in (inputs, outputs))
        counts = c.c_size_t(len(inputs)), c.c_size_t(len(outputs))
        self._call("run", context, entry_point, inputs, counts[0], outputs, counts[1])
        return inputs, outputs

    def run(self, context, *arrays, entry_point=None):
        signature, results = self.describe(entry_point), []
        inputs = [each if isinstance(each, Tensor) else tensor(each) for each in arrays]
        _, outputs = self.run_tensors(context, inputs, [Tensor()] * signature.output_count, entry_point)
        for output, info in zip(outputs, signature.outputs, strict=False):
            flat = np.frombuffer(c.string_at(output.data, output.bytes), numpy_dtype(info.dtype.decode()))
            results.append(flat.reshape(output.dims[: output.rank]))
            c.CDLL(None).free(c.c_void_p(output.data))
        return results

    def _call(self, function, *arguments):
        message = c.create_string_buffer(1024)
        if status := getattr(self.code, f"model_{function}")(*arguments, message):
            raise Refusal(status, message.value.decode())
