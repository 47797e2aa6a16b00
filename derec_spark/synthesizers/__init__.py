"""Models that sample synthetic subjects. Nothing here imports Spark."""
