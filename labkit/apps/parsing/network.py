"""The parser's network: embeddings at 20 positions, ReLU layers, and a score for each action."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from labkit.apps.parsing.arc_standard import CHILDREN, POSITIONS
from labkit.apps.parsing.vocabulary import NOTHING, ROOT, UNKNOWN

WORD_WIDTH, TAG_WIDTH, LABEL_WIDTH = 64, 32, 32


class FirstLayer(nn.Module):
    """A linear layer over a state's 2,304 concatenated embeddings, computed the cheap way.

    A linear map of a concatenation is a sum of one term per part. A sentence has few words and a
    beam visits many states, so `tables` works out once what each word would add from each
    position, and a state only sums 32 rows of those.
    """

    def __init__(self, units: int) -> None:
        super().__init__()
        bound = (POSITIONS * (WORD_WIDTH + TAG_WIDTH) + CHILDREN * LABEL_WIDTH) ** -0.5
        self.token_weight = nn.Parameter(torch.empty(WORD_WIDTH + TAG_WIDTH, POSITIONS, units))
        self.label_weight = nn.Parameter(torch.empty(LABEL_WIDTH, CHILDREN, units))
        self.bias = nn.Parameter(torch.zeros(units))
        nn.init.uniform_(self.token_weight, -bound, bound)
        nn.init.uniform_(self.label_weight, -bound, bound)

    def tables(self, tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Project the embeddings to [tokens * 20, units] and [labels * 12, units]."""
        units = len(self.bias)
        return (
            (tokens @ self.token_weight.flatten(1)).view(-1, units),
            (labels @ self.label_weight.flatten(1)).view(-1, units),
        )

    def forward(
        self, tables: tuple[Tensor, Tensor], tokens: np.ndarray, labels: np.ndarray
    ) -> Tensor:
        """Sum the tables' rows for `tokens` [states, 20] and `labels` [states, 12]."""
        return _sum_rows(tables[0], tokens) + _sum_rows(tables[1], labels) + self.bias


def _sum_rows(table: Tensor, entries: np.ndarray) -> Tensor:
    positions = entries.shape[1]
    rows = torch.from_numpy(entries * positions + np.arange(positions)).to(table.device)
    # A table that asks for no gradient takes torch's faster path.
    table = table if torch.is_grad_enabled() else table.detach()
    return functional.embedding_bag(rows, table, mode="sum")


class Network(nn.Module):
    """Scores arc-standard actions from the features of a state."""

    def __init__(
        self, words: int, tags: int, labels: int, hidden: Sequence[int], dropout: float
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.words = nn.Embedding(words, WORD_WIDTH)
        self.tags = nn.Embedding(tags, TAG_WIDTH)
        self.labels = nn.Embedding(labels + 1, LABEL_WIDTH)  # row 0 is for "no child"
        later = [nn.Linear(*sizes) for sizes in zip(hidden, hidden[1:])]
        self.hidden = nn.ModuleList([FirstLayer(hidden[0]), *later])
        self.relu = nn.ModuleList(nn.ReLU() for _ in hidden)
        self.actions = nn.Linear(hidden[-1], 1 + 2 * labels)
        self.units = tuple(hidden)
        # Small word vectors: a rare word then adds little noise before it has been learned.
        nn.init.normal_(self.words.weight, std=0.1)
        nn.init.normal_(self.tags.weight, std=0.5)
        nn.init.normal_(self.labels.weight, std=0.5)

    def scorer(self, words: Tensor, tags: Tensor) -> Callable[[np.ndarray, np.ndarray], Tensor]:
        """The score function of a batch [sentences, words], padded with NOTHING.

        Dropout is drawn here, once a sentence and not once a state, so that the search and the
        scoring with gradients that follows it see the same network. It hides hidden units, whole
        words (which also trains UNKNOWN), and at half the rate single numbers of the embeddings.
        """
        present = words != NOTHING
        words, tags = words[present], tags[present]
        if self.training:
            dropped = torch.rand(words.shape, device=words.device) < self.dropout
            words = words.masked_fill(dropped, UNKNOWN)
        shared = words.new_tensor([NOTHING, ROOT])
        tokens = torch.cat(
            [self.words(torch.cat([shared, words])), self.tags(torch.cat([shared, tags]))], dim=1
        )
        tokens = torch.cat([tokens[:2], self._dropout(tokens[2:], self.dropout / 2)])
        first, *later = self.hidden
        tables = cast(FirstLayer, first).tables(tokens, self.labels.weight)
        masks = [
            self._dropout(tokens.new_ones(len(present), units), self.dropout)
            for units in self.units
        ]

        # token_at[sentence, position] is a row of `tokens`; position -1, no word, finds row 0.
        token_at = np.zeros((present.shape[0], present.shape[1] + 2), dtype=np.int64)
        token_at[:, 0] = 1
        token_at[:, 1:-1][present.cpu().numpy()] = np.arange(2, len(tokens))

        def score(features: np.ndarray, sentences: np.ndarray) -> Tensor:
            positions, labels = features[:, :POSITIONS], features[:, POSITIONS:]
            values = first(tables, token_at[sentences[:, None], positions], labels + 1)
            rows = torch.from_numpy(sentences).to(values.device)
            for relu, mask, layer in zip(self.relu, masks, [*later, self.actions]):
                values = relu(values)
                values = layer(values * mask.index_select(0, rows) if self.training else values)
            return values

        return score

    def _dropout(self, values: Tensor, rate: float) -> Tensor:
        return functional.dropout(values, rate, self.training)
