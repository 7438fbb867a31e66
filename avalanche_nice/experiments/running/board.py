"""A run's TensorBoard log: its scores over the episodes learned, and its training curves over the steps."""

import shutil
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from avalanche_nice.experiments.config.plan import Run
from avalanche_nice.strategies.curves import Point
from avalanche_nice.training.files import check_writable

_MEASURES = ("accuracy", "forgetting", "memory_bytes", "train_seconds", "eval_seconds")
_FLUSH_SECONDS = 10


class Board(SummaryWriter):
    """Starts empty and catches up with the history, so that a resumed run logs each episode once."""

    def __init__(self, folder: Path, run: Run) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        # TensorBoard writes in a thread, where an error ends in a traceback.
        check_writable(folder)
        super().__init__(str(folder), flush_secs=_FLUSH_SECONDS)
        self.n_logged = self.last_step = 0
        settings = run.model_dump(include={"dataset", "method", "budget", "seed"}) | {"model": run.model.name}
        settings |= run.training.model_dump() | run.keywords
        plain = {
            key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()
        }
        # `add_hparams` would open a second run. TensorBoard takes its columns from the first experiment
        # summary that it meets, so none is written and it gathers those of all methods by itself.
        _, *session = hparams(plain, {})
        for summary in session:
            self._get_file_writer().add_summary(summary)

    def log(self, history: list[dict[str, Any]]) -> None:
        check_writable(Path(self.log_dir))
        for scores in history[self.n_logged :]:
            for point in scores.get("curve", ()):
                self.plot(Point(*point))
            by_episode = scores["accuracy_by_episode"]
            # The HParams tab shows the first metrics of the alphabet.
            values = {f"Comparison/{name}": scores[name] for name in _MEASURES if scores[name] is not None}
            values |= {f"accuracy_by_episode/{index + 1}": value for index, value in enumerate(by_episode)}
            for name, value in (values | scores["published"]).items():
                self.add_scalar(name, value, len(by_episode))
        self.n_logged = len(history)
        self.flush()

    def plot(self, point: Point) -> None:
        """A point comes as it is measured, and again with its episode's scores."""
        if point.step > self.last_step:
            self.last_step = point.step
            for name, value in zip(Point._fields[1:], point[1:], strict=True):
                if value is not None:
                    self.add_scalar(f"Training/{name}", value, point.step)
