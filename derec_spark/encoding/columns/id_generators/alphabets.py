"""Selects the alphabets of generated identifiers and free text. An alphabet requires MIN_SUBJECTS subjects."""

import string
import unicodedata

import numpy as np

from derec_spark.encoding.protection import compute_subject_quartiles, has_min_subjects

MIN_CATEGORY_FRACTION = 0.08
"""The minimum fraction of the weight for which a Unicode category is included in an alphabet."""
_BLOCK_SIZE = 128
"""A non-Latin alphabet is taken from one aligned block of this many code points."""
_DIGIT_CATEGORY = "Nd"


class AlphabetSet:
    """One complete alphabet per Unicode category, such as the digits or the Cyrillic capitals.

    Every text has the same weight, whatever its length.
    """

    def __init__(self, texts: list[tuple[str, int]]) -> None:
        """Fit the alphabets to `texts`, which are pairs of an alphanumeric text and its subject index."""
        lengths = np.array([len(text) for text, _ in texts], int)
        self._characters = "".join(text for text, _ in texts)
        self._subject_indices = np.repeat(np.array([index for _, index in texts], int), lengths)
        self._weights = np.repeat(1 / lengths.clip(min=1), lengths)
        self._alphabets: dict[str, str] = {}
        code_points = _get_code_points(self._characters)
        for (category, script), mask in _group_characters(self._characters, self._weights).items():
            subject_indices = self._subject_indices[mask]
            if category not in self._alphabets and has_min_subjects(mask, self._subject_indices):
                self._alphabets[category] = _build_alphabet(category, script, code_points[mask], subject_indices)

    def select_overall(self) -> str:
        """Return the alphabet of all texts, or lowercase Latin if no category has MIN_SUBJECTS subjects."""
        return self._join_alphabets(self._characters, self._subject_indices, self._weights) or string.ascii_lowercase

    def select_alphabet(self, characters: str, subject_indices: np.ndarray) -> str:
        """Return the alphabet of `characters`, or the overall alphabet if no category has MIN_SUBJECTS subjects."""
        return self._join_alphabets(characters, subject_indices, np.ones(len(characters))) or self.select_overall()

    def _join_alphabets(self, characters: str, subject_indices: np.ndarray, weights: np.ndarray) -> str:
        categories = {
            category
            for (category, _), mask in _group_characters(characters, weights).items()
            if weights[mask].sum() >= MIN_CATEGORY_FRACTION * weights.sum() and has_min_subjects(mask, subject_indices)
        }
        return "".join(dict.fromkeys("".join(self._alphabets.get(category, "") for category in sorted(categories))))


def _get_code_points(characters: str) -> np.ndarray:
    return np.frombuffer(characters.encode("utf-32-le"), np.uint32)


def _classify_character(character: str) -> tuple[str, str]:
    """Return the Unicode category and the script. All characters but letters count as digits."""
    category = unicodedata.category(character)
    if not category.startswith("L"):
        return _DIGIT_CATEGORY, ""
    return category, "LATIN" if ord(character) < 256 else unicodedata.name(character, "").partition(" ")[0]


def _group_characters(characters: str, weights: np.ndarray) -> dict[tuple[str, str], np.ndarray]:
    """Return a mask of `characters` per category and script, by descending weight."""
    distinct_code_points, codes = np.unique(_get_code_points(characters), return_inverse=True)
    classes = [_classify_character(chr(code_point)) for code_point in distinct_code_points]
    masks = {key: np.array([other == key for other in classes])[codes] for key in sorted(set(classes))}
    return dict(sorted(masks.items(), key=lambda item: -weights[item[1]].sum()))


def _build_alphabet(category: str, script: str, code_points: np.ndarray, subject_indices: np.ndarray) -> str:
    """Return the complete alphabet of `category` and `script`, not only the characters in `code_points`.

    Latin letters are limited to a-f if nearly all subjects use only those. Other scripts use the block of the median
    code point.
    """
    if category == _DIGIT_CATEGORY:
        return string.digits
    if script == "LATIN":
        letters = string.ascii_uppercase if category == "Lu" else string.ascii_lowercase
        is_hexadecimal = code_points <= ord(letters[5])
        is_hex_only = has_min_subjects(is_hexadecimal, subject_indices) and not has_min_subjects(
            ~is_hexadecimal, subject_indices
        )
        return letters[:6] if is_hex_only else letters
    start = int(compute_subject_quartiles(code_points, subject_indices)[1]) // _BLOCK_SIZE * _BLOCK_SIZE
    block = map(chr, range(start, start + _BLOCK_SIZE))
    return "".join(letter for letter in block if _classify_character(letter) == (category, script))
