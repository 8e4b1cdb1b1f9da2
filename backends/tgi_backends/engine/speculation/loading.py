"""Which proposer a model gets."""

from tgi_backends.engine.speculation.ngrams import NgramProposer
from tgi_backends.engine.speculation.proposer import Proposer
from tgi_backends.models.tppart import TpPartModel


def load_proposer(model: TpPartModel) -> Proposer | None:
    return NgramProposer() if model.kvargs.speculate else None
