"""What must be waited for before a route can build a prompt with images: fetching them, and the shard's check."""

import asyncio
import importlib
from collections.abc import Callable
from functools import partial

from tgi_backends.common.errors import RequestError
from tgi_backends.text.images import read_data_url
from tgi_router.backend.images import Image, Images
from tgi_router.http.errors import ApiError, InvalidInput
from tgi_router.service import Service
from tgi_router.settings import IMAGE_FETCH_SECONDS, MAX_FETCHED_BYTES


async def load_images(service: Service, urls: list[str], grown: Callable[[int], None]) -> Images:
    """`grown` is told how many bytes have been fetched so far."""
    if len(urls) > (most := service.settings.max_images):
        raise InvalidInput(f"a request has up to {most} images. Given: {len(urls)}", flag="--max-images")
    files = await service.input_workers.run(sum(map(len, urls)), partial(_read_data_urls, urls))
    if remote := set(urls) - files.keys():
        files |= await _fetch_all(service, remote, grown)
    texts = await service.image_expander.expand([files[url] for url in urls])
    return {url: Image(files[url], text) for url, text in zip(urls, texts, strict=True)}


def _read_data_urls(urls: list[str]) -> dict[str, bytes]:
    files = {}
    for url in urls:
        try:
            file = read_data_url(url)
        except RequestError as error:
            raise InvalidInput(str(error)) from None
        if file is not None:
            files[url] = file
        elif not url.lstrip()[:8].lower().startswith(("http://", "https://")):
            raise InvalidInput(f"an image's URL starts with `data:`, `http://` or `https://`. Given: {url[:40]!r}")
    return files


async def _fetch_all(service: Service, urls: set[str], grown: Callable[[int], None]) -> dict[str, bytes]:
    try:  # on a thread, since the first import would hold up every stream
        fetching = await asyncio.to_thread(importlib.import_module, "tgi_router.http.fetching")
    except ModuleNotFoundError as error:
        raise InvalidInput(
            f"the server lacks {error.name} to fetch images: send a `data:` URL, or install lightshard[vision]"
        ) from None
    settings, total = service.settings, 0

    def count(size: int) -> None:
        nonlocal total
        total += size
        if total > MAX_FETCHED_BYTES:
            raise InvalidInput(f"a request's fetched images have up to {MAX_FETCHED_BYTES} bytes together")
        grown(total)

    fetch = partial(fetching.fetch, allowed_hosts=settings.image_host, limit=settings.max_image_fetch_size, grown=count)
    try:
        async with asyncio.timeout(IMAGE_FETCH_SECONDS), asyncio.TaskGroup() as group:
            tasks = {url: group.create_task(fetch(url)) for url in urls}
    except TimeoutError:
        raise InvalidInput(f"the images were not fetched in {IMAGE_FETCH_SECONDS} seconds: send `data:` URLs") from None
    except ExceptionGroup as failures:
        raise next((one for one in failures.exceptions if isinstance(one, ApiError)), failures) from None
    return {url: task.result() for url, task in tasks.items()}
