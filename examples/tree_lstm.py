"""A Tree-LSTM that learns to evaluate Boolean formulas. Every formula is a different graph."""

import random

import onnxgrad as og

FALSE, TRUE, AND, OR, NAND = range(5)


def formula(size):
    """A random tree of (symbol, *children), and whether it is true."""
    if size == 1:
        symbol = random.choice([FALSE, TRUE])
        return (symbol,), symbol
    split, symbol = random.randint(1, size - 1), random.choice([AND, OR, NAND])
    (left, a), (right, b) = formula(split), formula(size - split)
    return (symbol, left, right), {AND: a & b, OR: a | b, NAND: 1 - (a & b)}[symbol]


class Classifier(og.nn.Module):
    def __init__(self, width=48):
        self.symbols = og.nn.Embedding(5, width)
        self.lstm = og.nn.BinaryTreeLSTMCell(width, width)
        self.output = og.nn.Linear(width, 2)

    @og.cell
    def node(self, symbol, *children):
        return self.lstm(self.symbols(symbol), *children)

    def encode(self, tree):
        return self.node(tree[0], *map(self.encode, tree[1:]))

    @og.cell
    def loss(self, state, label):
        return og.cross_entropy(self.output(state[0]), label)

    @og.cell
    def predict(self, state):
        return self.output(state[0]).argmax()


random.seed(0)
model, optimizer = Classifier(), og.optim.Adam(1e-2)
for step in range(1, 401):
    batch = [formula(random.randint(1, 12)) for _ in range(32)]
    losses = [model.loss(model.encode(tree), label) for tree, label in batch]
    loss = optimizer.minimize(og.stack(losses).mean(), clip_norm=1.0)
    if step % 100 == 0:
        print(f"step {step}: loss {loss:.4f}")

unseen = [formula(random.randint(20, 40)) for _ in range(500)]
guesses = [model.predict(model.encode(tree)) for tree, _ in unseen]
right = sum(int(guess) == label for guess, (_, label) in zip(guesses, unseen, strict=True))
print(f"accuracy on longer formulas: {right / len(unseen):.1%}")
