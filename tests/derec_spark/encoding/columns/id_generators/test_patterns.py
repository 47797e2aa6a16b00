import re

from tests.support.edge_case_logs import compute_digest
from tests.support.text_values import generate_word


def test_patterns_exclude_text_of_a_single_subject(round_trip):
    single_subject_values = [f"Kowalczyk§{i}" for i in range(100)]
    result = round_trip([*single_subject_values, *(compute_digest(i) for i in range(1100))], rows_per_subject=100)
    assert "§" not in result.encoder_json
    assert "Kowal" not in re.sub(r'","', "", result.encoder_json)


def test_one_long_comment_does_not_change_the_alphabet_or_the_length(round_trip, rng):
    comments = [" ".join(generate_word(rng, 4) for _ in range(2 + index % 7)) for index in range(20)]
    outlier = " ".join(generate_word(rng, 9, "абвгдежзиклмн") for _ in range(50))
    assert all(re.fullmatch("[a-z ]{9,39}", text) for text in round_trip([*comments, outlier]).values)
