"""Generated streets with SODA-D's nine classes: the demo's data, and what `nano` learned from."""

import json
import random
from itertools import product
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.ImageDraw import ImageDraw

HEIGHT = 128
SMALL, LARGE = (6, 14), (16, 44)  # the square root of a box's area, in pixels
FINE = 4  # drawn this much larger and then shrunk, for smooth edges
ON_POLES = ("traffic-sign", "traffic-light", "traffic-camera")
PAINTS = ["#c62828", "#1565c0", "#f9a825", "#2e7d32", "#f5f5f5", "#6a1b9a", "#00acc1"]
CHOICES = {"paint": PAINTS, "sign": ["#d01818", "#1050d0"], "lamp": ["#ff3020", "#20e060"]}

# Width over height, then lines of: shape, colour, and x y pairs in percent of the box.
SPRITES = {
    "people": (0.45, """polygon #20283c 18 55 82 55 88 100 60 100 50 70 40 100 12 100
                        polygon paint 15 20 85 20 100 58 0 58
                        ellipse #e8b088 25 0 75 22"""),
    "rider": (0.85, """ellipse #181818 0 64 42 100
                       ellipse #181818 58 64 100 100
                       polygon #20283c 25 48 55 48 58 85 42 85
                       polygon paint 35 16 62 16 85 50 55 42 55 54 22 54
                       ellipse #e8b088 42 0 66 20"""),
    "bicycle": (1.6, """ellipse #181818 0 32 42 100
                        ellipse #b8b8b8 7 43 35 89
                        ellipse #181818 58 32 100 100
                        ellipse #b8b8b8 65 43 93 89
                        polygon paint 20 68 34 18 72 18 50 68
                        polygon #181818 62 0 76 0 82 66 76 66"""),
    "motor": (1.4, """ellipse #181818 0 55 32 100
                      ellipse #181818 68 55 100 100
                      polygon paint 4 36 52 42 68 14 84 24 90 58 62 80 22 72
                      rectangle #181818 8 26 50 42
                      rectangle #181818 62 0 76 18"""),
    "vehicle": (1.3, """rectangle #181818 6 75 26 100
                        rectangle #181818 74 75 94 100
                        polygon paint 18 0 82 0 100 45 100 85 0 85 0 45
                        polygon #203848 24 9 76 9 86 40 14 40
                        rectangle #fff0b0 5 52 24 65
                        rectangle #fff0b0 76 52 95 65"""),
    "traffic-sign": (1.0, """ellipse sign 0 0 100 100
                             rectangle white 18 39 82 61"""),
    "traffic-light": (0.45, """rectangle #181818 0 0 100 100
                               ellipse lamp 15 4 85 34
                               ellipse #c09010 15 36 85 64
                               ellipse #304030 15 66 85 96"""),
    "traffic-camera": (1.6, """rectangle #404040 30 60 60 100
                               polygon #f8f8f8 0 0 100 0 88 72 0 72
                               ellipse #101020 58 10 92 66"""),
    "warning-cone": (0.75, """polygon #ff6a00 42 0 58 0 85 88 100 88 100 100 0 100 0 88 15 88
                              polygon white 31 36 69 36 76 58 24 58"""),
}  # fmt: skip


def draw_sprite(pen: ImageDraw, rng: random.Random, name: str, box: list[float]) -> None:
    x, y, w, h = box
    chosen = {kind: rng.choice(colours) for kind, colours in CHOICES.items()}
    for line in SPRITES[name][1].splitlines():
        shape, colour, *numbers = line.split()
        pairs = zip(numbers[::2], numbers[1::2], strict=True)
        points = [(x + (w - 1) * int(u) / 100, y + (h - 1) * int(v) / 100) for u, v in pairs]
        getattr(pen, shape)(points, fill=chosen.get(colour, colour))


def shade(rng: random.Random, colour: tuple[int, int, int], spread: int) -> tuple[int, ...]:
    light = rng.randint(-spread, spread)
    return tuple(c + light + rng.randint(-spread, spread) // 3 for c in colour)


def draw_street(pen: ImageDraw, rng: random.Random, w: int, vanish: float, horizon: float) -> None:
    h, (r, g, b) = FINE * HEIGHT, shade(rng, (135, 180, 225), 20)
    for y in range(int(horizon) + 1):
        pen.line([0, y, w, y], (r + y // 4, g + y // 6, b + y // 20))
    pen.rectangle([0, horizon, w, h], shade(rng, (170, 165, 155), 15))

    def face(colour: tuple[int, ...], one: tuple[float, ...], other: tuple[float, ...]) -> None:
        """A rectangle from its opposite corners (across, up, far), in perspective: the camera is 1
        above the ground, and the picture's foot is 1 away."""
        (a, b, c), (x, y, z), size = one, other, h - horizon
        second, fourth = ((x, b, c), (a, y, z)) if b == y else ((a, y, c), (x, b, z))
        corners = one, second, other, fourth
        points = [(vanish + x * size / z, horizon + (1 - y) * size / z) for x, y, z in corners]
        pen.polygon(points, colour)

    kerb = rng.uniform(1.1, 1.6)
    face((205, 205, 200), (-kerb - 0.05, 0, 1), (kerb + 0.05, 0, 99))
    face(shade(rng, (100, 100, 105), 15), (-kerb, 0, 1), (kerb, 0, 99))
    for dash, lane in product(range(20), (-kerb / 3, kerb / 3)):
        face((225, 225, 215), (lane - 0.015, 0, 1 + dash / 2), (lane + 0.015, 0, 1.25 + dash / 2))

    for wall in (-kerb - 0.7, kerb + 0.7):
        far = 30.0
        while far > 1:
            near, top = far / rng.uniform(1.25, 1.6), rng.uniform(1.5, 3.2)
            colour = shade(rng, rng.choice([(185, 160, 135), (160, 120, 105), (165, 170, 175)]), 22)
            face(colour, (wall, 0, near), (wall, top, far))
            face(tuple(c - 20 for c in colour), (wall, 0, near), (9 * wall, top, near))
            for floor, window in product(range(int(top / 0.4)), range(4)):
                a, z = (near + (far - near) * (window + edge) / 4 for edge in (0.25, 0.75))
                face((105, 125, 145), (wall, 0.4 * floor + 0.14, a), (wall, 0.4 * floor + 0.32, z))
            far = near


def scene(rng: random.Random, sides: Any = SMALL, width: int = 224) -> tuple[Image.Image, list]:
    """A picture and its objects, each a class and (x, y, w, h). No two overlap."""
    image = Image.new("RGB", (FINE * width, FINE * HEIGHT))
    pen, horizon = ImageDraw(image), rng.uniform(0.3, 0.45) * HEIGHT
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
    folder: Path, counts: dict[str, int], sides: Any = SMALL, width: int = 224, seed: int = 0
) -> Path:
    """A COCO-format data set with these splits. Each split, size and seed has its own scenes."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    ids = {name: id for id, name in enumerate(SPRITES, 1)}
    for split, count in counts.items():
        coco: dict = {"images": [], "annotations": (rows := list[dict]())}
        coco["categories"] = [{"id": id, "name": name} for name, id in ids.items()]
        for i in range(1, count + 1):
            image, objects = scene(random.Random(f"{split} {sides} {seed} {i}"), sides, width)
            image.save(folder / "images" / (file := f"{split}-{i}.png"), compress_level=1)
            coco["images"].append({"id": i, "file_name": file, "width": width, "height": HEIGHT})
            for name, box in objects:
                row = {"id": len(rows) + 1, "image_id": i, "category_id": ids[name], "bbox": box}
                rows.append(row | {"area": box[2] * box[3], "iscrowd": 0})
        (folder / f"{split}.json").write_text(json.dumps(coco))
    return folder
