"""Generated streets with SODA-D's nine classes: the demo's data, and what `nano` learned from."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

from mpi.data.sprites import SPRITES, draw_sprite

HEIGHT = 128
SMALL, LARGE = (6, 14), (16, 44)  # the square root of a box's area, in pixels
FINE = 4  # drawn this much larger and then shrunk, for smooth edges
ON_POLES = ("traffic-sign", "traffic-light", "traffic-camera")


def shade(rng: random.Random, colour: tuple[int, int, int], spread: int) -> tuple[int, ...]:
    light = rng.randint(-spread, spread)
    return tuple(c + light + rng.randint(-spread, spread) // 3 for c in colour)


def draw_street(
    pen: ImageDraw.ImageDraw, rng: random.Random, w: int, vanish: float, horizon: float
) -> None:
    h, (r, g, b) = FINE * HEIGHT, shade(rng, (135, 180, 225), 20)
    for y in range(int(horizon) + 1):
        pen.line([0, y, w, y], (r + y // 4, g + y // 6, b + y // 20))
    pen.rectangle([0, horizon, w, h], shade(rng, (170, 165, 155), 15))

    def at(across: float, up: float, far: float) -> tuple[float, float]:
        """Perspective: the camera is 1 above the ground, and the picture's foot is 1 away."""
        return vanish + across * (h - horizon) / far, horizon + (1 - up) * (h - horizon) / far

    def ground(left: float, right: float, near: float, far: float, colour: tuple[int, ...]) -> None:
        pen.polygon(
            [at(left, 0, near), at(right, 0, near), at(right, 0, far), at(left, 0, far)], colour
        )

    kerb = rng.uniform(1.1, 1.6)
    ground(-kerb - 0.05, kerb + 0.05, 1, 99, (205, 205, 200))
    ground(-kerb, kerb, 1, 99, shade(rng, (100, 100, 105), 15))
    for dash in range(20):
        for lane in (-kerb / 3, kerb / 3):
            ground(lane - 0.015, lane + 0.015, 1 + dash / 2, 1.25 + dash / 2, (225, 225, 215))

    for wall in (-kerb - 0.7, kerb + 0.7):
        far = 30.0
        while far > 1:
            near, top = far / rng.uniform(1.25, 1.6), rng.uniform(1.5, 3.2)
            colour = shade(rng, rng.choice([(185, 160, 135), (160, 120, 105), (165, 170, 175)]), 22)
            pen.polygon(
                [at(wall, 0, near), at(wall, top, near), at(wall, top, far), at(wall, 0, far)],
                colour,
            )
            pen.polygon(
                [
                    at(wall, 0, near),
                    at(wall, top, near),
                    at(9 * wall, top, near),
                    at(9 * wall, 0, near),
                ],
                tuple(c - 20 for c in colour),
            )
            for floor in range(int(top / 0.4)):
                for window in range(4):
                    a, z = (near + (far - near) * (window + edge) / 4 for edge in (0.25, 0.75))
                    low, high = 0.4 * floor + 0.14, 0.4 * floor + 0.32
                    pen.polygon(
                        [at(wall, low, a), at(wall, high, a), at(wall, high, z), at(wall, low, z)],
                        (105, 125, 145),
                    )
            far = near


def scene(
    rng: random.Random, sides: tuple[int, int] = SMALL, width: int = 224
) -> tuple[Image.Image, list[tuple[str, list[float]]]]:
    """A picture and its objects, each a class and (x, y, w, h). No two overlap."""
    image = Image.new("RGB", (FINE * width, FINE * HEIGHT))
    pen, horizon = ImageDraw.Draw(image), rng.uniform(0.3, 0.45) * HEIGHT
    vanish = rng.uniform(0.35, 0.65) * width
    draw_street(pen, rng, FINE * width, FINE * vanish, FINE * horizon)

    objects: list[tuple[str, list[float]]] = []
    for _ in range(rng.randint(8, 16)):
        name, side = rng.choice(list(SPRITES)), rng.uniform(*sides)
        stretch = (SPRITES[name][0] * rng.uniform(0.85, 1.15)) ** 0.5
        w, h = round(FINE * side * stretch) / FINE, round(FINE * side / stretch) / FINE
        if name in ON_POLES:
            x, y = rng.uniform(0, width - w), rng.uniform(0, HEIGHT * 0.65 - h)
        else:  # on the ground, which widens towards the camera
            foot = rng.uniform(max(h, horizon + 14), HEIGHT)
            left, right = (vanish - w / 2 + way * 1.7 * (foot - horizon) for way in (-1, 1))
            x, y = rng.uniform(max(0, left), min(width - w, right)), foot - h
        x, y = int(FINE * x) / FINE, int(FINE * y) / FINE
        if all(x > a + c or a > x + w or y > b + d or b > y + h for _, (a, b, c, d) in objects):
            objects.append((name, [x, y, w, h]))

    for name, (x, y, w, h) in objects:
        if name in ON_POLES:
            foot = max(y + 2 * h, horizon + abs(x + w / 2 - vanish) / 1.7)
            pole = [x + w / 2, y + h / 2, x + w / 2, foot]
            pen.line([FINE * v for v in pole], (85, 85, 90), width=round(FINE * w / 12))
    for name, box in objects:
        draw_sprite(pen, rng, name, [FINE * v for v in box])
    return image.reduce(FINE), objects


def write_scenes(
    folder: Path,
    counts: dict[str, int],
    sides: tuple[int, int] = SMALL,
    width: int = 224,
    seed: int = 0,
) -> Path:
    """A COCO-format data set with these splits. Each split, size and seed has its own scenes."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    ids = {name: id for id, name in enumerate(SPRITES, 1)}
    for split, count in counts.items():
        images, boxes = [], []
        for i in range(1, count + 1):
            image, objects = scene(random.Random(f"{split} {sides} {seed} {i}"), sides, width)
            image.save(folder / "images" / f"{split}-{i}.png", compress_level=1)
            images.append(
                {"id": i, "file_name": f"{split}-{i}.png", "width": width, "height": HEIGHT}
            )
            boxes += [
                {
                    "image_id": i,
                    "category_id": ids[name],
                    "bbox": box,
                    "area": box[2] * box[3],
                    "iscrowd": 0,
                }
                for name, box in objects
            ]
        coco = {
            "images": images,
            "annotations": [box | {"id": id} for id, box in enumerate(boxes, 1)],
            "categories": [{"id": id, "name": name} for name, id in ids.items()],
        }
        (folder / f"{split}.json").write_text(json.dumps(coco))
    return folder
