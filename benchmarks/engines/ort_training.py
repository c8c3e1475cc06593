"""onnxruntime-training, told the sizes in advance. It runs in an environment of its own."""

import sys
import tempfile
import types

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.engines.ort import session_options
from benchmarks.workloads import LEARNING_RATE

# These are its wrappers of PyTorch's optimizers. They are not used, and would need PyTorch.
sys.modules["onnxruntime.training.optim"] = types.ModuleType("optim")

from onnxruntime.training import api, artifacts, onnxblock  # noqa: E402


def _complete(graph):
    """Its gradients read outputs that the exporter leaves out. Attention's dropout goes on."""
    graph.node.insert(0, _constant("on", True))
    for node in graph.node:
        count = {"Dropout": 2, "LayerNormalization": 3}.get(node.op_type, 0)
        node.output.extend([f"{node.output[0]}.{k}" for k in range(len(node.output), count)])
        if node.op_type == "Dropout":
            node.input[2:] = ["on"]


def _constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))


def _with_loss(workload, folder):
    model = onnx.load(workload.path(folder))
    _complete(model.graph)
    graph, labels = model.graph, workload.batch()["label"].shape
    scores = "logits"
    if workload.dense and not workload.images:  # The loss takes its classes on the second axis.
        graph.node.append(_constant("rows", [-1, workload.classes]))
        graph.node.append(helper.make_node("Reshape", ["logits", "rows"], ["scores"]))
        scores, labels = "scores", [int(np.prod(labels))]
    graph.node.append(
        helper.make_node("SoftmaxCrossEntropyLoss", [scores, "label"], ["loss", "log_prob"], "loss")
    )
    for axis, size in zip(graph.input[0].type.tensor_type.shape.dim, workload.shape, strict=True):
        axis.dim_value = size
    graph.input.append(helper.make_tensor_value_info("label", onnx.TensorProto.INT64, labels))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, []))
    return model, labels


def training(workload, folder, threads=None):
    model, labels = _with_loss(workload, folder)
    names = [x.name for x in model.graph.initializer]
    statistics = [name for name in names if ".running_" in name]
    with tempfile.TemporaryDirectory() as made:
        artifacts.generate_artifacts(
            model,
            requires_grad=[name for name in names if name not in statistics],
            frozen_params=statistics,
            optimizer=onnxblock.optim.AdamW(eps=1e-8, weight_decay=0.01),
            artifact_directory=made,
        )
        module = api.Module(
            f"{made}/training_model.onnx",
            api.CheckpointState.load_checkpoint(f"{made}/checkpoint"),
            session_options=session_options(threads),
        )
        optimizer = api.Optimizer(f"{made}/optimizer_model.onnx", module)
    optimizer.set_learning_rate(LEARNING_RATE)

    def step(batch):
        loss = module(batch["x"], batch["label"].reshape(labels))
        optimizer.step()
        module.lazy_reset_grad()
        return float(loss)

    return step
