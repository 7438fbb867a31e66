"""Task-specific attention modules in lifelong learning (Bhat et al., 2023), as the authors' code runs it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from avalanche_nice.baselines.ours.attention import GatedModel, discrepancy
from avalanche_nice.baselines.ours.replay import ReplayStrategy
from avalanche_nice.baselines.shared.memory import reservoir_slots
from avalanche_nice.baselines.shared.network import bytes_of, output_layer_name
from avalanche_nice.strategies.internals import criterion_of
from avalanche_nice.strategies.rollback import Rollback
from avalanche_nice.training.checks import evaluating
from avalanche_nice.training.inputs import logits_of
from avalanche_nice.training.settings import Count, NonNegative, checks_settings

TEACHER_UPDATE_RATE = 0.05
TEACHER_DECAY = 0.999


class TAMiL(ReplayStrategy):
    """Reservoir replay and a slowly moving teacher, with a gate on the features for each episode.

    `alpha` weighs consistency with the teacher, `beta` the replay of labels and `discrepancy_weight` the push
    between modules. `code_dim` is a module's hidden width. With `use_teacher`, the teacher predicts.
    At the authors' `beta` of 0.5, replay is too weak to hold many old classes against a few new ones.
    The gates live in the strategy and leave the model as it is, so predict with `predict` or `scores`.
    """

    _rollback: Rollback | None = None

    needs_whole_episodes = True

    @checks_settings
    def __init__(
        self,
        *,
        alpha: NonNegative = 0.1,
        beta: NonNegative = 3.0,
        discrepancy_weight: NonNegative = 0.1,
        code_dim: Count = 64,
        use_teacher: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.alpha = alpha
        self.beta = beta
        self.discrepancy_weight = discrepancy_weight
        self.code_dim = code_dim
        self.use_teacher = use_teacher
        # Both are made in the first episode, when a batch shows which layer is the last.
        self.student: GatedModel | None = None
        self.teacher: GatedModel | None = None
        self._offers = self._steps = 0

    @property
    def memory_bytes(self) -> int:
        if self.student is None or self.teacher is None:
            return super().memory_bytes
        return super().memory_bytes + bytes_of(self.student.attention) + bytes_of(self.teacher)

    def scores(self, x: Tensor) -> Tensor:
        network = self.teacher if self.use_teacher else self.student
        if network is None:
            return logits_of(self.model, x)
        with evaluating(network):
            return network(x)[0]

    def forward(self) -> Tensor:
        if not self.is_training:
            return super().forward()
        assert self.student is not None and self.teacher is not None
        x, memory = self.mb_x, self.memory
        episodes = self._episodes(len(x))
        if not len(memory):
            with self.in_training_precision():
                logits, gates = self.student(x, episodes)
            self._extra_loss = logits.new_zeros(())
        else:
            first, second = self._draw(), self._draw()
            batches = [x, self._replayed(first), self._replayed(second)]
            with self.in_training_precision():
                with torch.no_grad():
                    targets, _ = self.teacher(batches[1], memory.take("episode", first))
                (logits, compared, replayed), gates = self.student.run_batches(batches, episodes)
            consistency = mse_loss(compared, targets)
            label_replay = criterion_of(self)(replayed, memory.take("y", second))
            self._extra_loss = torch.add(self.beta * label_replay, consistency, alpha=self.alpha)
        if len(gates) > 1:
            self._extra_loss = self._extra_loss.sub(
                discrepancy(gates.to(logits.dtype)), alpha=self.discrepancy_weight
            )
        return logits

    def criterion(self) -> Tensor:
        return super().criterion() + self._extra_loss if self.is_training else super().criterion()

    def optimizer_step(self) -> None:
        super().optimizer_step()
        self._offer_batch()
        self._steps += 1
        if self._rng.random() < TEACHER_UPDATE_RATE:
            self._move_teacher(min(1 - 1 / (self._steps + 1), TEACHER_DECAY))

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"offers": self._offers, "steps": self._steps, "networks": None}
        if self.student is not None and self.teacher is not None:
            state["networks"] = {
                "head": self.student.head_name,
                "code_dim": self.code_dim,
                "attention": dict(self.student.attention.state_dict()),
                "teacher": dict(self.teacher.state_dict()),
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state["networks"]
        if saved is not None and saved["code_dim"] != self.code_dim:
            raise ValueError(f"it was saved with code_dim={saved['code_dim']}, not {self.code_dim}")
        super().load_state_dict(state)
        self._offers, self._steps = state["offers"], state["steps"]
        self._drop_networks()
        if saved is not None:
            with torch.random.fork_rng(devices=[]):
                for _ in self.episode_classes:
                    self._add_module(saved["head"])
            assert self.student is not None and self.teacher is not None
            self.student.attention.load_state_dict(saved["attention"])
            self.teacher.load_state_dict(saved["teacher"])

    def _start_episode(self) -> None:
        assert self.samples is not None
        self._add_module(output_layer_name(self.model, self.samples.example))
        assert self.student is not None and self.teacher is not None
        companions = nn.ModuleList([self.student.attention, self.teacher])
        self._rollback = Rollback(self.model, companions.state_dict, companions.load_state_dict)
        self.teacher.train()
        # What is frozen in the model runs in eval mode in its teacher too.
        for own, twin in zip(self.model.modules(), self.teacher.model.modules(), strict=True):
            twin.training = own.training

    def _end_episode(self) -> None:
        super()._end_episode()
        if self._rollback is not None:
            self._rollback.close()
        self._extra_loss, self._rollback = torch.zeros(()), None

    def _add_module(self, head_name: str) -> None:
        if self.student is None or self.teacher is None:
            self.student = GatedModel(self.model, head_name)
            self.teacher = GatedModel(copy.deepcopy(self.model), head_name)
        head = self.student.head
        width = head.in_features
        encoder, decoder = nn.Linear(width, self.code_dim), nn.Linear(self.code_dim, width)
        self.student.attention.add_episode(encoder.to(head.weight), decoder.to(head.weight))
        self.teacher.attention.add_episode(copy.deepcopy(encoder), copy.deepcopy(decoder))
        self.teacher.requires_grad_(False).zero_grad()
        groups = self.optimizer.param_groups
        group = next((each for each in groups if head.weight in set(each["params"])), groups[0])
        group["params"] += [*encoder.parameters(), *decoder.parameters()]

    def _drop_networks(self) -> None:
        if self.student is not None:
            dropped = set(self.student.attention.parameters())
            for group in self.optimizer.param_groups:
                group["params"] = [weight for weight in group["params"] if weight not in dropped]
        self.student = self.teacher = None

    def _episodes(self, count: int) -> Tensor:
        return torch.full((count,), len(self.episode_classes) - 1, device=self.device)

    def _offer_batch(self) -> None:
        kept, slots = reservoir_slots(self._offers, len(self.mb_y), self.mem_size, self._rng)
        self._offers += len(self.mb_y)
        if len(kept):
            rows = torch.from_numpy(kept)
            picked = rows.to(self.device, non_blocking=True)
            is_transformed = self._raw or self._has_augmented_batches
            x = self._storable(self._batch_rows()[rows]) if is_transformed else self.mb_x[picked]
            self.memory.write(
                torch.from_numpy(slots), x=x, y=self.mb_y[picked], episode=self._episodes(len(x))
            )

    @torch.no_grad()
    def _move_teacher(self, decay: float) -> None:
        assert self.student is not None and self.teacher is not None
        torch._foreach_lerp_(list(self.teacher.parameters()), list(self.student.parameters()), 1 - decay)
