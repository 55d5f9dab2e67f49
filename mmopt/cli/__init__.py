"""The commands of `python -m mmopt`: doctor, bench and demo."""
