"""Has the shard check images, and say what stands for each in a prompt. Only the shard decodes them."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.backend.calls import LimitedCalls
from tgi_router.backend.outages import Outages
from tgi_router.backend.shard import Stub

_MOST_CALLS = 4  # each may hold hundreds of megabytes of pixels in the shard


class Image(NamedTuple):
    file: bytes
    replacement: str  # for its placeholder


Images = Mapping[str, Image]  # a request's, by URL
NO_IMAGES: Images = MappingProxyType({})


class ImageExpander:
    def __init__(self, stub: Stub, outages: Outages) -> None:
        self._stub = stub
        self._calls = LimitedCalls(outages, _MOST_CALLS)

    async def expand(self, files: list[bytes]) -> list[str]:
        response = await self._calls.make(lambda: self._stub.ExpandImages(pb.ExpandImagesRequest(files=files)))
        return response.replacements[:]
