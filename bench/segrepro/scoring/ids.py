"""What the ids in users' masks mean: a class, void, or a mistake that is worth a clear message."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import numpy as np

from segrepro.errors import InputError, unknown_name
from segrepro.metrics.counts import Pairs, Tally, pair_up
from segrepro.metrics.scores import TRUE
from segrepro.protocols import MAX_CLASSES, VOID, Average
from segrepro.readers.io.decode import THRESHOLD_ADVICE
from segrepro.readers.io.pairing import some
from segrepro.readers.io.palette import class_colours
from segrepro.readers.lists import ClassList
from segrepro.scoring.diagnostics import VOID_CLASS, shift_hint
from segrepro.scoring.extras import Extras
from segrepro.scoring.fingerprint import fingerprinted
from segrepro.scoring.thumbnails import thumbnails_file
from segrepro.store.results import Evaluation, Protocol

DEFAULT_VOID = 255

_UNKNOWN = VOID - 1
_LARGEST_ID = 2**61
_PLAUSIBLE_ACCURACY = 0.2


Measurer = Callable[[np.ndarray, np.ndarray, np.ndarray | None], dict[str, np.ndarray]]


class Compared(NamedTuple):
    """One image's pairs of ids as its two masks hold them, and what to call those masks."""

    id: str
    pairs: Pairs
    prediction: str
    truth: str
    extras: Mapping[str, np.ndarray]


def compared(
    image_id: str,
    prediction: np.ndarray,
    predicted_at: object,
    truth: np.ndarray,
    true_at: object,
    measure: Measurer | None = None,
    photo: np.ndarray | None = None,
) -> Compared:
    check_same_size(prediction.shape, predicted_at, truth.shape, true_at)
    return Compared(
        image_id,
        pair_up(truth, prediction),
        str(predicted_at),
        str(true_at),
        measure(truth, prediction, photo) if measure else {},
    )


def check_same_size(size: Sequence[int], where: object, wanted: Sequence[int], other: object) -> None:
    if tuple(size) != tuple(wanted):
        raise InputError(
            f"{where} is {size[1]}×{size[0]}, but {other} is {wanted[1]}×{wanted[0]}. "
            "Predict at the truth's size: resize the scores before the argmax, and never the truth."
        )


def numbered(classes: int | Sequence[str]) -> ClassList:
    """Classes whose ids count from 0, from their number or their names."""
    if not isinstance(classes, int | np.integer | Sized):
        raise InputError(f"classes is {classes!r}. Give their number, or a list of their names.")
    count = int(classes) if isinstance(classes, int | np.integer) else len(classes)
    if isinstance(classes, str) or not 0 < count <= MAX_CLASSES:
        given = f'"{classes}"' if isinstance(classes, str) else f"{count:,}"
        raise InputError(
            f"Cannot score {given} classes. Give 1 to {MAX_CLASSES:,}, or a list of their names."
        )
    names = range(count) if isinstance(classes, int | np.integer) else classes
    return ClassList(tuple(map(str, names)), {index: index for index in range(count)})


@dataclass(frozen=True)
class IdRules:
    """An id is mapped once, then taken as void or looked up in the class list."""

    classes: ClassList
    void: int | None = None
    mapping: Mapping[int, int] = field(default_factory=dict)
    shift: int = 0
    """Added first to each predicted id, other than a void outside the classes' own run of ids."""
    settled: bool = False
    """The user chose `void` knowingly, so masks of only 0 and 255 are not ambiguous."""
    numbering: ClassList | None = None
    """The predictions' own ids for the same classes, where those are not the truth's."""
    numbering_settled: bool = False
    """The user said how the predictions are numbered, so no other numbering is tried."""
    threshold: float | None = None
    """The masks are soft, and a pixel has the second class from this value up."""

    def __post_init__(self) -> None:
        for value in (self.void or 0, self.shift, *self.mapping, *self.mapping.values()):
            if abs(value) > _LARGEST_ID:
                raise InputError(f"{value} is too large for an id. Check --void, --map and --shift.")

    @property
    def true_threshold(self) -> float | None:
        """Truths hold ids, and are not soft, where the predictions are numbered apart from them."""
        return None if self.numbering else self.threshold

    def options(self) -> dict[str, Any]:
        """The id rules that the protocol records."""
        mapping = {str(source): int(target) for source, target in sorted(self.mapping.items())}
        options = {"map": mapping, "shift": self.shift, "threshold": self.threshold}
        return {name: value for name, value in options.items() if value}

    def meanings(self, shift: int = 0) -> dict[int, int]:
        """The class index, or VOID, of each id that a mask may hold."""
        listed = self.classes.file_ids | ({} if self.void is None else {self.void: VOID})
        meanings = {own: index for own, index in listed.items() if own not in self.mapping}
        meanings |= {own: listed[target] for own, target in self.mapping.items() if target in listed}
        last = max(own for own, index in self.classes.file_ids.items() if index != VOID)
        apart = {own: VOID for own, index in meanings.items() if index == VOID and not 0 <= own <= last}
        return {own - shift: index for own, index in meanings.items()} | apart

    def predicted_meanings(self, step: int = 0) -> dict[int, int]:
        """`meanings` for the predictions, were they shifted by `step` more."""
        own = self.numbering
        void = None if not own or DEFAULT_VOID in own.file_ids else DEFAULT_VOID
        return (IdRules(own, void) if own else self).meanings(self.shift + step)


def id_rules(
    listed: ClassList, void: Any, mapping: Mapping[int, int], shift: int, in_memory: bool
) -> IdRules:
    # Calls pass void=255 from habit, so for arrays it does not settle what masks of 0 and 255 mean.
    settled = void != "default" and not in_memory
    if void == "default":
        # A list that goes out of its way to number a class 255 has said what 255 means.
        void = None if 0 <= listed.file_ids.get(DEFAULT_VOID, -1) < DEFAULT_VOID - 1 else DEFAULT_VOID
    elif isinstance(void, str):
        raise InputError(f'void is "{void}". Give an id, or None.')
    renumbering = {int(source): int(target) for source, target in mapping.items()}
    return IdRules(listed, None if void is None else int(void), renumbering, int(shift), settled)


class _Table:
    def __init__(self, meanings: Mapping[int, int]) -> None:
        self._ids, self._indices = np.array(sorted(meanings.items()), np.int64).reshape(-1, 2).T

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        places = self._ids.searchsorted(ids) % len(self._ids)
        return np.where(self._ids[places] == ids, self._indices[places], _UNKNOWN)

    def labels(self, mask: np.ndarray) -> np.ndarray:
        """A whole mask's int16 class indices, looked up once a run. Unknown ids are refused elsewhere."""
        flat = mask.ravel()
        edges = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1], [True]]))
        indices = np.maximum(self(flat[edges[:-1]].astype(np.int64)), VOID)
        return indices.astype(np.int16).repeat(np.diff(edges)).reshape(mask.shape)


class _RivalNumbering:
    """Tries the predicted ids as class indices, where the truth numbers its classes in another way."""

    def __init__(self, rules: IdRules) -> None:
        own, indices = rules.predicted_meanings(), range(len(rules.classes.names))
        # Ids that are merely off by one keep their true score, with a hint.
        alike = any(all(own.get(index + step) in (index, VOID) for index in indices) for step in (-1, 0, 1))
        self._tried = not (alike or rules.numbering or rules.numbering_settled)
        self._last, self._pixels = indices[-1], np.zeros(3, np.int64)

    def add(self, pairs: Pairs, predicted_ids: np.ndarray) -> None:
        if self._tried:
            chosen = True, pairs.prediction == pairs.truth, predicted_ids == pairs.truth
            self._pixels += [pairs.pixels[(pairs.truth != VOID) & each].sum() for each in chosen]

    def offer(self, unknown: np.ndarray) -> str:
        """For predicted ids that the truth does not have, and that class indices would explain."""
        if not (self._tried and unknown.min() >= 0 and unknown.max() <= self._last):
            return ""
        return (
            f"If the predictions hold class indices, 0 to {self._last}, give --prediction-ids indices (in a "
            "model: label_map_path, listing names). For any other ids, give --prediction-ids FILE."
        )

    def advice(self) -> str:
        labelled, as_given, as_indices = self._pixels.tolist()
        if as_indices <= max(_PLAUSIBLE_ACCURACY * labelled, 2 * as_given):
            return ""
        return (
            f"The predictions look like class indices (train ids), 0 to {self._last}: read so, "
            f"{as_indices / labelled:.0%} of the pixels are right, against {as_given / labelled:.0%} in the "
            "truth's own ids. Say which they hold:\n"
            "  class indices:    --prediction-ids indices  (in a model: label_map_path, listing names)\n"
            "  the truth's ids:  --prediction-ids truth    (or label_map_path, listing ids and names)"
        )


def measurer(extras: Extras, rules: IdRules) -> Measurer | None:
    """What measures `extras` on a truth and a prediction, as their masks hold them, and their photo."""
    if not any(extras) or not rules.meanings():
        return None
    tables = _Table(rules.meanings()), _Table(rules.predicted_meanings())
    return lambda truth, prediction, photo: extras.measure(
        tables[0].labels(truth), tables[1].labels(prediction), len(rules.classes.names), photo
    )


def evaluate_masks(
    images: Iterable[Compared], rules: IdRules, protocol: Protocol, colours: np.ndarray | None = None
) -> Evaluation:
    """Count every image. `protocol` gains their number and their fingerprint. `colours` are the dataset's."""
    if not rules.meanings():
        raise InputError(f"The label map {rules.mapping} leaves no id that is a class or void. Correct it.")
    true_index, predicted_index = _Table(rules.meanings()), _Table(rules.predicted_meanings())
    tally, ids, rival = Tally(len(rules.classes.names)), [], _RivalNumbering(rules)
    true_ids: set[int] = set()
    for position, image in enumerate(images):
        truth, prediction, pixels = image.pairs
        pairs = Pairs(true_index(truth), predicted_index(prediction), pixels)
        if _UNKNOWN in pairs.truth:
            hint = _from_one(true_ids.union(truth.tolist()), rules)
            raise _unknown_id(image.truth, truth[pairs.truth == _UNKNOWN], rules, protocol, hint)
        rival.add(pairs, prediction)
        if _UNKNOWN in pairs.prediction:
            unknown, own = prediction[pairs.prediction == _UNKNOWN], rules.numbering
            hint = (
                rival.advice() or _shift_that_helps(pairs.truth, image.pairs, rules) or rival.offer(unknown)
            )
            if own:
                rules, hint = IdRules(own), hint or "Correct the mask, or the predictions' own class list."
            raise _unknown_id(image.prediction, unknown, rules, protocol, hint)
        tally.add(position, pairs)
        tally.keep(position, image.extras)
        ids.append(image.id)
        true_ids.update(truth.tolist())
    counts = tally.counts()
    _refuse_ambiguous(true_ids, rules)
    if advice := rival.advice():
        raise InputError(advice)
    if not counts or not counts["plain"].sum(axis=0)[TRUE].any():
        raise InputError(
            "There is nothing to score: no truth has a labelled pixel. Check the masks and --void."
        )
    highest = int(np.flatnonzero(counts["plain"].sum(axis=0).any(axis=0))[-1])
    if not rules.mapping and (fault := rules.classes.title_fault(highest)):
        raise InputError(fault)
    arrays = tally.arrays()
    if rules.void is not None and rules.classes.file_ids.get(rules.void, VOID) != VOID:
        arrays[VOID_CLASS] = np.array([rules.classes.file_ids[rules.void]])
    protocol = fingerprinted(protocol.model_copy(update={"images": len(ids)}), ids, counts["plain"])
    listed = rules.classes
    colours = (
        class_colours(len(listed.names), listed.file_ids, listed.colours) if colours is None else colours
    )
    return Evaluation(tuple(ids), listed.names, protocol, counts, arrays, thumbnails_file(tally, colours))


def loose_protocol(rules: IdRules, average: Average, partial: bool = False) -> Protocol:
    """The protocol of masks that belong to no dataset."""
    return Protocol(
        dataset="",
        split="",
        classes=len(rules.classes.names),
        average=checked_average(average),
        images=0,
        partial=partial,
        options={"void": rules.void} | rules.options(),
    )


def checked_average(average: Average) -> Average:
    if average not in get_args(Average):
        raise unknown_name("average", average, get_args(Average))
    return average


def _refuse_ambiguous(true_ids: set[int], rules: IdRules) -> None:
    binary = len(rules.classes.names) <= 2 and true_ids - {0} == {DEFAULT_VOID}
    if binary and rules.void == DEFAULT_VOID and DEFAULT_VOID not in rules.mapping and not rules.settled:
        raise InputError(
            "The truths hold only 0 and 255, and 255 is void by default, so predicting nothing would "
            "score 100. Say what 255 means:\n"
            "  the second class:   --classes 2 --map 255=1   (in Python, mapping={255: 1})\n"
            "  unlabelled pixels:  --void 255                (in Python, mapping={255: 255})"
        )


def _unknown_id(
    where: str, ids: np.ndarray, rules: IdRules, protocol: Protocol, hint: str = ""
) -> InputError:
    found = sorted(set(ids.tolist()))
    listed = [own for own, index in rules.classes.file_ids.items() if index != VOID]
    void = sorted(own for own, index in rules.meanings().items() if index == VOID)
    mapped = f" (mapped to {rules.mapping[found[0]]})" if found[0] in rules.mapping else ""
    fix = f"Correct the mask or --classes, or give it a meaning: --void {found[0]} or --map {found[0]}=ID."
    if protocol.dataset:
        fix = "Write the ids of the dataset's own label files, or list yours with --prediction-ids FILE."
    if len(listed) == 2 and not hint and found[-1] > 2:
        fix += f" {THRESHOLD_ADVICE}"
    return InputError(
        f"{where} holds the id {found[0]}{mapped}{f' (and {some(found[1:])})' if found[1:] else ''}, but the "
        f"{len(rules.classes.names):,} classes have ids from {min(listed)} to {max(listed)} and "
        f"{f'void is {some(void)}' if void else 'nothing is void'}. {hint or fix}"
    )


def _from_one(true_ids: set[int], rules: IdRules) -> str:
    """Advice for truths of 1 to C and C classes, where making C void would lose one and shift the rest."""
    count = len(rules.classes.names)
    if 0 in true_ids or 0 not in rules.classes.file_ids or true_ids - rules.meanings().keys() != {count}:
        return ""
    return (
        f"If they count from 1, give --classes 1-{count}, or number the lines of the class list. "
        f"If {count} marks unlabelled pixels, give --classes 1-{count - 1} --void {count}."
    )


def _shift_that_helps(true_indices: np.ndarray, raw: Pairs, rules: IdRules) -> str:
    labelled = raw.pixels * (true_indices != VOID)
    right = {
        step: int(labelled[_Table(rules.predicted_meanings(step))(raw.prediction) == true_indices].sum())
        for step in (-1, 0, 1)
    }
    return shift_hint(right, int(labelled.sum()), rules.shift)
