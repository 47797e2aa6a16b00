"""Fits character patterns to texts. A pattern lists the allowed characters at each position.

A pattern has literal punctuation, words or characters only where at least MIN_SUBJECTS subjects have them at the same
position.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import cache

import numpy as np

from derec_spark.encoding.columns.base import group_rows
from derec_spark.encoding.columns.id_generators.alphabets import AlphabetSet
from derec_spark.encoding.columns.value_counts import ValueCounts
from derec_spark.encoding.protection import compute_protected_fraction, compute_releasable_range, has_min_subjects
from simpro_spark.data.protection import MIN_SUBJECTS

CharacterPattern = list[str]
TextSubjectPairs = list[tuple[str, int]]
"""Pairs of a text and the index of a subject that has it."""

PATTERN_COUNT = 32
SAMPLE_SIZE = 2000
MAX_TEXT_LENGTH = 500
DEFAULT_LENGTH = 8
"""The text length if no length is releasable."""
MIN_LITERAL_WORD_FRACTION = 0.1
"""A common word is a literal, like "com" in email addresses, if this fraction of the texts has it at one position."""
_WORD_REGEX = re.compile(r"[^\W_]+")


def fit_patterns(value_counts: ValueCounts) -> list[CharacterPattern]:
    """Return about PATTERN_COUNT patterns for the texts in `value_counts`.

    Texts are grouped by punctuation, and each common group gets patterns in proportion to its size. If these groups
    cover fewer than half of the texts, the column is treated as free text.
    """
    rng = np.random.default_rng(0)
    samples = _sample_texts(value_counts, rng)
    groups = _group_common_texts(samples, lambda text: tuple(_WORD_REGEX.split(text)))
    group_sizes = np.array([len(group) for group in groups.values()])
    if 2 * group_sizes.sum() < len(samples):
        return _fit_free_text_patterns(samples, rng)
    cumulative_fractions = np.append(0, np.cumsum(group_sizes)) / group_sizes.sum()
    pattern_counts = np.diff(np.rint(cumulative_fractions * PATTERN_COUNT)).astype(int)
    return [
        pattern
        for (punctuation, group), pattern_count in zip(groups.items(), pattern_counts, strict=True)
        if pattern_count
        for pattern in _fit_delimited_patterns(punctuation, group, pattern_count, rng)
    ]


def _sample_texts(value_counts: ValueCounts, rng: np.random.Generator) -> TextSubjectPairs:
    """Sample up to SAMPLE_SIZE texts, round-robin by subject so that subjects with many rows do not dominate."""
    row_indices = rng.permutation(group_rows(value_counts.subject_indices, value_counts.codes)[0])
    row_indices = row_indices[np.argsort(value_counts.subject_indices[row_indices], kind="stable")]
    sorted_subjects = value_counts.subject_indices[row_indices]
    ranks_within_subject = np.arange(len(row_indices)) - np.searchsorted(sorted_subjects, sorted_subjects)
    row_indices = row_indices[np.argsort(ranks_within_subject + rng.random(len(row_indices)))[:SAMPLE_SIZE]]
    texts = value_counts.distinct_values.take(value_counts.codes[row_indices]).to_pylist()
    return [
        (text[:MAX_TEXT_LENGTH], int(subject_index))
        for text, subject_index in zip(texts, value_counts.subject_indices[row_indices], strict=True)
    ]


def _group_common_texts(samples: TextSubjectPairs, key_function: Callable[[str], Hashable]) -> dict:
    """Group `samples` by `key_function` of the text, and return the groups with at least MIN_SUBJECTS subjects."""
    groups = defaultdict(list)
    for entry in samples:
        groups[key_function(entry[0])].append(entry)
    return {
        key: group
        for key, group in groups.items()
        if len({subject_index for _, subject_index in group}) >= MIN_SUBJECTS
    }


def _fit_delimited_patterns(
    punctuation: tuple[str, ...], group: TextSubjectPairs, pattern_count: int, rng: np.random.Generator
) -> list[CharacterPattern]:
    """Return `pattern_count` patterns for the texts in `group`, whose words are delimited by `punctuation`."""
    patterns = [list(punctuation[0]) for _ in range(pattern_count)]
    subject_indices = [subject_index for _, subject_index in group]
    words_by_position = zip(*(_WORD_REGEX.findall(text) for text, _ in group), strict=True)
    for words, delimiter in zip(words_by_position, punctuation[1:], strict=True):
        word_patterns = _fit_word_patterns(list(zip(words, subject_indices, strict=True)), pattern_count, rng)
        for pattern, word_pattern in zip(patterns, word_patterns, strict=True):
            pattern += [*word_pattern, *delimiter]
    return patterns


def _fit_word_patterns(
    samples: TextSubjectPairs, pattern_count: int, rng: np.random.Generator
) -> list[CharacterPattern]:
    """Return `pattern_count` patterns for `samples`, the words at one position of the texts."""
    literal_words = {
        word
        for word, group in _group_common_texts(samples, str).items()
        if len(group) >= MIN_LITERAL_WORD_FRACTION * len(samples)
    }
    alphabets = AlphabetSet([entry for entry in samples if entry[0] not in literal_words])
    samples_by_length = _group_common_texts(samples, len)

    @cache
    def build_pattern_for_length(length: int) -> CharacterPattern:
        if length not in samples_by_length:
            median_length = int(np.median(_clip_lengths(samples)))
            return (
                build_pattern_for_length(median_length)
                if median_length in samples_by_length
                else [alphabets.select_overall()] * median_length
            )
        words, subject_indices = zip(*samples_by_length[length], strict=True)
        columns = zip(*words, strict=True)
        return [_fit_position(characters, np.array(subject_indices), alphabets) for characters in columns]

    sampled_words = (samples[index][0] for index in rng.integers(len(samples), size=pattern_count))
    return [list(word) if word in literal_words else build_pattern_for_length(len(word)) for word in sampled_words]


def _fit_position(characters: tuple[str, ...], subject_indices: np.ndarray, alphabets: AlphabetSet) -> str:
    """Return the one character that nearly all subjects have at a position, or else the position's alphabet."""
    [(mode, mode_count)] = Counter(characters).most_common(1)
    if mode_count >= 0.7 * len(characters):
        is_mode = np.array(characters) == mode
        if has_min_subjects(is_mode, subject_indices) and not has_min_subjects(~is_mode, subject_indices):
            return mode
    return alphabets.select_alphabet("".join(characters), subject_indices)


def _clip_lengths(samples: TextSubjectPairs) -> np.ndarray:
    """Return the text lengths of `samples`, clipped to their releasable range."""
    lengths, subject_indices = np.array([(len(text), subject_index) for text, subject_index in samples]).T
    return lengths.clip(*compute_releasable_range(lengths, subject_indices) or (DEFAULT_LENGTH, DEFAULT_LENGTH))


def _fit_free_text_patterns(samples: TextSubjectPairs, rng: np.random.Generator) -> list[CharacterPattern]:
    """Return patterns for `samples` without common punctuation, with random spaces if most texts have spaces."""
    alphabet = AlphabetSet(
        [("".join(_WORD_REGEX.findall(text)), subject_index) for text, subject_index in samples]
    ).select_overall()
    lengths = np.quantile(_clip_lengths(samples), rng.uniform(0.05, 0.95, PATTERN_COUNT))
    patterns = [[alphabet] * max(1, round(length)) for length in lengths]
    has_space = np.array([" " in text for text, _ in samples])
    if compute_protected_fraction(has_space, np.array([subject_index for _, subject_index in samples])) > 0.5:
        for pattern in patterns:
            space_indices = np.cumsum(rng.integers(3, 10, len(pattern)))
            for index in space_indices[space_indices < len(pattern) - 1]:
                pattern[index] = " "
    return patterns
