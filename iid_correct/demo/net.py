"""The paper's chess classifier (A.14). Users' settings files refer to `chess_net` by this path."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from iid_correct.progress import track_progress

CHANNEL_COUNT, BLOCK_COUNT, DROPOUT_RATE = 16, 5, 0.3
STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 600, 32, 0.005


def chess_net() -> nn.Module:
    """Return five 3x3 convolutions with dropout between them, global pooling and a linear head."""
    blocks = nn.Sequential()
    for index in range(BLOCK_COUNT):
        is_last = index == BLOCK_COUNT - 1
        convolution = nn.Conv2d(
            CHANNEL_COUNT if index else 3, CHANNEL_COUNT, 3, 1 if is_last else 2
        )
        dropout = nn.Identity() if is_last else nn.Dropout(DROPOUT_RATE)
        blocks.append(nn.Sequential(convolution, nn.ReLU(), dropout))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNEL_COUNT, 3))
    return nn.Sequential(OrderedDict(blocks=blocks, head=head))


def train_chess_net(inputs: Tensor, labels: Tensor, seed: int) -> nn.Module:
    """Train a new model, without changing the global RNG state."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        model = chess_net()
        optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEP_COUNT)
        for _ in track_progress(range(STEP_COUNT), "Training"):
            indices = torch.randint(len(inputs), (BATCH_SIZE,))
            batch = inputs[indices].contiguous(memory_format=torch.channels_last)
            optimizer.zero_grad()
            cross_entropy(model(batch), labels[indices]).backward()
            optimizer.step()
            scheduler.step()
    return model.eval()
