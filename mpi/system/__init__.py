"""The machine: its devices, its processes and its files."""
