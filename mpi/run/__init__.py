"""What train.py and eval.py need around the recipe: flags, checkpoints and reports."""
