"""Avalanche's iCaRL (Rebuffi et al., 2017) for an ordinary model, held to its memory."""

import copy
import math
from typing import Any, cast

import avalanche.training as stock
import torch
from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.core import SupervisedPlugin
from avalanche.models import NCMClassifier
from avalanche.training.losses import ICaRLLossPlugin
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from avalanche_nice.baselines.shared.network import bytes_of, intercepting, output_layer_name
from avalanche_nice.baselines.stock.baseline import ReplayBaseline
from avalanche_nice.strategies.datasets import samples_of
from avalanche_nice.strategies.internals import ICaRLPlugin, set_criterion
from avalanche_nice.strategies.state import Snapshot
from avalanche_nice.training import checks
from avalanche_nice.training.samples import Samples
from avalanche_nice.training.settings import Count, checks_settings

# Scores are negated distances between unit vectors, so this is below any of a class that has a mean.
_UNSEEN_SCORE = -3.0


class ICaRL(ReplayBaseline, stock.ICaRL):
    """Herded exemplars join the data, old outputs are distilled, and the nearest class mean predicts.

    `model` is trained in place. `strategy.model` wraps it: logits in train mode, class scores in eval mode.
    """

    allows_returning_classes = False

    @checks_settings
    def __init__(
        self,
        *,
        model: nn.Module,
        mem_size: Count,
        sample_bytes: Count | None = None,
        eval_every: int = -1,
        peval_mode: str = "epoch",
        **kwargs: Any,
    ) -> None:
        self.mem_size, self.sample_bytes = mem_size, sample_bytes
        checks.check_model(model)
        self.plain_model = model
        self._body = _Body(model)
        super().__init__(
            feature_extractor=self._body,
            classifier=nn.Identity(),
            memory_size=mem_size,
            buffer_transform=None,
            fixed_memory=True,
            **kwargs,
        )
        # The body normalises instead, and without dividing a zero vector by its length.
        self._nearest_mean = cast(NCMClassifier, self.model.eval_classifier)
        self._nearest_mean.normalize = False
        self._exemplars, self._distillation = _Exemplars(), _Distillation()
        set_criterion(self, self._distillation)
        # Avalanche's constructor has no `peval_mode`.
        self._periodic_eval = PeriodicEval(eval_every, peval_mode)
        self._replace_plugin(PeriodicEval, self._periodic_eval)
        self._replace_plugin(ICaRLPlugin, self._exemplars)
        self._replace_plugin(ICaRLLossPlugin, self._distillation)

    @property
    def buffer(self) -> Any:
        return concat_datasets(list(self._exemplars.by_class.values()))

    @property
    def memory_bytes(self) -> int:
        if self._distillation.old_model is None:
            return super().memory_bytes
        means = self._nearest_mean.class_means
        return (
            super().memory_bytes
            + bytes_of(self._distillation.old_model)
            + len(self._exemplars.by_class) * means[0].nbytes
        )

    def train(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            return super().train(*args, **kwargs)
        except BaseException:
            self._exemplars.abandon_episode(self)
            raise

    def forward(self) -> Tensor:
        outputs = super().forward()
        if self.is_training:
            return outputs
        # Avalanche gives every evaluated label a score, whether or not the model has an output for it.
        checks.check_labels(self.mb_y.unique().tolist(), self._body.head.out_features)
        # Avalanche gives an unseen class a zero mean, which can be the nearest.
        return outputs.masked_fill(
            (self._nearest_mean.class_means == 0).all(1).to(outputs.device), _UNSEEN_SCORE
        )

    def _before_training_exp(self, **kwargs: Any) -> None:
        self._means_at_start = self._nearest_mean.class_means
        super()._before_training_exp(**kwargs)

    def _undo_episode(self, start: Snapshot) -> None:
        # An eval in mid-episode adds rows to the means, and the snapshot needs the shapes it saw.
        self._nearest_mean.class_means = self._means_at_start
        super()._undo_episode(start)

    def _after_training_exp(self, **kwargs: Any) -> None:
        # The last score must come from the exemplars' means, even if the last epoch was scored.
        self._periodic_eval.do_final = self._periodic_eval.eval_every > -1
        super()._after_training_exp(**kwargs)

    def _count_outputs(self, example: Tensor) -> int:
        n_outputs = checks.count_outputs(self.plain_model, example)
        self._body.head_name = output_layer_name(self.plain_model, example)
        return n_outputs


def herd(features: Tensor, count: int) -> Tensor:
    """Distinct rows of unit `features`, each bringing the mean of those so far nearest the whole mean."""
    mean = features.mean(0)
    wanted, barred = mean.clone(), torch.zeros_like(features[:, 0])
    chosen = [torch.empty(0, dtype=torch.long, device=features.device)]
    for _ in range(min(count, len(features))):
        row = torch.addmv(barred, features, wanted).argmax(0, keepdim=True)
        barred.index_fill_(0, row, -math.inf)
        wanted += mean - features.index_select(0, row)[0]
        chosen.append(row)
    return torch.cat(chosen)


class _Body(nn.Module):
    """The model's logits in train mode; in eval mode, the input of its last linear layer at unit length."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.head_name: str | None = None

    @property
    def head(self) -> nn.Linear:
        assert self.head_name is not None
        return cast(nn.Linear, self.model.get_submodule(self.head_name))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return self.model(x)
        if self.head_name is None:
            self.head_name = output_layer_name(self.model, x)
        features: list[Tensor] = []
        with intercepting(self.head, features.append):
            self.model(x)
        # Avalanche keeps its class means in float32, whatever the model's type.
        return normalize(features[-1].float(), dim=1)


class _Exemplars(SupervisedPlugin):
    """In place of Avalanche's plugin, which rounds quotas up, gives up herding early and mirrors images."""

    def __init__(self) -> None:
        super().__init__()
        self.by_class: dict[int, Any] = {}
        self._episode_classes: list[list[int]] = []
        self._learning: Any = None  # The dataset of the episode under way.

    def after_train_dataset_adaptation(self, strategy: ICaRL, **kwargs: Any) -> None:
        # Before the exemplars join the data, which would hide its own shape and type.
        samples = samples_of(strategy, strategy.adapted_dataset, cached=False)
        strategy.model_adaptation()
        strategy.check_episode(samples)
        self._classes = samples.labels.unique().tolist()
        checks.check_classes_are_new(self._classes, self._episode_classes)
        if (needed := len(self.by_class) + len(self._classes)) > strategy.mem_size:
            raise ValueError(
                f"iCaRL needs an exemplar of every class: mem_size={strategy.mem_size} is too small for the "
                f"{needed} classes so far."
            )
        self._learning = strategy.experience.dataset
        if self.by_class:
            strategy.adapted_dataset = strategy.adapted_dataset.concat(strategy.buffer.train())

    def abandon_episode(self, strategy: ICaRL) -> None:
        if self._learning is not None and self.by_class:
            _set_means(strategy, strategy.buffer)
        self._learning = None

    def before_eval(self, strategy: ICaRL, **kwargs: Any) -> None:
        # In mid-episode the new classes have no exemplars yet, so all their samples stand in.
        if self._learning is not None:
            _set_means(strategy, concat_datasets([self._learning, *self.by_class.values()]))

    def after_training_exp(self, strategy: ICaRL, **kwargs: Any) -> None:
        self._learning = None
        self._episode_classes.append(self._classes)
        quota = strategy.mem_size // (len(self.by_class) + len(self._classes))
        self.by_class = {
            label: kept.subset(list(range(min(quota, len(kept))))) for label, kept in self.by_class.items()
        }
        dataset = strategy.experience.dataset
        samples = samples_of(strategy, dataset.eval())
        for label in self._classes:
            rows = (samples.labels == label).nonzero().flatten()
            chosen = herd(_features(strategy, samples, rows), quota).cpu()
            self.by_class[label] = dataset.subset(rows[chosen].tolist())
        _set_means(strategy, strategy.buffer)


def _set_means(strategy: ICaRL, dataset: Any) -> None:
    samples = samples_of(strategy, dataset.eval(), cached=False)
    features = _features(strategy, samples)
    labels = samples.labels.to(features.device)
    means = {label: normalize(features[labels == label].mean(0), dim=0) for label in labels.unique().tolist()}
    strategy.model.eval_classifier.replace_class_means_dict(means)


def _features(strategy: ICaRL, samples: Samples, rows: Tensor | None = None) -> Tensor:
    body = strategy.model.feature_extractor
    with checks.evaluating(body):
        return torch.cat([body(x) for x, _ in samples.chunks(strategy.eval_mb_size, rows)])


class _Distillation(ICaRLLossPlugin):
    """Avalanche's loss, with the teacher in eval mode and no index lists to copy to the device."""

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        wanted = torch.zeros_like(logits).scatter_(1, targets.view(-1, 1), 1)
        if self.old_logits is not None:
            wanted.index_copy_(
                1, self._old_columns, self.old_logits.index_select(1, self._old_columns).sigmoid()
            )
            self.old_logits: Tensor | None = None
        return binary_cross_entropy_with_logits(logits, wanted)

    def after_training_exp(self, strategy: ICaRL, **kwargs: Any) -> None:
        self.old_model = copy.deepcopy(strategy.model.feature_extractor.model).eval()
        self.old_model.zero_grad()
        self._old_columns = torch.tensor(list(strategy._exemplars.by_class), device=strategy.device)
