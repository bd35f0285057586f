"""Tables I to III in miniature: nano on the demo's streets. Table I has three seeds.

    python -m notebooks.experiments.scenes

The work is in runs/scenes. Run the command again to resume it.
"""

from pathlib import Path

from mpi.data.scenes import LARGE, write_scenes
from notebooks.experiments import tables

if __name__ == "__main__":
    small = write_scenes(Path("runs/scenes/small"), {"train": 600, "val": 60, "test": 60})
    large = write_scenes(Path("runs/scenes/large"), {"large": 30}, LARGE, width=128)
    flags = f"--data {small} --also {large}/large.json --out runs/scenes --weights nano"
    flags += " --batch-size 8 --max-steps 150 --precision fp32"
    tables.main(f"I {flags} --seeds 3 --add mpi-grid bias lora hashed-lora".split())
    tables.main(f"II III {flags}".split())
