"""onnxgrad, with its defaults."""

import itertools

from onnx import parser

import onnxgrad as og
from benchmarks.workloads import CHAIN_BIAS, CHAIN_LAMBD, CHAIN_RATIO, LEARNING_RATE


def trainer(workload, folder, rate=LEARNING_RATE, memory_limit=None, **options):
    """The options are those of `og.load`."""
    model = og.load(workload.path(folder), **options)
    return og.Trainer(model, "cross_entropy", og.optim.AdamW(rate), memory_limit=memory_limit)


def training(workload, folder, **options):
    return trainer(workload, folder, **options).step


def inference(workload, folder, **options):
    model = og.load(workload.path(folder, training=False), **options)
    return lambda x: model.run({"x": x})["logits"]


def chain(x, dy):
    model = og.load(
        parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        chain (float[n] x) => (float[n] y) <float ratio = {{{CHAIN_RATIO}}}> {{
            s = Sigmoid(x)
            d = Dropout(s, ratio)
            y = Shrink<lambd = {CHAIN_LAMBD}, bias = {CHAIN_BIAS}>(d)
        }}""")
    )
    seeds = itertools.count()

    def both():
        mode = {"training": True, "seed": next(seeds)}
        return model.run({"x": x}, **mode)["y"], model.vjp({"x": x}, {"y": dy}, ["x"], **mode)["x"]

    return both
