"""Inputs that may be left out, and metadata."""

import numpy as np
import onnx
import pytest
from networks import decoder, judge, mlp
from support import assert_close

import onnxgrad as og

CACHE = ["past_key_values.0.key", "past_key_values.0.value"]
IDS = np.random.default_rng(0).integers(0, 23, (3, 7))
TEXT = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}
SPELLED = TEXT | {"position_ids": np.tile(np.arange(7), (3, 1)), "token_type_ids": 0 * IDS}
SPELLED |= {name: np.zeros((3, 1, 0, 16), np.float32) for name in CACHE}


def test_omitted_inputs_are_filled_in_and_reported():
    model = og.load(decoder())
    assert model.filled(TEXT) == ["position_ids", "token_type_ids", *CACHE]
    assert model.filled(SPELLED) == model.filled([]) == og.load(mlp()).filled(["x"]) == []
    assert_close(model.run(TEXT), judge(decoder(), SPELLED))
    dy = {"logits": np.ones((3, 7, 23), np.float32)}
    assert_close(model.vjp(TEXT, dy), model.vjp(SPELLED, dy))


def test_a_trainer_fills_them_in():
    def losses(batch):
        trainer = og.Trainer(og.load(decoder()), lambda t: (t["logits"] ** 2).mean())
        return [trainer.step(batch) for _ in range(3)]

    assert_close(losses(TEXT), losses(SPELLED))


@pytest.mark.parametrize("widths", [(0, 4), (4, 0), (2, 3)])
def test_padding_on_either_side_changes_nothing(widths):
    model = og.load(decoder())
    padded = {name: np.pad(x, [(0, 0), widths]) for name, x in TEXT.items()}
    assert_close(model.run(padded)["logits"][:, widths[0] :][:, :7], model.run(TEXT)["logits"])


def test_positions_go_on_from_a_cache():
    model = og.load(decoder())
    first = model.run({name: x[:, :5] for name, x in TEXT.items()})
    cache = dict(zip(CACHE, (first["keys"], first["values"]), strict=True))
    rest = model.run(TEXT | cache | {"input_ids": IDS[:, 5:]})
    assert_close(rest["logits"], model.run(TEXT)["logits"][:, 5:])


def test_half_a_cache_or_no_mask_is_refused():
    model = og.load(decoder())
    with pytest.raises(og.Error, match=r"past_key_values.0.value' is missing"):
        model.run(TEXT | {CACHE[0]: SPELLED[CACHE[0]]})
    with pytest.raises(og.Error, match="'attention_mask' is missing"):
        model.run({"input_ids": IDS})


def test_metadata_is_loaded_edited_and_saved(tmp_path):
    proto, path = decoder(), tmp_path / "m.onnx"
    onnx.helper.set_model_props(proto, {"kept": "1", "dropped": "2"})
    model = og.load(proto)
    del model.metadata["dropped"]
    model.metadata["classes"] = '["café"]'
    model.unfreeze("table")
    model.save(path)
    assert og.load(path).metadata == {"kept": "1", "classes": '["café"]'}
    model.metadata["size"] = 3
    with pytest.raises(og.Error, match="text to text, not 'size'"):
        model.save(path)
    assert "size" not in og.load(path).metadata
