from resumable import fit, fitter
from support import assert_close
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_reads_what_fit_wrote(tmp_path):
    history, _ = fit(fitter(), tensorboard=tmp_path / "board")
    board = EventAccumulator(str(tmp_path / "board"), {"tensors": 0}).Reload()
    points = board.Tensors("epoch/validation_loss")
    assert [x.step for x in points] == [7, 14, 21, 28, 35, 42]
    assert_close(
        [x.tensor_proto.float_val[0] for x in points], [x["validation_loss"] for x in history]
    )
    assert len(board.Tensors("step/lr")) == 42
