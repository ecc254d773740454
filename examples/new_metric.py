"""A metric of your own: a number counts as right when it is near the true one.

python train.py questions.json data.holdout=0.1 'data.metrics=[{_target_:examples.new_metric.Near,tolerance:1}]'
"""

from lit_mm.metrics.mean import MeanScore
from lit_mm.results import Prediction, Target


class Near(MeanScore):
    higher_is_better = True

    def __init__(self, tolerance: float = 0.0) -> None:
        super().__init__()
        self.tolerance = tolerance

    def score(self, prediction: Prediction, target: Target) -> float:
        try:
            return float(abs(float(prediction.text) - float(target.answers[0].text)) <= self.tolerance)
        except ValueError:
            return 0.0
