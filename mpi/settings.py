"""Every setting, with its type, default, limits and help. Each is a flag of the same name."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

Few = Annotated[int, Field(ge=1, le=256)]
THRESHOLD = 0.3  # the least score of an object, for a class that has none of its own


class Protocol(NamedTuple):
    """The rules of tiling, training and scoring: ours, or under --paper those of SODA-D."""

    name: str = "the default protocol"
    pyramid: bool = True  # coarser passes find large objects, and a box cut by a tile is dropped
    crowds: bool = True  # what is ignored excuses detections, and is painted over only in training
    blank: tuple[int, int, int] = (124, 116, 104)  # padding and paint, which the model reads as 0
    annotated_only: bool = False  # tiles and images with no annotation are skipped
    moving_tiles: bool = True  # training tiles move at random from epoch to epoch
    warm_up: bool = True  # the rate rises over a tenth of the steps
    keep_best: bool = True  # a run ends with its best step, and not its last
    keep_from: float = 0.2  # scoring takes each tile's 100 best, and all that score this much
    most_per_class: int | None = None  # detections scored for each image and class


OURS = Protocol()
SODA_D = Protocol(
    name="SODA-D's protocol",
    pyramid=False,
    crowds=False,
    blank=(0, 0, 0),
    annotated_only=True,
    moving_tiles=False,
    warm_up=False,
    keep_best=False,
    keep_from=float("inf"),
    most_per_class=100,
)


class Settings(BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    """Those of both commands."""

    data: Path | None = None
    """a folder with COCO annotation files and their images; the splits are found in it"""
    annotations: Path | None = None
    """one COCO annotation file, in place of --data"""
    images: list[Path] = []
    """the folder of --annotations' images; for eval.py without labels, any files or folders"""
    weights: str | None = None
    """the pretrained detector: tiny (the default), base, large, nano, or a path, URL or hub id"""
    tuned: Path | None = None
    """start from this tuned file, or from the one in this run's folder"""
    classes: dict[str, str] | None = None
    """the classes to find, each with other words for the model if you like, as in
    "Person,Car,OtherVehicle=truck" (default: the tuned file's, or all in the labels)"""
    crowds: Literal["ignore", "objects"] | None = None
    """whether boxes that are marked iscrowd, ignore or uncertain are objects, or regions to ignore
    (default: ignore, but do not train if they are most of a class)"""
    tile: int | None = Field(default=None, ge=16, le=100_000)
    """cut photos into square tiles of this side in px (default: a size that suits the data)"""
    overlap: NonNegativeInt | None = None
    """how many px neighbouring tiles share (default: a quarter of a tile, and at most 150)"""
    enlarge: float | None = Field(default=None, gt=0, le=256)
    """resize the tiles by this factor (default: what suits the data; 1 with --tile)"""
    paper: bool = False
    """use the paper's training settings, and the tiles and scoring of its data set, SODA-D"""
    device: Literal["cpu", "mps"] | None = None
    """compute on the CPU, or on an Apple GPU, which is untested (default: a CUDA GPU, if any)"""
    precision: Literal["fp32", "bf16"] | None = None
    """compute in fp32 or bf16 (default: bf16 on a GPU that has it, else fp32)"""
    micro_batch: PositiveInt | None = None
    """tiles in one forward pass; lower it to save memory (default: by the device)"""
    workers: PositiveInt = 8
    """threads that read labelled images (default {})"""
    seed: int = Field(default=0, ge=0, lt=2**64)
    """sets all that is random, such as which images are held out (default {})"""
    out: Path = Path()
    """the folder to write to (default: a new one under runs/)"""
    threshold: float | None = None  # a setting that has no help is no flag
    detections: Path | None = None

    @property
    def protocol(self) -> Protocol:
        return SODA_D if self.paper else OURS

    @property
    def labels(self) -> Path | None:
        return self.data or self.annotations


class TrainSettings(Settings, frozen=True):
    """Tune Grounding DINO. With no data, run the demo on generated streets."""

    val_annotations: Path | None = None
    """a COCO file to validate on (default: hold out a fifth of --annotations)"""
    val_images: Path | None = None
    """the folder of --val-annotations' images (default: --images)"""
    method: str = "mpi"
    """what to train: mpi, mpi-grid, bias, coop, coop-dec, vpt, vpt-dec, adapter, lora, hashed-lora
    or full, or several joined as in mpi+lora (default {})"""
    heads: Few = 12
    """the number of small networks that make MPI's embeddings (default {})"""
    points: list[str] = ["all"]
    """where mpi or bias adds its vectors: all (the default), input, enhancer, decoder, text, image,
    or names such as swin,decoder.0.text"""
    rank: Few | None = None
    """of each weight's change in lora (default 3) or hashed-lora (12); a third for nano"""
    epochs: PositiveInt = 12
    """how many times to go through the training tiles (default {})"""
    max_steps: PositiveInt | None = None
    """train for this many steps, in place of --epochs"""
    batch_size: PositiveInt = 16
    """tiles in one training step (default {})"""
    lr: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """the peak learning rate (default: by the method, the model and the number of steps)"""
    resume: bool = False
    """continue the stopped run in --out, with the settings that it had"""
    digest: str = ""  # of the training labels
    scoring: bool = True  # without it, a run validates nothing and keeps its last step


class EvalSettings(Settings, frozen=True):
    """Score a detector on labelled images, or detect and draw on any images."""

    split: Literal["train", "val", "test"] = "val"
    """which split of --data to score: train, val or test (default {})"""
    threshold: float | None = Field(default=None, gt=0, le=1)
    """report objects that score at least this, from 0 to 1 (default: each class's own in the tuned
    file, or 0.3)"""
    pictures: NonNegativeInt | None = None
    """draw at most this many unlabelled images; 0 writes only detections.json (default: all)"""
    detections: Path | None = None
    """score this file of COCO results from any detector, and run no model"""
    subset: PositiveInt | None = None
    """score only this many images, chosen at random"""
