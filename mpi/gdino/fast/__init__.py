"""Faster forms of the detector's layers. A reader can skip them: each equals a plain form."""
