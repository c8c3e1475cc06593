import numpy as np
import pytest
from support import normal

import onnxgrad as og
from onnxgrad.ops.fourier import fft, inverse_fft


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("length", [1, 2, 6, 14, 15, 16, 64, 90, 400, 1024, 2 * 8 * 8 * 4 * 15])
def test_transforms_match_numpy(length, parts, dtype):
    x = normal(19, max(length - 3, 1), parts).astype(dtype)
    signal = x.astype(float) @ np.array([1, 1j])[:parts]
    for ours, theirs in ((fft, np.fft.fft), (inverse_fft, np.fft.ifft)):
        expected = theirs(signal, length)
        actual = ours(og.tensor(x), length).numpy() @ np.array([1, 1j])
        assert abs(actual - expected).max() <= 8 * np.finfo(dtype).eps * abs(expected).max()


def test_the_outermost_frequencies_of_a_real_signal_are_real():
    assert not fft(og.tensor(normal(5, 400, 1)), 400, True).numpy()[:, [0, -1], 1].any()


def test_a_nan_stays_in_its_own_signal():
    x = normal(20, 32, 1)
    x[3, 5] = np.nan
    spoilt = np.isnan(fft(og.tensor(x), 32).numpy()).any((1, 2))
    assert np.flatnonzero(spoilt).tolist() == [3]
