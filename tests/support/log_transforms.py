"""Transforms pandas logs, keyed by `subject`, into datasets with known leaks or fidelity errors."""

import numpy as np
import pandas as pd


def get_subject_keys(logs):
    return np.unique(np.concatenate([log["subject"].unique() for log in logs.values()]))


def filter_subjects(logs, subject_keys):
    return {name: log[log["subject"].isin(subject_keys)] for name, log in logs.items()}


def split_subjects(logs, sizes, seed):
    """Split `logs` into disjoint random subject sets with the given `sizes`."""
    subject_keys = np.random.default_rng(seed).permutation(get_subject_keys(logs))
    return [filter_subjects(logs, part) for part in np.split(subject_keys, np.cumsum(sizes))[:-1]]


def prefix_keys(logs, prefix="new"):
    return {name: log.assign(subject=prefix + log["subject"].astype(str)) for name, log in logs.items()}


def concatenate_logs(*datasets):
    return {name: pd.concat([dataset[name] for dataset in datasets], ignore_index=True) for name in datasets[0]}


def perturb_cells(logs, fraction, seed):
    """Replace `fraction` of the cells of `logs` with the value of a random row."""
    rng, perturbed = np.random.default_rng(seed), {}
    for name, log in logs.items():
        perturbed[name] = log.reset_index(drop=True)
        for column in log.columns.drop("subject"):
            row_indices = np.where(
                rng.random(len(log)) < fraction, rng.integers(len(log), size=len(log)), range(len(log))
            )
            perturbed[name][column] = log[column].iloc[row_indices].reset_index(drop=True)
    return perturbed


def inject_copies(independent, copied, fraction, seed):
    """Replace `fraction` of the subjects of `independent` with subjects of `copied`."""
    subject_count = len(get_subject_keys(independent))
    copy_count = round(fraction * subject_count)
    return concatenate_logs(
        prefix_keys(*split_subjects(independent, [subject_count - copy_count], seed)),
        prefix_keys(*split_subjects(copied, [copy_count], seed), "copy"),
    )


def permute_subject_keys(logs, name, seed):
    """Permute the subject keys of the log `name`, which removes only its correlation with the other logs."""
    keys = logs[name]["subject"].unique()
    key_mapping = dict(zip(keys, np.random.default_rng(seed).permutation(keys), strict=True))
    return logs | {name: logs[name].assign(subject=logs[name]["subject"].map(key_mapping))}


def reassign_rows(logs, seed):
    """Assign each row of `logs` to a random subject."""
    rng = np.random.default_rng(seed)
    return {name: log.assign(subject=rng.permutation(log["subject"].to_numpy())) for name, log in logs.items()}


def build_handback(train, holdout, unrelated_logs, fraction, noise_fraction, seed):
    """Return one log under the real keys.

    `fraction` of the `train` subjects get their own rows, perturbed by `noise_fraction`, and all others get rows of
    `unrelated_logs`.
    """
    [(name, log)] = unrelated_logs.items()
    [leaked] = split_subjects(train, [round(fraction * len(get_subject_keys(train)))], seed)
    other_keys = np.setdiff1d(get_subject_keys(concatenate_logs(train, holdout)), get_subject_keys(leaked))
    key_mapping = dict(zip(log["subject"].unique(), np.random.default_rng(seed).permutation(other_keys), strict=False))
    independent = log[log["subject"].isin(key_mapping)].assign(subject=lambda rows: rows["subject"].map(key_mapping))
    return (
        concatenate_logs({name: independent}, perturb_cells(leaked, noise_fraction, seed))
        if fraction
        else {name: independent}
    )
