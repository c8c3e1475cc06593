"""The order of a classifier's classes, and labels as positions in it."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from onnxgrad.data.preprocessing import Preparation, beside, config
from onnxgrad.dtypes import I64, Array
from onnxgrad.errors import ArgumentError, InputError, ModelError
from onnxgrad.model import Model
from onnxgrad.names import listed
from onnxgrad.onnx_io.network import CLASSES, NO_CLASSES
from onnxgrad.ops.class_losses import IGNORED

#: What programs write for a value that they do not have.
MISSING = frozenset({"", "na", "n/a", "nan", "null", "#n/a", "<na>", "\\n"})
_OTHER_TOOLS_KEYS = ("id2label", "labels", "classes", "class_names", "names")
_WHOLE = re.compile(r"([-+]?(?:0|[1-9][0-9]{0,17}))(?:[.,]0+)?")
#: As `numpy.savetxt` writes any number.
_SCIENTIFIC = re.compile(r"-?[0-9]\.[0-9]+e\+0[0-9]")
_NUMERAL = re.compile(r"[-+]?[.,]?[0-9]")
_SHOWN = 20


def class_names(model: Model, count: int | None) -> list[str] | None:
    """The names of the model's `count` classes, from its metadata or else its config.json."""
    return _in_metadata(model, count) or _in_config(model, count)


def _in_metadata(model: Model, count: int | None) -> list[str] | None:
    if CLASSES in model.metadata:
        if (own := _names(_literal(model.metadata[CLASSES]), None)) is None:
            raise ModelError(f"the model's metadata {CLASSES!r} is not a JSON list of names")
        return _names(own, count) or None
    others = (model.metadata.get(key, "") for key in _OTHER_TOOLS_KEYS)
    found = (_names(_literal(text) or text.split(","), count) for text in others if text)
    return next(filter(None, found), None)


def _in_config(model: Model, count: int | None) -> list[str] | None:
    if CLASSES in model.metadata:
        return None
    return _names(config(beside(model, "config.json")).get("id2label"), count)


def _literal(text: str) -> Any:
    """Some exporters write JSON, and others Python's `repr`."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, RecursionError, TypeError):
            continue
    return None


def _names(found: Any, count: int | None) -> list[str] | None:
    if isinstance(found, dict):
        found = [found.get(n, found.get(str(n))) for n in range(len(found))]
    if not isinstance(found, list | tuple) or None in found or count not in (None, len(found)):
        return None
    is_unnamed = all(name == f"LABEL_{n}" for n, name in enumerate(found))
    return numbered(len(found)) if is_unnamed else list(map(str, found))


def numbered(count: int) -> list[str]:
    return list(map(str, range(count)))


def canonical(label: str) -> str:
    """Spreadsheets respell numbers and truth values: 1 as 1.0, true as TRUE."""
    label = normalize("NFC", label.strip())  # macOS spells the accents of file names apart.
    if _SCIENTIFIC.fullmatch(label):
        label = str(float(label))
    if whole := _WHOLE.fullmatch(label):
        return str(int(whole[1]))
    return label.lower() if label.lower() in ("true", "false") else label


def class_numbers(
    job: Preparation,
    words: Sequence[str],
    codes: Array,
    count: int | None,
    where: Callable[[int], str],
) -> tuple[Array, list[str]]:
    """Row n has the label `words[codes[n]]`. `count` is how many classes the model tells apart."""
    labels = list(map(canonical, words))

    def first(label: str) -> str:
        return where(int(np.isin(codes, [n for n, x in enumerate(labels) if x == label]).argmax()))

    classes, source = _declared(job, count)
    for label in labels:
        if label.casefold() in MISSING and label not in (classes or ()):
            raise InputError(
                f"{first(label)}: the label is missing ({label!r}). Fill it in or remove the row; "
                "if it is a class, list the classes with --labels"
            )
    if classes is None:
        classes, source = _sorted(set(labels) - {str(IGNORED)}), "the sorted labels"
        if count == len({x.casefold() for x in classes}):  # Each goes by its commonest spelling.
            spellings = {labels[n].casefold(): labels[n] for n in np.bincount(codes).argsort()}
            classes = _sorted({spellings[x.casefold()] for x in classes})
        if count is not None and (len(classes) != count and all(map(_WHOLE.fullmatch, classes))):
            classes, source = numbered(count), "the outputs' numbers"
        if count not in (None, len(classes)):
            rarest = labels[int(np.bincount(codes).argmin())]
            fixes = [f"for a new head, add --classes {len(classes)}"] * (len(classes) > 1)
            fixes += ["name all its classes with --labels"] * (len(classes) < (count or 0))
            raise InputError(
                f"the model tells {count} classes apart, but the data has {len(classes)}: "
                f"{listed(classes)}. The rarest is {rarest!r} ({first(rarest)}); "
                + "; or ".join(fixes)
            )
    positions = _positions(classes, labels)
    found = [positions.get(x, positions.get(x.casefold())) for x in labels]
    if None in found:
        label = labels[found.index(None)]
        raise InputError(
            f"{first(label)}: the label {label!r} is none of the classes {listed(classes)}, which "
            f"come from {source}. For other classes, put a new head on the model with --classes"
        )
    job.entries[CLASSES] = json.dumps(classes)
    shown = f"0 to {len(classes) - 1}" if classes == numbered(len(classes)) else None
    job.notes.append(f"classes, from {source}: {shown or listed(classes, _SHOWN)}")
    return np.array(found, I64)[codes], classes


def name_classes(job: Preparation, count: int | None) -> None:
    """With no labels to read, `labels` only names the model's outputs."""
    job.entries[CLASSES] = json.dumps(_declared(job, count)[0])


def forget_classes(job: Preparation) -> None:
    """The outputs are to mean something else, so the names that they had no longer hold."""
    if old := class_names(job.model, None):
        job.entries[CLASSES] = NO_CLASSES
        job.notes.append(
            f"the target holds no classes, so {listed(old)} no longer name the outputs"
        )


def _declared(job: Preparation, count: int | None) -> tuple[list[str] | None, str]:
    saved, given = _in_metadata(job.model, count), job.options.labels
    if given is None:
        if saved is not None:
            return saved, "the model's metadata"
        named = _in_config(job.model, count)
        return None if named == numbered(len(named or ())) else named, "config.json"
    given = [canonical(str(name)) for name in given]
    if len(set(given)) != len(given) or "" in given:
        raise ArgumentError(f"--labels names each class once, unlike {listed(given, _SHOWN)}")
    if count not in (None, len(given)):
        raise ArgumentError(
            f"--labels names {len(given)} classes, but the model tells {count} apart; for a new "
            f"head, add --classes {len(given)}"
        )
    if saved and list(map(canonical, saved)) not in (given, numbered(len(given))):
        raise ArgumentError(
            f"the model's metadata has its classes as {listed(saved, _SHOWN)}, unlike "
            f"--labels. Leave that out, or put a new head on the model with --classes {len(given)}"
        )
    return given, "--labels"


def _sorted(labels: set[str]) -> list[str]:
    try:
        return sorted(labels, key=lambda label: (float(label), label))
    except ValueError:
        return sorted(labels)


def _positions(classes: Sequence[str], labels: Sequence[str]) -> dict[str, int]:
    """A class goes by its name; also in another letter case or by number, if that is no other's.

    Beside the classes "01" or "1 star", or among labels that are words, a 1 is no position.
    """
    names = list(map(canonical, classes))
    found = {str(IGNORED): IGNORED}
    if all(map(_WHOLE.fullmatch, labels)) and not any(map(_NUMERAL.match, names)):
        found |= {str(n): n for n in range(len(names))}
    if len({name.casefold() for name in names}) == len(set(names)):
        found |= {name.casefold(): n for n, name in enumerate(names)}
    return found | {name: n for n, name in enumerate(names)}
