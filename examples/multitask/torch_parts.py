"""The model and the loss of torch.yaml. Its heads are plain torch.nn.Linear."""

from corpus import WINDOW
from torch import nn


class Backbone(nn.Module):
    def __init__(self, width, embedding=16, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(128, embedding)
        self.layers = nn.Sequential(
            nn.Flatten(),
            nn.Linear(WINDOW * embedding, width),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(width, width),
            nn.GELU(),
        )

    def forward(self, text):
        return self.layers(self.embedding(text.long()))


def classification():
    def loss(logits, labels):
        error = (logits.argmax(-1) != labels).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, labels.long()), "error": error}

    return loss
