"""The images of a request from TGI's router, which sends text and files where the built-in one sends token ids."""

from tgi_backends.common.errors import RequestError
from tgi_backends.text.images import read_data_url, split_markdown
from tgi_proto.v3 import generate_pb2 as pb


def split_inputs(wire: pb.Request) -> tuple[list[str], list[bytes]]:
    """The texts around the images, and their files.

    A router that has no chunks, or does not know that this model takes images, leaves them in the text as Markdown.
    """
    texts, files = [""], []
    for chunk in wire.input_chunks.chunks or [pb.InputChunk(text=wire.inputs)]:
        if chunk.HasField("image"):
            texts.append("")
            files.append(chunk.image.data)
        else:
            (first, *others), urls = split_markdown(chunk.text)
            texts[-1] += first
            texts += others
            files += map(_read_url, urls)
    return texts, files


def _read_url(url: str) -> bytes:
    if (file := read_data_url(url)) is None:
        raise RequestError("The router did not fetch an image, and a shard never does. Send it as a `data:` URL.")
    return file
