"""The training loss. Each query is first told which true box it answers for, if any: by matching,
or by how a denoising query was made. Then it pays three terms. Start at terms.py."""
