"""Extended dark experience replay (Boschini et al., 2022), as Mammoth runs it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import mse_loss

from avalanche_nice.baselines.ours import xder_losses as losses
from avalanche_nice.baselines.ours.replay import ReplayStrategy
from avalanche_nice.baselines.ours.views import random_crops
from avalanche_nice.baselines.shared.memory import at_most, rank_in_group
from avalanche_nice.strategies.internals import criterion_of
from avalanche_nice.training.checks import check_labels, evaluating
from avalanche_nice.training.inputs import logits_of
from avalanche_nice.training.settings import NonNegative, Positive, Several, checks_settings

CONTRASTED_ENTRIES = 64
# On a CPU, one pass over all views takes nearly twice as long as several of this size.
CPU_PASS_SIZE = 128


class XDER(ReplayStrategy):
    """Replay of logits that are kept up to date, with the outputs of unseen classes prepared in advance.

    `alpha` weighs the replay of logits and `beta` that of labels. New logits that pass the label's are scaled
    to `gamma` times it. `contrastive_weight` weighs the preparation of future outputs on `n_views` results of
    `views`, a function from a batch to a batch; 0 skips that costly pass. `margin_weight` weighs the margins.
    `past_margin` adds Mammoth's optional margin of new classes over old ones. `balance_weight` weighs a term
    that the published method lacks, and without which it seldom predicts the newest episode: the loss
    over all classes seen, each counting alike.
    `future_blocks` lists the classes of the episodes; by default they take the present one's size.
    """

    allows_returning_classes = False

    @checks_settings
    def __init__(
        self,
        *,
        alpha: NonNegative = 0.2,
        beta: NonNegative = 0.8,
        gamma: Positive = 0.85,
        contrastive_weight: NonNegative = 0.05,
        temperature: Positive = 5.0,
        n_views: Several = 4,
        views: Callable[[Tensor], Tensor] = random_crops,
        margin_weight: NonNegative = 0.1,
        margin: NonNegative = 0.3,
        past_margin: bool = False,
        balance_weight: NonNegative = 3.0,
        future_blocks: Sequence[Sequence[int]] = (),
        **kwargs: Any,
    ) -> None:
        self.future_blocks = [[int(label) for label in block] for block in future_blocks]
        self._planned = [label for block in self.future_blocks for label in block]
        if len(set(self._planned)) < len(self._planned):
            raise ValueError(
                f"future_blocks={self.future_blocks} names a class twice; name each at most once."
            )
        super().__init__(**kwargs)
        self.alpha = alpha
        self.beta = beta
        self.gamma = gamma
        self.contrastive_weight = contrastive_weight
        self.temperature = temperature
        self.n_views = n_views
        self.views = views
        self.margin_weight = margin_weight
        self.margin = margin
        self.past_margin = past_margin
        self.balance_weight = balance_weight

    def forward(self) -> Tensor:
        if not self.is_training:
            return super().forward()
        blocks, batches = self._blocks, {"stream": self.mb_x}
        if len(self.memory):
            first, second = self._draw(), self._draw()
            batches |= {"first": self._replayed(first), "second": self._replayed(second)}
        if len(blocks.future) and self.contrastive_weight:
            batches["views"], view_labels = self._contrasted_views()
        with self.in_training_precision():
            outputs = self._run(batches)

        self._terms: list[Tensor] = []
        rows, labels = outputs["stream"], self.mb_y
        counted = torch.ones_like(labels, dtype=torch.bool)
        if len(self.memory):
            replay = self._replay(first, second, outputs["first"], outputs["second"])
            rows, labels, counted = map(torch.cat, zip((rows, labels, counted), replay, strict=True))
            if self.balance_weight:
                old = outputs["second"], self.memory.take("y", second)
                self._terms.append(self.balance_weight * self._balanced_loss(outputs["stream"], *old))
        if "views" in outputs:
            contrast = losses.future_preparation(outputs["views"], view_labels, blocks, self.temperature)
            self._terms.append(self.contrastive_weight * contrast)
        if len(blocks.future):
            self._terms.append(
                self.margin_weight * losses.future_margin(rows, labels, counted, blocks, self.margin)
            )
        if len(blocks.past) and self.past_margin:
            self._terms.append(
                self.margin_weight * losses.past_margin(outputs["stream"], blocks, self.margin)
            )
        return outputs["stream"]

    def criterion(self) -> Tensor:
        if not self.is_training:
            return super().criterion()
        return sum(self._terms, self._loss_within(self._blocks.present, self.mb_output, self.mb_y))

    def _balanced_loss(self, new_outputs: Tensor, old_outputs: Tensor, old_labels: Tensor) -> Tensor:
        """Old and new classes compete. The stream and the draw weigh as much as they have classes."""
        blocks = self._blocks
        new = self._loss_within(blocks.seen, new_outputs, self.mb_y)
        old = self._loss_within(blocks.seen, old_outputs, old_labels)
        return (len(blocks.present) * new + len(blocks.past) * old) / len(blocks.seen)

    def _loss_within(self, columns: Tensor, outputs: Tensor, labels: Tensor) -> Tensor:
        """The criterion as if the model had only these columns, which include every label."""
        places = (labels.view(-1, 1) == columns).byte().argmax(1)
        block = outputs.index_select(1, columns), places
        criterion: Any = criterion_of(self)
        class_weights = getattr(criterion, "weight", None)
        if isinstance(class_weights, Tensor) and class_weights.shape == outputs.shape[1:]:
            return functional_call(criterion, {"weight": class_weights[columns]}, block)
        return criterion(*block)

    def _contrasted_views(self) -> tuple[Tensor, Tensor]:
        x = self._unaugmented.take(self._batch_rows()) if self._has_augmented_batches else self.mb_x
        labels = self.mb_y
        if len(self.memory):
            slots = self._draw(CONTRASTED_ENTRIES)
            x = torch.cat([x, self._replayed(slots, augment=False)])
            labels = torch.cat([labels, self.memory.take("y", slots)])
        return self.views(torch.cat([x] * self.n_views)), labels.repeat(self.n_views)

    def _run(self, batches: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self._passes.norms and len({x.shape[1:] for x in batches.values()}) == 1:
            x = torch.cat(list(batches.values()))
            parts = x.split(CPU_PASS_SIZE if x.is_cpu else len(x))
            # Copies, since a first layer may work in place, which autograd forbids on these views.
            joined = torch.cat([logits_of(self.model, part.clone()) for part in parts])
            return dict(zip(batches, joined.split(list(map(len, batches.values()))), strict=True))
        # One pass updates the running statistics, on old and new classes in proportion.
        tracked, padded = "stream", dict(batches)
        if "first" in batches:
            share = self.batch_size_mem // (len(self.episode_classes) - 1)
            tracked, padded["first"] = "first", torch.cat([batches["first"], self.mb_x[:share]])
        return {
            name: self._passes(x, update_statistics=name == tracked)[: len(batches[name])]
            for name, x in padded.items()
        }

    def _replay(
        self, first: Tensor, second: Tensor, first_outputs: Tensor, second_outputs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Add both replay terms and edit the memory; return outputs, labels and which rows are distinct."""
        size, slots = len(first), torch.cat([first, second])
        outputs = torch.cat([first_outputs, second_outputs])
        labels, stored = self.memory.take("y", slots), self.memory.take("logits", slots)
        self._terms.append(self.alpha * mse_loss(first_outputs, stored[:size]))
        self._terms.append(self.beta * self._loss_within(self._blocks.past, second_outputs, labels[size:]))

        distinct = torch.ones_like(slots, dtype=torch.bool)
        distinct[size:] = (second.view(-1, 1) != first).all(1)
        self._visits.index_add_(0, slots, distinct.int())
        due = distinct & (torch.rand(len(slots), device=self.device) * self._visits[slots] < 1)
        renewed = losses.edited(stored, outputs.detach(), labels, self._blocks, self.gamma)
        renewed = torch.where(due.view(-1, 1), renewed, stored)
        # The first draw is written last, since it decides for a slot that both hold.
        self.memory["logits"].index_copy_(0, second, renewed[size:]).index_copy_(0, first, renewed[:size])
        return outputs, labels, distinct

    def _start_episode(self) -> None:
        assert self.samples is not None
        with evaluating(self.model):
            outputs = logits_of(self.model, self.samples.example.clone())
        if (outputs.logsumexp(1).abs() < 1e-5).all():
            raise ValueError(
                "x-DER edits logits by their sign and size, and this model returns log-probabilities; "
                "remove its last log_softmax."
            )
        n_outputs = outputs.shape[1]
        check_labels(self._planned, n_outputs)
        seen = {label for classes in self.episode_classes for label in classes}
        future = [rest for block in self.future_blocks if (rest := sorted(set(block) - seen))]
        unplanned = sorted(set(range(n_outputs)) - seen - set(self._planned))
        future += losses.cut_into_blocks(unplanned, len(self.episode_classes[-1]))
        self._blocks = losses.Blocks(self.episode_classes, future, self.device)
        self._visits = torch.zeros(len(self.memory), dtype=torch.int32, device=self.device)

    def _end_episode(self) -> None:
        super()._end_episode()
        self._terms = []

    @torch.no_grad()
    def _update_memory(self) -> None:
        assert self.samples is not None
        memory, blocks = self.memory, self._blocks
        if len(memory):
            seen = len(blocks.seen)
            kept = (rank_in_group(memory["y"]) < max(1, self.mem_size // seen)).nonzero().flatten()
            room = self.mem_size * len(blocks.past) // seen
            memory.keep(kept if len(kept) <= room else at_most(room, kept, self.generator))
        for slots in self._even_batches(torch.arange(len(memory), device=self.device)):
            outputs = self._passes(self._replayed(slots, augment=False), update_statistics=False)
            stored, labels = memory.take("logits", slots), memory.take("y", slots)
            memory["logits"].index_copy_(0, slots, losses.edited(stored, outputs, labels, blocks, self.gamma))
        for rows in self._even_batches(self._new_entries(self.samples.labels)):
            labels = self.samples.labels[rows].to(self.device)
            logits = self._passes(self._unaugmented.take(rows), update_statistics=False)
            if len(blocks.past):
                ceilings = logits.gather(1, labels.view(-1, 1))
                logits[:, blocks.past] = losses.shrink(logits[:, blocks.past], ceilings, self.gamma)
            memory.append(x=self._storable(rows), y=labels, logits=logits)

    def _new_entries(self, labels: Tensor) -> Tensor:
        """Random rows that share the free slots equally among the episode's classes."""
        present = self._blocks.present.cpu()
        share, spare = divmod(self.mem_size - len(self.memory), len(present))
        quotas = torch.full((len(self._blocks.owner),), share)
        quotas[present[torch.randperm(len(present), generator=self.generator)[:spare]]] += 1
        order = torch.randperm(len(labels), generator=self.generator)
        return order[rank_in_group(labels[order]) < quotas[labels[order]]]

    def _even_batches(self, indices: Tensor) -> Sequence[Tensor]:
        """Batch statistics are poor in a short last batch, so there is none."""
        return indices.tensor_split(-(-len(indices) // self.train_mb_size)) if len(indices) else ()
