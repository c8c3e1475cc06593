"""Code for one example, with its repeated parts marked as cells."""

import onnxgrad as og
from benchmarks.dynamic.tasks import RATE, TABLES


def _prepared(weights):
    p = {name: og.Parameter(array, name) for name, array in weights.items()}
    sparse = {tuple(name for name in TABLES if name in p): {"sparse": True}}

    def affine(name, *parts):
        return p[name] @ og.concatenate(parts) + p[f"{name}_bias"]

    return p, affine, og.optim.Adam(RATE, groups=sparse)


def _gates(x, count):
    size = len(x) // count
    return [x[n * size : (n + 1) * size] for n in range(count)]


def trees(task, weights):
    p, affine, optimizer = _prepared(weights)

    @og.cell
    def leaf(word):
        i, o, u = _gates(affine("leaf", p["words"][word]), 3)
        c = og.sigmoid(i) * og.tanh(u)
        return og.sigmoid(o) * og.tanh(c), c

    @og.cell
    def join(left, right):
        i, o, u, f, g = _gates(affine("join", left[0], right[0]), 5)
        c = og.sigmoid(i) * og.tanh(u) + og.sigmoid(f) * left[1] + og.sigmoid(g) * right[1]
        return og.sigmoid(o) * og.tanh(c), c

    @og.cell
    def score(h, label):
        return og.cross_entropy(affine("out", h), label)

    def encode(tree, losses):
        if len(tree) == 2:
            state = leaf(tree[1])
        else:
            state = join(encode(tree[1], losses), encode(tree[2], losses))
        losses.append(score(state[0], tree[0]))
        return state

    def step(batch):
        losses = []
        for tree in batch:
            encode(tree, losses)
        return optimizer.minimize(og.stack(losses).sum())

    return step


def tagger(task, weights):
    p, affine, optimizer = _prepared(weights)

    def lstm(name, embed):
        @og.cell
        def advance(item, state):
            i, f, o, u = _gates(affine(name, embed(item), state[0]), 4)
            c = og.sigmoid(i) * og.tanh(u) + og.sigmoid(f) * state[1]
            return og.sigmoid(o) * og.tanh(c), c

        start = (og.zeros(len(p[name]) // 4),) * 2

        def run(items):
            state = start
            return [(state := advance(item, state))[0] for item in items]

        return run

    spell = [lstm(f"spell_{way}", p["letters"].__getitem__) for way in ("ahead", "back")]
    read = [lstm(f"read_{way}", lambda x: x) for way in ("ahead", "back")]
    look_up, both = og.cell(lambda word: p["words"][word]), og.cell(og.concatenate)

    @og.cell
    def score(ahead, back, tag):
        return og.cross_entropy(affine("out", og.tanh(affine("mlp", ahead, back))), tag)

    def embed(word):
        if isinstance(word, int):
            return look_up(word)
        return both((spell[0](word)[-1], spell[1](word[::-1])[-1]))

    def step(batch):
        losses = []
        for sentence in batch:
            xs = [embed(word) for word, _ in sentence]
            losses += map(score, read[0](xs), read[1](xs[::-1])[::-1], [tag for _, tag in sentence])
        return optimizer.minimize(og.stack(losses).sum())

    return step
