"""Images and their labels. Boxes here are (x0, y0, x1, y1) in pixels, until a tile is cut."""
