"""Scores a predictions file with pandas, scikit-learn and fairlearn (the dev extra): no intervals and no report."""

import json
import sys

import pandas as pd
from fairlearn import metrics as fairlearn
from sklearn import metrics


def compute_metrics(rows: pd.DataFrame) -> dict[str, float]:
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(rows.label, rows.predicted, average="binary")
    return {
        "accuracy": metrics.accuracy_score(rows.label, rows.predicted),
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "roc_auc": metrics.roc_auc_score(rows.label, rows.probability),
        "average_precision": metrics.average_precision_score(rows.label, rows.probability),
        "brier": metrics.brier_score_loss(rows.label, rows.probability),
    }


def main(path: str) -> None:
    rows = pd.read_csv(path)
    rows["predicted"] = (rows.probability >= 0.5).astype(int)
    for column in ("gender", "scenario", "glasses", "lighting", "subject"):
        print({value: compute_metrics(group) for value, group in rows.groupby(column)}, file=sys.stderr)
    arguments = {"y_true": rows.label, "y_pred": rows.predicted, "sensitive_features": rows.gender}
    differences = {
        "eod": fairlearn.equal_opportunity_difference(**arguments),
        "dpd": fairlearn.demographic_parity_difference(**arguments),
    }
    print(json.dumps(compute_metrics(rows) | differences))


if __name__ == "__main__":
    main(sys.argv[1])
