"""The learners by name. All but NMF and PCA are configurations of the IID learner."""

from dataclasses import replace

from iid_correct.concepts.learners.base import Learner
from iid_correct.concepts.learners.iid import IidLearner
from iid_correct.concepts.learners.iid_config import STEP_A, STEP_B, STEP_D, IidConfig, IidStage
from iid_correct.concepts.learners.nmf import learn_nmf
from iid_correct.concepts.learners.pca import learn_pca
from iid_correct.errors import ParameterError

# The single-stage methods get the step budget of IID's three stages.
_BASIS_STAGE = replace(STEP_A, max_steps=STEP_A.max_steps + STEP_B.max_steps + STEP_D.max_steps)
_BASELINE_STAGE = replace(STEP_D, influence_loss="baseline", influence_weight=5.0)


def create_staged_learner(*stages: IidStage) -> Learner:
    """Return the IID learner with other stages."""
    return IidLearner(IidConfig(stages=stages))


LEARNERS: dict[str, Learner] = {
    "iid": IidLearner(IidConfig()),
    "iid-baseline": create_staged_learner(STEP_A, STEP_B, _BASELINE_STAGE),
    "uibe": create_staged_learner(replace(_BASIS_STAGE, tau=None, influence_weight=0)),
    "cbe": create_staged_learner(replace(_BASIS_STAGE, influence_loss="classifier")),
    "cbe-uur": create_staged_learner(_BASIS_STAGE),
    "nmf": learn_nmf,
    "pca": learn_pca,
}


def get_learner(method: str) -> Learner:
    """Return the learner named `method`."""
    if method not in LEARNERS:
        raise ParameterError(f"`method` must be one of {', '.join(LEARNERS)}, got '{method}'.")
    return LEARNERS[method]
