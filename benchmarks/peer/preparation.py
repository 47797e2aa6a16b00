"""Download a data set, and split its subjects into training and holdout logs."""

import hashlib
import urllib.request
from pathlib import Path

import numpy as np

from benchmarks.peer.recipes import Logs, Recipe


def download_file(url: str, path: Path) -> None:
    """Download `url` unless `path` exists. An interrupted download does not create `path`."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"{path.name}.partial")
    try:
        urllib.request.urlretrieve(url, partial_path)
    except OSError as error:
        raise SystemExit(f"Cannot download {url}: {error}. Save that file as {path} and run again.") from error
    partial_path.replace(path)


def split_subjects(logs: Logs, max_train_subjects: int, seed: int) -> dict[str, Logs]:
    """Shuffle the subjects that are in both logs and halve them. `max_train_subjects` truncates the training half."""
    if max_train_subjects < 1:
        raise ValueError(f"max_train_subjects must be at least 1, not {max_train_subjects}.")
    subjects = np.random.default_rng(seed).permutation(np.intersect1d(logs["a"]["subject"], logs["b"]["subject"]))
    midpoint = len(subjects) // 2
    subjects_by_split = {"train": subjects[: min(midpoint, max_train_subjects)], "holdout": subjects[midpoint:]}
    return {
        split: {name: log[log["subject"].isin(split_keys)] for name, log in logs.items()}
        for split, split_keys in subjects_by_split.items()
    }


def prepare_dataset(
    recipe: Recipe, download_directory: Path, output_directory: Path, max_train_subjects: int, seed: int
) -> str:
    """Write train_a, train_b, holdout_a and holdout_b as Parquet, and SOURCE.md. Return the text of SOURCE.md."""
    lines = [
        f"# {recipe.display_name}\n",
        f"- Credit: {recipe.credit}",
        f"- Licence: {recipe.licence}",
        f"- Modifications: {recipe.modifications} The subjects in both logs are split with seed {seed}.",
    ]
    source_paths = [download_directory / file_name for file_name in recipe.file_names]
    for path in source_paths:
        url = recipe.base_url + path.name
        download_file(url, path)
        lines.append(f"- Source: {url}, SHA-256 {hashlib.sha256(path.read_bytes()).hexdigest()}")

    splits = split_subjects(recipe.build_logs(*source_paths), max_train_subjects, seed)
    output_directory.mkdir(parents=True, exist_ok=True)
    for split, logs in splits.items():
        for name, log in logs.items():
            log.to_parquet(output_directory / f"{split}_{name}.parquet", index=False)
            lines.append(f"- {split}_{name}: {len(log):,} rows of {log['subject'].nunique():,} subjects")

    summary = "\n".join(lines) + "\n"
    (output_directory / "SOURCE.md").write_text(summary, encoding="utf-8")
    return summary
