"""From the model's outputs to what a user wants: boxes on whole photos, scores and pictures."""
