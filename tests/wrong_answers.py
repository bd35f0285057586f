"""For each exercise of each notebook, in order, an answer that is plausible and wrong."""

WRONG = {
    "0": ["least_side = 77.5", "worst = [False, True, True, True, False]"],
    "1": [
        "def count_tokens(side): return sum((side // stride) ** 2 for stride in STRIDES)",
        "offset = torch.tensor([2.5, 0.0])",
    ],
    "2": [
        "l1_term = 5 * (predicted[own >= 0] - target.boxes[own[own >= 0]]).abs().mean()",
        "one, other = torch.tensor([0.0, 0, 4, 4]), torch.tensor([20.0, 20, -4, 4])",
    ],
    "3": [
        "tables = 26 * 13_294 * 256",
        "for x in new.parameters(): torch.nn.init.normal_(x)",
    ],
    "4": ["flat = p.mean(0).expand_as(p)"],
    "5": ['point = "enhancer.5.image"'],
    "6": ["p = torch.randn(28, 1).sign().expand(28, 64)"],
    "7": ["frequency = 2 * torch.pi"],
    "8": ['rival = mpi.load("nano"); mpi.adapt(rival, CLASSES, method="hashed-lora")'],
    "9": ["def pooled(project, weights, tokens): return project(tokens.mean(0))"],
}
# For each stage of the assignment, a slip in its solution: the right text, and the wrong
SLIPS = [
    ("torch.randn(26, 12) / 12**0.5", "torch.zeros(26, 12)"),
    ("prompt, p, denoising", "prompt, {k: p[k] for k in POINTS[:2]}, denoising"),
    ("        optimizer.step()\n", "        break\n"),
    ("GRID.centres,", "GRID.centres[:, [1, 1]],"),
]
