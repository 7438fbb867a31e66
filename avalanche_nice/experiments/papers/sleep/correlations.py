"""How alike the activations of two classes are, before and after the last sleep (Fig. 3)."""

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from avalanche_nice.experiments.papers.sleep.panels import by_class, draw_matrix, mean_by
from avalanche_nice.experiments.papers.sleep.study import Finding, Study
from avalanche_nice.experiments.reporting.figures import drawing
from avalanche_nice.sleep.head import find_head


def class_correlations(study: Study) -> Finding:
    parts = []
    for replicate in study.replicates():
        axes_names = [pd.Index(replicate.class_names, name=name) for name in ("class", "other class")]
        for moment, model in replicate.around_last_sleep.items():
            head = find_head(model, replicate.x[:2])
            features = torch.cat([head.features(batch) for batch in replicate.x.split(1024)])
            for layer, activations in zip(head.layers, head.activations(features), strict=True):
                matrix = pd.DataFrame(mean_correlations(activations, replicate.y).numpy(), *axes_names)
                pairs = matrix.stack().reset_index(name="correlation")
                parts.append(pairs.assign(seed=replicate.seed, moment=moment, layer=layer))
    table = pd.concat(parts, ignore_index=True)
    table["pair"] = (table["class"] == table["other class"]).map({True: "same class", False: "two classes"})

    n_layers = table["layer"].nunique()
    with drawing(1 + 2.7 * n_layers, 5.2) as figure:
        panels = figure.subplots(2, n_layers, squeeze=False)
        for axes, (case, own) in zip(
            panels.flat, table.groupby(["moment", "layer"], sort=False), strict=True
        ):
            matrix = by_class(mean_by(own, "class", "other class", "correlation"))
            image = draw_matrix(axes, matrix, "{1}, {0}".format(*case), -0.2, 1)
        figure.colorbar(image, ax=panels, label="Mean correlation")
    return Finding(
        mean_by(table, ["layer", "pair"], "moment", "correlation"), {"correlations": table}, figure
    )


def mean_correlations(activations: Tensor, labels: Tensor) -> Tensor:
    """Entry (i, j) is the mean Pearson correlation over all pairs of a sample of class i and one of class j.

    A sample is not paired with itself, unless it is alone in its class. A silent sample counts as 0.
    """
    units = F.normalize((activations - activations.mean(1, keepdim=True)).double(), dim=1)
    members = F.one_hot(labels).double().T
    sums, counts = members @ units, members.sum(1)
    totals, pairs = sums @ sums.T, torch.outer(counts, counts)
    has_company = counts > 1
    totals.diagonal().sub_(has_company * (members @ units.square().sum(1)))
    pairs.diagonal().sub_(has_company * counts)
    return totals / pairs.clamp(min=1)
