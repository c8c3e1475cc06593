"""onnxruntime, told the sizes in advance."""

import onnxruntime

onnxruntime.disable_telemetry_events()


def session_options(threads=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or 0
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    return options


def open_session(model, threads=None, **sizes):
    options = session_options(threads)
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def inference(workload, folder, threads=None):
    batch, length, *_ = workload.shape
    path = workload.path(folder, training=False)
    session = open_session(path, threads, batch=batch, length=length)
    return lambda x: session.run(["logits"], {"x": x})[0]
