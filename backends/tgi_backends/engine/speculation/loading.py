"""Which proposer a model gets."""

from tgi_backends.engine.speculation.draft_model import DraftModel
from tgi_backends.engine.speculation.heads import EagleProposer, HeadsProposer
from tgi_backends.engine.speculation.ngrams import NgramProposer
from tgi_backends.engine.speculation.proposer import Proposer
from tgi_backends.layers.speculators import EagleNetwork
from tgi_backends.models.tppart import TpPartModel


def load_proposer(model: TpPartModel) -> Proposer | None:
    if model.draft:
        return DraftModel(model.draft, model.vocab_size, model.kvargs.prefix_caching)
    if isinstance(model.speculator, EagleNetwork):
        return EagleProposer(model.speculator, model.runner, model.kvargs.kv_format)
    if model.speculator:
        return HeadsProposer(model.speculator, model.runner)
    return NgramProposer() if model.kvargs.speculate else None
