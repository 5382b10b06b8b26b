"""A persistent shell. It runs beside its sandbox, so that each command is judged, timed and logged there."""
