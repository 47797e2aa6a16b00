"""Encodes all logs of a subject batch."""

from collections.abc import Mapping

from derec_spark.config.hints import Hints
from derec_spark.config.registry import MIN_TRAINING_SUBJECTS
from derec_spark.derec.batch import SubjectBatch
from derec_spark.encoding.log import EncodedLog, LogEncoder
from simpro_spark.errors import InputError


def encode_batch(
    batch: SubjectBatch, hints: Mapping[str, Hints]
) -> tuple[dict[str, LogEncoder], dict[str, EncodedLog]]:
    """Fit an encoder to each log in `batch`. Return the encoders and the encoded logs, both by party name."""
    subject_count = len(next(iter(batch.values())).row_counts)
    if subject_count < MIN_TRAINING_SUBJECTS:
        raise InputError(
            f"The training data has {subject_count} subjects, too few to protect. "
            f"Provide logs with at least {MIN_TRAINING_SUBJECTS} subjects."
        )
    fit_results = {name: LogEncoder.fit(log, hints.get(name, Hints()).kinds) for name, log in batch.items()}
    encoders = {name: encoder for name, (encoder, _) in fit_results.items()}
    encoded_logs = {name: encoded_log for name, (_, encoded_log) in fit_results.items()}
    return encoders, encoded_logs
