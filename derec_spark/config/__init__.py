"""Settings, hints, limits and the synthesizer registry."""
