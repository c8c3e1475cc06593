"""Memory levels off."""

import gc
import tracemalloc

from networks import inputs_of, mlp, mlp_batch, transformer, transformer_batch

import onnxgrad as og


def growth(action, warm_up, count):
    """Bytes of Python objects and arrays that `count` further actions leave behind."""
    tracemalloc.start()
    sizes = []
    for numbers in (range(warm_up), range(warm_up, warm_up + count)):
        for number in numbers:
            action(number)
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return sizes[1] - sizes[0]


def test_500_models_loaded_trained_and_dropped():
    file = mlp(200).SerializeToString()
    assert growth(lambda _: og.Trainer(og.load(file)).step(mlp_batch()), 20, 480) < 300_000


def test_500_sequence_lengths():
    model = og.load(transformer(layers=1, width=8, heads=2))

    def run(number):
        model.run(inputs_of(transformer_batch(2, 510 - number)))

    assert growth(run, 250, 250) < 300_000
