import pytest

from derec_spark.synthesizers.joint import calibration


@pytest.fixture(autouse=True)
def shorten_calibration(monkeypatch):
    """The rules must hold for any logits, so one calibration round is enough."""
    monkeypatch.setattr(calibration, "STEP_SIZES", calibration.STEP_SIZES[:1])
