"""Each engine's way to do each job. An engine is imported only by the process that times it."""

import numpy as np

from benchmarks.workloads import CHAIN_BIAS, CHAIN_LAMBD, CHAIN_RATIO, LEARNING_RATE


def model_path(folder, workload, dropout):
    return (workload if dropout else workload.without_dropout()).path(folder)


def onnxgrad_trainer(folder, workload, dropout, **options):
    import onnxgrad as og

    model = og.load(model_path(folder, workload, dropout))
    return og.Trainer(model, "cross_entropy", og.optim.AdamW(LEARNING_RATE), **options)


def torch_step(workload, dropout, compile):
    import torch

    from benchmarks.models import build

    layout = torch.channels_last if len(workload.shape) == 4 else torch.preserve_format
    model = build(workload if dropout else workload.without_dropout()).to(memory_format=layout)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def loss_of(x, label):
        logits = model(x)
        if workload.dense and not workload.images:
            logits, label = logits.flatten(0, 1), label.flatten()
        return torch.nn.functional.cross_entropy(logits, label)

    loss_of = torch.compile(loss_of) if compile else loss_of

    def step(batch):
        optimizer.zero_grad()
        x = torch.from_numpy(batch["x"]).to(memory_format=layout)
        loss = loss_of(x, torch.from_numpy(batch["label"]))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def training_step(engine, folder, workload, dropout):
    """A function from a NumPy batch to the loss, which also updates the weights."""
    if engine == "onnxgrad":
        return onnxgrad_trainer(folder, workload, dropout).step
    return torch_step(workload, dropout, compile=engine == "torch.compile")


def chain(engine, x, dy):
    """A function that gives y = shrink(dropout(sigmoid(x))), and x's gradient for `dy`."""
    return {"onnxgrad": _onnxgrad_chain, "jax": _jax_chain}.get(engine, _torch_chain)(engine, x, dy)


def _onnxgrad_chain(engine, x, dy):
    from onnx import parser

    import onnxgrad as og

    model = og.load(
        parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        chain (float[n] x) => (float[n] y) <float ratio = {{{CHAIN_RATIO}}}> {{
            s = Sigmoid(x)
            d = Dropout(s, ratio)
            y = Shrink<lambd = {CHAIN_LAMBD}, bias = {CHAIN_BIAS}>(d)
        }}""")
    )
    seeds = iter(range(1 << 62))

    def both():
        mode = {"training": True, "seed": next(seeds)}
        return model.run({"x": x}, **mode)["y"], model.vjp({"x": x}, {"y": dy}, ["x"], **mode)["x"]

    return both


def _shrink(module, x):
    above = module.where(x > CHAIN_LAMBD, x - CHAIN_BIAS, 0)
    return module.where(x < -CHAIN_LAMBD, x + CHAIN_BIAS, above)


def _torch_chain(engine, x, dy):
    import torch

    def forward(x):
        return _shrink(torch, torch.nn.functional.dropout(x.sigmoid(), CHAIN_RATIO))

    forward = torch.compile(forward) if engine == "torch.compile" else forward
    x, dy = torch.from_numpy(x).requires_grad_(), torch.from_numpy(dy)

    def both():
        y = forward(x)
        return y.detach().numpy(), torch.autograd.grad(y, x, dy)[0].numpy()

    return both


def _jax_chain(engine, x, dy):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def compiled(x, dy, seed):
        def forward(x):
            keep = jax.random.bernoulli(jax.random.key(seed), 1 - CHAIN_RATIO, x.shape)
            return _shrink(jnp, jnp.where(keep, jax.nn.sigmoid(x) / (1 - CHAIN_RATIO), 0))

        y, pull_back = jax.vjp(forward, x)
        return y, pull_back(dy)[0]

    x, dy, seeds = jnp.asarray(x), jnp.asarray(dy), iter(range(1 << 30))
    return lambda: tuple(map(np.asarray, compiled(x, dy, next(seeds))))
