"""OpenVINO in float32, told the sizes in advance, and copying neither input nor output."""

import sys

# Importing its model converter, which is not used, would send a usage report.
sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None

import openvino  # noqa: E402


def inference(workload, folder, threads=None):
    core = openvino.Core()
    model = core.read_model(workload.path(folder, training=False))
    model.reshape(list(workload.shape))
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads or 0,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: request.infer(x, share_inputs=True, share_outputs=True)[0]
