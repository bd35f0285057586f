"""MM-Grounding-DINO. Start at model.py.

Shapes: B images, S image tokens over all levels, T text tokens, Q queries, C classes, D width,
K denoising queries, and N true boxes.
Boxes are (cx, cy, w, h) as fractions of the input's width and height.
"""
