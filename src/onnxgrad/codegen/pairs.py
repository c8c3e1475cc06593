"""Two bfloat16 numbers in each lane of a float32 vector, for targets with a `pairs_feature`."""

from onnxgrad.codegen.vector import Vec
from onnxgrad.dtypes import F32, U16


def _bfloats(x: Vec) -> tuple[str, str]:
    type = f"<{2 * x.lanes} x bfloat>"
    return type, x.emitter.define(f"bitcast {x} to {type}")


def _instruction(name: str, like: Vec, result: str, *operands: tuple[str, str]) -> str:
    target = like.emitter.target
    like.emitter.features.add(target.pairs_feature)
    symbol = f"x86.{target.pairs_feature}.{name}.{8 * target.vector_bytes}"
    return like.emitter.intrinsic(symbol, result, *operands)


def _rounded(first: Vec, second: Vec) -> Vec:
    lanes = 2 * first.lanes
    operands = [(x.type, x.ref) for x in (second, first)]
    both = _instruction("cvtne2ps2bf16", first, f"<{lanes} x bfloat>", *operands)
    return first.derive(f"bitcast <{lanes} x bfloat> {both} to <{lanes} x i16>", U16, lanes)


def _as_words(halves: Vec) -> Vec:
    lanes = halves.lanes // 2
    return halves.derive(f"bitcast {halves} to <{lanes} x float>", F32, lanes)


def of_neighbours(first: Vec, second: Vec) -> Vec:
    """Pairs of neighbouring lanes: those of `first`, and then those of `second`."""
    return _as_words(_rounded(first, second))


def of_lanes(even: Vec, odd: Vec) -> Vec:
    """Each lane of `even` with the same lane of `odd`."""
    order = [lane + side for lane in range(even.lanes) for side in (0, even.lanes)]
    return _as_words(_rounded(even, odd).shuffle(order))


def multiply_add(a: Vec, b: Vec, total: Vec) -> Vec:
    """total + both products of each lane, in float32."""
    operands = (total.type, total.ref), _bfloats(a), _bfloats(b)
    return Vec(a.emitter, _instruction("dpbf16ps", a, total.type, *operands), F32, total.lanes)
