"""A BiLSTM tagger that reads each word with a character LSTM, on ragged input with no padding.

The language is made up. Most words show their class by their ending, but one that ends in "s" is a
verb after a noun and a noun anywhere else. So the tagger needs both the letters and the context.
"""

import random
import string

import onnxgrad as og

NOUN, VERB, ADJECTIVE = range(3)
ENDINGS = {"tion": NOUN, "er": NOUN, "ed": VERB, "ful": ADJECTIVE, "s": None}
WIDTH = 32


def sentence():
    words, tags = [], []
    for ending in random.choices(list(ENDINGS), k=random.randint(3, 15)):
        words.append(
            "".join(random.choices(string.ascii_lowercase, k=random.randint(2, 6))) + ending
        )
        by_context = VERB if tags[-1:] == [NOUN] else NOUN
        tags.append(by_context if ending == "s" else ENDINGS[ending])
    return words, tags


class Reader(og.nn.Module):
    def __init__(self, embed):
        self.embed, self.lstm = embed, og.nn.LSTMCell(WIDTH, WIDTH)

    @og.cell
    def advance(self, item, state):
        return self.lstm(self.embed(item), state)

    def forward(self, items):
        state = None
        return [(state := self.advance(item, state))[0] for item in items]


class Tagger(og.nn.Module):
    def __init__(self):
        self.spelling = Reader(og.nn.Embedding(128, WIDTH))
        self.ahead, self.back = (Reader(lambda x: og.dropout(x, 0.1)) for _ in range(2))
        self.output = og.nn.Linear(2 * WIDTH, 3)

    @og.cell
    def logits(self, ahead, back):
        return self.output(og.concatenate([ahead, back]))

    def forward(self, words):
        vectors = [self.spelling(word.encode())[-1] for word in words]
        return list(map(self.logits, self.ahead(vectors), self.back(vectors[::-1])[::-1]))


random.seed(0)
model, optimizer = Tagger(), og.optim.Adam(1e-2)
cross_entropy = og.cell(lambda logits, tag: og.cross_entropy(logits, tag))
for step in range(1, 151):
    losses = []
    with og.training():
        for words, tags in (sentence() for _ in range(16)):
            losses += map(cross_entropy, model(words), tags)
    loss = optimizer.minimize(og.stack(losses).mean())
    if step % 50 == 0:
        print(f"step {step}: loss {loss:.4f}")

unseen = [sentence() for _ in range(200)]
guesses = og.stack([logits for words, _ in unseen for logits in model(words)]).argmax(1)
answers = [tag for _, tags in unseen for tag in tags]
print(f"accuracy on unseen words: {(guesses.numpy() == answers).mean():.1%}")
