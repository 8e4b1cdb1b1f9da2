"""Each target takes dice and an empty folder, and raises if a parser misbehaves."""

from tests.fuzz import connections, model_files, options, traffic

TARGETS = {
    target.__name__: target for module in (model_files, options, traffic, connections) for target in module.TARGETS
}
