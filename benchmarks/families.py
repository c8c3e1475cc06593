"""One op of each family, small and large: a node in ONNX's text syntax, and its PyTorch twin."""

from dataclasses import dataclass, field

import numpy as np

from benchmarks.timing import median_seconds


@dataclass
class Family:
    node: str
    twin: str  #: An expression in the node's input names, with `F` for torch.nn.functional.
    small: dict  #: Each fed input: a shape of floats, or (bound, shape) for indices.
    large: dict
    stored: dict = field(default_factory=dict)

    def arrays(self, size):
        rng = np.random.default_rng(0)
        return {
            name: rng.integers(0, *x)
            if isinstance(x[-1], tuple)
            else rng.uniform(-1, 1, x).astype("f4")
            for name, x in getattr(self, size).items()
        }

    def model(self, arrays):
        from onnx import numpy_helper, parser

        kinds = {"f": "float", "i": "int64"}
        inputs = ", ".join(
            f"{kinds[x.dtype.kind]}{list(x.shape)} {name}" for name, x in arrays.items()
        )
        node = self.node.format(**{name: x.shape for name, x in arrays.items()})
        model = parser.parse_model(
            f'<ir_version: 10, opset_import: ["": 23]> g ({inputs}) => (float[] y) {{ {node} }}'
        )
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(x), name) for name, x in self.stored.items()
        )
        return model.SerializeToString()


ROWS = {"x": (32, 128)}, {"x": (2048, 1024)}
IMAGES = {"x": (2, 16, 16, 16)}, {"x": (16, 64, 56, 56)}


def beside(sizes, **shapes):
    """The same sizes, with further inputs whose shapes follow from x's."""
    return [size | {name: shape(*size["x"]) for name, shape in shapes.items()} for size in sizes]


def recurrent(name, gates):
    sizes = {"x": (8, 4, 32)}, {"x": (40, 32, 256)}
    weights = dict.fromkeys("wr", lambda t, n, c: (1, gates * c, c))
    # ONNX orders the gates differently. Small weights keep the recurrence from being chaotic.
    order = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2]}[name]
    turned = ", ".join(
        f"{x}.view({gates}, -1, x.shape[2])[{order}].flatten(0, 1) * 0.05" for x in "wr"
    )
    state = "x.new_zeros(1, *x.shape[1:])"
    state = f"({state}, {state})" if name == "LSTM" else state
    call = f"torch.{name.lower()}(x, {state}, [{turned}], False, 1, 0.0, True, False, False)"
    options = ", linear_before_reset = 1" * (name == "GRU")
    return Family(
        f"a = Mul(w, small) b = Mul(r, small) y = {name}<hidden_size = {{x[2]}}{options}>(x, a, b)",
        f"{call}[0][:, None]",
        *beside(sizes, **weights),
        {"small": np.float32(0.05)},
    )


def channels(n, c, *_):
    return (c,)


FAMILIES = {
    "arithmetic": Family("y = Mul(x, b)", "x * b", *beside(ROWS, b=channels)),
    "activation": Family("y = Gelu(x)", "F.gelu(x)", *ROWS),
    "trigonometry": Family("y = Atan(x)", "x.atan()", *ROWS),
    "row sum": Family("y = ReduceSum(x, axes)", "x.sum(1, True)", *ROWS, {"axes": [1]}),
    "column max": Family("y = ReduceMax(x, axes)", "x.amax(0, True)", *ROWS, {"axes": [0]}),
    "cumulative sum": Family("y = CumSum(x, axis)", "x.cumsum(1)", *ROWS, {"axis": 1}),
    "softmax": Family("y = Softmax(x)", "x.softmax(-1)", *ROWS),
    "layer norm": Family(
        "y = LayerNormalization(x, g, b)",
        "F.layer_norm(x, g.shape, g, b)",
        *beside(ROWS, g=channels, b=channels),
    ),
    "group norm": Family(
        "y = GroupNormalization<num_groups = 4>(x, g, b)",
        "F.group_norm(x, 4, g, b)",
        *beside(IMAGES, g=channels, b=channels),
    ),
    "matmul": Family("y = MatMul(x, w)", "x @ w", *beside(ROWS, w=lambda n, c: (c, c))),
    "einsum": Family(
        'y = Einsum<equation = "bhik,bhjk->bijh">(x, w)',
        'torch.einsum("bhik,bhjk->bijh", x, w).contiguous()',
        *beside(IMAGES, w=lambda *shape: shape),
    ),
    "conv": Family(
        "y = Conv<pads = [1, 1, 1, 1]>(x, w)",
        "F.conv2d(x, w, padding=1)",
        *beside(IMAGES, w=lambda n, c, *_: (c, c, 3, 3)),
    ),
    "depthwise conv": Family(
        "y = Conv<pads = [1, 1, 1, 1], group = {x[1]}>(x, w)",
        "F.conv2d(x, w, padding=1, groups=len(w))",
        *beside(IMAGES, w=lambda n, c, *_: (c, 1, 3, 3)),
    ),
    "dilated 1-D conv": Family(
        "y = Conv<dilations = [3]>(x, w)",
        "F.conv1d(x, w, dilation=3)",
        *beside([{"x": (2, 16, 100)}, {"x": (4, 128, 4000)}], w=lambda n, c, t: (c, c, 5)),
    ),
    "3-D conv": Family(
        "y = Conv(x, w)",
        "F.conv3d(x, w)",
        *beside(
            [{"x": (1, 8, 8, 8, 8)}, {"x": (2, 32, 24, 24, 24)}], w=lambda n, c, *_: (c, c, 3, 3, 3)
        ),
    ),
    "transposed conv": Family(
        "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)",
        "F.conv_transpose2d(x, w, stride=2, padding=1)",
        *beside(IMAGES, w=lambda n, c, *_: (c, c // 2, 4, 4)),
    ),
    "max pool": Family(
        "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
        "F.max_pool2d(x, 3, 2, 1)",
        *IMAGES,
    ),
    "average pool": Family(
        "y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)", "F.avg_pool2d(x, 2)", *IMAGES
    ),
    **{
        f"{mode} resize": Family(
            f'y = Resize<mode = "{mode}">(x, , scales)',
            f'F.interpolate(x, scale_factor=2, mode="{twin}")',
            *IMAGES,
            {"scales": np.array([1, 1, 2, 2], "f4")},
        )
        for mode, twin in (("nearest", "nearest"), ("linear", "bilinear"))
    },
    "grid sample": Family(
        "y = GridSample(x, g)",
        "F.grid_sample(x, g, align_corners=False)",
        *beside(IMAGES, g=lambda n, c, h, w: (n, h, w, 2)),
    ),
    "reflecting pad": Family(
        'y = Pad<mode = "reflect">(x, pads)',
        'F.pad(x, (2, 2, 2, 2), "reflect")',
        *IMAGES,
        {"pads": [0, 0, 2, 2] * 2},
    ),
    "transpose": Family("y = Transpose(x)", "x.T.contiguous()", *ROWS),
    "concat": Family(
        "y = Concat<axis = 1>(x, b)", "torch.cat([x, b], 1)", *beside(ROWS, b=lambda *shape: shape)
    ),
    "gather": Family(
        "y = Gather(x, i)", "F.embedding(i, x)", *beside(ROWS, i=lambda n, c: (n, (n,)))
    ),
    "scatter": Family(
        'y = ScatterElements<axis = 1, reduction = "add">(x, i, u)',
        "x.scatter_add(1, i, u)",
        *beside(ROWS, i=lambda n, c: (c, (n, c // 2)), u=lambda n, c: (n, c // 2)),
    ),
    "top k": Family("y, places = TopK(x, k)", "x.topk(10)[0]", *ROWS, {"k": [10]}),
    "dft": Family(
        "y = DFT<onesided = 1>(x)",
        "torch.view_as_real(torch.fft.rfft(x[..., 0]))",
        {"x": (32, 128, 1)},
        {"x": (2048, 1024, 1)},
    ),
    "loss": Family(
        "y = SoftmaxCrossEntropyLoss(x, i)",
        "F.cross_entropy(x, i)",
        *beside(ROWS, i=lambda n, c: (c, (n,))),
    ),
    "lstm": recurrent("LSTM", 4),
    "gru": recurrent("GRU", 3),
    "attention": Family(
        "y = Attention<is_causal = 1>(x, k, v)",
        "F.scaled_dot_product_attention(x, k, v, is_causal=True)",
        *beside([{"x": (2, 4, 16, 32)}, {"x": (4, 12, 256, 64)}], k=lambda *s: s, v=lambda *s: s),
    ),
}


def _onnxgrad(family, arrays):
    import onnxgrad as og

    model = og.load(family.model(arrays))
    reals = [name for name, x in arrays.items() if x.dtype.kind == "f"]
    return lambda: model.run(arrays)["y"], lambda dy: model.vjp(arrays, {"y": dy}, reals)["x"]


def _onnxruntime(family, arrays):
    from benchmarks.engines.ort import open_session

    session = open_session(family.model(arrays))
    return lambda: session.run(None, arrays)[0], None


def _torch(family, arrays):
    import torch

    twin = eval(
        f"lambda {', '.join(arrays)}: {family.twin}", {"torch": torch, "F": torch.nn.functional}
    )

    def backward(dy):
        inputs = [torch.from_numpy(x).requires_grad_(x.dtype.kind == "f") for x in arrays.values()]
        wanted = [x for x in inputs if x.requires_grad]
        return (
            torch.autograd.grad(twin(*inputs), wanted, torch.from_numpy(dy))[0].contiguous().numpy()
        )

    return lambda: twin(*map(torch.from_numpy, arrays.values())).numpy(), backward


ENGINES = {"onnxgrad": _onnxgrad, "onnxruntime": _onnxruntime, "torch": _torch}


def _timed(call):
    """The median seconds, and numbers from which the engines' results can be compared."""
    result = call().astype(float)
    # Not through BLAS, whose threads would go on spinning while the call is timed.
    along, norm = (result.ravel() * np.cos(np.arange(result.size))).sum(), (result**2).sum() ** 0.5
    return {"seconds": median_seconds(call, 0.1, 5), "norm": norm, "along": along}


def measure(engine, name):
    results = {}
    for size in ("small", "large"):
        forward, backward = ENGINES[engine](FAMILIES[name], FAMILIES[name].arrays(size))
        results[f"{size}, forward"] = _timed(forward)
        if backward is not None:
            dy = np.asarray(np.random.default_rng(1).uniform(-1, 1, forward().shape), "f4")
            results[f"{size}, backward"] = _timed(lambda f=backward, dy=dy: f(dy))
    return results
