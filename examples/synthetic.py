"""The paper's synthetic experiment (section 4.1): can the true signal directions be recovered?

Each "image" is two patches, and each patch holds one of three concepts plus distractors.

    python examples/synthetic.py [SEED]
"""

import sys

import torch
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import cross_entropy, normalize, one_hot

from iid_correct.concepts.learners.iid import IidLearner
from iid_correct.concepts.learners.iid_config import IidConfig
from iid_correct.concepts.vectors import estimate_pattern_vectors

# Between the three signals and the two distractors, from the paper's Table 11.
COSINES = torch.tensor(
    [
        [1.0, 0.3070, 0.5392, -0.0392, -0.0481],
        [0.3070, 1.0, 0.7616, -0.1667, 0.6893],
        [0.5392, 0.7616, 1.0, -0.2274, 0.6269],
        [-0.0392, -0.1667, -0.2274, 1.0, 0.0103],
        [-0.0481, 0.6893, 0.6269, 0.0103, 1.0],
    ]
)
CLASS_CONCEPTS = torch.tensor([[0, 1], [0, 2], [1, 2]])


def sample_dataset(directions, rng):
    """Equation 7: activations (3000, 2, 6), each image's class, and each patch's concept."""
    classes = torch.randperm(3000, generator=rng) % 3
    is_present = one_hot(CLASS_CONCEPTS[classes], 5).bool()
    noise = torch.randn(3000, 2, 5, generator=rng)
    values = torch.where(is_present, 10 + 3**0.5 * noise, 2.5 + noise)
    return values @ directions, classes, is_present[..., :3].flatten(0, 1)


def train_head(images, classes):
    """Average pooling and a linear layer, trained as in A.10."""
    weight, bias = torch.zeros(6, 3, requires_grad=True), torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.Adam([weight, bias], lr=0.005)
    for _ in range(2000):
        optimizer.zero_grad()
        cross_entropy(images.mean(1) @ weight + bias, classes).backward()
        optimizer.step()
    return lambda activations: activations.mean(1) @ weight.detach() + bias.detach()


def run_experiment(seed):
    """Per true concept: IoU on fresh patches, and three estimators' cosines with the signal."""
    rng = torch.Generator().manual_seed(seed)
    rotation = torch.linalg.qr(torch.randn(6, 6, generator=rng)).Q
    directions = torch.linalg.cholesky(COSINES) @ rotation[:5]
    images, classes, _ = sample_dataset(directions, rng)
    head = train_head(images, classes)

    concepts = IidLearner(IidConfig())(
        images.flatten(0, 1),
        lambda intervention: (head(intervention(images)), head(images)),
        "patches",
        3,
        rng,
    )

    test_images, _, targets = sample_dataset(directions, rng)
    patches = test_images.flatten(0, 1)
    positives = concepts.compute_logits(patches) > 0
    iou = (targets[:, :, None] & positives[:, None]).sum(0) / (
        targets[:, :, None] | positives[:, None]
    ).sum(0)
    rows, matched = linear_sum_assignment(iou, maximize=True)
    estimates = {
        "signal vector": concepts.signals[matched],
        "filter": normalize(concepts.filters.T[matched], dim=1),
        "Pattern-CAV": estimate_pattern_vectors(patches, targets),
    }
    cosines = {name: (vectors * directions[:3]).sum(1) for name, vectors in estimates.items()}
    return {"IoU": iou[rows, matched], **cosines}


if __name__ == "__main__":
    for name, values in run_experiment(int(sys.argv[1]) if sys.argv[1:] else 0).items():
        print(f"{name:14}", *(f"{value:7.3f}" for value in values))
