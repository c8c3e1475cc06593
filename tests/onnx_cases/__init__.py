"""One table of cases for every ONNX op, a family a file. Each file has a list called CASES."""

import importlib
import pkgutil
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

LATEST = 22


@dataclass
class Case:
    """One node.

    An input is a shape, for normal noise that is fed and differentiated; a `Fed` array; any other
    array, which is stored in the file as a setting; or None, if it is omitted.
    """

    op: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    opset: int = LATEST
    outputs: int = 1
    domain: str = ""
    #: "onnxruntime"; "reference" for ONNX's evaluator; or a function of the input arrays.
    judge: object = "onnxruntime"
    #: False where finite differences cannot judge: steps, straight-through estimates.
    smooth: bool = True

    @property
    def name(self):
        shown = ",".join(
            f"{key}={x}" for key, x in self.attributes.items() if isinstance(x, int | str)
        )
        return f"{self.op}-{self.opset}{f'-{shown}' if shown else ''}"

    def arrays(self, dtype=np.float32, seed=0):
        """Every input in order. Float32 ones take `dtype`."""
        rng, arrays = np.random.default_rng(seed), []
        for x in self.inputs:
            x = rng.normal(size=x).astype("f4") if isinstance(x, tuple) else x
            x = x.array if isinstance(x, Fed) else x
            is_real = x is not None and np.asarray(x).dtype == np.float32
            arrays.append(x if x is None else np.asarray(x, dtype if is_real else None))
        return arrays

    def build(self, dtype=np.float32):
        """The model, and what to feed it."""
        names = [f"x{place}" * (x is not None) for place, x in enumerate(self.inputs)]
        feeds, stored = {}, []
        for name, given, array in zip(names, self.inputs, self.arrays(dtype), strict=True):
            if isinstance(given, tuple | Fed):
                feeds[name] = array
            elif name:
                stored.append(onnx.numpy_helper.from_array(array, name))
        results = [f"y{place}" for place in range(self.outputs)]
        node = helper.make_node(self.op, names, results, domain=self.domain, **self.attributes)
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
            )
            for name, x in feeds.items()
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, results))
        opsets = {"": LATEST} | {self.domain: self.opset}
        model = helper.make_model(
            helper.make_graph([node], self.op, inputs, outputs, stored),
            opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
            ir_version=10,
        )
        return model, feeds


@dataclass
class Fed:
    """An input with chosen contents. If it is float32, it is differentiated."""

    array: object


def uniform(low, high, *shape):
    return Fed(np.random.default_rng(shape).uniform(low, high, shape).astype("f4"))


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def all_cases():
    families = [
        importlib.import_module(f"{__name__}.{x.name}") for x in pkgutil.iter_modules(__path__)
    ]
    return [case for family in families for case in family.CASES]
