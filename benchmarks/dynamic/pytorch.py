"""PyTorch, batched by hand: trees level by level, and sentences as packed sequences."""

import torch
from torch.nn import functional
from torch.nn.utils import rnn

from benchmarks.dynamic.tasks import RATE, TABLES


def _prepared(weights, others=()):
    p = {name: torch.nn.Parameter(torch.from_numpy(x)) for name, x in weights.items()}
    optimizers = [
        torch.optim.Adam([*(p[x] for x in p if x not in TABLES), *others], RATE, fused=True),
        torch.optim.SparseAdam([p[x] for x in p if x in TABLES], RATE),
    ]

    def look_up(name, ids):
        return functional.embedding(torch.as_tensor(ids), p[name], sparse=True)

    def affine(name, x):
        return functional.linear(x, p[name], p[f"{name}_bias"])

    def descend(logits, labels):
        loss = functional.cross_entropy(logits, torch.as_tensor(labels), reduction="sum")
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return look_up, affine, descend


def _place(tree, levels):
    """Adds each node to the level of its height. Gives the root's level, and its place there."""
    children = [] if len(tree) == 2 else [_place(child, levels) for child in tree[1:]]
    height = max((level + 1 for level, _ in children), default=0)
    levels.setdefault(height, []).append((tree[0], children or tree[1]))
    return height, len(levels[height]) - 1


def trees(task, weights):
    look_up, affine, descend = _prepared(weights)

    def step(batch):
        levels = {}
        for tree in batch:
            _place(tree, levels)
        i, o, u = affine("leaf", look_up("words", [word for _, word in levels[0]])).chunk(3, 1)
        c = i.sigmoid() * u.tanh()
        h, starts = o.sigmoid() * c.tanh(), [0]
        for height in range(1, len(levels)):
            rows = torch.tensor([starts[x] + n for _, pair in levels[height] for x, n in pair])
            both, cs = (x.index_select(0, rows).view(-1, 2 * task.hidden) for x in (h, c))
            i, o, u, forget = affine("join", both).split([task.hidden] * 3 + [2 * task.hidden], 1)
            new = i.sigmoid() * u.tanh() + (forget.sigmoid() * cs).view(-1, 2, task.hidden).sum(1)
            starts.append(len(h))
            h, c = torch.cat([h, o.sigmoid() * new.tanh()]), torch.cat([c, new])
        return descend(affine("out", h), [x for n in sorted(levels) for x, _ in levels[n]])

    return step


def _bilstm(weights, job):
    size = len(weights[f"{job}_ahead_bias"]) // 4
    lstm = torch.nn.LSTM(weights[f"{job}_ahead"].shape[1] - size, size, bidirectional=True)
    for way, suffix in (("ahead", "_l0"), ("back", "_l0_reverse")):
        matrix, bias = (
            torch.from_numpy(weights.pop(name)).unflatten(0, (4, size))[[0, 1, 3, 2]].flatten(0, 1)
            for name in (f"{job}_{way}", f"{job}_{way}_bias")
        )
        parts = {"weight_ih": matrix[:, :-size], "weight_hh": matrix[:, -size:], "bias_ih": bias}
        for name, part in parts.items():
            getattr(lstm, name + suffix).data.copy_(part)
        getattr(lstm, "bias_hh" + suffix).requires_grad_(False).zero_()
    return lstm


def _packed(sequences):
    lengths = list(map(len, sequences))
    rows = [x + [0] * (max(lengths) - len(x)) for x in sequences]
    return rnn.pack_padded_sequence(torch.tensor(rows), lengths, True, enforce_sorted=False)


def tagger(task, weights):
    spell, read = _bilstm(weights, "spell"), _bilstm(weights, "read")
    own = [x for lstm in (spell, read) for x in lstm.parameters() if x.requires_grad]
    look_up, affine, descend = _prepared(weights, own)

    def step(batch):
        words = [word for sentence in batch for word, _ in sentence]
        known, rare = ([x for x in words if isinstance(x, kind)] for kind in (int, list))
        rows = {int: iter(range(len(known))), list: iter(range(len(known), len(words)))}
        letters = _packed(rare)
        _, (ends, _) = spell(letters._replace(data=look_up("letters", letters.data)))
        vectors = torch.cat([look_up("words", known), torch.cat(list(ends), 1)])
        places = _packed([[next(rows[type(word)]) for word, _ in sentence] for sentence in batch])
        states, _ = read(places._replace(data=vectors.index_select(0, places.data)))
        tags = _packed([[tag for _, tag in sentence] for sentence in batch]).data
        return descend(affine("out", affine("mlp", states.data).tanh()), tags)

    return step
