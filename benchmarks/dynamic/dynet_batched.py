"""DyNet with automatic batching, its fused affine op, and its own LSTM builder."""

import dynet_config

from benchmarks.dynamic.tasks import RATE, TABLES

dynet_config.set(mem=2048, autobatch=True)

import dynet as dy  # noqa: E402 (it reads the settings as it is imported)


def _prepared(model, weights):
    p = {
        name: (
            model.lookup_parameters_from_numpy if name in TABLES else model.parameters_from_numpy
        )(x)
        for name, x in weights.items()
    }
    trainer = dy.AdamTrainer(model, RATE)
    trainer.set_clip_threshold(0)

    def affine(name, x):
        return dy.affine_transform([p[f"{name}_bias"], p[name], x])

    def descend(losses):
        loss = dy.esum(losses)
        value = loss.value()
        loss.backward()
        trainer.update()
        dy.renew_cg()
        return value

    descend.model = model  # The trainer does not keep it alive.
    return p, affine, descend


def trees(task, weights):
    p, affine, descend = _prepared(dy.ParameterCollection(), weights)
    size = task.hidden

    def gates(x, count):
        return [dy.pick_range(x, n * size, (n + 1) * size) for n in range(count)]

    def encode(tree, losses):
        if len(tree) == 2:
            i, o, u = gates(affine("leaf", p["words"][tree[1]]), 3)
            c = dy.cmult(dy.logistic(i), dy.tanh(u))
        else:
            left, right = encode(tree[1], losses), encode(tree[2], losses)
            i, o, u, f, g = gates(affine("join", dy.concatenate([left[0], right[0]])), 5)
            c = dy.cmult(dy.logistic(i), dy.tanh(u))
            c += dy.cmult(dy.logistic(f), left[1]) + dy.cmult(dy.logistic(g), right[1])
        h = dy.cmult(dy.logistic(o), dy.tanh(c))
        losses.append(dy.pickneglogsoftmax(affine("out", h), tree[0]))
        return h, c

    def step(batch):
        losses = []
        for tree in batch:
            encode(tree, losses)
        return descend(losses)

    return step


def tagger(task, weights):
    model = dy.ParameterCollection()

    def lstm(name):
        matrix, bias = weights.pop(name), weights.pop(f"{name}_bias")
        size = len(bias) // 4
        builder = dy.VanillaLSTMBuilder(1, matrix.shape[1] - size, size, model, forget_bias=0)
        parts = matrix[:, :-size], matrix[:, -size:], bias
        for parameter, part in zip(builder.get_parameters()[0], parts, strict=True):
            parameter.set_value(part)
        return builder

    builders = [lstm(f"{job}_{way}") for job in ("spell", "read") for way in ("ahead", "back")]
    p, affine, descend = _prepared(model, weights)

    def step(batch):
        spell_ahead, spell_back, ahead, back = (x.initial_state().transduce for x in builders)

        def embed(word):
            if isinstance(word, int):
                return p["words"][word]
            xs = [p["letters"][letter] for letter in word]
            return dy.concatenate([spell_ahead(xs)[-1], spell_back(xs[::-1])[-1]])

        losses = []
        for sentence in batch:
            xs = [embed(word) for word, _ in sentence]
            for *states, (_, tag) in zip(ahead(xs), back(xs[::-1])[::-1], sentence, strict=True):
                hidden = dy.tanh(affine("mlp", dy.concatenate(states)))
                losses.append(dy.pickneglogsoftmax(affine("out", hidden), tag))
        return descend(losses)

    return step
