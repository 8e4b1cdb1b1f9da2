"""The files that this launch serves, as they were at its start. No child may restart on files that have changed."""

import json
from collections.abc import Mapping
from pathlib import Path

from tgi_backends.hub import identity
from tgi_backends.hub.identity import Fingerprint
from tgi_backends.options.schema import Options


class ModelFiles:
    def __init__(self, options: Options, model: Path, adapters: Mapping[str, str]) -> None:
        self.path = model
        self.model = Fingerprint.take(model)
        self.adapters = {name: Fingerprint.take(folder, is_adapter=True) for name, folder in adapters.items()}
        self._all = [self.model, *self.adapters.values()]
        if options.tokenizer_config_path:
            self._all.append(Fingerprint.take(Path(options.tokenizer_config_path).absolute()))
        # For the children, which compare the fingerprints again once they have read the files.
        self.environ = identity.to_environment(self._all) | {"LIGHTSHARD_ADAPTER_FOLDERS": json.dumps(adapters)}

    def require_unchanged(self) -> None:
        identity.require_unchanged(self._all)
