"""The nine kinds of object in the generated streets, each a few shapes that fill its box."""

import random

from PIL.ImageDraw import ImageDraw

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
