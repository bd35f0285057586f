"""The tiling that a model is used with: its own, the flags', or one that suits the data."""

from dataclasses import replace

from mpi.data.coco import Dataset
from mpi.data.geometry import fit, usual_overlap, without_data
from mpi.data.protocol import SODA_D, protocol_for
from mpi.data.tiles import Tiling
from mpi.errors import InputError
from mpi.methods.tunable import Tunable


def tiling_for(
    model: Tunable,
    data: Dataset | None = None,
    tile: int | None = None,
    overlap: int | None = None,
    enlarge: float | None = None,
    paper: bool = False,
    resumed: Tiling | None = None,
) -> Tiling:
    """Give `data` to tune on it. A resumed run keeps its tiling, and a tuned model its tiles."""
    c = model.config
    trained = c.long_side or c.tile, c.tile
    if own := resumed or (model.tuning.tiling if model.tuning else None):
        if (tile and (tile, tile) != own.tile) or (enlarge and enlarge != own.enlarge):
            tiles = "tiles of {}x{} px, enlarged {:g} times".format(*own.tile, own.enlarge)
            raise InputError(f"this run holds only for {tiles}: leave out --tile and --enlarge")
    elif tile or enlarge:
        side = tile or c.tile
        own = Tiling((side, side), usual_overlap(side), enlarge or 1.0)
    else:
        own = fit(data, trained) if data else without_data(trained)
    if overlap is not None and overlap != own.overlap:  # a smaller one may need the coarse passes
        own = replace(own, overlap=overlap, coarse=own.coarse or overlap < own.overlap)
    if paper or own.protocol == SODA_D or (data and not resumed):
        own = replace(own, protocol=protocol_for(paper))
    return own
