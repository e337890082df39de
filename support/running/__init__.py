"""The machine, and a run's folder."""
