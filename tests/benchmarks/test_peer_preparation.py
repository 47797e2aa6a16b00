import pandas as pd
import pytest

from benchmarks.peer.preparation import prepare_dataset
from benchmarks.peer.recipes import Recipe


def build_logs(path):
    rows = pd.read_csv(path)
    return {"a": rows, "b": rows[rows["subject"] < 20]}


@pytest.fixture
def recipe(tmp_path):
    pd.DataFrame({"subject": list(range(30)) * 2, "value": range(60)}).to_csv(tmp_path / "rows.csv", index=False)
    return Recipe("Made-up rows", "a credit", "a licence", "", f"{tmp_path.as_uri()}/", ("rows.csv",), build_logs)


def read_subjects(directory, table_name):
    return set(pd.read_parquet(directory / f"{table_name}.parquet")["subject"])


def test_split_is_disjoint_seeded_and_limited_to_subjects_in_both_logs(recipe, tmp_path):
    for name, seed in {"first": 0, "same_seed": 0, "other_seed": 1}.items():
        prepare_dataset(recipe, tmp_path / "downloads", tmp_path / name, max_train_subjects=6, seed=seed)

    train, holdout = (read_subjects(tmp_path / "first", f"{split}_a") for split in ("train", "holdout"))
    assert (len(train), len(holdout)) == (6, 10)
    assert train.isdisjoint(holdout)
    assert max(train | holdout) < 20
    assert train == read_subjects(tmp_path / "first", "train_b") == read_subjects(tmp_path / "same_seed", "train_a")
    assert train != read_subjects(tmp_path / "other_seed", "train_a")
    source_text = (tmp_path / "first" / "SOURCE.md").read_text()
    assert "a credit" in source_text
    assert "a licence" in source_text


def test_failed_download_names_the_path_and_a_file_saved_there_is_used(recipe, tmp_path):
    source_path = (tmp_path / "rows.csv").rename(tmp_path / "moved.csv")
    download_directory = tmp_path / "downloads"
    with pytest.raises(SystemExit, match=r"Save that file as .*downloads.rows\.csv"):
        prepare_dataset(recipe, download_directory, tmp_path / "output", max_train_subjects=6, seed=0)
    assert not (download_directory / "rows.csv").exists()

    source_path.rename(download_directory / "rows.csv")
    prepare_dataset(recipe, download_directory, tmp_path / "output", max_train_subjects=6, seed=0)
    assert len(read_subjects(tmp_path / "output", "train_a")) == 6
