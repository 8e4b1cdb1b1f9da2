from tests.support.fixtures import FIXTURES
from tgi_backends.checkpoints.checkpoint import open_checkpoint
from tgi_backends.ops.usage import Usage
from tgi_backends.options.kvargs import Kvargs


def settings(model="llama3-tied", **values):
    return Kvargs.parse({"weight_dir": FIXTURES / model, **values})


def usage_of(model="llama3-tied", **values):
    kvargs = settings(model, **values)
    return Usage.of(open_checkpoint(kvargs), kvargs)
