"""The published synthesizers that the joint synthesizer is compared with."""
