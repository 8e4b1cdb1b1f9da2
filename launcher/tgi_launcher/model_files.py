"""The files that this launch serves, as they were at its start. No process may start on others."""

import json
from collections.abc import Mapping
from pathlib import Path

from tgi_backends.common.errors import LoadError
from tgi_backends.hub import identity
from tgi_backends.hub.identity import Fingerprint
from tgi_launcher.errors import LaunchError
from tgi_launcher.flags import Flags


class ModelFiles:
    def __init__(self, flags: Flags, model: Path, adapters: Mapping[str, str]) -> None:
        self.path = model
        self.model = Fingerprint.take(model)
        self.adapters = {name: Fingerprint.take(folder, is_adapter=True) for name, folder in adapters.items()}
        self._all = [self.model, *self.adapters.values()]
        if flags.tokenizer_config_path:
            self._all.append(Fingerprint.take(Path(flags.tokenizer_config_path).absolute()))
        # Children check again once they have read the files.
        self.environ = identity.to_environment(self._all) | {"LIGHTSHARD_ADAPTER_FOLDERS": json.dumps(adapters)}

    def require_unchanged(self) -> None:
        try:
            identity.require_unchanged(self._all)
        except LoadError as error:
            raise LaunchError(str(error)) from None
