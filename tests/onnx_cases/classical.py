"""Strings, categories, linear models and trees."""

import numpy as np
from networks import judge
from onnx import numpy_helper

from onnx_cases import Case, Fed, floats, ints, uniform

X = (5, 3)
TEXT = Fed(np.array([["The cat", "a,b,,c", "über"], ["the", "  two  gaps ", "a"]], object))
TOKENS = np.random.default_rng(0).integers(0, 4, (3, 11))
WEIGHTS = uniform(-1, 1, 12).array.tolist()
GRAMS = {
    "min_gram_length": 1,
    "max_gram_length": 3,
    "max_skip_count": 2,
    "ngram_counts": [0, 2, 8],
    "ngram_indexes": [6, 0, 1, 2, 5, 4, 3],
    "weights": WEIGHTS[:7],
}
POOL = [2, 0, 0, 1, 1, 0, 2, 2, 0, 1, 2, 0, 1, 1]


def letters(numbers):
    return np.array([*"abcd"], object)[numbers]


def ml(op, inputs, opset=1, outputs=1, smooth=False, judge="onnxruntime", **attributes):
    """Most give float32 whatever they are fed, which is too coarse for finite differences."""
    return Case(op, inputs, attributes, opset, outputs, "ai.onnx.ml", judge, smooth)


def forest(**attributes):
    """Two trees, with a node of each mode."""
    values = np.random.default_rng(0).choice(floats(0, 1, 2, 3, np.nan), (99, 3))
    return ml(
        "TreeEnsemble",
        [Fed(values)],
        5,
        n_targets=3,
        tree_roots=[0, 4],
        nodes_modes=numpy_helper.from_array(np.array([0, 1, 6, 2, 3, 4, 5], np.uint8)),
        nodes_featureids=[0, 1, 2, 1, 2, 0, 1],
        nodes_splits=numpy_helper.from_array(floats(1, 2, 0, 2, 1, 3, 0)),
        membership_values=numpy_helper.from_array(floats(1, 3, np.nan)),
        nodes_missing_value_tracks_true=[1, 0, 0, 1, 0, 1, 0],
        nodes_truenodeids=[1, 0, 3, 3, 5, 5, 7],
        nodes_trueleafs=[0, 1, 0, 1, 0, 1, 1],
        nodes_falsenodeids=[2, 1, 2, 4, 6, 6, 8],
        nodes_falseleafs=[0, 1, 1, 1, 0, 1, 1],
        leaf_targetids=[0, 1, 2] * 3,
        leaf_weights=numpy_helper.from_array(floats(*WEIGHTS[:9])),
        **attributes,
    )


def forest_scores(post_transform):
    return [*judge(*forest(post_transform=post_transform).build()).values()]


CASES = [
    Case("StringConcat", [TEXT, letters([0, 1, 0])], opset=20),
    *[
        Case("StringSplit", [TEXT], attributes, 20, outputs=2)
        for attributes in ({}, {"delimiter": ","}, {"delimiter": ",", "maxsplit": 1})
    ],
    *[
        Case("StringNormalizer", [Fed(TEXT.array[1])], attributes | {"locale": "C"}, 10)
        for attributes in (
            {"stopwords": ["THE"], "case_change_action": "UPPER"},
            {"stopwords": ["THE", "a"], "is_case_sensitive": 1},
        )
    ],
    Case("RegexFullMatch", [TEXT], {"pattern": r"\w+( cat)?"}, 20),
    *[
        Case("TfIdfVectorizer", [Fed(TOKENS)], GRAMS | {"mode": mode, "pool_int64s": POOL}, 9)
        for mode in ("TF", "IDF", "TFIDF")
    ],
    *[
        Case(
            "TfIdfVectorizer",
            [Fed(letters(row))],
            GRAMS | {"mode": "TF", "pool_strings": [*letters(POOL)]},
        )
        for row in (TOKENS[0], [0, 1])
    ],
    *[
        ml(
            "LinearClassifier",
            [X],
            outputs=2,
            coefficients=WEIGHTS,
            intercepts=WEIGHTS[:4],
            post_transform=transform,
            **labels,
        )
        for transform, labels in (
            ("NONE", {"classlabels_ints": [7, 3, 9, 1]}),
            ("SOFTMAX", {"classlabels_strings": [*"abcd"], "multi_class": 1}),
            ("LOGISTIC", {"classlabels_ints": [0, 1, 2, 3]}),
        )
    ],
    ml(
        "LinearClassifier",
        [X],
        outputs=2,
        judge="reference",
        coefficients=WEIGHTS[:3],
        intercepts=[0.1],
        classlabels_ints=[0, 1],
        post_transform="LOGISTIC",
    ),
    ml("LinearRegressor", [X], coefficients=WEIGHTS[:3]),
    ml("LinearRegressor", [X], coefficients=WEIGHTS, intercepts=WEIGHTS[:4], targets=4),
    ml("Scaler", [X], offset=WEIGHTS[:3], scale=WEIGHTS[3:6]),
    ml("Scaler", [Fed(TOKENS)], offset=[0.5], scale=[3.0]),
    *[
        ml("Normalizer", [Fed(floats([1, -4, 2], [0, 0, 0], [-1, -2, -3]))], norm=norm)
        for norm in ("MAX", "L1", "L2")
    ],
    ml(
        "Imputer",
        [Fed(floats([1, np.nan], [np.nan, 0]))],
        smooth=True,
        imputed_value_floats=[5.0, 6.0],
        replaced_value_float=np.nan,
    ),
    ml("Imputer", [Fed(TOKENS)], imputed_value_int64s=[9], replaced_value_int64=2),
    ml("Binarizer", [X], smooth=True, threshold=0.3),
    ml("OneHotEncoder", [Fed(TOKENS)], cats_int64s=[3, 0, 1]),
    ml("OneHotEncoder", [Fed(floats(1.5, 3))], cats_int64s=[3, 0, 1], zeros=0),
    ml("OneHotEncoder", [TEXT], cats_strings=["a", "b", "the"]),
    ml("LabelEncoder", [TEXT], classes_strings=["the", "a"]),
    ml("LabelEncoder", [Fed(TOKENS)], classes_strings=["the", "a"]),
    ml("LabelEncoder", [Fed(TOKENS)], 2, keys_int64s=[3, 0, 9], values_strings=[*"xyz"]),
    ml("LabelEncoder", [TEXT], 2, keys_strings=["a"], values_floats=[0.5], default_float=2.0),
    ml(
        "LabelEncoder",
        [Fed(floats(np.nan, 1, 2, -9))],
        4,
        keys_floats=[2.0, np.nan, -9.0],
        values_int64s=[4, 5, 6],
    ),
    ml("ArrayFeatureExtractor", [X, ints(2, 0, 2)], smooth=True),
    ml("ArrayFeatureExtractor", [letters([3, 1, 0]), Fed(ints([2], [0]))]),
    ml("FeatureVectorizer", [X, (5, 4), (5, 1)], inputdimensions=[3, 2, 2]),
    ml("ZipMap", [X], classlabels_int64s=[3, 5, 8]),
    ml("ZipMap", [(3,)], classlabels_strings=[*"abc"]),
    *[forest(aggregate_function=function) for function in range(4)],
    forest(post_transform=3),
    # onnxruntime reads 1 as LOGISTIC and 2 as SOFTMAX; the standard has them the other way round.
    *[forest(post_transform=n, judge=lambda x, n=n: forest_scores(3 - n)) for n in (1, 2)],
]
